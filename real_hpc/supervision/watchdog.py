"""A supervisor's loop. It watches its worker, the next rank and the clock, and passes on requests to stop."""

import contextlib
import enum
import mmap
import os
import signal
import sys
import time

from real_hpc.supervision.attempt import Attempt

STOP_SIGNALS = {signal.SIGUSR2, signal.SIGUSR1, signal.SIGTERM, signal.SIGINT}
DUMP_STACKS = signal.SIGRTMIN
LAST_SECONDS = 6
"""How long before the time limit a job is killed if it has not stopped by itself."""


class Phase(enum.IntEnum):
    """What a rank does next. A worker exits with this, so that each phase starts with a clean device."""

    DONE = 0
    TRAIN = 80
    PROFILE = 81


CONTINUING = (Phase.TRAIN, Phase.PROFILE)


class CurrentStep:
    """What the worker is doing, in memory that its supervisor can read."""

    SIZE = 256

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, self.SIZE)
        self.set("start-up")

    def set(self, label: str) -> None:
        self._memory[:] = label.encode()[: self.SIZE].ljust(self.SIZE)

    def __str__(self) -> str:
        return self._memory[:].decode(errors="replace").rstrip()


class Watchdog:
    def __init__(self, attempt: Attempt, child: int, step: CurrentStep, silence_seconds: float) -> None:
        self._attempt, self._child, self._step, self._silence = attempt, child, step, silence_seconds
        self._stopped_since: float | None = None
        self._last_beat = 0.0
        self._neighbour_beat, self._neighbour_seen = "", time.monotonic()
        self._has_owned = False

    def run(self) -> int:
        attempt = self._attempt
        while True:
            received = signal.sigtimedwait({*STOP_SIGNALS, signal.SIGCHLD}, 1.0)
            if received and received.si_signo in STOP_SIGNALS:
                with contextlib.suppress(OSError):
                    attempt.stop_file.touch()
            if (status := self._child_status()) is not None:
                return status
            if problem := self._find_problem():
                attempt.record_failure(problem, str(self._step))
            # Listing the folder refreshes NFS's cache; `exists()` could return a stale answer.
            if problem or attempt.failure_file.name in os.listdir(attempt.directory) or self._replaced():
                return self._end_worker()

    def _child_status(self) -> int | None:
        pid, status = os.waitpid(self._child, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid == 0:
            return None
        if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
            self._stopped_since = time.monotonic() if os.WIFSTOPPED(status) else None
            return None
        code = os.waitstatus_to_exitcode(status)
        if code in CONTINUING:
            return code
        if code == 0:
            with contextlib.suppress(OSError):
                self._attempt.beat_file(self._attempt.rank).write_text("done")
        elif code < 0:
            hint = ", perhaps for running out of host memory" if code == -signal.SIGKILL else ""
            self._attempt.record_failure(f"the worker was killed by signal {-code}{hint}", str(self._step))
        elif not self._attempt.failure_file.exists():
            self._attempt.record_failure(f"the worker exited with status {code}", str(self._step))
        if code > 0 and self._attempt.world_size > 1:
            time.sleep(2.5)  # the first exit kills all ranks, so let the others print their stacks first
        return code if code >= 0 else 1

    def _replaced(self) -> bool:
        """After a node failure, a requeued job can start while the old ranks still run."""
        owner = self._attempt.owner()
        self._has_owned |= owner == self._attempt.name
        return self._has_owned and owner not in (None, self._attempt.name)

    def _find_problem(self) -> str | None:
        attempt, now = self._attempt, time.monotonic()
        if self._stopped_since and now - self._stopped_since > self._silence:
            return f"the worker has been stopped for {self._silence:g} s (runtime.silence_seconds)"
        out_of_time = attempt.end_time is not None and time.time() > attempt.end_time - LAST_SECONDS
        if attempt.rank == 0 and out_of_time and not attempt.folder.finished.exists():
            if attempt.progress_file.exists():
                attempt.folder.requeue.touch()
                return "the time limit came before a save; the job resumes from its last checkpoint"
            return "the time limit came before the job had saved anything; raise cluster.time_minutes"
        return self._check_neighbour(now) if now - self._last_beat > self._silence / 6 else None

    def _check_neighbour(self, now: float) -> str | None:
        """Each supervisor watches the next in a ring, so a frozen node is found at a fixed cost per rank."""
        attempt = self._attempt
        neighbour = (attempt.rank + 1) % attempt.world_size
        if self._last_beat and now - self._last_beat > self._silence / 2:
            self._neighbour_seen = now  # this rank was suspended too, so the silence proves nothing
        self._last_beat = now
        with contextlib.suppress(OSError):
            attempt.beat_file(attempt.rank).write_text(f"{os.uname().nodename} {now:.1f}")
        with contextlib.suppress(OSError):
            beat = attempt.beat_file(neighbour).read_text()
            if beat and (beat != self._neighbour_beat or beat == "done"):
                self._neighbour_beat, self._neighbour_seen = beat, now
        exited_cleanly = neighbour == 0 and self._neighbour_beat and not attempt.beat_file(0).exists()
        if self._neighbour_beat and not exited_cleanly and now - self._neighbour_seen > self._silence:
            host = self._neighbour_beat.split()[0]
            return (
                f"rank {neighbour} ({host}) gave no sign of life for {self._silence:g} s "
                "(runtime.silence_seconds)"
            )
        return None

    def _end_worker(self) -> int:
        if str(self._step) != "start-up" or self._attempt.address_file.exists():
            with contextlib.suppress(OSError):
                print(
                    f"rank {self._attempt.rank} was in {self._step}, with these stacks:",
                    file=sys.stderr,
                    flush=True,
                )
            os.kill(self._child, DUMP_STACKS)
            time.sleep(1.5)
        os.kill(self._child, signal.SIGKILL)
        os.waitpid(self._child, 0)
        return 1
