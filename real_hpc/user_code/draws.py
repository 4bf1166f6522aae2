"""Gives each call of a user's function random draws of its own, in a process that runs many."""

import random
import sys
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any


def seed_modules(seed: int) -> None:
    """Makes a function's random draws depend on its call, and not on its process."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _saved_states() -> list[tuple[Callable[[Any], Any], Any]]:
    """Each module's state, with the function that restores it."""
    saved: list[tuple[Callable[[Any], Any], Any]] = [(random.setstate, random.getstate())]
    if numpy := sys.modules.get("numpy"):
        saved.append((numpy.random.set_state, numpy.random.get_state()))
    if torch := sys.modules.get("torch"):
        saved.append((torch.set_rng_state, torch.get_rng_state()))
    return saved


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the `with` block, and then lets the process go on with its earlier draws."""
    saved = _saved_states()
    seed_modules(seed)
    try:
        yield
    finally:
        for restore, state in saved:
            restore(state)


class WithOwnDraws:
    """Awaits a call with the random states of this moment, whatever other calls draw meanwhile."""

    def __init__(self, call: Awaitable[Any]) -> None:
        self._steps = call.__await__()
        self._states = _saved_states()

    def __await__(self) -> Generator[Any, Any, Any]:
        resume: Callable[[Any], Any] = self._steps.send
        value = None
        while True:
            for restore, state in self._states:
                restore(state)
            try:
                awaited = resume(value)
            except StopIteration as end:
                return end.value
            self._states = _saved_states()
            try:
                resume = self._steps.send
                value = yield awaited
            except BaseException as error:  # The call must see a cancellation, for example.
                resume = self._steps.throw
                value = error
