"""`real-hpc run` and `real-hpc render`: they prepare each point, and then start its jobs or write scripts."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from real_hpc.core.errors import UserError
from real_hpc.core.run_folder import RunFolder, sweep_file
from real_hpc.experiment import Experiment
from real_hpc.launchers.compose import Point
from real_hpc.launchers.folders import new_folders
from real_hpc.launchers.foreground import run_in_foreground
from real_hpc.launchers.job_list import Job, jobs_for
from real_hpc.launchers.preflight.machines import warn_of_torch_without_cuda
from real_hpc.launchers.preflight.prepare import SweepMemory, prepare_run
from real_hpc.launchers.slurm import submission
from real_hpc.launchers.slurm.allocation import uses_current_allocation
from real_hpc.report.terminal import print_sweep


@contextmanager
def errors_naming_point(point: Point) -> Iterator[None]:
    """Prefixes a `UserError` with the sweep point that caused it."""
    try:
        yield
    except UserError as error:
        if not point.label:
            raise
        raise UserError(f"at {point.label}: {error}") from None


def _prepare_all(
    points: list[Point], folders: list[RunFolder], *, contact_slurm: bool = True
) -> list[Experiment]:
    if len({point.config.cluster.launcher for point in points}) > 1:
        raise UserError("a sweep runs either on this machine or on Slurm; give cluster= one value")
    experiments = []
    previews = {""}
    known = SweepMemory()
    for point, folder in zip(points, folders):
        with errors_naming_point(point):
            experiment = prepare_run(
                point.config, folder, contact_slurm=contact_slurm, known=known, given_keys=point.given_keys
            )
        experiments.append(experiment)
        preview = folder.data_preview.read_text(encoding="utf-8") if folder.data_preview.exists() else ""
        if preview not in previews:  # A sweep's points often have the same data.
            previews.add(preview)
            # `render` keeps its standard output for the scripts' names.
            print(preview, end="", file=sys.stdout if contact_slurm else sys.stderr, flush=True)
    return experiments


def queue(root: Path, jobs: list[Job]) -> tuple[bool, list[Path] | None]:
    """Submits the jobs, unless they run in the foreground. Returns whether it did so, and any scripts."""
    clusters = [job.experiment.config.cluster for job in jobs]
    if clusters[0].launcher == "local":
        return False, None
    warn_of_torch_without_cuda(clusters)
    scripts = submission.write_scripts(jobs)
    if all(uses_current_allocation(cluster) for cluster in clusters):
        return False, scripts
    for job, job_id in zip(jobs, submission.submit(jobs, scripts)):
        served = job.experiment.folder.path.name if len(job.serves) == 1 else f"{len(job.serves)} points"
        print(f"submitted {job.job_type} job {job_id} for {served}")
    print(f"Follow it with: real-hpc status {root}")
    return True, scripts


def run_and_wait(root: Path, jobs: list[Job], scripts: list[Path] | None) -> int:
    status = run_in_foreground(jobs, scripts)
    if sweep_file(root).exists():
        print_sweep(root)
    return status


def run_points(points: list[Point]) -> int:
    with new_folders(points) as (root, folders):
        jobs = jobs_for(_prepare_all(points, folders))
        queued, scripts = queue(root, jobs)
    return 0 if queued else run_and_wait(root, jobs, scripts)


def render_points(points: list[Point]) -> int:
    if any(point.config.cluster.launcher != "slurm" for point in points):
        raise UserError("render writes sbatch scripts, so it needs cluster=slurm or a site's cluster")
    with new_folders(points) as (root, folders):
        jobs = jobs_for(_prepare_all(points, folders, contact_slurm=False))
        scripts = submission.write_scripts(jobs)
        submit_script = root / "submit.sh"
        submission.write_submit_script(submit_script, jobs, scripts)
    print(*scripts, f"Submit them with: {submit_script}", sep="\n")
    return 0
