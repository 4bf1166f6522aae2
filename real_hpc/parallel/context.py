"""Context parallelism by all-to-all over heads (Ulysses; Jacobs et al., 2023).

The cp ranks take a micro-batch's packed tokens in turns, so that each gets an equal share of every prompt
and of every response. Around a mixer's core, they exchange their tokens for a share of the heads.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import all_reduce, all_to_all


def by_heads(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Turns [own tokens, heads, ...] into [all tokens, own heads, ...].

    Heads that the ranks cannot divide are repeated, so that each query head finds its KV head on its rank.
    """
    ranks = group.size()
    if ranks == 1:
        return x
    if x.shape[1] % ranks:
        x = x.repeat_interleave(ranks // math.gcd(x.shape[1], ranks), dim=1)
    return _swap(x.unflatten(1, (ranks, -1)), group).flatten(0, 1)


def by_tokens(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Turns [all tokens, own heads, ...] into [own tokens, heads, ...]."""
    if group.size() == 1:
        return x
    return _swap(x.unflatten(0, (-1, group.size())), group).flatten(1, 2)


def joined(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Gives every rank the values of all tokens. A rank's `values` are zero for other ranks' tokens.

    All ranks must compute the same loss from the result. Each passes its gradient to its own tokens.
    """
    return _Joined.apply(values, group) if group.size() > 1 and values.numel() else values


def _swap(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The second dimension of x counts the receivers, and that of the result counts the senders."""
    return _AllToAll.apply(x.transpose(0, 1), group).transpose(0, 1)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return all_to_all(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_to_all(gradient, ctx.group), None


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup) -> Tensor:
        values = values.clone()
        all_reduce(values, group)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
