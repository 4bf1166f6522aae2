"""Assigning responses singly, skipping zero advantages and scoring early change no token and no weight."""

import random
from collections import Counter

import pytest

from real_hpc.core.files import read_json, read_lines
from tests.support.plain import assert_matches_plain
from tests.support.plain_queue import PlainQueue
from tests.support.runs import assert_same_run, call, metrics_of, random_calls, run, tiny, tokens_of

pytestmark = pytest.mark.slow

# The first function needs its whole group, and the second is called for each response. Both note their calls.
REWARDS = """
import json

def note(*values):
    with open("calls.jsonl", "a") as file:
        file.write(json.dumps(values) + "\\n")

def f(completion_ids, trainer_state, log_extra):
    note(completion_ids, vars(trainer_state))
    log_extra("place", range(len(completion_ids)))
    return [float(sum(ids) % 3 == 0) for ids in completion_ids]

def compute_score(solution_str, **_):
    note(solution_str)
    return {"score": 0.0, "characters": len(solution_str)}
"""
WITHOUT = ["algorithm.skip_zero_advantages=false", "reward.score_early=false"]
OF_TRAINED_RESPONSES = ("trained_tokens", "entropy", "ratio", "clipped", "importance_weight", "logprob_gap")
QUEUES = {
    "synchronous": [],
    "stale": ["rollout.staleness=1"],
    "rounds": ["rollout.staleness=1", "rollout.round_tokens=4"],
    "dropping": ["rollout.round_tokens=4", "rollout.drop_equal_rewards=true"],
}


def settings(assets, folder, *more, algorithm="grpo"):
    (folder / "judge.py").write_text(REWARDS)
    rewards = ["reward.path=null", "reward.function=[judge.py:f,judge.py]", "reward.workers=1"]
    sizes = ["batch_size=4", "iterations=4", "algorithm.group_size=3", "algorithm.kl_coef=0"]
    return [*tiny(assets, algorithm), *rewards, "reward.trial=false", *sizes, *more]


def take_calls(folder):
    lines = (folder / "calls.jsonl").read_text().splitlines()
    (folder / "calls.jsonl").unlink()
    return Counter(lines)


def drawn_plan(like, seed, ranks=3):
    """Generation always has several replicas, and half of the other calls have a token budget."""
    chance = random.Random(seed)
    names = list(read_json(like.plan)["calls"])
    calls = dict(zip(names, random_calls(len(names), ranks, chance)))
    for name, each in calls.items():
        dp = chance.randint(2, ranks)
        if "generate" in name or "reward" in name:
            calls[name] = call(chance.randint(0, ranks - dp), dp=dp)
        elif chance.random() < 0.5:
            each["micro_batch_tokens"] = 40
    return calls


@pytest.mark.parametrize("queue", QUEUES)
def test_a_random_plan_gives_the_run_without_them_and_the_reward_sees_the_same(queue, assets, tmp_path):
    evaluated = f"data.eval_path={assets}/prompts.jsonl", "evaluation.every=2", "evaluation.responses=4"
    overrides = settings(assets, tmp_path, *QUEUES[queue], *evaluated, "algorithm.importance_cap=2")
    without = run(tmp_path / "without", [*overrides, *WITHOUT])
    expected_calls = take_calls(tmp_path)
    folder = run(tmp_path / "with", overrides, calls=drawn_plan(without, queue), ranks=3)
    assert_same_run(folder, without, ignored=OF_TRAINED_RESPONSES)
    assert take_calls(tmp_path) == expected_calls
    extras = [[sample.get("extra") for sample in read_lines(each.samples)] for each in (folder, without)]
    assert extras[0] == extras[1]
    if queue == "rounds":
        assert_matches_plain(folder, PlainQueue(assets, folder.read_config()).run())

    assert metrics_of(without, "trained_tokens") == metrics_of(without, "tokens")
    trained = Counter()
    samples = tokens_of(folder)
    for group in zip(*[iter(samples)] * 3):
        if len({sum(response) % 3 == 0 for _, _, response in group}) > 1:
            trained[group[0][0]] += sum(len(prompt) + len(response) for _, prompt, response in group)
    assert metrics_of(folder, "trained_tokens") == [trained[number] for number in range(1, 5)]
    assert (trained.total() < sum(metrics_of(folder, "tokens"))) == (queue != "dropping")


@pytest.mark.parametrize("algorithm", ["remax", "gspo"])
def test_single_responses_are_skipped_within_a_group_too(algorithm, assets, tmp_path, device):
    """In ReMax, a response that is as good as the greedy one has no advantage, whatever its group has."""
    overrides = settings(assets, tmp_path, "algorithm.recompute_logprobs=true", algorithm=algorithm)
    without = run(tmp_path / "without", [*overrides, *WITHOUT])
    calls = dict.fromkeys(read_json(without.plan)["calls"], call(dp=2))
    calls |= {"actor_infer": call(pp=2), "actor_train": call(tp=2)}
    calls["actor_generate"] = call(dp=2, keep_groups=algorithm == "gspo")
    folder = run(tmp_path / "with", overrides, calls=calls, ranks=2, device=device)
    assert_same_run(folder, without, ignored=OF_TRAINED_RESPONSES)
    assert sum(metrics_of(folder, "trained_tokens")) < sum(metrics_of(folder, "tokens"))
    for ratio, tokens in zip(metrics_of(folder, "ratio"), metrics_of(folder, "trained_tokens")):
        assert ratio == (pytest.approx(1, abs=0.1) if tokens else None)


def test_the_optimizer_still_steps_when_every_response_is_skipped(assets, tmp_path):
    """Adam's momentum and the weight decay move the weights in the iterations without a gradient."""
    overrides = settings(assets, tmp_path, "optimizer.weight_decay=0.1", "algorithm.recompute_logprobs=true")
    (tmp_path / "judge.py").write_text(
        REWARDS.replace("% 3 == 0", "% 3 == 0 and trainer_state.global_step < 4")
    )
    without = run(tmp_path / "without", [*overrides, *WITHOUT])
    budget = {"micro_batch_tokens": 40}
    calls = dict.fromkeys(read_json(without.plan)["calls"], call(dp=2))
    calls |= {"actor_infer": call(dp=2, **budget), "actor_train": call(pp=2, **budget)}
    folder = run(tmp_path / "with", overrides, calls=calls, ranks=2)
    assert_same_run(folder, without, ignored=OF_TRAINED_RESPONSES)
    assert metrics_of(folder, "trained_tokens")[2:] == [0, 0]
