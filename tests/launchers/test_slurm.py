"""Against the real Slurm of the sandbox."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from real_hpc.core.errors import UserError
from real_hpc.core.files import write_atomically
from real_hpc.core.run_folder import RunFolder, runs_in
from real_hpc.experiment import Experiment
from real_hpc.launchers import doctor
from real_hpc.launchers.cli import dispatch
from real_hpc.launchers.slurm.queue import ask_slurm, queued_jobs
from real_hpc.launchers.status import run_status
from tests.support.ranks import wait_until
from tests.support.runs import (
    REAL_HPC,
    ROOT,
    assert_same_run,
    cli,
    in_process,
    logs_of,
    metrics_of,
    run,
    stages_after,
    tiny,
)
from tests.support.slurm import CLUSTER, ON_SLURM, ONE_RANK, job_ids, wait_for_queue, without_accounting

pytestmark = ON_SLURM
both_ways = pytest.mark.parametrize(
    "slurm", [True, False], indirect=True, ids=["accounting", "no accounting"]
)
AWKWARD = 'it\'s "100%j" $(touch owned) #1'


def quoted(key, text):
    return f"{key}='" + text.replace("'", "\\'") + "'"


def test_the_three_job_chain_on_two_nodes_gives_the_local_weights(assets, tmp_path):
    folder, overrides = RunFolder(tmp_path / AWKWARD), [*tiny(assets), "critic.path=null"]
    site = shutil.copytree(ROOT / "examples/site/templates/plain", tmp_path / "site")
    cluster = [
        "cluster.nodes=2",
        "cluster.devices_per_node=2",
        f"cluster.template_dir={site}",
        "plan.seconds=1",
        f"+cluster.environment.PYTHONPATH={tmp_path}",
    ]
    # The compute nodes seem to have another build of torch, as in a container.
    write_atomically(tmp_path / "torch-2.13.1.dist-info/METADATA", "Name: torch\nVersion: 2.13.1+other\n")
    Path("cache").touch()  # so nothing can be written there, as in a read-only home
    in_process("run", *overrides, *CLUSTER, *cluster, quoted("run_dir", AWKWARD))
    for stage, job in job_ids(folder).items():
        submitted = ask_slurm("scontrol", "write", "batch_script", job, "-")
        assert (
            submitted == (folder.scripts / f"{stage}.sbatch").read_text()
            and f'--comment="real-hpc {stage}"' in submitted
        )
    assert run_status(folder)["stages"]["execute"]["reason"] in ("Dependency", "None")
    wait_for_queue()
    assert run_status(folder)["state"] == "done", logs_of(folder)
    assert_same_run(folder, run(tmp_path / "local", overrides))
    assert not list(tmp_path.rglob("owned"))


@without_accounting
def test_a_sweep_of_a_custom_algorithm_profiles_once_and_ends_in_a_table(tmp_path, capsys):
    shutil.copy(ROOT / "examples/best_of_n.py", tmp_path)
    settings = [
        "algorithm=custom",
        "algorithm.file=best_of_n.py",
        "model@actor=tiny",
        "reward.function=gsm8k_format",
        "data=synthetic",
    ]
    settings += [*ONE_RANK, "tokens_per_iteration=256", "iterations=2", "plan.seconds=1"]
    in_process("run", "-m", "context_length=32,64", *settings, "run_dir=sweep")
    folders = runs_in(tmp_path / "sweep").values()
    assert len({job_ids(folder)["profile"] for folder in folders}) == 1
    wait_for_queue()
    assert [metrics_of(folder, "tokens") for folder in folders] == [[256, 256]] * 2
    assert cli("status", "sweep").stdout.count("measured") == 2 and (tmp_path / "sweep/report.html").exists()
    stages = stages_after(folders, replace(Experiment.load(next(iter(folders))), folder=RunFolder("unused")))
    in_process("run", "context_length=48", *settings, "run_dir=later")
    assert list(job_ids(RunFolder("later"))) == stages


def test_a_signalled_job_saves_and_requeues_itself(assets, tmp_path):
    (tmp_path / "held.py").write_text(
        "import os, time\ndef f(completions):\n    while os.path.exists('hold'): "
        "time.sleep(0.05)\n    return [0]"
    )
    folder, overrides = (
        RunFolder("run"),
        [*tiny(assets), "iterations=5", "checkpoint.every=0", "reward.function=held.py:f"],
    )
    expected = run(tmp_path / "local", overrides)
    in_process("render", *overrides, *ONE_RANK, "plan=symmetric", "run_dir=run")
    assert not queued_jobs()
    Path("hold").touch()
    job = subprocess.run(
        ["run/submit.sh"], capture_output=True, text=True, check=True, timeout=60
    ).stdout.split()[1]
    wait_until(folder.owner.exists)
    ask_slurm("scancel", "--signal=USR2", job)
    wait_until(lambda: list(folder.state.glob("*/stop")))
    assert run_status(folder)["state"] == "running"
    os.remove("hold")
    wait_for_queue()
    assert len(list(folder.state.glob("execute-*"))) == 2, logs_of(folder)
    assert_same_run(folder, expected, exactly=True)


@both_ways
def test_a_failed_stage_cancels_those_behind_it(tmp_path):
    (tmp_path / "profile.sbatch.j2").write_text(
        '{% extends "real_hpc/profile.sbatch.j2" %}'
        "{% block modules %}echo no such module; exit 3\n{% endblock %}"
    )
    in_process("experiment=smoke", *ONE_RANK, f"cluster.template_dir={tmp_path}", "run_dir=run")
    wait_for_queue(60)
    status = json.loads(cli("status", "run", "--json").stdout)
    assert [stage["state"] for stage in status["stages"].values()] == ["failed", "cancelled", "cancelled"]
    assert "no such module" in status["failure"]["cause"] and Path(status["failure"]["log"]).is_file()


def test_a_script_that_slurm_refuses_keeps_all_out_of_the_queue(tmp_path):
    known_jobs = ask_slurm("squeue", "--states=all", "--format=%i").split()
    with pytest.raises(UserError, match="sbatch refused .*execute.sbatch"):
        in_process("-m", "experiment=smoke", *ONE_RANK, "cluster.execute.memory_gb=1,9000", "run_dir=sweep")
    assert set(ask_slurm("squeue", "--states=all", "--format=%i").split()) <= set(known_jobs)
    assert not (tmp_path / "sweep").exists()


HELD = ["experiment=smoke", *ONE_RANK, "cluster.directives.begin=now+1hour"]


@pytest.mark.parametrize("slurm", ["limits"], indirect=True)
def test_a_sweep_beyond_the_site_s_limit_on_queued_jobs_says_what_to_do():
    ask_slurm("sacctmgr", "--immediate", "modify", "user", "root", "set", "MaxSubmitJobs=2")
    wait_until(lambda: "MaxSubmitJobs=2" in ask_slurm("scontrol", "show", "assoc_mgr"), pause=0.2)
    with pytest.raises(UserError, match="room for 2 of 3.* at most 2 of the 3 points"):
        in_process("-m", *HELD, "plan=symmetric", "seed=1,2,3", "run_dir=sweep")
    wait_for_queue(20)


@without_accounting  # with it, Slurm replaces an account that it does not know
def test_slurm_s_variables_reach_the_job_and_change_nothing_that_we_read(monkeypatch):
    variables = {
        "SBATCH_ACCOUNT": "team",
        "SBATCH_JOB_NAME": "mine",
        "SBATCH_WAIT": "1",
        "SBATCH_EXCLUSIVE": "",
    }
    variables |= {"SQUEUE_PARTITION": "cpu", "SQUEUE_STATES": "R", "SCANCEL_PARTITION": "cpu"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    in_process(*HELD, "plan=symmetric", "run_dir=run")
    assert ask_slurm("squeue", "--noheader", "--format=%a %j %h") == "team mine NO\n"
    assert run_status(RunFolder("run"))["state"] == "pending"
    in_process("cancel", "run")
    wait_for_queue(20)


def test_cancel_reaches_neither_a_copy_s_original_nor_the_other_points(capsys):
    in_process("-m", *HELD, "seed=1,2", "run_dir=sweep")
    first, second = runs_in(Path("sweep")).values()
    in_process("cancel", shutil.copytree(second.path, "copy"))
    in_process("cancel", first.path)
    states = [run_status(folder)["state"] for folder in (first, second, RunFolder("copy"))]
    assert states == ["cancelled", "pending", "stopped"]
    assert {job.id for job in queued_jobs() if job.state == "PENDING"} == set(job_ids(second).values())
    in_process("resume", "sweep")
    told = capsys.readouterr().err
    assert "holds the files of the sweep's profile job" in told and f"{second.path} is still running" in told
    in_process("cancel", second.path)
    wait_for_queue(20)


@both_ways
def test_status_says_why_a_job_waits_and_cancel_ends_it(capsys):
    in_process("experiment=smoke", *ONE_RANK, "+cluster.profile.directives.begin=now+1hour", "run_dir=run")
    wait_until(lambda: run_status(RunFolder("run"))["stages"]["profile"]["reason"] == "BeginTime", pause=0.5)
    RunFolder("run").metrics.write_text("a damaged line\n")
    in_process("cancel", "run")
    RunFolder("run").metrics.unlink()
    wait_for_queue(20)
    assert run_status(RunFolder("run"))["state"] == "cancelled"


def test_a_job_for_gpus_is_told_that_this_torch_has_no_cuda(capsys, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", None)
    job = ["experiment=smoke", *ONE_RANK, "plan=symmetric", "+cluster.execute.directives.begin=now+1hour"]
    in_process("run", *job)
    assert "has no CUDA" not in capsys.readouterr().err
    in_process("run", *job, "cluster.device=cuda")
    assert "has no CUDA" in capsys.readouterr().err


def test_awkward_text_reaches_slurm_and_the_job_unchanged(tmp_path):
    text = AWKWARD + " \\ `id`"
    (tmp_path / "execute.sbatch.j2").write_text(
        '{% extends "base.sbatch.j2" %}{% block command %}printf %s "$NOTE" > note\n{% endblock %}'
    )
    (tmp_path / "conf/cluster").mkdir(parents=True)
    site = {"defaults": ["slurm"], "device": "cpu", "devices_per_node": 1, "template_dir": str(tmp_path)}
    site |= {
        "environment": {"NOTE": text + "\ntouch owned"},
        "execute": {"directives": {"comment": text + "\ntouch owned"}},
    }
    (tmp_path / "conf/cluster/ours.yaml").write_text(json.dumps(site))
    in_process("--config-dir", "conf", "experiment=smoke", "cluster=ours", "plan=symmetric", "run_dir=run")
    assert (
        ask_slurm(
            "squeue",
            "--noheader",
            "--states=all",
            "--format=%k",
            f"--jobs={job_ids(RunFolder('run'))['execute']}",
        )
        == text + "\\ntouch owned\n"
    )
    wait_for_queue(30)
    assert Path("note").read_text() == text + "\ntouch owned" and not Path("owned").exists()


@pytest.mark.parametrize("style", ["gres", "gpus-per-node", "gpus"])
def test_slurm_accepts_each_style_of_gpu_request(style):
    site = [
        "--config-dir",
        ROOT / "examples/site/conf",
        "cluster=our_site",
        "cluster.nodes=2",
        f"cluster.gpu_request={style}",
    ]
    in_process("render", "experiment=smoke", *site, "profile.cache_dir=cache", "run_dir=run")
    for stage in ("profile", "search", "execute"):
        script = Path(f"run/sbatch/{stage}.sbatch")
        ask_slurm("sbatch", "--test-only", str(script))
        assert (f"#SBATCH --{style}=" in script.read_text()) == (stage != "search")


@pytest.mark.parametrize(
    "example, words", [("modules", "module load cuda"), ("apptainer", "apptainer exec --nv")]
)
def test_the_example_templates_render_valid_shell(example, words, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_for_files")
    site = [
        "--config-dir",
        ROOT / "examples/site/conf",
        "cluster=our_site",
        f"cluster.template_dir={ROOT}/examples/site/templates/{example}",
    ]
    in_process("render", "experiment=smoke", *site, "profile.cache_dir=cache", "run_dir=run")
    assert words in Path("run/sbatch/execute.sbatch").read_text()
    subprocess.run(["bash", "-n", "run/sbatch/execute.sbatch"], check=True)
    assert not any(
        b"hf_not_for_files" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file()
    )


def test_a_run_inside_an_allocation_submits_nothing(tmp_path):
    command = [REAL_HPC, "experiment=smoke", *ONE_RANK, "cluster.nodes=2", "plan=symmetric", "run_dir=run"]
    # As in `srun --pty bash`, the command itself is a step that holds cores of the allocation.
    shell = ["salloc", "--partition=gpu", "--nodes=2", "srun", "--nodes=1", "--ntasks=1"]
    result = subprocess.run([*shell, *command], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and "submitted" not in result.stdout, result.stderr
    assert metrics_of(RunFolder("run"), "iteration") == [1, 2, 3]


def test_doctor(capsys, monkeypatch):
    assert dispatch(["doctor", *ONE_RANK, "cluster.partition=lost"]) == 1
    assert "partition lost is missing" in capsys.readouterr().out
    pauses = []
    monkeypatch.setattr(
        doctor, "time", SimpleNamespace(sleep=lambda pause: (pauses.append(pause), time.sleep(1)))
    )
    in_process("doctor", *ONE_RANK, "cluster.nodes=2")
    said = capsys.readouterr()
    assert "is not used" not in said.err
    assert "two plans agree" in said.out and pauses[0] < pauses[-1] <= 60
