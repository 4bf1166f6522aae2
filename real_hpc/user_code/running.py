"""Shows a pool which call has blocked or killed one of its workers."""

import mmap
import os

NO_CALL = -1


class RunningMark:
    """The number of the async call whose code is running, in memory that the worker shares with the pool."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, 8)
        self._cell = memoryview(mmap.mmap(descriptor, 8)).cast("q")
        self.number = NO_CALL

    @property
    def number(self) -> int:
        return self._cell[0]

    @number.setter
    def number(self, number: int) -> None:
        self._cell[0] = number
