"""A response and all that is known about it, from the engine to the loss. docs/formats.md has its bytes."""

import copy
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from real_hpc.core.errors import UserError

STARTS_SEGMENT = 1 << 32
"""In the responses that a model is run on, this bit of a token's id says that its context starts there."""
NOT_SAMPLED = -1
"""The version of a token that no weights sampled, such as a tool's output."""
PROBLEMS = ("malformed", "failed", "timed_out", "dropped")
"""A tool call can have the first three problems. A response that is too long may be dropped."""


def _no_tokens(dtype: type) -> Any:
    return msgspec.field(default_factory=lambda: np.zeros(0, dtype))


class Trajectory(msgspec.Struct, eq=False, omit_defaults=True):
    """One response. Its three arrays have an element per token, and are replaced but never edited."""

    key: int = 0
    """Seeds the sampling noise and the tool calls, and names the response's environment."""
    limit: int = 0
    """The most tokens that the response may have."""
    ids: np.ndarray = _no_tokens(np.int32)
    logprobs: np.ndarray = _no_tokens(np.float32)
    """The sampler's log-probabilities. A token that was not sampled has 0."""
    versions: np.ndarray = _no_tokens(np.int32)
    """How many iterations had trained the weights that sampled each token, or `NOT_SAMPLED`."""
    has_ended: bool = False
    routes: np.ndarray | None = None
    """The experts that its tokens but the last chose: [tokens, layers with experts, experts per token]."""
    prompt_routes: np.ndarray | None = None
    """Only a group's first response has these. A run that replays no routes has neither array."""

    # The remaining fields are filled in only when the run has tools or an agent.
    messages: list[Any] = []
    """The model's finished turns and the tools' outputs, in TRL's form."""
    is_truncated: bool = False
    calls: int = 0
    problems: list[str] = []
    seconds: float = 0.0
    """How long the response has waited for tools."""
    history: list[Any] = []
    """What rebuilds an unfinished episode: an environment's calls, or the places of an agent's replies."""
    reward: Any = None
    """The environment's or the agent's reward: a number, None, or a text that says why it failed."""
    attributes: dict[str, Any] = {}
    """The attributes that its environment ended with, or the other numbers in its agent's result."""
    has_diverged: bool = False
    """Whether its environment was rebuilt, and then gave other outputs than the model has seen."""
    segment_starts: list[int] = []
    """Where an agent's context starts anew. Tokens before the first start follow the group's prompt.

    The segments lie end to end, and each has its whole context as tokens that were not sampled.
    """
    opening: list[Any] = []
    """The messages of an agent's first request, until the whole group's shared prompt is known."""

    def extend(self, ids: Sequence[int], logprobs: Sequence[float], version: int) -> None:
        self.ids = np.concatenate([self.ids, np.asarray(ids, np.int32)])
        self.logprobs = np.concatenate([self.logprobs, np.asarray(logprobs, np.float32)])
        self.versions = np.concatenate([self.versions, np.full(len(ids), version, np.int32)])

    def insert(self, ids: Sequence[int]) -> None:
        """Appends tokens that the model did not sample."""
        self.extend(ids, [0.0] * len(ids), NOT_SAMPLED)

    def drop(self, stop_token: int) -> None:
        """Ends the response with one token that was not sampled, so that none of its tokens is trained on."""
        self.insert([stop_token])
        self.problems.append("dropped")
        self.has_ended = True

    def cut(self, length: int) -> "Trajectory":
        """A copy with the first tokens, their answered turns' messages, and the episode's results."""
        answered = sum(reply.stop <= length for reply in self.replies)
        turns = [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]
        return msgspec.structs.replace(
            self,
            ids=self.ids[:length],
            logprobs=self.logprobs[:length],
            versions=self.versions[:length],
            messages=self.messages[: turns[answered]] if answered < len(turns) else self.messages,
            segment_starts=[start for start in self.segment_starts if start < length],
            has_ended=False,
        )

    @property
    def mask(self) -> np.ndarray:
        """The loss mask, which is true for each sampled token."""
        return self.versions != NOT_SAMPLED

    @property
    def replies(self) -> list[slice]:
        """Where the tools' replies lie among the tokens."""
        return [] if self.is_dropped else true_spans(~self.mask)

    @property
    def turn_start(self) -> int:
        """Where the model's last turn begins."""
        replies = self.replies
        return replies[-1].stop if replies else 0

    @property
    def segment_count(self) -> int:
        return len({0, *self.segment_starts})

    @property
    def is_dropped(self) -> bool:
        return "dropped" in self.problems

    @property
    def can_be_scored(self) -> bool:
        return not (self.is_dropped or self.has_diverged)

    def shared_length(self, ids: np.ndarray) -> int:
        """How many tokens at the start of `ids` are this response's."""
        length = min(len(ids), len(self.ids))
        differs = np.append(ids[:length] != self.ids[:length], True)
        return int(differs.argmax())


class Group(msgspec.Struct, eq=False, omit_defaults=True):
    """The responses that one use of `model.generate` gave to one prompt, or a replica's part of them."""

    call: str
    position: int
    """The row's position in the data."""
    prompt_ids: np.ndarray
    """What the model was given, with the environment's observation if there is one."""
    trajectories: list[Trajectory]
    observed_prompt: list[Any] | None = None
    """The prompt's messages, if an environment has added an observation to them."""
    members: list[int] | None = None
    """In a part of a group, each trajectory's number in the whole group."""

    def by_member(self) -> dict[int, Trajectory]:
        return dict(zip(self.members or itertools.count(), self.trajectories))

    def part(self, members: Sequence[int]) -> "Group":
        by_member = self.by_member()
        trajectories = [by_member[member] for member in members]
        return msgspec.structs.replace(self, trajectories=trajectories, members=list(members))

    @property
    def has_ended(self) -> bool:
        return all(each.has_ended for each in self.trajectories)

    def copy(self) -> "Group":
        """Sampling can extend the copy while a save reads the original."""
        trajectories = [copy.copy(each) for each in self.trajectories]
        for each in trajectories:
            each.messages = list(each.messages)
            each.problems = list(each.problems)
            each.history = list(each.history)
        return msgspec.structs.replace(self, trajectories=trajectories)

    def without_routes(self) -> "Group":
        bare = [msgspec.structs.replace(each, routes=None, prompt_routes=None) for each in self.trajectories]
        return msgspec.structs.replace(self, trajectories=bare)

    def to_words(self) -> list[np.ndarray]:
        """The group as int32 arrays, which `read_groups` reads once they are joined. No token is copied."""
        arrays: list[np.ndarray] = []

        def describe(array: np.ndarray) -> list[Any]:
            arrays.extend(words_of(array))
            return [array.dtype.name, *array.shape]

        # A model may write NaN or half a surrogate pair in a tool call, and msgspec's JSON has neither.
        text = json.dumps(msgspec.to_builtins(self, enc_hook=describe)).encode()
        header = np.frombuffer(bytearray(text + b" " * (-len(text) % 4)), np.int32)
        return [np.array([len(header)], np.int32), header, *arrays]


def words_of(array: np.ndarray) -> list[np.ndarray]:
    """An array's bytes as int32 arrays. Zeros fill the last word."""
    flat = array.reshape(-1).view(np.uint8)
    whole = len(flat) - len(flat) % 4
    rest = [np.pad(flat[whole:], (0, -len(flat) % 4))] if whole < len(flat) else []
    return [each.view(np.int32) for each in (flat[:whole], *rest)]


def join_parts(parts: list[Group]) -> Group:
    first = parts[0]
    if any(part.observed_prompt != first.observed_prompt for part in parts):
        raise two_tasks_error(f"the prompt at position {first.position} of the run's data")
    by_member = {member: each for part in parts for member, each in part.by_member().items()}
    members = sorted(by_member)
    return msgspec.structs.replace(
        first, trajectories=[by_member[member] for member in members], members=members
    )


def two_tasks_error(place: str) -> UserError:
    return UserError(
        f"the environment's reset gave two tasks for {place}, and a group needs one. "
        "Draw it with `random` or `numpy.random`, or give reset a `seed` parameter"
    )


def read_groups(words: np.ndarray) -> Iterator[Group]:
    """Reads groups from their joined `to_words` arrays. The groups keep no reference to `words`."""
    offset = 0

    def next_words(count: int) -> np.ndarray:
        nonlocal offset
        offset += count
        return words[offset - count : offset]

    def next_array(_: type, description: list[Any]) -> np.ndarray:
        dtype, *shape = description
        size = math.prod(shape)
        flat = next_words(-(-size * np.dtype(dtype).itemsize // 4)).view(dtype)
        return flat[:size].reshape(shape).copy()

    while offset < len(words):
        header = next_words(next_words(1).item())
        yield msgspec.convert(json.loads(header.tobytes()), Group, dec_hook=next_array)


def join_groups(groups: Sequence[Group]) -> np.ndarray:
    """The groups as one int32 array, for a transfer."""
    return np.concatenate([np.zeros(0, np.int32), *(part for group in groups for part in group.to_words())])


def true_spans(flags: np.ndarray) -> list[slice]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
