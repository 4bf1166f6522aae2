"""The keys and values of one micro-batch on one stage.

Prompts are aligned on the right, so every sequence writes its next token to the same column.
"""

import torch
from torch import Tensor

from real_hpc.backend.attention import Segment, packed_attention
from real_hpc.backend.decode_attention import Sight, decode_attention
from real_hpc.models.layers import Attend
from real_hpc.models.stage import Stage


class KVCache:
    def __init__(self, stage: Stage, rows: int, columns: int) -> None:
        self._stage, self.columns = stage, columns
        size = (2, rows, stage.shape.kv_heads // stage.group.size(), columns, stage.shape.head_dim)
        # Zeros, because a masked NaN would still spread through the attention.
        self._layers = {
            n: torch.zeros(size, device=stage.device, dtype=stage.dtype) for n in stage.layer_numbers
        }

    def prefill(self, lengths: list[int], first_prompt: int, responses: int, prompt_columns: int) -> Attend:
        """Attention for packed prompts, which also copies each prompt to all its responses' rows."""
        stage = self._stage
        counts = torch.tensor(lengths)
        ends = counts.cumsum(0)
        segments = [Segment(range(end - length, end)) for end, length in zip(ends.tolist(), lengths)]
        kernel = packed_attention(segments, stage.device, stage.dtype)
        prompts = torch.arange(len(lengths)).repeat_interleave(counts)
        columns = (torch.arange(sum(lengths)) - ends[prompts] + prompt_columns).to(stage.device)
        prompts = (prompts + first_prompt).to(stage.device)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            for cache, new in zip(self._layers[layer], (k, v)):
                cache.unflatten(0, (-1, responses))[prompts, :, :, columns] = new[:, None]
            return kernel(q, k, v, stage.shape.window(layer))

        return attend

    def decode(self, sight: Sight) -> Attend:
        """Attention for one new token a row, whose key and value it writes to `sight.column`."""
        stage, rows, column = self._stage, len(sight.starts), sight.column
        kernels = {}
        for window in {stage.shape.window(layer) for layer in stage.layer_numbers}:
            starts = sight.starts if window is None else sight.starts.maximum(column - window + 1)
            kernels[window] = decode_attention(sight._replace(starts=starts), stage.dtype)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache = self._layers[layer]
            cache[:, :rows].index_copy_(3, column, torch.stack([k, v]).unsqueeze(3))
            return kernels[stage.shape.window(layer)](q.unflatten(1, (k.shape[1], -1)), cache)

        return attend

    def move_rows(self, sources: Tensor, targets: Tensor) -> None:
        for cache in self._layers.values():
            cache.index_copy_(1, targets, cache.index_select(1, sources))
