"""Function rewards, classifiers, and reward models with their own tokenizer."""

import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from real_hpc.algorithms.common import centred
from real_hpc.core.config import RewardConfig
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json, read_lines
from real_hpc.planning.profiling.compute import ComputeProfiler
from real_hpc.rewards.functions import FunctionPool, trainer_state
from real_hpc.rewards.gsm8k import gsm8k, gsm8k_format
from tests.support.models import EOS, VOCAB, load_reference, save_model, word_tokenizer
from tests.support.ranks import Execution
from tests.support.runs import assert_same_run, call, metrics_of, prepare, run, tiny

FUNCTIONS = """
import os, pathlib, signal, time

def trl(prompts, completions, completion_ids, number, **kwargs):
    print("chatter that must not disturb the exchange")
    return [len(ids) + 10 * n for ids, n in zip(completion_ids, number)]

async def chat(completions):
    return [len(completion[0]["content"]) for completion in completions]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": (solution_str == ground_truth) + extra_info["bonus"], "note": data_source}

def alarm(completions):
    rang = []
    signal.signal(signal.SIGALRM, lambda *_: rang.append(1))
    signal.alarm(1)
    signal.pause()
    return rang * len(completions)

def meets(completions, number):
    pathlib.Path(str(number[0])).touch()
    while not pathlib.Path(str(3 - number[0])).exists():
        time.sleep(0.01)
    return number

def on_row_3(act):
    return lambda completions, number: act() if number[0] == 3 else [1.0] * len(completions)

hangs = on_row_3(lambda: time.sleep(60))
raises = on_row_3(lambda: 1 / 0)
dies = on_row_3(lambda: os._exit(7))
nan = on_row_3(lambda: [float("nan")] * 2)
text = on_row_3(lambda: ["1", "1"])
short = on_row_3(lambda: [1.0])
"""


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    return tmp_path / "functions.py"


def score(functions, names, rows=3, prompt="p", **settings):
    pool = FunctionPool(RewardConfig(function=[f"{functions}:{name}" for name in names], **settings))
    cells = {"data_source": "s", "reward_model": {"ground_truth": "yes"}, "extra_info": {"bonus": 0.5}}
    groups = [
        {"prompt": prompt, "texts": ["yes", "no"], "ids": [[1], [1, 2]], "cells": cells | {"Number": n}}
        for n in range(1, rows + 1)
    ]
    try:
        scores = pool.score(groups, [f"row {n}" for n in range(1, rows + 1)], trainer_state(3, 10, 0.3, 1))
        return scores.totals, scores.failed_calls
    finally:
        pool.close()


def test_both_signatures_in_a_weighted_sum(functions):
    assert score(functions, ["trl", "compute_score"], rows=2, weights=[1, 2]) == ([[14, 13], [24, 23]], 0)
    assert score(functions, ["chat"], rows=1, prompt=[{"role": "user", "content": "p"}]) == ([[3, 2]], 0)


def test_functions_run_in_parallel_and_may_use_alarms(functions):
    assert score(functions, ["meets"], rows=2, timeout_seconds=20)[0] == [[1, 1], [2, 2]]
    assert score(functions, ["alarm"], rows=1)[0] == [[1, 1]]


@pytest.mark.parametrize(
    "name, cause",
    [
        ("hangs", "timed out after 1 s"),
        ("raises", "ZeroDivisionError"),
        ("dies", "status 7"),
        ("nan", "not a finite number"),
        ("text", "not a finite number"),
        ("short", "a number for each"),
    ],
)
def test_a_failing_function_names_its_row_or_gives_the_chosen_score(name, cause, functions):
    with pytest.raises(UserError, match=f"failed on row 3: .*{cause}"):
        score(functions, [name], timeout_seconds=1)
    assert score(functions, [name], rows=5, timeout_seconds=1, error_score=-1) == (
        [[1, 1], [1, 1], [-1, -1], [1, 1], [1, 1]],
        1,
    )


@pytest.mark.slow
def test_a_failing_function_ends_the_run_before_any_update(assets, functions, tmp_path):
    folder = prepare(
        tmp_path / "run", [*tiny(assets, "rloo"), f"reward.function={functions}:raises"], ranks=2
    )
    assert all(Execution(folder).wait())
    failure = read_json(folder.failure)
    assert "prompts.jsonl, line 4" in failure["cause"] and (failure["rank"], failure["step"]) == (
        1,
        "reward_infer, iteration 1",
    )
    assert not folder.metrics.exists() and not folder.saved_checkpoints()


def test_a_function_that_needs_a_missing_column_is_refused_before_queueing(assets, functions, tmp_path):
    with pytest.raises(UserError, match="it takes 'number', which is not one of prompt, .* log_extra.$"):
        prepare(
            tmp_path / "run",
            [*tiny(assets), f"data.path={assets}/pairs.jsonl", f"reward.function={functions}:trl"],
        )
    assert not (tmp_path / "run").exists()


def test_equal_rewards_give_advantages_of_exactly_zero_and_a_group_of_one_is_refused(assets, tmp_path):
    assert not centred(torch.full((1, 7), 0.35)).any()
    with pytest.raises(UserError, match="group_size must be at least 2"):
        prepare(tmp_path / "run", [*tiny(assets, "grpo"), "algorithm.group_size=1"])


def test_gsm8k():
    responses = [
        "so 3 + 4\n#### 1,200",
        "It is $1200.00.",
        "\\boxed{1200} not 5",
        "#### -1200",
        "#### 120",
        "none",
        "1,2003",
    ]
    assert gsm8k(responses, answer=["5*240\n#### 1,200"] * 7) == [1, 1, 1, 0, 0, 0, 0]
    assert gsm8k([[{"role": "assistant", "content": "#### -3"}]], reward_model=[{"ground_truth": "-3"}]) == [
        1
    ]
    assert gsm8k_format(responses) == [1, 0, 1, 1, 1, 0, 0]


def samples_of(tmp_path, assets, *overrides, **options):
    return list(
        read_lines(
            run(
                tmp_path / "run", [*tiny(assets, "generate"), "iterations=null", *overrides], **options
            ).samples
        )
    )


@pytest.mark.slow
def test_a_sharded_model_and_a_function_add_up(assets, functions, tmp_path, device):
    calls = {"actor_generate": call(dp=3), "reward_infer": call(tp=2, pp=2)}
    samples = samples_of(
        tmp_path,
        assets,
        f"reward.function={functions}:trl",
        "reward.model_weight=2",
        calls=calls,
        ranks=4,
        device=device,
    )
    model = load_reference(assets / "reward", score=True)
    assert len(samples) == 8  # one pass: the last batch is short
    for number, sample in enumerate(samples):
        score = model(torch.tensor([sample["prompt_ids"] + sample["response_ids"]])).logits.item()
        assert sample["reward"] == pytest.approx(
            2 * score + len(sample["response_ids"]) + 10 * number, abs=1e-4
        )


def permuted_copy(source, target):
    order = random.Random(0).sample(range(VOCAB), VOCAB)
    shutil.copytree(source, target)
    word_tokenizer(order).save_pretrained(target)
    return target


def test_a_reward_model_with_another_tokenizer_reads_the_text(assets, tmp_path):
    folder = permuted_copy(assets / "reward", tmp_path / "permuted")
    model, tokenizer = load_reference(folder, score=True), transformers.AutoTokenizer.from_pretrained(folder)
    for sample in samples_of(tmp_path, assets, f"reward.path={folder}"):
        closed = (
            sample["response_ids"][-1] in read_json(assets / "actor/generation_config.json")["eos_token_id"]
        )
        ids = tokenizer.encode(sample["prompt"] + sample["response"]) + [tokenizer.eos_token_id] * closed
        assert sample["reward"] == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-4)


def test_models_that_cannot_serve_are_refused(assets, tmp_path):
    with pytest.raises(UserError, match="critic.path has another tokenizer"):
        prepare(
            tmp_path / "run",
            [*tiny(assets), f"critic.path={permuted_copy(assets / 'critic', tmp_path / 'permuted')}"],
        )
    with pytest.raises(UserError, match="no score head"):
        prepare(tmp_path / "run", [*tiny(assets), f"reward.path={assets}/actor"])


def test_a_sampling_penalty_of_the_checkpoint_is_named(assets, tmp_path, capsys):
    penalised = Path(shutil.copytree(assets / "actor", tmp_path / "penalised"))
    (penalised / "generation_config.json").write_text('{"repetition_penalty": 1.1}')
    prepare(tmp_path / "run", [*tiny(assets), f"actor.path={penalised}"])
    assert "without the checkpoint's repetition_penalty=1.1" in capsys.readouterr().err


def test_an_actor_may_pad_its_vocabulary_further_than_the_other_models(assets, tmp_path):
    actor = save_model(tmp_path / "padded", vocab_size=VOCAB + 30)
    folder = run(tmp_path / "run", [*tiny(assets), f"actor.path={actor}", "iterations=1"])
    assert max(max(sample["response_ids"]) for sample in read_lines(folder.samples)) >= VOCAB
    assert metrics_of(folder, "critic_skipped_updates") == [0]


@pytest.mark.slow
def test_any_transformers_classifier_is_a_reward(assets, tmp_path, device):
    config = transformers.DistilBertConfig(
        vocab_size=VOCAB,
        dim=16,
        n_layers=1,
        n_heads=2,
        hidden_dim=16,
        initializer_range=0.5,
        id2label={0: "good", 1: "bad"},
    )
    model, tokenizer = transformers.DistilBertForSequenceClassification(config).eval(), word_tokenizer()
    model.save_pretrained("classifier")
    tokenizer.save_pretrained("classifier")
    calls = {"actor_generate": call(), "reward_infer": call(dp=2, offload=True)}
    for sample in samples_of(
        tmp_path, assets, "reward.path=classifier", "reward.label=GOOD", calls=calls, ranks=2, device=device
    ):
        logits = model(torch.tensor([tokenizer.encode(sample["prompt"] + sample["response"])])).logits
        assert sample["reward"] == pytest.approx(logits.softmax(1)[0, 0].item(), abs=1e-4)

    # ReMax scores twice, here on two layouts that share a rank. Only the first is offloaded.
    overrides = [*tiny(assets, "remax"), "reward.path=classifier", "algorithm.kl_coef=0", "iterations=2"]
    calls |= {"reward_infer_greedy": call(1), "actor_generate_greedy": call(1), "actor_train": call()}
    two_layouts = run(tmp_path / "two", overrides, calls=calls, ranks=2, device=device)
    assert_same_run(two_layouts, run(tmp_path / "one", overrides, device=device))


@pytest.mark.parametrize("labels", [1, 2])
def test_a_classifier_with_any_number_of_labels_can_be_profiled(labels):
    config = transformers.DistilBertConfig(dim=16, n_layers=1, n_heads=2, hidden_dim=16, num_labels=labels)
    transformers.DistilBertForSequenceClassification(config).save_pretrained("classifier")
    runs_once = SimpleNamespace(curve=lambda operation, least, most: operation(2 * least)())
    profiler = ComputeProfiler(runs_once, None, torch.device("cpu"), torch.float32)
    measured = profiler.measure({"kind": "classifier", "folder": "classifier", "max_tokens": 512})
    assert measured["classify"].shape == (2,)


def test_a_score_is_read_where_transformers_reads_it_when_pad_is_eos(assets, tmp_path):
    folder = save_model(tmp_path / "padded", score=True, pad_token_id=EOS)
    model = load_reference(folder, score=True)
    samples = samples_of(tmp_path, assets, f"reward.path={folder}", "algorithm.group_size=8")
    assert any(sample["response_ids"][-1] == EOS for sample in samples)
    for sample in samples:
        expected = model(torch.tensor([sample["prompt_ids"] + sample["response_ids"]])).logits.item()
        assert sample["reward"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_sft_then_a_reward_model_then_ppo(assets, tmp_path):
    sft = run(tmp_path / "sft", tiny(assets, "sft"))
    settings = [f"actor.path={sft.model}", "critic.path=null"]
    rewarder = run(tmp_path / "rm", [*tiny(assets, "reward_model"), *settings, "iterations=8"])
    assert metrics_of(rewarder, "accuracy")[-1] > metrics_of(rewarder, "accuracy")[0]
    ppo = run(
        tmp_path / "ppo",
        [*tiny(assets), *settings, f"reward.path={rewarder.model}", f"critic.path={rewarder.model}"],
    )
    sample = next(read_lines(ppo.samples))
    expected = load_reference(rewarder.model, score=True)(
        torch.tensor([sample["prompt_ids"] + sample["response_ids"]])
    )
    assert sample["reward"] == pytest.approx(expected.logits.item(), abs=1e-4)
