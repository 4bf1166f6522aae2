"""Submits a chain of rendered scripts through submitit, or runs them in the current allocation."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import clean_env
from submitit.slurm.slurm import SlurmExecutor

from real_hpc.config import ClusterConfig
from real_hpc.errors import UserError
from real_hpc.files import write_atomically, write_json
from real_hpc.launchers.slurm.queue import ask_slurm
from real_hpc.launchers.slurm.scripts import job_name, render, render_stage, stage_setting
from real_hpc.launchers.stages import Job
from real_hpc.processes import die_with_parent
from real_hpc.run_folder import FORMAT


class ScriptExecutor(SlurmExecutor):
    """Submits a script as it is, with no pickled function. These three methods are private to submitit."""

    def __init__(self, script: Path, after: str | None, scratch: str) -> None:
        super().__init__(scratch)
        self._script, self._after = script, after

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return self._script.read_text()

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return [
            "sbatch",
            *([f"--dependency=afterok:{self._after}"] if self._after else []),
            str(submission_file_path),
        ]

    def submit_script(self) -> str:
        # A surrounding job's variables would break srun in the new one. clean_env also drops SLURM_CONF.
        kept = {
            name: os.environ[name]
            for name in ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
            if name in os.environ
        }
        with clean_env():
            os.environ.update(kept)
            return self._submit_command("").job_id


def submit_script(script: Path, after: str | None = None) -> str:
    ask_slurm("sbatch", "--version")
    # submitit's own copies go to a scratch folder: it would read a % in the run's path as a pattern.
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return ScriptExecutor(script, after, scratch).submit_script()
        except (FailedJobError, FailedSubmissionError) as error:
            raise UserError(
                f"sbatch refused {script}: {str(error).strip()}. Check the cluster.* keys"
            ) from None


def write_scripts(jobs: list[Job]) -> list[Path]:
    paths = []
    for job in jobs:
        experiment = job.experiment
        text = render_stage(
            experiment.config, experiment.folder, experiment.inputs.work_dir, job.stage, job.nodes, job.tasks
        )
        paths.append(experiment.folder.scripts / f"{job.stage}.sbatch")
        write_atomically(paths[-1], text)
    return paths


def write_submit_script(path: Path, jobs: list[Job], scripts: list[Path]) -> None:
    entries = [
        {"stage": job.stage, "script": script, "after": job.after and jobs.index(job.after)}
        for job, script in zip(jobs, scripts)
    ]
    write_atomically(
        path, render("submit.sh.j2", jobs[0].experiment.config.cluster.template_dir, jobs=entries)
    )
    path.chmod(0o755)


def submit(jobs: list[Job], scripts: list[Path]) -> list[str]:
    """Queue all jobs or none."""
    ids: list[str] = []
    try:
        for job, script in zip(jobs, scripts):
            ids.append(submit_script(script, ids[jobs.index(job.after)] if job.after else None))
        stages: dict[Path, dict[str, Any]] = {}
        for job, job_id in zip(jobs, ids):
            for served in job.serves:
                entry = {
                    "id": job_id,
                    "name": job_name(job.experiment.folder, job.stage),
                    "folder": str(job.experiment.folder.path),
                }
                stages.setdefault(served.folder.jobs, {})[job.stage] = entry
        for path, entries in stages.items():
            write_json(path, {"format": FORMAT, "launcher": "slurm", "stages": entries})
    except BaseException:
        if ids:
            ask_slurm("scancel", *reversed(ids))
        raise
    return ids


def uses_current_allocation(cluster: ClusterConfig) -> bool:
    inside = "SLURM_JOB_ID" in os.environ
    if cluster.allocation != "auto":
        if cluster.allocation == "current" and not inside:
            raise UserError("cluster.allocation=current works only inside salloc or sbatch")
        return cluster.allocation == "current"
    if not inside:
        return False
    nodes, cpus, partition, resources = (
        ask_slurm(
            "squeue",
            "--noheader",
            f"--jobs={os.environ['SLURM_JOB_ID']}",
            "--Format=NumNodes:|,NumCPUs:|,Partition:|,tres-alloc:",
        )
        .strip()
        .split("|")
    )
    has_gpus = "gpu" in resources or "SLURM_GPUS_ON_NODE" in os.environ or "SLURM_JOB_GPUS" in os.environ
    enough = int(nodes) >= cluster.nodes and int(cpus) // int(nodes) >= cluster.node_size * (
        cluster.execute.cpus_per_task or 1
    )
    return (
        enough
        and stage_setting(cluster, "execute", "partition") in (None, partition)
        and (cluster.device == "cpu" or has_gpus)
    )


def start_in_allocation(script: Path, task: int) -> subprocess.Popen[bytes]:
    """The #SBATCH lines are comments to bash, and each srun becomes a step of this job."""
    environment = os.environ | {"SLURM_ARRAY_TASK_ID": str(task), "REAL_HPC_IN_ALLOCATION": "1"}
    return subprocess.Popen(
        ["bash", script],
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=die_with_parent,
    )
