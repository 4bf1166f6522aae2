"""Hands calls to worker processes, and replaces a worker that hangs or dies."""

import contextlib
import itertools
import json
import math
import os
import selectors
import socket
import subprocess
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from real_hpc.core.errors import UserError
from real_hpc.core.processes import kill_group
from real_hpc.user_code.reaper import END
from real_hpc.user_code.running import RunningMark

IMPORT_SECONDS = 300
CANCEL_SECONDS = 2.0
"""How long a worker has to cancel async calls itself, before it counts as blocked."""
POLL_SECONDS = 0.2
EXIT_SECONDS = 5.0
GROWTH_SECONDS = 0.05
"""A pool that may grow adds workers when a call has waited this long."""
MOST_LOST_WORKERS = 3
"""A call without a time limit fails when this many of its workers have died of no known call."""


class Outcome(NamedTuple):
    result: Any = None
    error: str | None = None
    error_types: tuple[str, ...] = ()
    """The names of the exception's class and of its bases."""
    timed_out: bool = False


class Call(NamedTuple):
    function: int
    request: Any
    worker: int | None = None
    """The worker that must run the call, because it holds an environment. It takes only such calls."""
    runs_alone: bool = False
    """Keeps an async call from overlapping with others, so that it alone can cause a hang or a crash."""
    on_start: Callable[[], None] | None = None
    """The pool calls this whenever it sends the call to a worker."""


@dataclass
class _Call:
    number: int
    given: Call
    concurrent: bool
    runs_alone: bool
    submitted: float
    is_retry: bool = False
    sent: float = 0.0
    lost_workers: int = 0


class _Worker:
    def __init__(self, arguments: list[str], is_retry: bool = False) -> None:
        # The settings may hold a secret, and every user of a node can read a command line.
        *arguments, settings = arguments
        self.socket, theirs = socket.socketpair()
        with theirs, open(os.memfd_create("running call"), "r+b") as shared:
            self.running = RunningMark(shared.fileno())
            descriptors = [theirs.fileno(), shared.fileno()]
            self.process = subprocess.Popen(
                [sys.executable, "-m", "real_hpc.user_code.worker", *map(str, descriptors), *arguments],
                env=os.environ | {"REAL_HPC_SETTINGS": settings},
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=descriptors,
                process_group=0,
            )
        self.socket.setblocking(False)
        self.unsent = bytearray()
        self._unread = bytearray()
        self.calls: dict[int, _Call] = {}
        self.cancelled: set[int] = set()
        self.ready = False
        self.is_retry = is_retry
        self.deadline = time.monotonic() + IMPORT_SECONDS

    @property
    def is_open(self) -> bool:
        return self.ready and not any(call.runs_alone for call in self.calls.values())

    def is_overdue(self, now: float) -> bool:
        return bool(self.calls or not self.ready) and now > self.deadline

    def exchange(self) -> list[dict[str, Any]]:
        """Sends and receives what it can without waiting. The caller checks whether the worker has died."""
        with contextlib.suppress(BlockingIOError, ConnectionError):
            del self.unsent[: self.socket.send(self.unsent)]
        known = len(self._unread)
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while data := self.socket.recv(2**20):
                self._unread += data
        if self._unread.find(b"\n", known) < 0:  # Only the new piece of a long reply is searched.
            return []
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def stop(self) -> None:
        self.process.send_signal(END)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(CANCEL_SECONDS)
        kill_group(self.process.pid)  # The reaper itself may have been killed.
        self.process.wait()
        self.socket.close()


class ProcessPool:
    """In each worker, `loader` turns `settings` into a list of `worker.Function`.

    With an infinite `timeout_seconds`, calls are long and must be async, and their owner cancels them.
    """

    def __init__(
        self,
        loader: str,
        settings: Any,
        *,
        workers: int,
        concurrency: int,
        timeout_seconds: float,
        most_workers: int = 0,
    ) -> None:
        self._arguments = [str(timeout_seconds), loader, json.dumps(settings)]
        self._concurrency = concurrency
        self._timeout_seconds = timeout_seconds
        self._timed_out = Outcome(error=f"it timed out after {timeout_seconds:g} s", timed_out=True)
        self._workers = [_Worker(self._arguments) for _ in range(workers)]
        self._descriptions: list[dict[str, Any]] = []
        # Waiting calls are keyed by the worker that they need, so that no step looks through all of them.
        self._waiting: defaultdict[int | None, deque[_Call]] = defaultdict(deque)
        self._most_workers = most_workers
        self._numbers = itertools.count()
        self._reserved: set[int] = set()
        self.is_abandoned = False
        """Another thread sets this to end a wait for a slow import."""
        self.busy_seconds = 0.0
        """How long the workers have taken for the calls that ended. Async calls share their workers."""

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
            if self.is_abandoned:
                raise UserError("the pool was closed while its functions were still being imported")
            self.advance()
        return self._descriptions

    def submit(self, call: Call) -> int:
        """Returns the number under which `advance` will give the call's outcome."""
        concurrent = self.descriptions()[call.function]["concurrent"]
        number = next(self._numbers)
        runs_alone = call.runs_alone or not concurrent
        self._waiting[call.worker].append(_Call(number, call, concurrent, runs_alone, time.monotonic()))
        if call.worker is not None:
            self._reserved.add(call.worker)
            self._add_workers(1 + call.worker - len(self._workers))
        return number

    def cancel(self, numbers: set[int]) -> None:
        """Has those of the calls time out that are running. A worker that does not respond is replaced."""
        for worker in self._workers:
            for number in numbers & worker.calls.keys() - worker.cancelled:
                worker.unsent += json.dumps([number, None, None]).encode() + b"\n"
                worker.cancelled.add(number)
                worker.deadline = time.monotonic() + CANCEL_SECONDS

    def advance(self, interrupter: socket.socket | None = None) -> list[tuple[int, Outcome]]:
        """Waits briefly for outcomes, or until `interrupter` can be read."""
        self._assign()
        self._grow()
        with selectors.PollSelector() as selector:
            for worker in self._workers:
                writes = selectors.EVENT_WRITE if worker.unsent else 0
                selector.register(worker.socket, selectors.EVENT_READ | writes)
            if interrupter:
                selector.register(interrupter, selectors.EVENT_READ)
            events = selector.select(GROWTH_SECONDS if any(self._waiting.values()) else POLL_SECONDS)
        outcomes = []
        active = {event.fileobj for event, _ in events}
        now = time.monotonic()
        for worker in list(self._workers):
            if active and worker.socket not in active and not worker.is_overdue(now):
                continue
            status = worker.process.poll()  # This comes first, so that a dead worker's last replies are read.
            for reply in worker.exchange():
                outcomes += self._accept(worker, reply)
            if status is not None or worker.is_overdue(now):
                outcomes += self._replace(worker, status)
        return outcomes

    def _add_workers(self, count: int) -> None:
        self._workers += [_Worker(self._arguments) for _ in range(count)]

    def _grow(self) -> None:
        """The pool at most doubles at a time, because quick calls are soon done without more workers."""
        count = len(self._workers) - len(self._reserved)
        late = time.monotonic() - GROWTH_SECONDS
        if count < self._most_workers and all(worker.ready for worker in self._workers):
            first = itertools.islice(self._waiting[None], self._most_workers)
            overdue = sum(call.runs_alone and call.submitted < late for call in first)
            self._add_workers(min(overdue, count, self._most_workers - count))

    def _assign(self) -> None:
        """Sends calls in the order of their submission, as far as their workers are open."""
        running = sum(len(worker.calls) for worker in self._workers)
        open_workers = {number: worker for number, worker in enumerate(self._workers) if worker.is_open}
        held = []
        while call := self._oldest_call_for(open_workers):
            if call.concurrent and running >= self._concurrency:
                break
            bound = call.given.worker
            self._waiting[bound].popleft()
            wanted = open_workers.keys() - self._reserved if bound is None else {bound}
            load, number = min((len(open_workers[each].calls), each) for each in wanted)
            if load and call.runs_alone:
                held.append(call)
            else:
                self._send(open_workers[number], call)
                running += 1
            # A call that waits for a worker keeps later calls from that worker, so it cannot starve.
            if call.runs_alone:
                del open_workers[number]
        for call in reversed(held):
            self._waiting[call.given.worker].appendleft(call)

    def _oldest_call_for(self, workers: dict[int, _Worker]) -> _Call | None:
        queues = (self._waiting[number if number in self._reserved else None] for number in workers)
        return min((queue[0] for queue in queues if queue), key=lambda call: call.number, default=None)

    def _send(self, worker: _Worker, call: _Call) -> None:
        worker.calls[call.number] = call
        call.sent = time.monotonic()
        if call.given.on_start:
            call.given.on_start()
        worker.unsent += json.dumps([call.number, call.given.function, call.given.request]).encode() + b"\n"
        self._extend_deadline(worker, call)

    def _extend_deadline(self, worker: _Worker, call: _Call) -> None:
        seconds = (
            CANCEL_SECONDS if worker.cancelled else self._timeout_seconds + CANCEL_SECONDS * call.concurrent
        )
        worker.deadline = time.monotonic() + seconds

    def _accept(self, worker: _Worker, reply: dict[str, Any]) -> list[tuple[int, Outcome]]:
        if not worker.ready:
            if "error" in reply:
                raise UserError(reply["error"])
            worker.ready = True
            self._descriptions = reply["functions"]
            return []
        call = worker.calls.pop(reply["number"])
        worker.cancelled.discard(call.number)
        share = len(self._workers) / self._concurrency if call.concurrent else 1.0
        self.busy_seconds += share * (time.monotonic() - call.sent)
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
        if math.isinf(self._timeout_seconds):
            return self._restart_long_calls(
                worker, self._timed_out if status is None else Outcome(error=ended)
            )
        outcomes = []
        for call in worker.calls.values():
            if status is None and len(worker.calls) == 1:
                outcomes.append((call.number, self._timed_out))
            elif (call.is_retry or call.given.runs_alone) and len(worker.calls) == 1:
                outcomes.append((call.number, Outcome(error=ended)))
            else:
                call.runs_alone |= call.is_retry or status is None
                call.is_retry = True
                self._waiting[call.given.worker].append(call)
        return outcomes

    def _restart_long_calls(self, worker: _Worker, failure: Outcome) -> list[tuple[int, Outcome]]:
        """Long calls cannot take turns at running alone, so the call that was running is blamed."""
        culprit = worker.running.number
        outcomes = []
        for call in worker.calls.values():
            call.lost_workers += culprit not in worker.calls
            is_blamed = call.number == culprit and (failure.timed_out or call.is_retry)
            if is_blamed or call.lost_workers == MOST_LOST_WORKERS:
                outcomes.append((call.number, failure))
            else:
                call.is_retry |= call.number == culprit  # A first death may have come from outside.
                self._waiting[call.given.worker].append(call)
        return outcomes
