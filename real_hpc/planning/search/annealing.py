"""One chain of the search: Metropolis moves over meshes and options, with a falling temperature.

Costs are logarithms, so a temperature is a share of the iteration's time at any scale.
"""

from typing import NamedTuple

import numpy as np

from real_hpc.planning.estimate.simulation import Simulation, new_simulation, play
from real_hpc.planning.plans.tables import Table, layout_of
from real_hpc.planning.search.compiled import compiled, helper
from real_hpc.planning.search.moves import Proposal, move, move_within_meshes, uniform
from real_hpc.planning.search.space import Space

FINAL_TEMPERATURE = 2e-4
OVERFLOW_STEP = 0.01
OVERFLOW_SLOPE = 4.0
"""The penalty for a plan that overflows: a fixed part, and a part per device's worth of excess memory."""
WRONG_TP_STEP = 0.1
DOES_NOT_FIT = 1000.0
"""Ranks a plan behind every plan that fits."""
COMPLICATION_SHARE = 0.01
"""Among plans within noise, each complication must save this share of the time."""
_NO_TIES = np.zeros(0, dtype=int)


class Evaluator(NamedTuple):
    """What `evaluate` needs. The plan to price is in the simulation's table of calls."""

    simulation: Simulation
    limit_bytes: float
    node_memory_bytes: float
    simplify_below_seconds: float
    """Unless this is 0, plans slower than it are ruled out, and the others pay for their complications."""

    @staticmethod
    def of(space: Space, calls: Table, simplify_below_seconds: float = 0.0) -> "Evaluator":
        simulation = new_simulation(space.workload, space.profile, calls)
        node_memory_bytes = float(space.workload.node_memory_bytes)
        return Evaluator(simulation, space.limit_bytes, node_memory_bytes, float(simplify_below_seconds))


class Chain(NamedTuple):
    best: Table
    score: float
    """The best plan's score. Lower is better."""
    plans_tried: int


@compiled
def evaluate(evaluator: Evaluator) -> tuple[float, float]:
    """Seconds per iteration, and the overflow: all bytes over the limits, as a share of one device."""
    schedule = evaluator.simulation.schedule
    outcome = play(evaluator.simulation)
    excess = max(0.0, outcome.host_bytes - evaluator.node_memory_bytes) / schedule.links.node_size
    for call in schedule.calls:
        excess += max(0.0, call.peak_bytes - evaluator.limit_bytes)
    return outcome.iteration_seconds, excess / evaluator.limit_bytes


@helper
def complications(calls: Table) -> float:
    """Counts a plan's layouts and options. Each is one more measurement that the estimate relies on."""
    count = 0.0
    for number in range(len(calls)):
        call = calls[number]
        new_layout = 1
        for earlier in range(number):
            if layout_of(calls[earlier]) == layout_of(call):
                new_layout = 0
        count += new_layout + int(call.tp > 1) + int(call.pp > 1) + int(call.recompute) + int(call.offload)
        count += int(call.cp > 1) + int(call.ep > 1) + int(call.zero3)
        count += np.log2(call.micro_batches) / 4
    return count


@helper
def _costs(evaluator: Evaluator) -> tuple[float, float]:
    """The cost that guides a chain, and the score that ranks plans."""
    seconds, overflow = evaluate(evaluator)
    if overflow > 0:
        return np.log(seconds) + OVERFLOW_STEP + OVERFLOW_SLOPE * overflow, DOES_NOT_FIT + overflow
    calls = evaluator.simulation.schedule.calls
    for call in calls:
        if call.needs_home_tp and call.tp != calls[call.home].tp:
            return np.log(seconds) + WRONG_TP_STEP, DOES_NOT_FIT
    if not evaluator.simplify_below_seconds:
        return np.log(seconds), np.log(seconds)
    cost = np.log(seconds) + COMPLICATION_SHARE * complications(calls)
    return cost, cost if seconds <= evaluator.simplify_below_seconds else DOES_NOT_FIT


@helper
def _copy(source: Table, target: Table) -> None:
    for call in range(len(source)):
        target[call] = source[call]


@compiled
def _anneal(
    evaluator: Evaluator,
    proposal: Proposal,
    current: Table,
    best: Table,
    moves: int,
    temperature: float,
    ties: np.ndarray,
) -> tuple[float, int]:
    cost, best_score = _costs(evaluator)
    cooling = (FINAL_TEMPERATURE / temperature) ** (1 / moves)
    tried = 0
    for _ in range(moves):
        temperature *= cooling
        _copy(current, proposal.calls)
        if len(ties):
            legal = move_within_meshes(proposal, ties)
        else:
            legal = move(proposal) and (uniform(proposal) < 0.75 or move(proposal))
        if not legal:
            continue
        tried += 1
        new_cost, score = _costs(evaluator)
        if score < best_score - 1e-12:
            best_score = score
            _copy(proposal.calls, best)
        if new_cost <= cost or uniform(proposal) < np.exp((cost - new_cost) / temperature):
            cost = new_cost
            _copy(proposal.calls, current)
    return best_score, tried


def anneal(
    space: Space,
    start: Table,
    moves: int,
    temperature: float,
    seed: int,
    ties: np.ndarray = _NO_TIES,
    simplify_below_seconds: float = 0.0,
) -> Chain:
    """With `ties`, the chain keeps to the start's meshes; see `move_within_meshes`."""
    calls = start.copy()
    best = start.copy()
    workload = space.workload
    state = np.array([(seed + 1) * 0x9E3779B97F4A7C15 % 2**64], np.uint64)
    proposal = Proposal(calls, space.options, space.starts, state, workload.node_size, workload.world_size)
    evaluator = Evaluator.of(space, calls, simplify_below_seconds)
    result = _anneal(evaluator, proposal, start.copy(), best, moves, temperature, ties)
    return Chain(best, *result)
