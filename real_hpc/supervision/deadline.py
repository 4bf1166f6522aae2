"""Decides when to save and stop before the time limit, and when a wait has become too long."""

import threading
import time
from collections import deque

from real_hpc.core.config import RuntimeConfig
from real_hpc.core.errors import UserError
from real_hpc.core.retries import retried, scaled
from real_hpc.core.stored import read_record, write_record
from real_hpc.experiment import Experiment
from real_hpc.parallel.layout import ONE_RANK
from real_hpc.supervision.state import Attempt, Mark, Owner
from real_hpc.supervision.supervisor import LAST_SECONDS
from real_hpc.supervision.worker_side import WorkerState

SAVED_PARAMETER_BYTES = 12
SLOW_DISK_BYTES_PER_SECOND = 1e8
"""A node's assumed writing speed, from which a save's time is guessed until a save has been measured."""
LARGEST_GUESSED_SHARE = 0.05
"""The largest share of the job's time that a guessed save may take. A longer guess would waste every job."""
SAVE_MINUTES = 15.0
QUEUED_ITERATIONS = 3
"""With a rollout queue, the estimate counts until this many iterations have been timed."""
LEAST_PATIENCE_SECONDS = 600.0
LEAST_TASK_SECONDS = 20.0
ASSUMED_TURNS = 20
"""The number of turns that a wait allows for, if `tools.max_turns` is not set."""


def task_seconds(settings: RuntimeConfig) -> float:
    """The time limit for a piece of work that is not a step, such as writing a file."""
    return max(scaled(LEAST_TASK_SECONDS), settings.stuck_seconds or LEAST_PATIENCE_SECONDS)


class Deadline:
    def __init__(
        self,
        attempt: Attempt,
        experiment: Experiment,
        estimated_seconds: float | None,
        state: WorkerState | None = None,
    ) -> None:
        self._attempt = attempt
        self._config = experiment.config
        self._estimated = estimated_seconds
        self._settings = experiment.config.runtime
        self._state = state
        self._lock = threading.Lock()
        shapes = map(experiment.workload.shape_of, experiment.graph.trainers.values())
        parameters = sum(shape.stages(ONE_RANK).trained_elements[0] for shape in shapes)
        bytes_per_node = SAVED_PARAMETER_BYTES * parameters / experiment.workload.nodes
        self._slow_save_seconds = bytes_per_node / SLOW_DISK_BYTES_PER_SECOND
        guess = self._slow_save_seconds
        if attempt.end_time is not None:
            guess = min(guess, LARGEST_GUESSED_SHARE * max(0.0, attempt.end_time - time.time()))
        self._measured = attempt.folder.read_timings()
        self.save_seconds = self._measured.save_seconds or guess
        self.evaluation_seconds = self._measured.evaluation_seconds
        self._iteration_seconds: deque[float] = deque(maxlen=20)
        self.has_trained = attempt.restarts > 0 or attempt.number > 0
        self.longest_wait = 0.0

    @property
    def _longest_iteration(self) -> float:
        # With a rollout queue, an iteration may have run no round, and the next may run several.
        enough = QUEUED_ITERATIONS if self._config.rollout.uses_queue else 1
        is_known = len(self._iteration_seconds) >= enough
        return max([*self._iteration_seconds, 0.0 if is_known else self._estimated or 0.0])

    def may_send_ahead(self) -> bool:
        """Under a time limit, a second iteration starts only after the first iteration has been timed."""
        return self._attempt.end_time is None or bool(self._iteration_seconds)

    def must_stop(self, unfinished_iterations: int, unfinished_evaluations: int = 0) -> bool:
        """Whether a signal arrived, or this work, one more iteration and a save might not finish in time."""
        iterations = (unfinished_iterations + 1) * self._longest_iteration
        return not self.has_time(1.2 * (iterations + unfinished_evaluations * (self.evaluation_seconds or 0)))

    def has_time(self, seconds: float) -> bool:
        """Whether no signal arrived, and this much work leaves time for a save and an export."""
        end = self._attempt.end_time
        needed = seconds + 2 * self.save_seconds + 2 * LAST_SECONDS
        if self._attempt.mark_file(Mark.STOP).exists():
            return False
        return end is None or time.time() + needed <= end

    def save_is_due(self, seconds_since_save: float) -> bool:
        """Whether a save after one more iteration would come too late."""
        settings = self._config.checkpoint
        minutes = SAVE_MINUTES * bool(settings.every) if settings.minutes is None else settings.minutes
        return 0 < 60 * minutes <= seconds_since_save + self._longest_iteration

    def patience_seconds(self) -> float:
        """How long to wait for the next step to end."""
        if self._settings.stuck_seconds is not None:
            return self._settings.stuck_seconds
        least = LEAST_PATIENCE_SECONDS if self._iteration_seconds else self._settings.startup_seconds
        tools = self._config.tools
        if tools.are_on:  # In every turn, a response may call a tool that hangs.
            least += tools.timeout_seconds * (tools.max_turns or ASSUMED_TURNS)
        if self._config.agent.function:
            least += self._config.agent.timeout_seconds * ASSUMED_TURNS
        return max(least, 10 * max(self.longest_wait, self._estimated or 0.0), self._longest_save_seconds())

    def longest_task_seconds(self) -> float:
        for_save = 0.0 if self._settings.stuck_seconds else self._longest_save_seconds()
        return max(task_seconds(self._settings), for_save)

    def _longest_save_seconds(self) -> float:
        return 3 * (self._measured.save_seconds or self._slow_save_seconds)

    def earlier_work_seconds(self) -> float:
        """How long a rescue waits for the iteration before the failed iteration to end."""
        return max(scaled(LEAST_TASK_SECONDS), self._longest_iteration)

    def rescue_seconds(self) -> float:
        """How long a rescue waits for a save that is under way, and then again for its own save."""
        return scaled(LEAST_TASK_SECONDS) + self._longest_save_seconds()

    def watch(self, task: str | None, extra_seconds: float = 0.0) -> None:
        """Has the supervisor end the attempt if this task hangs."""
        if self._state:
            self._state.set_alarm(task, self.longest_task_seconds() + extra_seconds)

    def lost_ranks(self) -> set[int]:
        return retried(self._attempt.marks).numbers(Mark.LOST)

    def check_ownership(self) -> None:
        if retried(lambda: read_record(Owner, self._attempt.folder.owner)).attempt != self._attempt.name:
            raise UserError("another job has taken over the run folder")

    def record_iteration(self, seconds: float) -> None:
        self._iteration_seconds.append(seconds)

    def record_save(self, seconds: float) -> None:
        self.save_seconds = self._measured.save_seconds = seconds
        self._record_progress()

    def record_evaluation(self, seconds: float) -> None:
        self.evaluation_seconds = self._measured.evaluation_seconds = seconds
        self._record_progress()

    def _record_progress(self) -> None:
        with self._lock:
            self._attempt.mark_file(Mark.PROGRESS).touch()
            write_record(self._attempt.folder.timings, self._measured, durable=False)
