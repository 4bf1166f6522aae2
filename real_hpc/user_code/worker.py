"""A process that calls users' functions. Each request and each reply is one JSON line on a socket.

Everything runs on the main thread, so functions can use `signal.alarm`. Async functions share one event loop.
The loop is paused while a plain function runs, so that function may start a loop of its own.
"""

import asyncio
import contextlib
import contextvars
import inspect
import json
import math
import os
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Protocol

from real_hpc.core.errors import UserError
from real_hpc.core.secrets import without_exported_secrets
from real_hpc.user_code.loading import describe_exception, load_name, split_reference
from real_hpc.user_code.reaper import fork_under_reaper
from real_hpc.user_code.running import NO_CALL, RunningMark

_CALL = contextvars.ContextVar("call", default=NO_CALL)
"""The number of the call that a task belongs to. The tasks that it starts inherit this."""


class Function(Protocol):
    """A user's function, wrapped so that it takes and gives JSON values."""

    description: dict[str, Any]
    """The pool receives this. Its key `concurrent` says whether calls return awaitables, and may overlap."""

    def __call__(self, request: Any) -> Any: ...


class _Loop(asyncio.SelectorEventLoop):
    """This loop's clock stops while a plain function blocks the async calls, so that they do not time out."""

    _paused_seconds = 0.0

    def time(self) -> float:
        return time.monotonic() - self._paused_seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._paused_seconds += time.monotonic() - started


class _MarkingLoop(_Loop):
    """This loop shows the pool which call has blocked or killed the process."""

    def __init__(self, running: RunningMark) -> None:
        super().__init__()
        self._running = running

    def call_soon(self, callback: Callable[..., Any], *arguments: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        return super().call_soon(self._run_marked, callback, arguments, context=context)

    def _run_marked(self, callback: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._running.number = _CALL.get()
        callback(*arguments)
        self._running.number = NO_CALL


class _Server:
    def __init__(self, connection: socket.socket, running: RunningMark, timeout_seconds: float) -> None:
        self._connection = connection
        self._running = running
        self._timeout_seconds = timeout_seconds
        self._loop = _MarkingLoop(running) if math.isinf(timeout_seconds) else _Loop()
        asyncio.set_event_loop(self._loop)
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._abandoned: set[int] = set()
        self._stalled = False
        self._timer: asyncio.TimerHandle | None = None

    def send(self, message: dict[str, Any]) -> None:
        if message.get("number") not in self._abandoned:
            self._connection.sendall(json.dumps(message, default=str).encode() + b"\n")

    def serve(self, functions: list[Function]) -> None:
        unread = bytearray()
        while data := self._receive():
            unread += data
            if b"\n" not in data:
                continue
            *lines, unread = unread.split(b"\n")
            for number, index, request in map(json.loads, lines):
                if index is None:
                    self._abandon(number)
                    continue
                with self._replying_errors(number):
                    with self._loop.paused() if self._tasks else contextlib.nullcontext():
                        result = functions[index](request)
                    if inspect.isawaitable(result):
                        self._tasks[number] = self._loop.create_task(self._finish(number, result))
                        self._restart_timer()
                    else:
                        self.send({"number": number, "result": result})

    def _abandon(self, number: int) -> None:
        """The reply does not wait for the call, which may ignore its cancellation."""
        if number in self._tasks:
            self._tasks[number].cancel()
            self.send({"number": number, "timed_out": True})
            self._abandoned.add(number)

    def _receive(self) -> bytes:
        """Async calls run during the wait."""
        readable = asyncio.Event()
        self._loop.add_reader(self._connection, readable.set)
        self._loop.run_until_complete(readable.wait())
        return self._connection.recv(2**20)

    @contextlib.contextmanager
    def _replying_errors(self, number: int) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            self.send({"number": number, "timed_out": True})
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, UserError) else f"it raised {describe_exception(error)}"
            types = [each.__name__ for each in type(error).__mro__]
            self.send({"number": number, "error": without_exported_secrets(cause), "types": types})

    async def _finish(self, number: int, call: Awaitable[Any]) -> None:
        _CALL.set(number)
        self._running.number = number
        with self._replying_errors(number):
            self.send({"number": number, "result": await call})
            self._stalled = False
        del self._tasks[number]
        self._restart_timer()

    def _restart_timer(self) -> None:
        """Calls time out only while none ends, because they may be queueing for the user's own semaphore."""
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(self._timeout_seconds, self._cancel_calls)

    def _cancel_calls(self) -> None:
        """At first this cancels only the oldest call, which may hold what the other calls wait for."""
        for task in list(self._tasks.values())[: None if self._stalled else 1]:
            task.cancel()
        self._stalled = bool(self._tasks)


def main() -> None:
    """The arguments are the socket, the `RunningMark`, the time limit, and a loader as `module:name`."""
    descriptor, shared, timeout_seconds, loader = sys.argv[1:]
    settings = os.environ.pop("REAL_HPC_SETTINGS")  # This is the loader's JSON input.
    del sys.argv[1:]  # A user's module may parse the arguments.
    fork_under_reaper()
    os.set_inheritable(int(descriptor), False)
    running = RunningMark(int(shared))
    os.close(int(shared))
    server = _Server(socket.socket(fileno=int(descriptor)), running, float(timeout_seconds))
    try:
        functions = load_name(*split_reference(loader))(json.loads(settings))
    except UserError as error:
        server.send({"error": str(error)})
        return
    server.send({"functions": [function.description for function in functions]})
    server.serve(functions)


if __name__ == "__main__":
    main()
