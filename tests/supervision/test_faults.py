"""Nothing hangs: each fault ends the job with its first cause, and the run then goes on unharmed."""

import os
import signal
import subprocess

import psutil
import pytest

from real_hpc.files import read_json
from real_hpc.launchers.resume import prepare_resume
from tests.support.ranks import Execution, wait_until
from tests.support.runs import PPO_CALLS, assert_same_run, call, finish, logs_of, prepare, run, tiny

# The fault happens once, on rank 1, inside critic_train of iteration 3.
FAULTY = """
import dataclasses, os, pathlib, signal, time, torch
from real_hpc import auto
from real_hpc.algorithms.ppo import ppo

def sleep_for_ever():
    time.sleep(1000)

def kill_during_the_save():
    from real_hpc.runtime import checkpoints
    write = checkpoints.write_tensors
    checkpoints.write_tensors = lambda *given: (write(*given), os.kill(os.getpid(), signal.SIGKILL))

def freeze_the_node():
    os.kill(os.getppid(), signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)

FAULTS = {
    "exception": lambda: 1 / 0,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "kill during a save": kill_during_the_save,
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "frozen node": freeze_the_node,
    "stuck": sleep_for_ever,
    "memory": lambda: torch.empty(2**50),
}

@auto
def faulty(config):
    *calls, last = ppo.calls(config)
    def interface(model, batch, context):
        if context.iteration == 3 and torch.distributed.get_rank() == 1 and "FAULT" in os.environ:
            FAULTS[os.environ["FAULT"]]()
        return last.interface(model, batch, context)
    return [*calls, dataclasses.replace(last, interface=interface)]
"""
PLAN = {
    "calls": dict(zip(PPO_CALLS, [call(dp=2), call(0), call(1), call(dp=2), call(0), call(dp=2)])),
    "ranks": 2,
}
SETTINGS = ["iterations=4", "checkpoint.every=1"]
IN_THE_CALL = (1, "critic_train, iteration 3")


@pytest.fixture(scope="module")
def unbroken(assets, tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken") / "run", tiny(assets) + SETTINGS, **PLAN)


@pytest.mark.parametrize(
    "fault, setting, cause, place",
    [
        ("exception", "seed=0", "ZeroDivisionError", IN_THE_CALL),
        ("kill", "seed=0", "killed by", IN_THE_CALL),
        ("kill during a save", "seed=0", "killed by", (1, "save critic_train, iteration 3")),
        ("stop", "runtime.silence_seconds=3", "has been stopped", IN_THE_CALL),
        ("frozen node", "runtime.silence_seconds=3", "rank 1 (", None),
        (
            "stuck",
            "runtime.stuck_seconds=3",
            "critic_train of iteration 3, on ranks 0 to 1, did not end",
            None,
        ),
        ("memory", "seed=0", "the plan's estimate was", IN_THE_CALL),
    ],
)
@pytest.mark.slow
def test_a_fault_is_named_and_survived(fault, setting, cause, place, assets, unbroken, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    folder = prepare(
        tmp_path / "run", [*tiny(assets), *SETTINGS, "algorithm.file=faulty.py:faulty", setting], **PLAN
    )
    job = Execution(folder, {"FAULT": fault})
    wait_until(folder.metrics.exists)
    wait_until(lambda: job.processes[0].exitcode, timeout=30)
    if fault == "frozen node":
        job.processes[1].kill()  # as srun does once a rank has left
    assert all(job.wait(30))
    failure = read_json(folder.failure)
    assert cause in failure["cause"] and place in (None, (failure["rank"], failure["step"])), logs_of(folder)
    assert fault != "stuck" or "sleep_for_ever" in logs_of(folder)
    prepare_resume([folder], ["runtime.stuck_seconds=null", "runtime.silence_seconds=60"])
    assert_same_run(finish(folder), unbroken, exactly=True)


@pytest.mark.parametrize("victim", ["master", "supervisor"])
@pytest.mark.slow
def test_killing_rank_0_ends_every_process(victim, assets, tmp_path):
    folder = prepare(
        tmp_path / "run", [*tiny(assets), "iterations=10000", "reward.function=gsm8k_format"], **PLAN
    )
    job = Execution(folder)
    wait_until(folder.metrics.exists)
    family = [
        child for process in job.processes for child in psutil.Process(process.pid).children(recursive=True)
    ]
    os.kill(job.worker(0).pid if victim == "master" else job.processes[0].pid, signal.SIGKILL)
    assert all(job.wait(30)) and len(family) == 6  # with each reward worker's keeper
    wait_until(
        lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in family), 10
    )


@pytest.mark.slow
def test_an_old_attempt_leaves_when_its_requeued_job_starts(assets, tmp_path):
    folder = prepare(tmp_path / "run", [*tiny(assets), "iterations=10000"], **PLAN)
    job = Execution(folder)
    wait_until(folder.metrics.exists)
    folder.owner.write_text('{"job": "the same", "attempt": "a newer one"}')
    assert all(job.wait(30)) and not folder.failure.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
@pytest.mark.slow
def test_a_full_disk_is_named_and_survived(assets, unbroken, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], check=True)
    try:
        folder = prepare(disk / "run", tiny(assets) + SETTINGS, **PLAN)
        assert all(Execution(folder).wait(60))
        assert "No space left" in read_json(folder.failure)["cause"] and folder.saved_checkpoints()
        subprocess.run(["mount", "-o", "remount,size=20m", disk], check=True)
        prepare_resume([folder], [])
        assert_same_run(finish(folder), unbroken, exactly=True)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
