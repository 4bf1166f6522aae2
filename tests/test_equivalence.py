"""A plan changes speed, never results; and the results are those of plain single-process code."""

import math
import random

import pytest
import torch

from real_hpc.files import read_json, read_lines
from tests.plain import Plain
from tests.runs import assert_same_run, call, metrics_of, run, tiny, tokens_of, weights_of

PPO_CALLS = (
    "actor_generate",
    "reward_infer",
    "reference_infer",
    "critic_infer",
    "actor_train",
    "critic_train",
)
# Every switch is on, and set so that it acts.
PPO_SETTINGS = [
    "generation.temperature=0.6",
    "generation.top_k=5",
    "algorithm.group_size=2",
    "algorithm.kl_target=0.05",
    "algorithm.kl_horizon=20",
    "algorithm.reward_clip=0.7",
    "algorithm.gamma=0.97",
    "algorithm.clip=0.05",
    "algorithm.value_clip=0.05",
    "optimizer.warmup_updates=2",
    "optimizer.decay=linear",
    "optimizer.weight_decay=0.1",
    "optimizer.max_grad_norm=0.5",
]


def random_plan(seed, ranks):
    chance, calls = random.Random(seed), []
    while len(calls) < len(PPO_CALLS):
        dp, tp, pp = chance.randint(1, 4), chance.choice([1, 2, 4]), chance.randint(1, 4)
        if dp * tp * pp <= ranks:
            flags = {flag: chance.random() < 0.4 for flag in ("recompute", "offload")}
            calls.append(
                call(chance.randint(0, ranks - dp * tp * pp), dp, tp, pp, chance.randint(1, 4), **flags)
            )
    return calls


PPO_PLANS = {
    "data parallel with empty ranks": (6, [call(dp=6, micro_batches=2)] * 6),
    "tensor parallel": (2, [call(tp=2)] * 6),
    "uneven pipeline with tied embeddings": (3, [call(pp=3, micro_batches=4)] * 6),
    "3D": (8, [call(dp=2, tp=2, pp=2, micro_batches=2, recompute=True)] * 6),
    "disjoint": (
        8,
        [call(0, dp=2), call(2), call(3), call(2, tp=2), call(4, pp=2, micro_batches=2), call(6, dp=2)],
    ),
    "overlapping": (
        4,
        [call(0, dp=3), call(1, pp=3), call(0, tp=4), call(0, dp=2), call(2, tp=2), call(1, pp=2)],
    ),
    "offloading": (
        2,
        [call(pp=2, micro_batches=3), *[call(dp=2, offload=True)] * 4, call(tp=2, offload=True)],
    ),
    **{f"random {seed}": (8, random_plan(seed, 8)) for seed in range(3)},
}


def assert_matches_plain(folder, plain):
    assert tokens_of(folder) == plain.tokens
    torch.testing.assert_close(metrics_of(folder, "loss"), plain.losses, atol=2e-5, rtol=1e-4)
    exported, expected = weights_of(folder), dict(plain.trained.named_parameters())
    torch.testing.assert_close(
        exported, {name: value.data for name, value in expected.items()}, atol=2e-5, rtol=1e-4
    )


@pytest.fixture(scope="module")
def one_rank_ppo(assets, tmp_path_factory):
    return run(tmp_path_factory.mktemp("ppo") / "run", tiny(assets) + PPO_SETTINGS)


def test_ppo_matches_plain_torch(assets, one_rank_ppo):
    assert_matches_plain(one_rank_ppo, Plain(assets, one_rank_ppo.read_config()).run())
    assert len({len(response) for _, _, response in tokens_of(one_rank_ppo)}) >= 4
    assert min(metrics_of(one_rank_ppo, "clipped")[1:]) > 0
    assert len(set(metrics_of(one_rank_ppo, "kl_coef"))) == 3


@pytest.mark.parametrize("name", PPO_PLANS)
def test_ppo_is_the_same_under_any_plan(name, assets, one_rank_ppo, tmp_path, device):
    ranks, calls = PPO_PLANS[name]
    options = {
        "calls": dict(zip(PPO_CALLS, calls)),
        "ranks": ranks,
        "nodes": 2 if ranks == 8 else 1,
        "device": device,
    }
    assert_same_run(run(tmp_path / "run", tiny(assets) + PPO_SETTINGS, **options), one_rank_ppo)


def test_calls_on_disjoint_meshes_run_at_once_and_iterations_overlap(assets, tmp_path, device):
    """The two calls wait for each other, so the run ends only if they really overlap."""
    (tmp_path / "meeting.py").write_text(MEETING)
    calls = dict(zip(PPO_CALLS, [call(0), call(0), call(0), call(1), call(0), call(1)]))
    folder = run(
        tmp_path / "run",
        [*tiny(assets), f"algorithm.file={tmp_path}/meeting.py:meeting"],
        calls=calls,
        ranks=2,
        device=device,
    )
    first, second = (
        {s["call"]: s for s in line["steps"] if s["kind"] == "call"}
        for line in list(read_lines(folder.timeline))[:2]
    )
    for a, b in (
        (first["reward_infer"], first["critic_infer"]),
        (first["critic_train"], second["actor_generate"]),
    ):
        assert max(a["start"], b["start"]) < min(a["end"], b["end"])
    assert second["actor_generate"]["start"] >= first["actor_train"]["end"]


MEETING = """
import dataclasses, pathlib, time
from real_hpc import auto
from real_hpc.algorithms.ppo import ppo

PARTNERS = {("reward_infer", 1): "critic_infer", ("critic_infer", 1): "reward_infer",
            ("critic_train", 1): "actor_generate", ("actor_generate", 2): "critic_train"}

def waiting(call):
    def interface(model, batch, context):
        if partner := PARTNERS.get((call.name, context.iteration)):
            pathlib.Path(context.config.run_dir, call.name).touch()
            while not pathlib.Path(context.config.run_dir, partner).exists():
                time.sleep(0.01)
        return call.interface(model, batch, context)
    return dataclasses.replace(call, interface=interface)

@auto
def meeting(config):
    return [waiting(call) for call in ppo.calls(config)]
"""

ASYMMETRIC = {
    "actor_generate": call(0, dp=2),
    "actor_generate_greedy": call(2, pp=2, micro_batches=2),
    "reward_infer": call(1, pp=3, micro_batches=2, offload=True),
    "reward_infer_greedy": call(0, tp=2),
    "reference_infer": call(0, dp=3),
    "actor_train": call(0, tp=2, pp=2, micro_batches=2),
    "reward_train": call(0, dp=2, tp=2, micro_batches=2),
}
ALGORITHMS = {
    "grpo": ["algorithm.group_size=3"],
    "grpo with its switches": [
        "algorithm.group_size=3",
        "algorithm.clip=0.02",
        "algorithm.clip_high=0.05",
        "algorithm.divide_by_deviation=false",
        "algorithm.loss_mean=sequence",
    ],
    "rloo": ["algorithm.group_size=3"],
    "remax": [],
    "dpo": [],
    "sft": [],
    "reward_model": [],
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithm_matches_plain_torch_on_one_rank_and_on_four(name, assets, tmp_path, device):
    overrides = tiny(assets, name.split()[0]) + ALGORITHMS[name]
    single = run(tmp_path / "single", overrides, device=device)
    assert_matches_plain(single, Plain(assets, single.read_config()).run())
    calls = {name: ASYMMETRIC[name] for name in read_json(single.plan)["calls"]}
    assert_same_run(run(tmp_path / "four", overrides, calls=calls, ranks=4, device=device), single)


def test_dpo_starts_at_ln_2(assets, tmp_path, device):
    folder = run(tmp_path / "run", [*tiny(assets, "dpo"), "algorithm.minibatches=1"], device=device)
    assert metrics_of(folder, "loss")[0] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("top_k", [0, 5])
def test_training_uses_the_sampling_temperature(top_k, assets, tmp_path, device):
    settings = [
        "generation.temperature=0.6",
        f"generation.top_k={top_k}",
        "algorithm.minibatches=1",
        "iterations=1",
    ]
    folder = run(tmp_path / "run", tiny(assets) + settings, device=device)
    assert metrics_of(folder, "ratio") == [pytest.approx(1, abs=1e-5)]
    assert metrics_of(folder, "kl") == [pytest.approx(0, abs=1e-4)]


def test_bfloat16_follows_float32_and_keeps_float32_masters(assets, tmp_path, device):
    """Each step is far below bfloat16's resolution, so only float32 masters let them add up."""
    overrides = [*tiny(assets, "sft"), "optimizer.lr=1e-4", "iterations=12"]
    exact = run(tmp_path / "exact", overrides, device=device)
    calls = {"actor_train": call(dp=2, tp=2, pp=2, micro_batches=2, offload=True)}
    rounded = run(tmp_path / "rounded", [*overrides, "dtype=bfloat16"], calls=calls, ranks=8, device=device)
    torch.testing.assert_close(metrics_of(rounded, "loss"), metrics_of(exact, "loss"), atol=0.02, rtol=0)
    assert {weight.dtype for weight in weights_of(rounded).values()} == {torch.bfloat16}
