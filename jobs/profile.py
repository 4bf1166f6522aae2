"""Profiling: `python -m real_hpc.jobs.profile RUN_DIR [TASK]`, on every rank. Without TASK, all tasks."""

import sys

from real_hpc.backend.environment import export_defaults
from real_hpc.files import read_json
from real_hpc.run_folder import FORMAT, RunFolder
from real_hpc.supervision.attempt import Attempt
from real_hpc.supervision.supervisor import recorded_failures


def main(folder: RunFolder, task: int | None) -> None:
    export_defaults()
    attempt = Attempt.from_environment(folder, "profile")
    with recorded_failures(attempt):
        from real_hpc.profiling.task import run_task
        from real_hpc.runtime.control import barrier, join_ranks

        config, stored = folder.read_config(), read_json(folder.profile_tasks, newest_format=FORMAT)
        tasks, runs = stored["tasks"], [RunFolder(folder.path / run) for run in stored.get("runs", ["."])]
        units = [unit for units in tasks for unit in units] if task is None else tasks[task]
        device, _store = join_ranks(attempt, config)
        run_dirs = [run.own_profile for run in runs]
        run_task(units, config.profile.cache_dir, run_dirs, device, config.cluster.node_size)
        barrier(device)


if __name__ == "__main__":
    main(RunFolder(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None)
