"""What `status` and a sweep's table say of unsaved work, shared failures and more nodes."""

import os
import re
import socket

import pytest

from real_hpc.core.files import append_lines
from real_hpc.core.periods import Period
from real_hpc.core.run_folder import FORMAT, runs_in
from real_hpc.core.stored import write_record
from real_hpc.experiment import Experiment
from real_hpc.launchers.launch_record import LaunchedJob, LaunchRecord
from real_hpc.launchers.resume import prepare_resume
from real_hpc.launchers.status import run_status
from real_hpc.report.progress import scaling_advice, sweep_rows
from real_hpc.supervision.state import Failure
from tests.support.runs import in_process, prepare
from tests.support.slurm import ONE_RANK


def record_a_dead_launcher(folder):
    jobs = {"execute": LaunchedJob(str(folder.path), running=True)}
    record = LaunchRecord("foreground", jobs, socket.gethostname(), os.getpid(), created=0)
    write_record(folder.jobs, record, format=FORMAT)


def test_status_and_resume_say_which_iterations_are_repeated(tmp_path, capsys):
    folder = prepare(tmp_path / "run", ["experiment=smoke", "iterations=6"])
    append_lines(folder.metrics, [{"iteration": number, "seconds": 10} for number in (1, 2, 3)])
    status = run_status(folder)
    assert (status["iteration"], status["saved_iteration"], status["seconds_left"]) == (3, 0, 60)
    told = "iterations 1 to 3 are not saved, so a resume or a restart begins with iteration 1"
    in_process("status", folder.path)
    assert told in capsys.readouterr().out
    prepare_resume([folder], [])
    assert told in capsys.readouterr().out


@pytest.mark.parametrize("is_users", [True, False])
def test_only_a_users_mistake_gets_the_advice_on_new_code(is_users, tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def f(completions): return [0] * len(completions)")
    folder = prepare(
        tmp_path / "run", ["experiment=smoke", "reward.function=mine.py:f", "reward.trial=false"]
    )
    record_a_dead_launcher(folder)
    write_record(folder.failure, Failure("execute", "a cause", users_mistake=is_users))
    in_process("status", folder.path)
    assert ("resume with --new-code" in capsys.readouterr().out) == is_users


def test_status_names_a_launcher_that_was_killed(tmp_path):
    folder = prepare(tmp_path / "run", ["experiment=smoke"])
    record_a_dead_launcher(folder)
    (folder.logs / "execute-0.log").touch()
    assert run_status(folder)["failure"]["cause"] == "the real-hpc command that ran the job was killed"


def test_a_sweep_s_times_are_those_of_the_last_stage(tmp_path):
    folder = prepare(tmp_path / "run", ["experiment=smoke", "iterations=9"])
    experiment = Experiment.load(folder)
    experiment.inputs.periods = [Period(3), Period(6)]  # The last stage has not begun.
    experiment.save_inputs()
    times = enumerate([9, 1, 1, 90, 20, 30], 1)
    append_lines(folder.metrics, [{"iteration": at, "seconds": seconds} for at, seconds in times])
    assert [row["seconds"] for row in sweep_rows(folder.path)] == [25]


def test_points_with_other_software_share_no_profile_job(tmp_path):
    in_process("render", "-m", "experiment=smoke", "cluster.wrapper=[],[env]", *ONE_RANK, "run_dir=sweep")
    assert all(folder.profile_tasks.exists() for folder in runs_in(tmp_path / "sweep").values())


def test_a_failed_profile_fails_every_point_that_shares_it(tmp_path):
    in_process("render", "-m", "experiment=smoke", "seed=0,1", *ONE_RANK, "run_dir=sweep")
    first, _ = runs_in(tmp_path / "sweep").values()
    assert [row.get("note") for row in sweep_rows(tmp_path / "sweep")] == [None, None]
    write_record(first.failure, Failure("profile", "no GPU"))
    assert [row.get("note") for row in sweep_rows(tmp_path / "sweep")] == ["failed", "failed"]


@pytest.mark.parametrize(
    ("speeds", "static_memory", "advice"),
    [
        ((1, 1.67, 2.05), (0.14, 0.13, 0.3), r"after nodes=2: 2x the devices give 1.23x the throughput.$"),
        ((1, 1.9, 3.5), (0.5, 0.7, 0.4), "still pay off.* From nodes=4 on, static memory is under 60%"),
    ],
)
def test_the_advice_on_nodes_names_the_knee_and_only_a_lasting_fall_in_memory(speeds, static_memory, advice):
    rows = [
        {"point": f"nodes={nodes}", "devices": 8 * nodes, "seconds": 1}
        | {"tokens_per_second": speed, "static_memory": share}
        for nodes, speed, share in zip((1, 2, 4), speeds, static_memory)
    ]
    assert re.search(advice, scaling_advice(rows))
