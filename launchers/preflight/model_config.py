"""Applies the user's keys to a model's config.json. The run and its exports both use the result."""

import math
from typing import Any

from real_hpc.core.errors import UserError, suggestion, warn
from real_hpc.models.families import family_of, shape_from_config
from real_hpc.models.family import (
    FULL,
    IMAGE_POSITION_KEYS,
    LAYER_KINDS,
    ROTATED_SHARE,
    SLIDING,
    TEXT_CONFIG,
    Settings,
    ignored_rotary_keys,
    rotary_settings_per_kind,
)

_ROTARY_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_PATTERN_KEYS = ("use_sliding_window", "sliding_window", "max_window_layers", "full_attention_interval")
_COUNTS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"),
    *("max_position_embeddings", "n_layer", "n_embd", "n_head", "n_positions"),
    *("sliding_window_pattern", "no_rope_layer_interval"),
    *("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("decoder_sparse_step", "n_group", "topk_group", "shared_expert_intermediate_size"),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    *("linear_conv_kernel_dim", "full_attention_interval"),
)
_OPTIONAL_COUNTS = (
    *("num_key_value_heads", "head_dim", "sliding_window", "max_window_layers", "n_inner"),
    *("n_shared_experts", "first_k_dense_replace", "num_nextn_predict_layers"),
)
_AMOUNTS = (
    *("rms_norm_eps", "layer_norm_epsilon", "rope_theta", "original_max_position_embeddings", "factor"),
    *("low_freq_factor", "high_freq_factor", "attention_factor", "beta_fast", "beta_slow"),
    *("rope_local_base_freq", "query_pre_attn_scalar", "partial_rotary_factor", "routed_scaling_factor"),
    *("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
)
_SWITCHES = (
    *("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window"),
    *("norm_topk_prob", "use_qk_norm"),
)
_LISTS = ("layer_types", "no_rope_layers")
_KEYS_OF_A_WRAPPER = ("model_type", "tie_word_embeddings", "normalize_reward")


class _RecordsReads(dict[str, Any]):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.read_keys: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read_keys.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read_keys.add(key)
        return super().get(key, default)


def _check_types(overrides: Settings) -> None:
    """Checks the types. A text such as "no" would count as true, and other mistakes would fail much later."""
    for key, value in overrides.items():
        if key == TEXT_CONFIG and not isinstance(value, dict):
            raise UserError(f"config.{key} must be a mapping, not {value!r}")
        if key in _LISTS and not isinstance(value, list | None):
            raise UserError(f"{key} must be a list with an entry for each layer, not {value!r}")
        if key in ("rope_scaling", "rope_parameters", *LAYER_KINDS):
            if not isinstance(value, dict | None):
                raise UserError(f"config.{key} must be a mapping, as in {{rope_type: yarn, factor: 4}}")
            _check_types({name: each for name, each in (value or {}).items() if each is not None})
        if key in _COUNTS and not (type(value) is int and value > 0):
            raise UserError(f"{key} must be a whole number above 0, not {value!r}")
        if key in _OPTIONAL_COUNTS and not (value is None or (type(value) is int and value >= 0)):
            raise UserError(f"{key} must be a whole number or null, not {value!r}")
        if key in _AMOUNTS and not (type(value) in (int, float) and 0 < value < math.inf):
            raise UserError(f"{key} must be a number above 0, not {value!r}")
        if key in _SWITCHES and type(value) is not bool:
            raise UserError(f"{key} must be true or false, not {value!r}")


def effective_config(name: str, stored: Settings, overrides: Settings) -> Settings:
    """`stored` is the checkpoint's or a preset's config, and `overrides` are the user's keys.

    The keys are applied in such a way that Transformers reads the result as we do.
    """
    _check_types(overrides)
    family = family_of(stored | overrides)
    if family.text_family:
        text = {"model_type": family.text_family} | (stored.get(TEXT_CONFIG) or {})
        overrides, text_overrides = _split_at_wrapper(stored, text, overrides)
        settings = stored | overrides | {TEXT_CONFIG: effective_config(name, text, text_overrides)}
    elif family.sliding_theta_key:
        settings = _with_overrides_per_kind(name, stored, overrides, family.sliding_theta_key)
    else:
        settings = _with_overrides(name, stored, overrides)
    recorded = _RecordsReads(settings)
    if shape_from_config(recorded).rotaries and not family.text_family:
        recorded.read_keys.update(_ROTARY_KEYS)
    for key in sorted(overrides.keys() - recorded.read_keys - {"normalize_reward"}):
        hint = "" if key in stored else suggestion(key, recorded.read_keys)
        warn(f"{name}.config.{key} does not change how the model computes; only exports get it.{hint}")
    return settings


def _split_at_wrapper(stored: Settings, text: Settings, overrides: Settings) -> tuple[Settings, Settings]:
    """The user's keys for the wrapper, and for its text model. The latter may lack `text_config.`."""
    own_keys = (stored.keys() - text.keys()) | set(_KEYS_OF_A_WRAPPER)
    plain = {key: value for key, value in overrides.items() if key != TEXT_CONFIG}
    own = {key: value for key, value in plain.items() if key in own_keys}
    for_text = {key: value for key, value in plain.items() if key not in own_keys}
    for_text |= overrides.get(TEXT_CONFIG, {})
    if "tie_word_embeddings" in for_text:  # Only the wrapper's value counts.
        own.setdefault("tie_word_embeddings", for_text["tie_word_embeddings"])
    return own, for_text


def _with_overrides(name: str, stored: Settings, overrides: Settings) -> Settings:
    settings = stored | overrides
    # Transformers 5 stores the `layer_types` that these keys imply, and would prefer that list to new values.
    if overrides.keys() & _PATTERN_KEYS and "layer_types" not in overrides:
        settings.pop("layer_types", None)
    has_both_spellings = stored.get("rope_scaling") and stored.get("rope_parameters")
    if has_both_spellings or overrides.keys() & _ROTARY_KEYS:
        theta = _theta(overrides) or _theta(stored)
        settings = _with_rotary(settings, theta, _merged_scaling(stored, overrides))
    if share := _rotated_share(overrides) or _rotated_share(stored):
        settings = _with_rotated_share(settings, share)
    given_scaling = overrides.get("rope_scaling") or overrides.get("rope_parameters") or {}
    amounts = given_scaling.keys() - {"rope_theta", "rope_type", "type", ROTATED_SHARE, *IMAGE_POSITION_KEYS}
    if amounts and not _is_scaled(_scaling(settings)):
        raise UserError(f"the rotary scaling {given_scaling} needs a rope_type, such as yarn")
    if ignored := ignored_rotary_keys(settings):
        # Some engines do read such keys, and would then serve a model that differs from the trained model.
        warn(f"the {name}'s rotary scaling leaves out {', '.join(ignored)}, which Transformers ignores")
        settings = _without_rotary_keys(settings, ignored)
    return settings


def _with_overrides_per_kind(
    name: str, stored: Settings, overrides: Settings, sliding_theta_key: str
) -> Settings:
    """For a family whose full and sliding layers each have their own rotary settings."""
    settings = stored | overrides
    if "sliding_window_pattern" in overrides and "layer_types" not in overrides:
        settings.pop("layer_types", None)
    rotary_keys = {*_ROTARY_KEYS, sliding_theta_key}
    views = rotary_settings_per_kind(stored, sliding_theta_key)
    if not (overrides.keys() & rotary_keys or any(map(ignored_rotary_keys, views.values()))):
        return settings
    given = _rotary_overrides_per_kind(overrides, sliding_theta_key)
    nested = {}
    for kind, view in views.items():
        own = _with_overrides(name, view, given[kind])
        nested[kind] = {"rope_type": "default"} | _scaling(own)
        if theta := _theta(own):
            nested[kind]["rope_theta"] = theta
    others = {key: value for key, value in settings.items() if key not in rotary_keys}
    return others | {"rope_parameters": nested}


def _rotary_overrides_per_kind(overrides: Settings, sliding_theta_key: str) -> dict[str, Settings]:
    """As in Transformers, a scaling that names no kind of layer is for the full layers."""
    full = {key: overrides[key] for key in _ROTARY_KEYS if key in overrides}
    sliding = {"rope_theta": overrides.get(sliding_theta_key)}
    nested = overrides.get("rope_parameters") or {}
    if nested.keys() & LAYER_KINDS:
        if flat := sorted(nested.keys() - set(LAYER_KINDS)):
            raise UserError(f"config.rope_parameters.{flat[0]} must be under {FULL} or {SLIDING}")
        full["rope_parameters"] = nested.get(FULL, {})
        sliding["rope_parameters"] = nested.get(SLIDING, {})
    return {FULL: full, SLIDING: sliding}


def _with_rotary(settings: Settings, theta: float | None, scaling: Settings) -> Settings:
    """Writes the spelling that both Transformers 4 and 5 read, and drops the other."""
    others = {key: value for key, value in settings.items() if key not in _ROTARY_KEYS}
    is_needed = _is_scaled(scaling) or scaling.keys() & IMAGE_POSITION_KEYS
    others["rope_scaling"] = {"rope_type": "default"} | scaling if is_needed else None
    return others if theta is None else others | {"rope_theta": theta}


def _is_scaled(scaling: Settings) -> bool:
    return scaling.get("rope_type", "default") != "default"


def _without_rotary_keys(settings: Settings, keys: list[str]) -> Settings:
    scaling = {key: value for key, value in _scaling(settings).items() if key not in keys}
    return _with_rotary(settings, _theta(settings), scaling)


def _theta(settings: Settings) -> float | None:
    """Finds the rotary base. Transformers misses a base in `rope_parameters` once `rope_scaling` is set."""
    scaling = settings.get("rope_scaling") or {}
    parameters = settings.get("rope_parameters") or {}
    places = (scaling, settings, parameters) if scaling else (parameters, settings)
    return next((place["rope_theta"] for place in places if place.get("rope_theta")), None)


def _rotated_share(settings: Settings) -> float | None:
    return _scaling(settings).get(ROTATED_SHARE) or settings.get(ROTATED_SHARE)


def _with_rotated_share(settings: Settings, share: float) -> Settings:
    """Transformers 4 reads the plain key, and 5 prefers one among the other rotary settings."""
    nested = {
        key: settings[key] | {ROTATED_SHARE: share}
        for key in ("rope_scaling", "rope_parameters")
        if ROTATED_SHARE in (settings.get(key) or {})
    }
    return settings | nested | {ROTATED_SHARE: share}


def _scaling(settings: Settings) -> Settings:
    scaling = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    scaling.pop("rope_theta", None)
    if "type" in scaling:
        scaling.setdefault("rope_type", scaling.pop("type"))
    return scaling


def _merged_scaling(stored: Settings, overrides: Settings) -> Settings:
    """A new type replaces the stored scaling, and null removes it. Other keys are merged into it."""
    earlier = _scaling(stored)
    given = {key: earlier[key] for key in IMAGE_POSITION_KEYS if key in earlier} | _scaling(overrides)
    if any(overrides.get(key, {}) is None for key in ("rope_scaling", "rope_parameters")):
        return given
    keeps_type = given.get("rope_type") in (None, earlier.get("rope_type"))
    return earlier | given if keeps_type else given
