"""The search, its baselines and its bounds, on analytic profiles."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

from benchmarks.exact import solve_exactly
from real_hpc.core.config import PlanConfig
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.simulator import plan_table, simulate
from real_hpc.planning.plans.plan import CallPlan, check_plan, plan_to_json
from real_hpc.planning.plans.tables import CallRow, layout_of, new_table
from real_hpc.planning.search.annealing import Evaluator, complications, evaluate
from real_hpc.planning.search.baselines import BASELINES, RULES, best_baseline
from real_hpc.planning.search.bounds import lower_bound
from real_hpc.planning.search.feasibility import NoFit, check_anything_fits, check_given_plan
from real_hpc.planning.search.planner import describe_plan, make_plan
from real_hpc.planning.search.search import search
from tests.support.planning import GRAPHS, H100, experiment_of, planned, random_calls, space_of
from tests.support.runs import assert_same_run, run, tiny


@pytest.mark.parametrize("overrides", GRAPHS)
def test_the_compiled_search_prices_time_and_overflow_as_the_simulator_does(overrides):
    space, chance, overflows = (
        space_of(*H100, *overrides, "cluster.execute.memory_gb=40"),
        random.Random(0),
        [],
    )
    workload, limit, bound = space.workload, space.limit_bytes, lower_bound(space)
    for calls in (random_calls(space, chance) for _ in range(25)):
        check_plan(plan := space.to_plan(calls), workload)
        estimate = simulate(workload, space.profile, plan)
        devices = sum(max(0, call.peak_memory_bytes - limit) for call in estimate.calls.values())
        overflows.append((devices, max(0, estimate.host_memory_bytes - 40 * 2**30) / 8))
        seconds, overflow = evaluate(Evaluator.of(space, calls))
        assert (seconds, overflow) == pytest.approx(
            (estimate.iteration_seconds, sum(overflows[-1]) / limit), abs=1e-9
        )
        assert (devices > 0) == (estimate.peak_memory_bytes > limit) and seconds >= bound
    assert all(any(column) for column in zip(*overflows))


@pytest.mark.parametrize(
    "overrides, gain, gain_over_zero3, seconds",
    [
        (("cluster.nodes=3",), 1.07, 1.04, 200),
        pytest.param(("algorithm=remax", "cluster.nodes=2"), 1.2, 1.2, 200, marks=pytest.mark.slow),
        pytest.param(
            ("cluster.nodes=16", "model@actor=llama3_70b", "model@critic=llama3_8b"),
            1.01,
            1.01,
            1e-9,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_search_clearly_beats_every_baseline_and_keeps_above_its_bound(
    overrides, gain, gain_over_zero3, seconds
):
    """It starts from the baselines, so a tie would prove nothing. It stops by itself or after one round."""
    document = planned(*H100, *overrides, f"plan.seconds={seconds}")
    estimate = document.estimate
    fastest = min(baseline.iteration_seconds for baseline in document.baselines.values() if baseline.fits)
    assert estimate.lower_bound_seconds <= estimate.iteration_seconds <= fastest / gain_over_zero3
    space = space_of(*H100, *overrides, f"plan.seconds={seconds}").only(lambda options: ~options.zero3)
    without_zero3 = (best_baseline(name, space) for name in BASELINES)
    outcomes = [evaluate(Evaluator.of(space, calls)) for calls in without_zero3 if calls is not None]
    assert estimate.iteration_seconds <= min(time for time, overflow in outcomes if not overflow) / gain
    assert estimate.peak_memory_bytes <= estimate.memory_limit_bytes and document.baselines["heuristic"].fits


@pytest.mark.slow
def test_the_search_finds_the_exact_optimum_and_repeats_with_its_seed():
    space = space_of(*H100, "cluster.devices_per_node=4", "model@actor=qwen2_5_3b")
    first, second = (search(space, [], 100, seed=3)[0] for _ in range(2))
    assert space.to_plan(first) == space.to_plan(second)
    found = evaluate(Evaluator.of(space, first))[0]
    assert found == pytest.approx(solve_exactly(space, found * 1.0001))


@pytest.mark.slow
def test_the_exact_solver_agrees_with_trying_everything():
    space = space_of(*H100, "algorithm=dpo", "cluster.devices_per_node=4")
    evaluator, fastest = Evaluator.of(space, calls := new_table(CallRow, 2)), np.inf
    first, second = (
        [(row, at) for row in space.options_of(number) for at in range(0, 4, layout_of(row).size)]
        for number in (0, 1)
    )
    for (calls[0], calls[0].first_rank), (calls[1], calls[1].first_rank) in itertools.product(first, second):
        seconds, overflow = evaluate(evaluator)
        fastest = fastest if overflow else min(fastest, seconds)
    assert solve_exactly(space) == fastest < np.inf


def baseline_plan(name, *overrides):
    space = space_of(*H100, *overrides)
    return space.to_plan(best_baseline(name, space))


def test_the_heuristic_adds_stages_only_as_memory_needs():
    assert {c.layout for c in baseline_plan("heuristic", "cluster.nodes=2").values()} == {Layout(0, 2, 8, 1)}
    large = baseline_plan("heuristic", "cluster.nodes=4", "model@actor=llama3_70b", "model@critic=llama3_8b")
    assert {(c.layout.size, c.layout.tp) for c in large.values()} == {(32, 8)}
    assert large["actor_train"].layout.pp > 1 and large["critic_train"].layout.pp == 1


def test_baselines_keep_their_placements():
    plans = {name: baseline_plan(name, "cluster.nodes=4") for name in RULES}

    def meshes(name):
        plan = plans[name]
        assert plan["critic_infer"].layout == plan["critic_train"].layout
        groups = {each.layout.ranks for each in plan.values()}
        assert sorted(rank for group in groups for rank in group) == list(range(32))
        return sorted(
            sorted(name for name, each in plan.items() if each.layout.ranks == group) for group in groups
        )

    scoring = ["critic_infer", "critic_train", "reward_infer"]
    assert meshes("openrlhf") == [["actor_generate"], ["actor_train", "reference_infer"], scoring]
    assert meshes("nemo_aligner") == [["actor_generate", "actor_train", "reference_infer"], scoring]
    assert len(meshes("verl")) == len(meshes("deepspeed_chat")) == 1
    for name in ("deepspeed_chat", "openrlhf"):
        layouts = [call.layout for key, call in plans[name].items() if key != "actor_generate"]
        assert {layout.split for layout in layouts} == {Layout(zero3=True)}
    assert not any(call.layout.zero3 for call in plans["nemo_aligner"].values())


def test_the_search_sizes_the_cache_and_keeps_within_the_hosts_memory():
    overrides = *H100, "algorithm=grpo", "plan.seconds=0.5"
    free, held = planned(*overrides), planned(*overrides, "cluster.execute.memory_gb=64")
    assert free.estimate.host_memory_bytes > 64 * 2**30 >= held.estimate.host_memory_bytes
    assert free.plan["actor_generate"].cache_tokens % 256 == 0
    # The responses could fill more than fits, so the cache takes what the device has left.
    assert free.estimate.calls["actor_generate"].peak_memory_bytes > 0.9 * 75 * 2**30
    with pytest.raises(NoFit, match="processes alone.*the job gets 12 GiB"):
        check_anything_fits(experiment_of(*H100, "cluster.execute.memory_gb=12").workload, 2**40)


def test_a_given_plan_over_the_hosts_memory_gets_a_warning(capsys):
    workload = experiment_of(*H100, "cluster.execute.memory_gb=30").workload
    plan = dict.fromkeys(workload.graph.calls, CallPlan(Layout(0, 2, 4, 1), 64, offload=True))
    check_given_plan(workload, describe_plan(plan, workload, None, 76 * 2**30).estimate, 0.95)
    assert "GiB of host memory, and the job gets 30 GiB" in capsys.readouterr().err


def test_when_nothing_fits_the_call_and_the_excess_are_named():
    overrides = *H100, "model@actor=llama3_70b", "plan.seconds=0.1"
    pattern = r"\w+_train needs [\d.]+ GiB on a device, [\d.]+ GiB over"
    with pytest.raises(NoFit, match=pattern):
        check_anything_fits(experiment_of(*overrides).workload, 76 * 2**30)
    with pytest.raises(NoFit, match=pattern):
        planned(*overrides)


@pytest.mark.slow
def test_baselines_and_the_searchs_proposals_run_with_the_same_results(assets, tmp_path, device):
    overrides = [*tiny(assets), "iterations=2"]
    expected, chance = run(tmp_path / "one", overrides, device=device), random.Random(1)
    space = space_of(*overrides, "cluster=dgx_h100", "cluster.nodes=2", "cluster.devices_per_node=2")
    tables = [best_baseline(name, space) for name in BASELINES] + [search(space, [], 1)[0]]
    tables += [random_calls(space, chance) for _ in range(3)]
    for number, calls in enumerate(plan_to_json(space.to_plan(table)) for table in tables):
        folder = run(tmp_path / str(number), overrides, calls=calls, ranks=4, nodes=2, device=device)
        assert_same_run(folder, expected)


def test_with_a_measured_profile_the_simpler_of_two_close_plans_wins():
    space, settings = space_of(*H100, "cluster.nodes=3"), PlanConfig(seconds=1)
    analytic, measured = (
        make_plan(
            settings, space.workload, dataclasses.replace(space.profile, basis=basis), space.limit_bytes
        )
        for basis in ("analytic", "measured")
    )
    tables = [plan_table(space.workload, space.profile, each.plan) for each in (analytic, measured)]
    assert complications(tables[1]) < complications(tables[0])
    seconds = measured.estimate.iteration_seconds
    assert seconds <= 1.035 * analytic.estimate.iteration_seconds
    assert all(seconds <= each.iteration_seconds + 1e-9 for each in measured.baselines.values() if each.fits)
