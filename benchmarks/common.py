"""What the benchmarks share: tables, planning problems, and runs."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from real_hpc.run_folder import RunFolder

REAL_HPC = str(Path(sys.executable).with_name("real-hpc"))


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    """As Markdown, for docs/benchmarks.md."""

    def cell(value: Any) -> str:
        return (
            (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}")
            if isinstance(value, float)
            else str(value)
        )

    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(cell, row)) + " |")
    print(flush=True)


def real_hpc(*arguments: Any) -> str:
    result = subprocess.run([REAL_HPC, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stdout + result.stderr)
    return result.stdout


def run(path: Path, *overrides: Any) -> RunFolder:
    real_hpc("run", *overrides, f"run_dir={path}")
    return RunFolder(path)


def planned_experiment(*overrides: str) -> Any:
    from real_hpc.launchers.compose import compose_points
    from real_hpc.launchers.plan_only import experiment_to_plan

    return experiment_to_plan(compose_points(list(overrides))[0].config, RunFolder("unused"))


def paper_setting(actor: str, gpus: int, *overrides: str) -> tuple[Any, Any, Any]:
    """The workload, an analytic H100 profile and the memory limit, with an 8B critic and reward."""
    from real_hpc.planning.analytic import analytic_profile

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
