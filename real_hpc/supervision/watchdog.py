"""A supervisor's loop. It watches its worker, the next rank and the clock, and passes on requests to stop."""

import contextlib
import os
import signal
import sys
import time

from real_hpc.supervision.attempt import FAILED, LOST, RESCUE, STOP, Attempt, numbers_after
from real_hpc.supervision.failures import Kind
from real_hpc.supervision.heartbeats import Heartbeats
from real_hpc.supervision.stacks import STACKS_ANSWER_SECONDS, ask_for_stacks
from real_hpc.supervision.worker_state import CONTINUING, WorkerState

STOP_SIGNALS = {signal.SIGUSR2, signal.SIGUSR1, signal.SIGTERM, signal.SIGINT}
LAST_SECONDS = 6
"""How long before the time limit a job is killed if it has not stopped by itself."""
TICK_SECONDS, HURRIED_TICK_SECONDS = 1.0, 0.2
ANSWER_SECONDS = 5
"""How long rank 0 has to show that it is saving after a failure."""


class Watchdog:
    def __init__(self, attempt: Attempt, child: int, state: WorkerState, silence_seconds: float) -> None:
        self._attempt, self._child, self._state, self._silence = attempt, child, state, silence_seconds
        self._heartbeats = Heartbeats(attempt, silence_seconds)
        self._status: int | None = None
        """The worker's exit status, or minus the signal that killed it."""
        self._stopped_since: float | None = None
        self._has_owned = False
        self._marks: list[str] = []
        self._passed_on: set[str] = set()

    def run(self) -> int:
        attempt = self._attempt
        while True:
            self._tick(HURRIED_TICK_SECONDS if STOP in self._marks else TICK_SECONDS)
            if self._status in CONTINUING:
                return self._status
            if self._status == 0:
                self._heartbeats.beat(done=True)
                return 0
            if self._was_replaced() or (attempt.stage != "execute" and STOP in self._marks):
                self._kill_worker()
                return 1
            if self._record_problem() or FAILED in self._marks or self._state.shared.exit_status:
                return self._end_after_failure()

    def _tick(self, seconds: float) -> None:
        attempt = self._attempt
        received = signal.sigtimedwait({*STOP_SIGNALS, signal.SIGCHLD}, seconds)
        if received and received.si_signo in STOP_SIGNALS:
            attempt.mark(STOP)
        self._poll_worker()
        with contextlib.suppress(OSError):
            if received and received.si_signo == signal.SIGTERM:
                attempt.running_file.unlink(missing_ok=True)  # KILL may follow, and that is no node's fault
            if attempt.rank == 0 and attempt.stage == "execute" and attempt.folder.cancelled.exists():
                attempt.mark(STOP)
            # Listing the folder refreshes NFS's cache, while `exists()` could return a stale answer.
            self._marks = os.listdir(attempt.directory)
        for name in self._marks:
            if name not in self._passed_on and (name == STOP or name.startswith(RESCUE)):
                self._passed_on.add(name)
                self._state.notify(name)

    def _poll_worker(self) -> None:
        if self._status is not None:
            return
        pid, status = os.waitpid(self._child, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
            self._stopped_since = time.monotonic() if os.WIFSTOPPED(status) else None
        elif pid:
            self._status = os.waitstatus_to_exitcode(status)
            if self._status and self._status not in CONTINUING:
                self._attempt.mark(f"{LOST}{self._attempt.rank}")

    def _was_replaced(self) -> bool:
        """After a node failure, a requeued job can start while the old ranks still run."""
        owner = self._attempt.owner() if self._attempt.stage == "execute" else None
        self._has_owned |= owner == self._attempt.name
        return self._has_owned and owner not in (None, self._attempt.name)

    def _record_problem(self) -> bool:
        attempt, state, silence = self._attempt, self._state, f"{self._silence:g} s (runtime.silence_seconds)"

        def record(kind: Kind, cause: str, **details: object) -> bool:
            details = {"follows_iteration": state.shared.follows_iteration} | details
            attempt.record_failure(kind, cause, state.step, **details)
            return True

        if self._status is not None:
            if FAILED in self._marks:
                return True
            hint = ", perhaps for running out of host memory" if self._status == -signal.SIGKILL else ""
            if self._status < 0:
                return record(Kind.NODE, f"the worker was killed by signal {-self._status}{hint}")
            return record(Kind.STORAGE, f"the worker exited with status {self._status} and left no record")
        if self._stopped_since and time.monotonic() - self._stopped_since > self._silence:
            attempt.mark(f"{LOST}{attempt.rank}")
            return record(Kind.NODE, f"the worker has been stopped for {silence}")
        if self._is_out_of_time() and attempt.rank == 0 and not attempt.folder.finished.exists():
            if attempt.progress_file.exists() or attempt.number:
                attempt.folder.requeue.touch()
                return record(Kind.TIME_LIMIT, "the time limit came before a save")
            return record(
                Kind.REPEATS,
                "the time limit came before the job had saved anything; raise cluster.time_minutes",
            )
        if cause := state.overdue_task():
            return record(Kind.STALL, cause)
        if node := self._heartbeats.silent_node():
            neighbour = self._heartbeats.neighbour
            attempt.mark(f"{LOST}{neighbour}")
            return record(
                Kind.NODE, f"rank {neighbour} ({node}) gave no sign of life for {silence}", node=node
            )
        return False

    def _is_out_of_time(self) -> bool:
        return self._attempt.end_time is not None and time.time() > self._attempt.end_time - LAST_SECONDS

    def _end_after_failure(self) -> int:
        """The first exit ends all ranks. So each shows its stacks, and lets rank 0 save what is sound."""
        attempt, state = self._attempt, self._state
        if self._status is None and (state.step != "start-up" or attempt.address_file.exists()):
            with contextlib.suppress(OSError):
                print(
                    f"rank {attempt.rank} was in {state.step}, with these stacks:",
                    file=sys.stderr,
                    flush=True,
                )
            ask_for_stacks(self._child, state)
        for_others = (TICK_SECONDS + STACKS_ANSWER_SECONDS) * (attempt.world_size > 1)
        all_have_shown = time.monotonic() + for_others + HURRIED_TICK_SECONDS
        if attempt.rank == 0:
            self._wait_for_own_rescue()
        else:
            self._wait_for_rank_0()
        while time.monotonic() < all_have_shown:
            self._tick(HURRIED_TICK_SECONDS)
        status = state.shared.exit_status or max(1, self._status or 0)
        self._kill_worker()
        return status

    def _wait_for_own_rescue(self) -> None:
        shared = self._state.shared
        if shared.can_rescue:
            shared.rescue_until = time.monotonic() + ANSWER_SECONDS
            self._state.notify(FAILED)
        while time.monotonic() < shared.rescue_until and self._status is None and not self._is_out_of_time():
            self._heartbeats.beat()
            self._tick(HURRIED_TICK_SECONDS)

    def _wait_for_rank_0(self) -> None:
        last_beat, seen = self._heartbeats.read(0), time.monotonic()
        while last_beat is not None and time.monotonic() - seen < self._patience_for_rank_0():
            self._tick(TICK_SECONDS / 2)
            if 0 in numbers_after(LOST, self._marks):
                return
            if (beat := self._heartbeats.read(0)) != last_beat:
                last_beat, seen = beat, time.monotonic()

    def _patience_for_rank_0(self) -> float:
        """A rescue may keep the file system so busy that the beats are late."""
        return max(ANSWER_SECONDS, self._silence if numbers_after(RESCUE, self._marks) else 0)

    def _kill_worker(self) -> None:
        if self._status is None:
            os.kill(self._child, signal.SIGKILL)
            os.waitpid(self._child, 0)
