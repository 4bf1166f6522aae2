"""The time of a layer's routed experts on the busiest rank of an expert group.

A profile times them apart from the rest of their layer, and all on one rank. A rank that has 1/ep of the
experts then takes 1/ep of the time that all of them would take if all were as busy as its own.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from real_hpc.models.blocks.block import Numbers, PassKind, Work
from real_hpc.models.blocks.experts import Experts, exchanges_tokens
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.blocks.mlp import Mlp
from real_hpc.parallel.layout import ONE_RANK, Layout
from real_hpc.planning.estimate.kernels import OUR_KERNELS
from real_hpc.planning.estimate.network import Network
from real_hpc.planning.estimate.profile import Curves
from real_hpc.planning.plans.expert_load import busiest_load

TOKEN_WIDTH = 8
"""A layer needs an MLP. Without a shared expert, one this narrow takes the routed experts' place."""


def routed_part(layer: LayerSpec) -> Experts | None:
    """The router and the routed experts of a layer that has any."""
    if not isinstance(layer.mlp, Experts):
        return None
    return dataclasses.replace(layer.mlp, shared_width=0, switches_shared=False)


def dense_part(layer: LayerSpec) -> LayerSpec:
    """What every token passes through."""
    if not isinstance(layer.mlp, Experts):
        return layer
    return dataclasses.replace(layer, mlp=layer.mlp.shared or Mlp(layer.mlp.hidden, TOKEN_WIDTH))


def tp_branches(layer: LayerSpec) -> int:
    """The layer's branches that tp divides, each of which ends in a sum over the tp ranks."""
    return 1 if isinstance(layer.mlp, Experts) and not layer.mlp.shared_width else 2


@dataclass(frozen=True)
class ExpertCost:
    """`tokens` are those that a replica's tp group has between its ranks."""

    experts: Experts
    curves: Curves
    network: Network
    layout: Layout
    value_bytes: int
    skew: float
    kernel_seconds: float

    def training(self, kind: PassKind, tokens: Numbers) -> Numbers:
        """A forward or a backward pass, in which each tp rank routes its own share of the tokens."""
        layout = self.layout
        own_tokens = tokens / layout.tp
        load = busiest_load(self.experts, layout.ep, self.skew, own_tokens * layout.ep)
        computing = self.curves[f"experts_{kind}"](own_tokens * layout.ep * load) / layout.ep
        if layout.ep == 1:
            return computing
        alone = self._work(kind, ONE_RANK)
        exchanging = self._work(kind, Layout(ep=layout.ep))
        # The host waits to learn the exchange's sizes, so the device then waits for each further launch.
        launching = (exchanging.kernels - alone.kernels) * OUR_KERNELS.launch_seconds
        reordering = self._copy(own_tokens * load * (exchanging.row_bytes - alone.row_bytes))
        pair_bytes = own_tokens * load * self.experts.top * self.experts.hidden * self.value_bytes
        # Rows go out and come back. Their weights follow on their own, and in a forward pass their counts.
        small_exchanges = 2 if kind == "forward" else 1
        traffic = 2 * self.network.all_to_all(pair_bytes, layout.ep)
        traffic = traffic + small_exchanges * self.network.all_to_all(1, layout.ep)
        least = alone.kernels * OUR_KERNELS.launch_seconds
        return np.maximum(computing, least) + launching + reordering + traffic

    def inference(self, kind: PassKind, tokens: Numbers) -> Numbers:
        """A forward pass or a decode step, in which all tp ranks begin and end with all the tokens."""
        layout = self.layout
        hidden_bytes = tokens * self.experts.hidden * self.value_bytes
        if exchanges_tokens(layout, training=False):
            joining = self.network.among_neighbours("all_gather", hidden_bytes, layout.tp)
            return self.training(kind, tokens) + joining
        load = busiest_load(self.experts, layout.ep, self.skew, tokens)
        computing = self.curves[f"experts_{kind}"](tokens * load) / layout.ep
        # Each rank launches all the kernels, and sorts all the pairs.
        work = self._work(kind, ONE_RANK)
        undivided = work.kernels * self.kernel_seconds + self._copy(tokens * work.row_bytes)
        summing = self.network.among_neighbours("all_reduce", hidden_bytes, layout.ep)
        return computing + (1 - 1 / layout.ep) * undivided + summing

    def _work(self, kind: PassKind, layout: Layout) -> Work:
        return self.experts.work(kind, layout, self.value_bytes)

    def _copy(self, moved_bytes: Numbers) -> Numbers:
        return self.network.curves["copy"](moved_bytes / 2)
