"""Packs prompts and their responses into micro-batches without padding.

A prompt with several responses is packed once, and each response attends to it as a prefix.
"""

import heapq
from dataclasses import dataclass

import torch
from torch import Tensor

from real_hpc.backend.attention import Segment
from real_hpc.backend.device import upload
from real_hpc.shapes import ModelShape


def balance(sizes: list[int], count: int) -> list[list[int]]:
    """Split rows into at most `count` bins of similar total size. There is always at least one bin.

    No bin gets more than its share of rows, which is what the memory estimate assumes.
    """
    count = max(1, min(count, len(sizes)))
    capacity = -(-len(sizes) // count)
    bins: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, number) for number in range(count)]
    for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
        load, number = heapq.heappop(lightest)
        bins[number].append(row)
        if len(bins[number]) < capacity:
            heapq.heappush(lightest, (load + sizes[row], number))
    return [sorted(rows) for rows in bins]


@dataclass
class Packed:
    tokens: Tensor
    positions: Tensor
    segments: list[Segment]
    reads: Tensor
    """The indices of the packed tokens at which the model's head is evaluated."""
    targets: Tensor
    """The token that follows each of `reads`."""
    slots: Tensor
    """Where each read goes in the flattened output."""
    output_shape: tuple[int, ...]

    def unpack(self, values: Tensor) -> Tensor:
        size = torch.Size(self.output_shape).numel()
        return values.new_zeros(size).index_copy(0, self.slots, values).view(self.output_shape)


def packed_lengths(prompt: Tensor, response: Tensor, shape: ModelShape) -> list[int]:
    """How many tokens `pack` produces for each prompt and its responses."""
    lengths = (response >= 0).sum(2)
    own = lengths if shape.head == "score" else (lengths - 1).clamp(min=0)
    return ((prompt >= 0).sum(1) + own.sum(1)).tolist()


def padded_length(tokens: int, multiple: int) -> int:
    """Sequence parallelism needs a multiple of its ranks, and an empty batch needs some tokens."""
    return max(multiple, tokens + -tokens % multiple)


def pack(prompt: Tensor, response: Tensor, shape: ModelShape, multiple: int, device: torch.device) -> Packed:
    """Pack host tensors prompt [prompts, tokens] and response [prompts, responses, tokens]."""
    scored = shape.head == "score"
    tokens: list[int] = []
    positions: list[int] = []
    reads: list[int] = []
    segments = []
    real = response >= 0
    for prompt_row, rows, lengths in zip(prompt, response, real.sum(2).tolist()):
        prompt_ids = prompt_row[prompt_row >= 0].tolist()
        prefix = range(len(tokens), len(tokens) + len(prompt_ids))
        tokens += prompt_ids
        positions += range(len(prefix))
        group = [Segment(prefix)]
        for row, length in zip(rows, lengths):
            # Only a score depends on the last token.
            ids = row[: length if scored else max(length - 1, 0)].tolist()
            own = range(len(tokens), len(tokens) + len(ids))
            tokens += ids
            positions += range(len(prefix), len(prefix) + len(ids))
            if own:
                group.append(Segment(own, prefix))
            if scored:
                backwards = [*reversed(own), *reversed(prefix)]
                reads.append(
                    next((i for i in backwards if tokens[i] != shape.score_skips_token), prefix.start)
                )
            elif length:
                reads += [prefix[-1], *own]
        segments += group if len(group) > 2 else [Segment(range(prefix.start, len(tokens)))]
    if padding := padded_length(len(tokens), multiple) - len(tokens):
        segments.append(Segment(range(len(tokens), len(tokens) + padding)))
    filler = [0] * padding
    return Packed(
        tokens=upload(torch.tensor(tokens + filler), device),
        positions=upload(torch.tensor(positions + filler), device),
        segments=segments,
        reads=upload(torch.tensor(reads, dtype=torch.long), device),
        targets=upload(response[real].long(), device),
        slots=upload(torch.arange(len(reads)) if scored else real.flatten().nonzero()[:, 0], device),
        output_shape=tuple(response.shape[:2] if scored else response.shape),
    )
