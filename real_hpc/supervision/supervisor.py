"""Every rank is a worker process under a small supervisor, which imports no torch.

A worker that is killed, stopped, or stuck inside native code cannot report that. Its supervisor can,
and it also kills its own worker as soon as any rank of the job has failed.
"""

import contextlib
import dataclasses
import faulthandler
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from real_hpc.errors import UserError
from real_hpc.processes import die_with_parent
from real_hpc.supervision.attempt import Attempt
from real_hpc.supervision.watchdog import CONTINUING, DUMP_STACKS, STOP_SIGNALS, CurrentStep, Phase, Watchdog

PEER_GRACE_SECONDS = 5
_PEER_ERRORS = ("gloo", "NCCL", "Connection", "DistNetworkError", "DistStoreError", "DistBackendError")


Work = Callable[[Attempt, Phase, CurrentStep], Phase]


def fail(attempt: Attempt, error: BaseException, step: str) -> NoReturn:
    """Record an error and exit at once: an orderly exit would wait for peers that are stuck."""
    cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    if not isinstance(error, UserError):
        with contextlib.suppress(OSError):
            traceback.print_exception(error)
        if any(word in cause for word in _PEER_ERRORS):
            # A lost connection is usually caused by another rank's failure, which must be recorded first.
            time.sleep(PEER_GRACE_SECONDS)
    attempt.record_failure(cause, step, users_mistake=isinstance(error, UserError))
    os._exit(2 if isinstance(error, UserError) else 1)


@contextlib.contextmanager
def recorded_failures(attempt: Attempt) -> Iterator[None]:
    """For the short stages, which have no supervisor."""
    try:
        yield
    except Exception as error:
        fail(attempt, error, "")


def supervise(attempt: Attempt, work: Work, silence_seconds: float) -> int:
    """Run each phase of `work` in a child process, and return the rank's exit status."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS, signal.SIGCHLD})
    step = CurrentStep()
    attempt.beat_file(attempt.rank).parent.mkdir(parents=True, exist_ok=True)
    attempt.beat_file(attempt.rank).write_text("0")
    if attempt.rank == 0:
        try:
            attempt.claim_folder(silence_seconds)
        except UserError as error:
            fail(attempt, error, str(step))
    status: int = Phase.TRAIN
    try:
        while status in CONTINUING:
            if (child := os.fork()) == 0:
                _run_worker(attempt, work, Phase(status), step)
            status = Watchdog(attempt, child, step, silence_seconds).run()
            attempt = dataclasses.replace(attempt, restarts=attempt.restarts + 1)
            step.set("start-up")
        return status
    finally:
        if attempt.rank == 0:
            attempt.beat_file(0).unlink(missing_ok=True)


def _run_worker(attempt: Attempt, work: Work, phase: Phase, step: CurrentStep) -> NoReturn:
    try:
        die_with_parent()
        # Slurm signals every process of a job. The supervisor passes the request to the master.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, set())
        faulthandler.enable(sys.__stderr__ or 2)
        faulthandler.register(DUMP_STACKS, sys.__stderr__ or 2)
        following = work(attempt, phase, step)
        sys.stdout.flush()
    except BaseException as error:
        fail(attempt, error, str(step))
    os._exit(following)
