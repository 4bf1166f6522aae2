"""The interface through which the rest of the program uses generation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from real_hpc.generation.sampling import Sampling


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    """Requests with equal prompts share the prompt's cache."""
    key: int
    """Seeds the sampling noise, together with the position in the response."""
    response: tuple[int, ...] = ()
    """Tokens that the response already has, from any source. They count toward its limit."""
    max_tokens: int | None = None
    """A limit for this response that is lower than the sampling settings'."""
    turn_start: int = 0
    """Where in `response` the model's present turn begins. A stop string must lie within the turn."""


class Completion(NamedTuple):
    """The new tokens, with the stop token if there is one. Inserted tokens have a log-probability of 0."""

    tokens: Sequence[int]
    logprobs: Sequence[float]


Reply = tuple[int, list[int]]
"""A request's number, and the tokens to insert after its turn. Without any, the response has ended."""


class Interlocutor(Protocol):
    """Replies to the model's turns, in its own time. A replica's ranks use their leader's replies."""

    def hear(self, number: int, response: Sequence[int]) -> None:
        """A request's response so far, which has just stopped. This must not block."""

    def replies(self, *, wait: bool) -> list[Reply]:
        """Those that are new. With `wait`, at least one."""


class Generator(Protocol):
    def generate(self, requests: Sequence[Request], settings: Sampling) -> list[Completion]:
        """All ranks of a replica call this with the same requests, and all get the result."""


def generate_groups(
    generator: Generator,
    prompt: Tensor,
    keys: Tensor,
    settings: Sampling,
    limits: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return padded ids and log-probabilities for `prompt` [prompts, tokens], `keys` [prompts, responses]."""
    prompts = [tuple(row[row >= 0].tolist()) for row in prompt.cpu()]
    requests = [Request(ids, key) for ids, group in zip(prompts, keys.tolist()) for key in group]
    if limits is not None:
        requests = [replace(request, max_tokens=limit) for request, limit in zip(requests, limits)]
    response = np.full((len(requests), settings.max_new_tokens), -1, dtype=np.int64)
    logprobs = np.zeros(response.shape, dtype=np.float32)
    for row, completion in enumerate(generator.generate(requests, settings)):
        response[row, : len(completion.tokens)] = completion.tokens
        logprobs[row, : len(completion.tokens)] = completion.logprobs
    size = (*keys.shape, settings.max_new_tokens)
    return (
        torch.from_numpy(response).view(size).to(prompt.device),
        torch.from_numpy(logprobs).view(size).to(prompt.device),
    )
