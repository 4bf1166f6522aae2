"""Lists the jobs that runs still need, in order. The points of a sweep share their profiling."""

import os
from collections import defaultdict
from dataclasses import dataclass

from real_hpc.core.files import PRIVATE
from real_hpc.core.run_folder import FORMAT
from real_hpc.core.stored import write_record
from real_hpc.experiment import Experiment
from real_hpc.jobs.files import ProfileTasks
from real_hpc.planning.profiling.cache import Unit, group_into_tasks, missing_units, unit_path


@dataclass(eq=False)
class Job:
    job_type: str
    experiment: Experiment
    nodes: int
    serves: list[Experiment]
    """The runs that wait for the job."""
    after: "Job | None" = None
    tasks: int = 1


def _profile_jobs(experiments: list[Experiment]) -> list[Job]:
    """Runs with the same nodes and software share a job array, whose files are in the first run's folder."""
    waiting: dict[tuple[object, ...], list[Experiment]] = defaultdict(list)
    missing: dict[tuple[object, ...], list[Unit]] = defaultdict(list)
    for experiment in experiments:
        if units := missing_units(experiment):
            config = experiment.config
            cluster = config.cluster
            inputs = experiment.inputs
            kind = (
                inputs.hardware,
                inputs.software,
                cluster.device,
                cluster.node_size,
                config.profile.cache_dir,
            )
            waiting[kind].append(experiment)
            missing[kind] += units
    jobs = []
    for key, served in waiting.items():
        owner = served[0]
        units = list({unit_path("", unit): unit for unit in missing[key]}.values())
        tasks = group_into_tasks(units)
        runs = [os.path.relpath(experiment.folder.path, owner.folder.path) for experiment in served]
        write_record(owner.folder.profile_tasks, ProfileTasks(tasks, runs), format=FORMAT, mode=PRIVATE)
        nodes = 2 if any(unit["kind"] == "network" for unit in units) else 1
        jobs.append(Job("profile", owner, nodes, served, tasks=len(tasks)))
    return jobs


def jobs_for(experiments: list[Experiment], *, execute: bool = True) -> list[Job]:
    unplanned = [experiment for experiment in experiments if not experiment.folder.plan.exists()]
    profiles = _profile_jobs(unplanned)
    jobs = list(profiles)
    for experiment in experiments if execute else []:
        last = next((job for job in profiles if any(served is experiment for served in job.serves)), None)
        if not experiment.folder.plan.exists():
            last = Job("search", experiment, 1, [experiment], after=last)
            jobs.append(last)
        jobs.append(Job("execute", experiment, experiment.config.cluster.nodes, [experiment], after=last))
    return jobs
