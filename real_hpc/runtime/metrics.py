"""Combines the workers' reports for an iteration into its line of metrics.jsonl."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from real_hpc.plans.steps import Step
from real_hpc.runtime.rounds import Round

_COUNTS = ("reward_errors", "reward_unscored")
"""Summed over the calls that score."""
SUMMED = ("tokens", *_COUNTS)
"""Summed over an evaluation's rounds. The other metrics are averaged."""


class Mean(float):
    """A float that knows how many values it is the mean of."""

    count: float

    def __new__(cls, value: float, count: float = 1.0) -> "Mean":
        mean = super().__new__(cls, value)
        mean.count = count
        return mean


class FinishedStep(NamedTuple):
    step: Step
    round: Round
    report: dict[str, Any]


def total_metrics(finished: list[FinishedStep]) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    evaluated: dict[tuple[str, str], list[Mean]] = defaultdict(list)
    for step, current, report in finished:
        for name, value in report.get("metrics", {}).items():
            if current.split != "train":
                evaluated[step.call, name].append(
                    Mean(value, report["weights"].get(name, len(current.positions)))
                )
            else:
                metrics[name] = value + (metrics.get(name, 0) if name in _COUNTS else 0)
    for (_, name), means in evaluated.items():
        total, count = (
            sum(mean * mean.count for mean in means if mean.count),
            sum(mean.count for mean in means),
        )
        metrics[f"eval_{name}"] = sum(means) if name in SUMMED else total / count if count else math.nan
    skipped = sum(each.report.get("skipped", 0) for each in finished)
    if skipped and not any(name.endswith("skipped_updates") for name in metrics):
        metrics["skipped_updates"] = skipped  # a custom call need not log them
    return metrics | {"peak_memory_bytes": max(each.report.get("peak_memory_bytes", 0) for each in finished)}
