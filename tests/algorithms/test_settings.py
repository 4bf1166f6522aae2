"""What the config says is what runs: a setting is read, named in a warning, or refused."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from real_hpc.algorithms import grpo, remax, rloo
from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.experiment import Experiment
from real_hpc.launchers.compose import compose_points, override_config
from real_hpc.launchers.preflight.settings import resolve_defaults
from real_hpc.launchers.preflight.unused_settings import check_settings_are_used
from tests.support.runs import in_process, prepare, tiny

GLOBAL = "# @package _global_\n"
DAPO = "algorithm:\n  name: dapo\n  minibatches: 4\n"


def config_of(arguments, files=None):
    for name, text in (files or {}).items():
        (path := Path("conf", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return compose_points(arguments.format(conf=Path("conf").absolute()).split(), demo=False)[0].config


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        ("algorithm.name=dapo algorithm.minibatches=4", {}),
        ("-cd conf experiment=mine", {"experiment/mine.yaml": "\ufeff---\n" + GLOBAL + DAPO}),
        ("-cd conf algorithm=mine", {"algorithm/mine.yaml": "name: dapo\nminibatches: 04\n"}),
        ("-cd conf -cn mine", {"mine.yaml": "defaults: [config, _self_]\n" + DAPO}),
        ("-cp {conf} -cn=mine", {"mine.yaml": DAPO}),
    ],
)
def test_a_name_brings_its_preset_and_the_users_values_win(arguments, files):
    config = dataclasses.replace(config_of(arguments, files), run_dir=None)
    assert config == config_of("algorithm=dapo algorithm.minibatches=4")


@pytest.mark.parametrize("flags", ["--cfg job", "--cfg job --package algorithm --resolve"])
def test_the_printed_config_has_a_names_preset(flags, capsys):
    compose_points([*flags.split(), "algorithm=dapo"])
    expected = capsys.readouterr().out
    compose_points([*flags.split(), "algorithm.name=dapo"])
    assert capsys.readouterr().out == expected and "group_size: 16" in expected


def test_other_names_bring_their_presets_in_a_sweep():
    points = compose_points(["-m", "algorithm.name=generate,gspo", "data.synthetic=true"])
    expected = [config_of(f"algorithm={name} data=synthetic") for name in ("generate", "gspo")]
    assert [point.config for point in points] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("algorithm=grpo algorithm.name=dapo", "keep one of them"),
        ("algorithm=sapo", "algorithm=sapo is not supported"),
        ("algorithm.name=kto", "algorithm=kto is not supported"),
        ("+lora.dropout=0.1", "dropout, which is not supported"),
        ("generation.min_p=0.1", "not supported"),
        ("evaluation.top_p=0.9", "not supported"),
        ("algorithm=capo", "there is no algorithm=capo"),
        ("cluster=dgx_h200", "give its data sheet"),
        ("data.seed=1", "There is seed, which may mean something else"),
        ("actor.name=qwen3_8b", "no key actor.name. `real-hpc"),
        ("-cd conf experiment=dropout", "dropout, which is not supported"),
        ("-cd conf experiment=bare", "as its first line"),
    ],
)
def test_advice_does_not_mislead(arguments, message):
    files = {
        "experiment/dropout.yaml": GLOBAL + "lora:\n  dropout: 0.1\n",
        "experiment/bare.yaml": DAPO,
    }
    with pytest.raises(UserError, match=message) as caught:
        config_of(arguments, files)
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("critic.lr", "optimizer.critic_lr"), ("optimiser.lr", "optimizer.lr"), ("lora.rnak", "lora.rank")],
)
def test_a_slip_is_corrected(typed, meant):
    with pytest.raises(UserError, match=f"Did you mean {meant}"):
        config_of(f"{typed}=1")


def test_texts_on_the_command_line_keep_their_spelling():
    texts = ["cluster.account=2026_01", "+cluster.environment.A=1.10", "+cluster.environment.B=true"]
    for config in (config_of(" ".join(texts)), override_config(Config(), texts)):
        assert config.cluster.account == "2026_01"
        assert config.cluster.environment == {"A": "1.10", "B": "true"}
    number = {"mine.yaml": "reference: {config: {rope_theta: 1e6}}"}
    for config in (config_of("reference.config.rope_theta=1e6"), config_of("-cp {conf} -cn mine", number)):
        assert config.reference.config == {"rope_theta": 1e6}
    points = compose_points(["-m", "cluster.qos=1e-5,high", "optimizer.lr=1e-5"])
    assert [point.config.cluster.qos for point in points] == ["1e-5", "high"]


@pytest.mark.parametrize(
    ("arguments", "lr"),
    [
        ("algorithm=grpo", 1e-6),
        ("algorithm=grpo lora.rank=8", 1e-5),
        ("algorithm=sft", 2e-5),
        ("algorithm=sft actor.path={conf}", 2e-4),
        ("algorithm=reward_model", 1e-5),
        ("algorithm=sft lora.rank=8 optimizer.lr=1e-6", 1e-6),
    ],
)
def test_the_default_rate_suits_the_algorithm_and_a_stored_rate_stays(arguments, lr):
    config = config_of(arguments, {"adapter_config.json": "{}"})
    resolve_defaults(config)
    assert config.optimizer.lr == lr
    resumed = override_config(config, ["iterations=9"])
    resolve_defaults(resumed)
    assert resumed.optimizer.lr == lr


@pytest.mark.parametrize(
    ("algorithm", "settings", "cause"),
    [
        ("grpo", "generation.temperature=0", "generation.temperature=0"),
        ("rloo", "generation.top_k=1", "generation.top_k=1"),
        ("remax", "generation.top_p=0.001", "generation.top_p"),
        ("grpo", "algorithm.group_size=1", "at least 2"),
        ("ppo", "reward.model_weight=0", "weight of 0"),
        ("dpo", "data.rejected_key=chosen", "both chosen|same"),
        ("distill", "reference.path={assets}/actor", "the teacher is the actor"),
    ],
)
def test_a_run_that_cannot_learn_is_refused(algorithm, settings, cause, assets, tmp_path):
    with pytest.raises(UserError, match=cause):
        prepare(tmp_path / "run", [*tiny(assets, algorithm), settings.format(assets=assets)])


@pytest.mark.parametrize(
    ("algorithm", "read", "unread"),
    [
        (
            "ppo",
            "algorithm.gamma=0.9 algorithm.kl_target=1 algorithm.kl_horizon=9 algorithm.importance_cap=2 "
            "algorithm.entropy_coef=0.1 optimizer.critic_lr=1 generation.top_k=5 plan.micro_batches=2",
            "algorithm.beta=1 algorithm.divide_by_deviation=false algorithm.overlong_penalty=2 "
            "reward.workers=1 reward.label=good cluster.partition=gpu data.delimiter=x plan.seconds=1",
        ),
        (
            "dr_grpo",
            "algorithm.clip=0.1 algorithm.reward_clip=1 algorithm.overlong_tokens=2",
            "algorithm.gamma=0.9 reference.path=absent critic.path=absent optimizer.critic_lr=1 "
            "evaluation.every=1 rollout.max_rounds=1 +algorithm.options.keep=1 algorithm.beta=0.1 "
            "algorithm.whiten_advantages=true data.chosen_key=good data.label_key=best "
            "generation.python=python",
        ),
        (
            "dpo",
            "algorithm.beta=1",
            "algorithm.group_size=2 algorithm.kl_coef=1 generation.max_new_tokens=9 critic.path=absent "
            "reward.path=absent optimizer.final_lr_ratio=0.1 logging.samples=-1 plan.cache_tokens=64",
        ),
    ],
)
def test_exactly_the_unread_settings_are_named(algorithm, read, unread, assets, tmp_path, capsys):
    prepare(tmp_path / "run", [*tiny(assets, algorithm), *read.split(), *unread.split()])
    lines = capsys.readouterr().err.replace(",", "").replace(":", "").splitlines()
    named = {word for line in lines for word in line.partition(" because")[0].split() if "." in word}
    assert named == {setting.lstrip("+").partition("=")[0] for setting in unread.split()}


def test_a_default_value_in_a_file_is_named_if_it_is_not_read(assets, tmp_path, capsys):
    config_of(
        "", {"experiment/mine.yaml": GLOBAL + "algorithm:\n  beta: 0.1\n  clip: 0.2\n  kl_target: null\n"}
    )
    overrides = [each for each in tiny(assets, "grpo") if not each.startswith("critic")]
    prepare(tmp_path / "run", ["-cd", "conf", "experiment=mine", *overrides])
    [warning] = capsys.readouterr().err.splitlines()
    assert "does not train with algorithm.beta" in warning and "kl_coef" in warning


def test_checking_a_stored_run_does_not_look_for_its_model(assets, tmp_path, capsys):
    """A trained actor is in the checkpoints, so its first folder may be gone by the time of a resume."""
    experiment = Experiment.load(prepare(tmp_path / "run", tiny(assets, "sft")))
    experiment.config.actor.path = str(tmp_path / "gone")
    at_launch = capsys.readouterr().err
    check_settings_are_used(experiment)
    assert capsys.readouterr().err == at_launch


def test_planning_names_its_unread_settings(tmp_path, capsys):
    settings = (
        "algorithm=sft model@actor=tiny cluster=dgx_h100 plan=symmetric plan.seconds=9 algorithm.clip=0.1"
    )
    in_process("plan", *settings.split(), f"run_dir={tmp_path}/plan")
    first, second = capsys.readouterr().err.splitlines()
    assert "algorithm.clip" in first and "plan.seconds" in second


def test_a_custom_algorithms_unread_settings_are_named(assets, tmp_path, capsys):
    Path("helpers.py").write_text(
        "def scale(settings):\n    return settings.beta * settings.options['scale']"
    )
    Path("mine.py").write_text(
        "import helpers\n"
        "from real_hpc import ModelFunctionCallDef, auto\n"
        "def train(model, batch, context):\n"
        "    helpers.scale(context.config.algorithm)\n"
        "    return {'ratio': batch['prompt'].clip(0, 1)}\n"
        "@auto\n"
        "def mine(config):\n"
        "    return [ModelFunctionCallDef('train', 'actor', 'train', train, ['prompt'])]\n"
    )
    settings = """algorithm.file=mine.py algorithm.beta=1 algorithm.kl_coef=0.1 +algorithm.options.scale=2
        +algorithm.options.scael=2 algorithm.clip=0.1 algorithm.ratio=sequence"""
    prepare(tmp_path / "run", [*tiny(assets, "custom"), *settings.split()])
    warnings = capsys.readouterr().err
    for key in ("kl_coef", "minibatches", "options.scael", "clip", "ratio"):
        assert f"algorithm.{key}" in warnings
    assert "algorithm.beta" not in warnings and "options.scale" not in warnings


@pytest.mark.parametrize("module", [grpo, rloo, remax])
@given(st.floats(-1e6, 1e6, width=32), st.lists(st.booleans(), min_size=2, max_size=17))
def test_equal_rewards_give_advantages_of_exactly_zero(module, value, is_unscored):
    """Adam would turn a rounding error into a step of the full learning rate."""
    reward = torch.full((1, len(is_unscored)), value).masked_fill(torch.tensor(is_unscored), torch.nan)
    batch = {
        "prompt": torch.zeros(1, 1),
        "response": torch.zeros(*reward.shape, 3),
        "reward": reward,
        "greedy_reward": torch.full((1, 1), value),
    }
    advantages = []

    def train(prompt, response, loss, data, count, entropy, skip):
        assert skip.all()
        advantages.append(data["advantages"])
        return dict.fromkeys(("tokens", "first_tokens", "weights", "entropy", "logprob_gap"), 1.0)

    context = SimpleNamespace(config=Config(), log=lambda **_: None, mean=torch.mean)
    module.actor_train(SimpleNamespace(train=train), batch, context)
    assert torch.equal(advantages[0], torch.zeros(*reward.shape, 1))
