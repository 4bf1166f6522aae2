"""LoRA's weights: which modules get them, their first values, PEFT's files, and the merged model."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from real_hpc.core.errors import UserError, suggestion
from real_hpc.core.files import write_json
from real_hpc.core.stored import Omissible
from real_hpc.models.blocks.layer import Lora
from real_hpc.models.families import family_named
from real_hpc.models.spec import ModelShape
from real_hpc.models.tensor_files import Streamed, open_tensors, write_tensors
from real_hpc.models.tensor_names import linear_modules, stacked_shape, stored_as, stored_tensors
from real_hpc.models.weights import Reader
from real_hpc.parallel.placement import Parameter

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
ALL_LINEAR = "all-linear"
_PREFIX = "base_model.model."


@dataclass
class AdapterSource:
    rank: int
    alpha: int | float
    targets: list[str]
    """The adapted modules of a layer, under Transformers' names."""
    base: str | None = None
    """The base model, as the user named it."""
    folder: str | None = None
    """The PEFT adapter to start from."""
    fingerprint: Omissible[str] = None
    """The fingerprint of the weights in `folder`."""
    base_revision: Omissible[str] = None
    """The base's commit, if it came from the Hub."""


def targeted_modules(shape: ModelShape, targets: list[str]) -> list[str]:
    """As in PEFT, a target matches the modules whose names end with it."""
    matches: dict[str, list[str]] = {ALL_LINEAR: list(linear_modules(shape))}
    for module in matches[ALL_LINEAR]:
        for name in (module, module.rpartition(".")[2]):
            matches.setdefault(name, []).append(module)
    for target in targets:
        if target not in matches:
            choices = [name for name in matches if "." not in name]
            raise UserError(
                f"lora.targets: {target} is not one of {', '.join(choices)}.{suggestion(target, choices)}"
            )
    return [module for module in matches[ALL_LINEAR] if any(module in matches[name] for name in targets)]


def with_adapters(shape: ModelShape, source: AdapterSource | None) -> ModelShape:
    if source is None:
        return shape
    targets = tuple(parts for module, parts in linear_modules(shape).items() if module in source.targets)
    return shape.with_lora(Lora(source.rank, source.alpha / source.rank, targets))


def peft_tensors(shape: ModelShape) -> dict[str, list[Parameter]]:
    """The tensors of PEFT's file, and our parameters that each tensor stacks."""
    trained = stored_tensors(shape, filter(shape.is_trained, shape.stage_parameters()))
    return {_PREFIX + name: parts for name, parts in trained.items()}


def peft_names(shape: ModelShape, stored_names: list[str]) -> dict[str, str]:
    """Maps the names that `peft_tensors` uses to those in a file, which may be from an older Transformers."""
    names = family_named(shape.family).tensors
    return {names.respelled(name, len(_PREFIX)): name for name in stored_names}


def is_passed_through(shape: ModelShape, peft_name: str) -> bool:
    return peft_name.removeprefix(_PREFIX).startswith(shape.passed_through)


def starting_reader(shape: ModelShape, source: AdapterSource, base: Reader, seed: int) -> Reader:
    """New adapters start as PEFT's do, with A uniform and B zero. The values do not depend on the layout."""
    file = open_tensors(Path(source.folder, WEIGHTS)) if source.folder else None
    stored_names = peft_names(shape, file.keys()) if file else {}

    def read(parameter: Parameter, span: range) -> Tensor:
        stored = stored_as(shape, parameter)
        if file and (name := stored_names.get(_PREFIX + stored.name)):
            whole = file.get_tensor(name).narrow(0, stored.first_row, parameter.shape[0])
        elif not parameter.is_adapter:
            return base(parameter, span)
        elif parameter.name.endswith("lora_b"):
            whole = torch.zeros(parameter.shape)
        else:
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{parameter.name}".encode()))
            whole = (2 * torch.rand(parameter.shape, generator=generator) - 1) / parameter.shape[1] ** 0.5
        return whole.narrow(parameter.dim, span.start, len(span))

    return read


def merged_reader(shape: ModelShape, read: Reader) -> Reader:
    """Reads the base's parameters with the adapters' updates added."""
    if (lora := shape.lora) is None:
        return read
    parameters = {parameter.name: parameter for parameter in shape.stage_parameters()}
    first_of = {name: names[0] for names in lora.targets for name in names}

    def read_merged(parameter: Parameter, span: range) -> Tensor:
        path, _, kind = parameter.name.rpartition(".")
        layer, _, module = path.rpartition(".")
        if kind != "weight" or module not in first_of:
            return read(parameter, span)
        a = parameters[f"{layer}.{first_of[module]}.lora_a"]
        b = parameters[f"{layer}.{module}.lora_b"]
        # The factor that is split has the weight's span.
        a_values, b_values = (read(each, each.whole if each.sharding is None else span) for each in (a, b))
        return torch.addmm(read(parameter, span).float(), b_values, a_values, alpha=lora.scale)

    return read_merged


def write_adapter(folder: Path, shape: ModelShape, source: AdapterSource, read: Reader) -> None:
    folder.mkdir(exist_ok=True)
    tensors = {
        name: Streamed(stacked_shape(parts), (read(part, part.whole) for part in parts))
        for name, parts in peft_tensors(shape).items()
    }
    write_tensors(folder / WEIGHTS, tensors, torch.float32)
    family = family_named(shape.family)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if shape.head == "lm" else "SEQ_CLS",
        "base_model_name_or_path": source.base,
        "revision": source.base_revision,
        "r": source.rank,
        "lora_alpha": int(source.alpha) if source.alpha % 1 == 0 else source.alpha,
        "lora_dropout": 0.0,
        "target_modules": source.targets,
        "modules_to_save": None if shape.head == "lm" else ["score"],
        "fan_in_fan_out": family.tensors.transposed,
        "inference_mode": True,
    }
    if family.text_family:
        # A vision tower has modules with the targets' names too. So has a class that holds only the text
        # model, where PEFT would find none of the tensors and only warn. With this pattern it raises.
        settings["exclude_modules"] = rf"(?!{re.escape(family.tensors.body)}\.).*"
    write_json(folder / CONFIG, settings)
