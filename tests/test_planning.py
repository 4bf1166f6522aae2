"""The estimator and the search, on analytic profiles."""

import dataclasses
import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest

from benchmarks.exact import solve_exactly
from real_hpc.errors import UserError
from real_hpc.estimate.calls import analytic_profile
from real_hpc.estimate.profile import Curve
from real_hpc.estimate.simulator import estimate_memory, simulate
from real_hpc.launchers.compose import compose_points
from real_hpc.launchers.plan_only import experiment_to_plan
from real_hpc.plans.plan import CallPlan, cache_tokens, check_plan, plan_to_json, read_plan
from real_hpc.plans.steps import iteration_steps
from real_hpc.plans.workload import Lengths
from real_hpc.profiling.timing import never_falling
from real_hpc.run_folder import RunFolder
from real_hpc.search.baselines import BASELINES, best_baseline
from real_hpc.search.bounds import lower_bound
from real_hpc.search.fast_cost import evaluate, new_scratch
from real_hpc.search.feasibility import NoFit, check_anything_fits, check_given_plan
from real_hpc.search.planner import make_plan
from real_hpc.search.search import search
from real_hpc.search.space import SIZE, build_space, to_plan
from tests.runs import assert_same_run, call, run, tiny

H100 = ("cluster=dgx_h100", "model@actor=llama3_8b", "batch_size=512", "context_length=2048")


@functools.cache
def problem(*overrides):
    experiment = experiment_to_plan(compose_points(list(overrides))[0].config, RunFolder("unused"))
    profile = analytic_profile(experiment.workload, experiment.config.cluster.hardware, 80 * 2**30)
    return experiment, profile, build_space(experiment.workload, profile, experiment.memory_limit_bytes())


def random_choice(workload, space, chance):
    choice = []
    for number, (start, stop) in enumerate(space.starts[:, [0, -1]]):
        row = chance.randrange(start, stop)
        size = space.rows[row, SIZE]
        first = chance.choice(
            [first for first in range(workload.world_size - size + 1) if workload.is_mesh(first, size)]
        )
        # Equal layouts drop steps, and chance alone would seldom give them.
        if choice and chance.random() < 0.4:
            other, other_first = chance.choice(choice)
            if alike := [
                each
                for each in range(*space.starts[number, [0, -1]])
                if (space.rows[each, :4] == space.rows[other, :4]).all()
            ]:
                row, first = chance.choice(alike), other_first
        choice.append((row, first))
    return np.array(choice)


@pytest.mark.parametrize(
    "overrides",
    [
        ("cluster.nodes=3",),
        ("algorithm=remax", "cluster.nodes=2"),
        ("algorithm=remax", "reward.function=gsm8k"),
        ("algorithm=dpo",),
    ],
)
def test_the_fast_cost_is_the_price_of_the_compiled_steps(overrides):
    experiment, profile, space = problem(*H100, *overrides)
    workload, chance, bound = experiment.workload, random.Random(0), lower_bound(experiment.workload, space)
    for _ in range(100):
        choice = random_choice(workload, space, chance)
        plan = to_plan(workload, space, choice)
        check_plan(plan, workload)
        seconds, peak, _ = evaluate(space, choice, new_scratch(space))
        estimate = simulate(workload, profile, plan)
        assert (seconds, peak) == pytest.approx(
            (estimate.iteration_seconds, estimate.memory.peak.max()), rel=1e-9
        )
        assert seconds >= bound


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("cluster.nodes=4", "model@actor=llama3_70b", "model@critic=llama3_8b"),
        ("algorithm=grpo", "cluster.nodes=2"),
    ],
)
def test_the_search_beats_every_baseline_and_keeps_above_its_bound(overrides):
    experiment, profile, space = problem(*H100, *overrides, "plan.seconds=1")
    document = make_plan(experiment.config.plan, experiment.workload, profile, space.limit_bytes)
    estimate = document["estimate"]
    fitting = [
        baseline["iteration_seconds"] for baseline in document["baselines"].values() if baseline["fits"]
    ]
    assert estimate["lower_bound_seconds"] <= estimate["iteration_seconds"] <= min(fitting) * (1 + 1e-9)
    assert estimate["peak_memory_bytes"] <= space.limit_bytes and document["baselines"]["heuristic"]["fits"]


def test_the_search_finds_the_exact_optimum_and_repeats_with_its_seed():
    experiment, _, space = problem(*H100, "cluster.devices_per_node=4", "model@actor=qwen2_5_3b")
    first, second = (search(space, [], 100, seed=3).choice for _ in range(2))
    assert (first == second).all()
    found = evaluate(space, first, new_scratch(space))[0]
    assert found == pytest.approx(solve_exactly(experiment.workload, space, found * 1.0001)[1])


def test_the_exact_solver_agrees_with_trying_everything():
    experiment, _, space = problem(*H100, "algorithm=dpo", "cluster.devices_per_node=4")
    workload, scratch = experiment.workload, new_scratch(space)
    first, second = (
        [(row, at) for row in range(*ends) for at in range(0, 4, space.rows[row, SIZE])]
        for ends in space.starts[:, [0, -1]]
    )
    priced = [evaluate(space, np.array([a, b]), scratch) for a in first for b in second]
    assert solve_exactly(workload, space)[1] == min(seconds for seconds, _, excess in priced if not excess)


def baseline_plan(name, *overrides):
    experiment, _, space = problem(*H100, *overrides)
    return to_plan(experiment.workload, space, best_baseline(name, experiment.workload, space))


def test_the_heuristic_adds_stages_only_as_memory_needs():
    assert {
        (c.first_rank, c.dp, c.tp, c.pp) for c in baseline_plan("heuristic", "cluster.nodes=2").values()
    } == {(0, 2, 8, 1)}
    large = baseline_plan("heuristic", "cluster.nodes=4", "model@actor=llama3_70b", "model@critic=llama3_8b")
    assert {(c.layout.size, c.tp) for c in large.values()} == {(32, 8)}
    assert large["actor_train"].pp > 1 and large["critic_train"].pp == 1


def test_baselines_keep_their_placements():
    def meshes(name):
        plan = baseline_plan(name, "cluster.nodes=4")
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


def test_costs_follow_what_they_should():
    experiment, profile, _ = problem(*H100, "cluster.nodes=2")
    workload = experiment.workload
    plan = dict.fromkeys(workload.graph.calls, CallPlan(0, 1, 4, 1, 32))

    def reallocation(first_rank):
        timeline = simulate(
            workload, profile, plan | {"actor_generate": CallPlan(first_rank, 4, 1, 1)}
        ).timeline
        return sum(end - start for step, start, end in timeline if step.kind == "reallocate")

    assert 0 < reallocation(0) < reallocation(4) < reallocation(8)
    assert {step.kind for step in iteration_steps(workload, plan)} == {"call"}
    full = simulate(workload, profile, plan).call_seconds
    early_ends = simulate(
        dataclasses.replace(workload, lengths=Lengths(1024, 100, 1024, 1024)), profile, plan
    ).call_seconds
    assert all(early_ends[name] < full[name] for name in plan)
    offloaded = {name: dataclasses.replace(each, offload=True) for name, each in plan.items()}
    assert estimate_memory(workload, offloaded).peak.max() < estimate_memory(workload, plan).peak.max()


def test_the_search_sizes_the_cache_and_keeps_within_the_hosts_memory():
    def planned(*overrides):
        experiment, profile, space = problem(*H100, "algorithm=grpo", "plan.seconds=0.5", *overrides)
        return make_plan(experiment.config.plan, experiment.workload, profile, space.limit_bytes)

    free, held = planned(), planned("cluster.execute.memory_gb=64")
    assert free["estimate"]["host_memory_bytes"] > 64 * 2**30 >= held["estimate"]["host_memory_bytes"]
    assert free["calls"]["actor_generate"]["cache_tokens"] % 256 == 0
    # The responses could fill more than fits, so the cache takes what the device has left.
    assert free["estimate"]["calls"]["actor_generate"]["peak_memory_bytes"] > 0.9 * 75 * 2**30
    with pytest.raises(NoFit, match="processes alone.*cluster.execute.memory_gb"):
        check_anything_fits(problem(*H100, "cluster.execute.memory_gb=12")[0].workload, 2**40)


def test_the_search_and_the_simulator_agree_on_host_memory():
    experiment, _, space = problem(*H100, "cluster.nodes=3")
    chance, roomy = random.Random(0), space._replace(limit_bytes=1e15, node_memory_bytes=0.0)
    for choice in (random_choice(experiment.workload, space, chance) for _ in range(50)):
        host = estimate_memory(experiment.workload, to_plan(experiment.workload, space, choice)).host
        assert 8 * evaluate(roomy, choice, new_scratch(space))[2] == pytest.approx(host)


def test_a_plan_without_cache_tokens_caches_no_more_than_its_micro_batches_hold(capsys):
    """Whole pages for each response would take 70% more here, and a stored plan would not fit."""
    overrides = "max_prompt_length=30", "generation.max_new_tokens=256", "cluster.execute.memory_gb=30"
    experiment, _, space = problem(*H100, "algorithm=grpo", *overrides)
    for micro_batches in (1, 4):
        tokens = cache_tokens(
            experiment.workload, "actor_generate", CallPlan(0, 8, micro_batches=micro_batches)
        )
        assert 0 <= tokens - 64 * 8 * 286 // micro_batches < 256
    plan = dict.fromkeys(experiment.workload.graph.calls, CallPlan(0, 2, 4, 1, 64, offload=True))
    check_given_plan(experiment.workload, plan, space.limit_bytes, 0.95)
    assert "GiB of host memory, and the job gets 30 GiB" in capsys.readouterr().err


def test_a_cache_of_one_response_gives_the_same_run(assets, tmp_path):
    overrides = [*tiny(assets, "grpo"), "algorithm.group_size=3"]
    tight = run(tmp_path / "tight", [*overrides, "plan.cache_tokens=17", "plan.pp=2"], ranks=2)
    assert json.loads(tight.plan.read_text())["calls"]["actor_generate"]["cache_tokens"] == 17
    assert_same_run(tight, run(tmp_path / "roomy", overrides))


def test_a_curve_interpolates_and_extrapolates():
    assert Curve([2, 4], [1, 3])([1, 3, 8]).tolist() == [1, 2, 6]
    assert Curve([2, 4], [1, 4], power=2)(8) == 16


def test_a_fixed_cost_is_not_multiplied_past_the_last_point():
    """If it were, the search would see no price in more micro-batches."""
    curve = Curve([8, 64, 256], [30 + 8, 30 + 64, 30 + 256])
    assert curve(2048) == pytest.approx(30 + 2048, rel=0.01) and curve(2048) < 2 * curve(1024)


def test_a_disturbed_point_does_not_make_a_curve_fall():
    assert never_falling([1, 1, 9, 2, 2, 4, 8]) == [1, 1, 2, 2, 2, 4, 8]


def test_when_nothing_fits_the_call_the_excess_and_the_remedy_are_named():
    experiment, profile, space = problem(*H100, "model@actor=llama3_70b", "plan.seconds=0.1")
    pattern = r"\w+_train needs [\d.]+ GiB on a device, [\d.]+ GiB over .* more cluster.nodes"
    with pytest.raises(NoFit, match=pattern):
        check_anything_fits(experiment.workload, space.limit_bytes)
    with pytest.raises(NoFit, match=pattern):
        make_plan(experiment.config.plan, experiment.workload, profile, space.limit_bytes)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"actor_train": call(tp=16)}, "uses ranks 0 to 15, but the cluster has 8"),
        ({"actor_train": call(tp=8)}, "tp=8 does not divide the model's 4 KV heads"),
        ({"actor_train": {"microbatches": 2}}, "Did you mean micro_batches"),
        ({"actor_train": call(dp=0)}, "dp must be a whole number from 1"),
        ({"actor_train": call(cache_tokens=4096)}, "does not generate"),
        ({"actor_generate": call(cache_tokens=1700)}, "cannot hold the longest prompt .* raise it to 2048"),
        ({"actor_generate": call(cache_tokens="lots")}, "cache_tokens must be a whole number from 1"),
        ({"actor_trian": call()}, "no call actor_trian"),
    ],
)
def test_a_bad_plan_file_is_refused(change, message):
    workload = problem(*H100, "model@actor=qwen2_5_7b")[0].workload
    Path("plan.json").write_text(
        json.dumps({"format": 1, "calls": dict.fromkeys(workload.graph.calls, call()) | change})
    )
    with pytest.raises(UserError, match=message):
        read_plan(Path("plan.json"), workload)


def test_baselines_and_the_searchs_proposals_run_with_the_same_results(assets, tmp_path, device):
    overrides = [*tiny(assets), "iterations=2"]
    expected = run(tmp_path / "one", overrides, device=device)
    experiment, _, space = problem(
        *overrides, "cluster=dgx_h100", "cluster.nodes=2", "cluster.devices_per_node=2"
    )
    workload, chance = experiment.workload, random.Random(1)
    choices = [best_baseline(name, workload, space) for name in BASELINES] + [search(space, [], 1).choice]
    for number, choice in enumerate(choices + [random_choice(workload, space, chance) for _ in range(3)]):
        calls = plan_to_json(to_plan(workload, space, choice))
        assert_same_run(
            run(tmp_path / str(number), overrides, calls=calls, ranks=4, nodes=2, device=device), expected
        )
