"""Writes the trained model to the run's `model/`. All ranks call this together and each writes some files."""

import itertools
from collections.abc import Callable

import torch

from real_hpc.backend.device import DTYPES
from real_hpc.experiment import Experiment
from real_hpc.models.description import copy_tokenizer_files, suit_transformers_4
from real_hpc.models.export import Export
from real_hpc.runtime.checkpoints import Checkpoint
from real_hpc.runtime.control import barrier
from real_hpc.runtime.identity import RankIdentity


def export_model(
    experiment: Experiment,
    checkpoint: Checkpoint,
    identity: RankIdentity,
    device: torch.device,
    watch: Callable[[str | None], None],
) -> None:
    """The folder gets its final name only when it is complete. `watch` is told of each task that may hang."""
    folder, name = experiment.folder, str(experiment.graph.exported_model)
    shape = experiment.workload.shape_of(experiment.graph.trainers[name])
    export = Export(shape, DTYPES[str(experiment.config.dtype)])
    draft = folder.checkpoints / f".model-{identity.name}"
    watch("the export")
    draft.mkdir(exist_ok=True)
    for file_name in list(export.files)[identity.rank :: identity.world_size]:
        watch(f"the export of {file_name}")
        export.write_weights(draft, file_name, checkpoint.reader(name))
    watch(None)
    barrier(device)
    if identity.rank == 0:
        watch("the export of the tokenizer")
        export.write_description(draft, experiment.inputs.models[name].config)
        if folder.export_files.exists():
            copy_tokenizer_files(folder.export_files, draft)
        else:  # earlier releases kept only the tokenizer as Transformers 5 saved it
            copy_tokenizer_files(folder.tokenizer(), draft)
            suit_transformers_4(draft)
        if folder.model.exists():
            folder.earlier_models.mkdir(exist_ok=True)
            places = (folder.earlier_models / str(number) for number in itertools.count(1))
            kept = folder.model.rename(next(path for path in places if not path.exists()))
            print(f"model: the earlier one is now in {kept}", flush=True)
        draft.rename(folder.model)
        watch(None)
