"""Turns a checkpoint into a model in the Hugging Face format, a bounded piece at a time."""

import itertools
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

import torch

from real_hpc.backend.device import DTYPES
from real_hpc.checkpoints.model_readers import model_reader, unchanged_source
from real_hpc.checkpoints.reading import Checkpoint, find_damage
from real_hpc.core.errors import UserError
from real_hpc.core.run_folder import RunFolder, iteration_of, sweep_file
from real_hpc.experiment import Experiment
from real_hpc.models.adapters import merged_reader, write_adapter
from real_hpc.models.hub_format import (
    Export,
    copy_tokenizer_files,
    make_readable_by_transformers_4,
    name_tokenizer_class,
)

ADAPTER = "adapter"

Watch = Callable[[str | None], None]
"""A callback that is told the name of each task that may hang, and None at the end."""


def write_model(
    experiment: Experiment,
    name: str,
    checkpoint: Path,
    target: Path,
    watch: Watch,
    rank: int = 0,
    ranks: int = 1,
) -> None:
    """Several processes may share the work, and each then writes some of the files."""
    folder = experiment.folder
    source = experiment.inputs.models[name]
    shape = source.shape(name)
    # An adapter's update is mostly smaller than a step of bfloat16, and would be rounded away in the merge.
    dtype = torch.float32 if source.adapter else DTYPES[str(experiment.config.dtype)]
    watch("the export")
    passed_from = Path(source.folder) if source.folder and shape.passed_through else None
    with unchanged_source(experiment, name, Checkpoint(checkpoint)):
        export = Export(shape, dtype, source=passed_from, as_published=not source.fused_experts)
    target.mkdir(parents=True, exist_ok=True)
    for file_name in list(export.files)[rank::ranks]:
        watch(f"the export of {file_name}")
        # Each file gets a new reader, because a reader keeps the pages that it has read mapped.
        saved = Checkpoint(checkpoint)
        with unchanged_source(experiment, name, saved):
            read = model_reader(experiment, name, saved)
            export.write_weights(target, file_name, merged_reader(shape, read))
    if rank == 0:
        watch("the export of the tokenizer")
        export.write_description(target, source.config)
        if folder.export_files.exists():
            copy_tokenizer_files(folder.export_files, target)
        else:  # Some stored runs have only the tokenizer, as Transformers 5 saved it.
            copy_tokenizer_files(folder.tokenizer(), target)
            make_readable_by_transformers_4(target)
        if source.adapter:
            write_adapter(target / ADAPTER, shape, source.adapter, Checkpoint(checkpoint).reader(name))
            copy_tokenizer_files(target, target / ADAPTER)
            name_tokenizer_class(target / ADAPTER, folder.tokenizer())
    watch(None)


def publish_model(folder: RunFolder, draft: Path) -> None:
    """`model/` gets its name only when it is complete."""
    keep_earlier_model(folder)
    if (draft / ADAPTER).exists():
        (draft / ADAPTER).rename(folder.adapter)
    draft.rename(folder.model)


def keep_earlier_model(folder: RunFolder) -> None:
    if folder.model.exists() or folder.adapter.exists():
        folder.earlier_models.mkdir(exist_ok=True)
        places = (folder.earlier_models / str(number) for number in itertools.count(1))
        kept = next(path for path in places if not path.exists())
        if folder.model.exists():
            folder.model.rename(kept)
        else:
            kept.mkdir()
        if folder.adapter.exists():
            folder.adapter.rename(kept / ADAPTER)
        print(f"model: the earlier one is now in {kept}", flush=True)


def _checkpoint_of(folder: RunFolder, iteration: int | None) -> Path:
    saved = {iteration_of(path): path for path in folder.saved_checkpoints()}
    if not saved:
        raise UserError(f"{folder.path} has no checkpoint")
    if iteration is not None and iteration not in saved:
        raise UserError(
            f"iteration {iteration} has no checkpoint; these have one: {', '.join(map(str, saved))}. "
            "To keep more, set checkpoint.keep or export.every"
        )
    return saved[max(saved) if iteration is None else iteration]


def export_on_request(path: Path, iteration: int | None, target: Path, model: str | None) -> None:
    """Does the work of `real-hpc export`, which needs no device and no running job."""
    if sweep_file(path).exists():
        raise UserError(f"{path} is a sweep; name the folder of one of its points")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} is not empty; choose another folder for --to")
    experiment = Experiment.load(RunFolder(path))
    checkpoint = _checkpoint_of(experiment.folder, iteration)
    draft = target.with_name(f".{target.name}-{uuid.uuid4().hex[:8]}")
    try:
        if problem := find_damage(checkpoint, 0, 1):
            raise UserError(f"{problem}; choose another --iteration")
        models = list(Checkpoint(checkpoint).manifest.models)
        name = model or ("actor" if "actor" in models else next(iter(models), "model"))
        if name not in models:
            raise UserError(f"this run trains no {name}; it trains {', '.join(models) or 'nothing'}")
        write_model(experiment, name, checkpoint, draft, lambda task: None)
        draft.rename(target)
    except (OSError, UserError):
        if checkpoint.exists():
            raise
        raise UserError(f"the run removed {checkpoint.name} during the export; try again") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    print(f"The {name} of iteration {iteration_of(checkpoint)} is in {target}")
