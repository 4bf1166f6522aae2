"""Plays a plan's steps on the devices' clocks and in the ledger. The search compiles `play` with Numba."""

from typing import NamedTuple

from real_hpc.planning.estimate.connections import connection_bytes
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.plans.compiler import Schedule, StepRow, add_iteration, add_loading, new_schedule
from real_hpc.planning.plans.ledger import SegmentRow, find_segments, fullest_node_bytes, play_memory
from real_hpc.planning.plans.tables import Table, new_table
from real_hpc.planning.plans.transfers import Links
from real_hpc.planning.plans.workload import Workload

ITERATIONS = 3
"""Iterations overlap, so the simulator plays this many and times the last."""
PYTHON_BYTES = 0.9 * 2**30
"""The host memory of a rank's interpreter and libraries."""


class Simulation(NamedTuple):
    schedule: Schedule
    segments: Table
    world_size: int
    devices_have_memory: bool
    process_bytes: float


class Outcome(NamedTuple):
    """The totals of a played plan. The rest of the result is left in the simulation's tables."""

    iteration_seconds: float
    host_bytes: float
    """The fullest node's host memory."""
    segment_count: int
    loading_steps: int


def process_bytes(workload: Workload) -> float:
    return PYTHON_BYTES + workload.device.driver_bytes


def new_simulation(workload: Workload, profile: Profile | None, calls: Table) -> Simulation:
    links = profile.links(workload.node_size) if profile else Links(workload.node_size)
    schedule = new_schedule(workload, calls, links)
    segments = new_table(SegmentRow, 2 * len(calls) + 1)
    return Simulation(
        schedule, segments, workload.world_size, workload.device.own_memory, process_bytes(workload)
    )


def play(simulation: Simulation) -> Outcome:
    """Compile and price the plan in `simulation.schedule.calls`."""
    schedule = simulation.schedule
    world_size = simulation.world_size
    calls = schedule.calls
    node_size = schedule.links.node_size
    schedule.length[0] = 0
    add_loading(schedule)
    loading = schedule.length[0]
    add_iteration(schedule)
    steps = schedule.steps[: schedule.length[0]]

    segments = simulation.segments[: find_segments(calls, simulation.segments, world_size)]
    for number, segment in enumerate(segments):
        segment.free_at = 0.0
        segment.connection_bytes = 0.0
        if simulation.devices_have_memory:
            segment.connection_bytes = connection_bytes(calls, steps, number, node_size, world_size)
    play_memory(calls, steps, segments, simulation.devices_have_memory)
    temporary_host_bytes = 0.0
    for call in calls:
        if call.included:
            temporary_host_bytes = max(temporary_host_bytes, call.host_bytes)
    host_bytes = fullest_node_bytes(segments, node_size, simulation.devices_have_memory)
    host_bytes += node_size * (simulation.process_bytes + temporary_host_bytes)

    for _ in range(ITERATIONS):
        for segment in segments:
            segment.began_at = segment.free_at
        for step in steps[loading:]:
            _play_step(calls, step, segments)
    seconds = 0.0
    for segment in segments:
        seconds = max(seconds, segment.free_at - segment.began_at)
    return Outcome(seconds, host_bytes, len(segments), loading)


def _play_step(calls: Table, step: StepRow, segments: Table) -> None:
    """A step starts when all its ranks are free, and holds them all until it ends."""
    call = calls[step.call]
    source = calls[step.source]
    start = 0.0
    own = range(call.first_segment, call.stop_segment)
    others = range(source.first_segment, source.stop_segment)
    for segment in own:
        start = max(start, segments[segment].free_at)
    if step.source != step.call:
        for segment in others:
            start = max(start, segments[segment].free_at)
        for segment in others:
            segments[segment].free_at = start + step.seconds
    for segment in own:
        segments[segment].free_at = start + step.seconds
    step.start = start
