"""Combines the workers' reports for an iteration into its line of metrics.jsonl."""

from collections import Counter
from typing import Any, NamedTuple

from real_hpc.experiment import Experiment
from real_hpc.plans.steps import Step
from real_hpc.runtime.rounds import Round

_SUMMED = ("tokens", "reward_errors")
"""Summed over an evaluation's rounds. All other metrics are averaged, weighted by rows."""


class FinishedStep(NamedTuple):
    step: Step
    round: Round
    report: dict[str, Any]


def total_metrics(experiment: Experiment, finished: list[FinishedStep]) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    evaluated: dict[tuple[str, str], Any] = Counter()
    for step, current, report in finished:
        for name, value in report.get("metrics", {}).items():
            if current.split == "train":
                metrics[name] = value
            else:
                share = len(current.positions) / experiment.inputs.data[current.split].rows
                evaluated[step.call, name] += value if name in _SUMMED else value * share
    metrics |= {f"eval_{name}": value for (_, name), value in evaluated.items()}
    return metrics | {"peak_memory_bytes": max(each.report.get("peak_memory_bytes", 0) for each in finished)}
