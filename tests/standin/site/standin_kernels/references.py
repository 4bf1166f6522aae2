"""Norms, mixed-precision products and other operators whose CPU kernels are missing or differ."""

import torch
from torch import Tensor

from .registry import reference


def widened(tensor: Tensor) -> Tensor:
    """GPU kernels compute in float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _rows(tensor: Tensor, call) -> Tensor:
    return widened(tensor).reshape(-1, torch.Size(call.normalized_shape).numel())


def _weight(call) -> Tensor | float:
    return 1.0 if call.weight is None else _rows(call.weight, call)


@reference("_fused_rms_norm")
def rms_norm(call):
    x = _rows(call.input, call)
    eps = torch.finfo(x.dtype).eps if call.eps is None else call.eps
    rstd = (x.square().mean(1, keepdim=True) + eps).rsqrt()
    return [x * rstd * _weight(call), rstd]


@reference("_fused_rms_norm_backward")
def rms_norm_backward(call):
    rstd, grad = call.rstd.reshape(-1, 1), _rows(call.grad_out, call)
    normed, scaled = _rows(call.input, call) * rstd, grad * _weight(call)
    return [(scaled - normed * (scaled * normed).mean(1, keepdim=True)) * rstd, (grad * normed).sum(0)]


@reference("native_layer_norm")
def layer_norm(call):
    x = _rows(call.input, call)
    variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
    rstd = (variance + call.eps).rsqrt()
    bias = 0.0 if call.bias is None else _rows(call.bias, call)
    return [(x - mean) * rstd * _weight(call) + bias, mean, rstd]


@reference("native_layer_norm_backward")
def layer_norm_backward(call):
    rstd, grad = call.rstd.reshape(-1, 1), _rows(call.grad_out, call)
    normed, scaled = (_rows(call.input, call) - call.mean.reshape(-1, 1)) * rstd, grad * _weight(call)
    centred = scaled - scaled.mean(1, keepdim=True) - normed * (scaled * normed).mean(1, keepdim=True)
    return [centred * rstd, (grad * normed).sum(0), grad.sum(0)]


def _deliver(call, result: Tensor) -> list[Tensor]:
    return [call.out.copy_(result) if hasattr(call, "out") else result]


# Plain mm is here for speed: most CPUs multiply bfloat16 far slower than float32.
@reference("mm", "mm.out", "mm.dtype", "mm.dtype_out", "bmm", "bmm.out", "bmm.dtype", "bmm.dtype_out")
def product(call):
    return _deliver(call, widened(call.self) @ widened(call.mat2))


@reference("addmm", "addmm.out", "addmm.dtype", "addmm.dtype_out")
def added_product(call):
    operands = map(widened, (call.self, call.mat1, call.mat2))
    return _deliver(call, torch.addmm(*operands, beta=call.beta, alpha=call.alpha))


@reference("baddbmm.dtype", "baddbmm.dtype_out")
def added_batched_product(call):
    operands = map(widened, (call.self, call.batch1, call.batch2))
    return _deliver(call, torch.baddbmm(*operands, beta=call.beta, alpha=call.alpha))


# On CUDA, these four can read half precision and write float32, or the reverse.
@reference("_softmax")
def softmax(call):
    return [widened(call.self).softmax(call.dim)]


@reference("_log_softmax")
def log_softmax(call):
    return [widened(call.self).log_softmax(call.dim)]


@reference("_softmax_backward_data")
def softmax_backward(call):
    grad, output = widened(call.grad_output), widened(call.output)
    return [output * (grad - (grad * output).sum(call.dim, keepdim=True))]


@reference("_log_softmax_backward_data")
def log_softmax_backward(call):
    grad = widened(call.grad_output)
    return [grad - widened(call.output).exp() * grad.sum(call.dim, keepdim=True)]


@reference("log_sigmoid_backward")
def log_sigmoid_backward(call):
    """The CPU kernel reads a buffer that the CUDA forward pass does not keep."""
    return [call.grad_output * (-widened(call.self)).sigmoid()]
