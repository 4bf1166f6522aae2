"""The paper's baselines as plans on our engine, each with its best layouts.

They reproduce placements, not those systems. Where a system uses ZeRO-3, which we do not run,
tensor or pipeline parallelism and the sharded optimizer take its place.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from real_hpc.graph import ModelFunctionCallDef
from real_hpc.plans.workload import Workload, divisors
from real_hpc.search.annealing import anneal
from real_hpc.search.fast_cost import evaluate, new_scratch
from real_hpc.search.space import ACTIVE, OFFLOAD, PP, SECONDS, STATE, TP, WEIGHTS, Space

MOST_CUTS = 16


@dataclass(frozen=True)
class Rules:
    group: Callable[[ModelFunctionCallDef], int]
    """Calls with the same number share a mesh, and the meshes split the cluster."""
    pipelines: Callable[[ModelFunctionCallDef], bool]


def _scores(call: ModelFunctionCallDef) -> bool:
    return call.model in ("critic", "reward")


# In all four, a model has one layout for inference and training, and another for generation.
RULES = {
    "deepspeed_chat": Rules(lambda call: 0, lambda call: False),
    "openrlhf": Rules(
        lambda call: 0 if call.kind == "generate" else 1 + _scores(call), lambda call: call.kind != "generate"
    ),
    "nemo_aligner": Rules(lambda call: int(_scores(call)), lambda call: call.kind != "generate"),
    "verl": Rules(lambda call: 0, lambda call: True),
}
BASELINES = ("heuristic", *RULES)


def best_baseline(name: str, workload: Workload, space: Space) -> np.ndarray | None:
    """The baseline's best choice, which may overflow; None if the cluster has no place for it."""
    return _heuristic(workload, space) if name == "heuristic" else _best_under(RULES[name], workload, space)


def _rows(space: Space, call: int, size: int) -> np.ndarray:
    return np.arange(space.starts[call, size], space.starts[call, size + 1])


def _splits(workload: Workload, parts: int) -> Iterator[list[int]]:
    """Edges that cut the cluster into meshes. Large clusters are cut on a coarser grid."""
    node, world = workload.node_size, workload.world_size
    unit = node * -(-workload.nodes // MOST_CUTS) if workload.nodes > 2 else 1
    for cuts in itertools.combinations(range(unit, world, unit), parts - 1):
        edges = [0, *cuts, world]
        if all(workload.is_mesh(start, stop - start) for start, stop in itertools.pairwise(edges)):
            yield edges


def _smallest_common_layout(space: Space, calls: list[int], size: int, max_pp: int) -> list[int] | None:
    """A row for each call, all with one tp and pp, that need the least memory."""
    options: list[dict[tuple[int, int], tuple[float, int]]] = []
    for call in calls:
        rows = _rows(space, call, size)
        rows = rows[space.rows[rows, PP] <= max_pp]
        need = space.costs[rows][:, [WEIGHTS, STATE, ACTIVE]].sum(1) - space.rows[rows, OFFLOAD]
        order = np.argsort(-need)
        layouts = map(tuple, space.rows[rows[order]][:, [TP, PP]].tolist())
        options.append(dict(zip(layouts, zip(need[order].tolist(), rows[order].tolist()))))
    common = sorted(set.intersection(*map(set, options)))
    if not common:
        return None
    layout = min(common, key=lambda layout: sum(option[layout][0] for option in options))
    return [option[layout][1] for option in options]


def _numbered(labels: list[Hashable]) -> np.ndarray:
    distinct = list(dict.fromkeys(labels))
    return np.array([distinct.index(label) for label in labels])


def _best_under(rules: Rules, workload: Workload, space: Space) -> np.ndarray | None:
    calls = [workload.graph.calls[name] for name in workload.graph.order]
    groups = _numbered([rules.group(call) for call in calls])
    ties = _numbered([(call.model, call.kind == "generate") for call in calls])
    max_pp = np.array([workload.world_size if rules.pipelines(call) else 1 for call in calls])
    results = []
    for edges in _splits(workload, groups.max() + 1):
        start = np.zeros((len(calls), 2), dtype=np.int64)
        for tie in range(ties.max() + 1):
            members = np.flatnonzero(ties == tie).tolist()
            first, stop = edges[groups[members[0]] :][:2]
            rows = _smallest_common_layout(space, members, stop - first, max_pp[members[0]])
            if rows is None:
                break
            start[members, 0], start[members, 1] = rows, first
        else:
            results.append(anneal(space, start, 3000, 0.1, 0, ties, max_pp))
    finalists = sorted(results, key=lambda result: result[1])[:3]
    polished = [
        anneal(space, result[0], 30000, 0.1, seed, ties, max_pp) for result in finalists for seed in (1, 2)
    ]
    return min(polished, key=lambda result: result[1])[0] if polished else None


def _heuristic(workload: Workload, space: Space) -> np.ndarray | None:
    """All devices for every call, the largest tp, and no more stages than memory needs."""
    graph, world, scratch = workload.graph, workload.world_size, new_scratch(space)
    models = [graph.calls[name].model for name in graph.order]
    tps = {model: max(workload.tensor_degrees(model)) for model in graph.models}

    def options(call: int, pp: int, offload: bool) -> list[int]:
        """From the fastest to the smallest."""
        rows = _rows(space, call, world)
        rows = rows[(space.rows[rows, TP] == tps[models[call]]) & (space.rows[rows, PP] == pp)]
        return rows[
            space.rows[rows, OFFLOAD] == min(offload, space.rows[rows, OFFLOAD].max(initial=0))
        ].tolist()

    def price(rows: list[int]) -> tuple[float, float]:
        seconds, _, excess = evaluate(space, np.array([(row, 0) for row in rows]), scratch)
        return excess, seconds

    closest: tuple[tuple[float, float], list[int]] | None = None
    for offload in (False, True):
        tables = [{pp: options(call, pp, offload) for pp in divisors(world)} for call in range(len(models))]
        depths = [
            [pp for pp in divisors(world) if all(table[pp] for table, m in zip(tables, models) if m == model)]
            for model in graph.models
        ]
        for _, equally_deep in itertools.groupby(
            sorted(itertools.product(*depths), key=np.prod), key=np.prod
        ):
            for combination in equally_deep:
                choices = [
                    table[combination[graph.models.index(model)]] for table, model in zip(tables, models)
                ]
                rows = [min(choice, key=lambda row: space.costs[row, ACTIVE]) for choice in choices]
                if price(rows)[0] == 0:
                    # Calls run in turn, so each can take its fastest strategy that still fits.
                    for call, choice in enumerate(choices):
                        fitting = [
                            row for row in choice if price([*rows[:call], row, *rows[call + 1 :]])[0] == 0
                        ]
                        rows[call] = min(fitting, key=lambda row: space.costs[row, SECONDS])
                closest = min(closest or (price(rows), rows), (price(rows), rows))
            if closest and closest[0][0] == 0:
                return np.array([(row, 0) for row in closest[1]])
    return np.array([(row, 0) for row in closest[1]]) if closest else None
