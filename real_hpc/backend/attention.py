"""Causal attention over packed tokens, where several responses may share one prompt."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from real_hpc.backend.cpu.matmul_attention import matmul_attention

Kernel = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]
"""(q, k, v, sliding window) to the output; tensors are [tokens, heads, head_dim]."""


class Segment(NamedTuple):
    """Consecutive tokens that attend to each other causally, and to all of an earlier prefix."""

    tokens: range
    prefix: range = range(0)


def packed_attention(segments: list[Segment], device: torch.device, dtype: torch.dtype) -> Kernel:
    """Index one micro-batch for all layers. The segments cover its tokens in order."""
    if device.type != "cpu" and dtype != torch.float32:
        return FlashAttention(segments, device)
    return PaddedAttention(segments, device, dtype)


class FlashAttention:
    """torch's variable-length kernel. Its causal mask ends at the last key, which is what a prefix needs."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        queries = torch.tensor([0] + [len(segment.tokens) for segment in segments])
        keys = queries + torch.tensor([0] + [len(segment.prefix) for segment in segments])
        self._longest = int(queries.max()), int(keys.max())
        self._offsets = [lengths.cumsum(0).to(device, torch.int32) for lengths in (queries, keys)]
        self._key_index = None
        if any(segment.prefix for segment in segments):
            spans = [span for segment in segments for span in (segment.prefix, segment.tokens)]
            self._key_index = torch.cat([torch.arange(span.start, span.stop) for span in spans]).to(device)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        if self._key_index is not None:
            k, v = k.index_select(0, self._key_index), v.index_select(0, self._key_index)
        reach = (-1 if window is None else window - 1, 0)
        (query_offsets, key_offsets), (queries, keys) = self._offsets, self._longest
        output = varlen_attn(
            q, k, v, query_offsets, key_offsets, queries, keys, window_size=reach, enable_gqa=True
        )
        assert isinstance(output, Tensor)
        return output


class _Block:
    """Segments of similar size, padded together: prefixes on the left, own tokens on the right."""

    def __init__(self, segments: list[Segment], device: torch.device, dtype: torch.dtype) -> None:
        start, length, prefix_stop, prefix_length = torch.tensor(
            [(s.tokens.start, len(s.tokens), s.prefix.stop, len(s.prefix)) for s in segments]
        ).T[:, :, None]
        self.rows, self.width, self.prefix_width = len(segments), int(length.max()), int(prefix_length.max())
        own, back = torch.arange(self.width), torch.arange(-self.prefix_width, 0)
        queries = start + torch.minimum(own, length - 1)
        self.real = (own < length).flatten()
        self.tokens = queries.flatten()[self.real]
        self.queries = queries.flatten().to(device)
        self.keys = torch.cat([(prefix_stop + back).clamp(min=0), queries], dim=1).flatten().to(device)
        self._prefix_length, self._dtype = prefix_length.to(device), dtype
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None) -> Tensor | None:
        """None where the kernel's own causal mask is right."""
        if not self.prefix_width and (window is None or window >= self.width):
            return None
        if window not in self._masks:
            columns = torch.arange(-self.prefix_width, self.width, device=self.keys.device)
            distance = columns[self.prefix_width :, None] - columns
            seen = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
            seen = seen & (columns >= -self._prefix_length)[:, None, None, :]
            self._masks[window] = additive_mask(seen, self._dtype)
        return self._masks[window]


def additive_mask(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """SDPA would convert a boolean mask again in every layer."""
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)


def _similar_groups(segments: list[Segment]) -> list[list[Segment]]:
    """Group segments while padding adds little work and the mask stays small."""
    groups: list[list[Segment]] = []
    width = prefix_width = useful = 0
    for segment in sorted(segments, key=lambda s: (bool(s.prefix), len(s.tokens)), reverse=True):
        area = len(segment.tokens) * (len(segment.tokens) + len(segment.prefix))
        if groups and bool(segment.prefix) == bool(prefix_width):
            padded = (len(groups[-1]) + 1) * width * (width + max(prefix_width, len(segment.prefix)))
            if padded <= min(1.2 * (useful + area) + 4096, 2**24):
                groups[-1].append(segment)
                prefix_width, useful = max(prefix_width, len(segment.prefix)), useful + area
                continue
        groups.append([segment])
        width, prefix_width, useful = len(segment.tokens), len(segment.prefix), area
    return groups


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


class PaddedAttention:
    """Padded blocks of segments, for CPU and for float32, which the flash kernel does not take."""

    def __init__(self, segments: list[Segment], device: torch.device, dtype: torch.dtype) -> None:
        self._kernel = _sdpa if dtype == torch.float32 else matmul_attention
        self._blocks = [_Block(group, device, dtype) for group in _similar_groups(segments)]
        slots = torch.cat([block.real for block in self._blocks]).nonzero()[:, 0]
        self._unpad = slots[torch.cat([block.tokens for block in self._blocks]).argsort()].to(device)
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
