"""Reads from lines of metrics.jsonl what the planner otherwise has to be told."""

import statistics
from collections.abc import Iterable
from typing import Any

from real_hpc.planning.plans.expert_load import skew_of

Lines = Iterable[dict[str, Any]]
EXPERT_LOAD = "expert_load/ep"
"""With an ep appended, this names the load of the busiest of that many ranks."""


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


def expert_skew_of(metrics: Lines) -> float | None:
    """The mean skew of the experts' loads, or None without experts."""
    skews = []
    for line in metrics:
        names = (name for name in line if name.startswith(EXPERT_LOAD) and line[name])
        if loads := {int(name.removeprefix(EXPERT_LOAD)): line[name] for name in names}:
            skews.append(skew_of(loads))
    return statistics.fmean(skews) if skews else None
