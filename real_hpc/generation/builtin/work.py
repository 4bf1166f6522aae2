"""A response in progress, and the kinds of work that the scheduler hands to the runner."""

from collections.abc import Iterator
from typing import NamedTuple

from real_hpc.core.limits import GATHERED_TOKENS
from real_hpc.generation.host_caches import HostCache
from real_hpc.generation.interface import Request, Response
from real_hpc.generation.sampling import Sampling


class Sequence(Response):
    """A response with its place in the KV cache."""

    def __init__(self, number: int, request: Request, settings: Sampling, arrival: int) -> None:
        super().__init__(number, request, settings)
        self.arrival = arrival
        """Earlier sequences are admitted first and paused last."""
        self.group: list[Sequence] = []
        """All sequences with this prompt."""
        self.pages: list[int] = []
        self.cached = 0
        """How many tokens have their keys and values in `pages`. A decode step needs all but the last."""
        self.is_aborted = False

    @property
    def prompt_bytes(self) -> bytes:
        return self.tokens[: self.prompt_length].tobytes()

    def __lt__(self, other: "Sequence") -> bool:
        return self.arrival < other.arrival


class Copy(NamedTuple):
    """Copies a prompt's last, partly filled page, which responses write to and so cannot share."""

    source: int
    target: int
    tokens: int


class Restore(NamedTuple):
    """Brings the cache that an earlier request left on the host back to the first of these pages."""

    kept: HostCache
    pages: list[int]


class Span(NamedTuple):
    sequence: Sequence
    positions: range


class Prefill(NamedTuple):
    """Caches the spans' tokens in one pass."""

    spans: list[Span]

    @property
    def tokens(self) -> int:
        return sum(len(span.positions) for span in self.spans)


class Decode(NamedTuple):
    """Samples `steps` tokens for each sequence. What follows a stop token is thrown away."""

    sequences: list[Sequence]
    steps: int
    prefill: Prefill | None = None
    """This prefill runs in the same pass as the first step."""


Work = Copy | Restore | Prefill | Decode


def prefill_chunks(spans: list[Span], most_tokens: int) -> Iterator[Prefill]:
    """Splits spans into chunks that bound both the new tokens and the cached tokens that they attend to."""
    chunk: list[Span] = []
    tokens = 0
    context = 0
    for sequence, positions in spans:
        while positions:
            if chunk and (tokens == most_tokens or context + positions.start > GATHERED_TOKENS):
                yield Prefill(chunk)
                chunk = []
                tokens = 0
                context = 0
            part = positions[: most_tokens - tokens]
            chunk.append(Span(sequence, part))
            tokens += len(part)
            context += part.start
            positions = positions[len(part) :]
    if chunk:
        yield Prefill(chunk)
