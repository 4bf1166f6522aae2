"""Computes a mixture of experts on one rank. `models/blocks/experts.py` has its spec."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from real_hpc.backend.collectives import all_gather, all_reduce
from real_hpc.backend.grouped import accumulate_grouped_gradient, can_group, grouped_matmul, mix_all
from real_hpc.backend.linear import project
from real_hpc.backend.pointwise import swiglu, swiglu_backward
from real_hpc.models.blocks.experts import Experts, exchanges_tokens
from real_hpc.parallel.dispatch import Dispatch, Orders
from real_hpc.parallel.groups import ProcessGroups

Routing = Callable[[int, Tensor], Tensor]
"""Maps a layer's number and its router's choices [tokens, top] to the experts that the layer uses.

In training, the tokens are the tp rank's share. A layer that is recomputed asks again.
"""


class RouterModule(nn.Module):
    def __init__(self, spec: Experts, number: int) -> None:
        super().__init__()
        self.spec = spec
        self.number = number
        self.weight = nn.Parameter(torch.empty(spec.count, spec.hidden))
        self.bias = nn.Parameter(torch.empty(spec.count)) if spec.router.sigmoid else None

    def forward(self, x: Tensor, routing: Routing | None) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights in float32. The router learns under any choice."""
        router = self.spec.router
        if router.sigmoid:
            scores = F.linear(x.float(), self.weight.float()).sigmoid()
        else:
            scores = project(x, self.weight)
        choices = self._choose(scores.detach())
        if routing:
            choices = routing(self.number, choices)
        if router.sigmoid:
            weights = scores.gather(1, choices)
            if router.normalises:
                weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        elif router.normalises:
            weights = scores.gather(1, choices).softmax(1, dtype=torch.float32)
        else:
            weights = scores.softmax(1, dtype=torch.float32).gather(1, choices)
        return choices, weights if router.scale == 1 else weights * router.scale

    def _choose(self, scores: Tensor) -> Tensor:
        router = self.spec.router
        if self.bias is not None:
            scores = scores + self.bias
        if router.top_groups < router.groups:
            by_group = scores.unflatten(1, (router.groups, -1))
            best = by_group.topk(2).values.sum(2).topk(router.top_groups).indices
            is_left_out = by_group.new_ones(by_group.shape[:2], dtype=torch.bool).scatter_(1, best, False)
            scores = by_group.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)
        return scores.topk(self.spec.top).indices


class RoutedExperts(nn.Module):
    """This rank's share of the experts."""

    def __init__(self, spec: Experts, groups: ProcessGroups) -> None:
        super().__init__()
        self.spec = spec
        self.groups = groups
        count = spec.sharding.units_per_rank(groups.layout)
        first = count * groups.layout.expert_index(groups.place)
        self.own = range(first, first + count)
        self.gate_up = nn.Parameter(torch.empty(count, 2 * spec.width, spec.hidden))
        self.down = nn.Parameter(torch.empty(count, spec.hidden, spec.width))

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        groups = self.groups
        training = torch.is_grad_enabled()
        exchanges = exchanges_tokens(groups.layout, training=training)
        if training:
            if exchanges:
                dispatch = Dispatch.between_ranks(choices, self.spec.count, groups.ep)
            else:
                dispatch = Dispatch.within_rank(choices, self.own)
            return _Mix.apply(x, weights, self.gate_up, self.down, dispatch)
        if exchanges:
            return self._mix_in_shares(x, choices, weights)
        output = self._mix_own(x, choices, weights)
        all_reduce(output, groups.ep)
        return output

    def _outputs(self, x: Tensor, weights: Tensor, dispatch: Dispatch) -> Tensor:
        """Each pair's weighted output, [tokens, top, hidden]."""
        ends = dispatch.orders.ends
        rows = [swiglu(grouped_matmul(dispatch.spread(x), self.gate_up.mT, ends))]
        rows[0].mul_(dispatch.spread(weights.view(-1, 1), per_pair=True))
        rows[0] = grouped_matmul(rows[0], self.down.mT, ends)
        return dispatch.collect(rows)

    def _mix_own(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """The part of the output that this rank's experts give, with no wait for the device."""
        if not can_group(x):
            by_expert = weights.new_zeros(len(x), self.spec.count).scatter_(1, choices, weights)
            return mix_all(x, self.gate_up, self.down, by_expert[:, self.own.start : self.own.stop])
        outputs = self._outputs(x, weights, Dispatch.within_rank(choices, self.own))
        if len(self.own) < self.spec.count:
            is_foreign = (choices < self.own.start) | (choices >= self.own.stop)
            outputs.masked_fill_(is_foreign[..., None], 0)
        return outputs.sum(1)

    def _mix_in_shares(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """The tp ranks hold the same tokens, so each sends only a share of them to the experts."""
        tp = self.groups.tp
        share = -(-len(x) // tp.size())
        own = slice(tp.rank() * share, (tp.rank() + 1) * share)
        dispatch = Dispatch.between_ranks(choices[own], self.spec.count, self.groups.ep)
        output = self._outputs(x[own], weights[own], dispatch).sum(1)
        if tp.size() == 1:
            return output
        joined = x.new_empty(share * tp.size(), x.shape[1])
        all_gather(joined, F.pad(output, (0, 0, 0, share - len(output))), tp)
        return joined[: len(x)]


class _Mix(torch.autograd.Function):
    """The experts' weighted sum in training. It saves only their inputs and their first matmul's outputs.

    A pair's weight scales its activation, so that the weight's gradient needs none of the experts' outputs.
    The matrices' gradients go straight to their float32 totals.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, dispatch: Dispatch
    ) -> Tensor:
        ends = dispatch.orders.ends
        rows = dispatch.spread(x)
        scales = dispatch.spread(weights.view(-1, 1), per_pair=True)
        projected = grouped_matmul(rows, gate_up.mT, ends)
        ctx.matrices = gate_up, down
        ctx.top = dispatch.top
        ctx.exchange = dispatch.exchange
        ctx.save_for_backward(rows if gate_up.requires_grad else None, scales, projected, *dispatch.orders)
        del rows
        return dispatch.collect([grouped_matmul(swiglu(projected).mul_(scales), down.mT, ends)]).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, scales, projected, *orders = ctx.saved_tensors
        gate_up, down = ctx.matrices
        dispatch = Dispatch(ctx.top, Orders(*orders), ctx.exchange)
        ends = dispatch.orders.ends
        gradient = dispatch.spread(gradient)
        activated = swiglu(projected)
        of_weighted = grouped_matmul(gradient, down, ends)
        of_scales = (of_weighted * activated).sum(1, dtype=torch.float32)
        if down.requires_grad:
            accumulate_grouped_gradient(activated.mul_(scales), gradient, ends, down.main_grad)
        del gradient, activated
        of_projected = swiglu_backward(projected, of_weighted.mul_(scales))
        del of_weighted
        if gate_up.requires_grad:
            accumulate_grouped_gradient(rows, of_projected, ends, gate_up.main_grad)
        of_rows = [grouped_matmul(of_projected, gate_up, ends)]
        del of_projected
        return dispatch.collect(of_rows).sum(1), dispatch.collect([of_scales]), None, None, None


class ExpertsModule(nn.Module):
    def __init__(
        self, spec: Experts, number: int, groups: ProcessGroups, norm: nn.Module, shared: nn.Module | None
    ) -> None:
        """Megatron gathers new weights in the order of the modules, so that is the order of their use."""
        super().__init__()
        self.mlp_norm = norm
        self.router = RouterModule(spec, number)
        self.experts = RoutedExperts(spec, groups)
        self.shared = shared
        self.shared_switch = nn.Linear(spec.hidden, 1, bias=False) if spec.switches_shared else None

    def forward(self, x: Tensor, routing: Routing | None) -> Tensor:
        x = self.mlp_norm(x)
        output = self.experts(x, *self.router(x, routing))
        if self.shared is None:
            return output
        if self.shared_switch is None:
            return output + self.shared(x)
        return torch.addcmul(output, self.shared(x), self.shared_switch(x).sigmoid())
