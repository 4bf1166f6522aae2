"""Whole runs through vLLM give the tokens and weights of plain torch, which draws vLLM's noise itself."""

import pytest

from real_hpc.core.files import read_json, read_lines
from real_hpc.core.run_folder import RunFolder
from real_hpc.launchers.resume import prepare_resume
from tests.algorithms.test_lora import assert_matches_peft, plain_with_peft
from tests.rollout.tools.test_training import QUEUE, TIMES, assert_matches
from tests.support.models import save_adapter, save_model
from tests.support.plain import Plain, assert_matches_plain
from tests.support.plain_agents import PlainAgents, assert_matches_plain_agent, with_agent
from tests.support.plain_replay import PlainReplay
from tests.support.plain_tools import PlainToolQueue, PlainTools, save_tool_assets, with_tools
from tests.support.runs import (
    PPO_CALLS,
    assert_same_run,
    call,
    finish,
    in_process,
    metrics_of,
    run,
    stopped_copy,
    tiny,
    write_plan,
)

pytestmark = pytest.mark.vllm
GRPO = ["algorithm.group_size=3", "algorithm.kl_coef=0.1", "generation.temperature=0.8"]
# The ranks, and the layouts of generation and of all other calls.
PLANS = {
    "dp=2": (2, call(dp=2), call(dp=2)),
    "tp=2": (2, call(tp=2), call(pp=2, offload=True)),
    "two of four ranks": (4, call(2, tp=2), call(dp=2, tp=2)),
}


def calls_of(algorithm, generation, others):
    names = [name for name in PPO_CALLS if algorithm == "ppo" or "critic" not in name]
    return dict.fromkeys(names, others) | {"actor_generate": generation}


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("algorithm, settings", [("grpo", GRPO), ("ppo", ["generation.top_k=5"])])
def test_it_matches_plain_torch_under_any_plan(algorithm, settings, plan, assets, with_vllm, tmp_path):
    ranks, *layouts = PLANS[plan]
    overrides = [*tiny(assets, algorithm), *settings, *with_vllm]
    folder = run(tmp_path / "run", overrides, calls=calls_of(algorithm, *layouts), ranks=ranks)
    assert_matches_plain(folder, Plain(assets, folder.read_config()).run())
    assert metrics_of(folder, "logprob_gap") == pytest.approx([0] * 3, abs=1e-4)


def test_two_generate_calls_share_one_engine(assets, with_vllm, tmp_path):
    folder = run(tmp_path / "run", [*tiny(assets, "remax"), "algorithm.kl_coef=0.1", *with_vllm])
    assert_matches_plain(folder, Plain(assets, folder.read_config()).run())


def test_its_routes_are_replayed_through_rounds_with_kept_caches(assets, with_vllm, tmp_path):
    """The plan gives generation no ep."""
    actor = save_model(tmp_path / "actor", "qwen3_moe", fused=True)
    overrides = [*tiny(assets, "grpo"), *GRPO, f"actor.path={actor}", "batch_size=3", *with_vllm]
    overrides += ["rollout.staleness=1", "rollout.round_tokens=4", "rollout.keep_cache=true"]
    calls = calls_of("grpo", call(tp=2), call(dp=2, ep=2)) | {"actor_infer": call(tp=2, ep=2)}
    calls["reward_infer"] = call()
    folder = run(tmp_path / "run", overrides, calls=calls, ranks=2)
    assert_matches_plain(folder, PlainReplay(assets, folder.read_config()).run())


def test_a_delta_net_trains_through_vllm_by_default(assets, python, tmp_path):
    actor = save_model(tmp_path / "actor", "qwen3_5_text", num_hidden_layers=3)
    overrides = [*tiny(assets, "grpo"), *GRPO, f"actor.path={actor}", f"generation.python={python}"]
    folder = run(
        tmp_path / "run", [*overrides, "batch_size=2", "iterations=2", "generation.max_new_tokens=4"]
    )
    assert_matches_plain(folder, Plain(assets, folder.read_config()).run())


def test_lora_matches_peft(assets, with_vllm, tmp_path):
    adapter = save_adapter(tmp_path / "start", assets / "actor")
    overrides = [*tiny(assets, "grpo"), *GRPO, f"lora.path={adapter}", "iterations=2", *with_vllm]
    overrides += ["batch_size=2", "generation.max_new_tokens=4"]  # its LoRA kernels are slow on a CPU
    folder = run(tmp_path / "run", overrides, calls=calls_of("grpo", call(1), call(tp=2)), ranks=2)
    assert_matches_peft(folder, plain_with_peft(assets, folder, adapter))


@pytest.fixture(scope="module")
def tool_assets(tmp_path_factory):
    return save_tool_assets(tmp_path_factory.mktemp("tool_assets"))


def test_tools_and_stop_strings(tool_assets, with_vllm, tmp_path):
    overrides = with_tools(tool_assets, "grpo", "generation.stop=['7}}</tool_call>']", *with_vllm)
    folder = run(tmp_path / "run", [*overrides, "plan.tp=2"], ranks=2)
    assert_matches(folder, PlainTools(tool_assets, folder.read_config()).run())


def test_an_agent_with_turns_of_its_own_and_segments(tool_assets, with_vllm, tmp_path):
    folder = run(tmp_path / "run", with_agent(tool_assets, "grpo", "iterations=1", *with_vllm))
    assert_matches_plain_agent(folder, PlainAgents(tool_assets, folder.read_config()).run())


def test_rounds_validation_and_a_resume_under_another_plan(tool_assets, with_vllm, tmp_path):
    overrides = with_tools(tool_assets, "grpo", *QUEUE, *with_vllm)
    overrides += [f"data.eval_path={tool_assets}/prompts.jsonl", "evaluation.responses=1"]
    folder = run(tmp_path / "run", overrides, ranks=2)
    assert_matches(folder, PlainToolQueue(tool_assets, folder.read_config()).run())
    assert any(0 in sample["loss_mask"] for sample in read_lines(folder.evaluation_samples))

    stopped = stopped_copy(folder, tmp_path / "stopped", 1)
    apart = dict.fromkeys(read_json(folder.plan)["calls"], call()) | {"actor_generate": call(1, tp=2)}
    prepare_resume(
        [stopped], [f"plan.file={write_plan(tmp_path / 'plan.json', apart)}", "cluster.devices_per_node=3"]
    )
    assert_same_run(finish(stopped), folder, ignored=TIMES)


def test_a_searched_run_profiles_vllm_itself(assets, with_vllm, tmp_path, capsys):
    overrides = [*tiny(assets, "grpo"), *GRPO, *with_vllm, "reference.path=null", "reward.path=null"]
    overrides += ["reward.function=gsm8k_format", "cluster.devices_per_node=1", "plan.seconds=1"]
    in_process("run", *overrides, "iterations=1", "profile.cache_dir=cache", "run_dir=run")
    assert "Generation: vLLM" in capsys.readouterr().out
    folder = RunFolder(tmp_path / "run")
    units = [*(tmp_path / "cache").rglob("*.json"), *folder.own_profile.glob("*.json")]
    assert any("vllm_layer_decode" in path.read_text() for path in units)
    [line] = read_lines(folder.timeline)
    assert [step["kind"] for step in line["steps"]][:3] == ["update_engine", "call", "sleep_engine"]
    assert metrics_of(folder, "logprob_gap")[0] < 1e-4
