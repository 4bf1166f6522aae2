"""Every way worth trying to run each call, priced once.

A call's time and memory do not depend on where its mesh lies, so its options all start at rank 0.
The search builds a plan's table from one option per call, and sets their first ranks.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from real_hpc.models.blocks.block import FLOAT32
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.calls import needed_bytes, priced_rows
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.estimate.shares import budget_for, replica_units
from real_hpc.planning.plans.kept_room import room_tokens
from real_hpc.planning.plans.plan import CallPlan, Plan
from real_hpc.planning.plans.tables import Table, join_tables, layout_of, plan_of
from real_hpc.planning.plans.workload import Workload
from real_hpc.planning.search.splits import splits_of

CACHE_SHARES = 24
"""A device's memory is divided into this many shares, and KV cache sizes are tried a share apart."""
HOST_SHARES = (0, 1 / 4, 1 / 2, 3 / 4)
"""The shares of a node's host memory within which the room for kept caches is tried."""


@dataclass(frozen=True)
class Space:
    workload: Workload
    profile: Profile
    limit_bytes: float
    options: Table
    """All calls' options, sorted by call, then by mesh size, then by seconds."""
    starts: np.ndarray
    """[call, size]: the call's first option on a mesh of at least that size."""

    def options_of(self, call: int, size: int | None = None) -> Table:
        starts = self.starts[call]
        if size is None:
            return self.options[starts[0] : starts[-1]]
        return self.options[starts[size] : starts[size + 1]]

    def only(self, allows: Callable[[Table], np.ndarray]) -> "Space":
        """The space of the options for which `allows` is true."""
        tables = zip(self.workload.graph.order, map(self.options_of, range(len(self.starts))))
        known = {name: options[allows(options)] for name, options in tables}
        return build_space(self.workload, self.profile, self.limit_bytes, known)

    def to_plan(self, calls: Table) -> Plan:
        rows = dict(zip(self.workload.graph.order, calls))
        return {name: plan_of(rows[name]) for name in self.workload.graph.calls}


def _micro_batch_counts(pp: int, most: int) -> list[int]:
    counts = {base << power for base in (1, 3, pp) for power in range(most.bit_length())}
    return sorted({count for count in counts if count < most} | {most})


def _cache_sizes(
    workload: Workload, name: str, layout: Layout, keep_groups: bool, limit_bytes: float
) -> list[int]:
    """The cache sizes to try, in tokens: from one response's worth to all that the responses can fill."""
    page = workload.paging.page_tokens
    least = workload.least_pages(name, layout)
    most = workload.useful_pages(name, layout, keep_groups)
    step = limit_bytes / CACHE_SHARES / (page * workload.cache_token_bytes(name, layout))
    pages = {int(step * share) for share in (1 / 64, 1 / 16, 1 / 4, 1 / 2, *range(1, CACHE_SHARES))}
    return [
        count * page for count in sorted({least, most} | {count for count in pages if least < count < most})
    ]


def _rooms(workload: Workload, name: str, layout: Layout, keep_groups: bool) -> list[int]:
    if name != workload.kept_cache_call:
        return [0]
    return sorted({room_tokens(workload, name, layout, keep_groups, share) for share in HOST_SHARES})


def _price_split(
    workload: Workload,
    profile: Profile,
    name: str,
    split: Layout,
    replica_counts: list[int],
    limit_bytes: float,
) -> Table:
    """All options with one split."""
    kind = workload.graph.calls[name].kind
    grid: list[tuple[int, ...]] = []
    for replicas in replica_counts:
        if kind == "generate":
            may_divide_groups = replicas > 1 and workload.graph.calls[name].responses > 1
            for keeps in (False, True) if may_divide_groups else (False,):
                layout = split._replace(dp=replicas)
                caches = _cache_sizes(workload, name, layout, keeps, limit_bytes)
                rooms = _rooms(workload, name, layout, keeps)
                grid += itertools.product([replicas], [1], [0], caches, [keeps], rooms)
        else:
            recomputing = [0, 1] if kind == "train" else [0]
            units = replica_units(workload, name, replicas) if workload.takes_budget(name) else 1
            counts = _micro_batch_counts(split.pp, units)
            grid += itertools.product([replicas], counts, recomputing, [0], [0], [0])
    dp, micro_batches, recompute, cache_tokens, keep_groups, room = np.array(grid).T
    kept_tokens = room if name == workload.kept_cache_call else None
    budget = budget_for(workload, name, dp, micro_batches) if workload.takes_budget(name) else None
    plans = CallPlan(
        split._replace(dp=dp), micro_batches, recompute, False, cache_tokens, budget, keep_groups, kept_tokens
    )
    return priced_rows(workload, profile, name, plans)


def best_options(options: Table) -> Table:
    """Drops each option if another with its layout and room is faster and smaller, and sorts the rest."""
    sizes = options.active_bytes + options.engine_active_bytes + options.engine_asleep_bytes
    splits = options.dp, options.pp, options.tp, options.ep, options.cp, options.zero3
    order = np.lexsort((sizes, options.seconds, options.kept_tokens, *splits))
    layouts = options[[*Layout._fields, "kept_tokens"]][order].tolist()
    kept = []
    previous_layout = None
    smallest = np.inf
    for number, layout, size in zip(order.tolist(), layouts, sizes[order].tolist()):
        if layout != previous_layout or size < smallest:
            kept.append(number)
            previous_layout = layout
            smallest = size
    options = options[kept]
    return options[np.lexsort((options.seconds, layout_of(options).size))]


def _weights_fit(workload: Workload, name: str, split: Layout, limit_bytes: float) -> bool:
    """A quick test that spares pricing most splits of a large model. vLLM's weights may be FP8."""
    if split.zero3 or workload.uses_vllm(name) or not workload.model_of(name).sharded:
        return True
    stages = workload.shape_of(name).stages(split)
    gradient_bytes = FLOAT32 * max(stages.trained_elements) * (workload.graph.calls[name].kind == "train")
    return workload.dtype_bytes * max(stages.elements) + gradient_bytes <= limit_bytes


def price_call(
    workload: Workload, profile: Profile, name: str, limit_bytes: float, most_stages: float = math.inf
) -> Table:
    """A call's options, in the order of `Space.options`."""
    splits = [split for split in splits_of(workload, name) if split.pp <= most_stages]
    fitting = [split for split in splits if _weights_fit(workload, name, split, limit_bytes)]
    tables = [
        _price_split(workload, profile, name, split, workload.replica_counts(split), limit_bytes)
        for split in fitting or splits
    ]
    return _worth_trying(workload, name, join_tables(tables), limit_bytes)


def _worth_trying(workload: Workload, name: str, options: Table, limit_bytes: float) -> Table:
    """The best of these options that may fit, each with and without offload."""
    model = workload.graph.calls[name].model
    options = best_options(options)
    # When nothing fits even alone, the smallest option stays, so that the search can say by how much.
    options = options[needed_bytes(options) <= max(limit_bytes, needed_bytes(options).min())]
    if workload.graph.homes[model] == name and workload.device.own_memory and options[0].weight_bytes:
        options = join_tables([options, options])
        options.offload[len(options) // 2 :] = True
    return options[np.lexsort((options.offload, options.seconds, layout_of(options).size))]


def build_space(
    workload: Workload, profile: Profile, limit_bytes: float, known: dict[str, Table] | None = None
) -> Space:
    """`known` has the options of calls that are priced already."""
    known = known or {}
    tables = [
        known[name] if name in known else price_call(workload, profile, name, limit_bytes)
        for name in workload.graph.order
    ]
    offsets = np.cumsum([0, *map(len, tables)])
    sizes = np.arange(workload.world_size + 2)
    starts = [
        offset + np.searchsorted(layout_of(table).size, sizes) for offset, table in zip(offsets, tables)
    ]
    return Space(workload, profile, float(limit_bytes), join_tables(tables), np.array(starts))


def layout_space(
    workload: Workload, profile: Profile, limit_bytes: float, layouts: dict[str, Layout]
) -> Space:
    """The space in which each call has only its given layout, which must be on one of the search's meshes."""
    known = {}
    for name, layout in layouts.items():
        options = _price_split(workload, profile, name, layout.split, [layout.dp], limit_bytes)
        known[name] = _worth_trying(workload, name, options, limit_bytes)
    return build_space(workload, profile, limit_bytes, known)
