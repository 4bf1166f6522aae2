"""An attempt is one start of a job. Its ranks watch each other through the files named here."""

import contextlib
import json
import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from real_hpc.errors import UserError
from real_hpc.files import read_json, write_json
from real_hpc.run_folder import RunFolder
from real_hpc.runtime.identity import RankIdentity


@dataclass(frozen=True)
class Attempt(RankIdentity):
    stage: str
    job: str
    """Stays the same when Slurm requeues the job."""
    end_time: float | None = None
    """When Slurm will kill the job, in seconds since the epoch."""

    @classmethod
    def from_environment(cls, folder: RunFolder, stage: str) -> "Attempt":
        end_time = float(end) if (end := os.environ.get("REAL_HPC_END_TIME")) else None
        if local := os.environ.get("REAL_HPC_LOCAL"):
            job, rank, world_size = local.split(":")
            return cls(
                folder, f"{stage}-{job}.0", int(rank), int(rank), int(world_size), True, stage, job, end_time
            )
        if "SLURM_STEP_ID" not in os.environ:
            job = f"process{os.getpid()}"
            return cls(folder, f"{stage}-{job}.0", 0, 0, 1, True, stage, job)
        from submitit.slurm.slurm import SlurmJobEnvironment

        slurm = SlurmJobEnvironment()
        number = f"{os.environ.get('SLURM_RESTART_COUNT', 0)}.{os.environ['SLURM_STEP_ID']}"
        place = slurm.global_rank, slurm.local_rank, slurm.num_tasks, slurm.num_nodes == 1
        return cls(folder, f"{stage}-{slurm.job_id}.{number}", *place, stage, slurm.job_id, end_time)

    @property
    def stop_file(self) -> Path:
        """Asks the master to save and stop."""
        return self.directory / "stop"

    @property
    def progress_file(self) -> Path:
        """Shows that this attempt has saved a checkpoint."""
        return self.directory / "progress"

    @property
    def failure_file(self) -> Path:
        return self.directory / "failure.json"

    def beat_file(self, rank: int) -> Path:
        return self.directory / "beats" / str(rank)

    def record_failure(self, cause: str, step: str = "", **details: Any) -> None:
        """Only an attempt's first failure is kept, because it causes the later ones."""
        failure = {
            "stage": self.stage,
            "rank": self.rank,
            "host": socket.gethostname(),
            "step": step,
            "cause": cause,
        }
        failure |= {"log": _own_log(), **details}
        with contextlib.suppress(OSError):  # the disk may be what failed
            print(f"error: {describe_failure(failure)}", file=sys.stderr, flush=True)
        with contextlib.suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            reserve = self.directory / "reserve"
            reserve.unlink(missing_ok=True)
            draft = self.directory / f"failure-{os.getpid()}-{self.rank}.json"
            draft.write_text(json.dumps(failure))
            os.link(draft, self.failure_file)
            if self.stage != "execute" or self.owner() == self.name:
                draft.replace(self.folder.failure)

    def owner(self) -> str | None:
        try:
            return read_json(self.folder.owner)["attempt"]
        except UserError:
            return None

    def claim_folder(self, silence_seconds: float) -> None:
        """Become the one attempt that may write. An older attempt of the same job sees this and exits."""
        for _ in range(2):
            with contextlib.suppress(FileExistsError):
                draft = self.directory / "owner.json"
                write_json(draft, {"job": self.job, "attempt": self.name})
                os.link(draft, self.folder.owner)
                for stale in (
                    self.folder.failure,
                    self.folder.requeue,
                    self.folder.finished,
                    self.folder.cancelled,
                ):
                    stale.unlink(missing_ok=True)
                # Freed to make room for a failure's record when the disk is full.
                (self.directory / "reserve").write_bytes(bytes(2**16))
                return
            if read_json(self.folder.owner)["job"] != self.job and self.folder.is_being_written(
                silence_seconds
            ):
                break
            self.folder.owner.unlink(missing_ok=True)
        raise UserError(
            f"another job is writing {self.folder.path}; wait for it, or run `real-hpc cancel` on the folder"
        )


def _own_log() -> str | None:
    target = Path("/proc/self/fd/2").resolve()
    return str(target) if target.is_file() else None


def describe_failure(failure: dict[str, Any]) -> str:
    place = f" on rank {failure['rank']} ({failure['host']})" if failure.get("host") else ""
    step = f" in {failure['step']}" if failure.get("step") else ""
    return f"{failure['stage']} failed{place}{step}: {failure['cause']}"
