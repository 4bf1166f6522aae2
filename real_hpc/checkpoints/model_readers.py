"""Where each of a model's weights comes from: its source, an adapter, or a checkpoint.

A source's files belong to the user, so every read checks that they have not changed during the run.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from real_hpc.checkpoints.reading import Checkpoint
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from real_hpc.experiment import Experiment
from real_hpc.inputs import ModelSource
from real_hpc.models.adapters import starting_reader
from real_hpc.models.fingerprints import file_stamps, find_change
from real_hpc.models.weights import RandomWeights, Reader, StoredWeights


def model_reader(experiment: Experiment, name: str, checkpoint: Checkpoint | None) -> Reader:
    """A checkpoint holds only the trained weights, so the other weights come from the source."""
    source = experiment.inputs.models[name]
    seed = experiment.config.seed
    saved = checkpoint.reader(name) if checkpoint and _holds(checkpoint, name) else None
    shape = source.shape(name)
    if saved and shape.is_wholly_trained:
        return saved
    check_source(name, source, is_saved=saved is not None)
    base: Reader = RandomWeights(seed, zero_centered=shape.final_norm.zero_centered)
    if source.folder:
        base = StoredWeights(Path(source.folder), shape)
    if saved:
        return lambda parameter, span: (saved if shape.is_trained(parameter) else base)(parameter, span)
    return starting_reader(shape, source.adapter, base, seed) if source.adapter else base


def check_source(name: str, source: ModelSource, *, is_saved: bool) -> None:
    """Refuses changed files. With `is_saved`, a checkpoint has the model's trained weights."""
    for folder, fingerprint in _folders_to_read(name, source, is_saved).items():
        change = find_change(folder, fingerprint)
        # Transformers builds a classifier from the folder's config, and we build other models from our copy.
        if not change and source.unsharded and read_json(Path(folder, "config.json")) != source.config:
            change = f"{Path(folder, 'config.json')} has changed"
        if change:
            raise UserError(
                f"the {name} is not the one that this run began with: {change}. "
                "Put the earlier files back and try again, or start a new run"
            )


@contextmanager
def unchanged_source(experiment: Experiment, name: str, checkpoint: Checkpoint | None) -> Iterator[None]:
    """Wraps the reading of a model. Its files are mapped, so a write can change the weights at any time."""
    source = experiment.inputs.models[name]
    is_saved = _holds(checkpoint, name)
    before = {folder: file_stamps(folder) for folder in _folders_to_read(name, source, is_saved)}
    check_source(name, source, is_saved=is_saved)
    try:
        yield
    finally:  # A changed file also explains any error that the reading raised.
        check_source(name, source, is_saved=is_saved)
    for folder, stamps in before.items():
        for file_name, _ in file_stamps(folder).items() ^ stamps.items():
            raise UserError(f"{Path(folder, file_name)} was written to while the {name} was read; try again")


def _holds(checkpoint: Checkpoint | None, name: str) -> bool:
    return checkpoint is not None and name in checkpoint.manifest.models


def needs_source(name: str, source: ModelSource, *, is_saved: bool) -> bool:
    """A checkpoint lacks the weights that are not trained, and the tensors that pass through to an export."""
    if not is_saved:
        return True
    shape = source.shape(name)
    return bool(shape.passed_through) or not shape.is_wholly_trained


def _folders_to_read(name: str, source: ModelSource, is_saved: bool) -> dict[str, str | None]:
    """The folders, each with its fingerprint."""
    folders = {}
    if source.folder and needs_source(name, source, is_saved=is_saved):
        folders[source.folder] = source.fingerprint
    if source.adapter and source.adapter.folder and not is_saved:
        folders[source.adapter.folder] = source.adapter.fingerprint
    return folders
