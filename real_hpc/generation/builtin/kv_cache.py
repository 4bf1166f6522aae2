"""One stage's pages of keys and values, and the attention that writes and reads them."""

import torch
from torch import Tensor

from real_hpc.backend.attention import Segment
from real_hpc.backend.decode_attention import decode_attention
from real_hpc.backend.device import upload
from real_hpc.generation.builtin.work import Copy, Prefill, Span
from real_hpc.models.layers import Attend
from real_hpc.models.stage import Stage


class KVCache:
    def __init__(self, stage: Stage, pages: int, page_tokens: int) -> None:
        self._stage = stage
        self._page_tokens = page_tokens
        layers_by_size: dict[tuple[int, int], list[int]] = {}
        for layer, mixer in stage.attentions.items():
            size = mixer.kv_heads_per_rank(stage.layout), mixer.head_dim
            layers_by_size.setdefault(size, []).append(layer)
        self._memories: list[Tensor] = []
        self._pages: dict[int, Tensor] = {}
        for size, layers in layers_by_size.items():
            # The pages start as zeros, because a masked NaN would still spread through the attention.
            memory = torch.zeros(
                len(layers), 2, pages, page_tokens, *size, device=stage.device, dtype=stage.dtype
            )
            self._memories.append(memory)
            self._pages.update(zip(layers, memory))
        # A slot holds one token. Each layer has a key and a value tensor, both [slots, heads, head_dim].
        self._slots = {layer: pages.flatten(1, 2).unbind() for layer, pages in self._pages.items()}
        # Layers with equal mixers share the decode kernel of the last of them.
        last_layer = {mixer: layer for layer, mixer in stage.attentions.items()}
        self._kernel_layer = {layer: last_layer[mixer] for layer, mixer in stage.attentions.items()}

    @property
    def by_page(self) -> list[Tensor]:
        """The cache's tensors, with their pages along the first dimension.

        They are contiguous, because a deterministic `index_copy_` would otherwise copy the whole cache.
        """
        return [keys_or_values for pages in self._pages.values() for keys_or_values in pages]

    def copy(self, work: Copy) -> None:
        for memory in self._memories:
            memory[:, :, work.target, : work.tokens].copy_(memory[:, :, work.source, : work.tokens])

    def _write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> None:
        for stored, new in zip(self._slots[layer], (k, v)):
            stored.index_copy_(0, slots, new)

    def _slots_of(self, pages: list[int], positions: range) -> Tensor:
        at = torch.arange(positions.start, positions.stop)
        return torch.tensor(pages)[at // self._page_tokens] * self._page_tokens + at % self._page_tokens

    def prefill_slots(self, spans: list[Span]) -> Tensor:
        slots = [self._slots_of(sequence.pages, at) for sequence, at in spans]
        return upload(torch.cat(slots), self._stage.device)

    def decode_slots(self, table: Tensor, positions: Tensor) -> Tensor:
        page_tokens = self._page_tokens
        pages = table.gather(1, (positions // page_tokens)[:, None])[:, 0]
        return torch.add(positions % page_tokens, pages, alpha=page_tokens)

    def prefill(self, spans: list[Span]) -> Attend:
        """Attention for the spans' packed tokens. Cached keys and values are appended after the new ones."""
        stage = self._stage
        segments = []
        own_start = 0
        earlier_start = sum(len(span.positions) for span in spans)
        for _, positions in spans:
            own = range(own_start, own_start + len(positions))
            segments.append(Segment(own, range(earlier_start, earlier_start + positions.start)))
            own_start = own.stop
            earlier_start += positions.start
        attend_packed = stage.attend_packed(segments)
        cached_slots = [self._slots_of(sequence.pages, range(at.start)) for sequence, at in spans]
        slots = self.prefill_slots(spans)
        earlier = upload(torch.cat(cached_slots), stage.device)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._write(layer, slots, k, v)
            if len(earlier):
                cached_keys, cached_values = self._slots[layer]
                k = torch.cat([k, cached_keys.index_select(0, earlier)])
                v = torch.cat([v, cached_values.index_select(0, earlier)])
            return attend_packed(layer, q, k, v)

        return attend

    def decode(self, table: Tensor, positions: Tensor) -> Attend:
        """Attention for one new token per row. `table` [rows, pages] lists each row's pages."""
        stage = self._stage
        slots = self.decode_slots(table, positions)
        lengths = (positions + 1).int()
        kernels = {
            layer: decode_attention(table, lengths, stage.attentions[layer].window, self._pages[layer])
            for layer in dict.fromkeys(self._kernel_layer.values())
        }

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._write(layer, slots, k, v)
            return kernels[self._kernel_layer[layer]](q, self._pages[layer])

        return attend

    def prefill_and_decode(self, work: Prefill, table: Tensor, positions: Tensor) -> Attend:
        """In each layer the prefill goes first, so the decoded rows see its keys and values."""
        prefill = self.prefill(work.spans)
        decode = self.decode(table, positions)
        count = work.tokens

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            prefilled = prefill(layer, q[:count], k[:count], v[:count])
            return torch.cat([prefilled, decode(layer, q[count:], k[count:], v[count:])])

        return attend
