"""Where each of a model's weights comes from: its source, an adapter, or a checkpoint."""

from pathlib import Path

from real_hpc.experiment import Experiment
from real_hpc.models.adapters import starting_reader
from real_hpc.models.random_weights import RandomWeights
from real_hpc.models.reader import Reader
from real_hpc.models.weights import StoredWeights
from real_hpc.runtime.checkpoints import Checkpoint
from real_hpc.sharding import is_trained


def model_reader(experiment: Experiment, name: str, checkpoint: Checkpoint | None) -> Reader:
    """A checkpoint holds only what is trained."""
    source, seed = experiment.inputs.models[name], experiment.config.seed
    saved = checkpoint.reader(name) if checkpoint and name in checkpoint.manifest["models"] else None
    if saved and not source.adapter:
        return saved
    shape = source.shape(name)
    base: Reader = StoredWeights(Path(source.folder), shape) if source.folder else RandomWeights(seed)
    if saved:
        return lambda parameter, span: (saved if is_trained(shape, parameter) else base)(parameter, span)
    return starting_reader(shape, source.adapter, base, seed) if source.adapter else base
