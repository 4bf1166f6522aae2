"""Plans that users write."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest

from real_hpc.core.errors import UserError
from real_hpc.core.run_folder import RunFolder
from real_hpc.jobs.execute import export_variables
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.document import GraphOutline, PlanDocument
from real_hpc.planning.plans.plan import (
    CallPlan,
    cache_tokens,
    check_plan,
    plan_from_json,
    plan_to_json,
    read_plan,
)
from real_hpc.planning.search.planner import fixed_plan
from tests.support.planning import EXPERTS, H100, experiment_of
from tests.support.runs import call


@pytest.mark.parametrize(
    "change, message",
    [
        ({"actor_train": call(tp=16)}, "uses ranks 0 to 15, but the cluster has 8"),
        ({"actor_train": call(tp=3)}, "tp=3 does not divide the model's 4 KV heads"),
        ({"actor_train": call(tp=8)}, "tp=8 does not divide the model's 28 attention heads"),
        ({"actor_train": call(dp=2, ep=2)}, "ep=2 needs a model with experts"),
        ({"actor_train": call(dp=8, cp=2)}, "uses ranks 0 to 15"),
        ({"actor_train": call(zero3=1)}, "zero3 must be true or false"),
        ({"actor_generate": call(cp=2)}, "generates, so it takes no cp"),
        ({"actor_generate": call(dp=2, zero3=True)}, "generates, so it takes no zero3"),
        ({"actor_train": {"microbatches": 2}}, "Did you mean micro_batches"),
        ({"actor_train": call(dp=0)}, "dp must be a whole number from 1"),
        ({"actor_train": call(cache_tokens=4096)}, "does not generate"),
        ({"actor_generate": call(cache_tokens=1700)}, "cannot hold the longest prompt .* raise it to 2048"),
        ({"actor_generate": call(cache_tokens="lots")}, "cache_tokens must be a whole number from 1"),
        ({"actor_trian": call()}, "no call actor_trian"),
    ],
)
def test_a_bad_plan_file_is_refused(change, message):
    workload = experiment_of(*H100, "model@actor=qwen2_5_7b").workload
    Path("plan.json").write_text(
        json.dumps({"format": 1, "calls": dict.fromkeys(workload.graph.calls, call()) | change})
    )
    with pytest.raises(UserError, match=message):
        read_plan(Path("plan.json"), workload)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"actor_train": call(dp=6, ep=3)}, "ep=3 does not divide the model's 128 experts"),
        ({"actor_train": call(dp=2, pp=2, ep=4)}, "ep=4 does not divide a stage's 2 ranks"),
        ({"actor_generate": call(dp=2, tp=2, ep=4)}, "ep=4 must divide tp=2"),
    ],
)
def test_an_ep_that_does_not_suit_its_call_is_refused(change, message):
    workload = experiment_of(*H100, *EXPERTS, "algorithm=grpo", "reward.function=gsm8k").workload
    with pytest.raises(UserError, match=message):
        check_plan(plan_from_json(dict.fromkeys(workload.graph.calls, call()) | change), workload)


def test_a_symmetric_plan_gives_each_axis_to_the_calls_that_can_use_it():
    settings = "plan=symmetric plan.tp=2 plan.cp=2 plan.zero3=true algorithm=grpo reward.function=gsm8k"
    experiment = experiment_of(*H100, *settings.split())
    plan = fixed_plan(experiment.config.plan, experiment.workload)
    assert {name: call.layout for name, call in plan.items()} == {
        "actor_generate": Layout(dp=4, tp=2),
        "reward_infer": Layout(dp=8),
        "reference_infer": Layout(dp=2, tp=2, cp=2, zero3=True),
        "actor_train": Layout(dp=2, tp=2, cp=2, zero3=True),
    }
    stored = plan_to_json(plan)
    assert plan_from_json(stored) == plan
    assert not {"cp", "ep", "zero3"} & stored["actor_generate"].keys()


def test_a_plan_without_cache_tokens_caches_no_more_than_its_micro_batches_hold():
    """Whole pages for each response would take 70% more here, and a stored plan would not fit."""
    workload = experiment_of(
        *H100, "algorithm=grpo", "max_prompt_length=30", "generation.max_new_tokens=256"
    ).workload
    for micro_batches in (1, 4):
        tokens = cache_tokens(workload, "actor_generate", CallPlan(Layout(0, 8), micro_batches))
        assert 0 <= tokens - 64 * 8 * 286 // micro_batches < 256


@pytest.mark.parametrize(
    "training, given, queues",
    [
        (Layout(tp=2), None, "1"),
        (Layout(dp=2), None, "8"),
        (Layout(dp=2, tp=2, zero3=True), None, "8"),
        (Layout(dp=2, zero3=True), "32", "32"),
        (None, None, "1"),
    ],
)
def test_kernels_share_one_queue_only_to_train_with_tp_and_without_zero3(training, given, queues, tmp_path):
    folder = RunFolder(tmp_path)
    if training:
        layouts = {"generate": Layout(tp=2), "infer": Layout(dp=2, zero3=True), "train": training}
        graph = GraphOutline([], {}, [["train", "generate"], ["train", "train"]])
        PlanDocument({name: CallPlan(each) for name, each in layouts.items()}, graph=graph).write(folder.plan)
    with patch.dict(os.environ, {"CUDA_DEVICE_MAX_CONNECTIONS": given} if given else {}, clear=True):
        export_variables(folder)
        assert os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] == queues
        assert os.environ["NCCL_RUNTIME_CONNECT"] == "0"
