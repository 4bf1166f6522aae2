"""Runs jobs one after another while the user waits: on this machine, or inside an allocation."""

import contextlib
import itertools
import os
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from real_hpc.core.errors import warn
from real_hpc.core.files import last_lines
from real_hpc.core.retries import retried, scaled
from real_hpc.core.run_folder import FORMAT, RunFolder
from real_hpc.core.stored import read_record, write_record
from real_hpc.jobs.files import ProfileTasks
from real_hpc.launchers import local
from real_hpc.launchers.job_list import Job
from real_hpc.launchers.launch_record import LaunchedJob, LaunchRecord
from real_hpc.launchers.slurm.allocation import start_in_allocation
from real_hpc.launchers.status import advice_on_code, describe_unsaved
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.report.progress import describe_outcome, iterations_done, learning_warnings
from real_hpc.report.terminal import print_plan
from real_hpc.supervision.restarts import decide, read_restarts
from real_hpc.supervision.state import Failure, read_failure, read_run_state

_ECHOED = ("warning: ", "plan: ", "model: ", "evaluation after ", "exported ")


class _LogFollower:
    """Reads the lines that a job's ranks append to their logs."""

    def __init__(self, folder: RunFolder, job_type: str) -> None:
        self._logs = folder.logs
        self._pattern = f"{job_type}-*.log"
        self._offsets = {path: path.stat().st_size for path in self._logs.glob(self._pattern)}

    def new_lines(self) -> list[str]:
        lines = []
        for path in self._logs.glob(self._pattern):
            try:
                with path.open("rb") as file:
                    start = file.seek(self._offsets.get(path, 0))
                    complete, newline, _ = file.read().rpartition(b"\n")
            except OSError:  # A storage fault must not end the run from here. The next call catches up.
                continue
            self._offsets[path] = start + len(complete + newline)
            lines += complete.decode(errors="replace").splitlines()
        return lines


def _write_launch_record(jobs: list[Job], running: Job | None) -> None:
    """Lets `status` and `cancel` find this process."""
    created = psutil.Process().create_time()
    folders = {served.folder.path: served.folder for job in jobs for served in job.serves}
    for folder in folders.values():
        own = {
            job.job_type: LaunchedJob(str(job.experiment.folder.path), running=job is running)
            for job in jobs
            if any(served.folder is folder for served in job.serves)
        }
        record = LaunchRecord("foreground", own, socket.gethostname(), os.getpid(), created)
        write_record(folder.jobs, record, format=FORMAT)


def _run_attempt(job: Job, script: Path | None, variables: dict[str, str]) -> tuple[int, int] | None:
    experiment = job.experiment
    folder = job.experiment.folder
    follower = _LogFollower(folder, job.job_type)
    console = Console(highlight=False, markup=False, soft_wrap=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TextColumn("{task.fields[last]}", markup=False),
        TimeElapsedColumn(),
    )
    total = None
    if job.job_type == "execute":
        total = experiment.iterations
    elif job.job_type == "profile":
        total = len(read_record(ProfileTasks, folder.profile_tasks).units)
    done_before = folder.saved_iteration() if job.job_type == "execute" else 0
    with Progress(
        *columns, console=console, disable=not console.is_terminal, refresh_per_second=4
    ) as progress:
        bar = progress.add_task(job.job_type, total=total, completed=done_before, last="")
        if not console.is_terminal:
            console.print(f"{job.job_type} ...")

        def on_tick() -> None:
            for line in follower.new_lines():
                is_progress = line.startswith("iteration " if job.job_type == "execute" else "measured ")
                if is_progress:
                    progress.update(bar, advance=1, last=line)
                if line.startswith(_ECHOED) or (is_progress and not console.is_terminal):
                    console.print(line)

        training = folder if job.job_type == "execute" else None
        if script is None:
            cluster = experiment.config.cluster
            work_dir = experiment.inputs.work_dir
            ranks = local.start_ranks(job.job_type, folder, cluster, job.nodes, work_dir, variables)
            return local.wait_for(ranks, on_tick, training)
        for task in range(job.tasks):
            if failed := local.wait_for([start_in_allocation(script, task, variables)], on_tick, training):
                return failed
    return None


def _run_job(job: Job, script: Path | None) -> tuple[int, int] | None:
    """Runs a job, and restarts it as the batch scripts do. A failure returns its rank and exit status."""
    folder = job.experiment.folder
    name = local.attempt_variables()["REAL_HPC_FIRST_JOB"]
    for number in itertools.count():
        failed = _run_attempt(job, script, local.attempt_variables(name, number))
        if failed is None:
            return None
        patience = 2 * job.experiment.config.runtime.silence_seconds
        state = retried(lambda: read_run_state(folder), patience)
        if state.wants_requeue:  # The allocation's time is up.
            return None
        if job.job_type != "execute":
            if state.must_not_retry or number >= job.experiment.config.runtime.restarts:
                break
            warn(f"the {job.job_type} stage failed, and starts again")
            continue
        if not folder.owner.exists():  # The ranks have never started.
            break
        verdict = retried(lambda: decide(folder, name, just_failed=True), patience)
        if not verdict.goes_on:
            break
        warn(f"restarting at {read_restarts(folder)[-1]}")
        time.sleep(scaled(verdict.pause_seconds))
    return None if job.job_type == "execute" and folder.finished.exists() else failed


def _report_failure(job: Job, rank: int, code: int, *, local_ranks: bool) -> int:
    folder = job.experiment.folder
    failure = read_failure(folder.failure)
    if failure is None:
        log = folder.logs / f"{job.job_type}-{rank}.log"
        last_line = [line for line in last_lines(log) if line.strip()][-1:]
        cause = f"exit status {code}: {''.join(last_line)}"
        if code < 0:
            cause = f"the process was killed by signal {-code}"
        failure = Failure(job.job_type, cause, log=str(folder.logs))
        if local_ranks:
            failure = Failure(job.job_type, cause, rank=rank, host=socket.gethostname(), log=str(log))
        write_record(folder.failure, failure)
    print(
        f"error: {failure}",
        f"log: {failure.log}",
        *advice_on_code(folder, failure),
        sep="\n",
        file=sys.stderr,
    )
    return 2 if failure.users_mistake else 1


def run_in_foreground(jobs: list[Job], scripts: list[Path] | None = None) -> int:
    """A failed job skips the jobs that depend on it. The other points of a sweep still run."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP, which must stay ignored.
            signal.signal(number, signal.default_int_handler)
    status = 0
    failed = set()
    for index, job in enumerate(jobs):
        folder = job.experiment.folder
        if job.after in failed or all(served.folder.cancelled.exists() for served in job.serves):
            failed.add(job)
            status = status or os.EX_TEMPFAIL
            continue
        _write_launch_record(jobs, job)
        if job.job_type == "execute":
            print_plan(PlanDocument.read(folder.plan))
        try:
            outcome = _run_job(job, scripts[index] if scripts else None)
        except BaseException:
            with contextlib.suppress(OSError):
                folder.cancelled.touch()
                print(f"Stopped. Continue with: real-hpc resume {folder.path}", file=sys.stderr)
            raise
        state = read_run_state(folder)
        if outcome and state.is_cancelled:
            failed.add(job)
            status = status or os.EX_TEMPFAIL
        elif outcome:
            failed.add(job)
            status = _report_failure(job, *outcome, local_ranks=scripts is None)
        elif job.job_type == "execute" and state.is_finished:
            for warning in learning_warnings(folder):
                warn(warning)
            print(describe_outcome(folder), f"Done: {folder.path}", sep="\n")
        elif job.job_type == "execute":
            saved = folder.saved_iteration()
            done = iterations_done(folder)
            ending = (
                f"Stopped early: {describe_unsaved(saved, done)}"
                if saved < done
                else "Saved and stopped early"
            )
            print(f"{ending}. Continue with: real-hpc resume {folder.path}")
            status = status or os.EX_TEMPFAIL
    _write_launch_record(jobs, None)
    return status
