"""`real-hpc status` and `real-hpc cancel`: they find the jobs that work on a run or a sweep."""

import json
import socket
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from real_hpc.core.durations import describe_duration
from real_hpc.core.files import last_lines
from real_hpc.core.periods import read_outline
from real_hpc.core.run_folder import RunFolder, runs_in, sweep_file
from real_hpc.core.stored import Omissible, from_json, to_json
from real_hpc.launchers.launch_record import (
    COPY,
    LaunchedJob,
    LaunchRecord,
    jobs_in_queue,
    launch_record,
    launcher_process,
    queue_for,
)
from real_hpc.launchers.slurm.queue import QueuedJob, ask_slurm, final_states
from real_hpc.report.progress import progress_of, warnings_of
from real_hpc.report.secrets import hide, secrets_of_run
from real_hpc.report.terminal import print_sweep
from real_hpc.supervision.restarts import Restart, read_restarts
from real_hpc.supervision.state import Failure, is_being_written, read_failure, read_run_state

ACTIVE = ("pending", "running")
SHOWN_RESTARTS = 10
_NOT_FAILURES = {"COMPLETED", "RUNNING", "PENDING", "REQUEUED", "CANCELLED"}


class _JobStatus(Struct):
    job_id: str | None
    state: str
    reason: Omissible[str] = None
    """Why Slurm keeps the job waiting."""
    job_time_left: Omissible[str] = None
    failure: Omissible[Failure] = None


def _failed_without_record(launched: LaunchedJob, job_type: str, cause: str) -> _JobStatus:
    """Describes a failure by the last line of the batch script's own log, which has the shortest name."""
    folder = RunFolder(launched.folder).logs
    logs = sorted(folder.glob(f"{job_type}-{launched.id or ''}*.log"), key=lambda path: len(path.name))
    failure = Failure(job_type, cause, log=str(folder))
    if log := next(filter(last_lines, logs), None):
        failure = Failure(job_type, f"{cause}; its log ends: {last_lines(log)[-1]}", log=str(log))
    return _JobStatus(launched.id, "failed", failure=failure)


def _job_status(folder: RunFolder, job_type: str, record: LaunchRecord, queue: list[QueuedJob]) -> _JobStatus:
    launched = record.jobs[job_type]
    if job_type == "profile" and folder.cancelled.exists() and not folder.plan.exists():
        return _JobStatus(launched.id, "cancelled")  # The job may go on for the other points of a sweep.
    if jobs := jobs_in_queue(record, job_type, queue):
        job = next((job for job in jobs if job.state != "PENDING"), jobs[0])
        if job.state == "PENDING":
            return _JobStatus(job.id, "pending", reason=job.reason)
        return _JobStatus(job.id, "running", job_time_left=job.time_left)
    if launched.running and (
        launcher_process(record) or (record.host != socket.gethostname() and is_being_written(folder))
    ):
        return _JobStatus(launched.id, "running")
    # The state is read after the queue, because a job writes its outcome before it ends.
    run = read_run_state(folder)
    if run.is_finished or (job_type == "profile" and folder.plan.exists()):
        return _JobStatus(launched.id, "done")
    failure = read_failure(RunFolder(launched.folder).failure) if job_type == "profile" else run.failure
    if failure and failure.job_type == job_type:
        return _JobStatus(launched.id, "failed", failure=failure)
    if job_type == "search" and folder.plan.exists():
        return _JobStatus(launched.id, "done")
    if run.is_cancelled:
        return _JobStatus(launched.id, "cancelled")
    if record.launcher == COPY:
        return _JobStatus(launched.id, "stopped")
    ends = final_states([launched.id, *launched.successors][-1]) if launched.id else set()
    if bad := sorted(ends - _NOT_FAILURES):
        return _failed_without_record(launched, job_type, f"Slurm reports {', '.join(bad)}")
    return _JobStatus(launched.id, "cancelled" if "CANCELLED" in ends else "ended")


def _job_statuses(folder: RunFolder, queue: list[QueuedJob]) -> dict[str, _JobStatus]:
    """If a job has ended and left no outcome, its state is inferred from the jobs before and after it."""
    record = launch_record(folder)
    jobs = {job_type: _job_status(folder, job_type, record, queue) for job_type in record.jobs}
    wants_requeue = read_run_state(folder).wants_requeue
    for index, (job_type, job) in enumerate(jobs.items()):
        states = [each.state for each in jobs.values()]
        if job.state != "ended":
            continue
        if {"failed", "cancelled"} & set(states[:index]):
            job.state = "cancelled"
        elif {*ACTIVE, "failed"} & set(states[index + 1 : index + 2]):
            job.state = "done"
        elif launcher_process(record) and not wants_requeue:
            job.state = "pending"
        elif not any(RunFolder(record.jobs[job_type].folder).logs.glob(f"{job_type}-*")):
            job.state = "not started"
        elif job_type == "execute" and wants_requeue:
            job.state = "stopped"
        else:
            cause = "the job ended without finishing"
            if record.jobs[job_type].running and record.host == socket.gethostname():
                cause = "the real-hpc command that ran the job was killed"
            jobs[job_type] = _failed_without_record(record.jobs[job_type], job_type, cause)
    return jobs


def is_active(folder: RunFolder, queue: list[QueuedJob]) -> bool:
    """Reads only the jobs' states, so that a damaged log cannot keep a run from being cancelled."""
    return any(job.state in ACTIVE for job in _job_statuses(folder, queue).values())


def run_status(folder: RunFolder, queue: list[QueuedJob] | None = None) -> dict[str, Any]:
    """What `status --json` prints."""
    jobs = _job_statuses(folder, queue_for([folder]) if queue is None else queue)
    states = [job.state for job in jobs.values()]
    order = ("running", "pending", "failed", "cancelled", "stopped", "not started", "done")
    state = next((state for state in order if state in states), "planned")
    causes = {
        "failure": next((to_json(job.failure) for job in jobs.values() if job.failure), None),
        "restarts": to_json(read_restarts(folder)),
        "warnings": warnings_of(folder),
    }
    return {
        "run_dir": str(folder.path),
        "state": state,
        "stages": {job_type: to_json(replace(job, failure=None)) for job_type, job in jobs.items()},
        **progress_of(folder, is_running=state == "running"),
        **hide(causes, secrets_of_run(folder) if any(causes.values()) else []),
        "training_stages": [
            to_json(replace(period, changes=period.shown_changes)) for period in read_outline(folder).periods
        ],
    }


def describe_unsaved(saved: int, done: int) -> str:
    unsaved = f"iterations {saved + 1} to {done} are" if done > saved + 1 else f"iteration {done} is"
    return f"{unsaved} not saved, so a resume or a restart begins with iteration {saved + 1}"


def advice_on_code(folder: RunFolder, failure: Failure) -> list[str]:
    if failure.job_type == "execute" and failure.users_mistake and folder.code(1).parent.exists():
        return ["The run has its own copy of your Python files. If you edit them, resume with --new-code."]
    return []


def _print_run(label: str, status: dict[str, Any]) -> None:
    print(f"{label or status['run_dir']}: {status['state']}")
    for name, job in status["stages"].items():
        reason = "the stage before" if job.get("reason") == "Dependency" else job.get("reason")
        notes = {
            "job {}": job["job_id"],
            "waiting for: {}": reason,
            "{} left in the job": job.get("job_time_left"),
        }
        shown_notes = [text.format(value) for text, value in notes.items() if value]
        print(f"  {name:<8} {job['state']:<10}", *shown_notes, sep="  ")
    if status["iterations"]:
        left = status["seconds_left"]
        forecast = f", about {describe_duration(left)} of work left" if left else ""
        print(f"  iteration {status['iteration']} of {status['iterations']}{forecast}")
    if status["saved_iteration"] < status["iteration"] and status["state"] != "done":
        print(f"  {describe_unsaved(status['saved_iteration'], status['iteration'])}")
    folder = RunFolder(status["run_dir"])
    for period in read_outline(folder).periods:
        print(f"  changed {period}")
    if restarts := from_json(list[Restart], status["restarts"], folder.restarts):
        shown = f", the last {SHOWN_RESTARTS}" if len(restarts) > SHOWN_RESTARTS else ""
        print(f"  restarts: {len(restarts)}{shown}", *restarts[-SHOWN_RESTARTS:], sep="\n    ")
    for warning in status["warnings"]:
        print(f"  warning: {warning}")
    if status["failure"]:
        failure = from_json(Failure, status["failure"], folder.failure)
        print(f"  {failure}", f"log: {failure.log}", *advice_on_code(folder, failure), sep="\n  ")
    if status["state"] in ("failed", "cancelled", "stopped"):
        print(f"  continue with: real-hpc resume {status['run_dir']}")


def print_status(path: Path, as_json: bool) -> int:
    runs = runs_in(path)
    queue = queue_for(list(runs.values()))
    statuses = {label: run_status(folder, queue) for label, folder in runs.items()}
    is_sweep = sweep_file(path).exists()
    if as_json:
        print(json.dumps({"run_dir": str(path), "points": statuses} if is_sweep else statuses[""], indent=1))
        return 0
    for label, status in statuses.items():
        _print_run(label, status)
    if is_sweep:
        print_sweep(path)
    return 0


def cancel(path: Path) -> int:
    """Cancels a run, a sweep or one point of a sweep."""
    folders = list(runs_in(path).values())
    queue = queue_for(folders)
    active = [folder for folder in folders if is_active(folder, queue)]
    for folder in active:
        folder.cancelled.touch()  # Ranks and successor jobs look for this file.
    # The other points of a sweep still need its profiling and its launcher.
    is_point = not sweep_file(path).exists() and sweep_file(path.parent).exists()
    others = map(read_run_state, runs_in(path.parent).values() if is_point else [])
    is_shared = not all(other.is_cancelled or other.is_finished for other in others)
    records = [launch_record(folder) for folder in active]
    ids = {
        job.id
        for record in records
        for job_type in record.jobs
        if not (is_shared and job_type == "profile")
        for job in jobs_in_queue(record, job_type, queue)
    }
    if ids:
        ask_slurm("scancel", *sorted(ids, key=int, reverse=True))
    launchers = set() if is_shared else set(filter(None, map(launcher_process, records)))
    for process in launchers:
        process.terminate()
    cancelled = [f"job {job_id}" for job_id in sorted(ids, key=int)]
    cancelled += [f"process {process.pid}" for process in launchers]
    print(f"Cancelled {', '.join(cancelled) or path}." if active else "Nothing is running.")
    return 0
