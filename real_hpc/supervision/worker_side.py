"""A worker's side of supervision: it says what it is doing, records its errors, and answers notices.

The supervisor imports this file too, so it needs no torch.
"""

import contextlib
import ctypes
import gc
import mmap
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

from real_hpc.backend.faults import lacks_memory_outside_torch, setup_mistake
from real_hpc.core.errors import Diverged, EngineDied, PlanTooLarge, Stalled, UserError
from real_hpc.core.retries import may_pass, scaled
from real_hpc.supervision.state import FAILURE, Attempt, Kind, Mark, read_failure

if TYPE_CHECKING:
    from real_hpc.checkpoints.saving import Saver
    from real_hpc.runtime.master import Master
    from real_hpc.supervision.deadline import Deadline

LABEL_BYTES = 256
SHOW_STACKS = "stacks"
"""This notice asks a worker for its stacks. All other notices are the names of marks."""
PEER_GRACE_SECONDS = 5
STOP_GRACE_SECONDS = 1.5
"""If the running iterations end within this time of a stop, an ordinary save makes a rescue needless."""
RECORD_SECONDS = 5
_PEER_WORDS = ("gloo", "NCCL", "Connection", "DistNetworkError", "DistStoreError", "DistBackendError")
_DEVICE_WORDS = ("CUDA error", "CUDA driver", "CUDA unknown error", "CUBLAS_STATUS", "cuDNN error")


class _Shared(ctypes.Structure):
    """Times are those of `time.monotonic`, and 0 means never."""

    _fields_ = [
        ("step", ctypes.c_char * LABEL_BYTES),
        ("follows_iteration", ctypes.c_int64),
        ("alarm_cause", ctypes.c_char * LABEL_BYTES),
        ("alarm_time", ctypes.c_double),
        ("can_rescue", ctypes.c_bool),
        ("rescue_until", ctypes.c_double),
        ("has_read_stacks", ctypes.c_bool),
        ("exit_status", ctypes.c_int),
    ]


class WorkerState:
    """What a worker and its supervisor share: a little memory, and a pipe for the supervisor's notices."""

    def __init__(self) -> None:
        self.shared = _Shared.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Shared)))
        self._reader, self._writer = os.pipe()
        self.reset()

    def reset(self) -> None:
        ctypes.memset(ctypes.addressof(self.shared), 0, ctypes.sizeof(self.shared))
        self.set_step("start-up")

    @property
    def step(self) -> str:
        return self.shared.step.decode(errors="replace")

    def set_step(self, label: str, follows_iteration: int = 0) -> None:
        self.shared.step = label.encode()[:LABEL_BYTES]
        self.shared.follows_iteration = follows_iteration

    def set_alarm(self, task: str | None, seconds: float = 0.0, setting: str = "stuck_seconds") -> None:
        """The supervisor ends the attempt unless the alarm is set again in time. `None` turns it off."""
        cause = f"{task} did not end in {seconds:g} s (runtime.{setting})"
        self.shared.alarm_time = 0.0
        if task:
            self.shared.alarm_cause = cause.encode()[:LABEL_BYTES]
            self.shared.alarm_time = time.monotonic() + seconds

    def overdue_task(self) -> str | None:
        is_overdue = 0 < self.shared.alarm_time < time.monotonic()
        return self.shared.alarm_cause.decode(errors="replace") if is_overdue else None

    def notify(self, notice: str) -> None:
        os.write(self._writer, f"{notice}\n".encode())

    def notices(self) -> Iterator[str]:
        with open(self._reader, closefd=False) as pipe:
            yield from map(str.strip, pipe)


def kind_of(error: BaseException) -> Kind:
    if isinstance(error, PlanTooLarge) or lacks_memory_outside_torch(error):
        return Kind.MEMORY
    if setup_mistake(error):
        return Kind.REPEATS
    if isinstance(error, EngineDied):
        return Kind.NODE
    if isinstance(error, Stalled):
        return Kind.STALL
    text = f"{type(error).__name__}: {error}"
    # Libraries written in Rust report an OS error only in their text.
    if may_pass(error) or (not isinstance(error, UserError) and "(os error" in text):
        return Kind.STORAGE
    if isinstance(error, RuntimeError) and "device-side assert" not in text:
        if any(word in text for word in _PEER_WORDS):
            return Kind.PEER
        if any(word in text for word in _DEVICE_WORDS):
            return Kind.NODE
    return Kind.REPEATS


def fail(attempt: Attempt, error: BaseException, state: WorkerState, step: str | None = None) -> NoReturn:
    """Records an error, and exits without waiting for peers that may be stuck.

    A rank that holds weights stays until its supervisor ends it, so that another thread can save them.
    """
    if mistake := setup_mistake(error):
        error = UserError(mistake)
    kind = kind_of(error)
    is_explained = isinstance(error, UserError)
    if not is_explained:
        with contextlib.suppress(OSError):
            traceback.print_exception(error)
    if kind == Kind.PEER:
        # The other rank's failure is the cause, so it must be recorded first.
        time.sleep(scaled(PEER_GRACE_SECONDS))
    is_mistake = is_explained and kind in (Kind.REPEATS, Kind.MEMORY)
    attempt.record_failure(
        kind,
        str(error) if is_explained else f"{type(error).__name__}: {error}",
        step or state.step,
        users_mistake=is_mistake,
        follows_iteration=0 if step else state.shared.follows_iteration,
    )
    status = 2 if is_mistake else 1
    if not state.shared.can_rescue or isinstance(error, Diverged):
        os._exit(status)
    state.shared.exit_status = status
    os.kill(os.getppid(), signal.SIGCHLD)
    while True:
        threading.Event().wait()


@dataclass
class Rescuer:
    """Saves the last finished iteration after a failure, or when a stop cannot wait for the work under way.

    Weights are sound until the next update begins, which is for most of an iteration. The workers may be
    stuck, so threads beside them do the work, and any rank that has begun to update refuses.
    """

    attempt: Attempt
    state: WorkerState
    deadline: "Deadline"
    saver: "Saver"
    master: "Master | None"
    one_at_a_time: threading.Lock = field(default_factory=threading.Lock)

    def start(self) -> None:
        self.state.shared.can_rescue = True
        threading.Thread(target=self._listen, name="rescue", daemon=True).start()

    def _listen(self) -> None:
        for notice in self.state.notices():
            if notice == SHOW_STACKS:
                _start_thread(_show_stacks, self.state)
            elif notice.startswith(Mark.RESCUE):
                _start_thread(self.saver.rescue, int(notice.removeprefix(Mark.RESCUE)))
            elif self.master:
                _start_thread(self._after_stop if notice == Mark.STOP else self._after_failure, self.master)

    def _after_stop(self, master: "Master") -> None:
        """Saves each iteration that still ends, because the ordinary save comes only after the last one."""
        while True:
            time.sleep(STOP_GRACE_SECONDS)
            tried = master.progress.iteration
            if not master.is_saving():
                self._save(master)
            while master.progress.iteration == tried:
                if not master.is_running:
                    return
                time.sleep(0.1)

    def _after_failure(self, master: "Master") -> None:
        deadline = self.deadline
        shared = self.state.shared
        earlier_work_ends = time.monotonic() + deadline.earlier_work_seconds()
        shared.rescue_until = earlier_work_ends + RECORD_SECONDS + 2 * deadline.rescue_seconds()
        try:
            failed_after = self._failed_after()
            # Other ranks may still be finishing the iteration before the one that failed.
            while failed_after > master.progress.iteration and master.is_running:
                if time.monotonic() > earlier_work_ends or deadline.lost_ranks():
                    break
                time.sleep(0.1)
            if not self._save(master):  # A slow save may still succeed.
                master.committer.wait(shared.rescue_until - time.monotonic())
        finally:
            shared.rescue_until = 0.0

    def _failed_after(self) -> int:
        """A failure's record comes a moment after its mark, or never if the disk is what failed."""
        end = time.monotonic() + RECORD_SECONDS
        while time.monotonic() < end:
            if failure := read_failure(self.attempt.directory / FAILURE):
                return failure.follows_iteration or 0
            time.sleep(0.1)
        return 0

    def _save(self, master: "Master") -> bool:
        """Returns whether the last finished iteration is saved now."""
        with self.one_at_a_time:
            # A save that is under way never ends if a rank failed before it wrote its part.
            master.committer.wait(self.deadline.rescue_seconds())
            progress = master.progress
            return master.committer.rescue(
                progress, self.attempt.mark_file(Mark.RESCUE, progress.iteration).touch
            )


def _start_thread(work: Callable[..., None], argument: object) -> None:
    """Each notice gets a thread, because its work may block or fail, and later notices must still be read."""
    threading.Thread(target=work, args=[argument], daemon=True).start()


def _show_stacks(state: WorkerState) -> None:
    """Writes all threads' stacks without source lines, because the file system may be what is stuck."""
    gc.disable()  # A collection inside the next call can deadlock Python 3.11 (CPython issue 106883).
    newest_frames = sys._current_frames()
    gc.enable()
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    lines = []
    for thread, newest in newest_frames.items():
        lines.append(f"Thread {names.get(thread, thread)} (most recent call first):\n")
        for frame, line in traceback.walk_stack(newest):
            lines.append(f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n')
    state.shared.has_read_stacks = True
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode("".join(lines)))  # A stuck thread may hold sys.stderr's lock.
