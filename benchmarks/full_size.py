"""Searched 8B plans on eight stand-in GPUs, at full size: the memory estimates against the peaks.

STANDIN_CHARGE=1 STANDIN_VALUE_LIMIT=4194304 tests/standin/run .venv-cuda/bin/python -m benchmarks.full_size

Real workers take every step of three iterations and of a save, on torch's real allocator. The driver
charges the CUDA context and NCCL at their published sizes. Large tensors have no values, and work that
only repeats is left out; see shortcuts.py.
"""

import argparse
import multiprocessing.connection
import os
import resource
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.common import known, planned_experiment, prepared_run, print_table
from benchmarks.shortcuts import first_of_each, long_bursts
from real_hpc.backend.traits import CUDA
from real_hpc.core.files import read_json, write_json
from real_hpc.core.identity import RankIdentity
from real_hpc.core.run_folder import RunFolder
from real_hpc.experiment import Experiment
from real_hpc.launchers.plan_only import profile_to_plan_with
from real_hpc.planning.plans.plan import read_plan
from real_hpc.planning.plans.steps import iteration_steps, saving_steps
from real_hpc.planning.search.planner import make_plan
from real_hpc.rollout.rounds import Round
from real_hpc.runtime.control import barrier, join_ranks, leave_ranks
from real_hpc.runtime.worker import Worker
from tests import standin

GIB = 2**30
RANKS = 8
ITERATIONS = 3
MINIBATCHES = 8
SEARCH_SECONDS = 5
MINUTES = 20
CASES = {
    "PPO, 512 x 2,048": "llama3_8b algorithm=ppo batch_size=512 context_length=2048",
    "PPO, 128 x 8,192": "llama3_8b algorithm=ppo batch_size=128 context_length=8192",
    "PPO, 256 x 4,096, 128 GiB of host memory": (
        "llama3_8b algorithm=ppo batch_size=256 context_length=4096 cluster.execute.memory_gb=128"
    ),
    "GRPO, 128 x 8 x 4,096": "llama3_8b algorithm=grpo batch_size=128 context_length=4096",
    "GRPO, 64 x 16 x 8,192": (
        "llama3_8b algorithm=grpo batch_size=64 algorithm.group_size=16 context_length=8192"
    ),
    "GRPO, Qwen3, 32 x 8 x 16,384": "qwen3_8b algorithm=grpo batch_size=32 context_length=16384",
    "GRPO, Qwen3, 64 x 16 x 32,768, uneven": (
        "qwen3_8b algorithm=grpo batch_size=64 algorithm.group_size=16 context_length=32768 "
        "max_prompt_length=1024 generation.max_new_tokens=31744 lengths.mean_response=6000"
    ),
}


def _work(path: Path, rank: int, iterations: int) -> None:
    folder = RunFolder(path)
    experiment = Experiment.load(folder)
    workload = experiment.workload
    minibatches = experiment.config.algorithm.minibatches
    identity = RankIdentity(folder, "job", rank, rank, workload.world_size, True)
    identity.directory.mkdir(parents=True, exist_ok=True)
    plan = read_plan(folder.plan, workload)
    device, _store = join_ranks(identity, experiment.config)
    with long_bursts(), first_of_each(minibatches, max(call.layout.pp for call in plan.values())):
        worker = Worker(experiment, plan, identity, device, None)
        peaks: dict[str, int] = {}
        opened = standin.counters()
        for iteration in range(1, iterations + 1):
            current = Round(iteration, "train", list(experiment.batch_positions(iteration)))
            steps = iteration_steps(workload, plan)
            if iteration == iterations:
                steps += saving_steps(workload, plan)
            for step in steps:
                if step.involves(rank, plan):
                    if step.kind == "call":  # this leaves earlier steps out of the call's peak
                        torch.cuda.empty_cache()
                    torch.cuda.reset_peak_memory_stats()
                    worker.take(step, current)
                    peaks[step.label] = max(peaks.get(step.label, 0), torch.cuda.max_memory_reserved())
            worker.forget_round()
    barrier(device)
    end = standin.counters()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    late_communicators = len(end.communicator_sizes) - len(opened.communicator_sizes)
    figures = {
        "device": end.peak_device_bytes,
        "host": resident + end.peak_pinned_bytes + CUDA.driver_bytes,
        "pinned": end.peak_pinned_bytes,
        "communicators": len(end.communicator_sizes),
        "links": end.links,
        "opened_late": late_communicators + end.links - opened.links,
        "reserved": peaks,
    }
    write_json(path / f"{rank}.json", figures)
    leave_ranks(device, lambda task: None)
    os._exit(0)


def measure(case: str, scratch: Path) -> tuple[dict, list[dict]]:
    """The plan's estimate, and each rank's figures."""
    model, *settings = case.split()
    overrides = []
    for name in ("actor", "critic", "reward"):
        overrides += [f"model@{name}={model}", f"{name}.path=null"]
    overrides += ["data=synthetic", f"algorithm.minibatches={MINIBATCHES}", "logging.samples=0", *settings]
    overrides.append(f"cluster.devices_per_node={RANKS}")
    overrides.append("runtime.logprob_gap_limit=1e9")  # Large tensors have no values to agree on.
    planned = planned_experiment(*overrides, "cluster=dgx_h100", f"plan.seconds={SEARCH_SECONDS}")
    profile = profile_to_plan_with(planned)
    limit_bytes = known(planned.memory_limit_bytes())
    make_plan(planned.config.plan, planned.workload, profile, limit_bytes).write(scratch / "plan.json")
    local = ["cluster.device=cuda", f"plan.file={scratch}/plan.json"]
    # Pinned pages stay untouched, so the job need not fit in this host's memory.
    with patch("real_hpc.launchers.preflight.machines.node_memory_bytes", return_value=None):
        folder = prepared_run(scratch / "run", overrides + local).folder

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["real_hpc.runtime.worker", "real_hpc.launchers.plan_only", "torch._dynamo"]
    )
    ranks = [
        context.Process(target=_work, args=(folder.path, rank, ITERATIONS), daemon=True)
        for rank in range(RANKS)
    ]
    for process in ranks:
        process.start()
    multiprocessing.connection.wait([process.sentinel for process in ranks], MINUTES * 60)
    for process in ranks:
        process.kill()
    figures = [read_json(folder.path / f"{rank}.json") for rank in range(RANKS)]
    return read_json(scratch / "plan.json"), figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", type=int, default=range(len(CASES)), help="case numbers, from 0")
    parser.add_argument("--calls", action="store_true", help="also print each call's layout and peak")
    options = parser.parse_args()
    rows = []
    if not (standin.ACTIVE and os.environ.get("STANDIN_CHARGE") and os.environ.get("STANDIN_VALUE_LIMIT")):
        parser.error("start this with the command at the top of --help")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that the fork server leaves CUDA untouched
    for label in (list(CASES)[number] for number in options.only):
        with tempfile.TemporaryDirectory() as scratch:
            document, ranks = measure(CASES[label], Path(scratch))
        estimate = document["estimate"]
        pairs = [
            (max(rank["device"] for rank in ranks), estimate["peak_memory_bytes"]),
            (sum(rank["host"] for rank in ranks), estimate["host_memory_bytes"]),
        ]
        figures = []
        for peak, guess in pairs:
            figures += [peak / GIB, guess / GIB, 100 * (guess / peak - 1)]
        counts = [max(rank[key] for rank in ranks) for key in ("communicators", "links", "opened_late")]
        rows.append([label, *figures, *counts])
        print(*rows[-1], file=sys.stderr, flush=True)
        if not options.calls:
            continue
        for name, call in document["calls"].items():
            reserved = max(rank["reserved"].get(name, 0) for rank in ranks) / GIB
            guess = estimate["calls"][name]["peak_memory_bytes"] / GIB
            print(
                f"{name} {list(call.values())}: {reserved:.1f} GiB reserved; {guess:.1f} estimated with NCCL"
            )
    header = ["plan", "device GiB", "estimate", "over, %", "host GiB", "estimate", "over, %"]
    print_table([*header, "communicators", "links", "opened after loading"], rows)


if __name__ == "__main__":
    main()
