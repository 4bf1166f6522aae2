"""Notices when the files that a run began with have changed."""

from pathlib import Path

from real_hpc.errors import UserError, warn
from real_hpc.experiment import Experiment
from real_hpc.inputs import ModelSource
from real_hpc.launchers.preflight.fetch import weights_fingerprint
from real_hpc.launchers.preflight.rows import file_digest


def report_changed_inputs(experiment: Experiment) -> None:
    for file in (file for summary in experiment.inputs.data.values() for file in summary.files):
        if file.sha256 and file_digest(file.source) != file.sha256:
            warn(
                f"{file.source} has changed since the run began; "
                "the run continues with its own copy of the earlier rows"
            )
    for name, source in experiment.inputs.models.items():
        is_saved = name in experiment.graph.trainers and experiment.folder.saved_checkpoints()
        if source.adapter or not is_saved:
            check_weights_are_unchanged(name, source)


def check_weights_are_unchanged(name: str, source: ModelSource) -> None:
    if source.folder is None:
        return
    if not Path(source.folder).is_dir():
        raise UserError(f"the {name} was in {source.folder}, which is gone; put it back there")
    if source.fingerprint not in (None, weights_fingerprint(source.folder)):
        warn(
            f"the {name}'s weights in {source.folder} have changed since the run began; "
            "the run continues with the new ones"
        )
