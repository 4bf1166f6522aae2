"""Three updates of each loss give the weights of TRL, or else of plain torch, on the same responses."""

from types import SimpleNamespace
from unittest.mock import Mock

import datasets
import pytest
import torch
import trl
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from trl.rewards import get_soft_overlong_punishment

from real_hpc.algorithms.policy import train_policy
from real_hpc.core.config import AlgorithmConfig, Config
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json, read_lines
from tests.support.models import STOP_TOKENS, load_reference, save_adapter, save_model, word_tokenizer
from tests.support.planning import H100, planned
from tests.support.runs import EPS, LR, call, metrics_of, prepare, run, tiny, tokens_of, weights_of

GROUP, UPDATES, NEW_TOKENS = 4, 3, 10
FOUR_RANKS = {
    "actor_generate": call(0, dp=2),
    "reward_infer": call(3),
    "reference_infer": call(2, tp=2),
    "actor_infer": call(1, pp=3, micro_batches=2),
    "actor_train": call(0, dp=2, tp=2, micro_batch_tokens=24),
}
# In float32 the sampler agrees with the trainer, and every importance weight would be 1.
INEXACT_SAMPLER = """
import dataclasses
from real_hpc import auto
from real_hpc.algorithms import grpo

def generate(model, batch, context):
    response, logprobs = model.generate(batch["prompt"])
    return {"response": response, "old_logprobs": logprobs + response.sin() * (response >= 0)}

@auto
def inexact(config):
    first, *others = grpo.grpo.calls(config)
    return [dataclasses.replace(first, interface=generate), *others]
"""
CAPPED = {
    "use_vllm": True,
    "vllm_importance_sampling_correction": True,
    "vllm_importance_sampling_mode": "token_truncate",
    "vllm_importance_sampling_clip_min": None,
    "vllm_importance_sampling_clip_max": 2.0,
}
IN_TRL = {
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "cispo algorithm.clip_high=0.1": {"loss_type": "cispo", "epsilon_high": 1.1},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "grpo algorithm.entropy_coef=0.5 algorithm.overlong_tokens=6": {"loss_type": "dapo", "entropy_coef": 0.5},
    "dr_grpo algorithm.entropy_coef=0.5": {
        "loss_type": "dr_grpo",
        "scale_rewards": "none",
        "entropy_coef": 0.5,
    },
    "grpo algorithm.importance_cap=2 algorithm.file=inexact.py": {"loss_type": "dapo", **CAPPED},
}


def three_updates(assets, settings):
    name, *others = settings.split()
    shape = ["iterations=1", f"algorithm.minibatches={UPDATES}", f"algorithm.group_size={GROUP}"]
    return [*tiny(assets, name), *shape, "algorithm.kl_coef=0", *others]


def token_logprobs(model, prompt, response):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1)[range(len(response)), response]


def replay(assets, folder, model, loss_of, *, scaled=True, overlong_tokens=0):
    """`loss_of` gets a minibatch's samples, each with its advantage and its first log-probabilities."""
    samples, reward = list(read_lines(folder.samples)), load_reference(assets / "reward", score=True)
    with torch.no_grad():
        for each in samples:
            each["ids"] = each["prompt_ids"], each["response_ids"]
            each["old"] = token_logprobs(model, *each["ids"])
        scores = torch.tensor(
            [reward(torch.tensor([sum(each["ids"], [])])).logits.item() for each in samples]
        )
    if overlong_tokens:
        punish = get_soft_overlong_punishment(NEW_TOKENS, overlong_tokens)
        penalties = torch.tensor(punish([each["response_ids"] for each in samples]))
        assert len(penalties.unique()) > 2
        scores += penalties
    scores = scores.view(-1, GROUP)
    advantages = (scores - scores.mean(1, keepdim=True)) / (
        scores.std(1, keepdim=True) + 1e-4 if scaled else 1
    )
    for each, advantage in zip(samples, advantages.flatten()):
        each["advantage"] = advantage
    optimizer = torch.optim.AdamW(model.parameters(), LR, eps=EPS, weight_decay=0)
    for number in range(UPDATES):
        optimizer.zero_grad()
        loss_of([each for at, each in enumerate(samples) if at // GROUP % UPDATES == number]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return {name: value.data for name, value in model.named_parameters()}


def trl_loss(model, settings, *, mask_truncated=False):
    arguments = trl.GRPOConfig(
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        max_completion_length=NEW_TOKENS,
        **{key: value for key, value in settings.items() if key not in CAPPED},
    )
    rows = datasets.Dataset.from_list([{"prompt": "w4"}])
    trainer = trl.GRPOTrainer(model, lambda **_: [], arguments, rows, processing_class=word_tokenizer())
    vars(trainer).update({key: settings[key] for key in CAPPED if key in settings})
    trainer.current_gradient_accumulation_steps = 1

    def loss_of(samples):
        inputs = {}
        for name, key, side in (("prompt", "prompt_ids", "left"), ("completion", "response_ids", "right")):
            ids = pad_sequence([torch.tensor(each[key]) for each in samples], True, -1, side)
            inputs |= {f"{name}_ids": ids.clamp(min=0), f"{name}_mask": (ids >= 0).long()}
        if mask_truncated:  # TRL does this when it generates.
            has_ended = [each["response_ids"][-1] in STOP_TOKENS for each in samples]
            inputs["completion_mask"] *= torch.tensor(has_ended)[:, None]
        old = pad_sequence([each["old"] for each in samples], True)
        inputs |= {
            "old_per_token_logps": old,
            "sampling_per_token_logps": old + inputs["completion_ids"].sin(),
            "advantages": torch.stack([each["advantage"] for each in samples]),
            "num_items_in_batch": inputs["completion_mask"].sum().float(),
        }
        return trainer._compute_loss(model, inputs)

    return loss_of


def assert_same_update(assets, folder, expected):
    start, ours = load_file(assets / "actor/model.safetensors"), weights_of(folder)
    error, update = (
        torch.cat([(expected[name] - other[name]).flatten() for name in start]).norm()
        for other in (ours, start)
    )
    assert error < 1e-4 * update


def on_one_rank_and_on_four(tmp_path, overrides, device="cpu"):
    single = run(tmp_path / "single", overrides, device=device)
    calls = {name: FOUR_RANKS[name] for name in read_json(single.plan)["calls"]}
    four = run(tmp_path / "four", overrides, calls=calls, ranks=4, device=device)
    assert tokens_of(four) == tokens_of(single)
    return single, four


@pytest.mark.slow
@pytest.mark.parametrize("settings", IN_TRL)
def test_a_loss_gives_the_weights_of_trl(settings, assets, tmp_path):
    (tmp_path / "inexact.py").write_text(INEXACT_SAMPLER)
    folders = on_one_rank_and_on_four(tmp_path, three_updates(assets, settings))
    model, theirs = load_reference(assets / "actor"), IN_TRL[settings]
    expected = replay(
        assets,
        folders[0],
        model,
        trl_loss(model, theirs),
        scaled="scale_rewards" not in theirs,
        overlong_tokens=folders[0].read_config().algorithm.overlong_tokens,
    )
    for folder in folders:
        assert_same_update(assets, folder, expected)
        assert metrics_of(folder, "clipped")[0] > 0


@pytest.mark.slow
def test_the_sapo_example_without_cut_responses_gives_the_weights_of_trl(assets, tmp_path):
    settings = "grpo algorithm.loss=real_hpc.examples.sapo:sapo +algorithm.options.tau_neg=3"
    settings += " algorithm.loss_mean=sequence algorithm.mask_truncated=true"
    calls = {name: FOUR_RANKS[name] for name in ("actor_generate", "reward_infer")}
    calls["actor_train"] = call(dp=2, pp=2)
    folder = run(tmp_path / "run", three_updates(assets, settings), calls=calls, ranks=4)
    model = load_reference(assets / "actor")
    theirs = trl_loss(model, {"loss_type": "sapo", "sapo_temperature_neg": 3.0}, mask_truncated=True)
    assert_same_update(assets, folder, replay(assets, folder, model, theirs))
    assert 0 < metrics_of(folder, "truncated")[0] < 1


@pytest.mark.slow
def test_dual_clip_with_an_entropy_bonus_gives_the_weights_of_plain_torch(assets, tmp_path, device):
    settings = "grpo algorithm.dual_clip=1.05 algorithm.entropy_coef=0.1 algorithm.recompute_logprobs=true"
    folders = on_one_rank_and_on_four(tmp_path, three_updates(assets, settings), device)
    model, capped = load_reference(assets / "actor"), []

    def terms(each):
        logits = model(torch.tensor([sum(each["ids"], [])])).logits[0, len(each["prompt_ids"]) - 1 : -1]
        ratio, advantage = (token_logprobs(model, *each["ids"]) - each["old"]).exp(), each["advantage"]
        objective = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        if advantage < 0:
            capped.append((objective < 1.05 * advantage).any())
            objective = torch.maximum(objective, 1.05 * advantage)
        return -objective - 0.1 * torch.distributions.Categorical(logits=logits).entropy()

    expected = replay(assets, folders[0], model, lambda samples: torch.cat(list(map(terms, samples))).mean())
    assert any(capped)
    for folder in folders:
        assert_same_update(assets, folder, expected)


@pytest.mark.slow
def test_distillation_from_a_larger_teacher_gives_the_weights_of_plain_torch(assets, tmp_path):
    teacher = save_model(tmp_path / "teacher", "qwen3", seed=5, hidden_size=64, vocab_size=67)
    settings = f"distill reference.path={teacher} reward.path=null"
    folders = on_one_rank_and_on_four(tmp_path, three_updates(assets, settings))
    model, teacher = load_reference(assets / "actor"), load_reference(teacher).requires_grad_(False)

    def terms(each):
        advantage = token_logprobs(teacher, *each["ids"]) - each["old"]
        ratio = (token_logprobs(model, *each["ids"]) - each["old"]).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)

    expected = replay(assets, folders[0], model, lambda samples: torch.cat(list(map(terms, samples))).mean())
    for folder in folders:
        assert_same_update(assets, folder, expected)


@pytest.mark.slow
def test_in_bfloat16_gspo_clips_nothing_in_its_first_minibatch(assets, tmp_path, device):
    """Against the sampler's own log-probabilities, rounding alone would clip."""
    overrides = [*three_updates(assets, "gspo"), "dtype=bfloat16", "algorithm.minibatches=1", "iterations=2"]
    calls = {"actor_generate": call(dp=2), "reward_infer": call(), "actor_train": call(tp=2)}
    folder = run(tmp_path / "run", overrides, calls=calls, ranks=2, device=device)
    assert metrics_of(folder, "clipped") == [0, 0] and min(metrics_of(folder, "logprob_gap")) > 4e-4


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["", "lora.path=start"])
def test_in_bfloat16_recomputation_rounds_as_the_trainer_does(settings, assets, tmp_path):
    save_adapter(tmp_path / "start", assets / "actor")
    overrides = [*three_updates(assets, f"gspo {settings}"), "dtype=bfloat16", "optimizer.lr=0", "plan.tp=2"]
    assert metrics_of(run(tmp_path / "run", overrides, ranks=2), "clipped") == [0]


@pytest.mark.slow
def test_in_bfloat16_the_search_recomputes_with_the_tp_of_the_trainer(assets, tmp_path, capsys):
    plan = planned(
        *H100, "algorithm=gspo", "reward.function=gsm8k", "context_length=16384", "plan.seconds=2"
    ).plan
    assert plan["actor_infer"].layout.tp == plan["actor_train"].layout.tp
    calls = {name: call() for name in plan} | {"actor_train": call(tp=2)}
    prepare(tmp_path / "run", [*three_updates(assets, "gspo"), "dtype=bfloat16"], calls=calls, ranks=2)
    assert "actor_infer has another tp than actor_train" in capsys.readouterr().err


def test_a_switch_that_does_nothing_is_named(assets, tmp_path, capsys):
    prepare(tmp_path / "run", [*tiny(assets, "sft"), "algorithm.entropy_coef=0.1"])
    assert "algorithm=sft does not train with algorithm.entropy_coef" in capsys.readouterr().err


@pytest.mark.parametrize(("minibatches", "recomputes"), [(1, False), (2, True)])
def test_one_minibatch_needs_no_recomputation(minibatches, recomputes, assets, tmp_path):
    folder = prepare(tmp_path / "run", [*tiny(assets, "gspo"), f"algorithm.minibatches={minibatches}"])
    assert ("actor_infer" in read_json(folder.plan)["calls"]) == recomputes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("grpo algorithm.dual_clip=0.5", "dual_clip must be more than 1"),
        ("cispo algorithm.dual_clip=3", "clip_mode=weight"),
        ("grpo algorithm.overlong_tokens=11", "more than generation.max_new_tokens=10"),
        ("distill", "needs a teacher"),
    ],
)
def test_a_mistaken_switch_is_refused(settings, message, assets, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / "run", three_updates(assets, settings))


@pytest.mark.parametrize("loss_mean", ["token", "sequence", "constant"])
def test_the_entropy_bonus_is_a_mean_over_tokens_although_an_episode_sampled_none(loss_mean):
    response = torch.tensor([[[5, 6, 7], [5, -1, -1], [-1, -1, -1]]])
    entropy = torch.tensor([[[1.0, 2, 3], [6, 0, 0], [0, 0, 0]]])
    zeros = torch.zeros_like(entropy)

    def train(prompt, response, loss, data, count, **_):
        return {
            name: float(each / count.sum()) for name, each in loss(zeros, data | {"entropy": entropy}).items()
        }

    config = Config(algorithm=AlgorithmConfig(entropy_coef=0.1, loss_mean=loss_mean))
    context = Mock(config=config, minibatch=0, first_row=0, mean=lambda values: float(values.float().mean()))
    batch = {"prompt": None, "response": response, "old_logprobs": zeros}
    train_policy(SimpleNamespace(train=train), batch, context, zeros)
    assert context.log.call_args.kwargs["loss"] == pytest.approx(-0.1 * 3)
