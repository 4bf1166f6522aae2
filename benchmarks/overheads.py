"""What the runtime and the launcher cost beside the models' own work.

python -m benchmarks.overheads [--only reallocation master batch context memory prompts]
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.multiprocessing

from benchmarks.common import REAL_HPC, planned_experiment, print_table, run
from real_hpc.backend.device import claim_device, collective_backend, synchronize
from real_hpc.core.files import read_lines
from real_hpc.core.run_folder import RunFolder
from real_hpc.data.prepare import synthesize
from real_hpc.metrics.totals import StepResult
from real_hpc.models.stage import Stage
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.reallocation import Reallocation, parameter_routes
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.runtime.control import NO_TIMEOUT, barrier, serve
from real_hpc.runtime.master import Master
from real_hpc.runtime.messages import Channel, LastOrder, Order, Report
from real_hpc.supervision.deadline import Deadline
from real_hpc.supervision.state import Attempt


def _reallocate(rank: int, scratch: Path, shape: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    device = claim_device("cuda" if torch.cuda.device_count() > 1 else "cpu", rank)
    dist.init_process_group(collective_backend(device), f"file://{scratch}/store", rank=rank, world_size=2)
    factory = GroupFactory(device)
    rows = []

    def seconds(operation: Callable[[], Any]) -> float:
        barrier(device)
        began = time.perf_counter()
        operation()
        synchronize(device)
        barrier(device)
        return time.perf_counter() - began

    def stage_on(layout: Layout) -> Stage | None:
        groups = factory.groups(layout)
        return Stage(shape, groups, device, torch.float32) if groups else None

    for label, source in (
        ("one rank to another", Layout()),
        ("tp=2 to one rank", Layout(tp=2)),
        ("pp=2 to one rank", Layout(pp=2)),
    ):
        target = Layout(first_rank=1)
        old = stage_on(source)
        new = stage_on(target)
        routes = parameter_routes(shape, source, target, 2)
        raw = torch.zeros(sum(len(piece.elements) for piece in routes[0, 1]), device=device)
        reallocation = Reallocation(routes, old, new)
        send_raw = functools.partial(dist.recv, raw, 0) if rank else functools.partial(dist.send, raw, 1)
        pairs = [(seconds(reallocation.run), seconds(send_raw)) for _ in range(7)]
        ours, plain = map(statistics.median, zip(*pairs))
        rows.append([label, raw.nbytes / 1e6, 1e3 * ours, 1e3 * plain, ours / plain])
    if rank == 0:
        print_table(["reallocation of distilgpt2", "MB sent", "ms", "raw send, ms", "ratio"], rows)


def reallocation(scratch: Path) -> None:
    experiment = planned_experiment("actor.path=distilbert/distilgpt2", "cluster=dgx_h100")
    shape = experiment.workload.models["actor"]
    torch.multiprocessing.spawn(_reallocate, (scratch, shape), nprocs=2)


class _SimulatedWorkers(Channel):
    """Acts for all workers on the real store: each reads every order, and each step is reported."""

    def __init__(self, store: dist.Store, attempt: Attempt) -> None:
        super().__init__(store, attempt)
        self.readers = [Channel(store, attempt) for _ in range(attempt.world_size)]
        self.steps = 0
        self.own_seconds = 0.0

    def publish(self, order: Order | LastOrder) -> None:
        super().publish(order)
        began = time.thread_time()
        for reader in self.readers:
            reader.next_order()
        if isinstance(order, Order):
            for number, _ in enumerate(order.steps, order.first_number):
                self.report(Report(number, StepResult()))
            self.steps += len(order.steps)
        self.own_seconds += time.thread_time() - began


def master(scratch: Path) -> None:
    iterations = 20
    experiment = planned_experiment(
        "model@actor=llama3_70b",
        "cluster=dgx_h100",
        "cluster.nodes=128",
        f"iterations={iterations}",
        "checkpoint.every=0",
    )
    experiment.folder = RunFolder(scratch)
    experiment.folder.make_parts()
    rows = synthesize(1, 0, experiment.expected_lengths, 2, 0, experiment.folder.rows("train"))
    experiment.inputs.data = {"train": rows}
    plan = {
        name: CallPlan(Layout(64 * number, dp=16, tp=8, pp=4))
        for number, name in enumerate(experiment.graph.calls)
    }
    attempt = Attempt(experiment.folder, "execute-job.0", 0, 0, 1024, True, "execute", "job")
    attempt.directory.mkdir(parents=True)
    attempt.claim_folder(60)
    channel = _SimulatedWorkers(serve(attempt, NO_TIMEOUT), attempt)
    master = Master(
        experiment, PlanDocument(plan), attempt.name, Deadline(attempt, experiment, None), channel, None
    )
    began = time.process_time()
    began_thread = time.thread_time()
    with patch.object(master.committer, "commit_in_background"):  # no worker writes a checkpoint
        master.run()
    thread = time.thread_time() - began_thread - channel.own_seconds
    with_store = time.process_time() - began - channel.own_seconds
    header = ["master, ms per step", "ms per iteration at 1,024 simulated workers", "with the store's server"]
    print_table(
        header, [[1e3 * thread / channel.steps, 1e3 * thread / iterations, 1e3 * with_store / iterations]]
    )


def batch(scratch: Path) -> None:
    rows = []
    for factor in (1, 10):
        sizes = [
            f"batch_size={8 * factor}",
            f"plan.micro_batches={factor}",
            "context_length=512",
            "iterations=4",
            "algorithm.minibatches=1",
        ]
        folder = run(
            scratch / str(factor),
            "model@actor=tiny",
            "model@reward=tiny",
            "data=synthetic",
            "plan=symmetric",
            *sizes,
        )
        lines = list(read_lines(folder.metrics))[1:]
        rows.append(
            [
                8 * factor,
                statistics.median(line["seconds"] for line in lines),
                lines[-1]["peak_memory_bytes"] / 2**20,
            ]
        )
    print_table(["batch", "seconds", "peak MiB"], rows)


def context(scratch: Path) -> None:
    """Attention is the estimate's only quadratic term, so another such term would show as a growing error.

    A rank's peak is its resident memory, so a run of almost no tokens shows the process's own share.
    A CPU rank keeps the memory that it frees, and only the estimate's allowance for the process covers that.
    """
    rows = []
    for length, tokens in ((16, 32), (512, 10240), (5120, 10240)):
        overrides = f"""algorithm=grpo model@actor=tiny reward.function=gsm8k_format data=synthetic
            iterations=4 algorithm.group_size=2 algorithm.minibatches=1 algorithm.kl_coef=0.05
            batch_size={tokens // length} context_length={length} cluster.devices_per_node=2
            dtype=float32 plan.adapt=false plan.seconds=2 profile.cache_dir={scratch}/profiles"""
        folder = run(scratch / str(length), *overrides.split())
        lines = list(read_lines(folder.metrics))[1:]
        estimate = PlanDocument.read(folder.plan).estimate
        seconds = statistics.median(line["seconds"] for line in lines)
        sizes = lines[-1]["peak_memory_bytes"], estimate.host_memory_bytes / 2, estimate.peak_memory_bytes
        rows.append([length, seconds, estimate.iteration_seconds, *(size / 2**20 for size in sizes)])
    print_table(["context", "seconds", "estimated", "peak MiB", "estimated", "of which tensors"], rows)


def memory(scratch: Path) -> None:
    folder = run(scratch / "run", "experiment=smoke", "plan=symmetric", "plan.pp=2", "iterations=500")
    peaks = [line["peak_memory_bytes"] / 2**20 for line in read_lines(folder.metrics)]
    print_table(
        ["iteration", "peak MiB"], [[number, f"{peaks[number - 1]:.1f}"] for number in (50, 100, 300, 500)]
    )


def prompts(scratch: Path) -> None:
    with (scratch / "rows.jsonl").open("w") as file:
        for n in range(1_000_000):
            text = (
                f"A shop sells {n % 97} boxes of {n % 13} pens a day. "
                f"How many pens does it sell in {n} days? Show each step."
            )
            file.write(json.dumps({"prompt": text, "answer": str(n)}) + "\n")
    overrides = [
        "algorithm=generate",
        "actor.path=HuggingFaceTB/SmolLM2-135M-Instruct",
        f"data.path={scratch}/rows.jsonl",
    ]
    began = time.monotonic()
    process = subprocess.Popen(
        [REAL_HPC, "render", *overrides, "cluster=slurm", f"run_dir={scratch}/run"], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print_table(
        ["a million prompts checked, s", "peak GB"],
        [[time.monotonic() - began, usage.ru_maxrss * 1024 / 1e9]],
    )


def main() -> None:
    benchmarks = {each.__name__: each for each in (reallocation, master, batch, context, memory, prompts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(benchmarks), choices=list(benchmarks))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            benchmarks[name](Path(scratch))


if __name__ == "__main__":
    main()
