"""Causal attention over packed tokens, where several responses may share one prompt."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from real_hpc.backend.cpu.matmul_attention import matmul_attention
from real_hpc.backend.cuda.flash import FlashAttention
from real_hpc.backend.cuda.merged_flash import MergedFlashAttention
from real_hpc.backend.device import upload
from real_hpc.backend.tiled_attention import TiledAttention
from real_hpc.backend.traits import TRAITS
from real_hpc.core.limits import most_copied_keys

Kernel = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]
"""Maps (q, k, v, sliding window) to the output; tensors are [tokens, heads, head_dim]."""


class Segment(NamedTuple):
    """Consecutive tokens that attend to each other causally, and to all of an earlier prefix."""

    tokens: range
    prefix: range = range(0)


def packed_attention(
    segments: list[Segment], head_dim: int, device: torch.device, dtype: torch.dtype
) -> Kernel:
    """Builds the attention kernel for one micro-batch. All layers share the kernel and its indices.

    The segments cover the queries in order. There may be more keys than queries: cached prefixes come last.
    """
    has_flash = TRAITS[device.type].flash_takes(head_dim, dtype.itemsize)
    if _copies_prefixes(segments):
        return FlashAttention(segments, device) if has_flash else PaddedAttention(segments, device, dtype)
    return MergedFlashAttention(segments, head_dim, device) if has_flash else TiledAttention(segments)


def _copies_prefixes(segments: list[Segment]) -> bool:
    """One kernel over copies of short prompts is faster than two kernels whose outputs are merged."""
    prefixes = [segment.prefix for segment in segments if segment.prefix]
    is_shared = len(set(prefixes)) < len(prefixes)
    return not is_shared or sum(map(len, prefixes)) <= most_copied_keys(segments[-1].tokens.stop)


class _Block:
    """Segments of similar size, padded together: prefixes on the left, own tokens on the right."""

    def __init__(self, segments: list[Segment], device: torch.device, dtype: torch.dtype) -> None:
        start, length, prefix_stop, prefix_length = torch.tensor(
            [(s.tokens.start, len(s.tokens), s.prefix.stop, len(s.prefix)) for s in segments]
        ).T[:, :, None]
        self.rows = len(segments)
        self.width = int(length.max())
        self.prefix_width = int(prefix_length.max())
        own = torch.arange(self.width)
        before = torch.arange(-self.prefix_width, 0)
        queries = start + torch.minimum(own, length - 1)
        self.not_padding = (own < length).flatten()
        self.tokens = queries.flatten()[self.not_padding]
        self.queries = upload(queries.flatten(), device)
        self.keys = upload(torch.cat([(prefix_stop + before).clamp(min=0), queries], dim=1).flatten(), device)
        self._prefix_length = upload(prefix_length.contiguous(), device)
        self._dtype = dtype
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None) -> Tensor | None:
        """The additive mask, or None if the kernel's built-in causal mask is enough."""
        if not self.prefix_width and (window is None or window >= self.width):
            return None
        if window not in self._masks:
            columns = torch.arange(-self.prefix_width, self.width, device=self.keys.device)
            distance = columns[self.prefix_width :, None] - columns
            visible = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
            visible = visible & (columns >= -self._prefix_length)[:, None, None, :]
            self._masks[window] = additive_mask(visible, self._dtype)
        return self._masks[window]


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """SDPA would convert a boolean mask again in every layer."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _similar_groups(segments: list[Segment]) -> list[list[Segment]]:
    """Groups segments while padding adds little work and the mask stays small."""
    groups: list[list[Segment]] = []
    width = 0
    prefix_width = 0
    useful_area = 0
    for segment in sorted(segments, key=lambda s: (bool(s.prefix), len(s.tokens)), reverse=True):
        area = len(segment.tokens) * (len(segment.tokens) + len(segment.prefix))
        if groups and bool(segment.prefix) == bool(prefix_width):
            padded = (len(groups[-1]) + 1) * width * (width + max(prefix_width, len(segment.prefix)))
            if padded <= min(1.2 * (useful_area + area) + 4096, 2**24):
                groups[-1].append(segment)
                prefix_width = max(prefix_width, len(segment.prefix))
                useful_area += area
                continue
        groups.append([segment])
        width = len(segment.tokens)
        prefix_width = len(segment.prefix)
        useful_area = area
    return groups


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    if q.is_cuda:
        # With grouped-query attention, CUDA would fall back to a kernel that keeps every head's scores.
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


class PaddedAttention:
    """Attention over padded blocks of segments, for CPU and for inputs that the flash kernel cannot take."""

    def __init__(self, segments: list[Segment], device: torch.device, dtype: torch.dtype) -> None:
        self._kernel = matmul_attention if device.type == "cpu" and dtype != torch.float32 else _sdpa
        self._blocks = [_Block(group, device, dtype) for group in _similar_groups(segments)]
        slots = torch.cat([block.not_padding for block in self._blocks]).nonzero()[:, 0]
        self._unpad = upload(slots[torch.cat([block.tokens for block in self._blocks]).argsort()], device)
        self._queries = torch.cat([block.queries for block in self._blocks])
        self._keys = torch.cat([block.keys for block in self._blocks])

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        queries = q.index_select(0, self._queries).split([len(block.queries) for block in self._blocks])
        key_counts = [len(block.keys) for block in self._blocks]
        keys, values = (x.index_select(0, self._keys).split(key_counts) for x in (k, v))
        outputs = []
        for block, *inputs in zip(self._blocks, queries, keys, values):
            q, k, v = (x.unflatten(0, (block.rows, -1)).transpose(1, 2) for x in inputs)
            outputs.append(self._kernel(q, k, v, block.mask(window)).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._unpad)
