"""Combines the steps' results into a line of metrics.jsonl or of evaluations.jsonl."""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import msgspec

from real_hpc.core.trajectory import PROBLEMS
from real_hpc.parallel.sharing import Mean
from real_hpc.planning.estimate.drift import TRANSFERS, StepSeconds
from real_hpc.planning.plans.compiler import Part
from real_hpc.planning.plans.steps import Step
from real_hpc.rollout.prompts import passes
from real_hpc.rollout.rounds import Round

_COUNTS = ("reward_errors", "reward_unscored")
"""These metrics are summed over the calls that score."""
SUMMED = ("tokens", *_COUNTS, *(f"tools/{problem}" for problem in PROBLEMS))
"""These metrics are summed over rounds. The other metrics are averaged."""


class StepResult(msgspec.Struct, omit_defaults=True):
    """What a step's first rank tells the master. Steps other than calls report only their times."""

    start: float = 0.0
    end: float = 0.0
    peak_memory_bytes: int = 0
    metrics: dict[str, float] = {}
    counts: dict[str, float] = {}
    """How many values each logged mean covers, so that several rounds can be combined."""
    state: str | None = None
    """The call's `context.state` as JSON."""
    applied_updates: int = 0
    skipped_updates: int = 0
    finished: list[int] = []
    """After a round that sampled ahead, the positions of the groups that have ended."""
    rewards: list[list[float]] = []
    """Each row's rewards, in an evaluation, in a round that scored ahead, and with `data.retire_above`."""
    named_scores: list[list[dict[str, float | None]]] = []
    """Each scorer's own scores, in a round that scored ahead."""
    sources: list[str | None] = []
    """Each row's `data_source`, in an evaluation."""
    reward_range: list[float] | None = None
    """The lowest and the highest reward of a training batch. It is empty if no response was scored."""
    has_advantage: bool | None = None
    """Whether `algorithm.advantage` gave any response of a training batch an advantage."""
    tool_errors: dict[str, str | None] = {}
    """For each tool that was called: its first error if every call failed, and otherwise None."""


class FinishedStep(NamedTuple):
    step: Step
    round: Round
    result: StepResult


def total_metrics(finished: list[FinishedStep]) -> dict[str, float]:
    """The metrics of a training iteration. The rounds that sampled or scored ahead count as one round."""
    metrics: dict[str, float] = {}
    for _, _, result in finished:
        for name, value in result.metrics.items():
            metrics[name] = value + (metrics.get(name, 0) if name in _COUNTS else 0)
    skipped = sum(each.result.skipped_updates for each in finished)
    if skipped and not any(name.endswith("skipped_updates") for name in metrics):
        metrics["skipped_updates"] = skipped  # A custom call need not log them.
    metrics["peak_memory_bytes"] = peak_memory(finished)
    ahead = [each for each in finished if each.round.part in (Part.SAMPLING, Part.SCORING)]
    return metrics | _combined_metrics(ahead)


def _combined_metrics(finished: list[FinishedStep]) -> dict[str, float]:
    """The metrics of several rounds of the same calls, as if they were one round."""
    logged: dict[tuple[str, str], list[Mean]] = defaultdict(list)
    for step, current, result in finished:
        for name, value in result.metrics.items():
            logged[step.call, name].append(Mean(value, result.counts.get(name, len(current.positions))))
    return {name: sum(means) if name in SUMMED else _combined(means) for (_, name), means in logged.items()}


def _combined(means: list[Mean]) -> float:
    count = sum(mean.count for mean in means)
    return sum(mean * mean.count for mean in means if mean.count) / count if count else math.nan


def peak_memory(finished: list[FinishedStep]) -> int:
    return max((each.result.peak_memory_bytes for each in finished), default=0)


def speed_metrics(seconds: float, tokens: float | None, steps: StepSeconds) -> dict[str, float]:
    metrics = {f"seconds/{'transfers' if name == TRANSFERS else name}": own for name, own in steps.items()}
    return metrics | ({"tokens_per_second": tokens / seconds} if tokens and seconds > 0 else {})


def evaluation_metrics(finished: list[FinishedStep], pass_score: float) -> dict[str, float]:
    rewards: dict[int, list[float]] = defaultdict(list)
    sources: dict[int, str] = {}
    for _, current, result in finished:
        for row, scores, source in zip(current.positions, result.rewards, result.sources):
            rewards[row] += scores
            if source is not None:
                sources[row] = source
    metrics = _combined_metrics(finished)
    metrics.pop("equal_rewards", None)  # A round may hold only part of a group.
    metrics |= _pass_rates(list(rewards.values()), pass_score)
    for source in sorted(set(sources.values())):
        groups = [scores for row, scores in rewards.items() if sources.get(row) == source]
        scored = [score for scores in groups for score in scores if not math.isnan(score)]
        own = {"reward": statistics.fmean(scored or [math.nan])} | _pass_rates(groups, pass_score)
        metrics |= {f"data_source/{source}/{name}": value for name, value in own.items()}
    return metrics


def _pass_rates(groups: list[list[float]], pass_score: float) -> dict[str, float]:
    """The unbiased pass@k of Chen et al., 2021, at each power of two and at the groups' size."""
    if not groups:
        return {}
    size = len(groups[0])
    failures = [size - sum(passes(score, pass_score) for score in scores) for scores in groups]
    return {
        f"pass@{k}": statistics.fmean(1 - math.comb(count, k) / math.comb(size, k) for count in failures)
        for k in sorted({size, *(2**power for power in range(size.bit_length()))})
    }
