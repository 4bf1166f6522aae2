"""The search job: `python -m real_hpc.jobs.search RUN_DIR` in one CPU process. It writes plan.json."""

import sys

from real_hpc.core.identity import Phase
from real_hpc.core.processes import collect_garbage_seldom
from real_hpc.core.run_folder import RunFolder
from real_hpc.supervision.state import Attempt
from real_hpc.supervision.supervisor import supervise
from real_hpc.supervision.worker_side import WorkerState


def _work(attempt: Attempt, phase: Phase, state: WorkerState) -> Phase:
    from real_hpc.experiment import Experiment
    from real_hpc.inputs import use_own_code
    from real_hpc.jobs.context_sweep import compare_lengths
    from real_hpc.planning.adapt.replanning import SETUP_SECONDS
    from real_hpc.planning.profiling.cache import load_profile
    from real_hpc.planning.search.feasibility import check_work_fits_job
    from real_hpc.planning.search.planner import make_plan
    from real_hpc.planning.search.remedies import with_remedies
    from real_hpc.report.terminal import print_plan
    from real_hpc.supervision.deadline import task_seconds

    use_own_code(attempt.folder)
    experiment = Experiment.load(attempt.folder)
    config = experiment.config
    workload = experiment.workload
    state.set_step("")
    state.set_alarm("the reading of the profile", task_seconds(config.runtime))
    profile = load_profile(experiment)
    limit_bytes = experiment.memory_limit_bytes(profile)
    assert limit_bytes is not None
    state.set_alarm("the search", config.plan.seconds + SETUP_SECONDS + task_seconds(config.runtime))
    with with_remedies(workload, limit_bytes, config):
        document = make_plan(config.plan, workload, profile, limit_bytes)
    document.write(attempt.folder.plan)
    print_plan(document)
    compare_lengths(attempt.folder.path.parent, load_profile)
    check_work_fits_job(document.estimate, experiment.inputs.job_minutes, experiment.knows_lengths)
    return Phase.DONE


if __name__ == "__main__":
    collect_garbage_seldom()
    sys.exit(supervise(RunFolder(sys.argv[1]), "search", _work))
