"""The search: `python -m real_hpc.jobs.search RUN_DIR`, on one CPU process. Writes plan.json."""

import sys

from real_hpc.run_folder import RunFolder
from real_hpc.supervision.attempt import Attempt
from real_hpc.supervision.supervisor import recorded_failures


def main(folder: RunFolder) -> None:
    with recorded_failures(Attempt.from_environment(folder, "search")):
        from real_hpc.experiment import Experiment
        from real_hpc.profiling.cache import load_profile
        from real_hpc.report.terminal import print_plan
        from real_hpc.search.planner import make_plan
        from real_hpc.search.remedies import with_remedies

        experiment = Experiment.load(folder)
        profile = load_profile(experiment)
        limit_bytes = experiment.memory_limit_bytes(profile)
        assert limit_bytes is not None
        with with_remedies(experiment.workload, limit_bytes, experiment.config):
            document = make_plan(experiment.config.plan, experiment.workload, profile, limit_bytes)
        document.write(folder.plan)
        print_plan(document)


if __name__ == "__main__":
    main(RunFolder(sys.argv[1]))
