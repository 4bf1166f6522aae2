"""OLMo 3: a norm after each branch and none before it, and norms over all of a token's queries and keys.

Three layers in four have a sliding window. A rotary scaling applies only to the others.
"""

from dataclasses import replace

from real_hpc.core.errors import UserError
from real_hpc.models.families import llama
from real_hpc.models.family import (
    SLIDING,
    Family,
    InVllm,
    Settings,
    full_in_every,
    read_layer_kinds,
    read_rotary_per_kind,
    windows_of,
    with_defaults,
)
from real_hpc.models.spec import ModelShape

_POST_NORMS = {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
_TENSORS = replace(llama.TENSORS, in_layer=llama.TENSORS.in_layer | _POST_NORMS)
_DEFAULTS: Settings = {
    "max_position_embeddings": 2048,
    "rope_theta": 5e5,
    "sliding_window": 4096,
    "pad_token_id": 1,
}


def _read_config(settings: Settings) -> ModelShape:
    settings = with_defaults(settings, _DEFAULTS)
    kinds = read_layer_kinds(settings, full_in_every(4, settings["num_hidden_layers"]))
    rotaries = read_rotary_per_kind(settings, "rope_theta")
    has_sliding_theta = "rope_theta" in ((settings.get("rope_parameters") or {}).get(SLIDING) or {})
    if SLIDING in kinds and not has_sliding_theta and settings["rope_theta"] != _DEFAULTS["rope_theta"]:
        raise UserError(
            f"Transformers 4 gives rope_theta={settings['rope_theta']} to sliding layers, and 5 does not; "
            f"state their base in rope_parameters.{SLIDING}.rope_theta"
        )
    bias = settings.get("attention_bias", False)
    shape = llama.read_decoder(
        settings,
        kv_heads=None,
        max_positions=settings["max_position_embeddings"],
        norm_eps=1e-5,
        windows=windows_of(settings, kinds),
        rotaries=[rotaries[kind] for kind in kinds],
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
    )
    layers = tuple(
        replace(
            layer,
            mixer_norm=None,
            mixer=replace(layer.attention, pools_heads=True),
            mlp_norm=None,
            post_norm=shape.final_norm,
        )
        for layer in shape.layers
    )
    return replace(shape, layers=layers)


def _vllm_config(shape: ModelShape) -> Settings:
    config = llama.vllm_config(shape) | llama.vllm_layer_kinds(shape) | llama.vllm_rotary_per_kind(shape)
    return config | {"pad_token_id": None}


FAMILY = Family(
    _read_config,
    _TENSORS,
    "Olmo3ForCausalLM",
    "Olmo3ForSequenceClassification",
    # vLLM's norm over all keys would count a shared head once for each of its ranks.
    InVllm(_vllm_config, llama.vllm_mlp_problem, shares_kv_heads=False),
    sliding_theta_key="rope_theta",
)
