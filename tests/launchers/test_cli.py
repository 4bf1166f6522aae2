"""The command line on this machine."""

import json
import os
import re
import signal
import subprocess
from unittest.mock import Mock

import psutil
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json, read_lines
from real_hpc.core.run_folder import RunFolder, runs_in
from real_hpc.launchers.compose import compose_points
from real_hpc.launchers.job_list import jobs_for
from real_hpc.launchers.resume import prepare_resume
from real_hpc.report.progress import iterations_done
from tests.support.ranks import wait_until
from tests.support.runs import REAL_HPC, ROOT, cli, in_process, metrics_of, prepare, run, stages_after, tiny


@pytest.fixture(scope="module")
def smoke(tmp_path_factory, profile_cache):
    folder = RunFolder(tmp_path_factory.mktemp("smoke") / "a run")
    settings = [
        "cluster.device=cpu",
        f"run_dir={folder.path}",
        f"profile.cache_dir={profile_cache}",
        "logging.wandb_project=trial",
    ]
    return folder, cli("experiment=smoke", *settings, env=os.environ | {"HF_HUB_OFFLINE": "1"})


@pytest.mark.slow
def test_smoke_runs_the_whole_chain_offline(smoke):
    folder, result = smoke
    first, _, last = metrics_of(folder, "reward")
    assert f"The reward went from {first:.3g} to {last:.3g}. See report.html and model/" in result.stdout
    assert "measured profile" in result.stdout and result.stderr == "" and "\x1b" not in result.stdout
    assert all(log.read_text() == "" for log in folder.logs.glob("execute-1*"))
    assert (
        metrics_of(folder, "estimated_seconds")
        == [read_json(folder.plan)["estimate"]["iteration_seconds"]] * 3
    )
    assert len(list(read_lines(folder.samples))) == 24 and folder.report.exists()
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder.model, output_loading_info=True)
    assert not any(loading.values())
    assert model(
        **transformers.AutoTokenizer.from_pretrained(folder.model)("Hi", return_tensors="pt")
    ).logits.shape == (1, 2, 257)


@pytest.mark.slow
def test_curves_reach_tensorboard_and_wandb(smoke):
    folder, _ = smoke
    events = EventAccumulator(str(folder.path / "tensorboard")).Reload().Scalars("reward")
    assert [event.value for event in events] == pytest.approx(metrics_of(folder, "reward"))
    [log] = folder.path.glob("wandb/offline-run-*/*.wandb")
    assert log.read_bytes().count(b"critic_loss") >= 3


@pytest.mark.slow
def test_another_experiment_reuses_the_profile_and_measured_lengths(smoke, profile_cache, tmp_path):
    settings = [
        "experiment=smoke",
        "plan=heuristic",
        "batch_size=20",
        "context_length=256",
        "actor.config.num_hidden_layers=9",
    ]
    folder = prepare(tmp_path / "run", [*settings, f"profile.cache_dir={profile_cache}"], ranks=2)
    folder.metrics.write_text('{"iteration": 1, "seconds": 1, "response_length": 3}\n')
    [experiment] = prepare_resume([folder], ["plan=search"])
    assert [job.job_type for job in jobs_for([experiment])] == stages_after([smoke[0]], experiment)
    assert experiment.workload.lengths.mean_response == 3


@pytest.mark.slow
def test_help_and_status_import_no_torch(smoke):
    for arguments in (["--help"], ["status", smoke[0].path, "--json"]):
        result = cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert "real_hpc" in result.stderr and " torch" not in result.stderr
    status = json.loads(result.stdout)
    assert (status["state"], status["iteration"], list(status["stages"])) == (
        "done",
        3,
        ["profile", "search", "execute"],
    )


def test_the_demo_applies_only_when_nothing_is_named():
    assert "SmolLM2" in compose_points(["iterations=1"])[0].config.actor.path
    for override in (
        "algorithm=grpo",
        "model@actor=tiny",
        "data.path=a.csv",
        "data=synthetic",
        "reward.function=gsm8k",
    ):
        config = compose_points([override])[0].config
        assert (config.actor.path, config.reward.path, config.iterations, config.optimizer.lr) == (
            None,
            None,
            None,
            None,
        )


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("batchsize=4", "no key batchsize. Did you mean batch_size"),
        ("lr=1", "Did you mean optimizer.lr"),
        ("+optimizer.rate=1", "no key optimizer.rate"),
        ("algorithm=grop", "no algorithm=grop. Did you mean grpo"),
        ("batch_size=many", "batch_size: Value 'many'"),
        ("batch_size=0", "batch_size must be more than 0"),
        ("dtype=bf16", "dtype=bf16 is not one of"),
        ("data.path=a(b", "cannot read"),
        ("batch_size=2,4", "multirun"),
        ("algorithm.minibatches=9", "more than batch_size"),
        ("generation.max_new_tokens=128", "^a prompt and a response of .* do not fit in context_length=128"),
        ("--batch_size 4", "write batch_size=VALUE"),
        ("--optimizer.lr=1", "write optimizer.lr=VALUE"),
        ("plan=symmetric cluster.device_memory_gb=0.0001", "up to 38 tokens.* plan.micro_batch_tokens"),
        ("actor.path=./missing", "is not a folder"),
        ("actor.config=null", "name a model"),
        ("reward.function=missing.py:f", "missing.py does not exist"),
        (
            "plan=symmetric plan.tp=3 cluster.devices_per_node=3",
            "tp=3 is no multiple of the model's 2 KV heads",
        ),
        ("cluster.device_memory_gb=0.0001", "no plan fits"),
        ("+cluster.environment.HF_TOKEN=abc", "looks like a secret"),
        ("-m context_length=128,16", "at context_length=16: .*prompts.jsonl, line 1: the prompt has"),
        pytest.param(
            "cluster.device=cuda",
            "this machine has 0",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU"),
        ),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(arguments, message, tmp_path):
    with pytest.raises(UserError, match=message):
        in_process("experiment=smoke", "cluster.device=cpu", *arguments.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_mistake_exits_2_and_an_old_run_is_never_overwritten(smoke):
    assert "Did you mean status" in cli("statsu", status=2).stderr
    before = smoke[0].metrics.read_text()
    with pytest.raises(UserError, match="is not empty.*real-hpc resume"):
        in_process("experiment=smoke", f"run_dir={smoke[0].path}")
    assert smoke[0].metrics.read_text() == before


@pytest.mark.slow
def test_a_killed_rank_restarts_and_ctrl_c_under_a_pipe_saves_and_leaves_no_process(assets, tmp_path):
    folder = RunFolder(tmp_path / "run")
    command = [
        REAL_HPC,
        *tiny(assets, "sft"),
        "plan=symmetric",
        "cluster.device=cpu",
        "iterations=100000",
        "checkpoint.every=0",
        "run_dir=run",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as launcher:
        try:
            wait_until(lambda: iterations_done(folder))
            psutil.Process(launcher.pid).children(recursive=True)[-1].kill()
            next(line for line in launcher.stdout if line.startswith(b"warning: restarting"))
            next(line for line in launcher.stdout if line.startswith(b"iteration"))
            family = psutil.Process(launcher.pid).children(recursive=True)
            pids = {process.pid for process in family}
            listening = [
                each.laddr.ip
                for each in psutil.net_connections()
                if each.pid in pids and each.status == "LISTEN"
            ]
            with pytest.raises(UserError, match="still running"):
                in_process("resume", folder.path)
            launcher.stdout.close()  # Ctrl-C ends `tee` too
            launcher.send_signal(signal.SIGINT)
            assert launcher.wait(60)
        finally:
            launcher.kill()
    assert len(family) == 4 and not any(process.is_running() for process in family)
    assert set(listening) == {"127.0.0.1"}
    assert (done := iterations_done(folder)) == folder.saved_iteration()
    assert f"iteration {done + 1}/{done + 1}" in cli("resume", folder.path, f"iterations={done + 1}").stdout


@pytest.mark.slow
def test_plan_needs_no_weights_and_a_sweep_ends_in_one_table(capsys, tmp_path):
    models = [
        "model@actor=llama3_70b",
        "model@critic=llama3_8b",
        "cluster=dgx_h100",
        "batch_size=512",
        "context_length=2048",
    ]
    in_process("plan", "-m", *models, "cluster.nodes=1,4,8", "plan.seconds=0.5", "run_dir=sweep")
    output = capsys.readouterr().out
    assert all(
        words in output for words in ("does not fit", "static memory", "analytic profile", "not on ours")
    )
    assert output.count("Generation: ") == 1
    small, large = (
        read_json(folder.plan)["estimate"]["iteration_seconds"]
        for folder in list(runs_in(tmp_path / "sweep").values())[1:]
    )
    assert small / 2.5 < large < small


def test_plan_says_what_its_defaults_made_of_the_request(capsys):
    in_process("plan", "model@actor=llama3_8b", "cluster=dgx_h100", "plan=heuristic", "cluster.nodes=2")
    engine, request, *rest = capsys.readouterr().out.splitlines()
    assert engine.startswith("Generation: the built-in engine, because vLLM is not installed")
    assert "add generation.engine=vllm" in engine
    assert all(key in "".join(rest) for key in ("reward.function", "mean_prompt", "mean_response"))
    assert request == (
        "ppo with actor 8.03B, reward 7.5B, reference 8.03B, critic 7.5B; batch_size=64, context_length=1024"
    )


def test_a_plan_guesses_nothing_that_is_given_and_its_folder_cannot_be_resumed(capsys):
    job = [
        "algorithm=grpo",
        "model@actor=qwen3_8b",
        "cluster=dgx_h100",
        "plan=heuristic",
        "reward.function=gsm8k",
        "lengths.mean_prompt=50",
        "lengths.mean_response=100",
        "run_dir=planned",
    ]
    in_process("plan", *job)
    assert not re.search("is taken at|is assumed", capsys.readouterr().out)
    with pytest.raises(UserError, match="is not empty. Choose another run_dir$"):
        in_process("run", *job)


def test_the_preview_says_when_texts_miss_the_chat_template(assets, tmp_path):
    (tmp_path / "own.txt").write_text("w4 w5 w6\n")
    for chat in (False, True):
        folder = prepare(tmp_path / str(chat), [*tiny(assets), "data.path=own.txt", f"data.chat={chat}"])
        assert ("only with data.chat=true" in folder.data_preview.read_text()) != chat


def test_a_plan_names_the_preset_of_a_model_that_it_cannot_download(monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=ConnectionError))
    with pytest.raises(UserError, match="give model@actor=qwen3_30b_a3b$"):
        in_process("plan", "actor.path=Qwen/Qwen3-30B-A3B", "cluster=dgx_h100")
    with pytest.raises(UserError, match="hf auth login`$"):
        in_process("plan", "actor.path=our/model", "cluster=dgx_h100")


@pytest.mark.slow
def test_the_custom_example_runs_from_outside_the_checkout(assets, tmp_path):
    source = (ROOT / "examples/best_of_n.py").read_text()
    (tmp_path / "mine.py").write_text(source)
    (tmp_path / "low.py").write_text(
        "def ids(completion_ids): return [ids[0] < 20 for ids in completion_ids]"
    )
    settings = [
        *tiny(assets, "custom"),
        "reward.path=null",
        "reward.function=low.py:ids",
        "algorithm.file=mine.py",
        "algorithm.group_size=4",
        "iterations=12",
        "optimizer.lr=0.01",
    ]
    rewards = metrics_of(run(tmp_path / "run", settings, ranks=2), "reward")
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 0.75 and source.count("\n") < 100
