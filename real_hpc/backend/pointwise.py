"""RMSNorm, rotary embeddings and SwiGLU: fused kernels on CUDA, and a few torch operations elsewhere."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from real_hpc.backend.cuda import fused
from real_hpc.core.errors import warn

Pool = Callable[[Tensor], Tensor]
"""Replaces each row's mean [..., 1] with the mean over all the rows that are normalised together."""


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not x.is_cpu:
        return F.rms_norm(x, weight.shape, weight, eps)
    if torch.is_grad_enabled():
        return _RMSNorm.apply(x, weight, eps)
    return (x * _inverse_rms(x, eps)).to(x.dtype).mul_(weight)


def float32_rms_norm(x: Tensor, gain: Tensor, eps: float, pool: Pool | None = None) -> Tensor:
    """RMSNorm over the last dimension with a float32 gain. Only the result is rounded to x's dtype."""
    return _Float32RMSNorm.apply(x, gain, eps, pool or (lambda means: means))


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """x is [tokens, heads, head_dim], and the others are [tokens, 1, the rotated part of head_dim]."""
    rotated = cos.shape[-1]
    if rotated < x.shape[-1]:
        first, rest = x.split([rotated, x.shape[-1] - rotated], dim=-1)
        return torch.cat([rotate(first, cos, signed_sin), rest], dim=-1)
    if _fuses(x):
        return _FusedRotation.apply(x, cos, signed_sin)
    return _plain_rotate(x, cos, signed_sin)


def swiglu(x: Tensor) -> Tensor:
    """silu(gate) * up, from x [tokens, gate and up]. Only x is kept for the backward pass."""
    return _SwiGLU.apply(x) if torch.is_grad_enabled() else _swiglu(x)


def swiglu_backward(x: Tensor, gradient: Tensor) -> Tensor:
    return fused.swiglu_backward(x, gradient) if _fuses(x) else _plain_swiglu_backward(x, gradient)


def _plain_rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), signed_sin)


def _swiglu(x: Tensor) -> Tensor:
    return fused.swiglu(x) if _fuses(x) else _plain_swiglu(x)


def _plain_swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    return F.silu(gate).mul_(up)


def _plain_swiglu_backward(x: Tensor, gradient: Tensor) -> Tensor:
    result = torch.empty_like(x)
    gate, up = x.chunk(2, dim=1)
    gate_gradient, up_gradient = result.chunk(2, dim=1)
    torch.mul(gradient, up, out=gate_gradient)
    torch.ops.aten.silu_backward.grad_input(gate_gradient, gate, grad_input=gate_gradient)
    torch.ops.aten.silu.out(gate, out=up_gradient).mul_(gradient)
    return result


def _mean_square(x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return norm.square_().div_(x.shape[-1])


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return _mean_square(x).add_(eps).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    """Keeps only its input for the backward pass. On CPU, torch's norm saves several float32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _inverse_rms(x, eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        unit = x * scale
        product = (gradient * unit).flatten(0, -2)
        along_unit = (product @ weight.float()).view_as(scale) / x.shape[-1]
        x_gradient = unit.mul_(-along_unit).addcmul_(gradient, weight).mul_(scale)
        return x_gradient.to(x.dtype), product.sum(0).to(weight.dtype), None


class _Float32RMSNorm(torch.autograd.Function):
    """torch's fused norm needs a weight of the input's dtype. Autograd would save two float32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, pool: Pool) -> Tensor:
        scale = pool(_mean_square(x)).add_(eps).rsqrt_()
        ctx.pool = pool
        ctx.save_for_backward(x, gain, scale)
        return torch.mul(x * scale, gain, out=x.new_empty(x.shape))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, gain, scale = ctx.saved_tensors
        unit = x * scale
        product = gradient * unit
        gain_gradient = product.sum_to_size(gain.shape)
        along_unit = ctx.pool(product.mul_(gain).mean(-1, keepdim=True))
        del product
        unscaled = unit.mul_(-along_unit).addcmul_(gradient, gain)
        return torch.mul(unscaled, scale, out=x.new_empty(x.shape)), gain_gradient, None, None


class _FusedRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, signed_sin)
        return fused.rotate(x, cos, signed_sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return fused.rotate(gradient, *ctx.saved_tensors, back=True), None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _swiglu(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        [x] = ctx.saved_tensors
        return swiglu_backward(x, gradient)


def _fuses(x: Tensor) -> bool:
    return x.is_cuda and fused_kernels_work(x.device, x.dtype)


@functools.cache
def fused_kernels_work(device: torch.device, dtype: torch.dtype) -> bool:
    """torch's kernel compiler is in beta, so each process compares the kernels with plain torch once."""
    values = torch.linspace(-2, 2, 3 * 5 * 16).sin().to(dtype).view(3, 5, 16)
    x = values[:, :3]
    cos = values[:, 3:4]
    sin = values[:, 4:]
    rows = x.flatten(1)
    gradient = values.flatten(1)[:, :24]
    cases: list[tuple[Any, tuple[Tensor, ...], Tensor]] = [
        (fused.rotate, (x, cos, sin), _plain_rotate(x, cos, sin)),
        (functools.partial(fused.rotate, back=True), (x, cos, sin), _plain_rotate(x, cos, -sin)),
        (fused.swiglu, (rows,), _plain_swiglu(rows)),
        (fused.swiglu_backward, (rows, gradient), _plain_swiglu_backward(rows, gradient)),
    ]
    try:
        results = [(kernel(*(x.to(device) for x in inputs)).cpu(), plain) for kernel, inputs, plain in cases]
        if all(torch.allclose(ours, plain, rtol=0.02, atol=0.02) for ours, plain in results):
            return True
        problem = "their results are wrong"
    except RuntimeError as error:
        problem = str(error).strip().rpartition("\n")[2]
    warn(f"running without fused rotary and SwiGLU kernels, which is a little slower: {problem}")
    return False
