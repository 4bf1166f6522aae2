"""Prices a plan by playing its compiled steps on the devices' clocks and memories."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from real_hpc.estimate.connections import connection_bytes, feeding_calls, tied_trainers
from real_hpc.estimate.cost import Strategy, call_seconds
from real_hpc.estimate.host import fullest_node_bytes, process_bytes
from real_hpc.estimate.links import data_seconds, links_of, reallocation_seconds
from real_hpc.estimate.memory import CallMemory, call_memory
from real_hpc.estimate.profile import Profile
from real_hpc.plans.plan import Plan, cache_tokens
from real_hpc.plans.steps import Step, compile_steps, needs_reallocation, offloaded_models
from real_hpc.plans.workload import Workload
from real_hpc.shapes import BUCKET_BYTES

ITERATIONS = 3
"""Iterations overlap, so the time of one is read off the last of several."""


class TimedStep(NamedTuple):
    step: Step
    start: float
    end: float


@dataclass(frozen=True)
class MemoryEstimate:
    static: np.ndarray
    """Bytes that stay on each rank between calls."""
    peak: np.ndarray
    by_call: dict[str, float]
    """The fullest rank's bytes while each call runs or is fed."""
    connections: np.ndarray
    """The part of each rank's `static` that is the CUDA context and NCCL."""
    host: float
    """The fullest node's host memory."""


@dataclass(frozen=True)
class Estimate:
    iteration_seconds: float
    call_seconds: dict[str, float]
    timeline: list[TimedStep]
    memory: MemoryEstimate


def _strategy(workload: Workload, plan: Plan, name: str) -> Strategy:
    call, generates = plan[name], workload.graph.calls[name].kind == "generate"
    cache = cache_tokens(workload, name, call) if generates else 0
    return Strategy(call.dp, call.tp, call.pp, call.micro_batches, call.recompute, cache)


def _ranks(plan: Plan, step: Step) -> list[int]:
    return sorted({rank for layout in step.layouts(plan) for rank in layout.ranks})


def _memories(workload: Workload, plan: Plan) -> dict[str, CallMemory]:
    return {
        name: CallMemory(*map(float, call_memory(workload, name, _strategy(workload, plan, name))))
        for name in plan
    }


def _connections(workload: Workload, layouts: np.ndarray) -> np.ndarray:
    """By rank. Ranks between two mesh edges are alike."""
    result, feeds, tied = np.zeros(workload.world_size), feeding_calls(workload), tied_trainers(workload)
    edges = {0, *layouts[:, 0], *(layouts[:, 0] + layouts[:, 1:].prod(1))} - {workload.world_size}
    for rank in [] if workload.on_cpu else sorted(edges):
        result[rank:] = connection_bytes(layouts, feeds, tied, rank, workload.node_size, workload.world_size)
    return result


def estimate_memory(workload: Workload, plan: Plan) -> MemoryEstimate:
    """Needs no profile, so it also serves given plans."""
    graph, memories, offloaded = workload.graph, _memories(workload, plan), offloaded_models(workload, plan)
    layouts = np.array([dataclasses.astuple(plan[name].layout) for name in graph.order])
    connections = _connections(workload, layouts)
    used = connections.copy()

    def add(name: str, size_bytes: float) -> None:
        used[plan[name].first_rank : plan[name].layout.ranks.stop] += size_bytes

    def movable(home: str) -> float:
        return memories[home].state if graph.calls[home].kind == "train" else memories[home].weights

    for name, call in graph.calls.items():
        home = graph.homes[call.model]
        if name == home:
            add(
                name,
                memories[name].weights + memories[name].state - (call.model in offloaded) * movable(name),
            )
        elif plan[name].layout != plan[home].layout and not needs_reallocation(workload, plan, name):
            add(name, memories[name].weights)
    static, peak, by_call = used.copy(), used.copy(), dict.fromkeys(plan, 0.0)
    for step in compile_steps(workload, plan):
        memory, ranks = memories[step.call], _ranks(plan, step)
        if step.kind in ("onload", "offload"):
            add(step.call, movable(step.call) * (1 if step.kind == "onload" else -1))
        elif step.kind in ("reallocate", "call"):
            if step.kind == "reallocate":
                add(step.call, memory.weights)
            passing = memory.active if step.kind == "call" else 2 * min(BUCKET_BYTES, memory.weights)
            peak[ranks] = np.maximum(peak[ranks], used[ranks] + passing)
            by_call[step.call] = max(by_call[step.call], float(used[ranks].max() + passing))
            if step.kind == "call" and needs_reallocation(workload, plan, step.call):
                add(step.call, -memory.weights)
    on_host = [
        (memories[name].saved_state if graph.calls[name].kind == "train" else memories[name].weights)
        * (graph.calls[name].model in offloaded and name in graph.homes.values())
        for name in graph.order
    ]
    rank_bytes = process_bytes(workload) + max(memory.host for memory in memories.values())
    host = fullest_node_bytes(layouts, on_host, rank_bytes, workload.node_size)
    if workload.on_cpu:
        host += peak.reshape(workload.nodes, -1).sum(1).max()
    return MemoryEstimate(static, peak, by_call, connections, float(host))


def simulate(workload: Workload, profile: Profile, plan: Plan) -> Estimate:
    graph, links, memories = workload.graph, links_of(profile, workload.node_size), _memories(workload, plan)
    calls = {
        name: float(call_seconds(workload, profile, name, _strategy(workload, plan, name))) for name in plan
    }

    def price(step: Step) -> float:
        memory = memories[step.call]
        if step.source is None:
            if step.kind == "call":
                return calls[step.call]
            # Frozen weights keep their copy on the host, so offloading them moves nothing.
            frozen = graph.calls[step.call].kind != "train"
            return (memory.weights * (step.kind == "onload") if frozen else memory.saved_state) * links.host
        target, source = (dataclasses.astuple(layout) for layout in step.layouts(plan))
        if step.kind == "reallocate":
            return reallocation_seconds(links, source, target, memory.weights)
        keys = graph.parents[step.call][step.source]
        return data_seconds(links, source, target, len(keys) * workload.key_bytes(step.source))

    steps = [(step, _ranks(plan, step), price(step)) for step in compile_steps(workload, plan)]
    free = np.zeros(workload.world_size)
    for _ in range(ITERATIONS):
        before, timeline = free.copy(), []
        for step, ranks, seconds in steps:
            start = float(free[ranks].max())
            free[ranks] = start + seconds
            timeline.append(TimedStep(step, start, start + seconds))
    origin = min(timed.start for timed in timeline)
    timeline = [TimedStep(step, start - origin, end - origin) for step, start, end in timeline]
    return Estimate(float((free - before).max()), calls, timeline, estimate_memory(workload, plan))
