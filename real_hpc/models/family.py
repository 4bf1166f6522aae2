"""What a file in `models/families/` states, and readers for the settings that many families share."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from real_hpc.core.errors import UserError
from real_hpc.models.blocks.attention import Rotary
from real_hpc.models.spec import ModelShape

Settings = dict[str, Any]
"""The contents of a config.json."""
TEXT_CONFIG = "text_config"
"""A model that also reads images has its text model's settings under this key."""
FULL = "full_attention"
SLIDING = "sliding_attention"
LAYER_KINDS = (FULL, SLIDING)


@dataclass(frozen=True)
class TensorNames:
    """The names of our modules in a family's checkpoints, where a tensor is `BODY.LAYERS.3.MODULE.weight`."""

    body: str
    layers: str
    ends: dict[str, str]
    """The modules of the body that are outside its layers."""
    in_layer: dict[str, str]
    """The modules of a layer. Projections that share a name are stacked in one tensor, in block order.

    A key with a dot is one parameter, and gives the whole name of its tensor within the layer.
    """
    transposed: bool = False
    """Whether a projection's weight is stored as [inputs, outputs]."""
    unused: tuple[str, ...] = ()
    """The last part of the name of each buffer that old checkpoints carry."""
    other_spellings: dict[str, str] = field(default_factory=dict)
    """Maps a prefix that some checkpoints have to the prefix of Transformers' module, which `body` uses."""
    as_published: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The names of a layer's parameters in published checkpoints, where Transformers' modules differ.

    With `{}` for an expert's number, each expert has these tensors, which stack to its part of the parameter.
    """

    def respelled(self, name: str, start: int = 0) -> str:
        """The name with the module's prefix. The prefix is looked for at the position `start`."""
        for other, own in self.other_spellings.items():
            if name.startswith(other, start):
                return name[:start] + own + name[start + len(other) :]
        return name


@dataclass(frozen=True)
class InVllm:
    """How vLLM serves a family."""

    config: Callable[[ModelShape], Settings]
    """Gives the family's keys of a config.json that describes the shape."""
    problem: Callable[[ModelShape], str | None]
    """Says why vLLM's code for the family cannot compute the shape, or gives None if it can."""
    mlp_module: str = "mlp"
    """vLLM's name for the module that Transformers calls `mlp`."""
    shares_kv_heads: bool = True
    """Whether tp may exceed the KV heads."""


@dataclass(frozen=True)
class Family:
    read_config: Callable[[Settings], ModelShape]
    """Reads a shape with Transformers' defaults. It refuses by name any setting that no shape expresses."""
    tensors: TensorNames
    language_model: str
    """The Transformers class that loads an export with an LM head."""
    classifier: str
    """The Transformers class that loads an export with a value or score head, or the name it would have."""
    vllm: InVllm | None = None
    """Without this, the family generates with the built-in engine only."""
    sliding_theta_key: str | None = None
    """A family with rotary settings per kind of layer names Transformers 4's key for the sliding base."""
    text_family: str | None = None
    """A wrapper names the family of its `text_config`. vLLM serves that model alone."""


_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_CONTEXT = "original_max_position_embeddings"
ROTATED_SHARE = "partial_rotary_factor"
IMAGE_POSITION_KEYS = ("mrope_section", "mrope_interleaved")
"""These rotary keys matter only for images. They hold under any scaling, and exports keep them."""
# For each kind of rotary scaling, the settings that it needs and those that it may have.
_ROTARY_SETTINGS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _CONTEXT), ()),
    "yarn": (("factor", _CONTEXT), ("attention_factor", "beta_fast", "beta_slow")),
}


def text_settings(settings: Settings) -> Settings:
    return settings.get(TEXT_CONFIG) or settings


def with_defaults(settings: Settings, defaults: Settings) -> Settings:
    """Gives a view and no copy, so that the launch can still tell which of the user's keys are read."""
    return cast(Settings, ChainMap(settings, defaults))


def require_settings(settings: Settings, supported: Settings) -> None:
    """Refuses a setting whose value differs from the only one that `supported` allows."""
    for key, value in supported.items():
        if settings.get(key) not in (None, {}, value):
            raise UserError(f"{key}={settings[key]} is not supported")


def read_activation(settings: Settings, key: str, default: str) -> str:
    name = settings.get(key, default)
    if name not in _ACTIVATIONS:
        raise UserError(f"{key}={name} is not supported; the choices are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def read_layer_kinds(
    settings: Settings, default: list[str], choices: tuple[str, ...] = LAYER_KINDS
) -> list[str]:
    kinds = settings.get("layer_types") or default
    if len(kinds) != len(default):
        raise UserError(f"layer_types has {len(kinds)} entries for {len(default)} layers")
    for kind in kinds:
        if kind not in choices:
            raise UserError(f"layer_types has {kind}; the choices are {', '.join(choices)}")
    if SLIDING in kinds and not settings.get("sliding_window"):
        raise UserError(f"layers of the kind {SLIDING} need a sliding_window")
    return kinds


def windows_of(settings: Settings, kinds: list[str]) -> list[int | None]:
    return [settings["sliding_window"] if kind == SLIDING else None for kind in kinds]


def full_in_every(period: int, depth: int, others: str = SLIDING) -> list[str]:
    """The kinds of layer of a model in which each run of other layers ends with one full layer."""
    return [others if (number + 1) % period else FULL for number in range(depth)]


def rotary_settings_per_kind(settings: Settings, sliding_theta_key: str) -> dict[str, Settings]:
    """For each kind of layer, the rotary keys of a config.json in which all layers are of that kind."""
    nested = settings.get("rope_parameters") or {}
    scaling = settings.get("rope_scaling") or {}
    # Transformers would silently leave out the scaling in both of these cases.
    if flat := sorted(nested.keys() - set(LAYER_KINDS)):
        raise UserError(f"rope_parameters.{flat[0]} must be under {FULL} or {SLIDING} in config.json")
    if "type" in scaling and "rope_type" not in scaling:
        raise UserError("rope_scaling.type must be spelled rope_type in config.json")
    full = {"rope_theta": settings.get("rope_theta")} | (nested.get(FULL) or {}) | scaling
    sliding = {"rope_theta": settings.get(sliding_theta_key)} | (nested.get(SLIDING) or {})
    return {FULL: {"rope_parameters": full}, SLIDING: {"rope_parameters": sliding}}


def read_rotary_per_kind(settings: Settings, sliding_theta_key: str) -> dict[str, Rotary]:
    require_settings(settings, {ROTATED_SHARE: 1.0})
    views = rotary_settings_per_kind(settings, sliding_theta_key)
    return {kind: read_rotary(view, settings["max_position_embeddings"]) for kind, view in views.items()}


def _rotary_settings(settings: Settings) -> tuple[str, str, Settings]:
    """The key that holds the rotary settings, the kind of scaling, and the scaling's parameters."""
    # Transformers 5 writes rope_parameters; 4 wrote rope_theta and rope_scaling.
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    given = {name: value for name, value in (settings.get(key) or {}).items() if value is not None}
    kind = given.pop("rope_type", given.pop("type", "default"))
    if kind not in _ROTARY_SETTINGS:
        raise UserError(
            f"{key} of type {kind} is not supported; the choices are {', '.join(_ROTARY_SETTINGS)}"
        )
    fixed = {"truncate": True} if kind == "yarn" else {}
    has_mscales = given.get("mscale") and given.get("mscale_all_dim")  # Transformers needs both
    if kind == "yarn" and has_mscales and "attention_factor" not in given:
        raise UserError(f"{key}.mscale with mscale_all_dim is not supported; give the attention_factor")
    for name, value in given.items():
        if isinstance(value, dict) or value != fixed.get(name, value):
            raise UserError(f"{key}.{name}={value} is not supported")
    return key, kind, {name: value for name, value in given.items() if name not in fixed}


def ignored_rotary_keys(settings: Settings) -> list[str]:
    """The rotary keys that neither we nor Transformers read for the configured kind of scaling."""
    _, kind, given = _rotary_settings(settings)
    needed, optional = _ROTARY_SETTINGS[kind]
    return [
        name
        for name in given
        if name not in ("rope_theta", ROTATED_SHARE, *IMAGE_POSITION_KEYS, *needed, *optional)
    ]


def read_rotary(settings: Settings, max_positions: int, default_share: float | None = None) -> Rotary:
    """Only a family with a `default_share` may rotate a part of each head."""
    key, kind, given = _rotary_settings(settings)
    share = given.get(ROTATED_SHARE) or settings.get(ROTATED_SHARE) or default_share or 1.0
    if default_share is None and share != 1:
        raise UserError(f"{ROTATED_SHARE}={share} is not supported")
    theta = float(given.get("rope_theta") or settings.get("rope_theta") or 10000.0)
    needed, optional = _ROTARY_SETTINGS[kind]
    if _CONTEXT in needed:
        given[_CONTEXT] = settings.get(_CONTEXT) or given.get(_CONTEXT, max_positions)
    for name in needed:
        if name not in given:
            raise UserError(f"{key} of type {kind} needs {name}")
    names = [*needed, *(name for name in optional if name in given)]
    return Rotary(theta, kind, tuple((name, float(given[name])) for name in names), float(share))
