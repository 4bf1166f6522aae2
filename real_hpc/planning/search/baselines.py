"""The paper's baselines as plans for our runtime, each with its best layouts.

A baseline reproduces only a system's placement, and the kinds of parallelism that the system has.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from real_hpc.core.graph import ModelFunctionCallDef
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.calls import needed_bytes
from real_hpc.planning.plans.plan import Plan
from real_hpc.planning.plans.tables import CallRow, Table, join_tables, layout_of, new_table
from real_hpc.planning.plans.workload import Workload, divisors
from real_hpc.planning.search.annealing import Evaluator, anneal, evaluate
from real_hpc.planning.search.space import Space

MOST_CUTS = 16
POLISHING_MOVES = 30_000


@dataclass(frozen=True)
class Rules:
    group: Callable[[ModelFunctionCallDef], int]
    """Calls with the same number share a mesh, and the meshes split the cluster."""
    allows: Callable[[Table], np.ndarray] | None = None
    """Which of a call's options the system has. By default it has all."""
    splits_evenly: bool = False


def _is_scoring(call: ModelFunctionCallDef) -> bool:
    return call.model in ("critic", "reward")


def _as_in_deepspeed(options: Table) -> np.ndarray:
    """Generation may use tp. All else has only replicas, with ZeRO-3 if there are several."""
    has_only_replicas = (layout_of(options).split.size == 1) & (options.ep == 1)
    is_sharded = options.zero3 | (options.dp == 1) | ~options.sharded
    return np.where(options.generates, options.pp == 1, has_only_replicas & is_sharded)


def _as_in_megatron(options: Table) -> np.ndarray:
    """Generation has no pipeline, and nothing has ZeRO-3."""
    return np.where(options.generates, options.pp == 1, ~options.zero3)


# In all four systems, a model has one layout for inference and training, and another for generation.
RULES = {
    "deepspeed_chat": Rules(lambda call: 0, _as_in_deepspeed),
    "openrlhf": Rules(lambda call: 0 if call.kind == "generate" else 1 + _is_scoring(call), _as_in_deepspeed),
    "nemo_aligner": Rules(lambda call: int(_is_scoring(call)), _as_in_megatron),
    "verl": Rules(lambda call: 0),
}
BASELINES = ("heuristic", *RULES)
EVEN_SPLIT = "even_split"
"""The baseline for runs with staleness: half of the cluster generates, and half does the rest."""


def best_baseline(name: str, space: Space) -> Table | None:
    """The baseline's best plan, which may overflow; None if the cluster has no place for it."""
    if name == EVEN_SPLIT:
        return best_split(space, evenly=True)
    return _heuristic(space) if name == "heuristic" else _best_under(RULES[name], space)


def best_split(space: Space, *, evenly: bool = False) -> Table | None:
    """The best plan that gives generation, and any scoring that runs ahead with it, ranks of its own."""
    return _best_under(_split_rules(space.workload, evenly), space)


def best_on_layouts(space: Space, layouts: dict[str, Layout]) -> tuple[Plan, float]:
    """The best micro-batches, caches, recomputation and offload in the `layout_space` of these layouts.

    Returns the plan and its seconds, which are infinite if it does not fit.
    """
    workload = space.workload
    start = join_tables([space.options_of(call)[-1:] for call in range(len(layouts))])
    start.first_rank = [layouts[name].first_rank for name in workload.graph.order]
    best = anneal(space, start, POLISHING_MOVES, 0.1, 0, ties=np.arange(len(start))).best
    seconds, overflow = evaluate(Evaluator.of(space, best))
    return space.to_plan(best), np.inf if overflow else seconds


def rough_starts(space: Space) -> list[Table]:
    """A colocated plan, and a split one where staleness makes that worthwhile. Neither is polished."""
    rollout = space.workload.rollout
    kinds = [RULES["verl"]]
    if rollout and rollout.staleness:
        kinds.append(_split_rules(space.workload, evenly=False))
    starts = (_best_under(rules, space, polishing_moves=1) for rules in kinds)
    return [start for start in starts if start is not None]


def _split_rules(workload: Workload, evenly: bool) -> Rules:
    ahead = workload.queued_calls
    return Rules(lambda call: int(call.kind != "generate" and call.name not in ahead), splits_evenly=evenly)


def _splits(workload: Workload, parts: int, evenly: bool) -> Iterator[list[int]]:
    """Edges that cut the cluster into meshes. Large clusters are cut on a coarser grid."""
    node = workload.node_size
    world = workload.world_size
    unit = node * -(-workload.nodes // MOST_CUTS) if workload.nodes > 2 else 1
    half = workload.nodes // 2 * node or node // 2
    for cuts in itertools.combinations([half] if evenly else range(unit, world, unit), parts - 1):
        edges = [0, *cuts, world]
        if all(workload.is_mesh(start, stop - start) for start, stop in itertools.pairwise(edges)):
            yield edges


def _smallest_common_layout(space: Space, calls: list[int], size: int) -> Table | None:
    """One option per call, all on the layout where the calls together need the least memory."""
    tables = []
    smallest: list[dict[Layout, int]] = []
    for call in calls:
        options = space.options_of(call, size)
        # The dict keeps each layout's last option, so the smallest that offloads is sorted last.
        options = options[np.lexsort((options.offload, -needed_bytes(options)))]
        layouts = options[list(Layout._fields)].tolist()
        numbers = {layout: number for number, layout in enumerate(layouts)}
        tables.append(options)
        smallest.append({Layout._make(layout): number for layout, number in numbers.items()})
    common = sorted(set.intersection(*map(set, smallest)), key=lambda layout: layout.split)
    if not common:
        return None
    candidates = [
        options[[numbers[layout] for layout in common]] for options, numbers in zip(tables, smallest)
    ]
    best = np.sum([needed_bytes(options) for options in candidates], axis=0).argmin()
    return join_tables([options[[best]] for options in candidates])


def _numbered(labels: list[Hashable]) -> np.ndarray:
    distinct = list(dict.fromkeys(labels))
    return np.array([distinct.index(label) for label in labels])


def _best_under(rules: Rules, space: Space, polishing_moves: int = POLISHING_MOVES) -> Table | None:
    workload = space.workload
    calls = [workload.graph.calls[name] for name in workload.graph.order]
    groups = _numbered([rules.group(call) for call in calls])
    ties = _numbered([(call.model, call.kind == "generate", rules.group(call)) for call in calls])
    if rules.allows:
        space = space.only(rules.allows)
    chains = []
    for edges in _splits(workload, groups.max() + 1, rules.splits_evenly):
        start = new_table(CallRow, len(calls))
        for tie in range(ties.max() + 1):
            members = np.flatnonzero(ties == tie).tolist()
            group = groups[members[0]]
            first_rank, stop_rank = edges[group : group + 2]
            rows = _smallest_common_layout(space, members, stop_rank - first_rank)
            if rows is None:
                break
            start[members] = rows
            start.first_rank[members] = first_rank
        else:
            chains.append(anneal(space, start, 3000, 0.1, 0, ties))
    finalists = sorted(chains, key=lambda chain: chain.score)[:3]
    polished = [
        anneal(space, each.best, polishing_moves, 0.1, seed, ties) for each in finalists for seed in (1, 2)
    ]
    return min(polished, key=lambda chain: chain.score).best if polished else None


def _widest_in_node(degrees: np.ndarray, node_size: int) -> int:
    """The largest degree that stays in a node, or else the smallest."""
    return int(degrees[degrees <= max(node_size, degrees.min())].max())


def _heuristic(space: Space) -> Table | None:
    """Gives every call all devices, the largest tp and ep in a node, and no more stages than memory needs."""
    workload = space.workload
    graph = space.workload.graph
    world = space.workload.world_size
    models = [graph.calls[name].model for name in graph.order]
    calls = new_table(CallRow, len(models))
    evaluator = Evaluator.of(space, calls)
    degrees = [_widest_in_node(space.options_of(call).tp, workload.node_size) for call in range(len(models))]

    def options_with(call: int, pp: int, offload: bool) -> Table:
        """The call's matching options, ordered from the fastest to the smallest."""
        options = space.options_of(call, world)
        pp = 1 if workload.uses_vllm(graph.order[call]) else pp
        options = options[
            (options.tp == degrees[call]) & (options.pp == pp) & (options.cp == 1) & ~options.zero3
        ]
        if len(options):
            options = options[options.ep == _widest_in_node(options.ep, workload.node_size)]
        return options[options.offload == (offload and options.offload.any())]

    def fit(choices: list[Table]) -> tuple[tuple[float, float], Table]:
        """The overflow and seconds of the best plan from these options, and that plan."""
        calls[:] = join_tables([options[-1:] for options in choices])
        if not evaluate(evaluator)[1]:
            # Calls run in turn, so each can take its fastest option that still fits.
            for call, options in enumerate(choices):
                for option in options:
                    calls[call] = option
                    if not evaluate(evaluator)[1]:
                        break
        seconds, overflow = evaluate(evaluator)
        return (overflow, seconds), calls.copy()

    tried = []
    for offload in (False, True):
        tables = [
            {pp: options_with(call, pp, offload) for pp in divisors(world)} for call in range(len(models))
        ]
        depths = []
        for model in graph.models:
            own_tables = [table for table, owner in zip(tables, models) if owner == model]
            depths.append([pp for pp in divisors(world) if all(len(table[pp]) for table in own_tables)])
        shallowest_first = sorted(itertools.product(*depths), key=np.prod)
        for _, equally_deep in itertools.groupby(shallowest_first, key=np.prod):
            for combination in equally_deep:
                depth = dict(zip(graph.models, combination))
                tried.append(fit([table[depth[model]] for table, model in zip(tables, models)]))
            (overflow, _), closest = min(tried, key=lambda entry: entry[0])
            if not overflow:
                return closest
    return closest if tried else None
