"""Maps our parameters to the tensors of Hugging Face checkpoints, by the names that a family states."""

from collections.abc import Iterable
from typing import NamedTuple

from real_hpc.models.families import family_named
from real_hpc.models.spec import ModelShape
from real_hpc.parallel.placement import Parameter

_PEFT_NAMES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}


class StoredAs(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """The whole tensor's shape, before it is transposed."""
    transposed: bool = False
    first_row: int = 0
    """Where the parameter starts in a tensor that stacks several, as GPT-2's does with q, k and v."""


def stored_as(shape: ModelShape, parameter: Parameter) -> StoredAs:
    names = family_named(shape.family).tensors
    if not parameter.name.startswith("layers."):
        module, _, kind = parameter.name.partition(".")
        stored_module = f"{names.body}.{names.ends[module]}" if module in names.ends else module
        return StoredAs(f"{stored_module}.{kind or 'weight'}", parameter.shape)

    def name_in_layer(own_name: str) -> str:
        module, kind = own_name.split(".")
        return names.in_layer.get(own_name) or f"{names.in_layer[module]}.{_PEFT_NAMES.get(kind, kind)}"

    _, number, own_name = parameter.name.split(".", 2)
    stored_name = name_in_layer(own_name)
    first_rows = {}
    rows = 0
    for each in shape.layer_parameters[shape.layers[int(number)]]:
        if name_in_layer(each.name) == stored_name:
            first_rows[each.name] = rows
            rows += each.shape[0]
    return StoredAs(
        f"{names.body}.{names.layers}.{number}.{stored_name}",
        (rows, *parameter.shape[1:]),
        names.transposed and len(parameter.shape) == 2 and not parameter.is_adapter,
        first_rows[own_name],
    )


class Published(NamedTuple):
    """The tensors of a published checkpoint that one of Transformers' tensors is made of, in order."""

    names: list[str]
    shape: tuple[int, ...]
    """The shape of each."""


def published_as(shape: ModelShape, parameter: Parameter) -> Published | None:
    """None if published checkpoints store the parameter as `stored_as` says."""
    names = family_named(shape.family).tensors
    if not parameter.name.startswith("layers."):
        return None
    _, number, own_name = parameter.name.split(".", 2)
    patterns = [
        f"{names.body}.{names.layers}.{number}.{each}" for each in names.as_published.get(own_name, ())
    ]
    if not patterns:
        return None
    if "{}" not in patterns[0]:
        return Published(patterns, parameter.shape)
    experts, rows, columns = parameter.shape
    by_expert = [pattern.format(expert) for expert in range(experts) for pattern in patterns]
    return Published(by_expert, (rows // len(patterns), columns))


def stored_tensors(shape: ModelShape, parameters: Iterable[Parameter]) -> dict[str, list[Parameter]]:
    """The stored tensors' names, and the parameters that each tensor stacks."""
    tensors: dict[str, list[Parameter]] = {}
    for parameter in parameters:
        tensors.setdefault(stored_as(shape, parameter).name, []).append(parameter)
    return tensors


def stacked_shape(parts: list[Parameter]) -> tuple[int, ...]:
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def linear_modules(shape: ModelShape) -> dict[str, tuple[str, ...]]:
    """The layers' linear modules under Transformers' names, and our projections in each module."""
    names = family_named(shape.family).tensors.in_layer
    matmuls = (matmul for layer in shape.distinct_layers for matmul in layer.matmuls.values())
    modules: dict[str, tuple[str, ...]] = {}
    for part in dict.fromkeys(projection.name for matmul in matmuls for projection in matmul):
        modules[names[part]] = (*modules.get(names[part], ()), part)
    return modules
