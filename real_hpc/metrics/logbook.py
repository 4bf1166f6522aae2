"""Writes each iteration's metrics to the run folder, the log and the dashboards."""

import math
import statistics
from collections import deque
from pathlib import Path
from typing import Any

from real_hpc.core.durations import describe_duration
from real_hpc.core.files import append_lines, drop_lines_after, flush_to_disk, read_lines
from real_hpc.core.stored import to_json
from real_hpc.experiment import Experiment
from real_hpc.metrics.dashboards import Dashboards
from real_hpc.planning.plans.steps import TimedStep

_SHOWN = ("seconds", "loss", "reward", "kl", "accuracy", "response_length", "truncated", "entropy")
_SHORT_NAMES = {"response_length": "length"}
_TIMED_ITERATIONS = 10


class Logbook:
    def __init__(self, experiment: Experiment, done: int) -> None:
        """Lines past iteration `done` are dropped: their work is in no checkpoint, and is done again."""
        self._folder = experiment.folder
        self._total = experiment.iterations
        folder = self._folder
        self._logs = [folder.metrics, folder.samples, folder.timeline]
        self.last_iteration = drop_lines_after(folder.metrics, done)
        drop_lines_after(folder.samples, done)
        drop_lines_after(folder.timeline, done)
        # An evaluation counts once its iteration has a line. An interrupted evaluation is done again.
        drop_lines_after(folder.evaluations, self.last_iteration)
        self.last_evaluation = max((line["iteration"] for line in read_lines(folder.evaluations)), default=-1)
        drop_lines_after(folder.evaluation_samples, self.last_evaluation)
        self._logs += [folder.evaluations, folder.evaluation_samples]
        self._recent_seconds: deque[float] = deque(maxlen=_TIMED_ITERATIONS)
        self._dashboards = Dashboards(experiment.config.logging, folder.path, self.last_iteration)

    def write_timeline(self, iteration: int, steps: list[TimedStep]) -> None:
        append_lines(self._folder.timeline, [{"iteration": iteration, "steps": to_json(steps)}])

    def write(self, metrics: dict[str, Any], wall_time: float) -> None:
        self._recent_seconds.append(metrics["seconds"])
        left = (self._total - metrics["iteration"]) * statistics.median(self._recent_seconds)
        forecast = f", {describe_duration(left)} left" if left > 0 else ""
        numbers = self._append(self._folder.metrics, metrics, "iteration", forecast)
        self._dashboards.send(metrics["iteration"], numbers, wall_time)

    def write_evaluation(self, metrics: dict[str, Any], wall_time: float) -> None:
        numbers = self._append(self._folder.evaluations, metrics, "evaluation after iteration")
        if metrics["iteration"] == self.last_iteration:  # Later evaluations come with their iteration's line.
            named = {f"eval_{name}": value for name, value in numbers.items()}
            self._dashboards.send(self.last_iteration, named, wall_time)

    def _append(self, path: Path, metrics: dict[str, Any], title: str, ending: str = "") -> dict[str, float]:
        """Returns the finite values. Other values are written as null, because JSON has no NaN."""
        numbers = {
            name: value for name, value in metrics.items() if value is not None and math.isfinite(value)
        }
        append_lines(path, [dict.fromkeys(metrics) | numbers])
        shown = [
            f"{_SHORT_NAMES.get(name, name)} {_number(numbers[name])}" for name in _SHOWN if name in numbers
        ]
        print(f"{title} {numbers.pop('iteration')}/{self._total}: {', '.join(shown)}{ending}", flush=True)
        return numbers

    def flush(self) -> None:
        """A commit calls this first, so that a crash cannot lose the lines that its checkpoint covers."""
        for path in self._logs:
            if path.exists():
                flush_to_disk(path)

    def close(self) -> None:
        self._dashboards.close()


def _number(value: float) -> str:
    """A length of 12,345 tokens is shown whole, and not as a power of ten."""
    return f"{value:.0f}" if 1e3 <= value < 1e9 else f"{value:.4g}"
