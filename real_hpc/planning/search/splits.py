"""The ways to split one replica of a call that the search tries. A given plan may use any valid one."""

import itertools
import math
from collections.abc import Iterable

from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.workload import Workload, divisors

MOST_MIXED_STAGES = 16
"""Deeper pipelines are tried only without cp and ep. This keeps the number of splits to price small."""
LEAST_CP_TOKENS = 2048
"""cp is tried as long as each of its ranks gets this many tokens of the longest sequence."""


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


def _context_degrees(workload: Workload, name: str, tp: int) -> list[int]:
    most = min(workload.least_budget(name) // LEAST_CP_TOKENS, workload.world_size // tp)
    model = workload.model_of(name)
    return [1, *(cp for cp in range(2, most + 1) if not model.split_error(Layout(tp=tp, cp=cp)))]


def _pass_splits(workload: Workload, name: str) -> list[Layout]:
    """The splits for inference and training."""
    depths = _stage_counts(workload, name)
    shares = divisors(_expert_count(workload, name))
    splits = []
    for tp in workload.tensor_degrees(workload.graph.calls[name].model):
        for cp, ep in itertools.product(_context_degrees(workload, name, tp), shares):
            own_depths: Iterable[int] = depths if cp == ep == 1 else depths[:MOST_MIXED_STAGES]
            if cp > 1:
                own_depths = [pp for pp in own_depths if workload.world_size % pp == 0]
            splits += [Layout(tp=tp, pp=pp, cp=cp, ep=ep) for pp in own_depths]
            # A pipeline needs many small micro-batches, and ZeRO-3 would gather the weights for each.
            splits.append(Layout(tp=tp, cp=cp, ep=ep, zero3=True))
    return splits
