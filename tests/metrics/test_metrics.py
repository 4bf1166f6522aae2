"""Metrics and validation, against Transformers and the saved samples."""

import itertools
import statistics

import pytest
import torch

from real_hpc.core.files import append_lines, read_lines
from real_hpc.launchers.resume import prepare_resume
from tests.support.models import STOP_TOKENS, load_reference
from tests.support.runs import call, finish, run, tiny

REWARDS = """
def low(completion_ids):
    return [float(ids[0] < 30) for ids in completion_ids]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 0.0, "words": len(solution_str.split())}
"""
SPREAD = {"actor_generate": call(dp=3), "reward_infer": call(1, dp=2), "actor_train": call(dp=2, tp=2)}


@pytest.fixture
def validated(assets, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    rows = [{"prompt": f"w{4 + at} w9", "data_source": "ab"[at % 2], "answer": "1"} for at in range(7)]
    append_lines(tmp_path / "rows.jsonl", rows)
    settings = """reward.path=null reward.function=[rewards.py:low,rewards.py:compute_score] iterations=2
        algorithm.group_size=2 algorithm.kl_coef=0 algorithm.minibatches=1 data.path=rows.jsonl
        data.eval_path=rows.jsonl evaluation.every=1 evaluation.at_start=true evaluation.responses=5"""
    return [*tiny(assets, "grpo"), *settings.split()]


def lines_of(path, iteration):
    return [line for line in read_lines(path) if line["iteration"] == iteration]


@pytest.mark.slow
def test_metrics_and_validation_follow_from_the_samples(validated, assets, tmp_path):
    folder = run(tmp_path / "run", validated, calls=SPREAD, ranks=4)
    [line], samples = lines_of(folder.metrics, 1), lines_of(folder.samples, 1)
    model, responses, entropies = load_reference(assets / "actor"), [s["response_ids"] for s in samples], []
    pairs = zip(samples[::2], samples[1::2])
    trained = [each for pair in pairs if pair[0]["reward"] != pair[1]["reward"] for each in pair]
    for each in trained:
        logits = model(torch.tensor([each["prompt_ids"] + each["response_ids"]])).logits[0, 1:-1]
        entropies += torch.distributions.Categorical(logits=logits).entropy().tolist()
    expected = {
        "entropy": statistics.mean(entropies),
        "trained_tokens": sum(len(each["prompt_ids"] + each["response_ids"]) for each in trained),
        "truncated": statistics.mean(ids[-1] not in STOP_TOKENS for ids in responses),
        "longest_response": max(map(len, responses)),
        "equal_rewards": statistics.mean(
            a["reward"] == b["reward"] for a, b in zip(samples[::2], samples[1::2])
        ),
        "reward/low": statistics.mean(ids[0] < 30 for ids in responses),
        "reward/compute_score": 0,
        "reward/compute_score/words": statistics.mean(len(each["response"].split()) for each in samples),
        "logprob_gap": 0,
        "tokens_per_second": line["tokens"] / line["seconds"],
    }
    assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert 0 < line["truncated"] < 1 and 0 < line["equal_rewards"] < 1
    assert all(0 < line[f"seconds/{name}"] < line["seconds"] for name in SPREAD)

    assert [line["iteration"] for line in read_lines(folder.evaluations)] == [0, 1, 2]
    [result], samples = lines_of(folder.evaluations, 2), lines_of(folder.evaluation_samples, 2)
    assert lines_of(folder.metrics, 2)[0]["eval_reward"] == result["reward"]
    for prefix, rows in (("", range(7)), ("data_source/a/", range(0, 7, 2)), ("data_source/b/", (1, 3, 5))):
        groups = [[each["reward"] for each in samples if each["row"] == row] for row in rows]
        assert {len(group) for group in groups} == {5}
        assert result[f"{prefix}reward"] == pytest.approx(statistics.mean(sum(groups, [])))
        for k in (1, 2, 4, 5):
            passes = [max(drawn) for group in groups for drawn in itertools.combinations(group, k)]
            assert result[f"{prefix}pass@{k}"] == pytest.approx(statistics.mean(passes))


def held_out_responses(folder, iteration):
    return sorted(
        (each["row"], each["response_ids"]) for each in lines_of(folder.evaluation_samples, iteration)
    )


@pytest.mark.slow
def test_validation_has_the_same_noise_every_time_and_its_own_temperature(validated, assets, tmp_path):
    folder = run(tmp_path / "run", [*validated, "optimizer.lr=0", "iterations=1"])
    prepare_resume([folder], ["iterations=2", "batch_size=3", "cluster.devices_per_node=2"])
    finish(folder)
    assert held_out_responses(folder, 0) == held_out_responses(folder, 1) == held_out_responses(folder, 2)

    prepare_resume([folder], ["iterations=3", "evaluation.temperature=0", "evaluation.responses=1"])
    finish(folder)
    model = load_reference(assets / "actor")
    greedy = [
        model.generate(torch.tensor([[4 + row, 9]]), max_new_tokens=10)[0, 2:].tolist() for row in range(7)
    ]
    assert held_out_responses(folder, 3) == list(enumerate(greedy))
    assert [line["iteration"] for line in read_lines(folder.evaluations)] == [0, 1, 2, 3]


@pytest.mark.slow
def test_validation_is_kept_out_of_seconds(validated, tmp_path):
    """The timeline has the times of training's steps alone."""
    folder = run(tmp_path / "run", validated)
    first, second = (max(step["end"] for step in line["steps"]) for line in read_lines(folder.timeline))
    seconds = [
        lines_of(path, at)[0]["seconds"] for path, at in ((folder.metrics, 2), (folder.evaluations, 1))
    ]
    assert abs(sum(seconds) - (second - first)) < abs(seconds[0] - (second - first))
