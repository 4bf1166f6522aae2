"""Takes each group to the reward's ranks as soon as it ends, so that its functions run while others decode.

This only starts work sooner. The reward's call scores any group that has not arrived whole.
"""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from real_hpc.core.errors import UserError
from real_hpc.core.trajectory import Group, join_groups, join_parts, read_groups
from real_hpc.experiment import Experiment
from real_hpc.parallel.layout import Layout
from real_hpc.rewards.functions import FunctionCall
from real_hpc.rollout.rounds import Round


class GroupKey(NamedTuple):
    call: str
    split: str
    position: int
    iteration: int = 0
    first_member: int = 0
    """An evaluation samples a row repeatedly, so `iteration` and `first_member` tell its rounds apart."""

    @staticmethod
    def of(call: str, current: Round, position: int) -> "GroupKey":
        if current.split == "train":
            return GroupKey(call, current.split, position)
        return GroupKey(call, current.split, position, current.iteration, (current.members or [0])[0])


class _Message(msgspec.Struct, array_like=True):
    key: GroupKey
    iteration: int | None
    """The iteration that scores the group if it ends in this round, or None if that is not known yet."""
    responses: int = 0
    """The size of the whole group."""
    part: bytes = b""


def scoring_calls(experiment: Experiment) -> dict[str, str]:
    """For each generate call whose groups are scored early, the call that scores them."""
    graph = experiment.graph
    if not experiment.workload.scores_early:
        return {}
    return {sampler: name for name in graph.readers("reward") for sampler in graph.parents[name]}


class Post(Protocol):
    def send(self, rank: int, message: bytes) -> None: ...
    def flush(self) -> None: ...


@dataclass
class EarlySender:
    """The side of a generating replica's leading rank."""

    call: str
    is_queued: bool
    has_rounds: bool
    scoring_layout: Layout
    post: Post

    def send(self, current: Round, part: Group, responses: int) -> None:
        """Sends this replica's part of a group, once all of its responses have ended."""
        self._post(current, part.position, self._sure_iteration(current, part.position), responses, part)

    def flush(self) -> None:
        self.post.flush()

    def end_round(self, current: Round, finished: list[int], parts: list[Group]) -> None:
        """Names the iteration of each group for which that has only now become known."""
        leading = {part.position for part in parts if 0 in part.by_member()}
        for order in current.scoring_orders:
            for position, iteration in zip(sorted(set(finished) & set(order.positions)), order.iterations):
                if position in leading and self._sure_iteration(current, position) is None:
                    self._post(current, position, iteration)
        self.flush()

    def _sure_iteration(self, current: Round, position: int) -> int | None:
        """A reward sees its iteration in `trainer_state`, so we must not guess it."""
        if not (self.is_queued and current.split == "train"):
            return current.iteration
        # The groups that end in a round join the queue in the order of their positions.
        [order] = (each for each in current.scoring_orders if position in each.positions)
        latest_place = sum(other < position for other in order.positions)
        earliest_place = 0 if self.has_rounds else latest_place
        known = order.iterations
        is_sure = latest_place < len(known) and known[earliest_place] == known[latest_place]
        return known[latest_place] if is_sure else None

    def _post(
        self,
        current: Round,
        position: int,
        iteration: int | None,
        responses: int = 0,
        part: Group | None = None,
    ) -> None:
        words = join_groups([part] if part else [])
        message = _Message(GroupKey.of(self.call, current, position), iteration, responses, words.tobytes())
        # Only functions are scored early, and each of their replicas is a single rank.
        ranks = self.scoring_layout.ranks
        self.post.send(ranks[position % len(ranks)], msgspec.msgpack.encode(message))


@dataclass
class _Arriving:
    missing: int
    """How many of the group's responses have not arrived."""
    parts: list[Group] = field(default_factory=list)
    iteration: int | None = None


class EarlyReceiver:
    """The side of a rank that runs reward functions. Other threads deliver its messages."""

    def __init__(self, begin: Callable[[Group, str, int], list[FunctionCall]]) -> None:
        """`begin` starts the functions on a group, given its split and the iteration that scores it."""
        self._begin = begin
        self._arriving: dict[GroupKey, _Arriving] = {}
        self._begun: dict[GroupKey, list[FunctionCall]] = {}
        self._lock = threading.Lock()

    def receive(self, text: bytes) -> None:
        message = msgspec.msgpack.decode(text, type=_Message)
        key = message.key
        with self._lock:
            if message.part:
                [part] = read_groups(np.frombuffer(message.part, np.int32))
                arriving = self._arriving.setdefault(key, _Arriving(message.responses))
                arriving.parts.append(part)
                arriving.missing -= len(part.trajectories)
                if not arriving.missing and arriving.iteration is None:
                    arriving.iteration = message.iteration
            elif key in self._arriving:
                arriving = self._arriving[key]
                arriving.iteration = message.iteration
            else:
                return
            if not arriving.missing and arriving.iteration is not None:
                del self._arriving[key]
                # The reward's call meets the same error, and reports it.
                with contextlib.suppress(UserError):
                    self._begun[key] = self._begin(join_parts(arriving.parts), key.split, arriving.iteration)

    def take(self, call: str, current: Round) -> dict[int, list[FunctionCall]]:
        """The calls that this rank has begun for a batch that `call` has generated, by row."""
        begun = {}
        with self._lock:
            for row, position in enumerate(current.positions):
                key = GroupKey.of(call, current, position)
                self._arriving.pop(key, None)
                if key in self._begun:
                    begun[row] = self._begun.pop(key)
        return begun
