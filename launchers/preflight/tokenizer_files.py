"""Checks that the models can read each other's tokens, and stores the files of their tokenizers."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError, warn
from real_hpc.core.files import read_json
from real_hpc.core.graph import DataflowGraph
from real_hpc.core.run_folder import RunFolder
from real_hpc.data.chats import fix_date
from real_hpc.data.tokenizer_loading import byte_tokenizer, load_tokenizer, read_chat_template
from real_hpc.experiment import Experiment
from real_hpc.inputs import ModelSource
from real_hpc.models.family import Settings, text_settings
from real_hpc.models.hub_format import (
    PROCESSOR_FILES,
    copy_tokenizer_files,
    make_readable_by_transformers_4,
    update_json,
)

# These settings of generation_config.json change the sampled tokens. Unsupported ones map to neutral values.
_REPLACED_SAMPLING = ("temperature", "top_k", "top_p")
_UNSUPPORTED_SAMPLING: dict[str, Any] = {
    **dict.fromkeys(("repetition_penalty", "typical_p", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), []),
    **dict.fromkeys(("sequence_bias", "stop_strings", "exponential_decay_length_penalty"), []),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), None),
}


def tokenizer_source(graph: DataflowGraph, sources: dict[str, ModelSource]) -> ModelSource:
    """The model whose tokenizer tokenizes the data."""
    return sources["actor"] if "actor" in sources else sources[graph.exported_model or graph.models[0]]


def listed_tokens(tokens: Any) -> list[int]:
    """Returns a list, whether a config gives one token, a list or null."""
    if tokens is None:
        return []
    return tokens if isinstance(tokens, list) else [tokens]


def store_tokenizer(tokenizer: Any, target: Path) -> None:
    fix_date(tokenizer)
    tokenizer.save_pretrained(target)


def store_tokenizers(
    config: Config, graph: DataflowGraph, sources: dict[str, ModelSource], folder: RunFolder
) -> tuple[Any, list[int]]:
    """Saves the tokenizers in the run folder. Returns the data's tokenizer and the stop tokens."""
    main = tokenizer_source(graph, sources)
    own_folder = main.folder_with("tokenizer_config.json")
    tokenizer = load_tokenizer(own_folder) if own_folder else byte_tokenizer()
    if config.data.chat_template:
        tokenizer.chat_template = read_chat_template(config.data.chat_template)
    store_tokenizer(tokenizer, folder.tokenizer())
    if reward_tokenizer := match_tokenizers(tokenizer, main, sources):
        store_tokenizer(reward_tokenizer, folder.tokenizer("reward"))
    if "reward" in graph.trainers:  # TRL chooses the same padding token.
        sources["reward"].pad_token = (
            tokenizer.pad_token_id if tokenizer.pad_token else tokenizer.eos_token_id
        )
    return tokenizer, _stop_tokens(config, graph, main, tokenizer)


def match_tokenizers(tokenizer: Any, main: ModelSource, sources: dict[str, ModelSource]) -> Any:
    """Only a reward model may read other tokens than `main` does. Returns its tokenizer in that case."""
    reward_tokenizer = None
    for name, source in sources.items():
        if source.folder in (None, main.folder) and (source.unsharded is None or source.folder is None):
            continue
        other = load_tokenizer(str(source.folder))
        same = other.get_vocab() == tokenizer.get_vocab()
        if name != "reward" and not same:
            raise UserError(
                f"{name}.path has another tokenizer than the actor, and must read the actor's tokens; "
                "use a model of the actor's family"
            )
        if name == "reward" and (
            source.unsharded or not same or other.chat_template not in (None, tokenizer.chat_template)
        ):
            source.own_tokenizer = True
            reward_tokenizer = other
            if source.unsharded:
                limit = min(source.unsharded.max_tokens, other.model_max_length)
                source.unsharded = dataclasses.replace(source.unsharded, max_tokens=limit)
    # Models of one family pad their vocabularies differently. A padding id gets a zero embedding.
    needed = min(len(tokenizer), main.vocab)
    for name, source in sources.items():
        if source.reads_actor_tokens and source.vocab < needed:
            raise UserError(f"the {name} has {source.vocab} tokens, and must read the actor's {needed}")
    return reward_tokenizer


def _special_tokens(config: Settings) -> Settings:
    """The tokens that a config.json names. Qwen3.5's wrapper has them only in its text model's settings."""
    names = "bos_token_id", "eos_token_id", "pad_token_id"
    parts = text_settings(config), config
    return {name: part[name] for part in parts for name in names if part.get(name) is not None}


def _stop_tokens(config: Config, graph: DataflowGraph, main: ModelSource, tokenizer: Any) -> list[int]:
    tokens = _special_tokens(main.config)
    settings = main.config | tokens
    folder = main.folder_with("generation_config.json")
    if folder and (path := Path(folder) / "generation_config.json").exists():
        settings = tokens | read_json(path)
    if graph.generates:
        unsupported = [
            f"{key}={settings[key]}"
            for key, neutral in _UNSUPPORTED_SAMPLING.items()
            if settings.get(key) not in (None, neutral)
            and not (key == "stop_strings" and config.generation.stop)
        ]
        if unsupported and not config.generation.plain_sampling:
            warn(
                f"responses are sampled without the checkpoint's {', '.join(unsupported)}; "
                "generation.plain_sampling=true turns this warning off"
            )
        replaced = [
            f"{key}={settings[key]}"
            for key in _REPLACED_SAMPLING
            if settings.get(key) not in (None, getattr(config.generation, key))
        ]
        if replaced:
            warn(f"the generation.* keys replace the checkpoint's {', '.join(replaced)}")
    return sorted({*listed_tokens(settings.get("eos_token_id")), *listed_tokens(tokenizer.eos_token_id)})


def store_export_files(experiment: Experiment, tokenizer: Any) -> None:
    """Stores the files that make an exported model stop and pad as it was trained to."""
    source = tokenizer_source(experiment.graph, experiment.inputs.models)
    target = experiment.folder.export_files
    folder = source.folder_with("tokenizer_config.json")
    copy_tokenizer_files(Path(folder) if folder else experiment.folder.tokenizer(), target)
    if not folder:
        make_readable_by_transformers_4(target)
    for path in Path(source.folder).glob(PROCESSOR_FILES) if source.folder else []:
        if not (target / path.name).exists():  # An adapter may bring a tokenizer without them.
            shutil.copyfile(path, target / path.name)
    name = "generation_config.json"
    other = source.folder_with(name)
    if other and Path(other, name).exists():
        shutil.copyfile(Path(other, name), target / name)
    settings = target / "tokenizer_config.json"
    if experiment.config.data.chat_template:
        shutil.rmtree(target / "additional_chat_templates", ignore_errors=True)
        (target / "chat_template.json").unlink(missing_ok=True)  # a processor would prefer it
        (target / "chat_template.jinja").write_text(tokenizer.chat_template, encoding="utf-8")
        if settings.exists() and "chat_template" in read_json(settings):
            update_json(settings, {"chat_template": tokenizer.chat_template})
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        update_json(settings, {"pad_token": tokenizer.eos_token})
    complete_generation_config(experiment, tokenizer)


def complete_generation_config(experiment: Experiment, tokenizer: Any) -> None:
    """Adds the run's stop tokens to the stored file. The user's own folder may have changed or gone since."""
    if experiment.graph.exported_model != "actor":
        return
    path = experiment.folder.export_files / "generation_config.json"
    config = tokenizer_source(experiment.graph, experiment.inputs.models).config
    # Transformers takes these tokens from config.json only if generation_config.json is missing.
    settings = read_json(path) if path.exists() else _special_tokens(config)
    known = listed_tokens(settings.get("eos_token_id"))
    if missing := [token for token in experiment.inputs.stop_tokens if token not in known]:
        settings["eos_token_id"] = known + missing
    if settings.get("pad_token_id") is None and tokenizer.pad_token is None:
        settings["pad_token_id"] = tokenizer.eos_token_id
    if missing or tokenizer.pad_token is None:
        # With `_from_model_config`, some versions of Transformers build the settings from config.json again.
        if "_from_model_config" in settings:
            settings["_from_model_config"] = False
        update_json(path, settings)
