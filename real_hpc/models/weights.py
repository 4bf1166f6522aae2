"""Reads slices of a model's weights: from Hugging Face safetensors files, or at random if it has none."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from real_hpc.models.families import family_named
from real_hpc.models.spec import ModelShape
from real_hpc.models.tensor_files import STORED_DTYPES, Streamed, open_tensors
from real_hpc.models.tensor_names import Published, StoredAs, published_as, stored_as
from real_hpc.parallel.placement import Parameter

Reader = Callable[[Parameter, range], Tensor]
"""Returns a span of a parameter, from a checkpoint or from anywhere else."""

_HEADS = ("lm_head.weight", "score.weight")
"""A checkpoint may carry the head of another task."""


class RandomWeights:
    """A Reader whose values depend on the seed and the parameter's name, never on the layout."""

    def __init__(self, seed: int, *, zero_centered: bool = False) -> None:
        """With `zero_centered`, the norms multiply by 1 + weight, and so their weights start at 0."""
        self._seed = seed
        self._norm_weight = 0.0 if zero_centered else 1.0
        self._latest: dict[Parameter, Tensor] = {}

    def __call__(self, parameter: Parameter, span: range) -> Tensor:
        if parameter.name.endswith("delta_norm.weight"):  # this gain is never 1 + weight
            return torch.ones(len(span))
        if len(parameter.shape) == 1:
            return torch.full((len(span),), self._norm_weight if parameter.name.endswith("weight") else 0.0)
        if parameter.axis == "ep":
            experts = [self._draw(f"{parameter.name}/{expert}", parameter.shape[1:]) for expert in span]
            return torch.stack(experts) * 0.02
        # Any other parameter is drawn whole, and read in pieces.
        if parameter not in self._latest:
            self._latest.clear()
            self._latest[parameter] = self._draw(parameter.name, parameter.shape)
        return self._latest[parameter].narrow(parameter.dim, span.start, len(span)) * 0.02

    def _draw(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed}/{name}".encode()))
        return torch.randn(shape, generator=generator)


def head_outputs(folder: Path) -> int | None:
    """The number of outputs of a classifier's stored head."""
    if not any(folder.glob("*.safetensors")):
        return None
    tensors = {name.removeprefix("model."): tensor for name, tensor in _open_tensors(folder).items()}
    heads = ("score", "value_head", "classifier.out_proj", "classifier", "classification_head.out_proj")
    for head in heads:
        if f"{head}.weight" in tensors:
            return tensors[f"{head}.weight"].get_shape()[0]
    return None


def _open_tensors(folder: Path) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path in weight_files(folder):
        try:
            file = open_tensors(path)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {path}: {error}; fetch the checkpoint again") from None
        tensors |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return tensors


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    single = folder / "model.safetensors"
    if single.exists():
        return [single]
    if index.exists():
        return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
    raise UserError(f"{folder} has no model.safetensors; save the model with save_pretrained to get one")


def _read_whole(tensor: Any) -> Iterator[Tensor]:
    yield tensor[...]


class StoredWeights:
    """A Reader that touches only the slices asked for."""

    def __init__(self, folder: Path, shape: ModelShape) -> None:
        self._folder = folder
        self._shape = shape
        self._names = family_named(shape.family).tensors
        self._prefix = f"{self._names.body}."
        stored = _open_tensors(folder)
        self._passed = {name: each for name, each in stored.items() if name.startswith(shape.passed_through)}
        # The prefix is dropped from all names, because a checkpoint of a model without a head lacks it.
        self._tensors = {
            self._names.respelled(name).removeprefix(self._prefix): tensor
            for name, tensor in stored.items()
            if name not in self._passed
        }
        self._has_other_spelling = any(self._names.respelled(name) != name for name in stored)
        self.is_as_published = any(self._published(each) for each in shape.stage_parameters())
        """Whether any tensor has a name from `published_as`, and not the one of Transformers' module."""
        self.has_openrlhf_head = "value_head.weight" in self._tensors and "score.weight" not in self._tensors
        if self.has_openrlhf_head:
            self._tensors["score.weight"] = self._tensors.pop("value_head.weight")

    @property
    def score_outputs(self) -> int:
        return self._tensors["score.weight"].get_shape()[0] if "score.weight" in self._tensors else 0

    @property
    def has_own_lm_head(self) -> bool:
        """Transformers unties a stored head that differs from the embedding, whatever the config says."""
        head = self._tensors.get("lm_head.weight")
        embedding = self._tensors.get(f"{self._names.ends['embedding']}.weight")
        if head is None or embedding is None:
            return False
        rows = head.get_shape()[0]
        pieces = (slice(start, min(start + 4096, rows)) for start in range(0, rows, 4096))
        return head.get_shape() != embedding.get_shape() or not all(
            torch.equal(head[piece].float(), embedding[piece].float()) for piece in pieces
        )

    def passed_through(self) -> dict[str, Streamed]:
        """The tensors that an export copies, each with its stored name and dtype."""
        return {
            name: Streamed(tuple(tensor.get_shape()), _read_whole(tensor), STORED_DTYPES[tensor.get_dtype()])
            for name, tensor in self._passed.items()
        }

    def spelled(self, name: str) -> str:
        """A name from `stored_as`, with the prefix that this checkpoint would give it."""
        for other, own in self._names.other_spellings.items():
            if self._has_other_spelling and name.startswith(own):
                return other + name.removeprefix(own)
        return name

    def _find(self, parameter: Parameter) -> StoredAs:
        stored = stored_as(self._shape, parameter)
        name = stored.name.removeprefix(self._prefix)
        if parameter.name == "embedding" and self._shape.tied and name not in self._tensors:
            name = "lm_head.weight"
        return stored._replace(name=name)

    def _published(self, parameter: Parameter) -> Published | None:
        """The parameter's published tensors, unless the checkpoint has it as Transformers holds it."""
        published = published_as(self._shape, parameter)
        if published is None or self._find(parameter).name in self._tensors:
            return None
        return published._replace(names=[name.removeprefix(self._prefix) for name in published.names])

    def __call__(self, parameter: Parameter, span: range) -> Tensor:
        stored = self._find(parameter)
        if published := self._published(parameter):
            if published.shape != parameter.shape:
                per_expert = len(published.names) // parameter.shape[0]
                names = published.names[span.start * per_expert : span.stop * per_expert]
                return torch.cat([self._tensors[name][...] for name in names]).view(parameter.shape_of(span))
            stored = stored._replace(name=published.names[0])
        if parameter.name == "score" and stored.name not in self._tensors:
            return torch.zeros(parameter.shape)
        index = [slice(None)] * len(parameter.shape)
        index[parameter.dim] = slice(stored.first_row + span.start, stored.first_row + span.stop)
        tensor = self._tensors[stored.name]
        return tensor[tuple(reversed(index))].T if stored.transposed else tensor[tuple(index)]

    def check(self) -> None:
        """Refuses a checkpoint with a missing, misshapen or unknown tensor."""
        known = set[str]()
        for parameter in self._shape.stage_parameters():
            stored = self._find(parameter)
            if parameter.name == "score" and stored.name not in self._tensors:
                continue
            shape = stored.shape[::-1] if stored.transposed else stored.shape
            names, shape = self._published(parameter) or ([stored.name], shape)
            known.update(names)
            for name in names:
                self._check_tensor(name, list(shape))
        for name, tensor in self._passed.items():
            if tensor.get_dtype() not in STORED_DTYPES:
                raise UserError(f"{self._folder}: {name} is quantised to {tensor.get_dtype()}")
        others = self._tensors.keys() - {*known, *_HEADS}
        if unknown := sorted(name for name in others if not name.endswith(self._names.unused)):
            raise UserError(
                f"{self._folder} has tensors that a {self._shape.family} model lacks: {unknown[:3]}"
            )

    def _check_tensor(self, name: str, expected: list[int]) -> None:
        if name not in self._tensors:
            raise UserError(f"{self._folder} has no tensor {name}")
        tensor = self._tensors[name]
        if tensor.get_shape() != expected or tensor.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            found = f"{tensor.get_dtype()} {tensor.get_shape()}"
            raise UserError(f"{self._folder}: {name} is {found}, but config.json implies floats {expected}")
