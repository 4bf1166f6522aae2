"""Plans that users write."""

import json
from pathlib import Path

import pytest

from real_hpc.core.errors import UserError
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.plan import CallPlan, cache_tokens, read_plan
from tests.support.planning import H100, experiment_of
from tests.support.runs import call


@pytest.mark.parametrize(
    "change, message",
    [
        ({"actor_train": call(tp=16)}, "uses ranks 0 to 15, but the cluster has 8"),
        ({"actor_train": call(tp=8)}, "tp=8 does not divide the model's 28 attention heads"),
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


def test_a_plan_without_cache_tokens_caches_no_more_than_its_micro_batches_hold():
    """Whole pages for each response would take 70% more here, and a stored plan would not fit."""
    workload = experiment_of(
        *H100, "algorithm=grpo", "max_prompt_length=30", "generation.max_new_tokens=256"
    ).workload
    for micro_batches in (1, 4):
        tokens = cache_tokens(workload, "actor_generate", CallPlan(Layout(0, 8), micro_batches))
        assert 0 <= tokens - 64 * 8 * 286 // micro_batches < 256
