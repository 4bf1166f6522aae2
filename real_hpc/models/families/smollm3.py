"""SmolLM3: Llama without rotary positions in every fourth layer."""

from real_hpc.core.errors import UserError
from real_hpc.models.families import llama
from real_hpc.models.family import (
    FULL,
    SLIDING,
    Family,
    InVllm,
    Settings,
    read_layer_kinds,
    read_rotary,
    windows_of,
    with_defaults,
)
from real_hpc.models.spec import ModelShape

_DEFAULTS: Settings = {
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "pad_token_id": 128004,
    "tie_word_embeddings": True,
}


def _read_has_rotary(settings: Settings) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has rotary positions."""
    depth = settings["num_hidden_layers"]
    listed = settings.get("no_rope_layers")
    if listed is None:
        return [(number + 1) % settings["no_rope_layer_interval"] > 0 for number in range(depth)]
    if len(listed) < depth:
        raise UserError(f"no_rope_layers has {len(listed)} entries for {depth} layers")
    return [bool(entry) for entry in listed[:depth]]


def _read_config(settings: Settings) -> ModelShape:
    settings = with_defaults(settings, _DEFAULTS)
    has_rotary = _read_has_rotary(settings)
    slides = settings.get("use_sliding_window") and settings.get("sliding_window")
    kinds = read_layer_kinds(
        settings, [SLIDING if slides and not rotates else FULL for rotates in has_rotary]
    )
    if SLIDING in kinds and not slides:  # Transformers' attention kernels then disagree with each other
        raise UserError(f"layer_types has {SLIDING}, which needs use_sliding_window")
    max_positions = settings["max_position_embeddings"]
    rotary = read_rotary(settings, max_positions)
    bias = settings.get("attention_bias", False)
    return llama.read_decoder(
        settings,
        kv_heads=4,
        max_positions=max_positions,
        windows=windows_of(settings, kinds),
        rotaries=[rotary if rotates else None for rotates in has_rotary],
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=settings.get("mlp_bias", False),
    )


def _vllm_config(shape: ModelShape) -> Settings:
    config = llama.vllm_config(shape) | llama.vllm_layer_kinds(shape)
    return config | {
        "use_sliding_window": config["sliding_window"] is not None,
        "no_rope_layers": [int(layer.attention.rotary is not None) for layer in shape.layers],
        "pad_token_id": None,
    }


_IN_VLLM = InVllm(_vllm_config, llama.vllm_mlp_problem)
FAMILY = Family(
    _read_config, llama.TENSORS, "SmolLM3ForCausalLM", "SmolLM3ForSequenceClassification", _IN_VLLM
)
