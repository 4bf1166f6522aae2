"""Every strategy worth trying for every call, priced once, as arrays for the compiled search.

A choice for a call is a row of the table and a first rank. A strategy's time and memory do not
depend on where its mesh lies; the transfers' do.
"""

import itertools
from typing import NamedTuple

import numpy as np

from real_hpc.estimate.connections import feeding_calls, tied_trainers
from real_hpc.estimate.cost import Strategy, call_seconds
from real_hpc.estimate.host import process_bytes
from real_hpc.estimate.links import Links, links_of
from real_hpc.estimate.memory import call_memory
from real_hpc.estimate.profile import Profile
from real_hpc.plans.plan import CallPlan, Plan
from real_hpc.plans.workload import Workload
from real_hpc.shapes import ExternalModel

# Columns of Space.rows and Space.costs.
SIZE, DP, TP, PP, MICRO_BATCHES, RECOMPUTE, OFFLOAD, CACHE_TOKENS = range(8)
SECONDS, WEIGHTS, STATE, SAVED_STATE, ACTIVE, HOST = range(6)
_COSTS = 8
"""Where the costs begin while both are in one table."""
# Columns of Space.calls.
LEVEL, HOME, TRAINED, EXTERNAL = range(4)

CACHE_SHARES = 24
"""KV caches are tried in steps of this share of a device."""


class Space(NamedTuple):
    rows: np.ndarray
    """Sorted by call, then mesh size, then seconds."""
    costs: np.ndarray
    starts: np.ndarray
    """[call, size]: the first row on a mesh of at least that size."""
    calls: np.ndarray
    """In the graph's level order."""
    edge_bytes: np.ndarray
    """[consumer, producer]."""
    parents: np.ndarray
    """[consumer, n]: producers in the order that their transfers run, then -1."""
    links: Links
    world_size: int
    limit_bytes: float
    on_cpu: bool
    feeds: np.ndarray
    tied: np.ndarray
    """These two are for `connection_bytes`."""
    process_bytes: float
    node_memory_bytes: float


def _micro_batch_counts(pp: int, most: int) -> list[int]:
    counts = {base << power for base in (1, 3, pp) for power in range(most.bit_length())}
    return sorted({count for count in counts if count < most} | {most})


def _cache_sizes(
    workload: Workload, name: str, prompts: int, tp: int, pp: int, limit_bytes: float
) -> list[int]:
    """In tokens: from one response's worth to all that the responses can fill, or that a device can hold."""
    page, least = workload.paging.page_tokens, workload.pages_for_group(1)
    most = workload.useful_pages(name, prompts, pp)
    step = limit_bytes / CACHE_SHARES / (page * workload.cache_token_bytes(name, tp, pp))
    pages = {int(step * share) for share in (1 / 64, 1 / 16, 1 / 4, 1 / 2, *range(1, CACHE_SHARES))}
    return [
        count * page for count in sorted({least, most} | {count for count in pages if least < count < most})
    ]


def _price_layouts(
    workload: Workload, profile: Profile, name: str, tp: int, pp: int, limit_bytes: float
) -> np.ndarray:
    """Rows and costs side by side, for all mesh sizes. Those with a faster and smaller rival are left out."""
    call, grid = workload.graph.calls[name], []
    for dp in workload.replica_counts(tp, pp):
        prompts = int(Strategy(dp, tp, pp, 1, 0).split(call, workload.batch_size)[0])
        if call.kind == "generate":
            grid += [
                (dp, 1, 0, cache) for cache in _cache_sizes(workload, name, prompts, tp, pp, limit_bytes)
            ]
        else:
            options = itertools.product(_micro_batch_counts(pp, prompts), range(1 + (call.kind == "train")))
            grid += [(dp, count, recompute, 0) for count, recompute in options]
    if not grid:
        return np.zeros((0, _COSTS + HOST + 1))
    dp, count, recompute, cache = np.array(grid).T
    strategy = Strategy(dp, tp, pp, count, recompute, cache)
    costs = (call_seconds(workload, profile, name, strategy), *call_memory(workload, name, strategy))
    columns = (dp * tp * pp, dp, tp, pp, count, recompute, 0, cache, *costs)
    table = np.column_stack(np.broadcast_arrays(*columns)).astype(float)
    table = table[np.lexsort((table[:, _COSTS + ACTIVE], table[:, _COSTS + SECONDS], table[:, DP]))]
    keep, smallest = [], np.inf
    for number, (replicas, active) in enumerate(table[:, [DP, _COSTS + ACTIVE]].tolist()):
        if number == 0 or replicas != table[number - 1, DP] or active < smallest:
            keep.append(number)
            smallest = active
    return table[keep]


def _price_call(workload: Workload, profile: Profile, name: str, limit_bytes: float) -> np.ndarray:
    graph, shape = workload.graph, workload.shape_of(name)
    model = graph.calls[name].model
    table = np.concatenate(
        [
            _price_layouts(workload, profile, name, tp, pp, limit_bytes)
            for tp, pp in workload.model_splits(model)
        ]
    )
    # When nothing fits even alone, the smallest stays, so that the search can say by how much.
    alone = table[:, _COSTS + WEIGHTS] + table[:, _COSTS + STATE] + table[:, _COSTS + ACTIVE]
    table = table[alone <= max(limit_bytes, alone.min())]
    if graph.homes[model] == name and profile.accelerator and shape != ExternalModel():
        offloading = table.copy()
        offloading[:, OFFLOAD] = 1
        table = np.concatenate([table, offloading])
    return table[np.lexsort((table[:, OFFLOAD], table[:, _COSTS + SECONDS], table[:, SIZE]))]


def build_space(workload: Workload, profile: Profile, limit_bytes: float) -> Space:
    graph = workload.graph
    names, count = graph.order, len(graph.order)
    tables = [_price_call(workload, profile, name, limit_bytes) for name in names]
    offsets = np.cumsum([0] + [len(table) for table in tables])
    sizes = np.arange(workload.world_size + 2)
    starts = np.array(
        [offset + np.searchsorted(table[:, SIZE], sizes) for offset, table in zip(offsets, tables)]
    )
    calls, edge_bytes = np.zeros((count, 4), dtype=np.int64), np.zeros((count, count))
    parents = np.full((count, count), -1)
    for number, name in enumerate(names):
        model = graph.calls[name].model
        level = next(depth for depth, members in enumerate(graph.levels) if name in members)
        external = isinstance(workload.shapes[model], ExternalModel)
        calls[number] = level, names.index(graph.homes[model]), model in graph.trainers, external
        for slot, (parent, keys) in enumerate(graph.parents[name].items()):
            parents[number, slot] = names.index(parent)
            edge_bytes[number, names.index(parent)] = len(keys) * workload.key_bytes(parent)
    table = np.concatenate(tables)
    rows, costs = table[:, :_COSTS].astype(np.int64), table[:, _COSTS:].copy()
    links = links_of(profile, workload.node_size)
    return Space(
        rows,
        costs,
        starts,
        calls,
        edge_bytes,
        parents,
        links,
        workload.world_size,
        float(limit_bytes),
        workload.on_cpu,
        feeding_calls(workload),
        tied_trainers(workload),
        process_bytes(workload),
        float(workload.node_memory_bytes),
    )


def to_plan(workload: Workload, space: Space, choice: np.ndarray) -> Plan:
    """`choice` is [call, (row, first rank)]."""
    calls = {}
    for name, (row, first_rank) in zip(workload.graph.order, choice.tolist()):
        _, dp, tp, pp, micro_batches, recompute, offload, cache = space.rows[row].tolist()
        calls[name] = CallPlan(
            first_rank, dp, tp, pp, micro_batches, bool(recompute), bool(offload), cache or None
        )
    return {name: calls[name] for name in workload.graph.calls}
