"""Granite MoE: Llama with experts, and factors on the embedding, attention, branches and logits."""

from dataclasses import replace

from real_hpc.models.blocks.experts import Experts
from real_hpc.models.families import llama, mixtral
from real_hpc.models.families.qwen3_moe import vllm_experts_problem, with_experts
from real_hpc.models.family import Family, InVllm, Settings
from real_hpc.models.spec import ModelShape

_TENSORS = replace(
    llama.TENSORS,
    in_layer=llama.TENSORS.in_layer
    | {
        "router": "block_sparse_moe.router",
        "experts.gate_up": "block_sparse_moe.experts.gate_up_proj",
        "experts.down": "block_sparse_moe.experts.down_proj",
    },
    as_published={
        "router.weight": ("block_sparse_moe.router.layer.weight",),
        "experts.gate_up": ("block_sparse_moe.input_linear.weight",),
        "experts.down": ("block_sparse_moe.output_linear.weight",),
    },
)


def _read_config(settings: Settings) -> ModelShape:
    bias = settings.get("attention_bias", False)
    shape = llama.read_decoder(settings, kv_heads=None, max_positions=2048, qkv_bias=bias, out_bias=bias)
    first = shape.layers[0]
    query_gain = settings.get("attention_multiplier", 1.0) * first.attention.head_dim**0.5
    layer = replace(
        first,
        mixer=replace(first.attention, query_gain=query_gain),
        branch_scale=settings.get("residual_multiplier", 1.0),
    )
    shape = replace(
        shape,
        layers=(layer,) * shape.depth,
        embedding_scale=settings.get("embedding_multiplier", 1.0),
        logit_divisor=settings.get("logits_scaling", 1.0),
    )
    count = settings.get("num_local_experts", 8)
    experts = Experts(
        shape.hidden, settings["intermediate_size"], count, settings.get("num_experts_per_tok", 2)
    )
    return with_experts(shape, experts)


def _vllm_config(shape: ModelShape) -> Settings:
    layer = shape.layers[0]
    return mixtral.vllm_config(shape) | {
        "attention_multiplier": layer.attention.query_gain * layer.attention.head_dim**-0.5,
        "residual_multiplier": layer.branch_scale,
        "embedding_multiplier": shape.embedding_scale,
        "logits_scaling": shape.logit_divisor,
    }


def _vllm_problem(shape: ModelShape) -> str | None:
    [attention] = shape.attentions
    if attention.heads * attention.head_dim != shape.hidden:
        return "vLLM takes no head_dim but hidden_size / num_attention_heads for Granite"
    return vllm_experts_problem(shape)


FAMILY = Family(
    _read_config,
    _TENSORS,
    "GraniteMoeForCausalLM",
    "GraniteMoeForSequenceClassification",
    InVllm(_vllm_config, _vllm_problem),
)
