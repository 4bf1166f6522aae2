"""Reads the data again, for a `resume` that names it."""

from collections.abc import Collection
from operator import attrgetter

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.periods import ROWS_PREFIX, Changes
from real_hpc.data.tokenizer_loading import load_tokenizer
from real_hpc.experiment import Experiment
from real_hpc.inputs import read_inputs
from real_hpc.launchers.preflight.rows import SPLITS, prepare_data, stop_at_turn_end, write_preview
from real_hpc.launchers.preflight.tokenizer_files import complete_generation_config, store_export_files
from real_hpc.user_code.copies import digest_of

_OWN_KEYS = {"train": ("data.path", "data.split"), "eval": ("data.eval_path", "data.eval_split")}
_SHARED_KEYS = (
    "data.subset",
    "data.prompt_key",
    "data.completion_key",
    "data.chosen_key",
    "data.rejected_key",
    "data.label_key",
    "data.chat",
    "data.encoding",
    "data.delimiter",
    "data.quoted",
    "data.overlong",
    "data.template_arguments",
    "data.train_on",
)
ROW_KEYS = (*_OWN_KEYS["train"], *_OWN_KEYS["eval"], *_SHARED_KEYS)


def named_splits(old: Config, new: Config, given_keys: Collection[str]) -> list[str]:
    """The splits that are read again. Naming a path is enough, because its file may have changed."""
    if any(attrgetter(key)(old) != attrgetter(key)(new) for key in _SHARED_KEYS):
        return list(SPLITS)
    settings = {".".join(key.split(".")[:2]) for key in given_keys}  # as in data.path.1=other.txt
    return [split for split in SPLITS if settings.intersection(_OWN_KEYS[split])]


def read_new_rows(stored: Experiment, changed: Experiment, splits: list[str]) -> Changes:
    """Writes the rows beside the earlier ones, and records them in `changed`. Returns what differs."""
    if not splits:
        return {}
    if stored.config.data.synthetic:
        raise UserError("a run with data=synthetic cannot take other data; start a new run")
    tokenizer = load_tokenizer(str(stored.folder.tokenizer()))
    changed.inputs.data = prepare_data(changed, tokenizer, splits)
    stop_at_turn_end(changed, tokenizer)
    digests = {split: [_digest(stored, split), _digest(changed, split)] for split in splits}
    return {f"{ROWS_PREFIX}{split}": pair for split, pair in digests.items() if pair[0] != pair[1]}


def _digest(experiment: Experiment, split: str) -> str | None:
    return digest_of(experiment.rows_file(split)) if split in experiment.inputs.data else None


def describe_new_rows(experiment: Experiment) -> None:
    """Brings the files that follow from the rows up to date. Call it before storing the inputs."""
    folder = experiment.folder
    stored = read_inputs(folder)
    if stored.data == experiment.inputs.data:
        return
    tokenizer = load_tokenizer(str(folder.tokenizer()))
    if stored.stop_tokens != experiment.inputs.stop_tokens:
        update = complete_generation_config if folder.export_files.exists() else store_export_files
        update(experiment, tokenizer)
    write_preview(experiment, tokenizer)
    print(folder.data_preview.read_text(encoding="utf-8"), end="")


def remove_earlier_rows(experiment: Experiment) -> None:
    """Call this after storing the inputs, so that a crash leaves the rows that they name."""
    in_use = set(map(experiment.rows_file, experiment.inputs.data))
    for path in set(experiment.folder.inputs.glob("*.arrow")) - in_use:
        path.unlink()
