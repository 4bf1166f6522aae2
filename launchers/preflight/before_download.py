"""Refuses what the models' config.json files and the data's first rows show, before weights are fetched."""

import contextlib
import io
import itertools
from pathlib import Path

from real_hpc.core.config import DataConfig, ModelConfig
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from real_hpc.data.columns import BadRow, NotText
from real_hpc.data.examples import ExampleReader
from real_hpc.data.readers.sources import read_rows, row_place, sources_of
from real_hpc.launchers.preflight.hub import local_folder
from real_hpc.models.adapters import CONFIG
from real_hpc.models.families import family_names, family_of, refuse_quantised, shape_from_config
from real_hpc.models.family import Settings

FIRST_ROWS = 1000


def check_stored_config(key: str, model: ModelConfig, *, is_frozen_reward: bool) -> Settings:
    """Returns the checkpoint's config. An adapter's is empty, because it is refused with another message."""
    folder = local_folder(f"{key}.path", str(model.path), [CONFIG, "config.json"])
    if (folder / CONFIG).exists():
        return {}
    stored = read_json(folder / "config.json")
    try:
        if is_frozen_reward:
            _check_reward(stored)
        elif model.config:
            family_of(stored | model.config)
        else:
            shape_from_config(stored)
    except UserError as error:
        raise UserError(f"{key}.path={model.path}: {error}") from None
    return stored


def _check_reward(stored: Settings) -> None:
    """Transformers runs a classifier of any family."""
    refuse_quantised(stored)
    saved_as = stored.get("architectures") or []
    classifies = any("SequenceClassification" in name for name in saved_as)
    if not classifies and stored.get("model_type") not in family_names():
        raise UserError(
            f"it is saved as {saved_as}, not as a sequence classifier, "
            f"and model_type={stored.get('model_type')} is not one of {', '.join(family_names())}"
        )


def refuse_images(
    settings: DataConfig, kind: str, models: list[ModelConfig], configs: list[Settings]
) -> None:
    """A model with a vision tower would be expected to see a column of images, so that is refused too."""
    has_tower = any("vision_config" in config for config in configs)
    if not has_tower and all(Path(str(model.path)).is_absolute() for model in models):
        return  # Nothing is downloaded, and all rows are checked later.
    reader = ExampleReader(settings, kind)
    for path, split in ((settings.path, settings.split), (settings.eval_path, settings.eval_split)):
        for source in sources_of(path):
            for number, row in itertools.islice(
                read_rows(source, split, settings, reader.columns), FIRST_ROWS
            ):
                if problem := _image_problem(reader, row, has_tower):
                    raise UserError(f"{row_place(source, number)}: {problem}")


def _image_problem(reader: ExampleReader, row: object, has_tower: bool) -> str | None:
    """Other problems and warnings are left to the full reading of the data."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            reader.read(row)
    except NotText as error:
        return str(error)
    except (BadRow, RecursionError):
        return None
    if has_tower and reader.media:
        return f"the column {reader.media[0]} cannot be read: only the text model runs. Remove the column"
    return None
