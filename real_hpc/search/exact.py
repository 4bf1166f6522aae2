"""Branch and bound over all plans of a small cluster: the yardstick for the search.

It branches on meshes, layouts and offloads only. Given those, a call's micro-batches and
recomputation touch no other call's memory, so each call takes its fastest that fits.
"""

from typing import Any

import numpy as np

from real_hpc.plans.workload import Workload
from real_hpc.search.bounds import BETWEEN, IN_TURN, find_cycles
from real_hpc.search.fast_cost import compiled, compiled_leaf, evaluate, new_scratch
from real_hpc.search.space import (
    ACTIVE,
    DP,
    HOME,
    OFFLOAD,
    PP,
    SECONDS,
    SIZE,
    STATE,
    TP,
    TRAINED,
    WEIGHTS,
    Space,
)


def solve_exactly(
    workload: Workload, space: Space, cutoff_seconds: float = np.inf
) -> tuple[np.ndarray | None, float]:
    """The fastest choice that fits and beats the cutoff, with its seconds."""
    # For each row, the next slower and the smallest of those with its layout and offload.
    slower, smallest = np.full(len(space.rows), -1), np.arange(len(space.rows))
    options = []
    for start, stop in space.starts[:, [0, -1]]:
        fastest: dict[tuple[int, ...], int] = {}
        for row in range(stop - 1, start - 1, -1):
            key = tuple(space.rows[row, [DP, TP, PP, OFFLOAD]])
            if key in fastest:
                slower[row], smallest[row] = fastest[key], smallest[fastest[key]]
            fastest[key] = row
        rows, sizes = sorted(fastest.values(), key=lambda row: space.costs[row, SECONDS]), space.rows[:, SIZE]
        places = [(row, first) for row in rows for first in range(space.world_size - sizes[row] + 1)]
        options.append([(row, first) for row, first in places if workload.is_mesh(first, sizes[row])])
    order = np.argsort([-space.costs[option[0][0], SECONDS] for option in options])
    ends = np.cumsum([0] + [len(options[call]) for call in order])
    flat = np.array([option for call in order for option in options[call]])
    choice, seconds = _branch(
        space, flat, ends, order, find_cycles(workload), (slower, smallest), cutoff_seconds
    )
    return (choice if seconds < cutoff_seconds else None), seconds


@compiled
def _fastest_that_fits(
    space: Space, choice: np.ndarray, variants: Any, scratch: Any
) -> tuple[np.ndarray, float]:
    slower, smallest = variants
    fitted = choice.copy()
    fitted[:, 0] = smallest[choice[:, 0]]
    if evaluate(space, fitted, scratch)[2] > 0:
        return fitted, np.inf
    for call in range(len(choice)):
        fitted[call, 0] = choice[call, 0]
        while evaluate(space, fitted, scratch)[2] > 0:
            fitted[call, 0] = slower[fitted[call, 0]]
    return fitted, evaluate(space, fitted, scratch)[0]


@compiled_leaf
def _too_slow(space: Space, choice: np.ndarray, placed: np.ndarray, facts: Any, best: float) -> bool:
    """Whether some cycle takes `best` or longer, with the calls not yet placed at their cheapest."""
    cycles, fastest, areas = facts
    for cycle in range(len(cycles) - 1, -1, -1):
        in_turn = area = busiest = 0.0
        for call in range(len(choice)):
            seconds = space.costs[choice[call, 0], SECONDS] if placed[call] else fastest[call]
            if cycles[cycle, call] == IN_TURN:
                in_turn += seconds
            elif cycles[cycle, call] == BETWEEN:
                area += seconds * space.rows[choice[call, 0], SIZE] if placed[call] else areas[call]
                # The busiest rank is the first of some mesh.
                busy = 0.0
                for other in range(len(choice) * placed[call]):
                    row, first = choice[other, 0], choice[other, 1]
                    shares = first <= choice[call, 1] < first + space.rows[row, SIZE]
                    if placed[other] and cycles[cycle, other] == BETWEEN and shares:
                        busy += space.costs[row, SECONDS]
                busiest = max(busiest, busy)
        if in_turn + max(busiest, area / space.world_size) >= best:
            return True
    return False


@compiled_leaf
def _too_large(
    space: Space, choice: np.ndarray, placed: np.ndarray, newest: int, smallest: np.ndarray
) -> bool:
    rows, costs = space.rows, space.costs
    for rank in range(choice[newest, 1], choice[newest, 1] + rows[choice[newest, 0], SIZE]):
        static = passing = 0.0
        for call in range(len(choice)):
            row, away = choice[call, 0], 0.0
            if placed[call] and choice[call, 1] <= rank < choice[call, 1] + rows[row, SIZE]:
                if space.calls[call, HOME] == call:
                    away = rows[row, OFFLOAD] * costs[row, STATE if space.calls[call, TRAINED] else WEIGHTS]
                    static += costs[row, WEIGHTS] + costs[row, STATE] - away
                passing = max(passing, costs[smallest[row], ACTIVE] + away)
        if static + passing > space.limit_bytes * (1 + 1e-9):
            return True
    return False


@compiled
def _branch(
    space: Space,
    options: np.ndarray,
    ends: np.ndarray,
    order: np.ndarray,
    cycles: np.ndarray,
    variants: Any,
    best: float,
) -> tuple[np.ndarray, float]:
    count, scratch = len(order), new_scratch(space)
    fastest, areas = np.full(count, np.inf), np.full(count, np.inf)
    for depth in range(count):
        for row in options[ends[depth] : ends[depth + 1], 0]:
            call = order[depth]
            fastest[call] = min(fastest[call], space.costs[row, SECONDS])
            areas[call] = min(areas[call], space.costs[row, SECONDS] * space.rows[row, SIZE])
    placed, cursors = np.zeros(count, np.int64), ends[:-1].copy()
    choice = np.zeros((count, 2), np.int64)
    winner, depth = choice.copy(), 0
    while depth >= 0:
        call = order[depth]
        if cursors[depth] == ends[depth + 1]:
            cursors[depth], placed[call] = ends[depth], 0
            depth -= 1
            continue
        choice[call, 0], choice[call, 1] = options[cursors[depth], 0], options[cursors[depth], 1]
        cursors[depth] += 1
        placed[call] = 1
        if _too_slow(space, choice, placed, (cycles, fastest, areas), best) or _too_large(
            space, choice, placed, call, variants[1]
        ):
            continue
        if depth + 1 < count:
            depth += 1
            continue
        if evaluate(space, choice, scratch)[0] < best:
            fitted, seconds = _fastest_that_fits(space, choice, variants, scratch)
            if seconds < best:
                winner, best = fitted, seconds
    return winner, best
