"""Chooses the samples that a report shows. Their size does not grow with the run or with the responses."""

import bisect
import html
import itertools
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from real_hpc.core.files import last_records, read_lines
from real_hpc.report.secrets import hide

MOST_ITERATIONS = 40
MOST_SAMPLES = 640
MOST_READ_PER_ITERATION = 512
MOST_CHARACTERS = 8000
MOST_BYTES = 2_500_000
"""The limit on all texts together, as the page spells them."""
REWARD_RANGES = 5

Item = TypeVar("Item")


class Shown(NamedTuple):
    iteration: int
    reward: float | None
    facts: str
    prompt: str
    response: str


class SampleBrowser(NamedTuple):
    iterations: list[int]
    ranges: list[str]
    """The labels of the ranges of reward, from the highest to the lowest."""
    samples: list[tuple[Shown, int]]
    """Each sample with the number of its range, from the highest reward to the lowest."""


def sample_browser(path: Path, secrets: list[str]) -> SampleBrowser | None:
    by_iteration = _spread_over_the_run(path)
    if not by_iteration:
        return None
    chosen = [
        sample
        for samples in by_iteration.values()
        for sample in _evenly(sorted(samples, key=_falling_reward), MOST_SAMPLES // len(by_iteration))
    ]
    # Secrets are hidden first, because shortening could cut one in half.
    shown = _within_budget([_shown(sample, secrets) for sample in sorted(chosen, key=_falling_reward)])
    labels = _range_labels([each.reward for each in shown])
    ranges = list(dict.fromkeys(labels))
    return SampleBrowser(list(by_iteration), ranges, list(zip(shown, map(ranges.index, labels))))


def _evenly(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items at even distances, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(at * (len(items) - 1) / (count - 1))] for at in range(count)]


def _falling_reward(sample: dict[str, Any]) -> float:
    return math.inf if sample["reward"] is None else -sample["reward"]


def _spread_over_the_run(path: Path) -> dict[int, list[dict[str, Any]]]:
    """A long run's file has gigabytes. Its iterations are in order, so bisection finds each."""
    last = last_records(path)
    if not last:
        return {}

    def iteration_at(offset: int) -> int:
        return next(read_lines(path, offset), {"iteration": sys.maxsize})["iteration"]

    by_iteration = {}
    for wanted in _evenly(range(iteration_at(0), last[-1]["iteration"] + 1), MOST_ITERATIONS):
        offset = bisect.bisect_left(range(path.stat().st_size), wanted, key=iteration_at)
        found = itertools.groupby(read_lines(path, offset), lambda sample: sample["iteration"])
        for iteration, samples in itertools.islice(found, 1):
            by_iteration[iteration] = list(map(_slimmed, itertools.islice(samples, MOST_READ_PER_ITERATION)))
    return by_iteration


def _slimmed(sample: dict[str, Any]) -> dict[str, Any]:
    """The lists of tokens take most of a sample's memory, and only their number is shown."""
    kept = {key: value for key, value in sample.items() if not key.endswith(("_ids", "_mask"))}
    return kept | {"tokens": len(sample.get("response_ids", []))}


def _shown(sample: dict[str, Any], secrets: list[str]) -> Shown:
    sample = hide(sample, secrets)
    scores = sample.get("scores") or {}
    facts = [f"{name} {_number(score)}" for name, score in scores.items()]
    facts.append(f"iteration {sample['iteration']}")
    if source := sample.get("data_source"):
        facts.append(str(source))
    if "row" in sample:
        facts.append(f"row {sample['row']}")
    if sample["tokens"]:
        facts.append(f"{sample['tokens']:,} tokens")
    response = _as_text(sample.get("messages", sample["response"]))
    return Shown(
        sample["iteration"], sample["reward"], " · ".join(facts), _as_text(sample["prompt"]), response
    )


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _as_text(value: Any) -> str:
    return "\n".join(map(_turn_as_text, value)) if isinstance(value, list) else value


def _turn_as_text(message: dict[str, Any]) -> str:
    thought = message.get("reasoning_content")
    calls = [call.get("function", call) for call in message.get("tool_calls") or []]
    parts = [thought and f"<think>{thought}</think>", message.get("content")]
    parts += [
        f"→ {call.get('name')}({json.dumps(call.get('arguments'), ensure_ascii=False)})" for call in calls
    ]
    return f"{message['role']}: {' '.join(str(part) for part in parts if part)}"


def _within_budget(samples: list[Shown]) -> list[Shown]:
    """Cuts the middle out of the longest texts until all fit."""
    characters = MOST_CHARACTERS
    while True:
        texts = [
            [_shortened(text, characters) for text in (each.facts, each.prompt, each.response)]
            for each in samples
        ]
        spelled = html.escape("".join(itertools.chain.from_iterable(texts)))
        if len(spelled.encode(errors="replace")) <= MOST_BYTES:
            return [Shown(each.iteration, each.reward, *own) for each, own in zip(samples, texts)]
        characters = characters * 3 // 4


def _shortened(text: str, characters: int) -> str:
    half = characters // 2
    return text if len(text) <= characters else f"{text[:half]} […] {text[-half:]}"


def _range_labels(rewards: list[float | None]) -> list[str]:
    """Each reward's range. A few distinct rewards are each a range, and more are divided evenly."""
    distinct = sorted({reward for reward in rewards if reward is not None})

    def label(reward: float | None) -> str:
        if reward is None:
            return "none"
        if len(distinct) <= REWARD_RANGES:
            return _number(reward)
        width = (distinct[-1] - distinct[0]) / REWARD_RANGES
        lowest = distinct[0] + width * min(int((reward - distinct[0]) / width), REWARD_RANGES - 1)
        return f"{_number(lowest)} to {_number(lowest + width)}"

    return list(map(label, rewards))
