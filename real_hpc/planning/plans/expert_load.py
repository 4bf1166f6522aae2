"""How a layer's tokens spread over its experts, and over the ranks that hold them.

One number describes the routing: the skew, which is the standard deviation of the experts' loads over their
mean. The busiest rank of any expert group follows from it.
"""

import functools

import numpy as np

from real_hpc.core.lengths import expected_top_score
from real_hpc.models.blocks.block import Numbers
from real_hpc.models.blocks.experts import Experts
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.parallel.placement import count_elements

ASSUMED_SKEW = 0.8
"""Granite 3.1 1B-A400M's busiest rank has 1.28 times the mean load at ep=4, and 1.57 times at ep=8."""
WORST_LAYER_EXCESS = 2.6
"""In that model's worst layer, the busiest rank's excess is this many times that of the mean layer."""


@functools.cache
def _top_score(ranks: int) -> float:
    return float(expected_top_score(ranks))


def _excess_per_skew(count: int, ep: int) -> float:
    """A rank's load is a sum over its experts, so it varies less than one expert's."""
    return _top_score(ep) * (ep / count) ** 0.5


def busiest_load(experts: Experts, ep: int, skew: float, tokens: Numbers, excess: float = 1.0) -> Numbers:
    """The busiest rank's load over the mean, when an expert group routes this many tokens in all."""
    # With few tokens, chance alone makes the loads uneven.
    chance = experts.count / (np.maximum(1, tokens) * experts.top)
    load = 1 + excess * _excess_per_skew(experts.count, ep) * (skew**2 + chance) ** 0.5
    return np.minimum(load, min(ep, experts.count / experts.top))


def skew_of(busiest_loads: dict[int, float]) -> float:
    """The skew that explains the measured load at each ep. The largest ep is the number of experts."""
    count = max(busiest_loads)
    skews = [(load - 1) / _excess_per_skew(count, ep) for ep, load in busiest_loads.items()]
    return max(0.0, sum(skews) / len(skews))


def experts_hit(experts: Experts, tokens: Numbers) -> Numbers:
    """How many experts get at least one of these tokens. Only their weights are read."""
    return experts.count * (1 - (1 - experts.top / experts.count) ** tokens)


def touched_elements(layer: LayerSpec, tokens: Numbers) -> Numbers:
    """The elements of a layer that a pass over this many tokens reads."""
    elements = count_elements(layer.parameters())
    if not isinstance(experts := layer.mlp, Experts):
        return elements
    return elements - (experts.count - experts_hit(experts, np.maximum(1, tokens))) * experts.expert_elements
