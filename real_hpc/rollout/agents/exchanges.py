"""An agent's requests with their sampled replies, and how they become the segments of one trajectory.

A request that extends an exchange is that exchange's child, so an episode is a forest. Each path from a root
to a leaf is a segment. The first segment that has an exchange trains its reply, and later ones only read it.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from real_hpc.core.config import Config
from real_hpc.core.trajectory import Group, Trajectory
from real_hpc.data.messages import Message


def digest_of(*parts: bytes) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(len(part).to_bytes(8) + part)
    return digest.digest()


@dataclass(eq=False)
class Exchange:
    name: bytes
    """A digest of the episode, the request, and how often that was asked before. It seeds the noise."""
    parent: "Exchange | None"
    added: list[Message]
    """The request's messages after the parent's reply."""
    inserted: list[int]
    """The tokens of those messages."""
    context_digest: bytes
    limit: int
    """The most tokens that the reply may have."""
    reply: Trajectory = field(default_factory=Trajectory)
    """The sampled tokens so far. Its routes start at the parent's last token, or at a root's first."""
    message: Message | None = None
    """The reply as the agent gets it, once it has ended."""
    problem: str | None = None

    def __post_init__(self) -> None:
        parent = self.parent
        self.context_length: int = (parent.length if parent else 0) + len(self.inserted)
        self.sampled_before: int = parent.sampled_before + len(parent.reply.ids) if parent else 0

    @property
    def length(self) -> int:
        return self.context_length + len(self.reply.ids)

    @property
    def next_routed(self) -> int:
        """The first position whose routes are missing."""
        first = self.parent.length - 1 if self.parent else 0
        return first + (0 if self.reply.routes is None else len(self.reply.routes))

    @property
    def digest(self) -> bytes:
        """It depends only on the tokens up to the reply's end."""
        return digest_of(self.context_digest, self.reply.ids.tobytes())

    def path(self) -> list["Exchange"]:
        """The exchanges from the root to this one."""
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]

    def context(self) -> list[int]:
        earlier = (token for each in self.path()[:-1] for token in (*each.inserted, *each.reply.ids.tolist()))
        return [*earlier, *self.inserted]


Segment = list[Exchange]


class Saved(NamedTuple):
    """Where an exchange lies among an unfinished trajectory's tokens. `Trajectory.history` holds these."""

    name: str
    first_routed: int
    first_sampled: int
    stop: int


def segments_of(exchanges: list[Exchange]) -> list[Segment]:
    """The order follows from the content alone, because timing decides in which order requests arrive.

    A segment comes after those whose last reply it quotes, as after a summary or a sub-agent.
    """
    parents = {each.parent for each in exchanges}
    segments = sorted((each.path() for each in exchanges if each not in parents), key=_shorter_first)
    requests = [{_said(message) for each in segment for message in each.added} for segment in segments]
    replies = [_said(segment[-1].message or {}) for segment in segments]
    # A message that both segments have is no quote, even if the reply happens to stand in it.
    quoted = {
        at: {
            other
            for other, reply in enumerate(replies)
            if reply and any(reply in text for text in own - requests[other])
        }
        for at, own in enumerate(requests)
    }
    ordered = []
    while quoted:
        first = min(quoted, key=lambda at: len(quoted[at]))
        ordered.append(segments[first])
        del quoted[first]
        for others in quoted.values():
            others.discard(first)
    return ordered


def _said(message: Message) -> str:
    calls = (json.dumps(call["function"], sort_keys=True) for call in message.get("tool_calls", []))
    return message.get("content", "").strip() + "".join(calls)


def _shorter_first(segment: Segment) -> tuple[int, int, list[int], bytes]:
    messages = sum(len(each.added) + 1 for each in segment)
    opening = segment[0].inserted
    return messages, len(opening), opening, segment[-1].digest


def _with_first_use(segments: list[Segment]) -> Iterator[tuple[Exchange, bool]]:
    seen = set()
    for segment in segments:
        for exchange in segment:
            yield exchange, exchange not in seen
            seen.add(exchange)


def write_tokens(trajectory: Trajectory, segments: list[Segment]) -> None:
    """Lays the segments end to end. `history` then says where each exchange lies."""
    pieces = [Trajectory()]
    trajectory.segment_starts = []
    trajectory.history = []
    length = 0
    for exchange, is_first_use in _with_first_use(segments):
        if not exchange.parent:
            trajectory.segment_starts.append(length)
        context = Trajectory()
        context.insert(exchange.inserted if is_first_use else exchange.inserted + exchange.reply.ids.tolist())
        pieces.append(context)
        first_routed = length - 1 if exchange.parent else length
        length += len(context.ids)
        if is_first_use:
            pieces.append(exchange.reply)
            stop = length + len(exchange.reply.ids)
            trajectory.history.append(Saved(exchange.name.hex(), first_routed, length, stop))
            length = stop
    trajectory.ids = np.concatenate([each.ids for each in pieces])
    trajectory.logprobs = np.concatenate([each.logprobs for each in pieces])
    trajectory.versions = np.concatenate([each.versions for each in pieces])
    trajectory.routes = None


def write_routes(trajectory: Trajectory, segments: list[Segment]) -> None:
    """A segment's last token has no routes and predicts nothing, so it repeats the routes before it."""
    pieces = []
    for segment in segments:
        own = [each.reply.routes for each in segment if each.reply.routes is not None]
        if len(own) < len(segment):
            return
        pieces += [*own, own[-1][-1:]]
    if pieces:
        trajectory.routes = np.concatenate(pieces[:-1])


def write_messages(trajectory: Trajectory, segments: list[Segment]) -> None:
    """Each reply appears once, after the messages that it answers. A rewritten history is left out."""
    trajectory.messages = []
    trajectory.opening = segments[0][0].added
    for exchange, is_first_use in _with_first_use(segments):
        if not (is_first_use and exchange.message):
            continue
        if trajectory.messages:
            turns = [at for at, message in enumerate(exchange.added) if message["role"] == "assistant"]
            trajectory.messages += exchange.added[turns[-1] + 1 if turns else 0 :]
        trajectory.messages.append(exchange.message)
        trajectory.calls += len(exchange.message.get("tool_calls", []))
        trajectory.problems += [exchange.problem] if exchange.problem else []


def saved_replies(trajectory: Trajectory) -> dict[bytes, Trajectory]:
    """What an unfinished trajectory has sampled, by the names of its exchanges."""
    replies = {}
    for saved in (Saved(*entry) for entry in trajectory.history):
        sampled = slice(saved.first_sampled, saved.stop)
        replies[bytes.fromhex(saved.name)] = Trajectory(
            ids=trajectory.ids[sampled],
            logprobs=trajectory.logprobs[sampled],
            versions=trajectory.versions[sampled],
            routes=None
            if trajectory.routes is None
            else trajectory.routes[saved.first_routed : saved.stop - 1],
        )
    return replies


def with_shared_prompt(group: Group, config: Config) -> Group:
    """A whole group, whose prompt is what all its episodes begin with. Training packs that only once."""
    if not any(each.segment_starts for each in group.trajectories):
        return group
    group = group.copy()
    played = [each for each in group.trajectories if each.segment_starts]
    first = played[0]
    opening = first.opening
    is_opening_shared = all(each.opening == opening for each in played)
    group.observed_prompt = opening if is_opening_shared else None
    shared = [min(each.shared_length(first.ids), int(each.mask.argmax())) for each in played]
    length = min(config.max_prompt_length or 0, *shared)
    if length:
        group.prompt_ids = first.ids[:length]
    prompt_routes = first.routes[:length] if length and first.routes is not None else None
    for each in played:
        each.messages = each.messages if is_opening_shared else each.opening + each.messages
        each.opening = []
        if length:
            _remove_first_tokens(each, length)
    group.trajectories[0].prompt_routes = prompt_routes
    return group


def _remove_first_tokens(trajectory: Trajectory, count: int) -> None:
    trajectory.ids = trajectory.ids[count:]
    trajectory.logprobs = trajectory.logprobs[count:]
    trajectory.versions = trajectory.versions[count:]
    trajectory.routes = None if trajectory.routes is None else trajectory.routes[count:]
    trajectory.segment_starts = [start - count for start in trajectory.segment_starts[1:]]
