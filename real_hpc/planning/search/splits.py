"""The ways to split one replica of a call that the search tries. A given plan may use any valid one."""

import itertools
import math

from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.workload import Workload, divisors

MOST_EXPERT_STAGES = 16
"""Deeper pipelines are tried only with ep=1. This keeps the number of splits to price small."""


def splits_of(workload: Workload, name: str) -> list[Layout]:
    """The splits that the model allows, and with which replicas can fill some mesh."""
    model = workload.model_of(name)
    if workload.graph.calls[name].kind == "generate":
        splits = _generation_splits(workload, name)
    else:
        splits = _pass_splits(workload, name)
    return [split for split in splits if workload.replica_counts(split) and not model.split_error(split)]


def _expert_count(workload: Workload, name: str) -> int:
    """The most ranks that can divide each layer's experts."""
    if not workload.model_of(name).has_experts:
        return 1
    return math.gcd(*(experts.count for experts in workload.shape_of(name).expert_layers.values()))


def _stage_counts(workload: Workload, name: str) -> range:
    return range(1, min(workload.model_of(name).depth, workload.world_size) + 1)


def _generation_splits(workload: Workload, name: str) -> list[Layout]:
    """As many of the tp ranks as possible divide the experts."""
    model = workload.graph.calls[name].model
    experts = _expert_count(workload, name)
    degrees = workload.tensor_degrees(model)
    if not workload.uses_vllm(name):
        stages = _stage_counts(workload, name)
        return [Layout(tp=tp, pp=pp, ep=math.gcd(tp, experts)) for tp in degrees for pp in stages]
    degrees += workload.wide_degrees(model)
    splits = (Layout(tp=tp, ep=tp if experts > 1 else 1) for tp in degrees)
    return [split for split in splits if not workload.vllm_split_problem(name, split.tp)]


def _pass_splits(workload: Workload, name: str) -> list[Layout]:
    degrees = workload.tensor_degrees(workload.graph.calls[name].model)
    shares = divisors(_expert_count(workload, name))
    return [
        Layout(tp=tp, pp=pp, ep=ep)
        for tp, pp, ep in itertools.product(degrees, _stage_counts(workload, name), shares)
        if ep == 1 or pp <= MOST_EXPERT_STAGES
    ]
