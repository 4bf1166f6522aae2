"""What the planner charges for single responses, skipping, early scoring, a kept cache, drafts and FP8."""

import dataclasses
import functools
import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from real_hpc.core.config import PlanConfig
from real_hpc.core.errors import UserError
from real_hpc.core.files import append_lines
from real_hpc.core.lengths import Distribution
from real_hpc.core.limits import BUCKET_BYTES, KEPT_CHUNK_TOKENS
from real_hpc.core.run_folder import RunFolder
from real_hpc.data.summary import Summary
from real_hpc.generation.host_caches import HostCaches
from real_hpc.generation.vllm.drafters import Drafter
from real_hpc.launchers.preflight.lengths import take_earlier_figures
from real_hpc.launchers.preflight.unused_settings import _by_sampling
from real_hpc.parallel.layout import Layout
from real_hpc.planning.adapt import draft_watch
from real_hpc.planning.adapt.replanning import Findings
from real_hpc.planning.estimate.calls import analytic_profile
from real_hpc.planning.estimate.simulator import priced_call, simulate
from real_hpc.planning.plans.kept_room import room_bytes
from real_hpc.planning.plans.plan import CallPlan, cache_tokens, check_plan, plan_from_json, plan_to_json
from real_hpc.planning.search.planner import describe_plan, fixed_plan
from real_hpc.planning.search.search import short_search
from real_hpc.planning.search.space import build_space, price_call
from tests.support.planning import H100, experiment_of, profile_of

JOB = (*H100, "algorithm=grpo", "algorithm.kl_coef=0", "reward.function=gsm8k", "batch_size=64")
UNEVEN = "lengths.mean_response=200"
ROUNDS = UNEVEN, "rollout.round_tokens=100"
KEEP = "rollout.keep_cache=true"
VLLM = "generation.engine=vllm"
GENERATE = "actor_generate"
WEIGHTS, LAYER_WEIGHTS, CACHE_WIDTH = 8.03e9, 6.98e9, 32 * 2 * 8 * 128
CACHE_TOKENS = 100_000
PLAN = {
    GENERATE: CallPlan(Layout(0, 8), cache_tokens=CACHE_TOKENS),
    "reward_infer": CallPlan(Layout(0, 8)),
    "actor_train": CallPlan(Layout(0, 2, 4, 1), micro_batch_tokens=8192),
}


@functools.cache
def shared_experiment(*settings):
    """For tests that do not change it."""
    return experiment_of(*JOB, *settings)


def estimate_of(*settings, plan=PLAN):
    experiment = shared_experiment(*settings)
    return simulate(experiment.workload, profile_of(experiment), plan)


def generation_of(experiment, **changes):
    workload = dataclasses.replace(experiment.workload, **changes)
    return priced_call(workload, profile_of(experiment), GENERATE, PLAN[GENERATE])[0]


def with_data(experiment):
    """The experiment as a real run has it."""
    experiment.inputs.data = {"train": Summary("rows", 1000, 0, 200_000, 0, 1024)}
    return experiment.with_inputs(experiment.inputs)


@pytest.mark.parametrize("rounds, restores", [(1, False), (4, False), (4, True)])
def test_the_largest_cache_holds_what_the_runtime_assigns(rounds, restores):
    settings = "batch_size=5", "algorithm.group_size=6", "lengths.mean_prompt=500", *[KEEP] * restores
    workload = experiment_of(*JOB, *settings, f"rollout.round_tokens={1024 // rounds}").workload
    for dp, keep_groups in itertools.product((1, 2, 4, 6, 7, 40), (False, True)):
        layout = Layout(dp=dp)
        owners = Counter(
            (layout.replica_of_row(row, 5) if keep_groups else (row * 6 + member) % dp, row)
            for row, member in itertools.product(range(5), range(6))
        )
        responses, pages = Counter(), Counter()
        for (replica, _), count in owners.items():
            responses[replica] += rounds * count
            group, alone = (
                workload.paging.pages_for_group(np.arange(1, 1025), size, 1024).max() for size in (count, 1)
            )
            pages[replica] += group + (rounds - 1) * (count * alone if restores else group)
        plan = CallPlan(layout, cache_tokens=10**9, keep_groups=keep_groups)
        assert workload.decoding_responses(GENERATE, dp, keep_groups) == max(responses.values())
        assert cache_tokens(workload, GENERATE, plan) == max(pages.values()) * 256


def test_groups_stay_whole_only_where_a_long_prompt_makes_that_faster():
    def fastest(*lengths):
        experiment = experiment_of(*JOB, VLLM, *lengths)
        options = price_call(experiment.workload, profile_of(experiment), GENERATE, 75 * 2**30)
        options = options[options.dp == 8]
        return options[options.seconds.argmin()]

    limits = "context_length=8192", "generation.max_new_tokens=4096"
    assert not fastest(*limits, "max_prompt_length=100", "lengths.mean_response=1000").keep_groups
    assert fastest(*limits, "max_prompt_length=4096", "lengths.mean_response=100").keep_groups


def test_a_symmetric_plan_keeps_groups_if_asked_and_only_generation_can():
    experiment = experiment_of(*JOB, "plan=symmetric", "plan.keep_groups=true")
    plan = fixed_plan(experiment.config.plan, experiment.workload)
    assert [name for name, call in plan.items() if call.keep_groups] == [GENERATE]
    with pytest.raises(UserError, match="actor_train does not generate, so it takes no keep_groups"):
        check_plan(plan | {"actor_train": plan[GENERATE]}, experiment.workload)


def test_skipping_saves_its_share_of_the_time_and_no_memory():
    def training(*settings):
        return estimate_of(*settings).calls["actor_train"]

    whole, half = training(), training("plan.equal_share=0.5")
    assert half.seconds == pytest.approx(whole.seconds / 2, rel=0.05)
    assert half.peak_memory_bytes == whole.peak_memory_bytes
    assert 0 < training("plan.equal_share=1").seconds < whole.seconds / 10
    for nothing_to_skip in ("algorithm.entropy_coef=0.01", "rollout.drop_equal_rewards=true"):
        assert training("plan.equal_share=0.5", nothing_to_skip) == training(nothing_to_skip)


def test_early_scoring_hides_only_the_work_on_groups_that_end_early():
    def waits(reward_seconds, *settings):
        settings = f"plan.reward_seconds={reward_seconds}", "reward.workers=1", *settings
        early = estimate_of(*settings)
        late = estimate_of(*settings, "reward.score_early=false")
        return early, early.calls["reward_infer"].seconds / late.calls["reward_infer"].seconds

    assert waits(0.02, UNEVEN)[1] < 0.5
    assert waits(0.02)[1] == pytest.approx(1)  # equal lengths end together
    assert waits(0.02, UNEVEN, "rollout.round_tokens=100")[1] == 1
    # However early they start, functions that take 640 s per batch set the pace.
    assert waits(10, UNEVEN)[0].iteration_seconds > 640
    assert waits(10, UNEVEN, "rollout.staleness=1")[0].iteration_seconds == pytest.approx(640, rel=0.01)


@pytest.mark.parametrize("engine", ["builtin", "vllm"])
def test_kept_caches_take_host_memory_and_trade_prefills_for_copies(engine):
    settings = *ROUNDS, f"generation.engine={engine}"
    plan = PLAN | {GENERATE: dataclasses.replace(PLAN[GENERATE], kept_tokens=2**20)}
    freed, kept = estimate_of(*settings, plan=plan), estimate_of(*settings, KEEP, plan=plan)
    held = 8 * 2**20 * 2 * CACHE_WIDTH
    assert held < kept.host_memory_bytes - freed.host_memory_bytes < 1.08 * held
    assert kept.calls["actor_train"] == freed.calls["actor_train"]
    experiment = shared_experiment(*settings, KEEP)
    staging, plain = generation_of(experiment), generation_of(experiment, kept_cache_call=None)
    assert staging.active_bytes - plain.active_bytes == pytest.approx(3 * BUCKET_BYTES)
    assert kept.calls[GENERATE].seconds < freed.calls[GENERATE].seconds


def test_a_plan_without_room_for_the_kept_caches_says_so(capsys):
    workload = shared_experiment(*ROUNDS, VLLM, KEEP).workload
    for room, is_short in ((2**30, False), (256, True)):
        describe_plan(
            PLAN | {GENERATE: dataclasses.replace(PLAN[GENERATE], kept_tokens=room)}, workload, None, None
        )
        assert ("are prefilled again" in capsys.readouterr().err) == is_short


def test_a_restored_token_crosses_the_hosts_link_twice():
    def seconds(rate):
        experiment = shared_experiment(*ROUNDS, VLLM, KEEP)
        hardware = dataclasses.replace(experiment.config.cluster.hardware, host_gb_per_s=rate)
        profile = analytic_profile(experiment.workload, hardware, 0)
        return priced_call(experiment.workload, profile, GENERATE, PLAN[GENERATE])[0].seconds

    lengths, random = Distribution(200, 1024), np.random.RandomState(0)
    drawn = np.array([lengths.draw(random, 1) for _ in range(5000)])
    restored = 64 * sum((1024 + done) * np.mean(drawn > done) for done in range(100, 1024, 100))
    assert seconds(1) - seconds(2) == pytest.approx(2 * restored * 2 * CACHE_WIDTH * 0.5e-9, rel=0.25)


@pytest.mark.parametrize("chunks", [0, 1, 17, 100])
def test_the_room_covers_the_slabs_that_the_host_allocates(chunks):
    workload = shared_experiment("model@actor=tiny").workload
    token_bytes = workload.cache_token_bytes(GENERATE, Layout())
    caches = HostCaches(chunks * KEPT_CHUNK_TOKENS, KEPT_CHUNK_TOKENS)
    caches.memories = [torch.zeros(1, KEPT_CHUNK_TOKENS * token_bytes, dtype=torch.uint8)]
    for key in range(chunks):
        caches.keep(key, KEPT_CHUNK_TOKENS, [0])
    storages = [caches.take(key).chunks[0].untyped_storage() for key in range(chunks)]
    pinned = {each.data_ptr(): 1 << (each.nbytes() - 1).bit_length() for each in storages}
    assert sum(pinned.values()) <= room_bytes(workload, GENERATE, Layout(), chunks * KEPT_CHUNK_TOKENS)


def test_a_node_with_little_host_memory_keeps_less_and_prefills_more():
    def fitting(*settings):
        experiment = shared_experiment(*ROUNDS, VLLM, KEEP, *settings)
        workload = experiment.workload
        given = fixed_plan(PlanConfig("symmetric", tp=4), workload)
        plan, seconds = short_search(build_space(workload, profile_of(experiment), 75 * 2**30), [])
        for each in (plan, given):
            assert simulate(workload, None, each).host_memory_bytes <= workload.node_memory_bytes
        assert plan_from_json(plan_to_json(plan)) == plan and given[GENERATE].kept_tokens
        return plan[GENERATE].kept_tokens * plan[GENERATE].layout.dp, seconds

    (ample, fast), (little, slow) = fitting(), fitting("cluster.execute.memory_gb=100")
    assert little < ample / 2 and fast < slow < np.inf


def test_fp8_halves_the_bytes_of_what_it_covers():
    experiment = shared_experiment(VLLM)
    plain, weights = generation_of(experiment), generation_of(experiment, quantization="fp8")
    cache = generation_of(experiment, fp8_cache=True)
    assert plain.engine_weight_bytes - weights.engine_weight_bytes == pytest.approx(LAYER_WEIGHTS, rel=0.01)
    assert plain.engine_active_bytes - cache.engine_active_bytes == pytest.approx(
        CACHE_TOKENS * CACHE_WIDTH, rel=0.01
    )
    # Each of 1,024 steps reads the weights, and about 1,536 cached tokens for each of 64 responses.
    plan = CallPlan(Layout(0, 8), cache_tokens=10**6, keep_groups=True)
    plain, weights, cache = (
        priced_call(
            dataclasses.replace(experiment.workload, **change), profile_of(experiment), GENERATE, plan
        )[0].seconds
        for change in ({}, {"quantization": "fp8"}, {"fp8_cache": True})
    )
    assert plain - cache == pytest.approx(1024 * 64 * 1536 * CACHE_WIDTH / 3.35e12, rel=0.1)
    assert 0.7 < (plain - weights) / (1024 * LAYER_WEIGHTS / 3.35e12) < 1.1


def test_fp8_shortens_no_arithmetic_on_an_a100():
    def prefill_gain(cluster):
        experiment = experiment_of(*JOB, VLLM, f"cluster={cluster}", "generation.max_new_tokens=1")
        return generation_of(experiment).seconds / generation_of(experiment, quantization="fp8").seconds

    assert prefill_gain("dgx_a100") == pytest.approx(1, rel=0.02)
    assert 1.4 < prefill_gain("dgx_h100") < 2


def test_drafts_gain_less_than_their_accepted_tokens_and_least_where_arithmetic_binds():
    def gain(*settings):
        experiment = experiment_of(*JOB, "plan.accepted_tokens=2.8", "max_prompt_length=16", *settings)
        return generation_of(experiment, drafts=None).seconds / generation_of(experiment).seconds

    assert 2 < gain("batch_size=8") < 2.8
    assert gain("batch_size=1024", "generation.max_new_tokens=64") < 1


def test_vllm_keeps_a_count_for_each_row_and_token_on_the_device_and_the_host():
    few, many = (generation_of(experiment_of(*JOB, VLLM, f"batch_size={size}")) for size in (64, 128))
    table = 64 * 128256 * 4  # Each of eight replicas gets 64 more responses.
    assert many.engine_weight_bytes - few.engine_weight_bytes == table
    assert many.engine_host_bytes - few.engine_host_bytes == table


def test_a_named_drafter_takes_its_weights_and_cache():
    experiment = experiment_of(*JOB, VLLM)
    plain = generation_of(experiment)
    experiment.config.generation.drafter = "folder"
    experiment.inputs.drafter = Drafter("draft_model", parameters=10**9, layers=16, cache_width=16384)
    drafted = generation_of(with_data(experiment))
    assert drafted.engine_weight_bytes - plain.engine_weight_bytes == 2e9
    assert drafted.engine_active_bytes - plain.engine_active_bytes >= 2 * 16384 * CACHE_TOKENS


def test_only_a_plan_assumes_a_drafter_and_its_drafts_can_give_the_accepted_tokens():
    experiment = experiment_of(*JOB, "plan.accepted_tokens=4.5")
    assert (experiment.workload.engine, *experiment.workload.drafts[:2]) == ("vllm", 4, 4.5)
    assert with_data(experiment).workload.drafts is None
    assert any("plan.accepted_tokens" in keys for keys, _ in _by_sampling(experiment))
    with pytest.raises(UserError, match="more than the 4 that a decode step can give"):
        experiment_of(*JOB, "plan.accepted_tokens=4.5", "generation.drafter=ngram")
    with pytest.raises(UserError, match="must be at least 1"):
        experiment_of(*JOB, "plan.accepted_tokens=0.8")


def test_an_earlier_runs_figures_yield_to_settings_and_those_to_measurements(tmp_path):
    lines = [{"tokens": 100, "trained_tokens": trained, "accepted_tokens": 2.0} for trained in (50, 70)]
    append_lines(RunFolder(tmp_path).metrics, [{"iteration": at} | line for at, line in enumerate(lines, 1)])

    def figures(*settings, **measured):
        experiment = experiment_of(*JOB, VLLM, *settings)
        experiment.config.lengths.from_run = str(tmp_path)
        take_earlier_figures(experiment.config, experiment.inputs)
        workload = Findings(**measured).applied_to(experiment).workload
        return workload.equal_share, workload.drafts.accepted

    given = "plan.equal_share=0", "plan.accepted_tokens=3"
    assert figures() == pytest.approx((0.4, 2))
    assert figures(*given) == (0, 3)
    assert figures(*given, equal_share=0.1, accepted_tokens=1.5) == (0.1, 1.5)


def test_a_run_without_a_profile_warns_once_when_its_drafts_stop_paying(capsys):
    experiment = with_data(experiment_of(*JOB, VLLM, "generation.drafter=ngram", "plan=symmetric"))
    experiment.config.cluster.hardware = None
    watch = draft_watch.DraftWatch(experiment, PLAN)
    warnings = []
    for metrics in ({}, {"accepted_tokens": 2.5}, {"accepted_tokens": 1.02}, {"accepted_tokens": 1.01}):
        watch.observe(metrics | {"response_length": 500})
        warnings.append(capsys.readouterr().err)
    assert [bool(text) for text in warnings] == [False, False, True, False]
    assert "gives 1.02 tokens" in warnings[2] and "generation.drafter=null" in warnings[2]
