"""`algorithm.advantage` and `algorithm.loss` change what they name, and keep the rest of an algorithm."""

import copy
import math
import re
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from real_hpc.algorithms import build_graph
from real_hpc.algorithms.own_functions import OwnLoss, own_advantages
from real_hpc.core.config import AlgorithmConfig, Config, ModelConfig, RewardConfig
from real_hpc.core.errors import UserError
from real_hpc.core.files import append_lines, read_lines
from real_hpc.core.graph import ADVANTAGES_KEY
from real_hpc.core.manifest import Manifest
from real_hpc.experiment import Experiment
from real_hpc.launchers.preflight.unused_settings import check_settings_are_used
from real_hpc.launchers.resume import prepare_resume
from real_hpc.metrics.learning_signal import SignalWatch
from real_hpc.metrics.totals import FinishedStep, StepResult
from tests.support.plain import assert_matches_plain
from tests.support.plain_queue import REWARD, PlainQueue
from tests.support.runs import assert_same_run, call, finish, logs_of, prepare, run, stopped_copy, tiny

GRPO = """
import random, numpy, torch

def advantage(rewards, scores, lengths, number, iteration, reward_weights, **_):
    drawn = torch.rand(1).item() + random.random() + numpy.random.rand()
    print(f"iteration {iteration} drew {drawn}", flush=True)
    assert len(number) == len(lengths) == 3 and lengths.min() >= 1 and list(scores) == ["f"]
    score = scores["f"] * reward_weights["f"]
    assert torch.equal(score, rewards)
    return (score - score.mean(1, keepdim=True)) / (score.std(1, keepdim=True) + 1e-4)

def loss(logprobs, old_logprobs, advantages, mask, **_):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
"""


@pytest.mark.slow
def test_grpo_through_both_functions_has_its_kl_and_its_queue_under_two_plans(assets, tmp_path):
    Path("mine.py").write_text(GRPO)
    Path("judge.py").write_text(REWARD)
    settings = """algorithm.advantage=mine.py:advantage algorithm.loss=mine.py:loss algorithm.group_size=3
        rollout.staleness=1 rollout.round_tokens=4 rollout.drop_equal_rewards=true batch_size=3
        reward.function=judge.py:f reward.model_weight=0 reward.workers=1 reward.trial=false
        checkpoint.every=1"""
    calls = {
        "actor_generate": call(0, dp=2),
        "reward_infer": call(1, dp=2),
        "reference_infer": call(2),
        "actor_infer": call(0, pp=2),
        "actor_train": call(0, dp=3, micro_batch_tokens=24),
    }
    folder = run(tmp_path / "run", [*tiny(assets, "grpo"), *settings.split()], calls=calls, ranks=3)
    assert folder.read_config().algorithm.kl_coef > 0
    assert_matches_plain(folder, PlainQueue(assets, folder.read_config()).run())
    assert all(sample["scores"] == {"f": sample["reward"]} for sample in read_lines(folder.samples))

    # The checkpoint must keep the scores of the groups that wait, and the run its own copy of the code.
    Path("mine.py").unlink()
    stopped = stopped_copy(folder, tmp_path / "stopped", 1)
    prepare_resume([stopped], ["plan=symmetric", "cluster.devices_per_node=2", "plan.tp=2"])
    assert_same_run(finish(stopped), folder)
    draws = re.findall(r"iteration (\d) drew (\S+)", logs_of(stopped))
    assert len(draws) > len(set(draws)) == len({number for _, number in draws}) == 3


def advantages_in_training(name, batch, **settings):
    """What an algorithm's train call gives its loss, on one replica."""
    config = Config(algorithm=AlgorithmConfig(name, group_size=3, kl_coef=0.3, **settings))
    config.reference = ModelConfig("teacher")
    config.reward = RewardConfig(function=["gsm8k"])
    train = build_graph(config).calls["actor_train"]
    context = SimpleNamespace(config=config, state={}, log=lambda **_: None)
    context.mean = lambda values: values.mean().item()
    seen = {}

    def record(prompt, response, loss, data, count, **_):
        seen.update(data)
        return {"tokens": 1, "first_tokens": 1, "weights": 1, "entropy": 0, "logprob_gap": 0}

    train.interface(SimpleNamespace(train=record), {key: batch[key] for key in train.inputs}, context)
    return seen["advantages"]


@pytest.mark.parametrize("name", ["rloo", "remax", "ppo", "distill"])
def test_the_other_algorithms_keep_their_own_terms_beside_the_function(name):
    torch.manual_seed(0)
    batch = {key: torch.randn(2, 3, 4) for key in ("old_logprobs", "reference_logprobs", "values")}
    batch |= {"prompt": torch.ones(2, 1), "response": torch.ones(2, 3, 4, dtype=torch.long)}
    reward = batch["reward"] = torch.randn(2, 3)
    greedy = batch["greedy_reward"] = torch.randn(2, 1)
    others_mean = (reward.sum(1, keepdim=True) - reward) / 2
    own = {"rloo": reward - others_mean, "remax": reward - greedy, "ppo": reward, "distill": 0 * reward}[name]
    built_in = advantages_in_training(name, batch)
    same = advantages_in_training(name, batch | {ADVANTAGES_KEY: own}, advantage="mine.py:f")
    other = advantages_in_training(name, batch | {ADVANTAGES_KEY: own + reward}, advantage="mine.py:f")
    torch.testing.assert_close(same, built_in)
    assert not torch.allclose(other, built_in)


def test_the_gdpo_example_scales_each_score_alone_and_passes_over_missing_ones():
    given = {"right": [[1, 0, 0], [1, 1, 1], [1, None, 0]], "brief": [[10, 30, 80], [None] * 3, [None] * 3]}
    scores = [[{name: given[name][row][at] for name in given} for at in range(3)] for row in range(3)]
    settings = AlgorithmConfig(advantage="real_hpc.examples.gdpo:gdpo")
    weights = {"right": 1, "brief": -0.5}
    ours = own_advantages(settings, 1, torch.ones(3, 3), scores, weights, torch.ones(3, 3), {}, "abc")

    def scaled(values):
        return [(value - statistics.mean(values)) / (statistics.stdev(values) + 1e-4) for value in values]

    sums = [a - b / 2 for a, b in zip(scaled(given["right"][0]), scaled(given["brief"][0]))] + [0, 0, 0]
    sums += scaled([1, 0.5, 0])
    assert ours.flatten().tolist() == pytest.approx(scaled(sums), abs=1e-5)
    with pytest.raises(UserError, match="`scores` is empty, because the run has no reward function"):
        own_advantages(settings, 1, torch.ones(1, 3), [[{}] * 3], {}, torch.ones(1, 3), {}, ["a"])


def test_the_gdpo_example_gives_equal_scores_exactly_no_advantage_beside_an_unscored_response():
    rewards = torch.tensor([[0.1] * 8, [0.3] * 8, [0.7] * 7 + [math.nan]])
    scores = [[{"f": each} for each in group] for group in rewards.nan_to_num().tolist()]
    settings = AlgorithmConfig(advantage="real_hpc.examples.gdpo:gdpo")
    assert not own_advantages(settings, 1, rewards, scores, {"f": 1}, rewards, {}, "abc").any()


def test_the_trial_has_the_rewards_weights_and_rows_of_every_source_in_use(assets, tmp_path):
    Path("mine.py").write_text(
        "import torch\n"
        "def f(rewards, reward_weights, level):\n"
        "    assert reward_weights == {'gsm8k_format': -2, 'model': 0.5}\n"
        "    return rewards * torch.tensor(level)[:, None]"
    )
    append_lines(Path("rated.jsonl"), [{"prompt": " w5", "level": 1}] * 9)
    append_lines(Path("unrated.jsonl"), [{"prompt": " w5"}] * 9)
    overrides = [*tiny(assets, "grpo"), "algorithm.advantage=mine.py:f", "reward.function=gsm8k_format"]
    overrides += ["reward.weights=[-2]", "reward.model_weight=0.5", "reward.trial=false"]
    prepare(tmp_path / "run", [*overrides, "data.path=[unrated.jsonl,rated.jsonl]", "data.weights=[0,1]"])
    with pytest.raises(UserError, match="algorithm.advantage raised .*NoneType"):
        prepare(tmp_path / "other", [*overrides, "data.path=[rated.jsonl,unrated.jsonl]"])


def test_an_unscored_response_gets_its_groups_mean_and_no_advantage():
    Path("unscored.py").write_text("def f(rewards): return rewards + rewards.sum(1, keepdim=True)")
    settings = AlgorithmConfig(advantage=f"{Path.cwd()}/unscored.py:f")
    rewards = torch.tensor([[1.0, math.nan, 3.0]])
    assert own_advantages(settings, 1, rewards, [[{}] * 3], {}, rewards, {}, ["a"]).tolist() == [[7, 0, 9]]


def test_a_loss_may_divide_by_the_mask_of_a_response_that_is_left_out():
    Path("mean.py").write_text("def f(logprobs, mask): return logprobs.sum(-1, True) / mask.sum(-1, True)")
    logprobs = torch.ones(1, 2, 3, requires_grad=True)
    mask = torch.tensor([[[True, True, False], [False] * 3]])
    loss = OwnLoss(AlgorithmConfig(loss=f"{Path.cwd()}/mean.py:f"), 1)
    loss(logprobs, logprobs, logprobs, mask, logprobs).sum().backward()
    assert logprobs.grad.tolist() == [[[1, 1, 0], [0, 0, 0]]]


MISTAKES = {
    "advantage": {
        "(rewards): return rewards.flatten()": r"shape \[prompts, responses\], here \[5, 8\]",
        "(rewards, level): return rewards": "takes 'level', which is not one of prompt, number",
        "(scores): return scores['gsm']": r"KeyError.*`scores` has \['gsm8k_format', 'model'\]",
        "(rewards): return (rewards - 1) / rewards.mean(1, keepdim=True)": "line 4.*must be finite",
        "(rewards): return (rewards - 1) / (1 - rewards.mean(1, keepdim=True))": "line 5.*must be finite",
        "(rewards): return (rewards - 1) / rewards.std(1, keepdim=True)": "line 4.*must be finite",
    },
    "loss": {
        "(logprobs, **_): return logprobs.mean()": "must return each token's loss",
        "(logprobs, advantages, **_): return logprobs * advantages.std()": "alone than among others",
        "(advantages, **_): return advantages": "has no gradient",
        "(logprobs, **_): return logprobs.log()": "not finite",
        "(logprobs, **_): return logprob": r"NameError.*line 1",
    },
}


def test_mistakes_are_found_before_queueing(assets, tmp_path, capsys):
    overrides = [*tiny(assets, "grpo"), "reward.function=gsm8k_format", "reward.trial=false"]
    sound = Experiment.load(prepare(tmp_path / "run", overrides))

    def check(**settings):
        config = copy.deepcopy(sound.config)
        vars(config.algorithm).update(settings)
        check_settings_are_used(Experiment(sound.folder, config, sound.inputs))

    for key, mistakes in MISTAKES.items():
        for number, (source, message) in enumerate(mistakes.items()):
            path = tmp_path / f"{key}_{number}.py"
            path.write_text(f"def f{source}")
            with pytest.raises(UserError, match=f"algorithm.{key}.*{message}"):
                check(**{key: f"{path}:f"})
    sapo = "real_hpc.examples.sapo:sapo"
    with pytest.raises(UserError, match="must name a function"):
        check(loss="real_hpc.examples.sapo")
    with pytest.raises(UserError, match="algorithm=generate has none"):
        check(name="generate", loss=sapo)
    capsys.readouterr()
    check(loss=sapo, clip=0.1, options={"tau_pos": 2, "tau_ngative": 1})
    warnings = capsys.readouterr().err
    assert "algorithm.clip is not used" in warnings
    assert "tau_ngative" in warnings and "tau_pos" not in warnings


def test_an_own_advantage_decides_whether_there_is_a_learning_signal(assets, tmp_path):
    overrides = [*tiny(assets, "grpo"), "algorithm.advantage=real_hpc.examples.gdpo:gdpo"]
    overrides += ["reward.function=gsm8k_format", "reward.trial=false", "runtime.flat_iterations=1"]
    watch = SignalWatch(Experiment.load(prepare(tmp_path / "run", overrides)), Manifest())

    def reason_after(result):
        watch.observe({"iteration": 1, "grad_norm": 0.1}, [FinishedStep(None, None, result)])
        return watch.reason_to_end()

    assert reason_after(StepResult(reward_range=[1, 1], has_advantage=True)) is None
    assert "gave 0 for every response" in reason_after(StepResult(reward_range=[0, 1], has_advantage=False))
