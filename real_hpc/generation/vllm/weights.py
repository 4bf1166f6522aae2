"""Sends a rank's slice of the weights to its vLLM child, one bucket at a time."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.generation.vllm.messages import Bucket, Piece, Update
from real_hpc.generation.vllm.process import Child
from real_hpc.models.families import text_model
from real_hpc.models.stage import Slice, Stage
from real_hpc.models.tensor_names import stored_as, stored_tensors
from real_hpc.parallel.placement import overlap

VOCABULARY_PADDING = 64
"""vLLM pads the vocabulary to a multiple of this before it splits it."""


def send_weights(child: Child, stage: Stage, *, adapters: bool) -> None:
    """Sends either the adapters or all other weights. A tied embedding is sent once."""
    child.call(Update(adapters))
    for pieces in _fill(child.bucket, _pieces(stage, adapters, len(child.bucket))):
        child.call(Bucket(pieces))
    child.call(Bucket([]))


def _fill(bucket: Tensor, pieces: Iterable[tuple[Piece, Tensor]]) -> Iterator[list[Piece]]:
    """Copies pieces into the bucket, and yields the list of its pieces whenever it is full."""
    held: list[Piece] = []
    filled = 0
    for piece, values in pieces:
        if filled + values.numel() > len(bucket):
            yield held
            held = []
            filled = 0
        bucket[filled : filled + values.numel()].view(values.shape).copy_(values)
        held.append(piece)
        filled += values.numel()
    if held:
        yield held


def _pieces(stage: Stage, adapters: bool, most_values: int) -> Iterator[tuple[Piece, Tensor]]:
    sent = (part.parameter for part in stage.slices.values() if part.parameter.is_adapter == adapters)
    served = text_model(stage.shape)
    for parameters in stored_tensors(served, sent).values():
        for parameter in parameters:
            name, shape, transposed, first_row = stored_as(served, parameter)
            for start, values in _wanted_values(stage, stage.slices[parameter.name]):
                corner = [first_row, 0][: len(shape)]
                corner[parameter.dim] += start
                for rows in values.split(most_values // values[0].numel()):
                    yield Piece(name, shape, transposed, tuple(corner), tuple(rows.shape)), rows
                    corner[0] += len(rows)


def _wanted_values(stage: Stage, part: Slice) -> Iterator[tuple[int, Tensor]]:
    """Parts of vLLM's slice, each with its start along the split dimension.

    vLLM's slice is the rank's own, unless vLLM pads the vocabulary, or keeps a norm over all heads whole.
    The ranks then share the parameter in pieces.
    """
    parameter = part.parameter
    tp = stage.group.size()
    vocabulary = stage.shape.vocab
    width = (vocabulary + -vocabulary % VOCABULARY_PADDING) // tp
    is_padded = parameter.name in ("embedding", "lm_head") and width * tp != vocabulary
    is_split_norm = parameter.sharding and parameter.name.endswith("_norm.weight")
    if tp == 1 or not (is_padded or is_split_norm):
        yield part.span.start, part.tensor
        return
    start = stage.group.rank() * width
    wanted = range(start, start + width) if is_padded else parameter.whole
    if wanted.start >= vocabulary:  # the slice is all padding, which vLLM clears when it gets the tensor
        yield part.span.start, part.tensor[:1]
    for span in parameter.pieces(parameter.whole):
        shared = torch.zeros(parameter.shape_of(span), device=stage.device, dtype=stage.dtype)
        if own := overlap(span, part.span):
            shared.narrow(0, own.start - span.start, len(own)).copy_(part.view(own))
        all_reduce(shared, stage.group)
        if needed := overlap(span, wanted):
            yield needed.start, shared.narrow(0, needed.start - span.start, len(needed))
