"""What the benchmarks share: tables, planning problems, and runs."""

import functools
import statistics
import subprocess
import sys
import timeit
from pathlib import Path
from typing import Any

from real_hpc.run_folder import RunFolder

REAL_HPC = str(Path(sys.executable).with_name("real-hpc"))


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    """Prints Markdown, for docs/benchmarks.md."""

    def cell(value: Any) -> str:
        return (
            (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}")
            if isinstance(value, float)
            else str(value)
        )

    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(cell, row)) + " |")
    print(flush=True)


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    """The median ratio of steps that were timed one after the other."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def real_hpc(*arguments: Any) -> str:
    result = subprocess.run([REAL_HPC, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stdout + result.stderr)
    return result.stdout


def run(path: Path, *overrides: Any) -> RunFolder:
    real_hpc("run", *overrides, f"run_dir={path}")
    return RunFolder(path)


def prepared_run(path: Path, overrides: list[str]) -> Any:
    from real_hpc.launchers.compose import compose_points
    from real_hpc.launchers.folders import new_folders
    from real_hpc.launchers.preflight.prepare import prepare_run

    points = compose_points([*overrides, f"run_dir={path}"])
    with new_folders(points) as (_, [folder]):
        return prepare_run(points[0].config, folder)


def planned_run(path: Path, overrides: list[str]) -> Any:
    """An experiment that has been through the stages before execution."""
    from real_hpc.launchers.foreground import run_in_foreground
    from real_hpc.launchers.stages import jobs_for

    experiment = prepared_run(path, overrides)
    if run_in_foreground(jobs_for([experiment])[:-1]):
        raise RuntimeError("profiling or the search failed")
    return experiment


@functools.cache
def best_dtype() -> str:
    """bfloat16, unless this is a CPU that multiplies it more slowly than float32."""
    import torch

    def seconds(dtype: str) -> float:
        x = torch.randn(256, 256).to(getattr(torch, dtype))
        return min(timeit.repeat(lambda: x @ x.T, number=1, repeat=20))

    return "bfloat16" if torch.cuda.is_available() else min(("float32", "bfloat16"), key=seconds)


def planned_experiment(*overrides: str) -> Any:
    from real_hpc.launchers.compose import compose_points
    from real_hpc.launchers.plan_only import experiment_to_plan

    return experiment_to_plan(compose_points(list(overrides))[0].config, RunFolder("unused"))


def paper_setting(actor: str, gpus: int, *overrides: str) -> tuple[Any, Any, Any]:
    """The workload, an analytic H100 profile and the memory limit, with an 8B critic and reward."""
    from real_hpc.estimate.calls import analytic_profile

    models = [f"model@actor=llama3_{actor}", "model@critic=llama3_8b"]
    sizes = [
        "cluster=dgx_h100",
        f"cluster.nodes={gpus // 8}",
        "batch_size=512",
        "context_length=2048",
        "algorithm.minibatches=8",
    ]
    experiment = planned_experiment(*models, *sizes, *overrides)
    cluster = experiment.config.cluster
    profile = analytic_profile(experiment.workload, cluster.hardware, int(cluster.device_memory_gb * 2**30))
    return experiment.workload, profile, experiment.memory_limit_bytes()
