"""The estimate of a whole plan."""

import dataclasses
import random

import numpy as np
import pytest

from real_hpc.core.lengths import Lengths
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.connections import CONTEXT_BYTES
from real_hpc.planning.estimate.simulation import new_simulation, play, process_bytes
from real_hpc.planning.estimate.simulator import plan_table, simulate
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.tables import layout_of
from tests.support.planning import GRAPHS, H100, random_calls, space_of


@pytest.mark.parametrize("overrides", GRAPHS)
def test_segments_give_what_playing_every_rank_gives(overrides):
    space, chance = space_of(*H100, *overrides), random.Random(0)
    workload = space.workload
    for calls in (random_calls(space, chance) for _ in range(15)):
        outcome = play(simulation := new_simulation(workload, space.profile, calls))
        steps = simulation.schedule.steps[: simulation.schedule.length[0]]
        segments = simulation.segments[: outcome.segment_count]
        widths = segments.stop_rank - segments.first_rank
        used = np.repeat(segments.connection_bytes, widths)
        assert len(used) == workload.world_size and used.min() >= CONTEXT_BYTES
        peak, host, free = used.copy(), np.zeros_like(used), np.zeros_like(used)
        for row in calls:
            host[list(layout_of(row).ranks)] += row.kept_cache_bytes
        meshes = [[list(layout_of(calls[at]).ranks) for at in (step.call, step.source)] for step in steps]
        for step, (own, source) in zip(steps, meshes):
            used[own] += step.kept_bytes
            host[own] += step.host_bytes
            peak[own + source] = np.maximum(peak, used + step.temporary_bytes)[own + source]
        for _ in range(3):
            before = free.copy()
            for step, (own, source) in list(zip(steps, meshes))[outcome.loading_steps :]:
                free[own + source] = free[own + source].max() + step.seconds
        fullest_node = (host + process_bytes(workload) + calls.host_bytes.max()).reshape(-1, 8).sum(1).max()
        assert (outcome.iteration_seconds, outcome.host_bytes) == pytest.approx(
            ((free - before).max(), fullest_node)
        )
        assert np.repeat(segments.peak_bytes, widths) == pytest.approx(peak)
        assert calls.peak_bytes.max() == pytest.approx(peak.max())


def test_two_calls_on_one_layout_count_one_copy_of_the_weights():
    workload = space_of(*H100, "algorithm=remax", "cluster.nodes=2").workload
    plan = dict.fromkeys(workload.graph.calls, CallPlan(Layout(0, 1, 8, 1), 64))
    plan |= dict.fromkeys(("actor_generate", "actor_generate_greedy"), CallPlan(Layout(8, 8)))
    estimate, row = simulate(workload, None, plan), plan_table(workload, None, plan)[0]
    alone = estimate.memory[-1].static_bytes + row.weight_bytes + row.active_bytes
    assert estimate.calls["actor_generate"].peak_memory_bytes == pytest.approx(alone)
    assert row.weight_bytes == pytest.approx(2 * 8.03e9, rel=0.03)


def test_costs_follow_what_they_should():
    space = space_of(*H100, "cluster.nodes=2")
    workload, profile = space.workload, space.profile
    plan = dict.fromkeys(workload.graph.calls, CallPlan(Layout(0, 1, 4, 1), 32))

    def reallocation(first_rank):
        timeline = simulate(
            workload, profile, plan | {"actor_generate": CallPlan(Layout(first_rank, 4))}
        ).timeline
        return sum(step.end - step.start for step in timeline if step.kind == "reallocate")

    assert 0 < reallocation(0) < reallocation(4) < reallocation(8)
    full = simulate(workload, profile, plan)
    early_ends = simulate(
        dataclasses.replace(workload, lengths=Lengths(1024, 100, 1024, 1024)), profile, plan
    )
    assert all(early_ends.calls[name].seconds < full.calls[name].seconds for name in plan)
    offloaded = simulate(
        workload, profile, {name: dataclasses.replace(plan[name], offload=True) for name in plan}
    )
    assert offloaded.peak_memory_bytes < full.peak_memory_bytes
    assert offloaded.host_memory_bytes > full.host_memory_bytes
    assert offloaded.iteration_seconds > full.iteration_seconds
