"""Hands calls to worker processes, and replaces a worker that hangs or dies."""

import contextlib
import json
import selectors
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from real_hpc.errors import UserError
from real_hpc.processes import kill_group
from real_hpc.user_processes.keeper import END

IMPORT_SECONDS = 300
CANCEL_SECONDS = 2.0
"""How long a worker has to cancel async calls itself, before it counts as blocked."""
POLL_SECONDS, EXIT_SECONDS = 0.2, 5.0


class Outcome(NamedTuple):
    result: Any = None
    error: str | None = None
    error_types: tuple[str, ...] = ()
    """The names of the exception's class and of its bases."""
    timed_out: bool = False


@dataclass
class _Call:
    number: int
    function: int
    request: Any
    concurrent: bool
    runs_alone: bool
    is_retry: bool = False


class _Worker:
    def __init__(self, arguments: list[str], is_retry: bool = False) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "real_hpc.user_processes.worker", str(theirs.fileno()), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.socket.setblocking(False)
        self.unsent, self._unread = bytearray(), b""
        self.calls: dict[int, _Call] = {}
        self.ready, self.is_retry = False, is_retry
        self.deadline = time.monotonic() + IMPORT_SECONDS

    def exchange(self) -> list[dict[str, Any]]:
        """Send and receive what is possible without waiting. The caller finds out if the worker has died."""
        with contextlib.suppress(BlockingIOError, ConnectionError):
            del self.unsent[: self.socket.send(self.unsent)]
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while data := self.socket.recv(2**20):
                self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def stop(self) -> None:
        self.process.send_signal(END)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(CANCEL_SECONDS)
        kill_group(self.process.pid)  # in case the keeper itself was killed
        self.process.wait()
        self.socket.close()


class ProcessPool:
    """In each worker, `loader` turns `settings` into a list of `worker.Function`."""

    def __init__(
        self, loader: str, settings: Any, *, workers: int, concurrency: int, timeout_seconds: float
    ) -> None:
        self._arguments = [str(timeout_seconds), loader, json.dumps(settings)]
        self._concurrency, self._timeout_seconds = concurrency, timeout_seconds
        self._timed_out = Outcome(error=f"it timed out after {timeout_seconds:g} s", timed_out=True)
        self._workers = [_Worker(self._arguments) for _ in range(workers)]
        self._descriptions: list[dict[str, Any]] = []
        self._waiting: deque[_Call] = deque()

    def close(self) -> None:
        """An idle worker exits as plain Python does, so it flushes its files and runs `atexit` handlers."""
        idle = [worker for worker in self._workers if worker.ready and not worker.calls]
        for worker in idle:
            worker.socket.close()
        deadline = time.monotonic() + EXIT_SECONDS
        for worker in self._workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(deadline - time.monotonic() if worker in idle else 0)
            worker.stop()

    def descriptions(self) -> list[dict[str, Any]]:
        """Waits until a worker has imported the functions."""
        while not self._descriptions:
            self._advance()
        return self._descriptions

    def run(self, requests: list[tuple[int, Any]]) -> Iterator[tuple[int, Outcome]]:
        """Takes (function, request) pairs. Yields each one's index and outcome as soon as it ends."""
        concurrent = [each["concurrent"] for each in self.descriptions()]
        self._waiting += (
            _Call(n, f, request, concurrent[f], not concurrent[f]) for n, (f, request) in enumerate(requests)
        )
        while self._waiting or any(worker.calls for worker in self._workers):
            self._assign()
            yield from self._advance()

    def _assign(self) -> None:
        while self._waiting:
            call = self._waiting[0]
            if call.concurrent and sum(len(worker.calls) for worker in self._workers) >= self._concurrency:
                return
            free = [
                worker
                for worker in self._workers
                if worker.ready
                and not any(call.runs_alone or other.runs_alone for other in worker.calls.values())
            ]
            if not free:
                return
            worker = min(free, key=lambda worker: len(worker.calls))
            worker.calls[call.number] = self._waiting.popleft()
            worker.unsent += json.dumps([call.number, call.function, call.request]).encode() + b"\n"
            self._extend_deadline(worker, call)

    def _extend_deadline(self, worker: _Worker, call: _Call) -> None:
        worker.deadline = time.monotonic() + self._timeout_seconds + CANCEL_SECONDS * call.concurrent

    def _advance(self) -> list[tuple[int, Outcome]]:
        with selectors.PollSelector() as selector:
            for worker in self._workers:
                writes = selectors.EVENT_WRITE if worker.unsent else 0
                selector.register(worker.socket, selectors.EVENT_READ | writes)
            selector.select(POLL_SECONDS)
        outcomes = []
        for worker in list(self._workers):
            status = worker.process.poll()  # first, so that its last replies are still read
            for reply in worker.exchange():
                outcomes += self._accept(worker, reply)
            if status is not None or (
                (worker.calls or not worker.ready) and time.monotonic() > worker.deadline
            ):
                outcomes += self._replace(worker, status)
        return outcomes

    def _accept(self, worker: _Worker, reply: dict[str, Any]) -> list[tuple[int, Outcome]]:
        if not worker.ready:
            if "error" in reply:
                raise UserError(reply["error"])
            worker.ready, self._descriptions = True, reply["functions"]
            return []
        call = worker.calls.pop(reply["number"])
        self._extend_deadline(worker, call)
        outcome = Outcome(reply.get("result"), reply.get("error"), tuple(reply.get("types", ())))
        return [(call.number, self._timed_out if "timed_out" in reply else outcome)]

    def _replace(self, worker: _Worker, status: int | None) -> list[tuple[int, Outcome]]:
        """A call is blamed only if it ran alone. A death may also come from outside, such as from Slurm."""
        worker.stop()
        ended = f"its process ended with status {status}"
        if not worker.ready and (worker.is_retry or status is None):
            raise UserError(f"its import took over {IMPORT_SECONDS} s" if status is None else ended)
        self._workers[self._workers.index(worker)] = _Worker(self._arguments, is_retry=not worker.ready)
        outcomes = []
        for call in worker.calls.values():
            if status is None and len(worker.calls) == 1:
                outcomes.append((call.number, self._timed_out))
            elif call.is_retry and len(worker.calls) == 1:
                outcomes.append((call.number, Outcome(error=ended)))
            else:
                call.runs_alone |= call.is_retry or status is None
                call.is_retry = True
                self._waiting.append(call)
        return outcomes
