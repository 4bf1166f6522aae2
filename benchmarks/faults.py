"""Seeded faults and real time limits on the Slurm sandbox. Every run must end with the unbroken run's bits.

python -m benchmarks.faults [--faults 30] [--parallel 3] [--time-limit]      (needs root)
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import print_table, real_hpc, run
from real_hpc.files import read_json, read_lines, write_json
from real_hpc.launchers.slurm.queue import ask_slurm, queued_jobs
from real_hpc.report.progress import iterations_done
from real_hpc.run_folder import RunFolder

SANDBOX = Path(__file__).parent.parent / "tests/slurm-sandbox"
KINDS = (
    "kill a worker",
    "kill rank 0",
    "kill during a save",
    "scontrol requeue",
    "stop a process",
    "fill the disk",
    "truncate a checkpoint",
    "stop a node",
)
SLURM = [
    "cluster=slurm",
    "cluster.partition=gpu",
    "cluster.nodes=2",
    "cluster.devices_per_node=1",
    "cluster.device=cpu",
]
LOCAL = ["cluster.devices_per_node=2", "cluster.device=cpu"]
PLAN = {
    "actor_generate": {"dp": 2},
    "reward_infer": {},
    "reference_infer": {"first_rank": 1},
    "critic_infer": {"pp": 2},
    "actor_train": {"dp": 2},
    "critic_train": {"first_rank": 1},
}
ITERATIONS = 12


def wait_until(condition: Callable[[], Any], seconds: float = 600, pause: float = 0.002) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s")
        time.sleep(pause)


def wait_for_job(folder: RunFolder) -> None:
    job = read_json(folder.jobs)["stages"]["execute"]["id"]
    wait_until(lambda: all(each.id != job for each in queued_jobs()), pause=0.5)


def processes_of(folder: RunFolder) -> list[psutil.Process]:
    command = ["-m", "real_hpc.jobs.execute", str(folder.path)]
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if (process.info["cmdline"] or [])[1:] == command
    ]


def worker_of(folder: RunFolder, rank: int) -> psutil.Process:
    own = [process for process in processes_of(folder) if process.environ()["SLURM_PROCID"] == str(rank)]
    return next(process for process in own if process.parent() in own)


def fingerprint(folder: RunFolder) -> Any:
    curves = [(line["iteration"], line["loss"], line["reward"]) for line in read_lines(folder.metrics)]
    return curves, (folder.model / "model.safetensors").read_bytes()


@contextlib.contextmanager
def small_disk(path: Path) -> Iterator[None]:
    """Mounted before the sandbox starts, so that its nodes see it."""
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=60m", "tmpfs", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def inject(kind: str, folder: RunFolder, chance: random.Random) -> None:
    wait_until(lambda: iterations_done(folder) >= 1, pause=0.02)
    job, rank = read_json(folder.jobs)["stages"]["execute"]["id"], chance.randrange(2)
    victim, moment = (
        worker_of(folder, {"kill a worker": 1, "kill rank 0": 0}.get(kind, rank)),
        chance.randint(3, 6),
    )
    wait_until(lambda: iterations_done(folder) >= moment)
    time.sleep(chance.random() * 0.1)
    if kind == "kill during a save":
        wait_until(lambda: any(folder.checkpoints.glob(".[0-9]*")), 30)
    if kind == "scontrol requeue":
        ask_slurm("scontrol", "requeue", job)
    elif kind == "stop a process":
        victim.send_signal(signal.SIGSTOP)
    elif kind == "fill the disk":
        with contextlib.suppress(OSError):
            (folder.path.parent / "filler").write_bytes(bytes(70 * 2**20))
    elif kind == "stop a node":
        # A node that fails takes its daemon and its ranks with it.
        node, supervisor = victim.environ()["SLURMD_NODENAME"], victim.parent()
        for process in (victim, supervisor):
            process.send_signal(signal.SIGSTOP)
        subprocess.run(["bash", SANDBOX, "stop-node", node], check=True)
        time.sleep(25)  # past the sandbox's SlurmdTimeout
        with contextlib.suppress(psutil.NoSuchProcess):
            supervisor.kill()
        subprocess.run(["bash", SANDBOX, "start-node", node], check=True)
    else:
        victim.kill()


def trial(seed: int, root: Path, overrides: list[str], expected: Any) -> list[Any]:
    kind, chance = KINDS[seed % len(KINDS)], random.Random(seed)
    folder = run(root / str(seed) / "run", *overrides, *SLURM, "runtime.silence_seconds=15")
    inject(kind, folder, chance)
    began = time.monotonic()
    wait_for_job(folder)
    seconds, left = time.monotonic() - began, len(processes_of(folder))
    (folder.path.parent / "filler").unlink(missing_ok=True)
    if kind == "truncate a checkpoint":
        os.truncate(chance.choice(sorted(folder.saved_checkpoints()[-1].iterdir())), 100)
    by_itself = folder.finished.exists()
    if not by_itself:
        real_hpc("resume", folder.path)
        wait_for_job(folder)
    return [kind, folder.finished.exists() and fingerprint(folder) == expected, by_itself, seconds, left]


def survive_faults(root: Path, overrides: list[str], count: int, parallel: int) -> None:
    overrides = [*overrides, f"iterations={ITERATIONS}", "checkpoint.every=2"]
    expected = fingerprint(run(root / "unbroken", *overrides, *LOCAL))
    # A stopped node would hit the other runs on it, so those trials go alone.
    alone = [seed for seed in range(count) if KINDS[seed % len(KINDS)] == "stop a node"]
    with ThreadPoolExecutor(parallel) as pool:
        results = list(
            pool.map(
                lambda seed: trial(seed, root, overrides, expected), sorted(set(range(count)) - set(alone))
            )
        )
    results += [trial(seed, root, overrides, expected) for seed in alone]
    rows = []
    for kind in KINDS:
        if own := [result[1:] for result in results if result[0] == kind]:
            same, by_itself, seconds, left = zip(*own)
            rows.append([kind, f"{sum(same)} of {len(own)}", sum(by_itself), max(seconds), sum(left)])
    print_table(
        ["fault", "same bits", "went on without resume", "slowest end of the job, s", "processes left"], rows
    )


def cross_time_limits(root: Path, overrides: list[str]) -> None:
    # The pause makes the run outlast two limits on any machine, and changes no result.
    for pause in (0, 0.25):
        (root / f"pause{pause}.py").write_text(
            f"import time\ndef f(completions):\n    time.sleep({pause})\n    return [0]"
        )
    overrides = [*overrides, "iterations=90", "checkpoint.every=0"]
    folder = run(
        root / "limited",
        *overrides,
        *SLURM,
        "cluster.time_minutes=1",
        f"reward.function={root}/pause0.25.py:f",
    )
    wait_for_job(folder)
    expected = fingerprint(run(root / "unlimited", *overrides, *LOCAL, f"reward.function={root}/pause0.py:f"))
    print_table(
        ["requeues under a 1-minute limit", "same bits"],
        [[len(list(folder.state.glob("execute-*"))) - 1, fingerprint(folder) == expected]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--parallel", type=int, default=3)
    parser.add_argument("--time-limit", action="store_true", help="also cross two real time limits")
    options = parser.parse_args()
    root = Path(tempfile.mkdtemp())
    sandbox = os.environ["SLURM_SANDBOX_DIR"] = str(root / "slurm")
    os.environ |= {"SLURM_CONF": f"{sandbox}/etc/slurm.conf", "PATH": f"{sandbox}/bin:{os.environ['PATH']}"}
    write_json(root / "plan.json", {"format": 1, "calls": PLAN})
    overrides = ["experiment=smoke", f"plan.file={root}/plan.json", f"profile.cache_dir={root}/cache"]
    with contextlib.ExitStack() as stack:
        for seed in range(KINDS.index("fill the disk"), options.faults, len(KINDS)):
            stack.enter_context(small_disk(root / str(seed)))
        subprocess.run(["bash", SANDBOX, "up"], check=True)
        stack.callback(subprocess.run, ["bash", SANDBOX, "down"])
        if options.time_limit:
            cross_time_limits(root, overrides)
        if options.faults:
            survive_faults(root, overrides, options.faults, options.parallel)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
