"""Finished work is saved whatever ends an attempt, and nothing waits for ever."""

import json
import os
import shutil
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch.distributed as dist

from real_hpc.core.config import HardwareConfig
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from real_hpc.core.retries import TIME_SCALE
from real_hpc.core.run_folder import RunFolder
from real_hpc.experiment import Experiment
from real_hpc.launchers.resume import prepare_resume
from real_hpc.launchers.status import run_status
from real_hpc.metrics.logbook import Logbook
from real_hpc.planning.estimate.calls import analytic_profile
from real_hpc.planning.plans.changes import read_changes
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.profiling.cache import all_units, store_unit
from real_hpc.planning.search.planner import make_plan
from real_hpc.supervision import supervisor
from real_hpc.supervision.restarts import read_restarts
from real_hpc.supervision.state import Attempt
from real_hpc.supervision.supervisor import Heartbeats
from tests.support.ranks import Execution, wait_until
from tests.support.runs import (
    PPO_CALLS,
    assert_same_run,
    call,
    finish,
    heal,
    in_process,
    logs_of,
    metrics_of,
    prepare,
    run,
    tiny,
)

pytestmark = pytest.mark.slow

# The file `errors` says what to raise in iteration 3, and how often.
REWARD = """
import builtins, os, pathlib, time
def f(completion_ids, trainer_state):
    if trainer_state.global_step >= 4 and os.path.exists("errors"):
        name, left = pathlib.Path("errors").read_text().split()
        if name == "hang":
            pathlib.Path("hanging").touch()
            time.sleep(1000)
        if int(left):
            (draft := pathlib.Path(str(os.getpid()))).write_text(f"{name} {int(left) - 1}")
            draft.replace("errors")  # another replica may be reading it
            raise getattr(builtins, name)("the judge is away")
    return [len(ids) % 3 for ids in completion_ids]
"""
SETTINGS = ["iterations=4", "checkpoint.every=0", "reward.workers=1", "reward.retries=1"]


def with_reward(assets, path, *settings, **options):
    (path.parent / "judge.py").write_text(REWARD)
    return prepare(
        path, [*tiny(assets), *SETTINGS, f"reward.function={path.parent}/judge.py:f", *settings], **options
    )


@pytest.fixture(scope="module")
def unbroken(assets, tmp_path_factory):
    return finish(with_reward(assets, tmp_path_factory.mktemp("unbroken") / "run", ranks=2))


def test_a_reward_s_passing_error_is_retried(assets, unbroken, tmp_path):
    folder = with_reward(assets, tmp_path / "run", ranks=2)
    Path("errors").write_text("ConnectionError 1")
    assert_same_run(finish(folder), unbroken, exactly=True)
    assert "will be tried again" in logs_of(folder)


@pytest.mark.parametrize("error", ["ValueError", "ConnectionError"])
def test_a_reward_that_always_raises_ends_the_run_with_the_sound_iterations_saved(
    error, assets, unbroken, tmp_path
):
    folder = with_reward(assets, tmp_path / "run", ranks=2)
    Path("errors").write_text(f"{error} 1000")
    assert not heal(folder) and not read_restarts(folder)
    assert "the judge is away" in read_json(folder.failure)["cause"] and folder.saved_iteration() == 2
    os.remove("errors")
    prepare_resume([folder], [])
    assert_same_run(finish(folder), unbroken, exactly=True)


def test_a_rescue_saves_zero3_s_parts_and_master_weights(assets, tmp_path):
    calls = dict.fromkeys(PPO_CALLS, call(dp=2, zero3=True)) | {"actor_generate": call(tp=2)}
    calls["critic_train"] = call(dp=2, zero3=True, offload=True)
    unbroken = finish(with_reward(assets, tmp_path / "unbroken", "dtype=bfloat16", calls=calls, ranks=2))
    folder = with_reward(assets, tmp_path / "run", "dtype=bfloat16", calls=calls, ranks=2)
    Path("errors").write_text("ValueError 1000")
    assert not heal(folder) and folder.saved_iteration() == 2
    os.remove("errors")
    prepare_resume([folder], [])
    assert_same_run(finish(folder), unbroken, exactly=True)


def test_a_stop_saves_without_waiting_for_a_long_iteration(assets, tmp_path):
    folder = with_reward(assets, tmp_path / "run", "reward.timeout_seconds=1000")
    Path("errors").write_text("hang 1")
    job = Execution(folder)
    try:
        wait_until(Path("hanging").exists)
        job.processes[0].terminate()
        wait_until(lambda: folder.saved_iteration() == 2, 30)
    finally:
        job.processes[0].kill()


def test_a_stop_during_an_update_saves_when_that_iteration_ends(assets):
    code = """
from real_hpc.runtime import call
run = call.RunningCall.run
def held(call, *given):
    if call.context.iteration == 4: time.sleep(1000)
    outputs = run(call, *given)
    if call.context.iteration == 3 and call.call.kind == "train":
        open("updated", "w").close()
        while os.path.exists("updated"): time.sleep(0.02)
    return outputs
call.RunningCall.run = held"""
    folder = patched(assets, code, "iterations=9", "checkpoint.every=0", algorithm="ppo")
    job = Execution(folder)
    try:
        wait_until(Path("updated").exists)
        job.processes[0].terminate()
        wait_until(lambda: list(folder.state.glob("*/rescue*2")), 30)
        Path("updated").unlink()
        wait_until(Path("updated").exists)  # PPO's second model
        Path("updated").unlink()
        wait_until(lambda: folder.saved_iteration() == 3, 30)
    finally:
        job.processes[0].kill()


def test_a_save_s_time_is_measured_again_on_another_number_of_ranks(unbroken, tmp_path):
    folder = RunFolder(shutil.copytree(unbroken.path, tmp_path / "run"))
    prepare_resume([folder], ["iterations=7"])
    assert folder.read_timings().save_seconds
    ranks = folder.read_config().cluster.world_size % 2 + 1
    prepare_resume([folder], ["plan=symmetric", "cluster.nodes=1", f"cluster.devices_per_node={ranks}"])
    assert folder.read_timings().save_seconds is None


def test_a_save_comes_before_the_first_evaluation_and_by_the_clock(assets, tmp_path):
    held_out = [f"data.eval_path={assets}/pairs.jsonl", "evaluation.every=1", "checkpoint.keep=9"]
    for name, setting, saved in (
        ("evaluation", "checkpoint.every=0", "13"),
        ("clock", "checkpoint.minutes=1e-9", "123"),
    ):
        folder = run(tmp_path / name, [*tiny(assets, "sft"), *held_out, setting])
        assert "".join(path.name[-1] for path in folder.saved_checkpoints()) == saved
    assert set(read_json(folder.timings)) == {"save_seconds", "evaluation_seconds"}


def test_resume_neither_replaces_nor_restarts_a_finished_run(unbroken, tmp_path):
    extended, emptied = (type(unbroken)(shutil.copytree(unbroken.path, tmp_path / name)) for name in "ab")
    shutil.rmtree(emptied.checkpoints)
    with pytest.raises(UserError, match="has no intact checkpoint"):
        prepare_resume([emptied], ["iterations=7"])
    prepare_resume([extended], ["iterations=5"])
    earlier, later = (
        path / "model.safetensors" for path in (finish(extended).earlier_models / "1", extended.model)
    )
    assert earlier.read_bytes() == (unbroken.model / "model.safetensors").read_bytes() != later.read_bytes()


def test_wandb_is_given_no_step_of_its_own_so_that_it_keeps_a_redone_iteration(
    unbroken, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    experiment = Experiment.load(type(unbroken)(shutil.copytree(unbroken.path, tmp_path / "run")))
    experiment.config.logging.wandb_project = "trial"
    Logbook(experiment, 2).write({"iteration": 3, "loss": 1.0, "seconds": 2.0}, 0.0)
    wandb.init().define_metric.assert_called_once_with("*", step_metric="iteration")
    wandb.init().log.assert_called_once_with({"iteration": 3, "loss": 1.0, "seconds": 2.0})


def test_skipped_updates_show_in_status_and_a_streak_ends_the_run(assets, tmp_path, capsys):
    settings = ["optimizer.lr=1e20", "iterations=12", "runtime.skipped_iterations=2"]
    folder = prepare(tmp_path / "run", [*tiny(assets, "sft"), *settings])
    assert not heal(folder) and not folder.model.exists()
    assert "has skipped every update for 2 iterations" in read_json(folder.failure)["cause"]
    in_process("status", folder.path)
    assert "warning: updates were skipped" in capsys.readouterr().out


# Patches the process that imports it. An algorithm file is the way into a rank.
PATCH = """
import errno, os, pathlib, time, torch
from real_hpc.algorithms.{0} import {0}
if "REAL_HPC_LOCAL" in os.environ:
{1}
"""


def patched(assets, code, *settings, algorithm="sft", **options):
    Path("patch.py").write_text(
        PATCH.format(algorithm, "".join(f"    {line}\n" for line in code.splitlines()))
    )
    overrides = [*tiny(assets, algorithm), f"algorithm.file=patch.py:{algorithm}", *settings]
    return prepare(Path("run").absolute(), overrides, **options)


SHORT_PATIENCE = f"os.environ[{TIME_SCALE!r}] = '0.1'\n"


@pytest.mark.parametrize("hangs", ["logging", "export"])
def test_a_master_or_an_export_that_hangs_ends_with_the_cause(hangs, assets):
    code = {
        "logging": "from real_hpc.metrics import logbook\nos.mkfifo('run/timeline.jsonl')\n"
        "logbook.drop_lines_after = lambda path, done: 0",
        "export": "from real_hpc.models.hub_format import Export\n"
        "Export.write_weights = lambda *_: time.sleep(1000)",
    }
    folder = patched(assets, SHORT_PATIENCE + code[hangs], "runtime.stuck_seconds=4", "runtime.restarts=0")
    assert not heal(folder)
    assert hangs in (cause := read_json(folder.failure)["cause"]) and "did not end in" in cause


# In iteration 3, rank 0 fails while rank 1 is in `wait`.
FAILS_BESIDE_A_WAIT = """
import ctypes, faulthandler, signal
from real_hpc.runtime.call import RunningCall
def fail_or_wait(call, *given, run=RunningCall.run):
    while call.context.iteration == 3:
        if torch.distributed.get_rank():
            pathlib.Path("waiting").touch()
            wait(1000)
        elif os.path.exists("waiting"): 1 / 0
        time.sleep(0.02)
    return run(call, *given)
RunningCall.run = fail_or_wait
"""


def test_showing_the_stacks_does_not_endanger_a_rescue(assets):
    """faulthandler's dump crashes a busy process now and then. Here its signal always kills."""
    code = FAILS_BESIDE_A_WAIT + "wait = time.sleep\nfaulthandler.unregister(signal.SIGRTMIN)"
    folder = patched(assets, code, "checkpoint.every=0", ranks=2)
    assert Execution(folder).wait_as_srun() and folder.saved_iteration() == 2, logs_of(folder)
    assert "in fail_or_wait" in (folder.logs / "execute-1.log").read_text()


def test_a_rank_that_is_stuck_with_the_gil_shows_its_stacks(assets):
    code = SHORT_PATIENCE + FAILS_BESIDE_A_WAIT + "wait = ctypes.PyDLL(None).sleep"
    folder = patched(assets, code, "checkpoint.every=1", ranks=2)
    assert Execution(folder).wait_as_srun()
    assert "in fail_or_wait" in (folder.logs / "execute-1.log").read_text()


def test_a_save_that_a_failed_rank_never_joins_is_made_by_the_rescue(assets):
    code = """
from real_hpc.checkpoints.saving import Saver
if torch.distributed.get_rank(): Saver.save = lambda *_: 1 / 0"""
    folder = patched(assets, SHORT_PATIENCE + code, "checkpoint.every=2", ranks=2)
    assert Execution(folder).wait_as_srun() and folder.saved_iteration() == 2, logs_of(folder)


def test_a_slow_save_may_end_after_the_rescue_is_refused(assets):
    code = """
from real_hpc.runtime import call
from real_hpc.checkpoints import saving
write, run = saving.write_tensors, call.RunningCall.run
saving.write_tensors = lambda *given: (time.sleep(5), write(*given))[1]
def fail_after_the_update(call, *given):
    outputs = run(call, *given)
    if call.context.iteration == 3: time.sleep(1), 1 / 0
    return outputs
call.RunningCall.run = fail_after_the_update"""
    folder = patched(assets, SHORT_PATIENCE + code, "checkpoint.every=2")
    assert Execution(folder).wait_as_srun() and folder.saved_iteration() == 2, logs_of(folder)


def test_an_export_whose_save_stalls_is_written_by_the_next_attempt(assets):
    code = """
from real_hpc.runtime import call
from real_hpc.checkpoints import saving
write, run = saving.write_tensors, call.RunningCall.run
def stall(path, *given):
    if path.parent.name.startswith(".2-"): time.sleep(1000)
    return write(path, *given)
def fail_before_the_update(call, *given):
    if call.context.iteration == 4: time.sleep(1), os.close(-1)
    return run(call, *given)
if os.environ["REAL_HPC_ATTEMPT"] == "0":
    saving.write_tensors, call.RunningCall.run = stall, fail_before_the_update"""
    folder = patched(assets, SHORT_PATIENCE + code, "export.every=2", "iterations=4")
    assert heal(folder) and read_restarts(folder), logs_of(folder)
    assert sorted(path.name[-1] for path in folder.exports.iterdir()) == ["2", "4"], logs_of(folder)


def test_a_rescue_outlasts_a_late_record_and_an_error_in_asking_for_it(assets):
    code = """
from real_hpc.runtime.call import RunningCall
from real_hpc.runtime.master import Master
from real_hpc.supervision import state
def before(owner, name, action):
    function = getattr(owner, name)
    setattr(owner, name, lambda *given, **named: (action(*given), function(*given, **named))[1])
errors = [OSError(errno.EIO, "Input/output error")]
def fail_once(path, *_):
    if path.name.startswith("rescue-") and errors: raise errors.pop()
before(RunningCall, "run", lambda call, *_: call.context.iteration == 3 and 1 / 0)
before(state, "write_record", lambda *_: time.sleep(1.5))
before(Master, "_finish_training", lambda _, iteration, *__: time.sleep(3 * (iteration == 2)))
before(pathlib.Path, "touch", fail_once)"""
    folder = patched(assets, code, "checkpoint.every=0")
    assert Execution(folder).wait_as_srun() and folder.saved_iteration() == 2, logs_of(folder)


def test_a_beat_that_cannot_be_read_does_not_mean_that_rank_0_has_left(tmp_path):
    attempt = Attempt.from_environment(RunFolder(tmp_path), "execute")
    beats = Heartbeats(attempt, 60)
    assert beats.read(0) is None
    attempt.beat_file(0).mkdir(parents=True)
    assert beats.read(0) == ""


@pytest.mark.parametrize(("ranks", "silent"), [(1, None), (2, "node")])
def test_only_another_rank_s_unreadable_beat_counts_as_silence(ranks, silent, tmp_path, monkeypatch):
    monkeypatch.setenv("REAL_HPC_LOCAL", f"job:0:{ranks}")
    monkeypatch.setattr(supervisor, "time", clock := MagicMock())
    attempt = Attempt.from_environment(RunFolder(tmp_path), "execute")
    beats = Heartbeats(attempt, 60)
    watched = attempt.beat_file(beats.neighbour)
    watched.parent.mkdir(parents=True)
    watched.write_text("node 100")
    clock.monotonic.return_value = 100
    assert beats.silent_node() is None
    watched.unlink()
    watched.mkdir()  # so that it can be neither read nor written
    for clock.monotonic.return_value in range(120, 300, 20):
        found = beats.silent_node()
    assert found == silent


def test_one_error_in_reading_a_manifest_costs_nothing(assets):
    code = """
read, errors = pathlib.Path.read_bytes, [OSError(errno.EIO, "Input/output error")]
def read_bytes(path):
    if path.name == "manifest.json" and errors and os.path.exists("armed"):
        os.remove("armed")
        raise errors.pop()
    return read(path)
pathlib.Path.read_bytes = read_bytes"""
    folder = finish(patched(assets, code, "iterations=2"))
    first = metrics_of(folder, "seconds")
    prepare_resume([folder], ["iterations=3"])
    Path("armed").touch()
    assert metrics_of(finish(folder), "seconds")[:2] == first
    assert not Path("armed").exists()
    assert not list(folder.checkpoints.glob("damaged*"))


def test_training_goes_on_while_a_checkpoint_is_written(assets, tmp_path):
    code = """
from real_hpc.checkpoints import saving
write = saving.write_tensors
def held(*given):
    while os.path.exists("hold"): time.sleep(0.02)
    return write(*given)
saving.write_tensors = held"""
    folder = patched(assets, code, "checkpoint.every=2", "iterations=4")
    Path("hold").touch()
    job = Execution(folder)
    wait_until(lambda: run_status(folder)["iteration"] == 4)
    assert not folder.saved_checkpoints()
    os.remove("hold")
    assert job.wait() == [0]
    [expected] = run(tmp_path / "shorter", [*tiny(assets, "sft"), "iterations=2"]).saved_checkpoints()
    assert read_json(folder.saved_checkpoints()[0] / "manifest.json") == read_json(expected / "manifest.json")


def test_a_searched_plan_that_runs_out_of_memory_is_replaced_by_a_smaller_one(assets, tmp_path):
    code = """
from real_hpc.training.optimizer import ShardedAdam
if os.environ["REAL_HPC_ATTEMPT"] == "0": ShardedAdam.step = lambda *_: torch.empty(2**50)"""
    folder = patched(assets, code, "plan=heuristic", "cluster.device_memory_gb=1")
    experiment = Experiment.load(folder)
    profile = analytic_profile(experiment.workload, HardwareConfig("sheet", 1, 1, 1, 1), 2**30)
    for unit in all_units(experiment):
        curves = profile.models["actor", 1] if "shape" in unit else profile.device
        curves = curves | {"pack": profile.device["copy"]}  # only a CPU has this curve
        store_unit(folder.own_profile, unit, curves, "sheet", 2**30)
    first = make_plan(experiment.config.plan, experiment.workload, profile, 0.9 * 2**30)
    first.write(folder.plan)
    assert heal(folder), logs_of(folder)
    [restart], [change] = read_restarts(folder), read_changes(folder.plan_changes)
    assert (restart.kind, change.action) == ("memory", "switch")
    assert PlanDocument.read(folder.plan).estimate.memory_limit_bytes < first.estimate.memory_limit_bytes


def test_another_user_s_messages_are_ignored(assets, tmp_path):
    folder = prepare(tmp_path / "run", [*tiny(assets, "sft"), "iterations=30"], ranks=2)
    job = Execution(folder)
    [address] = wait_until(lambda: list(folder.state.glob("*/address-*.json")))
    store = dist.TCPStore("127.0.0.1", read_json(address)["port"], timeout=timedelta(seconds=30))
    for message in ("{}", "not JSON", json.dumps({"step": 0, "start": 0, "end": 0})):
        store.queue_push("reports", message)
    store.set("order/25", "{}")
    assert job.wait() == [0, 0] and metrics_of(folder, "iteration") == list(range(1, 31))
    assert address.stat().st_mode & 0o077 == 0


def test_a_run_works_with_a_low_limit_on_open_files_and_with_high_descriptors(assets, tmp_path):
    code = """
import resource
assert len(set(resource.getrlimit(resource.RLIMIT_NOFILE))) == 1
held = [open(os.devnull) for _ in range(1100)]"""
    folder = patched(assets, code, "reward.function=gsm8k_format", "iterations=1", algorithm="ppo")
    assert Execution(folder, {"OPEN_FILES": "256"}).wait() == [0], logs_of(folder)
