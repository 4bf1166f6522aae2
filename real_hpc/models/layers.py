"""Computes a layer's blocks on one tensor-parallel rank. `models/blocks/` has their specs.

With gradients enabled, the linear layers are Megatron's and the tokens between them are split over the ranks
(sequence parallelism). Without gradients, every rank holds all tokens and the matmuls are called directly.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from real_hpc.backend.collectives import all_reduce
from real_hpc.backend.linear import project
from real_hpc.backend.megatron import ColumnParallelLinear, RowParallelLinear, TransformerConfig, mappings
from real_hpc.backend.pointwise import float32_rms_norm, rms_norm, rotate, swiglu
from real_hpc.models.blocks.attention import Attention
from real_hpc.models.blocks.block import Matmul
from real_hpc.models.blocks.delta_net import DeltaNet
from real_hpc.models.blocks.experts import Experts
from real_hpc.models.blocks.layer import LayerSpec, Lora
from real_hpc.models.blocks.mlp import Mlp
from real_hpc.models.blocks.norm import Norm
from real_hpc.models.delta_net import DeltaNetModule
from real_hpc.models.experts import ExpertsModule, Routing
from real_hpc.models.rotary import Angles
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.layout import Layout

Attend = Callable[..., Tensor]
"""Maps (layer number, q, k, v) to the output of the layer's core; tensors are [tokens, heads, head_dim].

A delta net also passes the other arguments of `DeltaRule`.
"""

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


class _Adapted(NamedTuple):
    """One adapted projection of a layer that may fuse several."""

    outputs: slice
    b_rows: slice
    a_rows: slice


class Adapter:
    """The low-rank term that LoRA (Hu et al., 2021) adds to a linear layer.

    The matrices are the linear layer's `lora_a` and `lora_b`. Each stacks the matrices of its projections.
    """

    def __init__(self, linear: Any, lora: Lora, matmul: Matmul, layout: Layout) -> None:
        self._scale = lora.scale
        self._adapted: list[_Adapted] = []
        shared = lora.targets_in(matmul)
        start = 0
        b_start = 0
        for projection in matmul:
            width = projection.outputs_per_rank(layout)
            for number, names in enumerate(shared):
                if projection.name in names:
                    a_rows = slice(number * lora.rank, (number + 1) * lora.rank)
                    b_rows = slice(b_start, b_start + width)
                    self._adapted.append(_Adapted(slice(start, start + width), b_rows, a_rows))
                    b_start += width
            start += width
        linear.lora_a = nn.Parameter(torch.empty(len(shared) * lora.rank, linear.weight.shape[1]))
        linear.lora_b = nn.Parameter(torch.empty(b_start, lora.rank))

    def add_to_columns(self, linear: Any, x: Tensor, output: Tensor) -> None:
        """Adds the term to a column-parallel layer's output, in place and without gradients."""
        low = F.linear(x, linear.lora_a)
        for outputs, b_rows, a_rows in self._adapted:
            output[:, outputs].addmm_(low[:, a_rows], linear.lora_b[b_rows].T, alpha=self._scale)

    def reduce_and_add(self, linear: Any, x: Tensor, output: Tensor) -> Tensor:
        """Finishes a row-parallel layer without gradients. Sums are in training's order, to round alike."""
        low = F.linear(x, linear.lora_a)
        if linear.tp_group.size() > 1:
            both = torch.cat([output, low], 1)
            all_reduce(both, linear.tp_group)
            output.copy_(both[:, : output.shape[1]])
            low = both[:, output.shape[1] :]
        if linear.bias is not None:
            output += linear.bias
        return output.addmm_(low, linear.lora_b.T, alpha=self._scale)

    def add_with_gradients(self, linear: Any, x: Tensor, output: Tensor) -> Tensor:
        """In training, the tokens are split over the ranks either before or after the linear layer."""
        low = F.linear(x, linear.lora_a)
        b = linear.lora_b
        if len(low) < len(output):
            low = mappings.gather_from_sequence_parallel_region(low, True, linear.tp_group)
        elif len(low) > len(output):
            low = mappings.reduce_scatter_to_sequence_parallel_region(low, linear.tp_group)
        if b.shape != (output.shape[1], low.shape[1]):
            b = b.new_zeros(output.shape[1], low.shape[1])
            for outputs, b_rows, a_rows in self._adapted:
                b[outputs, a_rows] = linear.lora_b[b_rows]
        return torch.addmm(output, low, b.T, alpha=self._scale)


class ColumnLinear(ColumnParallelLinear):
    adapter: Adapter | None = None

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            output = super().forward(x)[0]
            return self.adapter.add_with_gradients(self, x, output) if self.adapter else output
        output = project(x, self.weight, self.bias)
        if self.adapter:
            self.adapter.add_to_columns(self, x, output)
        return output


class RowLinear(RowParallelLinear):
    adapter: Adapter | None = None

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            output = super().forward(x)[0]
            return self.adapter.add_with_gradients(self, x, output) if self.adapter else output
        output = project(x, self.weight)
        if self.adapter:
            return self.adapter.reduce_and_add(self, x, output)
        all_reduce(output, self.tp_group)
        return output if self.bias is None else output.add_(self.bias)


MakeLinear = Callable[[Matmul], nn.Module]


def _linear(config: TransformerConfig, groups: ProcessGroups, lora: Lora | None, matmul: Matmul) -> nn.Module:
    first = matmul[0]
    options = {"config": config, "init_method": None, "skip_bias_add": False, "tp_group": groups.tp}
    linear: ColumnLinear | RowLinear
    if first.splits_outputs:
        # Megatron divides this by tp. A KV head that several ranks hold counts once for each.
        outputs = sum(each.outputs_per_rank(groups.layout) for each in matmul) * groups.layout.tp
        linear = ColumnLinear(first.inputs, outputs, bias=first.bias, **options)
    else:
        linear = RowLinear(first.inputs, first.outputs, bias=first.bias, input_is_parallel=True, **options)
    if lora and lora.targets_in(matmul):
        linear.adapter = Adapter(linear, lora, matmul, groups.layout)
    return linear


def _float32_gain(weight: Tensor, spec: Norm) -> Tensor:
    return weight.float() + 1 if spec.zero_centered else weight.float()


class NormModule(nn.Module):
    def __init__(self, spec: Norm) -> None:
        super().__init__()
        self.spec = spec
        self.weight = nn.Parameter(torch.empty(spec.width))
        self.bias = nn.Parameter(torch.empty(spec.width)) if spec.layer_norm else None

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is not None:
            return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.spec.eps)
        if self.spec.zero_centered:
            return float32_rms_norm(x, _float32_gain(self.weight, self.spec), self.spec.eps)
        return rms_norm(x, self.weight, self.spec.eps)


def _norm(spec: Norm | None) -> nn.Module:
    return NormModule(spec) if spec else nn.Identity()


class HeadGains(nn.Module):
    """Gives a norm's float32 gain for each head. Megatron waits for new weights when a module is called."""

    def __init__(self, spec: Norm, heads: int, has_weight_per_head: bool) -> None:
        super().__init__()
        self.spec = spec
        self.heads = heads
        self.weight = nn.Parameter(torch.empty(heads * spec.width if has_weight_per_head else spec.width))

    def forward(self) -> Tensor:
        return _float32_gain(self.weight, self.spec).view(-1, self.spec.width).expand(self.heads, -1)


class AttentionModule(nn.Module):
    """Like `MlpModule`, this runs its own norm, so that the norm's output can be freed early."""

    def __init__(
        self, spec: Attention, norm: Norm | None, number: int, groups: ProcessGroups, linear: MakeLinear
    ) -> None:
        super().__init__()
        self.spec = spec
        self.number = number
        self.group = groups.tp
        self.heads = spec.heads_per_rank(groups.layout)
        self.kv_heads = spec.kv_heads_per_rank(groups.layout)
        self.attention_norm = _norm(norm)
        self.qkv = linear(spec.matmuls["qkv"])
        if spec.qk_norm and spec.norms_in_float32:
            self.q_norm: nn.Module = HeadGains(spec.qk_norm, self.heads, spec.pools_heads)
            self.k_norm: nn.Module = HeadGains(spec.qk_norm, self.kv_heads, spec.pools_heads)
        elif spec.qk_norm:
            self.q_norm = NormModule(spec.qk_norm)
            self.k_norm = NormModule(spec.qk_norm)
        self.out = linear(spec.matmuls["out"])

    def forward(self, x: Tensor, angles: Angles | None, attend: Attend) -> Tensor:
        return self.out(self._attend(self.attention_norm(x), angles, attend))

    def _attend(self, x: Tensor, angles: Angles | None, attend: Attend) -> Tensor:
        qk, v, gate = self._project(x)
        if self.spec.qk_norm and self.spec.norms_in_float32:
            gains = torch.cat([self.q_norm() * self.spec.query_gain, self.k_norm()])
            pool = self._pool_heads if self.spec.pools_heads else None
            qk = float32_rms_norm(qk, gains, self.spec.qk_norm.eps, pool)
        elif self.spec.qk_norm:
            q, k = qk.split([self.heads, self.kv_heads], dim=1)
            qk = torch.cat([self.q_norm(q), self.k_norm(k)], dim=1)
        if angles is not None:
            qk = rotate(qk, *angles)
            if torch.is_grad_enabled():
                # A view of v would keep the unrotated q and k alive until the backward pass.
                v = v.contiguous()
        q, k = qk.split([self.heads, self.kv_heads], dim=1)
        if self.spec.query_gain != 1 and not self.spec.qk_norm:
            q = q * self.spec.query_gain
        output = attend(self.number, q, k, v)
        return (output if gate is None else output * gate).flatten(1)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The queries and keys in one tensor, the values, and any gate on the output."""
        qkv = self.qkv(x).unflatten(1, (-1, self.spec.head_dim))
        if not self.spec.gated:
            qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], dim=1)
            return qk, v, None
        pairs, k, v = qkv.split([2 * self.heads, self.kv_heads, self.kv_heads], dim=1)
        q, gate = pairs.unflatten(1, (-1, 2)).unbind(2)
        return torch.cat([q, k], dim=1), v.contiguous(), gate.sigmoid()

    def _pool_heads(self, means: Tensor) -> Tensor:
        """Averages over all query heads, and over all KV heads. One sum over the ranks serves both."""
        parts = means.split([self.heads, self.kv_heads], dim=1)
        pooled = torch.cat([part.mean(1, keepdim=True).expand_as(part) for part in parts], dim=1)
        all_reduce(pooled, self.group)
        return pooled.div_(self.group.size())


class MlpModule(nn.Module):
    def __init__(self, spec: Mlp, norm: Norm | None, linear: MakeLinear) -> None:
        super().__init__()
        self.spec = spec
        self.mlp_norm = _norm(norm)
        self.gate_up = linear(spec.matmuls["gate_up"])
        self.down = linear(spec.matmuls["down"])

    def forward(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        return self.down(self._activate(self.gate_up(self.mlp_norm(x))))

    def _activate(self, x: Tensor) -> Tensor:
        if self.spec.is_swiglu:
            return swiglu(x)
        activation = ACTIVATIONS[self.spec.activation]
        if not self.spec.gated:
            return activation(x)
        gate, up = x.chunk(2, dim=1)
        return activation(gate) * up


def _mixer(spec: LayerSpec, number: int, groups: ProcessGroups, linear: MakeLinear) -> nn.Module:
    if isinstance(spec.mixer, DeltaNet):
        return DeltaNetModule(spec.mixer, _norm(spec.mixer_norm), number, groups.layout, linear)
    return AttentionModule(spec.attention, spec.mixer_norm, number, groups, linear)


class Layer(nn.Module):
    def __init__(
        self, spec: LayerSpec, number: int, config: TransformerConfig, groups: ProcessGroups
    ) -> None:
        super().__init__()
        self.spec = spec
        linear = functools.partial(_linear, config, groups, spec.lora)
        self.mixer = _mixer(spec, number, groups, linear)
        self.attention_post_norm = _norm(spec.post_norm)
        if isinstance(spec.mlp, Experts):
            shared = MlpModule(spec.mlp.shared, None, linear) if spec.mlp.shared else None
            self.mlp: nn.Module = ExpertsModule(spec.mlp, number, groups, _norm(spec.mlp_norm), shared)
        else:
            self.mlp = MlpModule(spec.mlp, spec.mlp_norm, linear)
        self.mlp_post_norm = _norm(spec.post_norm)

    def module_paths(self) -> dict[str, str]:
        """The submodule that stores each of the spec's norms and projections."""
        paths = {
            path.rpartition(".")[2]: path
            for path, module in self.named_modules()
            if not isinstance(module, nn.Identity)
        }
        for name, matmul in self.spec.matmuls.items():
            paths |= {projection.name: paths[name] for projection in matmul}
        return paths

    def forward(
        self, x: Tensor, angles: Angles | None, attend: Attend, routing: Routing | None = None
    ) -> Tensor:
        scale = self.spec.branch_scale
        x = x.add(self.attention_post_norm(self.mixer(x, angles, attend)), alpha=scale)
        return x.add(self.mlp_post_norm(self.mlp(x, routing)), alpha=scale)
