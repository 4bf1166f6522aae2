"""A run that cannot learn says why at once, and a streak stops it after a save."""

import json
import shutil
from pathlib import Path

import pytest

from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from real_hpc.core.manifest import Manifest
from real_hpc.experiment import Experiment
from real_hpc.launchers.resume import prepare_resume
from real_hpc.launchers.status import run_status
from real_hpc.metrics.learning_signal import SignalWatch
from real_hpc.metrics.totals import FinishedStep, StepResult
from real_hpc.report.progress import warnings_of
from real_hpc.runtime.call import check_state_survives_a_restart
from real_hpc.supervision.restarts import read_restarts
from tests.support.plain_tools import save_tool_assets, with_tools
from tests.support.runs import finish, heal, logs_of, metrics_of, prepare, run, tiny

SAPO = "algorithm.loss=real_hpc.examples.sapo:sapo"
# It kills its rank once, in iteration 3.
CONSTANT = """
import os, psutil
def f(completions, trainer_state):
    if trainer_state.global_step == 4 and os.path.exists("armed"):
        os.remove("armed")
        next(p for p in psutil.Process().parents() if "user_code.worker" not in str(p.cmdline())).kill()
    return [0.5] * len(completions)
"""


@pytest.mark.slow
def test_a_streak_survives_a_restart_and_stops_the_run_after_a_save(assets, tmp_path):
    Path("judge.py").write_text(CONSTANT)
    reward = ["reward.path=null", "reward.function=judge.py:f", "reward.workers=1", "reward.trial=false"]
    sizes = ["iterations=6", "runtime.flat_iterations=4", "checkpoint.every=0", "checkpoint.minutes=1e-9"]
    folder = prepare(tmp_path / "run", [*tiny(assets), *reward, *sizes, "generation.max_new_tokens=2"])
    Path("armed").touch()
    assert not heal(folder)
    [restart] = read_restarts(folder)
    assert restart.iteration > 0
    assert metrics_of(folder, "iteration") == [1, 2, 3, 4]
    assert folder.saved_iteration() == 4
    assert not folder.model.exists()
    cause = (
        "had no learning signal: every response was cut at generation.max_new_tokens; the reward is constant"
    )
    assert f"warning: iteration 1 {cause}" in logs_of(folder)
    assert f"iterations 1 to 4 {cause}" in read_json(folder.failure)["cause"]
    assert f"iterations 1 to 4 {cause}" in run_status(folder)["warnings"][0]

    Path("judge.py").write_text("def f(completion_ids): return [sum(ids) for ids in completion_ids]")
    prepare_resume([folder], [], new_code=True)
    assert run_status(finish(folder))["warnings"] == []


@pytest.mark.parametrize(
    ("algorithm", "metrics", "rewards", "cause"),
    [
        ("grpo", {"grad_norm": 0.1, "equal_rewards": 1.0}, [0, 1], "within every group are equal"),
        ("ppo", {"grad_norm": 0.1, "equal_rewards": 1.0}, [0, 1], None),
        ("grpo", {"grad_norm": 0.1, "equal_rewards": 0.9}, [0, 1], None),
        ("grpo", {"grad_norm": 0.0}, [], "no response was scored"),
        ("grpo", {"grad_norm": 0.0, "reward_errors": 5}, [-1, -1], "5 calls of the reward failed"),
        ("remax", {"grad_norm": 0.1, "greedy_reward": 0.0}, [1, 1], None),
        ("distill reference.path=teacher", {"grad_norm": 0.1}, [0, 0], None),
        (f"grpo {SAPO} algorithm.kl_coef=0", {"grad_norm": 0.1}, [0, 0], None),
        (f"grpo {SAPO} algorithm.kl_coef=0", {"grad_norm": 0.0}, [0, 0], "the reward is constant"),
        (f"grpo {SAPO} algorithm.kl_coef=0.1", {"grad_norm": 0.1}, [0, 0], "the reward is constant"),
        ("sft", {"grad_norm": 0.0}, None, "the gradient is zero"),
        ("generate", {}, [1, 1], None),
    ],
)
def test_the_cause_is_named(algorithm, metrics, rewards, cause, assets, tmp_path):
    sizes = ["algorithm.group_size=2"] * (rewards is not None) + ["runtime.flat_iterations=1"]
    name, *settings = algorithm.split()
    shutil.copytree(assets / "actor", "teacher")
    folder = prepare(tmp_path / "run", [*tiny(assets, name), *sizes, *settings])
    watch = SignalWatch(Experiment.load(folder), Manifest())
    watch.observe({"iteration": 1} | metrics, [FinishedStep(None, None, StepResult(reward_range=rewards))])
    if cause is None:
        assert (watch.reason_to_end(), warnings_of(folder)) == (None, [])
    else:
        assert cause in watch.reason_to_end()
        assert cause in warnings_of(folder)[0]


BROKEN_TOOL = '''
def twice(x: int) -> int:
    """Doubles.

    Args:
        x: A number.
    """
    raise KeyError("no licence")
def judge(completion_ids): return [len(ids) for ids in completion_ids]
'''


@pytest.mark.slow
def test_a_tool_that_always_raises_is_named_with_its_error(tmp_path):
    Path("broken.py").write_text(BROKEN_TOOL)
    code = ["tools.functions=broken.py:twice", "tools.environment=null", "reward.function=broken.py:judge"]
    folder = run(
        tmp_path / "run", with_tools(save_tool_assets(tmp_path), "grpo", *code, "iterations=1"), ranks=2
    )
    [warning] = run_status(folder)["warnings"]
    assert "every call of the tool twice failed" in warning
    assert "no licence" in warning
    assert warning in logs_of(folder)


GROWING_STATE = """
from real_hpc import ModelFunctionCallDef, auto
def train(model, batch, context):
    context.state["seen"] = "x" * 9_000_000 * (context.iteration > 1)
    count = (batch["completion"] >= 0).sum((1, 2))
    loss = lambda logprobs, _: {"loss": -logprobs.sum()}
    model.train(batch["prompt"], batch["completion"], loss, {}, count)
@auto
def growing(config):
    return [ModelFunctionCallDef("learn", "actor", "train", train, ["prompt", "completion"])]
"""


@pytest.mark.slow
def test_a_state_over_the_limit_ends_the_run_after_a_save(assets, tmp_path):
    Path("growing.py").write_text(GROWING_STATE)
    folder = prepare(tmp_path / "run", [*tiny(assets, "sft"), "algorithm.file=growing.py", "iterations=9"])
    assert not heal(folder)
    assert (
        "learn's context.state has 8.6 MiB as JSON, over the limit of 8" in read_json(folder.failure)["cause"]
    )
    assert not read_restarts(folder)
    manifest = json.loads((folder.saved_checkpoints()[-1] / "manifest.json").read_text())
    assert manifest["iteration"] == metrics_of(folder, "iteration")[-1] >= 2
    assert len(manifest["states"]["learn"]["seen"]) == 9_000_000


@pytest.mark.parametrize(
    ("state", "message"),
    [({"seen": [{3: 1}]}, r"state\['seen'\] has the key 3"), ({"seen": {1, 2}}, "holds a set")],
)
def test_a_state_that_a_restart_would_change_is_refused(state, message):
    check_state_survives_a_restart({"kept": [1, 0.5, None, True, {"text": "a"}]}, "state")
    with pytest.raises(UserError, match=message):
        check_state_survives_a_restart(state, "state")


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "reward_model", "ppo"])
@pytest.mark.slow
def test_a_sound_run_has_a_signal_in_every_iteration(algorithm, assets, tmp_path):
    folder = run(tmp_path / "run", [*tiny(assets, algorithm), "iterations=2", "runtime.flat_iterations=1"])
    assert "no learning signal" not in logs_of(folder)
