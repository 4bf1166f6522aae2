"""The master's sense of time: when to stop for the time limit, and when a wait is too long."""

import time
from collections import deque

from real_hpc.config import RuntimeConfig
from real_hpc.runtime.attempt import Attempt
from real_hpc.runtime.supervisor import LAST_SECONDS

SLOW_DISK_BYTES_PER_SECOND = 1e8


class Pace:
    def __init__(
        self,
        attempt: Attempt,
        settings: RuntimeConfig,
        estimated_seconds: float | None,
        saved_bytes_per_node: float,
    ) -> None:
        self._attempt, self._settings, self._estimated = attempt, settings, estimated_seconds or 0.0
        self.save_seconds = saved_bytes_per_node / SLOW_DISK_BYTES_PER_SECOND
        self.iteration_seconds: deque[float] = deque(maxlen=20)
        self.longest_wait = 0.0

    @property
    def can_judge(self) -> bool:
        """Under a time limit, no second iteration starts until the first has shown how long one takes."""
        return self._attempt.end_time is None or bool(self.iteration_seconds)

    def must_stop(self, unfinished_iterations: int) -> bool:
        """Whether a signal came, or one more iteration, a save and an export might not end in time."""
        if self._attempt.stop_file.exists():
            return True
        if self._attempt.end_time is None:
            return False
        needed = (unfinished_iterations + 1) * 1.2 * max(self.iteration_seconds) + 2 * self.save_seconds
        return time.time() + needed + 2 * LAST_SECONDS > self._attempt.end_time

    @property
    def patience_seconds(self) -> float:
        if self._settings.stuck_seconds is not None:
            return self._settings.stuck_seconds
        least = 600.0 if self.iteration_seconds else self._settings.startup_seconds
        return max(least, 10 * max(self.longest_wait, self._estimated), 3 * self.save_seconds)
