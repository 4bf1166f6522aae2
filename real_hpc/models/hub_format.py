"""Writes a model in the Hugging Face format, a bounded piece at a time.

The files besides the weights are copied from the source model, and changed only where needed.
"""

import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from real_hpc.core.files import read_json, write_json
from real_hpc.models.families import architecture, family_named
from real_hpc.models.family import FULL, SLIDING, TEXT_CONFIG, Settings, rotary_settings_per_kind
from real_hpc.models.spec import ModelShape
from real_hpc.models.tensor_files import Streamed, write_tensors
from real_hpc.models.tensor_names import published_as, stacked_shape, stored_as, stored_tensors
from real_hpc.models.weights import Reader, StoredWeights
from real_hpc.parallel.placement import Parameter

FILE_BYTES = 2**31
PROCESSOR_FILES = "*processor_config.json"
"""A model with a vision tower needs these."""
_COPIED = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja", "generation_config.json"),
    "chat_template.json",
    PROCESSOR_FILES,
)


def copy_tokenizer_files(source: Path, target: Path) -> None:
    """Saving the files again would use the installed Transformers' form, which older versions cannot read."""
    for pattern in _COPIED:
        for path in source.glob(pattern):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def name_tokenizer_class(folder: Path, loaded: Path) -> None:
    """For a folder without a config.json. `loaded` has the tokenizer as Transformers loaded and saved it.

    Qwen3.5's files name a class that splits words otherwise, and only its config.json corrects that.
    """
    name = "tokenizer_config.json"
    right = read_json(loaded / name).get("tokenizer_class")
    stated = read_json(folder / name).get("tokenizer_class") or ""
    if right not in (None, "TokenizersBackend", stated.removesuffix("Fast")):
        update_json(folder / name, {"tokenizer_class": right})


def update_json(path: Path, changes: dict[str, Any]) -> None:
    """A file that already has these values keeps its bytes."""
    settings = read_json(path) if path.exists() else {}
    if settings | changes != settings:
        write_json(path, settings | changes)


def make_readable_by_transformers_4(folder: Path) -> None:
    """Lets Transformers 4 read tokenizer files that version 5 wrote, when there is no source to copy."""
    path = folder / "tokenizer_config.json"
    settings = read_json(path)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(path, settings)


def _write_config(folder: Path, source: dict[str, Any], shape: ModelShape, dtype: str) -> None:
    config = {key: value for key, value in source.items() if key != "_name_or_path"}
    config |= {"architectures": [architecture(shape)], "dtype": dtype}
    family = family_named(shape.family)
    text = config
    if family.text_family:
        text = config[TEXT_CONFIG] = dict(config.get(TEXT_CONFIG) or {})
        if shape.head == "lm" and ("tie_word_embeddings" in text or not shape.tied):
            text["tie_word_embeddings"] = shape.tied  # Transformers 4 reads it here
    for part in (config, text):
        # Transformers read the second name before 4.56.
        part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
    if shape.head != "lm":
        config.pop("num_labels", None)
        config.pop("value_head_prefix", None)  # the export is read as Transformers does, not as OpenRLHF does
        config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    if shape.score_skips_token is not None:
        config["pad_token_id"] = text["pad_token_id"] = shape.score_skips_token
    if text.get("rope_parameters"):
        _add_rotary_of_transformers_4(text, shape, family.sliding_theta_key)
    write_json(folder / "config.json", config)


def _add_rotary_of_transformers_4(config: Settings, shape: ModelShape, sliding_theta_key: str | None) -> None:
    """Transformers 4 would silently use its default rotary settings in place of `rope_parameters`."""
    rotary = config["rope_parameters"]
    if sliding_theta_key:
        views = rotary_settings_per_kind(config, sliding_theta_key)
        rotary = views[FULL]["rope_parameters"]
        thetas = {sliding_theta_key: views[SLIDING]["rope_parameters"]["rope_theta"]}
        thetas["rope_theta"] = rotary["rope_theta"]
        config |= {key: theta for key, theta in thetas.items() if theta}
    else:
        config.setdefault("rope_theta", next((each.theta for each in shape.rotaries), None))
    scaling = {key: value for key, value in rotary.items() if key != "rope_theta"}
    if scaling.get("rope_type", "default") != "default":
        config["rope_scaling"] = config.get("rope_scaling") or scaling


def _transposed(pieces: Iterable[Tensor]) -> Iterator[Tensor]:
    yield torch.cat(list(pieces)).T


def _whole(shape: ModelShape, parts: list[Parameter], read: Reader) -> Streamed:
    size = stacked_shape(parts)
    pieces = (read(part, span) for part in parts for span in part.pieces(part.whole))
    if stored_as(shape, parts[0]).transposed:
        return Streamed(size[::-1], _transposed(pieces))
    return Streamed(size, pieces, torch.float32 if parts[0].is_buffer else None)


def _of_one_expert(parameter: Parameter, number: int, size: tuple[int, ...], read: Reader) -> Streamed:
    """One of the tensors of the shape `size` that the experts' parameter is cut into."""
    expert, part = divmod(number, parameter.shape[1] // size[0])

    def pieces() -> Iterator[Tensor]:
        yield read(parameter, range(expert, expert + 1))[0].split(size[0])[part]

    return Streamed(size, pieces())


def _exported_tensors(shape: ModelShape, as_published: bool, read: Reader) -> dict[str, Streamed]:
    """Nothing is read until a tensor is written."""
    tensors = {}
    for name, parts in stored_tensors(shape, shape.stage_parameters()).items():
        published = published_as(shape, parts[0]) if as_published else None
        if published and published.shape != parts[0].shape:
            for number, own_name in enumerate(published.names):
                tensors[own_name] = _of_one_expert(parts[0], number, published.shape, read)
        else:
            tensors[published.names[0] if published else name] = _whole(shape, parts, read)
    return tensors


class Export:
    def __init__(
        self,
        shape: ModelShape,
        dtype: torch.dtype,
        file_bytes: int = FILE_BYTES,
        source: Path | None = None,
        *,
        as_published: bool = True,
    ) -> None:
        """Adapters are left out. `merged_reader` can merge them into the weights.

        The checkpoint in `source` gives the tensors that pass through, and the spelling of all names.
        Without `as_published`, experts are stored as Transformers holds them.
        """
        self._shape = shape.with_lora(None)
        self._dtype = dtype
        self._source = source
        self._as_published = as_published
        tensors = self._tensors(lambda parameter, span: torch.empty(0))
        sizes = {
            name: math.prod(each.shape) * (each.dtype or dtype).itemsize for name, each in tensors.items()
        }
        self._total_bytes = sum(sizes.values())
        files: list[list[str]] = [[]]
        filled = 0
        for name, size in sizes.items():
            if files[-1] and filled + size > file_bytes:
                files.append([])
                filled = 0
            files[-1].append(name)
            filled += size
        pattern = "model.safetensors" if len(files) == 1 else "model-{:05}-of-{:05}.safetensors"
        self.files = {pattern.format(number, len(files)): file for number, file in enumerate(files, 1)}

    def _tensors(self, read: Reader) -> dict[str, Streamed]:
        """Opens the source anew, because an open file keeps the pages that were read from it mapped."""
        own = _exported_tensors(self._shape, self._as_published, read)
        if self._source is None:
            return own
        stored = StoredWeights(self._source, self._shape)
        return {stored.spelled(name): tensor for name, tensor in own.items()} | stored.passed_through()

    def write_weights(self, folder: Path, file_name: str, read: Reader) -> None:
        tensors = self._tensors(read)
        write_tensors(
            folder / file_name, {name: tensors[name] for name in self.files[file_name]}, self._dtype
        )

    def write_description(self, folder: Path, config: dict[str, Any]) -> None:
        _write_config(folder, config, self._shape, str(self._dtype).removeprefix("torch."))
        if len(self.files) > 1:
            weight_map = {name: file for file, tensors in self.files.items() for name in tensors}
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            write_json(folder / "model.safetensors.index.json", index)
