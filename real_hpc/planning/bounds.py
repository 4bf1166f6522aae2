"""A lower bound on any plan's time, and an exact solver for small clusters that is built on it."""

from typing import Any

import numpy as np

from real_hpc.planning.fast_cost import compiled, compiled_leaf, evaluate, new_scratch
from real_hpc.planning.space import ACTIVE, HOME, OFFLOAD, SECONDS, SIZE, STATE, TRAINED, WEIGHTS, Space
from real_hpc.planning.workload import Workload


def _cycles(workload: Workload) -> np.ndarray:
    """[cycle, call]: chains from a call on a trained model to its train call, walked every iteration."""
    graph = workload.graph

    def paths_to(name: str) -> list[list[str]]:
        return [[name]] + [[*path, name] for parent in graph.parents[name] for path in paths_to(parent)]

    paths = [[name] for name in graph.order]
    for model, trainer in graph.trainers.items():
        paths += [path for path in paths_to(trainer) if graph.calls[path[0]].model == model]
    return np.array([[name in path for name in graph.order] for path in paths], dtype=float)


def lower_bound(workload: Workload, space: Space) -> float:
    """No plan in the search's space is faster, by the same cost model.

    Within a time T, each cycle must fit, so a call can be no slower than the others on its cycles
    leave room for. The calls' device-seconds at such speeds must then fit in T on all devices.
    """
    cycles = _cycles(workload)
    tables = [(space.costs[a:b, SECONDS], space.rows[a:b, SIZE]) for a, b in space.starts[:, [0, -1]]]
    fastest = np.array([seconds.min() for seconds, _ in tables])
    longest_through = (cycles * (cycles @ fastest)[:, None]).max(0)

    def possible(total: float) -> bool:
        room = total - longest_through + fastest * (1 + 1e-9)
        area = sum((seconds * sizes)[seconds <= most].min() for (seconds, sizes), most in zip(tables, room))
        return area <= total * space.world_size

    low, high = float(longest_through.max()), float(fastest.sum())
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if possible(middle) else (middle, high)
    return low


def solve_exactly(
    workload: Workload, space: Space, cutoff_seconds: float = np.inf
) -> tuple[np.ndarray | None, float]:
    """The fastest choice that fits and beats the cutoff, by branch and bound, with its seconds."""
    options = []
    for start, stop in space.starts[:, [0, -1]]:
        rows = sorted(range(start, stop), key=lambda row: space.costs[row, SECONDS])
        sizes = space.rows[:, SIZE]
        places = [(row, first) for row in rows for first in range(space.world_size - sizes[row] + 1)]
        options.append([(row, first) for row, first in places if workload.is_mesh(first, sizes[row])])
    order = np.argsort([-space.costs[option[0][0], SECONDS] for option in options])
    ends = np.cumsum([0] + [len(options[call]) for call in order])
    flat = np.array([option for call in order for option in options[call]])
    choice, seconds = _branch(space, flat, ends, order, _cycles(workload), cutoff_seconds)
    return (choice if seconds < cutoff_seconds else None), seconds


@compiled_leaf
def _hopeless(
    space: Space, choice: np.ndarray, order: np.ndarray, depth: int, facts: Any, best: float
) -> bool:
    """Whether the calls placed so far already rule out a plan that fits and beats `best`."""
    cycles, seconds, areas = facts
    rows, costs, total_area = space.rows, space.costs, 0.0
    for cycle in range(len(cycles)):
        length = 0.0
        for call in range(len(choice)):
            length += cycles[cycle, call] * seconds[call]
        if length >= best:
            return True
    for at in range(len(choice)):
        call = order[at]
        total_area += seconds[call] * rows[choice[call, 0], SIZE] if at <= depth else areas[call]
    if total_area >= best * space.world_size:
        return True
    newest = order[depth]
    for rank in range(choice[newest, 1], choice[newest, 1] + rows[choice[newest, 0], SIZE]):
        busy = static = passing = 0.0
        for at in range(depth + 1):
            call = order[at]
            row = choice[call, 0]
            if choice[call, 1] <= rank < choice[call, 1] + rows[row, SIZE]:
                busy, away = busy + costs[row, SECONDS], 0.0
                if space.calls[call, HOME] == call:
                    away = rows[row, OFFLOAD] * costs[row, STATE if space.calls[call, TRAINED] else WEIGHTS]
                    static += costs[row, WEIGHTS] + costs[row, STATE] - away
                passing = max(passing, costs[row, ACTIVE] + away)
        if busy >= best or static + passing > space.limit_bytes * (1 + 1e-9):
            return True
    return False


@compiled
def _branch(
    space: Space, options: np.ndarray, ends: np.ndarray, order: np.ndarray, cycles: np.ndarray, best: float
) -> tuple[np.ndarray, float]:
    count, scratch = len(order), new_scratch(space)
    fastest, areas = np.full(count, np.inf), np.full(count, np.inf)
    for depth in range(count):
        for row in options[ends[depth] : ends[depth + 1], 0]:
            call = order[depth]
            fastest[call] = min(fastest[call], space.costs[row, SECONDS])
            areas[call] = min(areas[call], space.costs[row, SECONDS] * space.rows[row, SIZE])
    seconds, cursors = fastest.copy(), ends[:-1].copy()
    choice = np.zeros((count, 2), np.int64)
    winner, depth = choice.copy(), 0
    while depth >= 0:
        call = order[depth]
        if cursors[depth] == ends[depth + 1]:
            cursors[depth], seconds[call] = ends[depth], fastest[call]
            depth -= 1
            continue
        choice[call, 0], choice[call, 1] = options[cursors[depth], 0], options[cursors[depth], 1]
        cursors[depth] += 1
        seconds[call] = space.costs[choice[call, 0], SECONDS]
        if _hopeless(space, choice, order, depth, (cycles, seconds, areas), best):
            continue
        if depth + 1 < count:
            depth += 1
            continue
        total, _, excess = evaluate(space, choice, scratch)
        if excess == 0 and total < best:
            winner, best = choice.copy(), total
    return winner, best
