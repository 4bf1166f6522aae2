"""Linear layers without gradients, and weights packed for the few rows of a decode step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch.nn.functional as F
from torch import Tensor

from real_hpc.backend.cpu.packing import Projection, pack

_packed: dict[Tensor, Projection] = {}


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    packed = _packed.get(weight)
    return F.linear(x, weight, bias) if packed is None else packed(x, bias)


@contextmanager
def packed_weights(weights: Iterable[Tensor]) -> Iterator[None]:
    """In this block `project` uses copies packed for the CPU kernel, so the weights must not change.

    The kernel would otherwise reorder a weight in every call, which for a few rows is most of its time.
    """
    copies = {weight: packed for weight in weights if weight.is_cpu and (packed := pack(weight))}
    _packed.update(copies)
    try:
        yield
    finally:
        for weight in copies:
            del _packed[weight]
