"""Turns the command line into typed configs, one per point of a sweep."""

import contextlib
import dataclasses
import difflib
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from real_hpc.core.bounds import settings_of
from real_hpc.core.config import Config
from real_hpc.core.errors import UserError, suggestion, warn
from real_hpc.core.run_folder import escape_interpolations
from real_hpc.launchers.peer_keys import (
    example_for,
    is_unsupported_algorithm,
    our_name_for,
    unsupported_feature,
)
from real_hpc.launchers.presets import (
    bundled_choices,
    given_keys,
    printing_named_presets,
    separate_architectures,
    store_schema,
    with_named_presets,
)
from real_hpc.launchers.yaml_files import override_as_meant, yaml_as_meant

store_schema()

GROUPS = ("algorithm", "cluster", "data", "plan", "experiment")
# Any of these arguments means that the user has their own experiment, so the demo's defaults do not apply.
_NOT_THE_DEMO = re.compile(
    r"[+~]*(experiment=|model@|algorithm(=|\.file=|\.name=)|data(=|\.path=|\.synthetic=)"
    r"|(actor|critic|reference|reward)\.(path|config|function))|--config-(name|path)|-c[np]"
)
_ACRONYM_LETTERS = 5
_TYPO_SIMILARITY = 0.8
_QUIET = ["hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null"]
_OPEN_KEY = re.compile(
    r"cluster\.(\w+\.)?directives\.[\w-]+=|(actor|critic|reference|reward)\.config(\.[\w.]+=|=\{)"
)
_HYDRA_LAUNCHER = re.compile(r"[+]*hydra(/launcher=(?!basic$)|\.launcher\.)")
_LAUNCHER_HINT = (
    "real-hpc submits its own jobs, and uses no Hydra launcher. Write cluster=slurm, "
    "with cluster.partition, cluster.time_minutes and the other cluster.* keys"
)


@dataclass
class Point:
    label: str
    """The overrides that distinguish this point from the sweep's others. It is empty for a single run."""
    config: Config
    folder_name: str | None = None
    """The name that `hydra.sweep.subdir` gives, if the user set that key."""
    given_keys: frozenset[str] = frozenset()
    """The settings that the user wrote, even those with their default values."""


def _no_such_choice(group: str, name: str, options: Sequence[str]) -> str:
    choices = f"The choices are {', '.join(options)}"
    if group == "algorithm" and (example := example_for(name)):
        return f"algorithm={name} is not supported as a preset; write {example}"
    if group == "algorithm" and is_unsupported_algorithm(name):
        return f"algorithm={name} is not supported. {choices}; docs/algorithms.md shows how to write your own"
    if group == "model":  # A preset with a similar name is another model, so none is suggested.
        return f"there is no model preset {name}; give any model in actor.path or the like. {choices}"
    if group == "cluster" and name.startswith("dgx_"):  # A similar name is another GPU.
        return f"there is no cluster={name}; give its data sheet in cluster.hardware. {choices}"
    near = options
    # Acronyms that differ in one letter name different algorithms.
    if group == "algorithm" and len(name) <= _ACRONYM_LETTERS:
        near = [option for option in options if set(option) == set(name.lower())]
    return f"there is no {group}={name}.{suggestion(name.lower(), near)} {choices}"


def _nearest_key(key: str, known: list[str]) -> str:
    """Returns a hint or "". Only typos are corrected, because a similar key may do something else."""
    section, _, name = key.rpartition(".")
    namesakes = []
    siblings = []
    for each in known:
        own_section, _, own_name = each.rpartition(".")
        if own_name == f"{section}_{name}" or (own_name == name and _is_typo(section, own_section)):
            return f" Did you mean {each}?"
        if own_name == name:
            namesakes.append(each)
        if own_section == section and _is_typo(name, own_name):
            siblings.append(each)
    if siblings:
        return suggestion(key, siblings)
    if namesakes and not section:
        return f" Did you mean {' or '.join(namesakes)}?"
    if name in namesakes or (len(namesakes) == 1 and name != "name"):
        return f" There is {min(namesakes, key=len)}, which may mean something else."
    return ""


def _is_typo(typed: str, known: str) -> bool:
    similarity = difflib.SequenceMatcher(None, typed.lower(), known).ratio()
    return similarity >= _TYPO_SIMILARITY or sorted(typed) == sorted(known)


def _explain(error: BaseException, arguments: list[str]) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    first_line = str(cause).splitlines()[0]
    key = getattr(cause, "full_key", None)
    if match := re.match(r"Could not override '([^']+)'", str(error)):
        key = match[1]
        first_line = "not in"
    elif match := re.search(r"while composing config:\s*(.*)\s+full_key: ?(\S*)", str(error)):
        first_line = match[1]
        key = match[2]
    if "is not a subclass of" in first_line and not key:
        return (
            f"a config file gives a value where a section belongs ({first_line}). Write a section's keys, "
            "as in `algorithm: {name: grpo}`, or choose a preset in the file's defaults list"
        )
    if (key == "experiment" and "not in" in first_line) or "@experiment." in first_line:
        return "an experiment's file must have `# @package _global_` as its first line"
    if "hydra/launcher" in str(error):
        return _LAUNCHER_HINT
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return _no_such_choice(group, name, error.options)
    if isinstance(error, OverrideParseException):
        return (
            f"cannot read {error.override!r}. Write key=value, "
            "and quote a value that has brackets or commas, as in \"key='a, b'\""
        )
    if key and "not in" in first_line:
        known = [
            *(key for key, _, _ in settings_of(Config())),
            *GROUPS,
            *(f"model@{name}" for name in ("actor", "critic", "reference", "reward")),
        ]
        if any(key.startswith(f"{name}.") for name in known if name not in GROUPS):
            return f"{key} is a new entry, so write it as +{key}=..."
        # After a +, only the first unknown section of a key is reported.
        typed = (argument.lstrip("+").partition("=")[0] for argument in arguments)
        whole = next((each for each in typed if each.startswith(f"{key}.")), key)
        if feature := unsupported_feature(whole):
            return f"{whole} asks for {feature}, which is not supported"
        hint = our_name_for(whole) or _nearest_key(key, known)
        return f"there is no key {key}.{hint} `real-hpc --cfg job` lists all keys"
    return f"{key}: {first_line}" if key else " ".join(str(error).split("\n\n")[0].split())


@contextmanager
def _explained_errors(arguments: list[str]) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(_explain(error, arguments)) from None


def _typed(composed: DictConfig) -> Config:
    # The values are made plain first, because `+key=` opens a section, which would drop an unknown key.
    values = escape_interpolations(OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    config = OmegaConf.to_object(OmegaConf.unsafe_merge(OmegaConf.structured(Config), values))
    assert isinstance(config, Config)
    return config


def _config_of(composed: DictConfig, given: frozenset[str]) -> Config:
    config = _typed(with_named_presets(composed))
    separate_architectures(config)
    name = config.algorithm.name
    options = bundled_choices("algorithm")
    if not config.algorithm.file and name not in options:
        raise UserError(_no_such_choice("algorithm", name, options))
    if config.tokens_per_iteration and ("batch_size" in given or config.batch_size != Config.batch_size):
        warn(f"batch_size={config.batch_size} is not used, because tokens_per_iteration sets it")
    return config


def _point_in_hydras_folder(config: Config, scratch: str) -> Point:
    """Uses the folder that `hydra.run.dir` or `hydra.sweep.dir` names, and removes Hydra's subfolders."""
    settings = HydraConfig.get()
    is_sweep = settings.mode == RunMode.MULTIRUN
    root = settings.sweep.dir if is_sweep else settings.run.dir
    subfolder = str(settings.sweep.subdir) if is_sweep else "."
    if subfolder != ".":
        for made in (Path(subfolder), *Path(subfolder).parents[:-1]):
            with contextlib.suppress(OSError):
                Path(root, made).rmdir()
    if root not in (".", scratch):
        if config.run_dir and Path(config.run_dir).absolute() != Path(root).absolute():
            warn(f"run_dir={config.run_dir} is used, and not Hydra's folder {root}")
        config.run_dir = config.run_dir or str(root)
    return Point("", config, None if subfolder == "." else subfolder)


def compose_points(arguments: list[str], *, demo: bool = True) -> list[Point]:
    if demo and not any(_NOT_THE_DEMO.match(argument) for argument in arguments):
        arguments = ["experiment=demo", *arguments]
    if any(map(_HYDRA_LAUNCHER.match, arguments)):
        raise UserError(_LAUNCHER_HINT)
    flags = {argument[2:].partition("=")[0] for argument in arguments if argument.startswith("--")}
    if flags and (keys := flags & {key for key, _, _ in settings_of(Config())}):
        raise UserError(f"--{min(keys)} is no flag; write {min(keys)}=VALUE")
    # These keys need no +, because users cannot know which of them a cluster or a checkpoint already has.
    arguments = [f"++{argument}" if _OPEN_KEY.match(argument) else argument for argument in arguments]
    arguments = list(map(override_as_meant, arguments))
    found: list[tuple[list[str], Point]] = []
    mistakes: list[Exception] = []

    @hydra.main(config_path="pkg://real_hpc.conf", config_name="config", version_base="1.3")
    def collect(composed: DictConfig) -> None:
        try:
            given = given_keys()
            point = _point_in_hydras_folder(_config_of(composed, given), scratch)
            point.given_keys = given
            found.append((list(HydraConfig.get().overrides.task), point))
        except (UserError, OmegaConfBaseException) as error:
            # If the error were raised here, Hydra would print a line of its own first.
            mistakes.append(error)

    level = logging.root.manager.disable
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.object(OmegaConf, "save"),  # Hydra's multirun.yaml would show the settings to every user.
        patch.dict(os.environ, HYDRA_FULL_ERROR="1", REAL_HPC_SCRATCH=scratch),
        # Hydra's parser needs all overrides in one contiguous block.
        patch.object(sys, "argv", ["real-hpc", *sorted(arguments, key=_is_override), *_QUIET]),
        yaml_as_meant(),
        printing_named_presets(),
        _explained_errors(arguments),
    ):
        collect()
        logging.disable(level)
        if mistakes:
            raise mistakes[0]
    shared = set.intersection(*(set(overrides) for overrides, _ in found)) if found else set()
    for overrides, point in found:
        point.label = " ".join(each for each in overrides if each not in shared)
    return [point for _, point in found]


def _is_override(argument: str) -> bool:
    return not argument.startswith("-") and ("=" in argument or argument.startswith("~"))


def override_config(config: Config, overrides: list[str], config_dir: str | None = None) -> Config:
    """Applies overrides to a stored config. `cluster=` and `plan=` replace their whole section."""
    with _explained_errors(overrides):
        merged = OmegaConf.merge(
            OmegaConf.structured(Config), escape_interpolations(dataclasses.asdict(config))
        )
        parsed = OverridesParser.create().parse_overrides(list(map(override_as_meant, overrides)))
        if any(each.key_or_group == "reward.path" and each.value() != config.reward.path for each in parsed):
            merged.reward.config = None  # Its keys were meant for the earlier model.
        for override in sorted(parsed, key=lambda each: each.key_or_group not in GROUPS):
            key = override.key_or_group
            if override.is_sweep_override() or override.is_delete():
                raise UserError(f"{override.input_line}: resume accepts only one value per key")
            if key in ("cluster", "plan"):
                flags = ["--config-dir", config_dir] if config_dir else []
                fresh = compose_points([*flags, str(override.input_line)], demo=False)[0].config
                OmegaConf.update(merged, key, getattr(fresh, key), merge=False)
            elif key in GROUPS or override.package:
                raise UserError(f"{override.input_line} would make it another experiment; start a new run")
            else:
                OmegaConf.update(merged, key, override.value())
        assert isinstance(merged, DictConfig)
        return _typed(merged)
