"""What a worker and its supervisor share: a little memory, and a pipe for the supervisor's notices."""

import ctypes
import enum
import mmap
import os
import time
from collections.abc import Iterator

LABEL_BYTES = 256


class Phase(enum.IntEnum):
    """What a rank does next. A worker exits with this, so that each phase starts with a clean device."""

    DONE = 0
    TRAIN = 80
    PROFILE = 81


CONTINUING = (Phase.TRAIN, Phase.PROFILE)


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
        self.shared.step, self.shared.follows_iteration = label.encode()[:LABEL_BYTES], follows_iteration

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
