"""The search that a running job starts: `python -m real_hpc.jobs.replan RUN_DIR ATTEMPT_DIR`."""

import dataclasses
import sys
from pathlib import Path

from real_hpc.errors import exit_on_user_error
from real_hpc.experiment import Experiment
from real_hpc.plans.document import PlanDocument
from real_hpc.processes import die_with_parent
from real_hpc.profiling.cache import load_profile
from real_hpc.run_folder import RunFolder
from real_hpc.search.planner import describe_plan, make_plan
from real_hpc.supervision.replanning import SearchFiles


def main(folder: RunFolder, files: SearchFiles) -> None:
    experiment = files.read_findings().applied_to(Experiment.load(folder))
    workload, profile = experiment.workload, load_profile(experiment)
    limit_bytes = experiment.memory_limit_bytes(profile)
    assert limit_bytes is not None
    settings = dataclasses.replace(experiment.config.plan, name="search")
    new = make_plan(settings, workload, profile, limit_bytes)
    old = describe_plan(PlanDocument.read(folder.plan).plan, workload, profile, limit_bytes)
    old.baselines, old.search = new.baselines, new.search
    new.write(files.new_plan)
    old.write(files.old_plan)


if __name__ == "__main__":
    die_with_parent()
    with exit_on_user_error():
        main(RunFolder(sys.argv[1]), SearchFiles(Path(sys.argv[2])))
