"""Runs a process pool on a thread of its own, so that users' functions work while a rank decodes."""

import queue
import socket
import threading
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from real_hpc.user_code.pool import Call, Outcome, ProcessPool

Result = TypeVar("Result")
Task = Generator[list[Call], list[Outcome], Result]
"""A task yields calls that may run concurrently, and is sent their outcomes in the same order."""


@dataclass
class _Running:
    task: Task[Any]
    future: Future[Any]
    outcomes: dict[int, Outcome | None] = field(default_factory=dict)
    """The outcomes so far, keyed by the numbers of the calls that the task waits for."""


class BackgroundPool:
    def __init__(self, pool: ProcessPool) -> None:
        self._pool = pool
        self._new = queue.SimpleQueue[_Running | None]()
        self._bell, self._listener = socket.socketpair()
        self._by_call: dict[int, _Running] = {}
        # The pool's workers end with the thread that started them, so this thread lives until `close`.
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def start(self, task: Task[Result]) -> Future[Result]:
        running = _Running(task, Future())
        self._hand_over(running)
        return running.future

    def cancel(self, futures: set[Future[Any]]) -> None:
        """Has the running calls of these tasks time out."""

        def task() -> Task[None]:
            yield []
            self._pool.cancel({number for number, each in self._by_call.items() if each.future in futures})

        self.start(task())

    def close(self) -> None:
        self._pool.is_abandoned = True
        self._hand_over(None)
        self._thread.join()
        self._bell.close()
        self._listener.close()

    def _hand_over(self, running: _Running | None) -> None:
        self._new.put(running)
        self._bell.send(b"\0")

    def _next_new(self) -> _Running | None:
        self._listener.recv(1)
        return self._new.get()

    def _serve(self) -> None:
        try:
            while True:
                if self._by_call and self._new.empty():
                    self._collect()
                elif running := self._next_new():
                    self._step(running, None)
                else:
                    return
        except Exception as error:  # The pool cannot start workers, so every task must fail.
            for future in {running.future for running in self._by_call.values()}:
                future.set_exception(error)
            while running := self._next_new():
                running.future.set_exception(error)
        finally:
            self._pool.close()

    def _collect(self) -> None:
        for number, outcome in self._pool.advance(self._listener):
            if running := self._by_call.pop(number, None):
                running.outcomes[number] = outcome
                if None not in running.outcomes.values():
                    self._step(running, list(running.outcomes.values()))

    def _step(self, running: _Running, outcomes: Any) -> None:
        try:
            while not (calls := running.task.send(outcomes)):
                outcomes = []
            running.outcomes = dict.fromkeys([self._pool.submit(call) for call in calls])
            self._by_call |= dict.fromkeys(running.outcomes, running)
        except StopIteration as end:
            running.future.set_result(end.value)
        except Exception as error:
            running.future.set_exception(error)
