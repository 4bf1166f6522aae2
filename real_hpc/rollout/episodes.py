"""Responses of many turns. A player says what the model sees next, and the sampler has the engine answer.

The players are the tools' `Dialogue` and the agents' `Host`. Only a replica's leading rank has one.
"""

import hashlib
import itertools
import queue
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from real_hpc.core.trajectory import Group, Trajectory
from real_hpc.data.store import Row, RowStore
from real_hpc.experiment import Experiment
from real_hpc.generation.interface import LAST_REPLY, Output, Reply, Request, Turn
from real_hpc.rollout.requests import Terms


class Episode(NamedTuple):
    """A trajectory that tools or an agent take part in, and what they need to know about its row."""

    trajectory: Trajectory
    group: Group
    row: Row
    cells: dict[str, Any]
    """The arguments that the agent, or the environment's `reset`, may take."""
    seed: int
    """The seed of the task. A group's responses share it."""
    place: str
    """The row's file and line."""


def seed_of(*parts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) % 2**31


def episodes_of(
    responses: list[tuple[Group, Trajectory]], rows: RowStore, experiment: Experiment, split: str
) -> list[Episode]:
    summary = experiment.inputs.data[split]
    positions = list(dict.fromkeys(group.position for group, _ in responses))
    tasks = {}
    for position, row in zip(positions, rows.take(positions)):
        cells = summary.all_cells(row.cells)
        # As in TRL, an environment gets the prompt as messages.
        cells = (
            {"prompt": row.given} | cells
            if experiment.config.agent.function
            else cells | {"prompt": row.prompt}
        )
        # The seed does not depend on the call, so that ReMax's greedy response gets the same task.
        tasks[position] = row, cells, seed_of((experiment.config.seed, split, position)), summary.place(row)
    return [Episode(trajectory, group, *tasks[group.position]) for group, trajectory in responses]


class Sampled(NamedTuple):
    """What a response has sampled since it was started, or since its last reply."""

    number: int
    ids: Sequence[int]
    logprobs: Sequence[float]
    awaits_reply: bool


@dataclass
class _Response:
    receive: Callable[[Sampled], None]
    known: int = 0
    """How many of the tokens in its next output were sampled or inserted earlier."""
    sampled: int = 0
    is_parked: bool = False
    is_unwanted: bool = False


class Sampler:
    """The engine, as a player sees it in one round.

    A player may call `start`, `reply`, `end`, `release` and `fail` from any thread. They queue their work for
    the driver's thread, which does it when the engine asks for replies.
    """

    def __init__(self, terms: Terms, episodes: int, on_release: Callable[[Episode], None]) -> None:
        self.terms = terms
        self.checks = 0
        """With a drafter, the decode steps in which responses have gained `drafted_tokens`."""
        self.drafted_tokens = 0
        self._unreleased = episodes
        self._on_release = on_release
        self._numbers = itertools.count()
        self._responses: dict[int, _Response] = {}
        self._work = queue.SimpleQueue[Callable[[], None]]()
        self._replies: list[Reply] = []

    def start(self, request: Request, receive: Callable[[Sampled], None]) -> int:
        """Starts a response, and returns its number. The driver's thread gives each turn to `receive`."""
        number = next(self._numbers)
        self._responses[number] = _Response(receive)
        self._work.put(lambda: self._replies.append(Reply(number, [], request=request)))
        return number

    def reply(self, number: int, tokens: list[int], turn: Turn | None = None) -> None:
        """Continues a response that awaits a reply. It keeps its cache."""
        self._work.put(lambda: self._send(Reply(number, tokens, turn)))

    def end(self, number: int) -> None:
        """Ends a response, at the latest after its present turn."""
        self._work.put(lambda: self._end(number))

    def release(self, episode: Episode) -> None:
        """Says that the episode has ended, or waits for the next round. End its responses first."""
        self._work.put(lambda: self._release(episode))

    def fail(self, error: BaseException) -> None:
        """Has the driver's thread raise the error."""

        def raise_it() -> None:
            raise error

        self._work.put(raise_it)

    def collect_replies(self, wait: bool) -> list[Reply]:
        while (wait and not self._replies) or not self._work.empty():
            self._work.get()()
        replies = self._replies
        self._replies = []
        return replies

    def deliver(self, output: Output) -> None:
        response = self._responses[output.number]
        # The engine repeats all that the response has gained since it was started.
        new = slice(response.known, None)
        sampled = Sampled(output.number, output.tokens[new], output.logprobs[new], output.awaits_reply)
        response.known = len(output.tokens)
        response.sampled += len(sampled.ids)
        response.is_parked = output.awaits_reply
        if not output.awaits_reply:
            del self._responses[output.number]
            self.checks += output.checks
            self.drafted_tokens += response.sampled if output.checks else 0
        if response.is_unwanted:
            self._end(output.number)
        else:
            response.receive(sampled)

    def _send(self, reply: Reply) -> None:
        response = self._responses[reply.number]
        response.known += len(reply.tokens)
        response.is_parked = False
        self._replies.append(reply)

    def _end(self, number: int) -> None:
        if response := self._responses.get(number):
            response.is_unwanted = True
            if response.is_parked:
                self._send(Reply(number, []))

    def _release(self, episode: Episode) -> None:
        self._on_release(episode)
        self._unreleased -= 1
        if not self._unreleased:
            self._replies.append(LAST_REPLY)


class Player(Protocol):
    def begin_round(self, episodes: list[Episode], sampler: Sampler) -> None:
        """Starts or continues the episodes. The player fills in each one's trajectory, and releases it."""

    def end_round(self, routes: dict[int, np.ndarray]) -> None:
        """The engine has stopped. `routes` has those of each response that asked for them, by its number."""

    def close(self) -> None: ...
