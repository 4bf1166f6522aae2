"""A thread on rank 0 turns checkpoints into models, for `export.every` and `export.keep_best`.

The run folder alone says which exports are due, so the next job does the exports that this job leaves.
"""

import itertools
import shutil
import threading
from pathlib import Path
from typing import Any, NamedTuple

from real_hpc.checkpoints.export import Watch, write_model
from real_hpc.checkpoints.reading import find_damage
from real_hpc.core.errors import UserError, warn
from real_hpc.core.files import read_json, read_lines, write_json
from real_hpc.core.run_folder import iteration_of
from real_hpc.core.stored import from_json
from real_hpc.experiment import Experiment
from real_hpc.rollout.rounds import evaluation_rounds

EVALUATION = "evaluation.json"
NEW_SCORING = "new_scoring"
"""The checksum of the changes that a resume made to the scoring, between an iteration and its evaluation."""

Scoring = tuple[tuple[int, int], ...]
"""The iteration and the checksum of each change so far. Scores can be compared if their scoring is equal."""


class _Due(NamedTuple):
    checkpoint: Path
    target: Path
    evaluation: dict[str, Any] | None = None
    """The line of evaluations.jsonl, if this is the export of a best model."""


def scoring_changes(experiment: Experiment) -> dict[int, int]:
    """The checksum of each period that changes the scoring, by the iteration after which it begins."""
    has_reward = "reward" in experiment.graph.producers
    checksums = {each.iteration: each.scoring_checksum(has_reward) for each in experiment.inputs.periods}
    return {iteration: checksum for iteration, checksum in checksums.items() if checksum}


def _score(evaluation: dict[str, Any]) -> float | None:
    if "reward" in evaluation:
        return evaluation["reward"]
    return None if evaluation.get("loss") is None else -evaluation["loss"]


def skips_an_export(experiment: Experiment, iteration: int) -> bool:
    """Whether a checkpoint of `iteration` would skip an unsaved iteration that is to be exported.

    No later job would come back to the skipped iteration's weights.
    """
    settings = experiment.config.export
    return bool(experiment.graph.trainers) and any(
        (settings.every and skipped % settings.every == 0)
        or (settings.keep_best and evaluation_rounds(experiment, skipped))
        for skipped in range(experiment.folder.saved_iteration() + 1, iteration)
    )


def _exported_iteration(export: Path) -> int:
    if not export.name.startswith("best"):
        return iteration_of(export)
    return from_json(int, read_json(export / EVALUATION).get("iteration"), export / EVALUATION)


class Exporter:
    def __init__(self, experiment: Experiment, attempt_name: str) -> None:
        self._experiment = experiment
        self._folder = experiment.folder
        self._draft = self._folder.exports / f".draft-{attempt_name}"
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._reading: set[Path] = set()
        self._watch: Watch = lambda task: None
        self._current_scoring: Scoring = tuple(scoring_changes(experiment).items())
        # Checkpoints from earlier jobs may have been damaged since.
        self._unchecked = set(self._folder.saved_checkpoints())
        self._damaged = set[Path]()
        for left in self._folder.exports.glob(".draft-*"):
            shutil.rmtree(left, ignore_errors=True)
        self._set_aside_abandoned()

    def _set_aside_abandoned(self) -> None:
        """The run goes on from its newest checkpoint, so later exports hold abandoned weights."""
        exports = self._folder.exports
        found = [
            *exports.glob("iteration-" + "[0-9]" * 8),
            *(path.parent for path in exports.glob(f"best*/{EVALUATION}")),
        ]
        saved = self._folder.saved_iteration()
        abandoned = sorted(export for export in found if _exported_iteration(export) > saved)
        if not abandoned:
            return
        places = (exports / f"abandoned-{number}" for number in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        aside.mkdir()
        for export in abandoned:
            export.rename(aside / export.name)
        warn(f"the run goes on from iteration {saved}, so its later exports were moved to {aside}")

    def keep_and_export(self) -> set[Path]:
        """Starts the exports that are due, and returns the checkpoints that must stay for them."""
        with self._lock:
            due = self._find_due()
            if due and self._thread is None:
                self._thread = threading.Thread(target=self._work_in_background, name="export", daemon=True)
                self._thread.start()
            return {each.checkpoint for each in due} | self._reading

    def finish(self, watch: Watch) -> None:
        """Completes the exports at the run's end. The run is not done while an export is still due."""
        self._watch = watch
        watch("the exports")
        if thread := self._thread:
            thread.join()
        try:
            self._work()
        except Exception as error:
            shutil.rmtree(self._draft, ignore_errors=True)
            raise UserError(
                f"an export failed: {error}. The run is saved. Resume to try again, "
                "or with export.every=0 export.keep_best=false to end without it"
            ) from error

    def _work_in_background(self) -> None:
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
        settings = self._experiment.config.export
        folder = self._folder
        if not (settings.every or settings.keep_best):
            return []
        saved = {iteration_of(path): path for path in folder.saved_checkpoints() if path not in self._damaged}
        due = [
            _Due(path, folder.exports / path.name)
            for iteration, path in saved.items()
            if settings.every
            and iteration % settings.every == 0
            and not (folder.exports / path.name).exists()
        ]
        due += self._new_bests(saved) if settings.keep_best else []
        return due if self._experiment.graph.trainers else []

    def _scoring(self, evaluation: dict[str, Any]) -> Scoring:
        iteration = evaluation["iteration"]
        earlier = tuple(change for change in self._current_scoring if change[0] < iteration)
        # Another resume may have replaced the period at this iteration, so the line has its own checksum.
        return (*earlier, (iteration, evaluation[NEW_SCORING])) if NEW_SCORING in evaluation else earlier

    def _new_bests(self, saved: dict[int, Path]) -> list[_Due]:
        folder = self._folder
        due = []
        kept = [read_json(path) for path in folder.exports.glob(f"best*/{EVALUATION}")]
        lines = [line for line in read_lines(folder.evaluations) if line["iteration"] in saved]
        for scoring in dict.fromkeys(map(self._scoring, lines)):
            rivals = [
                each for each in kept + lines if self._scoring(each) == scoring and _score(each) is not None
            ]
            best = max(rivals, key=lambda each: _score(each) or 0.0, default=None)
            if best and best not in kept:
                target = folder.best_export if scoring == self._current_scoring else self._earlier_best(best)
                due.append(_Due(saved[best["iteration"]], target, best))
        return due

    def _earlier_best(self, evaluation: dict[str, Any]) -> Path:
        return self._folder.exports / f"best-{evaluation['iteration']:08}"

    def _export(self, due: _Due) -> None:
        if due.checkpoint in self._unchecked and (damage := find_damage(due.checkpoint, 0, 1)):
            warn(f"{due.checkpoint.name} is not exported, because {damage}")
            self._damaged.add(due.checkpoint)
            return
        name = str(self._experiment.graph.exported_model)
        write_model(self._experiment, name, due.checkpoint, self._draft, lambda task: self._watch(task))
        replaced = self._draft.with_name(f"{self._draft.name}-replaced")
        if due.evaluation:
            write_json(self._draft / EVALUATION, due.evaluation)
        with self._lock:
            if due.evaluation and due.target.exists():
                earlier = read_json(due.target / EVALUATION)
                is_beaten = self._scoring(earlier) == self._scoring(due.evaluation)
                due.target.rename(replaced if is_beaten else self._earlier_best(earlier))
            self._draft.rename(due.target)
        shutil.rmtree(replaced, ignore_errors=True)
        print(f"exported {due.checkpoint.name} to {due.target}", flush=True)
