"""Qwen3.5's and Qwen3.6's text model: a gated delta net in three layers of four, and else gated attention.

Its norms have gains of 1 + weight, and it rotates a quarter of each attention head.
"""

from dataclasses import replace

from real_hpc.core.errors import UserError
from real_hpc.models.blocks.delta_net import DeltaNet
from real_hpc.models.families import llama
from real_hpc.models.family import (
    FULL,
    ROTATED_SHARE,
    Family,
    InVllm,
    Settings,
    full_in_every,
    read_activation,
    read_layer_kinds,
    read_rotary,
    require_settings,
    with_defaults,
)
from real_hpc.models.spec import ModelShape

LINEAR = "linear_attention"
_DELTA_NET = {
    **dict.fromkeys(("delta_q", "delta_k", "delta_v"), "linear_attn.in_proj_qkv"),
    "delta_gate": "linear_attn.in_proj_z",
    "delta_beta": "linear_attn.in_proj_b",
    "delta_step": "linear_attn.in_proj_a",
    "delta_out": "linear_attn.out_proj",
    **dict.fromkeys(("delta_q_filter", "delta_k_filter", "delta_v_filter"), "linear_attn.conv1d"),
    "decay": "linear_attn",
    "delta_norm": "linear_attn.norm",
}
TENSORS = replace(
    llama.TENSORS,
    in_layer=llama.TENSORS.in_layer | _DELTA_NET,
    # Transformers keeps a wrapper's names when it saves only the text model.
    other_spellings={"model.language_model.": "model."},
)
_PASSED_THROUGH = ("model.visual.", "mtp.")
"""The vision tower, and a head that predicts further tokens."""
_DEFAULTS: Settings = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def _read_delta_net(settings: Settings, norm_eps: float) -> DeltaNet:
    key_heads = settings["linear_num_key_heads"]
    value_heads = settings["linear_num_value_heads"]
    if value_heads % key_heads:
        raise UserError(
            f"linear_num_value_heads={value_heads} is no multiple of linear_num_key_heads={key_heads}"
        )
    # The convolution has the MLP's activation.
    if read_activation(settings, "hidden_act", "silu") != "silu":
        raise UserError(f"hidden_act={settings['hidden_act']} is not supported with a delta net")
    return DeltaNet(
        settings["hidden_size"],
        key_heads,
        value_heads,
        settings["linear_key_head_dim"],
        settings["linear_value_head_dim"],
        settings["linear_conv_kernel_dim"],
        norm_eps,
    )


def read_config(settings: Settings) -> ModelShape:
    # Transformers ignores other values of these, and vLLM does not.
    require_settings(settings, {"attn_output_gate": True})
    if settings.get("output_gate_type") != "silu":
        require_settings(settings, {"output_gate_type": "swish"})
    settings = with_defaults(settings, _DEFAULTS)
    depth = settings["num_hidden_layers"]
    by_interval = full_in_every(settings.get("full_attention_interval", 4), depth, LINEAR)
    kinds = read_layer_kinds(settings, by_interval, (FULL, LINEAR))
    max_positions = settings["max_position_embeddings"]
    bias = settings.get("attention_bias", False)
    shape = llama.read_decoder(
        settings,
        kv_heads=None,
        max_positions=max_positions,
        head_dim=256,
        rotaries=[read_rotary(settings, max_positions, default_share=0.25)] * depth,
        qkv_bias=bias,
        out_bias=bias,
    )
    norm = replace(shape.final_norm, zero_centered=True)
    [attention] = shape.attentions
    mixers = {
        FULL: replace(attention, qk_norm=replace(norm, width=attention.head_dim), gated=True),
        LINEAR: _read_delta_net(settings, norm.eps),
    }
    layers = tuple(
        replace(layer, mixer_norm=norm, mixer=mixers[kind], mlp_norm=norm)
        for layer, kind in zip(shape.layers, kinds)
    )
    return replace(shape, layers=layers, final_norm=norm, passed_through=_PASSED_THROUGH)


def vllm_config(shape: ModelShape) -> Settings:
    [delta_net] = {layer.mixer for layer in shape.distinct_layers if isinstance(layer.mixer, DeltaNet)}
    return llama.vllm_config(shape) | {
        ROTATED_SHARE: shape.rotaries[0].share,
        "layer_types": [LINEAR if layer.mixer == delta_net else FULL for layer in shape.layers],
        "linear_num_key_heads": delta_net.key_heads,
        "linear_num_value_heads": delta_net.value_heads,
        "linear_key_head_dim": delta_net.key_dim,
        "linear_value_head_dim": delta_net.value_dim,
        "linear_conv_kernel_dim": delta_net.taps,
    }


def vllm_problem(shape: ModelShape) -> str | None:
    """With another mix of layers, vLLM would pad its tables of pages in ways that no plan prices."""
    recurrent = sum(isinstance(layer.mixer, DeltaNet) for layer in shape.layers)
    attending = shape.depth - recurrent
    if not attending or (recurrent != attending and recurrent < 1.5 * attending):
        return (
            f"the model has {attending} layers with attention and {recurrent} with a delta net, and vLLM's "
            "cache needs some of the first, and as many or at least 1.5 times as many of the second"
        )
    return llama.vllm_bias_problem(shape)


FAMILY = Family(
    read_config,
    TENSORS,
    "Qwen3_5ForCausalLM",
    "Qwen3_5TextForSequenceClassification",
    InVllm(vllm_config, vllm_problem),
)
