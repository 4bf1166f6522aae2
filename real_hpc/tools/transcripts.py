"""What is known about multi-turn responses besides their tokens. A checkpoint's queue stores these."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from real_hpc.stored import from_json, key, optional_key, to_json

PROBLEMS = ("malformed", "failed", "timed_out")


def checksum(tokens: Sequence[int] | np.ndarray) -> int:
    return zlib.crc32(np.asarray(tokens, "<i4").tobytes())


@dataclass
class Conversation:
    """One response."""

    messages: list[Any] = key("messages", list)
    """The model's finished turns and the tools' outputs, in TRL's form."""
    inserted: list[list[int]] = key("inserted", list)
    """Each run of tokens that were not sampled: its start, its stop, and the checksum up to its stop."""
    checksum: int | None = optional_key("checksum")
    """Of all its tokens, once it has ended."""
    truncated: bool = key("truncated", False)
    calls: int = key("calls", 0)
    problems: list[str] = key("problems", list)
    seconds: float = key("seconds", 0.0)
    """Spent waiting for tools."""
    history: list[Any] = key("history", list)
    """The calls that would rebuild its environment, each with the checksum of its output."""
    reward: Any = optional_key("reward")
    """From the environment: a number, None, or why it failed."""
    attributes: Any = optional_key("attributes")

    @property
    def has_ended(self) -> bool:
        return self.checksum is not None

    @property
    def turns(self) -> int:
        """How often tools have replied."""
        return len(self.inserted)

    @property
    def turn_start(self) -> int:
        return self.inserted[-1][1] if self.inserted else 0


@dataclass
class Transcript:
    """One prompt's responses."""

    conversations: list[Conversation] = key("conversations", list)
    prompt: list[Any] | None = optional_key("prompt")
    """With the environment's observation, if it gave one."""
    prompt_ids: list[int] | None = optional_key("prompt_ids")

    @staticmethod
    def empty(responses: int) -> "Transcript":
        return Transcript([Conversation() for _ in range(responses)])

    def to_bytes(self) -> bytes:
        return zlib.compress(json.dumps(to_json(self), default=str).encode(), 1)

    @staticmethod
    def from_bytes(data: bytes) -> "Transcript":
        """Padding after the end is ignored."""
        return from_json(Transcript, json.loads(zlib.decompressobj().decompress(data)), Path("a transcript"))

    def joined(self, other: "Transcript") -> "Transcript":
        """For a prompt that several calls of `generate` have answered."""
        prompt, ids = self.prompt or other.prompt, self.prompt_ids or other.prompt_ids
        return Transcript(self.conversations + other.conversations, prompt, ids)

    def find(self, tokens: np.ndarray, member: int) -> Conversation | None:
        """An algorithm may select and reorder responses, so they are known by their tokens."""
        wanted, candidates = checksum(tokens), self.conversations[member : member + 1] + self.conversations
        return next((each for each in candidates if each.checksum == wanted), None)

    def sampled(self, tokens: np.ndarray, member: int) -> np.ndarray:
        """The loss mask. It also holds for a response that an algorithm has cut after some turn."""
        mask, found = np.ones(len(tokens), bool), self.find(tokens, member)
        for conversation in [found] if found else self.conversations:
            for start, stop, expected in conversation.inserted:
                if found or checksum(tokens[:stop]) == expected:
                    mask[start:stop] = False
        return mask
