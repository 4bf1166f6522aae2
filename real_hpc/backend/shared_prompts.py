"""Attention that reads a shared prompt's keys where they lie, without a copy for each response.

A response attends to its own tokens and to the prompt separately. The outputs are merged by the
log-sum-exps of their scores. Autograd cannot derive that merge, because kernels drop the gradient of a
log-sum-exp. Instead, each piece's backward pass is given the merged output and the merged log-sum-exp.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    """Consecutive queries, and consecutive keys that they attend to."""

    queries: range
    keys: range
    lead: int
    """The first query's position minus the first key's. No query sees a key at a later position."""
    window: int | None


def prompt_pieces(segments: Sequence[tuple[range, range]], window: int | None) -> Iterator[Piece]:
    """Covers the attention to all prefixes. The segments that share a prefix must be adjacent."""
    for prompt, members in itertools.groupby(segments, key=lambda segment: segment[1]):
        if not prompt or window == 1:
            continue
        responses = [tokens for tokens, _ in members]
        if window is None or len(prompt) + max(map(len, responses)) <= window:
            # Every response sees the whole prompt, so they can pass as one.
            yield Piece(range(responses[0].start, responses[-1].stop), prompt, len(prompt), None)
        else:
            keys = prompt[1 - window :]
            for tokens in responses:
                yield Piece(tokens[: window - 1], keys, len(keys), window)


def merge(output: Tensor, logsumexp: Tensor, other_output: Tensor, other_logsumexp: Tensor) -> None:
    """Adds an attention over other keys, in place. An output has one more dimension than its log-sum-exp."""
    excess = (other_logsumexp - logsumexp)[..., None]
    output.mul_((-excess).sigmoid()).addcmul_(other_output, excess.sigmoid())
    logsumexp.copy_(torch.logaddexp(logsumexp, other_logsumexp))


class Attended(NamedTuple):
    """All that the backward pass keeps."""

    q: Tensor
    k: Tensor
    v: Tensor
    output: Tensor
    logsumexp: Tensor
    """[heads, tokens], in float32."""


class MergedAttention(ABC):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        return _Differentiated.apply(q, k, v, self, window)

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Attended: ...

    @abstractmethod
    def backward(self, gradient: Tensor, attended: Attended, window: int | None) -> Sequence[Tensor]:
        """The gradients of q, k and v."""


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, kernel: MergedAttention, window: int | None
    ) -> Tensor:
        attended = kernel.forward(q, k, v, window)
        ctx.save_for_backward(*attended)
        ctx.kernel = kernel
        ctx.window = window
        return attended.output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernel.backward(gradient, Attended(*ctx.saved_tensors), ctx.window), None, None
