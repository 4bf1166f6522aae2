"""Writes the trained model to the run's `model/`. All ranks call this together and each writes some files."""

import shutil

import torch

from real_hpc.backend.device import DTYPES
from real_hpc.experiment import Experiment
from real_hpc.models.description import copy_tokenizer_files, suit_transformers_4
from real_hpc.models.export import Export
from real_hpc.runtime.checkpoints import Checkpoint
from real_hpc.runtime.control import barrier
from real_hpc.runtime.identity import RankIdentity


def export_model(
    experiment: Experiment, checkpoint: Checkpoint, identity: RankIdentity, device: torch.device
) -> None:
    """The folder gets its final name only when it is complete."""
    folder, name = experiment.folder, str(experiment.graph.exported_model)
    shape = experiment.workload.shape_of(experiment.graph.trainers[name])
    export = Export(shape, DTYPES[str(experiment.config.dtype)])
    draft = folder.checkpoints / f".model-{identity.name}"
    draft.mkdir(exist_ok=True)
    for file_name in list(export.files)[identity.rank :: identity.world_size]:
        export.write_weights(draft, file_name, checkpoint.reader(name))
    barrier(device)
    if identity.rank == 0:
        export.write_description(draft, experiment.inputs.models[name].config)
        if folder.export_files.exists():
            copy_tokenizer_files(folder.export_files, draft)
        else:  # earlier releases kept only the tokenizer as Transformers 5 saved it
            copy_tokenizer_files(folder.tokenizer(), draft)
            suit_transformers_4(draft)
        earlier = folder.checkpoints / ".earlier-model"
        if folder.model.exists():
            folder.model.rename(earlier)
        draft.rename(folder.model)
        shutil.rmtree(earlier, ignore_errors=True)
