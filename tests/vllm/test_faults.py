"""A child that dies or hangs is survived, and one that samples from wrong weights stops the run."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from real_hpc.core.files import read_json
from real_hpc.core.run_folder import RunFolder
from real_hpc.launchers.slurm.queue import ask_slurm
from real_hpc.launchers.status import run_status
from real_hpc.supervision.restarts import read_restarts
from tests.support.plain_queue import PlainQueue
from tests.support.ranks import Execution, wait_until
from tests.support.runs import (
    assert_same_run,
    heal,
    in_process,
    logs_of,
    metrics_of,
    prepare,
    run,
    tiny,
    tokens_of,
)
from tests.support.slurm import CLUSTER, job_ids, wait_for_queue, without_accounting

pytestmark = pytest.mark.vllm
SETTINGS = ["algorithm.group_size=3", "iterations=5", "checkpoint.every=0", "generation.engine=vllm"]

# Each child notes its id. In its second batch, the second rank of a replica takes the next line of `faults`.
WITH_FAULTS = """
import os, pathlib, signal, sys, time
from vllm import LLM

folder = pathlib.Path({folder!r})
(folder / f"{{os.getpid()}}.child").touch()
updates = []

def finish(llm, finish=LLM.finish_weight_update):
    finish(llm)
    updates.append(None)
    faults = (folder / "faults").read_text().split()
    if len(updates) == 2 and os.environ["RANK"] == "1" and faults:
        (folder / "faults").write_text(" ".join(faults[1:]))
        llm.llm_engine.step = globals()[faults[0]]

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def hang():
    time.sleep(1000)

def wait():
    (folder / "waiting").touch()
    while (folder / "waiting").exists():
        time.sleep(0.05)
    del sys._getframe(1).f_locals["self"]._engine.step
    return []

LLM.finish_weight_update = finish
"""


def settings(assets, python):
    return [*tiny(assets, "grpo"), *SETTINGS, "plan.tp=2", f"generation.python={python}"]


@pytest.fixture(scope="module")
def unbroken(assets, python, tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken") / "run", settings(assets, python), ranks=2)


def plant(faults, forked_python):
    Path("faults").write_text(faults)
    return forked_python(WITH_FAULTS.format(folder=os.getcwd()))


def assert_no_child_is_left(count):
    def is_alive(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    children = [int(path.stem) for path in Path().glob("*.child")]
    assert len(children) == count
    wait_until(lambda: not any(map(is_alive, children)), 10)


@pytest.mark.parametrize("fault, cause", [("die", "vLLM"), ("hang", "actor_generate of iteration 2")])
def test_a_child_that_dies_or_hangs_is_survived(fault, cause, assets, unbroken, forked_python, tmp_path):
    overrides = [*settings(assets, plant(fault, forked_python)), "runtime.stuck_seconds=15"]
    folder = prepare(tmp_path / "run", overrides, ranks=2)
    assert heal(folder), logs_of(folder)
    [restart] = read_restarts(folder)
    assert cause in restart.failure.cause and restart.iteration == 1
    assert_same_run(folder, unbroken, exactly=True)
    assert_no_child_is_left(4)


def test_a_killed_child_with_kept_caches_loses_no_prompt(assets, forked_python, tmp_path):
    overrides = [*settings(assets, plant("die", forked_python)), "iterations=null", "epochs=1"]
    overrides += [
        "batch_size=2",
        "algorithm.group_size=2",
        "rollout.round_tokens=3",
        "rollout.keep_cache=true",
    ]
    folder = prepare(tmp_path / "run", overrides, ranks=2)
    assert heal(folder), logs_of(folder)
    [restart] = read_restarts(folder)
    assert "vLLM" in restart.failure.cause
    prompts = sorted(prompt for _, prompt, _ in tokens_of(folder))
    assert prompts == sorted([row["prompt"] for row in PlainQueue(assets, folder.read_config()).rows] * 2)


def test_a_hung_child_dies_with_its_killed_rank(assets, real_python, tmp_path):
    folder = prepare(tmp_path / "run", [*settings(assets, real_python), "plan.tp=1", "iterations=10000"])
    job = Execution(folder)
    wait_until(folder.metrics.exists, 200)
    [child] = [each for each in job.worker(0).children() if "child.py" in " ".join(each.cmdline())]
    Path(f"{child.pid}.child").touch()
    child.suspend()
    job.worker(0).send_signal(signal.SIGKILL)
    assert all(job.wait(30))
    assert_no_child_is_left(1)


@pytest.mark.slurm
@without_accounting
def test_on_slurm_a_killed_child_and_a_requeue_give_the_same_bits(slurm, assets, unbroken, forked_python):
    overrides = [*settings(assets, plant("die wait", forked_python)), *CLUSTER, "cluster.devices_per_node=2"]
    in_process("run", *overrides, "plan=symmetric", "run_dir=run")
    folder = RunFolder("run")
    wait_until(Path("waiting").exists, 300)
    ask_slurm("scancel", "--signal=USR2", job_ids(folder)["execute"])
    wait_until(lambda: list(folder.state.glob("*/stop")))
    os.remove("waiting")
    wait_for_queue()
    assert run_status(folder)["state"] == "done", logs_of(folder)
    [restart] = read_restarts(folder)
    assert "vLLM" in restart.failure.cause
    assert_same_run(folder, unbroken, exactly=True)
    assert_no_child_is_left(6)


# After the first update, one tensor is left out. With `is_hidden`, it keeps its old values.
LEFT_OUT = """
from vllm import LLM

first = {{}}

def update(llm, request, update=LLM.update_weights):
    tensors = dict(request["update_info"]["weights"])
    name = "model.layers.0.mlp.down_proj.weight"
    if name in first:
        tensors = tensors | first if {is_hidden} else {{key: tensors[key] for key in tensors if key != name}}
    else:
        first[name] = tensors[name].clone()
    update(llm, {{"update_info": {{"weights": list(tensors.items())}}}})

LLM.update_weights = update
"""
STALE_PREFIX_CACHE = """
from vllm import LLM
from vllm.v1.engine.llm_engine import LLMEngine

LLMEngine.reset_prefix_cache = lambda *_, **__: True
LLM.sleep = LLM.wake_up = lambda *_, **__: None
"""


@pytest.mark.parametrize(
    "planted, cause",
    [
        (LEFT_OUT.format(is_hidden=False), "left out values of model.layers.0.mlp.down_proj"),
        (LEFT_OUT.format(is_hidden=True), "stale or wrong weights"),
        (STALE_PREFIX_CACHE, "a stale prefix cache"),
    ],
    ids=["left out", "stale tensor", "stale prefix cache"],
)
def test_a_planted_fault_stops_the_run_before_it_updates(planted, cause, assets, forked_python, tmp_path):
    # Each iteration has the same prompts, and they are longer than a page.
    prompts = ["".join(f" w{3 + (row * 7 + at) % 50}" for at in range(40)) for row in range(2)]
    Path("long.jsonl").write_text("".join(f'{{"prompt": "{prompt}"}}\n' for prompt in prompts))
    overrides = [*settings(assets, forked_python(planted)), "plan.tp=1", "optimizer.lr=1e-2"]
    overrides += ["data.path=long.jsonl", "batch_size=2", "context_length=56", "max_prompt_length=40"]
    overrides += ["plan.cache_tokens=1024"]
    folder = prepare(tmp_path / "run", overrides)
    assert not heal(folder) and not read_restarts(folder)
    assert cause in read_json(folder.failure)["cause"]
    assert len(metrics_of(folder, "loss")) == folder.saved_iteration() == 1
