"""Keeps interrupted responses' keys and values in host memory until they go on. Both engines use this.

All the responses under way in short rounds rarely fit on the devices, and a copy is far cheaper than a
prefill. The engine can also sleep meanwhile. vLLM's child imports this file, so it needs only torch.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from real_hpc.core.limits import BUCKET_BYTES, KEPT_CHUNK_TOKENS, KEPT_SLAB_CHUNKS


class HostCache(NamedTuple):
    tokens: int
    """How many tokens' keys and values it holds, from the prompt's first."""
    chunks: list[Tensor]
    """Each is [pages, a page's bytes]."""


class HostCaches:
    """What is kept depends only on the counts of tokens, so all ranks of a replica keep the same.

    The host never reads a chunk, and all copies are on one stream, so none of them waits for the device.
    """

    def __init__(self, most_tokens: int, page_tokens: int) -> None:
        self.memories: Sequence[Tensor] = ()
        """The tensors of the device's cache, each with its pages along the first dimension."""
        self._page_tokens = page_tokens
        self._chunk_pages = -(-KEPT_CHUNK_TOKENS // page_tokens)
        self._chunks_left = most_tokens // KEPT_CHUNK_TOKENS
        self._spare_chunks: list[Tensor] = []
        self._kept: dict[int, HostCache] = {}

    def tokens_of(self, key: int) -> int:
        return self._kept[key].tokens if key in self._kept else 0

    def keep(self, key: int, tokens: int, pages: Sequence[int]) -> None:
        """Copies the pages that hold a response's first tokens, unless the host has no room for them."""
        self.forget(key)
        pages = pages[: -(-tokens // self._page_tokens)]
        count = -(-len(pages) // self._chunk_pages)
        if not 0 < count <= self._chunks_left:
            return
        self._chunks_left -= count
        kept = HostCache(tokens, [self._new_chunk() for _ in range(count)])
        for index, chunks in self._buckets(kept, pages):
            parts = [each.index_select(0, index).flatten(1).view(torch.uint8) for each in self.memories]
            for chunk, on_device in zip(chunks, torch.cat(parts, 1).split(self._chunk_pages)):
                chunk[: len(on_device)].copy_(on_device, non_blocking=True)
        self._kept[key] = kept

    def shorten(self, key: int, most_tokens: int) -> None:
        kept = self._kept[key]
        self._kept[key] = kept._replace(tokens=min(kept.tokens, most_tokens))

    def take(self, key: int) -> HostCache:
        """Removes a cache, which must then be given to `restore`."""
        kept = self._kept.pop(key)
        self._chunks_left += len(kept.chunks)
        return kept

    def restore(self, kept: HostCache, pages: Sequence[int]) -> None:
        """Copies a cache to the first of these pages."""
        widths = [each[0].nbytes for each in self.memories]
        for index, chunks in self._buckets(kept, pages[: -(-kept.tokens // self._page_tokens)]):
            staged = torch.empty(len(index), sum(widths), dtype=torch.uint8, device=index.device)
            for chunk, on_device in zip(chunks, staged.split(self._chunk_pages)):
                on_device.copy_(chunk[: len(on_device)], non_blocking=True)
            for memory, part in zip(self.memories, staged.split(widths, 1)):
                memory.index_copy_(0, index, part.view(memory.dtype).unflatten(1, memory.shape[1:]))
        self._spare_chunks += kept.chunks

    def forget(self, key: int) -> None:
        if key in self._kept:
            self._spare_chunks += self.take(key).chunks

    def _buckets(self, kept: HostCache, pages: Sequence[int]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """The pages' numbers on the device, with their chunks, in runs that bound the staging memory."""
        device = self.memories[0].device
        numbers = torch.tensor(pages, pin_memory=device.type == "cuda").to(device, non_blocking=True)
        step = max(1, BUCKET_BYTES // kept.chunks[0].nbytes)
        for at, index in enumerate(numbers.split(step * self._chunk_pages)):
            yield index, kept.chunks[at * step : (at + 1) * step]

    def _new_chunk(self) -> Tensor:
        if not self._spare_chunks:
            page_bytes = sum(each[0].nbytes for each in self.memories)
            chunk_bytes = self._chunk_pages * page_bytes
            # torch rounds pinned memory up to a power of two, so a slab takes as many chunks as that holds.
            count = (1 << (KEPT_SLAB_CHUNKS * chunk_bytes).bit_length() - 1) // chunk_bytes
            is_pinned = self.memories[0].is_cuda
            slab = torch.empty(count, self._chunk_pages, page_bytes, dtype=torch.uint8, pin_memory=is_pinned)
            self._spare_chunks = list(slab)
        return self._spare_chunks.pop()
