"""Sends a rank's slice of the weights to its vLLM child, one bucket at a time."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.generation.vllm.messages import Bucket, Piece, Update
from real_hpc.generation.vllm.process import Child
from real_hpc.generation.vllm.support import in_vllm
from real_hpc.models.families import text_model
from real_hpc.models.stage import Slice, Stage
from real_hpc.models.tensor_names import StoredAs, stored_as, stored_tensors
from real_hpc.parallel.placement import overlap

VOCABULARY_PADDING = 64
"""vLLM pads the vocabulary to a multiple of this before it splits it."""
ALIGNMENT = 4
"""A piece in float32 may follow one in bfloat16, and must start at a multiple of this many bytes."""
_EXPERT_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def send_weights(child: Child, stage: Stage, *, adapters: bool) -> None:
    """Sends either the adapters or all other weights. A tied embedding is sent once."""
    child.call(Update(adapters))
    for bucket in _fill(child.bucket, _pieces(stage, adapters, len(child.bucket))):
        child.call(bucket)
    child.call(Bucket([], []))


def _fill(memory: Tensor, pieces: Iterable[tuple[Piece, Tensor]]) -> Iterator[Bucket]:
    """Copies pieces into the memory, and yields the list of its pieces whenever it is full."""
    bucket = Bucket([], [])
    filled = 0
    for piece, values in pieces:
        if filled + values.nbytes > len(memory):
            yield bucket
            bucket = Bucket([], [])
            filled = 0
        memory[filled : filled + values.nbytes].view(values.dtype).view(values.shape).copy_(values)
        bucket.pieces.append(piece)
        bucket.starts.append(filled)
        filled += values.nbytes + -values.nbytes % ALIGNMENT
    if bucket.pieces:
        yield bucket


def _pieces(stage: Stage, adapters: bool, most_bytes: int) -> Iterator[tuple[Piece, Tensor]]:
    for (name, shape, transposed, first_row), dim, start, values in _parts(stage, adapters):
        corner = [first_row] + [0] * (len(shape) - 1)
        corner[dim] += start
        dtype = str(values.dtype).removeprefix("torch.")
        for rows in values.split(most_bytes // values[0].nbytes):
            yield Piece(name, dtype, shape, transposed, tuple(corner), tuple(rows.shape)), rows
            corner[0] += len(rows)


def _parts(stage: Stage, adapters: bool) -> Iterator[tuple[StoredAs, int, int, Tensor]]:
    """The parts of vLLM's tensors that this rank sends, each with a dimension and its start along that."""
    sent = (part.parameter for part in stage.slices.values() if part.parameter.is_adapter == adapters)
    served = text_model(stage.shape)
    mlp = f".{in_vllm(served).mlp_module}."
    for parameters in stored_tensors(served, sent).values():
        for parameter in parameters:
            stored = stored_as(served, parameter)
            stored = stored._replace(name=stored.name.replace(".mlp.", mlp))
            part = stage.slices[parameter.name]
            if parameter.axis == "ep":
                for name, matrix in _expert_matrices(stored.name, part):
                    yield StoredAs(name, tuple(matrix.shape)), 0, 0, matrix
            else:
                for start, values in _wanted_values(stage, part):
                    yield stored, parameter.dim, start, values


def _expert_matrices(stacked_name: str, part: Slice) -> Iterator[tuple[str, Tensor]]:
    """Each matrix has its own name. For a stacked tensor, the child would make room for all experts."""
    module, _, kind = stacked_name.rpartition(".")
    names = _EXPERT_MATRICES[kind]
    for expert, stacked in zip(part.span, part.tensor):
        for name, matrix in zip(names, stacked.chunk(len(names))):
            yield f"{module}.{expert}.{name}.weight", matrix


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
