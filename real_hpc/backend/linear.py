"""Linear layers without gradients, and weights packed for the few rows of a decode step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

_packed: dict[Tensor, Tensor] = {}


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (packed := _packed.get(weight)) is None:
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def _can_pack(weight: Tensor) -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return (
        weight.device.type == "cpu"
        and on_x86
        and torch.backends.mkldnn.is_available()
        and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


@contextmanager
def packed_weights(weights: Iterable[Tensor]) -> Iterator[None]:
    """In this block `project` reads copies in the CPU kernel's own order, so the weights must not change.

    The kernel would otherwise reorder a weight in every call, which for a few rows is most of its time.
    """
    copies = {
        weight: torch.ops.mkldnn._reorder_linear_weight(weight.data)
        for weight in weights
        if _can_pack(weight)
    }
    _packed.update(copies)
    try:
        yield
    finally:
        for weight in copies:
            del _packed[weight]
