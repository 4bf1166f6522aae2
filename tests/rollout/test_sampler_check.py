"""A run stops before it updates if its sampler has other weights. tests/vllm plants faults in vLLM."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from real_hpc.core.trajectory import Group, Trajectory
from real_hpc.rollout.batch import BatchTrajectories
from real_hpc.rollout.sampler_check import check_gap, with_gap
from real_hpc.runtime.hosted import ShardedModel
from real_hpc.supervision.restarts import read_restarts
from tests.support.runs import call, heal, metrics_of, prepare, run, tiny

pytestmark = pytest.mark.slow

# From its second filling on, the generating layout's copy of the weights is not the trained one.
FAULTY_TRANSFER = """
from real_hpc import auto
from real_hpc.algorithms.grpo import grpo
from real_hpc.runtime.hosted import ShardedModel

fills = []

def reallocate(model, layout, reallocate=ShardedModel.reallocate):
    reallocate(model, layout)
    fills.append(layout)
    if len(fills) > 1 and layout in model.pipelines:
        for parameter in model.pipelines[layout].stage.parameters():
            parameter.data.mul_(0.9)

@auto
def faulty(config):
    if not hasattr(ShardedModel, "is_faulty"):
        ShardedModel.reallocate, ShardedModel.is_faulty = reallocate, True
    return grpo.calls(config)
"""
ROUNDS = ["rollout.round_tokens=6", "rollout.correct_stale_tokens=false"]
APART = {"actor_generate": call(1), "reward_infer": call(), "actor_train": call()}


@pytest.fixture
def faulty(assets, tmp_path, monkeypatch):
    monkeypatch.setattr(ShardedModel, "is_faulty", True, raising=False)  # the launch imports the file here
    Path("faulty.py").write_text(FAULTY_TRANSFER)
    overrides = [*tiny(assets, "grpo"), "algorithm.kl_coef=0", "algorithm.file=faulty.py:faulty"]
    return lambda *more: prepare(tmp_path / "run", [*overrides, *more], calls=APART, ranks=2)


ALL_SKIPPED = ["reward.path=null", "reward.function=constant.py:f", "reward.trial=false", "reward.workers=1"]


@pytest.mark.parametrize("settings", [[], ROUNDS, ALL_SKIPPED], ids=["synchronous", "rounds", "all skipped"])
def test_wrong_weights_in_the_sampler_stop_the_run_before_the_update(settings, faulty):
    Path("constant.py").write_text("def f(completions): return [0.0] * len(completions)")
    folder = faulty(*settings)
    assert not heal(folder) and not read_restarts(folder)
    assert "the sampler and the trainer disagree" in read_json(folder.failure)["cause"]
    assert folder.saved_iteration() == len(metrics_of(folder, "loss")) == 1


@pytest.mark.parametrize("sampled", [math.nan, -math.inf])
def test_a_sampler_that_gives_no_finite_log_probability_is_stopped(sampled):
    trajectory = Trajectory()
    trajectory.extend([4, 5], [-1.0, sampled], 0)
    trajectories = BatchTrajectories(Config(), [0], [None])
    trajectories.add([Group("sample", 0, np.array([3]), [trajectory])])
    expected = trajectories.fresh_logprobs("sample", 0, torch.tensor([[3]]), torch.tensor([[[4, 5]]]))
    loss, data = with_gap(lambda *_: {}, {}, expected)
    metrics = {name: float(value) for name, value in loss(torch.tensor([-1.0, -2.0]), data).items()}
    with pytest.raises(UserError, match="disagree"):
        check_gap(Config(dtype="bfloat16"), True, metrics)


def test_a_limit_of_zero_never_stops(faulty):
    folder = faulty("runtime.logprob_gap_limit=0")
    assert heal(folder) and min(metrics_of(folder, "logprob_gap")[1:]) > 0.005


def test_neither_old_tokens_nor_bfloat16_stop_a_sound_run(assets, tmp_path):
    overrides = [*tiny(assets, "grpo"), "optimizer.lr=0.02"]
    stale = run(tmp_path / "stale", [*overrides, "rollout.round_tokens=4"])
    assert max(metrics_of(stale, "logprob_gap")) > 0.05  # this metric counts tokens of every age
    rounded = run(tmp_path / "rounded", [*overrides, "dtype=bfloat16", "generation.temperature=0.2"])
    assert max(metrics_of(rounded, "logprob_gap")) > 0.005
