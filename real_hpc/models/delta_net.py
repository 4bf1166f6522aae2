"""Computes a gated delta net on one tensor-parallel rank. `models/blocks/delta_net.py` has its spec.

The parameters lie in small modules, because Megatron waits for new weights when their module is called.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from real_hpc.backend.pointwise import rms_norm
from real_hpc.models.blocks.block import Matmul
from real_hpc.models.blocks.delta_net import DeltaNet
from real_hpc.models.rotary import Angles
from real_hpc.parallel.layout import Layout


class _Filter(nn.Module):
    """Gives the convolution's weights for the queries, the keys or the values, as [heads, size, taps]."""

    def __init__(self, heads: int, size: int, taps: int) -> None:
        super().__init__()
        self.heads = heads
        self.weight = nn.Parameter(torch.empty(heads * size, 1, taps))

    def forward(self) -> Tensor:
        return self.weight.view(self.heads, -1, self.weight.shape[2])


class _Decay(nn.Module):
    """Gives the logarithm of the share of each head's state that a token leaves, in float32."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))

    def forward(self, step: Tensor) -> Tensor:
        return -self.A_log.float().exp() * F.softplus(step.float() + self.dt_bias)


class _GatedNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(size))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps).flatten(1) * F.silu(gate)


class DeltaNetModule(nn.Module):
    def __init__(
        self,
        spec: DeltaNet,
        norm: nn.Module,
        number: int,
        layout: Layout,
        linear: Callable[[Matmul], nn.Module],
    ) -> None:
        super().__init__()
        key_heads = spec.key_heads_per_rank(layout)
        value_heads = spec.value_heads_per_rank(layout)
        self.number = number
        self.widths = [projection.outputs_per_rank(layout) for projection in spec.matmuls["delta_in"]]
        # Megatron reduces gradients in the reverse of this order, which is the order of use.
        self.attention_norm = norm
        self.delta_in = linear(spec.matmuls["delta_in"])
        self.delta_q_filter = _Filter(key_heads, spec.key_dim, spec.taps)
        self.delta_k_filter = _Filter(key_heads, spec.key_dim, spec.taps)
        self.delta_v_filter = _Filter(value_heads, spec.value_dim, spec.taps)
        self.decay = _Decay(value_heads)
        self.delta_norm = _GatedNorm(spec.value_dim, spec.norm_eps)
        self.delta_out = linear(spec.matmuls["delta_out"])

    def forward(self, x: Tensor, angles: Angles | None, attend: Callable[..., Tensor]) -> Tensor:
        """A delta net has no use for rotary angles."""
        return self.delta_out(self._mix(self.delta_in(self.attention_norm(x)), attend))

    def _mix(self, projected: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        *qkv, gate, beta, step = projected.split(self.widths, dim=1)
        filters = self.delta_q_filter(), self.delta_k_filter(), self.delta_v_filter()
        q, k, v = (x.unflatten(1, own.shape[:2]) for x, own in zip(qkv, filters))
        mixed = attend(self.number, q, k, v, self.decay(step), beta.sigmoid(), filters=filters)
        return self.delta_norm(mixed, gate)
