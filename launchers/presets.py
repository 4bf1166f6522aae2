"""Keeps presets apart from what the user wrote. These functions run inside Hydra's app, on one point."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from importlib.resources import files
from typing import Any
from unittest.mock import patch

import hydra
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.graph import HEADS

_CONF = files("real_hpc.conf")
_BUNDLED_SOURCES = {"hydra.conf", "real_hpc.conf", ""}
_IMPLIED_BY_PRESETS = {"plan.name", "generation.ignore_eos"}


def bundled_choices(group: str) -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in (_CONF / group).iterdir())


def preset_with_path(path: str) -> str | None:
    """The model preset that describes this model of the Hub."""
    choices = bundled_choices("model")
    return next((each for each in choices if _bundled_preset("model", each)["model"]["path"] == path), None)


def _schema(*presets: Any) -> Any:
    """Every config is composed on top of the schema, and of these presets."""
    # Hydra cannot add a key to a null.
    open_configs: dict[str, Any] = {role: {"config": {}} for role in HEADS}
    return OmegaConf.unsafe_merge(OmegaConf.structured(Config), open_configs, *presets)


def store_schema() -> None:
    ConfigStore.instance().store("schema", _schema())


def _composed_on(schema: Any, overrides: list[str]) -> Any:
    """Composes the current config again on top of another schema, and returns its plain values."""
    ConfigStore.instance().store("schema", schema)
    try:
        return OmegaConf.to_container(hydra.compose(HydraConfig.get().job.config_name, overrides))
    finally:
        store_schema()


def given_keys() -> frozenset[str]:
    """The keys that the command line and the config files name."""
    settings = HydraConfig.get()
    overrides = {each: each.lstrip("+~").partition("=")[0] for each in settings.overrides.task}
    keys = set(overrides.values())
    if {source.path for source in settings.runtime.config_sources} <= _BUNDLED_SOURCES:
        return frozenset(keys)
    choices = [each for each, key in overrides.items() if key in settings.runtime.choices]
    in_files = set(_keys_in(_composed_on({}, choices)))
    is_stored_config = "format" in in_files  # A stored config has every key.
    return frozenset(keys if is_stored_config else keys | (in_files - _IMPLIED_BY_PRESETS))


def _keys_in(values: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(values, dict):
        for name, value in values.items():
            yield f"{prefix}{name}"
            yield from _keys_in(value, f"{prefix}{name}.")


def with_named_presets(composed: DictConfig) -> DictConfig:
    """`algorithm.name=dapo` means `algorithm=dapo`, wherever it is written. The user's own values win."""
    settings = HydraConfig.get()
    overrides = list(settings.overrides.task)
    replaced_choices = []
    missing_presets = []
    for group, name in _named_presets(composed).items():
        chosen = settings.runtime.choices.get(group)
        if name == chosen:
            continue
        if chosen not in bundled_choices(group):  # A file of the user's has taken the group's place.
            missing_presets.append(_bundled_preset(group, name))
        elif f"{group}={chosen}" in overrides:
            raise UserError(
                f"{group}={chosen} is given, but the other settings name {group}={name}; keep one of them"
            )
        else:
            replaced_choices.append(f"{group}={name}")
    if not (missing_presets or replaced_choices):
        return composed
    again = _composed_on(_schema(*missing_presets), overrides + replaced_choices)
    # A user's primary config need not list the schema.
    merged = OmegaConf.merge({}, *missing_presets, again)
    assert isinstance(merged, DictConfig)
    return merged


def printing_named_presets() -> AbstractContextManager[Any]:
    """Hydra answers `--cfg job` without entering the app, so it would print the config without them."""
    without_hydras_section = Hydra.get_sanitized_cfg

    def printed(app: Hydra, cfg: DictConfig, cfg_type: str) -> DictConfig:
        shown = without_hydras_section(app, cfg, cfg_type)
        return with_named_presets(shown) if cfg_type == "job" else shown

    return patch.object(Hydra, "get_sanitized_cfg", printed)


def _named_presets(composed: DictConfig) -> dict[str, str]:
    named = {}
    algorithm = OmegaConf.select(composed, "algorithm.name", default="ppo")
    if algorithm in bundled_choices("algorithm"):
        named["algorithm"] = algorithm
    if OmegaConf.select(composed, "data.synthetic"):
        named["data"] = "synthetic"
    return named


def _bundled_preset(group: str, choice: str) -> Any:
    """Reads a preset without Hydra, because `--config-path` takes our folder off Hydra's search path."""
    text = (_CONF / group / f"{choice}.yaml").read_text(encoding="utf-8")
    values = OmegaConf.to_container(OmegaConf.create(text))
    return values if text.startswith("# @package _global_") else {group: values}


def separate_architectures(config: Config) -> None:
    """Moves a model preset's keys to `architecture`, so that only the user's keys override a checkpoint."""
    settings = HydraConfig.get()
    typed_keys = [override.lstrip("+").partition("=")[0] for override in settings.overrides.task]
    for role in HEADS:
        model = getattr(config, role)
        model.config = model.config or None
        choice = settings.runtime.choices.get(f"model@{role}")
        if not (choice and model.path and model.config):
            continue
        preset: Any = OmegaConf.to_container(hydra.compose(f"model/{choice}"))
        described = preset.get("model", {}).get("config") or {}
        if "model_type" not in described:
            continue
        model.architecture = described
        given = {
            key: value
            for key, value in model.config.items()
            if key not in described or value != described[key] or f"{role}.config.{key}" in typed_keys
        }
        model.config = given or None
