"""The search that a running job starts: `python -m real_hpc.jobs.replan RUN_DIR ATTEMPT_DIR`."""

import contextlib
import dataclasses
import sys
from pathlib import Path

from real_hpc.core.errors import exit_on_user_error
from real_hpc.core.processes import die_with_parent
from real_hpc.core.run_folder import RunFolder
from real_hpc.core.stored import read_record
from real_hpc.experiment import Experiment
from real_hpc.planning.adapt.replanning import Findings, SearchFiles
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.profiling.cache import load_profile
from real_hpc.planning.search.feasibility import NoFit
from real_hpc.planning.search.planner import describe_plan, make_plan

SMALLER_SHARE = 0.9
"""After a plan has run out of memory, the next plan gets this share of that memory."""


def main(folder: RunFolder, files: SearchFiles) -> None:
    findings = read_record(Findings, files.findings)
    experiment = findings.applied_to(Experiment.load(folder))
    workload = experiment.workload
    running = PlanDocument.read(folder.plan, workload)
    profile = load_profile(experiment)
    limit_bytes = experiment.memory_limit_bytes(profile)
    assert limit_bytes is not None
    settings = experiment.config.plan
    # A baseline that ran out of memory is replaced by the same kind of baseline.
    if running.search or not findings.out_of_memory:
        settings = dataclasses.replace(settings, name="search")
    new = None
    if findings.out_of_memory:
        # A lower limit alone could give the same plan again.
        below_plan = SMALLER_SHARE * min(limit_bytes, running.estimate.peak_memory_bytes)
        with contextlib.suppress(NoFit):
            new = make_plan(settings, workload, profile, below_plan)
        limit_bytes *= SMALLER_SHARE
    new = new or make_plan(settings, workload, profile, limit_bytes)
    old = describe_plan(running.plan, workload, profile, limit_bytes)
    old.baselines = new.baselines
    old.search = new.search
    new.write(files.new_plan)
    old.write(files.old_plan)


if __name__ == "__main__":
    die_with_parent()
    with exit_on_user_error():
        main(RunFolder(sys.argv[1]), SearchFiles(Path(sys.argv[2])))
