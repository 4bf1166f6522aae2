"""Puts the stacks of a worker's threads in its log.

faulthandler's signal handler reads other threads' frames without the GIL, and can crash the process if they
are running. So a worker that may yet save its weights is asked first. It gets the signal only if it does not
answer, as when native code is stuck with the GIL.
"""

import contextlib
import gc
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
POLLS = 50


def ask_for_stacks(worker: int, state: WorkerState) -> None:
    if state.shared.can_rescue:
        state.notify(SHOW_STACKS)
        for _ in range(POLLS):  # counted, so that a pause of the whole node does not use up the wait
            time.sleep(STACKS_ANSWER_SECONDS / POLLS)
            if state.shared.has_read_stacks:
                return
    os.kill(worker, DUMP_STACKS)


def show_stacks(state: WorkerState) -> None:
    """It leaves out source lines, because the file system may be what is stuck."""
    gc.disable()  # a collection inside this call can deadlock Python 3.11 (CPython issue 106883)
    newest_frames = sys._current_frames()
    gc.enable()
    names, lines = {thread.ident: thread.name for thread in threading.enumerate()}, []
    for thread, newest in newest_frames.items():
        lines.append(f"Thread {names.get(thread, thread)} (most recent call first):\n")
        for frame, line in traceback.walk_stack(newest):
            lines.append(f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n')
    state.shared.has_read_stacks = True
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode("".join(lines)))  # a stuck thread may hold sys.stderr's lock
