"""Resolves `lora.*`, and checks a PEFT adapter that a run starts from."""

import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from real_hpc.core.config import Config, LoraConfig, ModelConfig
from real_hpc.core.errors import UserError, warn
from real_hpc.core.files import read_json
from real_hpc.core.graph import DataflowGraph
from real_hpc.inputs import ModelSource
from real_hpc.launchers.preflight.fetch import named_model
from real_hpc.launchers.preflight.hub import TOKENIZER_FILES, local_folder, repository_and_commit
from real_hpc.models.adapters import (
    ALL_LINEAR,
    CONFIG,
    WEIGHTS,
    AdapterSource,
    is_passed_through,
    peft_names,
    peft_tensors,
    targeted_modules,
    with_adapters,
)
from real_hpc.models.fingerprints import weights_fingerprint
from real_hpc.models.spec import ModelShape
from real_hpc.models.tensor_files import open_tensors
from real_hpc.models.tensor_names import linear_modules, stacked_shape

DEFAULT_ALPHA = 16.0
PEFT_DEFAULT = 8
"""The rank and the alpha of an adapter whose config has none."""
# PEFT keeps adding variants that no tensor's name or shape reveals, so unknown settings are refused.
# The known settings are read here, show in the tensors, or do not change what a loaded adapter computes.
_KNOWN_SETTINGS = (
    *("peft_type", "r", "lora_alpha", "use_rslora", "lora_dropout", "init_lora_weights"),
    *("base_model_name_or_path", "revision", "target_modules", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "rank_pattern", "bias", "fan_in_fan_out"),
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config", "eva_config"),
    *("megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def actor_is_adapter(config: Config) -> bool:
    actor = config.actor
    # A preset is planned without a download.
    if not actor.path or (actor.architecture and not Path(actor.path).is_absolute()):
        return False
    either = [CONFIG, "config.json"]  # The Hub's client warns if no file matches.
    return (local_folder("actor.path", actor.path, either) / CONFIG).exists()


def find_base_of_adapter(config: Config) -> None:
    """Moves an adapter from `actor.path` to `lora.path`. The adapter's base is the default actor."""
    actor = config.actor
    lora = config.lora
    if actor_is_adapter(config):
        if lora.path:
            raise UserError("actor.path and lora.path are both adapters; give the base model in actor.path")
        lora.path = actor.path
        actor.path = actor.architecture = None
    if lora.path:  # A stored run without `lora.reference` has the base as its reference.
        lora.reference = lora.reference or "start"
    trains_given_reward = config.reward.path and config.algorithm.name == "reward_model"
    if lora.path and not (actor.is_named or trains_given_reward):
        folder = local_folder("lora.path", lora.path, [CONFIG])
        stored = read_json(folder / CONFIG)
        if not (base := stored.get("base_model_name_or_path")):
            raise UserError(
                f"{folder / CONFIG} names no base; give it in actor.path, and the adapter in lora.path"
            )
        if Path(base).exists() or Path(base).is_absolute():
            actor.path = str(Path(base).absolute())
        else:
            actor.path = f"{base}@{stored['revision']}" if stored.get("revision") else base


def add_adapters(config: Config, graph: DataflowGraph, sources: dict[str, ModelSource]) -> None:
    """Gives every trained model adapters. The exported model's adapters start from `lora.path`."""
    settings = config.lora
    main = graph.exported_model or "actor"
    if not (settings.rank or settings.path):
        if settings.alpha or settings.targets:
            raise UserError("lora.alpha and lora.targets need lora.rank")
        return
    start = _stored_adapter(settings, sources[main].shape(main)) if settings.path else None
    if start:
        _warn_of_another_base(start, named_model(config, graph, main, for_planning=False))
    for name in {*graph.trainers, *([main] if start else [])}:
        named = named_model(config, graph, name, for_planning=False)
        if start and name == main:
            adapter = start
        else:
            rank = start.rank if start else settings.rank
            alpha = start.alpha if start else settings.alpha or DEFAULT_ALPHA
            adapter = AdapterSource(int(rank or 0), alpha, _modules(settings, sources[name].shape(name)))
        if named and named[1].path:
            adapter.base, adapter.base_revision = repository_and_commit(named[1].path)
            if named[1].config and name == main and graph.trainers:
                warn(f"adapter/ cannot hold {named[0]}.config, so load its base with model/config.json")
        sources[name].adapter = adapter
    if "reference" in sources and main == "actor" and config.reference_has_adapter:
        sources["reference"].adapter = start


def _warn_of_another_base(adapter: AdapterSource, named: tuple[str, ModelConfig] | None) -> None:
    """Fine-tunes of one model share their shapes, so only the base's name can tell them apart."""
    own_base = read_json(Path(str(adapter.folder), CONFIG)).get("base_model_name_or_path")
    if not (own_base and named and named[1].path):
        return
    key, settings = named
    given = Path(repository_and_commit(str(settings.path))[0])
    if Path(own_base).is_dir():
        is_same = Path(own_base).resolve() == given.resolve()
    else:
        is_same = Path(own_base).name in given.parts
    if not is_same:
        warn(f"the adapter was trained on {own_base}, and now goes on {key}.path={settings.path}")


def _modules(settings: LoraConfig, shape: ModelShape) -> list[str]:
    targets = ALL_LINEAR if settings.targets is None else settings.targets
    names = targets if isinstance(targets, list) else str(targets).split(",")
    if not names:
        raise UserError("lora.targets is empty")
    return targeted_modules(shape, [str(name).strip() for name in names])


def _stored_adapter(settings: LoraConfig, shape: ModelShape) -> AdapterSource:
    folder = local_folder("lora.path", str(settings.path), [WEIGHTS, *TOKENIZER_FILES])
    stored = read_json(folder / CONFIG)
    _check_settings(folder, stored)
    try:
        file = open_tensors(folder / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {folder / WEIGHTS}: {error}") from None
    names = _text_model_tensors(folder, file, shape)
    found = {name: tuple(file.get_slice(in_file).get_shape()) for name, in_file in names.items()}
    modules = [
        module for module in linear_modules(shape) if any(f".{module}.lora_A" in name for name in found)
    ]
    rank = int(stored.get("r", PEFT_DEFAULT))
    alpha = stored.get("lora_alpha", PEFT_DEFAULT)
    plain_alpha = alpha * rank**0.5 if stored.get("use_rslora") else alpha
    adapter = AdapterSource(rank, plain_alpha, modules, None, str(folder))
    expected = {
        name: stacked_shape(parts) for name, parts in peft_tensors(with_adapters(shape, adapter)).items()
    }
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name) and (name in found or ".lora_" in name):
            raise UserError(
                f"{folder} is not a plain LoRA of every layer of this model: {name} has the shape "
                f"{found.get(name)}, and {expected.get(name)} is expected. Merge it with PEFT first"
            )
    _check_values(folder / WEIGHTS, file, list(names.values()))
    given = settings.rank, settings.alpha, settings.targets and _modules(settings, shape)
    for key, value, own in zip(("rank", "alpha", "targets"), given, (rank, alpha, modules)):
        if value and value != own:
            raise UserError(f"lora.{key}={value} differs from the adapter's {own}; leave it out")
    adapter.fingerprint = weights_fingerprint(str(folder))
    return adapter


def _text_model_tensors(folder: Path, file: Any, shape: ModelShape) -> dict[str, str]:
    """PEFT also adapts a vision tower. Training on text leaves its B at zero, and then it can be dropped."""
    names = peft_names(shape, file.keys())
    outside = {name for name in names if is_passed_through(shape, name)}
    for name in sorted(outside):
        if ".lora_A" not in name and file.get_tensor(names[name]).any():
            raise UserError(
                f"{folder} changes {name}, which is outside the text model. Merge it with PEFT first"
            )
    return {name: in_file for name, in_file in names.items() if name not in outside}


def _check_values(path: Path, file: Any, names: list[str]) -> None:
    is_all_zero = True
    for name in names:
        values = file.get_tensor(name)
        if not values.isfinite().all():
            raise UserError(f"{path}: {name} holds values that are not finite")
        is_all_zero &= ".lora_" not in name or not values.any()
    if is_all_zero:
        raise UserError(f"{path}: both factors are zero in every layer, so the adapter can never learn")


def _check_settings(folder: Path, stored: dict[str, Any]) -> None:
    for key in ("r", "lora_alpha"):
        value = stored.get(key, PEFT_DEFAULT)
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise UserError(
                f"{folder / CONFIG}: {key} must be more than 0, not {value}. The adapter is scaled by "
                "lora_alpha / r, so write the values that it was trained with"
            )
    unsupported = [key for key, value in stored.items() if value and key not in _KNOWN_SETTINGS]
    if stored.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        unsupported.insert(0, "init_lora_weights")
    if stored.get("peft_type") != "LORA":
        unsupported.append("peft_type")
    if unsupported:
        key = unsupported[0]
        raise UserError(
            f"{folder / CONFIG}: {key}={stored.get(key)} is not supported. Merge the adapter with PEFT first"
        )
    if stored.get("lora_dropout"):
        warn(f"the adapter's lora_dropout={stored['lora_dropout']} is not used: training has no dropout")
