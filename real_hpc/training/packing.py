"""Packs prompts and their responses into micro-batches without padding.

A prompt with several responses is packed once, and each response attends to it as a prefix.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from real_hpc.backend.attention import Segment
from real_hpc.backend.device import upload
from real_hpc.core.trajectory import STARTS_SEGMENT
from real_hpc.models.spec import ModelShape


@dataclass
class Packed:
    """One context-parallel part of a micro-batch. `segments`, `output_shape` and `spans` cover all."""

    tokens: Tensor
    positions: Tensor
    segments: list[Segment]
    reads: Tensor
    """The indices of the packed tokens at which the model's head is evaluated."""
    targets: Tensor
    """The token that follows each of `reads`. A score has none."""
    slots: Tensor
    """Where each read goes in the flattened output."""
    output_shape: tuple[int, ...]
    spans: list[list[np.ndarray]]
    """For each row, where its prompt and each of its responses lie among the packed tokens."""

    def unpack(self, values: Tensor) -> Tensor:
        size = torch.Size(self.output_shape).numel()
        return values.new_zeros(size).index_copy(0, self.slots, values).view(self.output_shape)


def packed_lengths(response: Tensor, shape: ModelShape) -> Tensor:
    """How many of each response's tokens are packed. Only a score depends on the last token."""
    lengths = (response >= 0).sum(2)
    return lengths if shape.head == "score" else (lengths - 1).clamp(min=0)


def padded_length(tokens: int, multiple: int) -> int:
    """The ranks that divide the tokens need equal shares, and an empty batch needs some tokens."""
    return max(multiple, tokens + -tokens % multiple)


def pack(
    prompt: Tensor,
    response: Tensor,
    group: Tensor,
    shape: ModelShape,
    multiple: int,
    device: torch.device,
    *,
    part: int = 0,
    parts: int = 1,
) -> Packed:
    """Packs the host tensors `prompt` [rows, tokens] and `response` [rows, responses, tokens].

    Adjacent rows with the same number in `group` have the same prompt, and share it.
    The `parts` context-parallel ranks take the packed tokens in turns.
    """
    scored = shape.head == "score"
    prompts = prompt.numpy()
    responses = response.numpy()
    starts = responses >= STARTS_SEGMENT
    if starts.any():
        responses = responses - starts * STARTS_SEGMENT
    lengths = packed_lengths(response, shape).numpy()
    sequences = _Sequences()
    reads = [np.zeros(0, np.int64)]
    segments = []
    spans = []
    start = 0
    for size in group.unique_consecutive(return_counts=True)[1].tolist():
        prompt_ids = prompts[start][prompts[start] >= 0]
        prefix = sequences.add(prompt_ids, 0)
        members = [(start + row, member) for row, member in np.ndindex(size, response.shape[1])]
        pieces = [
            np.split(responses[at][: lengths[at]], starts[at][: lengths[at]].nonzero()[0]) for at in members
        ]
        places = [[sequences.add(own[0], len(prefix))] for own in pieces]
        following = [Segment(own, prefix) for [own] in places if own]
        if len(following) > 1:
            segments += [Segment(prefix), *following]
        else:  # a prompt with one response is an ordinary sequence
            segments.append(Segment(range(prefix.start, sequences.length)))
        spans += [[np.arange(prefix.start, prefix.stop)] for _ in range(size)]
        # An agent's later segments have contexts of their own, so they come after all that read the prompt.
        for at, own_pieces, own_places in zip(members, pieces, places):
            own_places += [sequences.add(ids, 0) for ids in own_pieces[1:]]
            segments += map(Segment, own_places[1:])
            own = np.concatenate([np.arange(place.start, place.stop) for place in own_places])
            spans[at[0]].append(own)
            if scored:
                last = _scored_position(np.concatenate([prompt_ids, *own_pieces]), shape)
                reads.append(np.array([prefix[last] if last < len(prefix) else own[last - len(prefix)]]))
            elif responses[at][0] >= 0:
                reads += [np.array([prefix[-1]]), own]
        start += size
    if padding := padded_length(sequences.length, multiple) - sequences.length:
        segments.append(Segment(range(sequences.length, sequences.length + padding)))
    filler = np.zeros(padding, np.int64)
    slots = np.arange(lengths.size) if scored else np.flatnonzero(responses >= 0)
    targets = np.zeros_like(slots) if scored else responses.reshape(-1)[slots]
    all_reads = np.concatenate(reads)
    is_own = all_reads % parts == part

    def on_device(values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(np.ascontiguousarray(values, np.int64)), device)

    return Packed(
        tokens=on_device(np.concatenate([*sequences.tokens, filler])[part::parts]),
        positions=on_device(np.concatenate([*sequences.positions, filler])[part::parts]),
        segments=segments,
        reads=on_device(all_reads[is_own] // parts),
        targets=on_device(targets[is_own]),
        slots=on_device(slots[is_own]),
        output_shape=tuple(response.shape[:2] if scored else response.shape),
        spans=spans,
    )


def _scored_position(ids: np.ndarray, shape: ModelShape) -> int:
    """A score is read at the last token that is not the model's padding token, or else at the first."""
    return int(np.flatnonzero(ids != shape.score_skips_token).max(initial=0))


class _Sequences:
    """Token ids and their positions, laid end to end."""

    def __init__(self) -> None:
        self.tokens: list[np.ndarray] = []
        self.positions: list[np.ndarray] = []
        self.length = 0

    def add(self, ids: np.ndarray, first_position: int) -> range:
        """Returns the indices that the tokens get."""
        self.tokens.append(ids)
        self.positions.append(np.arange(first_position, first_position + len(ids)))
        self.length += len(ids)
        return range(self.length - len(ids), self.length)
