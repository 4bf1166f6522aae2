"""What an engine is. The runtime knows nothing else of generation."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from real_hpc.generation.sampling import Sampling

if TYPE_CHECKING:  # the launch imports this file, and Megatron's import takes seconds
    from real_hpc.models.stage import Stage


class Capacity(NamedTuple):
    """What one replica's engine is sized for."""

    cache_tokens: int
    rows: int = 1
    """The number of responses that decode at once."""
    sequence_tokens: int = 1
    """The length of the longest prompt with a full response."""
    kept_tokens: int = 0
    """The room in host memory for the caches that requests keep."""
    reports_routes: bool = False
    """Whether requests may ask for routes."""


class Turn(NamedTuple):
    """A turn with its own seed, limit and stop strings. At its limit it ends, and awaits a reply."""

    key: int
    """Seeds the turn's noise, so that the noise does not depend on the response that the turn continues."""
    max_tokens: int
    """The most tokens that it may still gain."""
    stop_strings: tuple[str, ...] = ()
    """Further stop strings, beside those of the sampling settings."""
    keeps_cache: bool = False
    """With this, the response ends at the turn's limit instead, and keeps its cache as a request would."""


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    """Requests with equal prompts share the prompt's cache."""
    key: int
    """The key and a token's position together seed the sampling noise."""
    response: tuple[int, ...] = ()
    """Tokens that the response already has, from any source. They count toward its limit."""
    max_tokens: int | None = None
    """A limit for this response that is lower than the sampling settings'."""
    turn_start: int = 0
    """Where in `response` the model's present turn begins. A stop string must lie within the turn."""
    keeps_cache: bool = False
    """Whether the response keeps its cache if it reaches `max_tokens`, for a later request with its key.

    That cache waits on the host, where it outlives a sleep and an update of the weights. No other response
    ever shares it. If the host has no room for it, the later request prefills its tokens as any request does.
    """
    routes_from: int | None = None
    """The first position whose routes the output reports, counted from the prompt's first token.

    With None it reports none. The position must not lie within a kept cache, which holds no routes.
    """
    turn: Turn | None = None


class Output(NamedTuple):
    """A response that has ended, or that has stopped to wait for a reply."""

    number: int
    tokens: Sequence[int]
    """All tokens that the response has gained since it was submitted, including any stop token."""
    logprobs: Sequence[float]
    """One for each token. The tokens of a reply have 0."""
    awaits_reply: bool = False
    checks: int = 0
    """With a drafter, the decode steps in which the response has gained its sampled tokens."""
    routes: np.ndarray | None = None
    """The experts that each position chose: [positions, this rank's layers with experts, experts per token].

    The positions run from the request's `routes_from` to the one that sampled the last token, so they include
    replies. A position that was computed twice keeps its first routes. Only the last output has routes.
    Their dtype is uint8, or uint16 with over 256 experts.
    """


class Response:
    """An unfinished response, as every engine keeps it."""

    def __init__(self, number: int, request: Request, settings: Sampling) -> None:
        self.number = number
        self.key = request.key
        self.settings = settings
        self.prompt_length = len(request.prompt)
        self.tokens = array("i", request.prompt + request.response)
        """The prompt and the response so far. A list would take ten times the memory."""
        self.logprobs = array("f")
        """One for each token that the response has gained since it was submitted."""
        self.remaining = (request.max_tokens or settings.max_new_tokens) - len(request.response)
        """The number of tokens that the response may still gain."""
        self.turn_start = self.prompt_length + request.turn_start
        """Where in `tokens` the model's present turn begins."""
        self.keeps_cache = request.keeps_cache
        self.checks = 0
        self.next_routed = request.routes_from
        """The first position whose routes are still missing, or None if the request wants no routes."""
        self._routes: list[np.ndarray] = []
        self.noise_key = request.key
        self.noise_start = self.prompt_length
        """Where in `tokens` the built-in engine begins to count the positions that seed the noise."""
        self._shared_settings = settings
        self._awaits_reply_at_limit = False
        if request.turn:
            self._begin(request.turn)

    def _begin(self, turn: Turn) -> None:
        self.noise_key = turn.key
        self.noise_start = self.turn_start
        self.remaining = turn.max_tokens
        self.settings = self._shared_settings.with_stop_strings(turn.stop_strings)
        self.keeps_cache = turn.keeps_cache
        self._awaits_reply_at_limit = not turn.keeps_cache

    def add_sampled(self, tokens: list[int], logprobs: list[float]) -> bool:
        """Appends tokens up to the first that ends the turn. Returns whether the turn has ended."""
        if not self.settings.stop_strings and set(self.settings.stop_tokens).isdisjoint(tokens):
            self._extend(tokens, logprobs)
        else:
            for token, logprob in zip(tokens, logprobs):
                self._extend([token], [logprob])
                if self.settings.stops(self.tokens, self.turn_start):
                    return True
        return self._awaits_reply_at_limit and self.remaining <= 0

    def add_routes(self, first_position: int, routes: np.ndarray) -> None:
        """Appends those of the routes that are new. Call this after `add_sampled`, and before a reply.

        An engine may run past a stop, so routes beyond the position that sampled the last token are dropped.
        """
        assert self.next_routed is not None and first_position <= self.next_routed
        new = routes[self.next_routed - first_position : len(self.tokens) - 1 - first_position]
        self._routes.append(new)
        self.next_routed += len(new)

    def add_reply(self, tokens: list[int], turn: Turn | None = None) -> None:
        self._extend(tokens, [0.0] * len(tokens))
        self.turn_start = len(self.tokens)
        if turn:
            self._begin(turn)

    def _extend(self, tokens: list[int], logprobs: list[float]) -> None:
        self.tokens.extend(tokens)
        self.logprobs.extend(logprobs)
        self.remaining -= len(tokens)

    def output(self, *, awaits_reply: bool) -> Output:
        gained = self.tokens[len(self.tokens) - len(self.logprobs) :]
        routes = np.concatenate(self._routes) if self._routes and not awaits_reply else None
        return Output(self.number, gained, self.logprobs[:], awaits_reply, self.checks, routes)


class Reply(NamedTuple):
    """What a replica's leading rank tells the engine on all its ranks."""

    number: int
    tokens: list[int]
    """The tokens to insert after the response's turn. An empty list ends the response."""
    turn: Turn | None = None
    request: Request | None = None
    """With this, the reply starts a new response in an engine that listens."""


LAST_REPLY = Reply(-1, [])
"""Ends `Engine.listen`."""

CollectReplies = Callable[[bool], list[Reply]]
"""Returns the new replies. If its argument is True, it waits for at least one reply."""


class Engine(Protocol):
    """One rank's part of a generating replica. It lives as long as the job.

    All ranks of a replica must make the same calls in the same order, and they all get the same outputs.
    """

    @property
    def is_busy(self) -> bool:
        """Whether `step` must be called again."""

    def submit(self, number: int, request: Request, settings: Sampling) -> None:
        """Starts a response, at any time. No unfinished response may have this number."""

    def listen(self, settings: Sampling, responses: int, longest_prompt: int) -> None:
        """Has an idle engine ask for replies until `LAST_REPLY`, so that they can start responses.

        It expects this many responses at once. Further responses may have to wait.
        """

    def step(self, collect_replies: CollectReplies | None = None) -> list[Output]:
        """Advances the responses a little. Only the replica's leading rank is asked for replies."""

    def abort(self, number: int) -> None:
        """Forgets an unfinished response, which gets no further output."""

    def sleep(self) -> None:
        """Frees the device's memory until the next update. Unfinished responses lose only their cache."""

    def update_weights(self, stage: "Stage") -> None:
        """Samples with these weights from now on. Put the engine to sleep before you change them."""

    def close(self) -> None: ...


def run_requests(engine: Engine, requests: Sequence[Request], settings: Sampling) -> list[Output]:
    """Runs requests without replies until all have ended, to check or time an engine."""
    for number, request in enumerate(requests):
        engine.submit(number, request, settings)
    outputs = []
    while engine.is_busy:
        outputs += engine.step()
    return sorted(outputs, key=lambda output: output.number)
