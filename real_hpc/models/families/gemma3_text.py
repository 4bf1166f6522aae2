"""Gemma 3's text model: norms on both sides of each branch, gains of 1 + weight, and a scaled embedding.

Five layers in six have a sliding window, and a rotary base of their own.
"""

from dataclasses import replace

from real_hpc.models.families import llama
from real_hpc.models.family import (
    Family,
    InVllm,
    Settings,
    full_in_every,
    read_layer_kinds,
    read_rotary_per_kind,
    require_settings,
    windows_of,
    with_defaults,
)
from real_hpc.models.spec import ModelShape

_NORMS = {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
TENSORS = replace(llama.TENSORS, in_layer=llama.TENSORS.in_layer | _NORMS)
_SLIDING_THETA_KEY = "rope_local_base_freq"
# The published configs leave out even the sizes that have these values.
_DEFAULTS: Settings = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    _SLIDING_THETA_KEY: 1e4,
}
_SUPPORTED_VALUES: Settings = {
    "final_logit_softcapping": None,
    "attn_logit_softcapping": None,
    "use_bidirectional_attention": False,
}


def read_config(settings: Settings) -> ModelShape:
    require_settings(settings, _SUPPORTED_VALUES)
    settings = with_defaults(settings, _DEFAULTS)
    by_pattern = full_in_every(settings["sliding_window_pattern"], settings["num_hidden_layers"])
    kinds = read_layer_kinds(settings, by_pattern)
    rotaries = read_rotary_per_kind(settings, _SLIDING_THETA_KEY)
    bias = settings.get("attention_bias", False)
    shape = llama.read_decoder(
        settings,
        kv_heads=4,
        max_positions=settings["max_position_embeddings"],
        head_dim=256,
        windows=windows_of(settings, kinds),
        rotaries=[rotaries[kind] for kind in kinds],
        activation_key="hidden_activation",
        qkv_bias=bias,
        out_bias=bias,
    )
    norm = replace(shape.final_norm, zero_centered=True)
    head_dim = shape.layers[0].attention.head_dim
    qk_norm = replace(norm, width=head_dim)
    query_gain = (head_dim / settings["query_pre_attn_scalar"]) ** 0.5
    layers = tuple(
        replace(
            layer,
            mixer_norm=norm,
            mixer=replace(layer.attention, qk_norm=qk_norm, query_gain=query_gain),
            mlp_norm=norm,
            post_norm=norm,
        )
        for layer in shape.layers
    )
    return replace(shape, layers=layers, final_norm=norm, embedding_scale=shape.hidden**0.5)


def _vllm_config(shape: ModelShape) -> Settings:
    config = llama.vllm_config(shape) | llama.vllm_layer_kinds(shape) | llama.vllm_rotary_per_kind(shape)
    activation = config.pop("hidden_act")
    mixer = shape.layers[0].attention
    return config | {
        "hidden_activation": "gelu_pytorch_tanh" if activation == "gelu_tanh" else activation,
        "query_pre_attn_scalar": round(mixer.head_dim / mixer.query_gain**2),
    }


def _vllm_problem(shape: ModelShape) -> str | None:
    layer = shape.layers[0]
    if layer.mlp.activation == "relu":
        return "vLLM has no gated MLP with relu"
    scalar = layer.attention.head_dim / layer.attention.query_gain**2
    return None if abs(scalar - round(scalar)) < 1e-6 else "vLLM needs a whole query_pre_attn_scalar"


IN_VLLM = InVllm(_vllm_config, _vllm_problem)
FAMILY = Family(
    read_config,
    TENSORS,
    "Gemma3ForCausalLM",
    "Gemma3TextForSequenceClassification",
    IN_VLLM,
    sliding_theta_key=_SLIDING_THETA_KEY,
)
