"""silu(gate) * up, which keeps only its input and writes both gradients into one tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def swiglu(x: Tensor) -> Tensor:
    """x is [tokens, gate and up]."""
    return _SwiGLU.apply(x) if torch.is_grad_enabled() else _forward(x)


def _forward(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    return F.silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        [x] = ctx.saved_tensors
        result = torch.empty_like(x)
        (gate, up), (gate_slope, up_slope) = x.chunk(2, dim=1), result.chunk(2, dim=1)
        torch.mul(gradient, up, out=gate_slope)
        torch.ops.aten.silu_backward.grad_input(gate_slope, gate, grad_input=gate_slope)
        torch.ops.aten.silu.out(gate, out=up_slope).mul_(gradient)
        return result
