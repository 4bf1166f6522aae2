"""Decides when to save and stop before the time limit, and when a wait has become too long."""

import time
from collections import deque

from real_hpc.errors import UserError
from real_hpc.experiment import Experiment
from real_hpc.supervision.attempt import Attempt
from real_hpc.supervision.watchdog import LAST_SECONDS

SAVED_PARAMETER_BYTES = 12
SLOW_DISK_BYTES_PER_SECOND = 1e8
"""Per node. Used to estimate the time of a save until one has been measured."""


class Deadline:
    def __init__(self, attempt: Attempt, experiment: Experiment, estimated_seconds: float | None) -> None:
        self._attempt, self._settings, self._estimated = attempt, experiment.config.runtime, estimated_seconds
        parameters = sum(experiment.models[name].parameters for name in experiment.graph.trainers)
        bytes_per_node = SAVED_PARAMETER_BYTES * parameters / experiment.workload.nodes
        self.save_seconds, self.longest_wait = bytes_per_node / SLOW_DISK_BYTES_PER_SECOND, 0.0
        self._iteration_seconds: deque[float] = deque(maxlen=20)
        self.has_trained = attempt.restarts > 0

    def may_send_ahead(self) -> bool:
        """Under a time limit, no second iteration starts until the first has shown how long one takes."""
        return self._attempt.end_time is None or bool(self._iteration_seconds)

    def must_stop(self, unfinished_iterations: int) -> bool:
        """Whether a signal arrived, or one more iteration, a save and an export might not finish in time."""
        longest = max(self._iteration_seconds, default=self._estimated or 0.0)
        return not self.has_time((unfinished_iterations + 1) * 1.2 * longest)

    def has_time(self, seconds: float) -> bool:
        """Whether no signal arrived, and this much work leaves time for a save and an export."""
        end, needed = self._attempt.end_time, seconds + 2 * self.save_seconds + 2 * LAST_SECONDS
        return not self._attempt.stop_file.exists() and (end is None or time.time() + needed <= end)

    def patience_seconds(self) -> float:
        """How long to wait for the next step to end."""
        if self._settings.stuck_seconds is not None:
            return self._settings.stuck_seconds
        least = 600.0 if self._iteration_seconds else self._settings.startup_seconds
        return max(least, 10 * max(self.longest_wait, self._estimated or 0.0), 3 * self.save_seconds)

    def check_ownership(self) -> None:
        if self._attempt.owner() != self._attempt.name:
            raise UserError("another job has taken over the run folder")

    def record_iteration(self, seconds: float) -> None:
        self._iteration_seconds.append(seconds)

    def record_save(self, seconds: float) -> None:
        self._attempt.progress_file.touch()
        self.save_seconds = seconds
