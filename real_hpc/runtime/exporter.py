"""`export.every` and `export.keep_best`: a thread on rank 0 turns checkpoints into models.

What is due follows from the run folder alone, so the next job takes over whatever this one leaves.
"""

import shutil
import threading
from pathlib import Path
from typing import Any, NamedTuple

from real_hpc.errors import warn
from real_hpc.experiment import Experiment
from real_hpc.files import read_json, read_lines, write_json
from real_hpc.run_folder import iteration_of
from real_hpc.runtime.export import Watch, write_model

EVALUATION = "evaluation.json"


class _Due(NamedTuple):
    checkpoint: Path
    target: Path
    evaluation: dict[str, Any] | None = None
    """For the best model, its line of evaluations.jsonl."""


def _score(evaluation: dict[str, Any]) -> float | None:
    if "reward" in evaluation:
        return evaluation["reward"]
    return None if evaluation.get("loss") is None else -evaluation["loss"]


class Exporter:
    def __init__(self, experiment: Experiment, attempt_name: str) -> None:
        self._experiment, self._folder = experiment, experiment.folder
        self._draft = self._folder.exports / f".draft-{attempt_name}"
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._reading: set[Path] = set()
        self._watch: Watch = lambda task: None
        self._comparable_after = max(
            (stage.iteration for stage in experiment.inputs.stages if stage.changes_scores), default=0
        )
        for left in self._folder.exports.glob(".draft-*"):
            shutil.rmtree(left, ignore_errors=True)

    def keep_and_export(self) -> set[Path]:
        """Starts the exports that are due, and returns the checkpoints that must stay for them."""
        with self._lock:
            if (due := self._find_due()) and self._thread is None:
                self._thread = threading.Thread(target=self._work_behind, name="export", daemon=True)
                self._thread.start()
            return {each.checkpoint for each in due} | self._reading

    def finish(self, watch: Watch) -> None:
        """At the run's end. Unlike in the background, an error is raised."""
        self._watch = watch
        watch("the exports")
        if thread := self._thread:
            thread.join()
        self._work()

    def _work_behind(self) -> None:
        try:
            self._work()
        except Exception as error:
            warn(f"an export failed, and will be tried again after the next save: {error}")
            shutil.rmtree(self._draft, ignore_errors=True)
            self._thread = None

    def _work(self) -> None:
        while True:
            with self._lock:
                due = self._find_due()[:1]
                self._reading = {each.checkpoint for each in due}
                if not due:
                    self._thread = None
                    return
            self._export(*due)

    def _find_due(self) -> list[_Due]:
        settings, folder = self._experiment.config.export, self._folder
        if not (settings.every or settings.keep_best):
            return []
        saved = {iteration_of(path): path for path in folder.saved_checkpoints()}
        due = [
            _Due(path, folder.exports / path.name)
            for iteration, path in saved.items()
            if settings.every
            and iteration % settings.every == 0
            and not (folder.exports / path.name).exists()
        ]
        if settings.keep_best:
            kept = self._kept_best()
            lines = [line for line in read_lines(folder.evaluations) if line["iteration"] in saved]
            rivals = [
                line
                for line in ([kept] if kept else []) + lines
                if line["iteration"] > self._comparable_after and _score(line) is not None
            ]
            if rivals and (best := max(rivals, key=lambda line: _score(line) or 0.0)) is not kept:
                due.append(_Due(saved[best["iteration"]], folder.best_export, best))
        return due if self._experiment.graph.trainers else []

    def _kept_best(self) -> dict[str, Any] | None:
        path = self._folder.best_export / EVALUATION
        return read_json(path) if path.exists() else None

    def _export(self, due: _Due) -> None:
        name = str(self._experiment.graph.exported_model)
        write_model(self._experiment, name, due.checkpoint, self._draft, lambda task: self._watch(task))
        replaced = self._draft.with_name(f"{self._draft.name}-replaced")
        if due.evaluation:
            write_json(self._draft / EVALUATION, due.evaluation)
        with self._lock:
            if due.target.exists():
                # The best of an earlier stage was chosen by another measure, so it is not beaten.
                iteration = (self._kept_best() or {}).get("iteration", 0)
                is_beaten = iteration > self._comparable_after
                due.target.rename(replaced if is_beaten else due.target.with_name(f"best-{iteration:08}"))
            self._draft.rename(due.target)
        shutil.rmtree(replaced, ignore_errors=True)
        print(f"exported {due.checkpoint.name} to {due.target}", flush=True)
