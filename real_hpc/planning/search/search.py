"""The search: rounds of parallel annealing chains, started from the baselines and the best plan so far."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from real_hpc.planning.estimate.calls import needed_bytes
from real_hpc.planning.plans.document import SearchEffort
from real_hpc.planning.plans.plan import Plan
from real_hpc.planning.plans.tables import Table, join_tables
from real_hpc.planning.search.annealing import Chain, Evaluator, anneal, evaluate
from real_hpc.planning.search.baselines import rough_starts
from real_hpc.planning.search.space import Space

CHAINS = 8
"""The chains per round. The number is fixed, so that a seed gives the same plan on any number of cores."""
TEMPERATURES = (0.03, 0.1, 0.01, 0.05)
LEAST_MOVES = 6_400_000
MOST_IDLE_ROUNDS = 32
SHORT_MOVES = 10_000


def _smallest_plan(space: Space) -> Table:
    tables = map(space.options_of, range(len(space.starts)))
    return join_tables([each[[(needed_bytes(each) + each.kept_cache_bytes).argmin()]] for each in tables])


def _moves_per_chain(space: Space) -> int:
    """On a small cluster, many short chains find the rare best basin sooner than a few long ones."""
    return int(np.clip(66 * len(space.starts) * np.log2(2 * space.workload.world_size) ** 3, 10_000, 200_000))


def compile_search(space: Space) -> None:
    """Makes Numba compile the search, which takes seconds once per installation and counts in no budget."""
    evaluate(Evaluator.of(space, anneal(space, _smallest_plan(space), 1, 0.1, 0).best))


def _nearest_plan(space: Space, plan: Plan) -> Table | None:
    """Each call's option that is most like its own in `plan`. A call that `plan` lacks follows its home."""
    graph = space.workload.graph
    rows = []
    for call, name in enumerate(graph.order):
        wanted = plan.get(name) or plan[graph.homes[graph.calls[name].model]]
        options = space.options_of(call, wanted.layout.size)
        if not len(options):
            return None
        room = options.kept_tokens.max() if wanted.kept_tokens is None else wanted.kept_tokens
        # The last key counts most.
        differences = (
            abs(options.cache_tokens - (wanted.cache_tokens or 0)),
            abs(options.kept_tokens - room),
            abs(options.micro_batches - wanted.micro_batches),
            options.recompute != wanted.recompute,
            options.offload != wanted.offload,
            (options.cp != wanted.layout.cp) | (options.zero3 != wanted.layout.zero3),
            options.ep != wanted.layout.ep,
            (options.tp != wanted.layout.tp) | (options.pp != wanted.layout.pp),
        )
        rows.append(options[np.lexsort(differences)[:1]])
        rows[-1].first_rank = wanted.layout.first_rank
    return join_tables(rows)


def short_search(space: Space, similar: list[Plan]) -> tuple[Plan, float]:
    """A good plan and its seconds per iteration, which are infinite if it does not fit.

    The chains are too short to find a large graph's best plan alone, so they start from similar jobs' plans.
    """
    nearest = [start for plan in similar if (start := _nearest_plan(space, plan)) is not None]
    starts = [*rough_starts(space), *(nearest or [_smallest_plan(space)])]
    chains = [anneal(space, start, SHORT_MOVES, TEMPERATURES[0], 0) for start in starts]
    best = min(chains, key=lambda chain: chain.score).best
    seconds, overflow = evaluate(Evaluator.of(space, best))
    return space.to_plan(best), np.inf if overflow else seconds


def simplify(space: Space, best: Table, baselines: list[Table], noise: float, seed: int) -> Table:
    """The simplest plan that is within `noise` of the best, and no slower than any baseline that fits."""
    (seconds, overflow), *others = (evaluate(Evaluator.of(space, plan.copy())) for plan in (best, *baselines))
    if overflow:
        return best
    limit = min([seconds * (1 + noise), *(other for other, excess in others if not excess)])
    chains = [
        anneal(space, start, _moves_per_chain(space), 0.01, seed, simplify_below_seconds=max(limit, seconds))
        for start in (best, *baselines)
    ]
    return min(chains, key=lambda chain: chain.score).best


def search(
    space: Space, starts: list[Table], budget_seconds: float, seed: int = 0, early_stop: bool = True
) -> tuple[Table, SearchEffort]:
    """The result is never worse than any of the starts."""
    starts = [*starts, _smallest_plan(space)]
    # Pricing the starts also compiles the loop, which the budget should not pay for.
    priced_starts = [anneal(space, start, 1, 0.1, 0) for start in starts]
    best, best_score, tried = min(priced_starts, key=lambda chain: chain.score)
    moves = _moves_per_chain(space)
    least_rounds = min(MOST_IDLE_ROUNDS, LEAST_MOVES // (CHAINS * moves))
    began = time.monotonic()
    rounds = 0
    last_gain = 0

    def run_chain(number: int) -> Chain:
        start = best if number % 2 else starts[number // 2 % len(starts)]
        temperature = TEMPERATURES[number // 2 % len(TEMPERATURES)]
        return anneal(space, start, moves, temperature, (seed << 32) + number)

    with ThreadPoolExecutor(len(psutil.Process().cpu_affinity())) as pool:
        while True:
            chains = list(pool.map(run_chain, range(rounds * CHAINS, (rounds + 1) * CHAINS)))
            rounds += 1
            for chain in chains:
                tried += chain.plans_tried
                if chain.score < best_score - 1e-4:
                    last_gain = rounds
                if chain.score < best_score:
                    best = chain.best
                    best_score = chain.score
            elapsed = time.monotonic() - began
            stalled = rounds >= 2 * last_gain + least_rounds
            if elapsed * (rounds + 1) / rounds > budget_seconds or (early_stop and stalled):
                return best, SearchEffort(tried, elapsed)
