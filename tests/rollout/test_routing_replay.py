"""Training with experts replays the sampler's routes as a plain loop on Transformers does, under any plan."""

import random
import shutil

import pytest
import torch

from real_hpc.core.files import read_json
from real_hpc.launchers.resume import prepare_resume
from tests.support.models import save_model
from tests.support.plain import assert_matches_plain
from tests.support.plain_replay import PlainReplay, PlainToolReplay
from tests.support.plain_tools import save_tool_assets, with_tools
from tests.support.runs import (
    PPO_CALLS,
    assert_same_run,
    call,
    finish,
    metrics_of,
    run,
    stopped_copy,
    tiny,
    write_plan,
)

pytestmark = pytest.mark.slow
QUEUE = ("rollout.staleness=1", "rollout.round_tokens=4")


@pytest.fixture(scope="module")
def experts(assets, tmp_path_factory):
    """The actor has 8 experts in its first and last layer, so a pipeline of three has a stage without any."""
    root = tmp_path_factory.mktemp("experts")
    save_model(root / "actor", "qwen3_moe", fused=True)
    save_model(root / "critic", "mixtral", score=True, seed=1)
    save_model(root / "reward", "qwen3_moe", score=True, seed=2)
    shutil.copy(assets / "prompts.jsonl", root)
    return root


def grpo_settings(experts, *more):
    sizes = ["batch_size=3", "algorithm.group_size=3", "checkpoint.every=1", "checkpoint.keep=3"]
    return [*tiny(experts, "grpo"), *sizes, "algorithm.kl_coef=0.1", *QUEUE, *more]


@pytest.fixture(scope="module")
def grpo(experts, tmp_path_factory):
    return run(tmp_path_factory.mktemp("grpo") / "run", grpo_settings(experts))


def test_grpo_matches_a_plain_loop_that_replays_each_position_s_first_routes(experts, grpo):
    assert_matches_plain(grpo, plain := PlainReplay(experts, grpo.read_config()).run())
    for ep in (2, 4, 8):
        expected = []
        for routes in plain.trained_routes:
            ranks = torch.cat(routes).transpose(0, 1).flatten(1) * ep // 8
            expected.append(sum(each.bincount().max().item() * ep / len(each) for each in ranks) / len(ranks))
        assert metrics_of(grpo, f"expert_load/ep{ep}") == pytest.approx(expected)
    config = grpo.read_config()
    config.algorithm.replay_routing = False
    assert metrics_of(grpo, "loss") != pytest.approx(PlainReplay(experts, config).run().losses, abs=2e-4)


def test_without_replay_the_router_chooses_again(experts, tmp_path):
    folder = run(tmp_path / "run", grpo_settings(experts, "algorithm.replay_routing=false"))
    assert_matches_plain(folder, PlainReplay(experts, folder.read_config()).run())


def test_a_kept_cache_keeps_its_routes(experts, tmp_path):
    folder = run(tmp_path / "run", grpo_settings(experts, "rollout.keep_cache=true"))
    assert_matches_plain(folder, PlainReplay(experts, folder.read_config()).run())


def random_call(name, ranks, chance):
    while True:
        dp, tp, pp, cp, ep = (
            chance.choice(each) for each in ([1, 2, 4], [1, 2, 4], [1, 2, 3], [1, 2], [2, 4])
        )
        options = {"micro_batch_tokens": chance.choice([None, 32]), "recompute": chance.random() < 0.5}
        options["zero3"] = dp * cp > 1 and chance.random() < 0.3
        if name == "actor_generate":
            cp, ep, options = 1, min(ep, tp), {"cache_tokens": chance.choice([None, 48])}
        size = dp * cp * tp * pp
        if 1 < size <= ranks and dp * cp * tp % ep == 0:
            first_rank = chance.randint(0, ranks - size)
            return call(first_rank, dp, tp, pp, chance.randint(1, 3), cp=cp, ep=ep, **options)


def random_plan(folder, seed):
    chance = random.Random(seed)
    return {name: random_call(name, 4, chance) for name in read_json(folder.plan)["calls"]}


@pytest.mark.parametrize("seed", [0, 2, 6])
def test_grpo_is_the_same_under_a_random_plan(seed, experts, grpo, tmp_path, device):
    """Between them, these seeds train under each axis, with rows that the balancer moves."""
    if device == "cuda" and seed != 6:
        pytest.skip("one plan is enough for the device's own code")
    calls = random_plan(grpo, seed)
    assert_same_run(run(tmp_path / "run", grpo_settings(experts), calls=calls, ranks=4, device=device), grpo)


def test_the_queue_s_routes_survive_a_resume_on_a_layout_with_empty_ranks(experts, grpo, tmp_path, device):
    """A minibatch has at most two prompts, so two of the four replicas that share the experts have none."""
    calls = dict.fromkeys(read_json(grpo.plan)["calls"], call(dp=4, ep=4))
    calls["actor_generate"] = call(pp=3)
    calls["actor_infer"] = call(dp=4, ep=2, micro_batch_tokens=32)
    stopped = stopped_copy(grpo, tmp_path / "stopped", 1)
    plan = write_plan(tmp_path / "plan.json", calls)
    prepare_resume([stopped], [f"plan.file={plan}", "cluster.devices_per_node=4", f"cluster.device={device}"])
    assert_same_run(finish(stopped), grpo)


def test_ppo_replays_only_the_actor_s_routes_beside_a_critic_and_a_reward_with_experts(experts, tmp_path):
    layouts = [call(tp=2, ep=2), call(dp=2, ep=2), call(tp=2), call(tp=2, ep=2)]
    layouts += [call(dp=2, ep=2, micro_batch_tokens=32), call(dp=2, ep=2, recompute=True)]
    overrides = [*tiny(experts), "algorithm.group_size=2", "iterations=2"]
    folder = run(tmp_path / "run", overrides, calls=dict(zip(PPO_CALLS, layouts)), ranks=2)
    assert_matches_plain(folder, PlainReplay(experts, folder.read_config()).run())
    assert min(metrics_of(folder, "critic_expert_load/ep4")) > 1


def test_the_routes_of_tools_replies_are_replayed_too(tmp_path):
    assets = save_tool_assets(tmp_path / "assets", "qwen3_moe")
    overrides = with_tools(assets, "grpo", "rollout.staleness=1", "rollout.round_tokens=6")
    overrides.append("rollout.drop_equal_rewards=true")
    calls = {
        "actor_generate": call(pp=2, cache_tokens=300),
        "reward_infer": call(),
        "reference_infer": call(),
        "actor_infer": call(1),
        "actor_train": call(dp=2, ep=2, micro_batch_tokens=200),
    }
    folder = run(tmp_path / "run", overrides, calls=calls, ranks=2)
    assert_matches_plain(folder, PlainToolReplay(assets, folder.read_config()).run())
    assert max(metrics_of(folder, "tools/turns")) > 0
