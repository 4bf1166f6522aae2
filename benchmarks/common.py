"""What the benchmarks share: tables, planning problems, and runs."""

import contextlib
import functools
import io
import statistics
import subprocess
import sys
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from real_hpc.core.run_folder import RunFolder
from real_hpc.experiment import Experiment
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.plans.workload import Workload

KEEP_GOING = "runtime.flat_iterations=0"
"""A job that is only timed may earn the same reward throughout, which would stop it."""
REAL_HPC = str(Path(sys.executable).with_name("real-hpc"))
Value = TypeVar("Value")


def known(value: Value | None) -> Value:
    """Asserts that an optional value, such as a plan's time, is present, and returns it."""
    assert value is not None
    return value


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    """Prints Markdown, for docs/benchmarks.md."""

    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(cell, row)) + " |")
    print(flush=True)


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median ratio of steps that were timed one after the other."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def real_hpc(*arguments: Any) -> str:
    result = subprocess.run([REAL_HPC, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stdout + result.stderr)
    return result.stdout


def run(path: Path, *overrides: Any) -> RunFolder:
    real_hpc("run", KEEP_GOING, *overrides, f"run_dir={path}")
    return RunFolder(path)


def prepared_run(path: Path, overrides: list[str]) -> Experiment:
    from real_hpc.launchers.compose import compose_points
    from real_hpc.launchers.folders import new_folders
    from real_hpc.launchers.preflight.prepare import prepare_run

    points = compose_points([KEEP_GOING, *overrides, f"run_dir={path}"])
    with new_folders(points) as (_, [folder]):
        return prepare_run(points[0].config, folder)


def planned_run(path: Path, overrides: list[str]) -> Experiment:
    """An experiment that has been profiled and planned, and is ready to execute."""
    from real_hpc.launchers.foreground import run_in_foreground
    from real_hpc.launchers.job_list import jobs_for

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


def planned_experiment(*overrides: str) -> Experiment:
    from real_hpc.launchers.compose import compose_points
    from real_hpc.launchers.plan_only import experiment_to_plan

    # With `auto`, a figure would depend on what is installed.
    [point] = compose_points(["generation.engine=builtin", *overrides])
    with contextlib.redirect_stdout(io.StringIO()):  # hides the line that names the engine
        return experiment_to_plan(point.config, RunFolder("unused"))


def paper_setting(actor: str, gpus: int, *overrides: str) -> tuple[Workload, Profile, float]:
    """The workload, an analytic H100 profile and the memory limit, with an 8B critic and reward."""
    from real_hpc.planning.estimate.calls import analytic_profile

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
    memory_bytes = int(known(cluster.device_memory_gb) * 2**30)
    profile = analytic_profile(experiment.workload, known(cluster.hardware), memory_bytes)
    return experiment.workload, profile, known(experiment.memory_limit_bytes())
