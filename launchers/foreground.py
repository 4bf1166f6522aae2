"""Runs jobs one after another while the user waits: on this machine, or inside an allocation."""

import os
import signal
import socket
import sys
from pathlib import Path

import psutil
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from real_hpc.files import last_lines, read_json, write_json
from real_hpc.launchers import local
from real_hpc.launchers.slurm import submission
from real_hpc.launchers.stages import Job
from real_hpc.plans.document import PlanDocument
from real_hpc.report.progress import iterations_done
from real_hpc.report.terminal import print_plan
from real_hpc.run_folder import FORMAT, RunFolder
from real_hpc.supervision.attempt import describe_failure


class _LogFollower:
    """Reads the lines that a stage's ranks append to their logs."""

    def __init__(self, folder: RunFolder, stage: str) -> None:
        self._logs, self._pattern = folder.logs, f"{stage}-*.log"
        self._offsets = {path: path.stat().st_size for path in self._logs.glob(self._pattern)}

    def new_lines(self) -> list[str]:
        lines = []
        for path in self._logs.glob(self._pattern):
            with path.open("rb") as file:
                start = file.seek(self._offsets.get(path, 0))
                complete, newline, _ = file.read().rpartition(b"\n")
            self._offsets[path] = start + len(complete + newline)
            lines += complete.decode(errors="replace").splitlines()
        return lines


def _write_launch_record(jobs: list[Job], running: Job | None) -> None:
    """Lets `status` and `cancel` find this process."""
    launcher = {"host": socket.gethostname(), "pid": os.getpid(), "created": psutil.Process().create_time()}
    for folder in {served.folder.path: served.folder for job in jobs for served in job.serves}.values():
        own = [job for job in jobs if any(served.folder is folder for served in job.serves)]
        stages = {
            job.stage: {"folder": str(job.experiment.folder.path), "running": job is running} for job in own
        }
        write_json(folder.jobs, {"format": FORMAT, "launcher": "foreground", **launcher, "stages": stages})


def _run_job(job: Job, script: Path | None) -> tuple[int, int] | None:
    experiment, folder = job.experiment, job.experiment.folder
    follower = _LogFollower(folder, job.stage)
    console = Console(highlight=False, markup=False, soft_wrap=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TextColumn("{task.fields[last]}", markup=False),
        TimeElapsedColumn(),
    )
    total = None
    if job.stage != "search":
        total = (
            experiment.iterations
            if job.stage == "execute"
            else sum(map(len, read_json(folder.profile_tasks)["tasks"]))
        )
    done_before = iterations_done(folder) if job.stage == "execute" else 0
    with Progress(
        *columns, console=console, disable=not console.is_terminal, refresh_per_second=4
    ) as progress:
        bar = progress.add_task(job.stage, total=total, completed=done_before, last="")
        if not console.is_terminal:
            console.print(f"{job.stage} ...")

        def on_tick() -> None:
            for line in follower.new_lines():
                is_progress = line.startswith("iteration " if job.stage == "execute" else "measured ")
                if is_progress:
                    progress.update(bar, advance=1, last=line)
                if line.startswith(("warning: ", "plan: ")) or (is_progress and not console.is_terminal):
                    console.print(line)

        def worth_saving() -> bool:
            return script is None and job.stage == "execute" and folder.metrics.exists()

        if script is None:
            ranks = local.start_ranks(
                job.stage, folder, experiment.config.cluster, job.nodes, experiment.inputs.work_dir
            )
            return local.wait_for(ranks, on_tick, worth_saving)
        for task in range(job.tasks):
            if failed := local.wait_for(
                [submission.start_in_allocation(script, task)], on_tick, worth_saving
            ):
                return failed
    return None


def _report_failure(job: Job, rank: int, code: int, *, local_ranks: bool) -> int:
    folder = job.experiment.folder
    failure = read_json(folder.failure) if folder.failure.exists() else None
    if failure is None or (code < 0 and local_ranks):
        log = folder.logs / f"{job.stage}-{rank}.log"
        last_line = [line for line in last_lines(log) if line.strip()][-1:]
        cause = (
            f"the process was killed by signal {-code}"
            if code < 0
            else f"exit status {code}: {''.join(last_line)}"
        )
        failure = {"stage": job.stage, "cause": cause, "log": str(log if local_ranks else folder.logs)}
        failure |= {"rank": rank, "host": socket.gethostname()} if local_ranks else {}
        write_json(folder.failure, failure)
    print(f"error: {describe_failure(failure)}\nlog: {failure['log']}", file=sys.stderr)
    return 2 if failure.get("users_mistake") else 1


def run_in_foreground(jobs: list[Job], scripts: list[Path] | None = None) -> int:
    """A failure skips the jobs that depend on it. The other points of a sweep still run."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP, and it must stay ignored
            signal.signal(number, signal.default_int_handler)
    status, failed = 0, set()
    for index, job in enumerate(jobs):
        folder = job.experiment.folder
        if job.after in failed:
            failed.add(job)
            continue
        _write_launch_record(jobs, job)
        if job.stage == "execute":
            print_plan(PlanDocument.read(folder.plan))
        try:
            outcome = _run_job(job, scripts[index] if scripts else None)
        except KeyboardInterrupt:
            folder.cancelled.touch()
            print(f"Stopped. Continue with: real-hpc resume {folder.path}", file=sys.stderr)
            raise
        if outcome:
            failed.add(job)
            status = _report_failure(job, *outcome, local_ranks=scripts is None)
        elif job.stage == "execute" and folder.finished.exists():
            print(f"Done: {folder.path}")
        elif job.stage == "execute":
            print(f"Saved and stopped early. Continue with: real-hpc resume {folder.path}")
            status = status or os.EX_TEMPFAIL
    _write_launch_record(jobs, None)
    return status
