"""GPT-2: learned positions, LayerNorm, an MLP without a gate, and biases everywhere."""

from real_hpc.models.blocks.attention import Attention
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.blocks.mlp import Mlp
from real_hpc.models.blocks.norm import Norm
from real_hpc.models.family import Family, InVllm, Settings, TensorNames, read_activation, require_settings
from real_hpc.models.spec import ModelShape

_TENSORS = TensorNames(
    body="transformer",
    layers="h",
    ends={"embedding": "wte", "positions": "wpe", "norm": "ln_f"},
    in_layer={
        "attention_norm": "ln_1",
        **dict.fromkeys(("q", "k", "v"), "attn.c_attn"),
        "out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    transposed=True,
    unused=(".attn.bias", ".attn.masked_bias"),
)
_SUPPORTED_VALUES: Settings = {
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "pruned_heads": {},
}


def _read_config(settings: Settings) -> ModelShape:
    require_settings(settings, _SUPPORTED_VALUES)
    hidden = settings["n_embd"]
    heads = settings["n_head"]
    norm = Norm(hidden, settings.get("layer_norm_epsilon", 1e-5), layer_norm=True)
    mixer = Attention(hidden, heads, heads, hidden // heads, rotary=None, qkv_bias=True, out_bias=True)
    activation = read_activation(settings, "activation_function", "gelu_new")
    mlp = Mlp(hidden, settings.get("n_inner") or 4 * hidden, activation, gated=False, bias=True)
    return ModelShape(
        family="gpt2",
        layers=(LayerSpec(norm, mixer, norm, mlp),) * settings["n_layer"],
        final_norm=norm,
        vocab=settings["vocab_size"],
        max_positions=settings.get("n_positions", 1024),
        learned_positions=True,
        tied=settings.get("tie_word_embeddings", True),
    )


def _vllm_config(shape: ModelShape) -> Settings:
    [layer] = shape.distinct_layers
    return {
        "n_layer": shape.depth,
        "n_embd": shape.hidden,
        "n_inner": layer.mlp.width,
        "n_head": layer.attention.heads,
        "n_positions": shape.max_positions,
        "layer_norm_epsilon": shape.final_norm.eps,
        "activation_function": "gelu_new" if layer.mlp.activation == "gelu_tanh" else layer.mlp.activation,
    }


def _vllm_problem(shape: ModelShape) -> str | None:
    return "vLLM has no LoRA for GPT-2" if shape.lora else None


_IN_VLLM = InVllm(_vllm_config, _vllm_problem)
FAMILY = Family(_read_config, _TENSORS, "GPT2LMHeadModel", "GPT2ForSequenceClassification", _IN_VLLM)
