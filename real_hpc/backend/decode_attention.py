"""Attention of one new token a row over a KV cache."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from real_hpc.backend.attention import additive_mask

Kernel = Callable[[Tensor, Tensor], Tensor]
"""From q [rows, KV heads, group, head_dim] and a cache [2, rows, KV heads, columns, head_dim].

A KV head's query heads stand in for the query length, so the cache is read once. The cache comes
whole, with its finished rows at the end: the CPU kernel vectorises only on a contiguous array.
"""


def decode_attention(starts: Tensor, column: Tensor, span: int, dtype: torch.dtype) -> Kernel:
    """Each row sees its columns from `starts` [rows] up to `column` [1], which is under `span`."""
    if starts.device.type != "cpu":
        return masked_attention(starts, column, span, dtype)
    from real_hpc.backend import cpu_decode  # Numba takes time to import, and GPU ranks have no use for it

    return functools.partial(cpu_decode.attend, starts=starts, stop=int(column) + 1)


def masked_attention(starts: Tensor, column: Tensor, span: int, dtype: torch.dtype) -> Kernel:
    """Its shapes do not depend on `column`, so a CUDA graph can replay it."""
    columns = torch.arange(span, device=starts.device)
    mask = additive_mask((columns >= starts[:, None, None, None]) & (columns <= column), dtype)

    def attend(q: Tensor, cache: Tensor) -> Tensor:
        keys, values = cache[:, : len(q), :, :span]
        return F.scaled_dot_product_attention(q, keys, values, mask)

    return attend
