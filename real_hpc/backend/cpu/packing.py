"""Copies a weight into the order in which a CPU's matmul kernel reads it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

Projection = Callable[[Tensor, Tensor | None], Tensor]
"""Maps the input and the bias to the output."""


def pack(weight: Tensor) -> Projection | None:
    """None if this CPU has no kernel for packed weights."""
    if weight.dtype == torch.float32 and torch.get_num_threads() == 1:
        from real_hpc.backend.cpu import matmul  # GPU ranks have no use for Numba

        return functools.partial(matmul.project, weight.data, matmul.pack(weight.data))
    has_kernel = (
        torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    )
    if not has_kernel or (weight.dtype != torch.float32 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return None
    copy = torch.ops.mkldnn._reorder_linear_weight(weight.data)
    return lambda x, bias: torch.ops.mkldnn._linear_pointwise.default(x, copy, bias, "none", [], "")
