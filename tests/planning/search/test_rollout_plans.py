"""The planner with a rollout queue."""

import re
from pathlib import Path

import numpy as np
import pytest

from real_hpc.backend.traits import CUDA
from real_hpc.core.lengths import Lengths
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.decoding import decode_load
from real_hpc.planning.estimate.simulator import simulate
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.plans.plan import CallPlan
from tests.support.planning import H100, experiment_of, planned, space_of
from tests.support.runs import in_process

LONG_TAIL = """algorithm=grpo model@actor=qwen2_5_7b reward.function=gsm8k cluster=dgx_h100 cluster.nodes=2
    context_length=8392 max_prompt_length=200 generation.max_new_tokens=8192 lengths.mean_response=1600"""
BUILTIN = "generation.engine=builtin"


def gain_rows(text):
    """Each setting's state and gain, from the table with which `plan` ends."""
    rows = re.findall(r"^ *(\S.*?) +(on|off) +[\d.]+ +[\d.]+ +([\d.]+)x", text, re.M)
    return {name: (state, float(gain)) for name, state, gain in rows}


def test_with_staleness_a_split_plan_takes_as_long_as_its_slower_side_and_the_weight_update():
    halves = CallPlan(Layout(0, 4)), CallPlan(Layout(4, 1, 4))
    seconds = {}
    for staleness in (0, 1):
        space = space_of(*H100, "algorithm=grpo", f"rollout.staleness={staleness}")
        plan = dict.fromkeys(space.workload.graph.calls, halves[1]) | {"actor_generate": halves[0]}
        estimate = simulate(space.workload, space.profile, plan)
        seconds[staleness] = estimate.iteration_seconds
    generating, *others = (call.seconds for call in estimate.calls.values())
    update = next(step.end - step.start for step in estimate.timeline if step.kind == "reallocate")
    assert update > 0 and seconds[1] == pytest.approx(update + max(generating, sum(others)), rel=0.01)
    assert seconds[0] == pytest.approx(update + generating + sum(others), rel=0.01)


def test_the_work_of_rounds_is_that_of_drawn_lengths():
    lengths, random = Lengths(200, 3000, 200, 16384), np.random.RandomState(0)
    drawn = np.array([lengths.responses.draw(random, 1) for _ in range(20000)]).ravel()
    # A response that has `done` tokens and wants more is prefilled again, with its prompt.
    again = sum((200 + done) * np.mean(drawn > done) for done in (4096, 8192, 12288))
    load = decode_load(lengths, 64, 1, 1, CUDA.paging, 10**9, round_tokens=4096)
    assert load.steps == 4096 and load.prefilled_again == pytest.approx(64 * again, rel=0.1)
    assert load.steps * load.rows == pytest.approx(64 * drawn.mean(), rel=0.03)


@pytest.mark.slow
def test_plan_splits_the_cluster_and_shows_what_each_setting_gains(capsys):
    in_process("plan", *LONG_TAIL.split(), "rollout.staleness=1", "plan.seconds=1", BUILTIN, "run_dir=run")
    document, text = PlanDocument.read(Path("run/plan.json")), capsys.readouterr().out
    sampler, trainer = (set(document.plan[name].layout.ranks) for name in ("actor_generate", "actor_train"))
    own, baselines = document.estimate.iteration_seconds, document.baselines
    assert not sampler & trainer and document.estimate.lower_bound_seconds <= own
    assert (
        own <= baselines["even_split"].iteration_seconds and own < baselines["verl"].iteration_seconds / 1.05
    )
    rows = gain_rows(text)
    assert rows["rollout.staleness=1"][0] == "on" and rows["rollout.staleness=1"][1] > 1
    assert rows["rollout.drop_equal_rewards=true, of 30% of the groups"][1] < 1
    assert [name.count("keep_cache") for name in rows if "round_tokens" in name] == [0, 1]
    assert max(gain for name, (_, gain) in rows.items() if "round_tokens" in name) > 1
    assert rows["generation.engine=vllm"][1] > 1 and len(rows) == 7


@pytest.mark.slow
def test_the_fastest_overrides_give_their_time_when_pasted_and_the_drafter_is_asked_for(capsys):
    known = "algorithm.kl_coef=0 plan.equal_share=0.3 plan.accepted_tokens=2.8 plan.seconds=0.1 batch_size=64"
    job = f"{LONG_TAIL} {known}".split()
    in_process("plan", *job, "run_dir=run")
    text = capsys.readouterr().out
    ending = text[text.index("setting, simulated") :]
    assert max(len(line) for line in ending[: ending.index("add:")].splitlines()) <= 100
    rows = gain_rows(text)
    assert (
        rows["algorithm.skip_zero_advantages=true"][1]
        > 1
        < rows["generation.drafter, at 2.8 tokens per step"][1]
    )
    assert "must still supply a drafter" in ending
    seconds, overrides = re.search(r"simulated: ([\d.]+) s.*add:\n(.*)", ending).groups()
    assert float(seconds) < PlanDocument.read(Path("run/plan.json")).estimate.iteration_seconds / 1.2
    pasted = planned(*job, *overrides.split()).estimate.iteration_seconds
    assert pasted == pytest.approx(float(seconds), rel=0.03)


@pytest.mark.slow
def test_a_delta_net_is_offered_neither_drafts_nor_a_kept_cache(capsys):
    job = [*LONG_TAIL.split(), "model@actor=qwen3_5_9b", "cluster.nodes=1", "plan.seconds=0.01"]
    in_process("plan", *job, "run_dir=run")
    text = capsys.readouterr().out
    assert "rollout.round_tokens" in text and "keep_cache" not in text and "drafter" not in text


def test_dapo_is_the_published_recipe():
    experiment = experiment_of(
        *H100, "algorithm=dapo", "context_length=22528", "generation.max_new_tokens=20480"
    )
    settings = experiment.config.algorithm
    assert (settings.clip, settings.clip_high, settings.loss_mean, settings.kl_coef) == (
        0.2,
        0.28,
        "token",
        0,
    )
    assert experiment.overlong_tokens == 4096 and experiment.workload.rollout.drops_groups
