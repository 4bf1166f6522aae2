"""The execute job: `python -m real_hpc.jobs.execute RUN_DIR` on every rank. It resumes from a checkpoint."""

import contextlib
import sys

from real_hpc.backend.environment import export_defaults, let_streams_overlap
from real_hpc.core.errors import UserError
from real_hpc.core.identity import Phase
from real_hpc.core.processes import importing_libraries
from real_hpc.core.run_folder import RunFolder
from real_hpc.supervision.state import Attempt, Mark
from real_hpc.supervision.supervisor import supervise
from real_hpc.supervision.worker_side import WorkerState


def export_variables(folder: RunFolder) -> None:
    """Each worker does this anew, because the plan may have changed since the previous one."""
    from real_hpc.planning.plans.document import PlanDocument

    # Rank 0 may be replacing the plan. All ranks read it again once they have joined, and report any fault.
    with contextlib.suppress(UserError):
        if not PlanDocument.read(folder.plan).needs_kernels_in_order:
            let_streams_overlap()
    export_defaults()


def _work(attempt: Attempt, phase: Phase, state: WorkerState) -> Phase:
    # These modules are imported after the fork, so that the supervisor stays small.
    with importing_libraries():
        export_variables(attempt.folder)
        from real_hpc.inputs import use_own_code
        from real_hpc.jobs.rank import profile_again, run_rank

    use_own_code(attempt.folder)
    if phase == Phase.PROFILE:
        profile_again(attempt, state)
        return Phase.TRAIN
    finished, following = run_rank(attempt, state)
    if attempt.rank == 0 and following == Phase.DONE:
        from real_hpc.report.html import write_reports_after_job

        state.set_step("the report")
        (attempt.folder.finished if finished else attempt.folder.requeue).touch()
        attempt.mark(Mark.SETTLED)
        write_reports_after_job(attempt.folder)
    return following


def main(folder: RunFolder) -> int:
    return supervise(folder, "execute", _work)


if __name__ == "__main__":
    sys.exit(main(RunFolder(sys.argv[1])))
