"""Finds and checks the models on the login node."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from real_hpc.core.config import Config, ModelConfig
from real_hpc.core.errors import UserError, warn
from real_hpc.core.files import read_json
from real_hpc.core.graph import HEADS, DataflowGraph
from real_hpc.core.limits import GROUPED_MATMUL_BYTES
from real_hpc.inputs import ModelSource
from real_hpc.launchers.preflight.before_download import check_stored_config, refuse_images
from real_hpc.launchers.preflight.hub import HUB_FILES, local_folder
from real_hpc.launchers.preflight.model_config import effective_config
from real_hpc.models.families import family_names, shape_from_config
from real_hpc.models.family import Settings, text_settings
from real_hpc.models.fingerprints import weights_fingerprint
from real_hpc.models.spec import ModelShape, UnshardedModel
from real_hpc.models.weights import StoredWeights, head_outputs


def named_model(
    config: Config, graph: DataflowGraph, name: str, *, for_planning: bool
) -> tuple[str, ModelConfig] | None:
    """Returns a model's config key and settings. An unnamed model falls back to its default model."""
    defaults = {"actor": [], "reference": ["actor"], "critic": ["actor"], "reward": []}[name]
    scores_in_python = config.reward.function or config.episodes_give_rewards
    if name == "reward" and ("reward" in graph.trainers or (for_planning and not scores_in_python)):
        defaults = ["critic", "actor"]
    for key in (name, *defaults):
        settings = getattr(config, key)
        if settings.is_named:
            return key, settings
    if name == "reward" and config.reward.config:
        raise UserError("reward.config needs a reward.path whose keys it replaces, or a model_type")
    if name != "reward" or "reward" in graph.trainers:
        raise UserError("name a model: actor.path=NAME_OR_FOLDER, or a preset such as model@actor=llama3_8b")
    if not scores_in_python:
        raise UserError("name a reward: reward.path=NAME_OR_FOLDER, or reward.function=file.py:name")
    return None


def find_models(
    config: Config,
    graph: DataflowGraph,
    *,
    for_planning: bool = False,
    weights: bool = True,
    only: list[str] | None = None,
    earlier: dict[str, ModelSource] | None = None,
) -> dict[str, ModelSource]:
    """A model that defaults to one of the `earlier` ones gets the weights that the run began with."""
    names = graph.models if only is None else only
    if not for_planning:
        _check_before_download(config, graph, names, earlier or {})
    sources = {}
    for name in names:
        named = named_model(config, graph, name, for_planning=for_planning)
        if named is None:
            sources[name] = ModelSource(unsharded=UnshardedModel())
            continue
        key, settings = named
        source = _source_of(key, settings, earlier or {}, for_planning=for_planning, weights=weights)
        overrides = {} if key in (earlier or {}) or not settings.path else settings.config or {}
        if key != name:
            overrides = overrides | (getattr(config, name).config or {})
        try:
            frozen_reward = name == "reward" and name not in graph.trainers
            if frozen_reward and key == name and source.folder and not _is_sharded_reward(source, overrides):
                if overrides:
                    raise UserError("it runs as Transformers loads it, so reward.config cannot change it")
                _describe_classifier(source, config.reward.label)
            else:
                source.config = effective_config(name, source.config, overrides)
                _check_transformer(source, name, config, needs_score=frozen_reward, weights=not for_planning)
            if overrides.get("tie_word_embeddings") and not source.config["tie_word_embeddings"]:
                raise UserError("its head differs from its embedding, so tie_word_embeddings cannot be set")
        except UserError as error:
            raise UserError(f"{key}.path={settings.path}: {error}") from None
        if name == "reference" and earlier and config.reference_has_adapter:
            source.adapter = earlier["actor"].adapter
        if source.folder and not (for_planning or source.fingerprint):
            source.fingerprint = weights_fingerprint(source.folder)
        sources[name] = source
    return sources


def _check_before_download(
    config: Config, graph: DataflowGraph, names: Sequence[str], earlier: dict[str, ModelSource]
) -> None:
    named = dict(filter(None, (named_model(config, graph, name, for_planning=False) for name in names)))
    models = {key: model for key, model in named.items() if model.path and key not in earlier}
    configs = {
        key: check_stored_config(key, model, is_frozen_reward=key == "reward" and key not in graph.trainers)
        for key, model in models.items()
    }
    if not earlier:
        readers = [stored for key, stored in configs.items() if key != "reward" or key in graph.trainers]
        refuse_images(config.data, graph.row_kind, list(models.values()), readers)


def _source_of(
    key: str, settings: ModelConfig, earlier: dict[str, ModelSource], *, for_planning: bool, weights: bool
) -> ModelSource:
    if key in earlier:
        return ModelSource(earlier[key].folder, earlier[key].config, fingerprint=earlier[key].fingerprint)
    if not settings.path:
        return ModelSource(config=settings.config or {})
    if for_planning and settings.architecture:
        return ModelSource(config=settings.architecture)
    folder = local_folder(f"{key}.path", settings.path, HUB_FILES if weights else ["config.json"])
    if (folder / "adapter_config.json").exists():
        raise UserError(
            f"{key}.path: {folder} is a PEFT adapter (adapter_config.json); "
            "only actor.path and lora.path take one, so merge it into its model first"
        )
    return ModelSource(str(folder), read_json(folder / "config.json"))


def _is_sharded_reward(source: ModelSource, overrides: Settings) -> bool:
    settings = source.config
    classifies = any("SequenceClassification" in name for name in settings.get("architectures") or [])
    labels = len(settings["id2label"]) if "id2label" in settings else settings.get("num_labels", 2)
    if settings.get("model_type") not in family_names():
        return False
    if not classifies:
        return True
    if (head_outputs(Path(str(source.folder))) or labels) != 1:
        return False
    # Transformers runs a classifier with a setting that our layers lack, unless that needs remote code.
    return bool(overrides) or "auto_map" in settings or _has_shape(settings)


def _has_shape(settings: Settings) -> bool:
    try:
        shape_from_config(settings)
    except UserError:
        return False
    return True


def check_positions(shape: ModelShape, name: str, context_length: int) -> None:
    if context_length <= shape.max_positions:
        return
    if shape.learned_positions:
        raise UserError(f"the model has {shape.max_positions} positions; set context_length to at most that")
    positions = shape.max_positions
    for rotary in shape.rotaries:
        # These scalings may be added without a new max_position_embeddings. Gemma's is already counted there.
        if rotary.kind == "yarn" or (rotary.kind == "linear" and len(shape.rotaries) == 1):
            scaling = dict(rotary.settings)
            original = scaling.get("original_max_position_embeddings", shape.max_positions)
            positions = max(positions, int(original * scaling["factor"]))
    if context_length > positions:
        warn(
            f"context_length={context_length} exceeds the {positions} positions that the {name} was made for"
        )


def _check_expert_widths(shape: ModelShape, dtype: str) -> None:
    multiple = GROUPED_MATMUL_BYTES // (4 if dtype == "float32" else 2)
    for experts in shape.expert_layers.values():
        if experts.width % multiple or experts.hidden % multiple:
            raise UserError(
                f"in {dtype}, an expert's sizes must be multiples of {multiple}, "
                f"and they are {experts.hidden} and {experts.width}"
            )


def _check_transformer(
    source: ModelSource, name: str, config: Config, *, needs_score: bool, weights: bool
) -> None:
    shape = shape_from_config(source.config, HEADS[name])
    check_positions(shape, name, config.context_length)
    _check_expert_widths(shape, str(config.dtype))
    if not (weights and source.folder):
        return
    stored = StoredWeights(Path(source.folder), shape)
    if shape.tied and stored.has_own_lm_head:
        source.config["tie_word_embeddings"] = False
        stored = StoredWeights(Path(source.folder), dataclasses.replace(shape, tied=False))
    if needs_score and not stored.score_outputs:
        raise UserError(
            "it has no score head, so it is not a reward model; train one with algorithm=reward_model"
        )
    stored.check()
    if shape.has_experts and not stored.is_as_published:
        source.fused_experts = True
    if (stored.has_openrlhf_head or "value_head_prefix" in source.config) and name == "reward":
        # OpenRLHF reads the score at the last token, even if that is padding.
        text_settings(source.config)["pad_token_id"] = None
        mean = source.config.get("mean", 0)
        deviation = source.config.get("std", 1)
        if source.config.get("normalize_reward") and (mean, deviation) != (0, 1):
            raise UserError(
                f"OpenRLHF normalises its scores by mean={mean} and std={deviation}, which is not supported; "
                "add +reward.config.normalize_reward=false to use the raw scores"
            )


def _describe_classifier(source: ModelSource, label: str | None) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification

    try:
        settings = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        outputs = head_outputs(Path(str(source.folder)))
        if outputs == 1:
            settings.num_labels = 1  # Transformers assumes two labels if a config lacks id2label.
        with torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(settings, trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise UserError(
            f"Transformers cannot build it as a classifier without remote code: {str(error).splitlines()[0]}"
        ) from None
    if type(model).__name__ not in (settings.architectures or []):
        raise UserError(
            f"it is saved as {settings.architectures}, not as a sequence classifier, "
            "so its head would be random"
        )
    if outputs not in (None, settings.num_labels):
        raise UserError(
            f"its head has {outputs} outputs, and its config.json has {settings.num_labels} in id2label"
        )
    labels = {str(text).casefold(): index for index, text in settings.id2label.items()}
    if label is not None and label.casefold() not in labels:
        raise UserError(
            f"reward.label={label} is not one of {', '.join(map(str, settings.id2label.values()))}"
        )
    if settings.num_labels > 1:
        source.label = settings.num_labels - 1 if label is None else labels[label.casefold()]
    parameters = sum(parameter.numel() for parameter in model.parameters())
    text = settings.get_text_config()
    max_tokens = getattr(text, "max_position_embeddings", 512)
    source.unsharded = UnshardedModel(parameters, text.hidden_size, max_tokens)
