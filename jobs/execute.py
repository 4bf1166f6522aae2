"""Execution: `python -m real_hpc.jobs.execute RUN_DIR`, on every rank. Resumes from the last checkpoint."""

import sys

from real_hpc.backend.environment import export_defaults
from real_hpc.errors import exit_on_user_error
from real_hpc.run_folder import RunFolder
from real_hpc.supervision.attempt import Attempt
from real_hpc.supervision.supervisor import supervise
from real_hpc.supervision.watchdog import CurrentStep, Phase


def _work(attempt: Attempt, phase: Phase, current_step: CurrentStep) -> Phase:
    # Imported after the fork, so that the supervisor stays small.
    from real_hpc.supervision.rank import run_rank
    from real_hpc.supervision.reprofiling import profile_again

    if phase == Phase.PROFILE:
        profile_again(attempt, current_step)
        return Phase.TRAIN
    finished, following = run_rank(attempt, current_step)
    if attempt.rank == 0 and following == Phase.DONE:
        from real_hpc.report.html import write_reports_after_job

        current_step.set("the report")
        (attempt.folder.finished if finished else attempt.folder.requeue).touch()
        write_reports_after_job(attempt.folder)
    return following


def main(folder: RunFolder) -> int:
    with exit_on_user_error():
        silence_seconds = folder.read_config().runtime.silence_seconds
    export_defaults()
    attempt = Attempt.from_environment(folder, "execute")
    return supervise(attempt, _work, silence_seconds)


if __name__ == "__main__":
    sys.exit(main(RunFolder(sys.argv[1])))
