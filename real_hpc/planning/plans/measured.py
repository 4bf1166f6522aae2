"""Reads from lines of metrics.jsonl what the planner otherwise has to be told."""

import statistics
from collections.abc import Iterable
from typing import Any

Lines = Iterable[dict[str, Any]]


def equal_share_of(metrics: Lines) -> float | None:
    """The mean share of groups with equal rewards: those that were dropped, or else those not trained on."""
    shares = []
    for line in metrics:
        if line.get("scored_groups"):
            shares.append(line["dropped_groups"] / line["scored_groups"])
        elif line.get("tokens") and line.get("trained_tokens") is not None:
            shares.append(max(0.0, 1 - line["trained_tokens"] / line["tokens"]))
    return statistics.fmean(shares) if shares else None


def accepted_tokens_of(metrics: Lines) -> float | None:
    """The mean tokens per decode step, or None without a drafter."""
    accepted = [line["accepted_tokens"] for line in metrics if line.get("accepted_tokens")]
    return statistics.fmean(accepted) if accepted else None
