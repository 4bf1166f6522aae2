"""`real_hpc.run` and `real_hpc.plan`, and the names of TRL's and verl's settings."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import real_hpc
from real_hpc.core.bounds import settings_of
from real_hpc.core.files import write_json
from real_hpc.core.run_folder import RunFolder
from real_hpc.launchers import peer_keys
from real_hpc.launchers.compose import compose_points
from tests.support.runs import ROOT, in_process, tiny


@pytest.mark.slow
def test_run_returns_the_results_from_any_thread(assets, tmp_path, capsys):
    handler = signal.getsignal(signal.SIGTERM)
    settings = f"plan=symmetric cluster.devices_per_node=1 data.eval_path={assets}/pairs.jsonl"
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(real_hpc.run, [*tiny(assets, "sft"), *settings.split()]).result(300)
    assert [line["iteration"] for line in result.metrics] == [1, 2, 3]
    assert result.evaluations[0]["loss"] == result.metrics[-1]["eval_loss"]
    assert result.path.parent == tmp_path / "runs" and (result.model / "model.safetensors").exists()
    assert "iteration 3/3" in capsys.readouterr().out and signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.slow
def test_plan_returns_a_sweep_and_prices_validation(assets):
    job = f"""algorithm=grpo model@actor=qwen2_5_7b reward.function=gsm8k cluster=dgx_h100 batch_size=8
        plan=symmetric plan.tp=4 actor.path=null data.path={assets}/prompts.jsonl
        data.eval_path={assets}/prompts.jsonl"""
    few, many = real_hpc.plan(f"-m {job} evaluation.responses=8,64")
    assert (few.label, few.metrics, few.model) == ("evaluation.responses=8", [], None)
    few, many = few.plan["estimate"], many.plan["estimate"]
    assert many["evaluation_seconds"] == pytest.approx(8 * few["evaluation_seconds"])
    assert 0 < few["evaluation_seconds"] < few["iteration_seconds"] == many["iteration_seconds"]


def test_the_wait_outlasts_a_pause_of_slurm(tmp_path, monkeypatch):
    """This squeue fails five times. The job has ended by then."""
    folder = RunFolder(shutil.copytree(ROOT / "tests/format_1/run", tmp_path / "run"))
    job = {"id": "7", "name": "job", "folder": str(folder.path)}
    write_json(folder.jobs, {"format": 1, "launcher": "slurm", "stages": {"execute": job}})
    (tmp_path / "squeue").write_text(
        f"#!/bin/sh\necho >> asked\n[ $(wc -l < asked) -gt 5 ] && exec touch {folder.finished}\n"
        "echo 'slurm_load_jobs error: Socket timed out on send/recv operation' >&2; exit 1"
    )
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr("real_hpc.api._command", lambda *_: folder.path)
    monkeypatch.setattr("real_hpc.launchers.slurm.queue.PATIENCE_SECONDS", 0)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    assert real_hpc.run().status["state"] == "done"

    (tmp_path / "asked").unlink()
    monkeypatch.setattr("real_hpc.launchers.slurm.queue.PATIENCE_SECONDS", 60)
    in_process("status", folder.path)
    assert len((tmp_path / "asked").read_text()) == 6

    (tmp_path / "asked").unlink()
    script = (tmp_path / "squeue").read_text()
    (tmp_path / "squeue").write_text(script.replace("Socket timed out", "Protocol authentication error"))
    assert real_hpc.run().status["state"] == "done"


def test_a_mistake_is_raised():
    with pytest.raises(real_hpc.UserError, match="Did you mean algorithm.group_size"):
        real_hpc.run(["algorithm=grpo", "num_generations=8"])
    with pytest.raises(real_hpc.UserError, match="as on the command line"):
        real_hpc.plan({"batch_size": 8})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("algorithm.num_generations", "algorithm.group_size"),
        ("+max_completion_length", "generation.max_new_tokens"),
        ("actor_rollout_ref.rollout.n", "algorithm.group_size"),
        ("actor_rollout_ref.rollout.val_kwargs.temperature", "evaluation.temperature"),
        ("+actor_rollout_ref.actor.optim.lr", "optimizer.lr"),
        ("critic.optim.lr", "optimizer.critic_lr"),
        ("data.train_files", "data.path"),
        ("lora.r", "lora.rank"),
        ("agent_func_path", "agent.function"),
        ("actor_rollout_ref.rollout.agent.agent_loop_config_path", "agent.function"),
    ],
)
def test_a_key_of_trl_or_verl_gets_our_name(theirs, ours):
    with pytest.raises(real_hpc.UserError, match=f"Did you mean {ours}"):
        compose_points([f"{theirs}=1"])


def test_every_suggested_name_exists():
    known = {key for key, _, _ in settings_of(real_hpc.Config())} | {"algorithm="}
    assert {ours.split()[0] for ours in peer_keys._OURS} <= known
