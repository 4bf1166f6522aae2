"""Attention of one new token a row over a KV cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from real_hpc.backend.attention import additive_mask

Kernel = Callable[[Tensor, Tensor], Tensor]
"""From q [rows, KV heads, group, head_dim] and a cache [2, rows, KV heads, columns, head_dim].

A KV head's query heads stand in for the query length, so the cache is read once. The cache comes
whole, with its finished rows at the end: the CPU kernel vectorises only on a contiguous array.
"""


class Sight(NamedTuple):
    """Each row sees its columns from `starts` [rows] up to `column` [1], which is under `span`."""

    starts: Tensor
    column: Tensor
    span: int
    prompts: Tensor
    """Rows with the same number here hold the same keys and values before `prompt_columns`."""
    prompt_columns: int


def decode_attention(sight: Sight, dtype: torch.dtype) -> Kernel:
    if not sight.starts.is_cpu:
        return masked_attention(sight, dtype)
    from real_hpc.backend.cpu import (
        decode as cpu_decode,  # Numba takes time to import, and GPU ranks have no use for it
    )

    rows = sight.starts.numpy(), int(sight.column) + 1, sight.prompts.numpy(), sight.prompt_columns
    return lambda q, cache: cpu_decode.attend(q, cache, *rows)


def masked_attention(sight: Sight, dtype: torch.dtype) -> Kernel:
    """Its shapes do not depend on the column, so a CUDA graph can replay it."""
    columns = torch.arange(sight.span, device=sight.starts.device)
    mask = additive_mask((columns >= sight.starts[:, None, None, None]) & (columns <= sight.column), dtype)

    def attend(q: Tensor, cache: Tensor) -> Tensor:
        keys, values = cache[:, : len(q), :, : sight.span]
        return F.scaled_dot_product_attention(q, keys, values, mask)

    return attend
