"""One chain of the search: Metropolis moves over meshes and options, with a falling temperature.

Costs are logarithms, so a temperature is a share of the iteration's time at any scale.
"""

from typing import NamedTuple

import numpy as np

from real_hpc.estimate.simulation import Simulation, new_simulation, play
from real_hpc.plans.tables import Table
from real_hpc.search.compiled import compiled, helper
from real_hpc.search.moves import Mover, move, move_within_meshes, uniform
from real_hpc.search.space import Space

FINAL_TEMPERATURE = 2e-4
OVERFLOW_STEP, OVERFLOW_SLOPE = 0.01, 4.0
"""What a chain pays to cross a plan that overflows: at once, and per overflowing share of a device."""
DOES_NOT_FIT = 1000.0
"""Ranks a plan behind every plan that fits."""
_NO_RULES = np.zeros(0, dtype=int)


class Judge(NamedTuple):
    """Prices the plan in its simulation's table of calls."""

    simulation: Simulation
    limit_bytes: float
    node_memory_bytes: float

    @staticmethod
    def of(space: Space, calls: Table) -> "Judge":
        simulation = new_simulation(space.workload, space.profile, calls)
        return Judge(simulation, space.limit_bytes, float(space.workload.node_memory_bytes))


class Chain(NamedTuple):
    best: Table
    score: float
    """Of the best plan; lower is better."""
    plans_tried: int


@compiled
def evaluate(judge: Judge) -> tuple[float, float]:
    """Seconds per iteration, and the overflow: all bytes over the limits, as a share of one device."""
    schedule, outcome = judge.simulation.schedule, play(judge.simulation)
    excess = max(0.0, outcome.host_bytes - judge.node_memory_bytes) / schedule.links.node_size
    for call in schedule.calls:
        excess += max(0.0, call.peak_bytes - judge.limit_bytes)
    return outcome.iteration_seconds, excess / judge.limit_bytes


@helper
def _costs(judge: Judge) -> tuple[float, float]:
    """The cost that guides a chain, and the score that ranks plans."""
    seconds, overflow = evaluate(judge)
    if overflow > 0:
        return np.log(seconds) + OVERFLOW_STEP + OVERFLOW_SLOPE * overflow, DOES_NOT_FIT + overflow
    return np.log(seconds), np.log(seconds)


@helper
def _copy(source: Table, target: Table) -> None:
    for call in range(len(source)):
        target[call] = source[call]


@compiled
def _anneal(
    judge: Judge,
    mover: Mover,
    plans: tuple[Table, Table],
    moves: int,
    temperature: float,
    rules: tuple[np.ndarray, np.ndarray],
) -> tuple[float, int]:
    (current, best), (ties, max_pp), (cost, best_score) = plans, rules, _costs(judge)
    cooling, tried = (FINAL_TEMPERATURE / temperature) ** (1 / moves), 0
    for _ in range(moves):
        temperature *= cooling
        _copy(current, mover.calls)
        if len(ties):
            legal = move_within_meshes(mover, ties, max_pp)
        else:
            legal = move(mover) and (uniform(mover) < 0.75 or move(mover))
        if not legal:
            continue
        tried += 1
        new_cost, score = _costs(judge)
        if score < best_score - 1e-12:
            best_score = score
            _copy(mover.calls, best)
        if new_cost <= cost or uniform(mover) < np.exp((cost - new_cost) / temperature):
            cost = new_cost
            _copy(mover.calls, current)
    return best_score, tried


def anneal(
    space: Space,
    start: Table,
    moves: int,
    temperature: float,
    seed: int,
    rules: tuple[np.ndarray, np.ndarray] = (_NO_RULES, _NO_RULES),
) -> Chain:
    """`rules` holds the chain to a baseline's placement; see `move_within_meshes`."""
    proposal, current, best, workload = start.copy(), start.copy(), start.copy(), space.workload
    random_state = np.array([(seed + 1) * 0x9E3779B97F4A7C15 % 2**64], np.uint64)
    mover = Mover(
        proposal, space.options, space.starts, random_state, workload.node_size, workload.world_size
    )
    return Chain(best, *_anneal(Judge.of(space, proposal), mover, (current, best), moves, temperature, rules))
