"""vLLM serves Qwen3.5, whose recurrent states lie in the pages of its cache."""

import dataclasses
import json

import pytest

from real_hpc.backend.traits import CPU
from real_hpc.generation.interface import Capacity, Request, run_requests
from real_hpc.planning.plans.vllm_pages import vllm_pages
from tests.support.engines import SETTINGS, errors, run_to_end
from tests.support.models import load_reference, save_model
from tests.vllm.serving import serve, swap_weights
from tests.vllm.test_experts import assert_follows, update_without, with_replies

pytestmark = pytest.mark.vllm
SHORT = dataclasses.replace(SETTINGS, max_new_tokens=6)
PAST_A_PAGE = tuple(3 + number % 50 for number in range(70))
SHOW_THE_CACHE = """
import json
from vllm.v1.core.sched.scheduler import Scheduler

seen = dict(hits=0, preemptions=0)

def schedule(scheduler, *arguments, schedule=Scheduler.schedule):
    step = schedule(scheduler, *arguments)
    seen["hits"] += sum(request.num_computed_tokens > 0 for request in step.scheduled_new_reqs)
    seen["preemptions"] += len(step.preempted_req_ids)
    seen["page_tokens"] = scheduler.block_size
    seen["pages"] = scheduler.kv_cache_config.num_blocks
    seen["tables"] = len(scheduler.kv_cache_config.kv_cache_groups)
    with open({path!r}, "w") as file:
        json.dump(seen, file)
    return step

Scheduler.schedule = schedule
"""


def _dense(engine, stage, folder, other):
    for version in (folder, other):
        engine.sleep()
        swap_weights(engine, stage, version)
        model = load_reference(version)
        # The second request starts from the first one's state at the end of a page.
        for key in range(2):
            [output] = run_requests(engine, [Request(PAST_A_PAGE, key)], SHORT)
            assert errors(model, output, PAST_A_PAGE).max() < 1e-4
    # These begin a page while they decode. The update preempts them, so their states are computed again.
    prompts = [(key + 3, *PAST_A_PAGE[:60]) for key in range(3)]
    for key, prompt in enumerate(prompts):
        engine.submit(key, Request(prompt, key), SHORT)
    assert not engine.step()
    engine.update_weights(stage)
    for key, output in run_to_end(engine).items():
        assert errors(model, output, prompts[key]).max() < 1e-4
    assert "A_log" in update_without(engine, stage, "0.linear_attn.A_log")
    return vllm_pages(stage.shape, stage.layout, CPU.vllm_paging, 4, 4)


def test_states_survive_the_prefix_cache_and_preemption_in_the_planned_pages(forked_python, tmp_path):
    first, second = (save_model(tmp_path / str(seed), "qwen3_5", seed=seed) for seed in range(2))
    python = forked_python(SHOW_THE_CACHE.format(path=str(tmp_path / "cache")))
    capacity = Capacity(cache_tokens=1024, rows=8, sequence_tokens=80)
    pages = serve(_dense, python, first, second, capacity=capacity)
    seen = json.loads((tmp_path / "cache").read_text())
    assert seen["hits"] and seen["preemptions"]
    assert seen["page_tokens"] == pages.page_tokens
    assert seen["pages"] * pages.page_tokens == 1024 + pages.spare_tokens
    assert pages.state_tokens == 2 * (seen["tables"] - 1) * pages.page_tokens


def _with_experts(engine, stage, folder):
    """The cache is the least that a plan may give, and a response begins a page in it."""
    model = load_reference(folder)
    request = Request(PAST_A_PAGE[:58], 0, routes_from=0)
    assert_follows(model, request, with_replies(engine, request, [[5, 6, 7]]))
    for key in range(2):
        request = Request(PAST_A_PAGE, key, routes_from=0)
        assert_follows(model, request, *run_requests(engine, [request], SHORT))


def test_experts_beside_a_delta_net_under_tp(python, tmp_path):
    sizes = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_key_value_heads": 1}
    model = save_model(tmp_path / "model", "qwen3_5_moe_text", **sizes)
    serve(_with_experts, python, model, tp=2, capacity=Capacity(1, 8, 98, reports_routes=True))
