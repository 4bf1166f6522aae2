"""The master's side of a save.

It waits for the ranks' parts, adds the manifest, and removes old checkpoints.
"""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from real_hpc.checkpoints.export_schedule import skips_an_export
from real_hpc.checkpoints.reading import QUEUE, part_name
from real_hpc.checkpoints.saving import Draft, Refused
from real_hpc.core.errors import Stalled, UserError
from real_hpc.core.files import flush_to_disk
from real_hpc.core.manifest import Manifest, SavedModel
from real_hpc.core.retries import growing_pauses, retried
from real_hpc.experiment import Experiment
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.plan import Plan


class SaveSupervision(Protocol):
    """What a commit needs from the code that supervises the job. See `supervision/deadline.py`."""

    def longest_task_seconds(self) -> float: ...
    def lost_ranks(self) -> set[int]: ...
    def check_ownership(self) -> None: ...
    def record_save(self, seconds: float) -> None: ...


@dataclass
class Committer:
    experiment: Experiment
    plan: Plan
    attempt_name: str
    supervision: SaveSupervision
    flush_logs: Callable[[], None]
    keep_and_export: Callable[[], set[Path]]
    """Starts the exports that are due, and returns the checkpoints that they need."""
    on_error: Callable[[BaseException], Any]

    def __post_init__(self) -> None:
        trainers = self.experiment.graph.trainers
        self._layouts = {model: self.plan[call].layout for model, call in trainers.items()}
        self._queue_parts: dict[str, int] = {}
        if queued := self.experiment.workload.queued_calls:
            layout = self.plan[queued[0]].layout
            self._queue_parts = {part_name(QUEUE, dp): layout.replica(dp)[0] for dp in range(layout.dp)}
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._has_failed = False

    def commit_in_background(self, progress: Manifest, began: float) -> None:
        """Commits in a thread while training goes on. `began` is when the ranks began to save."""
        draft = Draft(self.experiment.folder, progress.iteration, self.attempt_name)

        def work() -> None:
            try:
                self._commit(draft, progress, began)
                self._idle.set()
            except Exception as error:
                self._has_failed = True
                self._idle.set()
                if not isinstance(error, Refused):  # A rank that refuses reports its own reason.
                    self.on_error(error)

        self._idle.clear()
        threading.Thread(target=work, name="commit", daemon=True).start()

    def wait(self, seconds: float | None = None) -> bool:
        """Waits for the commit that is under way, and returns whether all commits have succeeded."""
        return self._idle.wait(seconds) and not self._has_failed

    def rescue(self, progress: Manifest, ask_ranks: Callable[[], None]) -> bool:
        """Commits what the ranks write with `Saver.rescue`. Returns whether the iteration is saved now."""
        folder = self.experiment.folder
        began = time.time()
        with contextlib.suppress(Refused, UserError, OSError):
            if progress.iteration > folder.saved_iteration():
                retried(ask_ranks)
                draft = Draft(folder, progress.iteration, self.attempt_name, is_rescue=True)
                self._commit(draft, progress, began)
                print(f"saved iteration {progress.iteration}, the last that had finished", flush=True)
            return True
        return False

    def _commit(self, draft: Draft, progress: Manifest, began: float) -> None:
        folder = self.experiment.folder
        retried(draft.create)
        self._wait_for_parts(draft)
        models = retried(lambda: {model: self._saved_model(draft, model) for model in self._layouts})
        files = retried(lambda: {name: draft.receipt(name).file for name in self._queue_parts})
        manifest = replace(
            progress, models=models, queue=progress.queue and replace(progress.queue, files=files)
        )
        with self._lock:  # A rescue may race with an ordinary save.
            if draft.iteration <= folder.saved_iteration():
                shutil.rmtree(draft.path, ignore_errors=True)
                return
            if skips_an_export(self.experiment, draft.iteration):
                raise Refused  # The next attempt trains up to that export again.
            self.supervision.check_ownership()
            retried(self.flush_logs)
            retried(lambda: draft.seal(manifest))
            retried(draft.publish)
            flush_to_disk(folder.checkpoints)
            self.supervision.record_save(time.time() - began)
            self.remove_old(progress)

    def remove_old(self, progress: Manifest) -> None:
        needed = self.keep_and_export()
        saved = self.experiment.folder.saved_checkpoints()
        # While updates are being skipped, only the older checkpoints may be of any use.
        if not any(progress.skipped_iterations.values()):
            for old in saved[: -self.experiment.config.checkpoint.keep]:
                if old not in needed:
                    _remove(old)

    def _wait_for_parts(self, draft: Draft) -> None:
        missing = self._queue_parts | {
            part_name(model, index): rank
            for model, layout in self._layouts.items()
            for index, rank in enumerate(layout.ranks)
        }
        last_arrival = time.monotonic()
        for pause in growing_pauses(0.002, 1.0, factor=1.2):
            lost = self.supervision.lost_ranks()
            for part in retried(draft.written_parts) & set(missing):
                del missing[part]
                last_arrival = time.monotonic()
            if not missing:
                return
            if lost & set(missing.values()):
                raise Refused
            patience = self.supervision.longest_task_seconds()
            if time.monotonic() - last_arrival > patience:
                raise Stalled(
                    f"rank {min(missing.values())} did not write its part of iteration {draft.iteration}'s "
                    f"checkpoint in {patience:g} s (runtime.stuck_seconds)"
                )
            time.sleep(pause)

    def _saved_model(self, draft: Draft, model: str) -> SavedModel:
        layout = self._layouts[model]
        shape = self.experiment.workload.shape_of(self.experiment.graph.trainers[model])
        names = [part_name(model, index) for index in range(layout.size)]
        receipts = {name: draft.receipt(name) for name in names}
        [adam_steps] = {receipt.adam_steps for receipt in receipts.values()}
        return SavedModel(
            layout=_stored_layout(layout),
            stage_layers=[len(layers) for layers in shape.stage_layers(layout.pp)],
            adam_steps=adam_steps,
            files={name: receipt.file for name, receipt in receipts.items()},
        )


def _remove(checkpoint: Path) -> None:
    """Hides the checkpoint first, so that a crash leaves no half checkpoint. The next job cleans up."""
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}")), ignore_errors=True)


def _stored_layout(layout: Layout) -> dict[str, int]:
    """ZeRO-3 changes nothing in how the files are read, so it is left out."""
    optional = {name: degree for name, degree in (("cp", layout.cp), ("ep", layout.ep)) if degree > 1}
    return {"first_rank": 0, "dp": layout.dp, "tp": layout.tp, "pp": layout.pp} | optional
