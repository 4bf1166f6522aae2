"""Llama 1 to 3. Most other families differ little from it, and build on this file."""

from collections.abc import Sequence

from real_hpc.models.blocks.attention import Attention, Rotary
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.blocks.mlp import Mlp
from real_hpc.models.blocks.norm import Norm
from real_hpc.models.family import (
    FULL,
    LAYER_KINDS,
    ROTATED_SHARE,
    SLIDING,
    Family,
    InVllm,
    Settings,
    TensorNames,
    read_activation,
    read_rotary,
)
from real_hpc.models.spec import ModelShape

TENSORS = TensorNames(
    body="model",
    layers="layers",
    ends={"embedding": "embed_tokens", "norm": "norm"},
    in_layer={
        "attention_norm": "input_layernorm",
        "q": "self_attn.q_proj",
        "k": "self_attn.k_proj",
        "v": "self_attn.v_proj",
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    },
    unused=("rotary_emb.inv_freq",),
)


def read_decoder(
    settings: Settings,
    *,
    kv_heads: int | None,
    max_positions: int,
    head_dim: int | None = None,
    norm_eps: float = 1e-6,
    windows: Sequence[int | None] = (),
    rotaries: Sequence[Rotary | None] = (),
    activation_key: str = "hidden_act",
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
) -> ModelShape:
    """The arguments up to `norm_eps` are the family's defaults. The next two have an entry per layer."""
    depth = settings["num_hidden_layers"]
    hidden = settings["hidden_size"]
    heads = settings["num_attention_heads"]
    kv_heads = settings.get("num_key_value_heads", kv_heads) or heads
    head_dim = settings.get("head_dim", head_dim) or hidden // heads
    max_positions = settings.get("max_position_embeddings", max_positions)
    rotaries = rotaries or [read_rotary(settings, max_positions)] * depth
    norm = Norm(hidden, settings.get("rms_norm_eps", norm_eps))
    head_norm = Norm(head_dim, norm.eps) if qk_norm else None
    activation = read_activation(settings, activation_key, "silu")
    mlp = Mlp(hidden, settings["intermediate_size"], activation, bias=mlp_bias)
    mixers = (
        Attention(hidden, heads, kv_heads, head_dim, rotary, window, qkv_bias, out_bias, head_norm)
        for rotary, window in zip(rotaries, windows or [None] * depth)
    )
    vocab = settings["vocab_size"]
    pad = settings.get("pad_token_id")
    return ModelShape(
        family=settings["model_type"],
        layers=tuple(LayerSpec(norm, mixer, norm, mlp) for mixer in mixers),
        final_norm=norm,
        vocab=vocab,
        max_positions=max_positions,
        tied=settings.get("tie_word_embeddings", False),
        padding_row=pad % vocab if pad is not None and pad < 0 else pad,
    )


def _read_config(settings: Settings) -> ModelShape:
    bias = settings.get("attention_bias", False)
    mlp_bias = settings.get("mlp_bias", False)
    return read_decoder(
        settings, kv_heads=None, max_positions=2048, qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias
    )


def vllm_mlp_problem(shape: ModelShape) -> str | None:
    for layer in shape.distinct_layers:
        if not layer.mlp.is_swiglu:
            return f"vLLM has no gated MLP with {layer.mlp.activation}"
    return None


def vllm_bias_problem(shape: ModelShape) -> str | None:
    """For the families whose output projection has no bias in vLLM."""
    if any(attention.out_bias for attention in shape.attentions):
        return f"vLLM would leave out attention_bias for model_type={shape.family}"
    return None


def vllm_problem(shape: ModelShape) -> str | None:
    if problem := vllm_mlp_problem(shape):
        return problem
    if len({layer.attention.window for layer in shape.distinct_layers}) > 1:
        return "vLLM cannot serve this family with a sliding window in only some layers"
    return None


def _rope_parameters(rotary: Rotary) -> Settings:
    scaling = {name: int(value) if name.startswith("original") else value for name, value in rotary.settings}
    if rotary.share != 1:
        scaling[ROTATED_SHARE] = rotary.share
    return {"rope_type": rotary.kind, "rope_theta": rotary.theta, **scaling}


def vllm_config(shape: ModelShape) -> Settings:
    """Describes a model whose attention layers are all alike, as are its dense MLPs."""
    attention = shape.attentions[0]
    dense = (layer.mlp for layer in shape.layers if isinstance(layer.mlp, Mlp))
    mlp = next(dense, Mlp(shape.hidden, shape.layers[0].mlp.width))
    return {
        "num_hidden_layers": shape.depth,
        "hidden_size": shape.hidden,
        "intermediate_size": mlp.width,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "max_position_embeddings": shape.max_positions,
        "rope_parameters": _rope_parameters(next(iter(shape.rotaries), Rotary())),
        "rms_norm_eps": shape.final_norm.eps,
        "hidden_act": mlp.activation,
        "attention_bias": attention.out_bias,
        "mlp_bias": mlp.bias,
        "sliding_window": attention.window,
    }


def vllm_layer_kinds(shape: ModelShape) -> Settings:
    """The keys that say which layers have a sliding window."""
    windows = [layer.attention.window for layer in shape.layers]
    return {
        "layer_types": [SLIDING if window else FULL for window in windows],
        "sliding_window": next(filter(None, windows), None),
    }


def vllm_rotary_per_kind(shape: ModelShape) -> Settings:
    rotaries = {
        SLIDING if each.attention.window else FULL: each.attention.rotary for each in shape.distinct_layers
    }
    return {
        "rope_parameters": {kind: _rope_parameters(rotaries.get(kind) or Rotary()) for kind in LAYER_KINDS}
    }


IN_VLLM = InVllm(vllm_config, vllm_problem)
FAMILY = Family(_read_config, TENSORS, "LlamaForCausalLM", "LlamaForSequenceClassification", IN_VLLM)
