"""Puts the stacks of a worker's threads in its log, without risk to the weights that it may yet save.

faulthandler's signal handler reads other threads' frames without the GIL, and can crash the process if they
are running. So a worker that holds weights is asked first. If it cannot answer, native code holds the GIL,
and its threads stand still.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback

from real_hpc.supervision.worker_state import WorkerState

DUMP_STACKS = signal.SIGRTMIN
SHOW_STACKS = "stacks"
STACKS_ANSWER_SECONDS = 0.5


def ask_for_stacks(worker: int, state: WorkerState) -> None:
    if state.shared.can_rescue:
        state.notify(SHOW_STACKS)
        end = time.monotonic() + STACKS_ANSWER_SECONDS
        while not state.shared.has_read_stacks and time.monotonic() < end:
            time.sleep(0.01)
    if not state.shared.has_read_stacks:
        os.kill(worker, DUMP_STACKS)


def show_stacks(state: WorkerState) -> None:
    """It leaves out source lines, because the file system may be what is stuck."""
    names, lines = {thread.ident: thread.name for thread in threading.enumerate()}, []
    for thread, newest in sys._current_frames().items():
        lines.append(f"Thread {names.get(thread, thread)} (most recent call first):")
        for frame, line in traceback.walk_stack(newest):
            lines.append(f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}')
    state.shared.has_read_stacks = True
    with contextlib.suppress(OSError):
        print("\n".join(lines), file=sys.__stderr__, flush=True)
