"""Qwen3-MoE: Qwen3 with experts in all or some of its layers. The other families with experts build on it."""

from collections.abc import Container
from dataclasses import replace

from real_hpc.core.errors import UserError
from real_hpc.models.blocks.experts import Experts, Router
from real_hpc.models.families import llama
from real_hpc.models.family import Family, InVllm, Settings, with_defaults
from real_hpc.models.spec import ModelShape

TENSORS = replace(
    llama.TENSORS,
    in_layer=llama.TENSORS.in_layer
    | {
        "router": "mlp.gate",
        "experts.gate_up": "mlp.experts.gate_up_proj",
        "experts.down": "mlp.experts.down_proj",
    },
    as_published={
        "experts.gate_up": ("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"),
        "experts.down": ("mlp.experts.{}.down_proj.weight",),
    },
)


def read_expert_count(settings: Settings, key: str, default: int) -> int:
    """Transformers reads both the family's own key and `num_local_experts`, and may write either."""
    counts = {settings[name] for name in (key, "num_local_experts") if settings.get(name) is not None}
    if len(counts) > 1:
        raise UserError(f"{key} and num_local_experts differ; set both")
    return counts.pop() if counts else default


def with_experts(shape: ModelShape, experts: Experts, dense_layers: Container[int] = ()) -> ModelShape:
    """Puts the experts in the place of the layers' MLPs."""
    if not 0 < experts.top <= experts.count:
        raise UserError(f"num_experts_per_tok={experts.top} does not fit {experts.count} experts")
    layers = []
    for number, layer in enumerate(shape.layers):
        if not layer.mlp.is_swiglu:
            raise UserError("a model with experts must have hidden_act=silu")
        layers.append(layer if number in dense_layers else replace(layer, mlp=experts))
    return replace(shape, layers=tuple(layers))


def _read_config(settings: Settings) -> ModelShape:
    settings = with_defaults(settings, {"intermediate_size": 6144})
    depth = settings["num_hidden_layers"]
    bias = settings.get("attention_bias", False)
    window = settings.get("sliding_window", 4096) if settings.get("use_sliding_window") else None
    shape = llama.read_decoder(
        settings,
        kv_heads=4,
        max_positions=32768,
        windows=[window] * depth,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
    )
    experts = Experts(
        shape.hidden,
        settings.get("moe_intermediate_size", 768),
        read_expert_count(settings, "num_experts", 128),
        settings.get("num_experts_per_tok", 8),
        Router(normalises=settings.get("norm_topk_prob", False)),
    )
    step = settings.get("decoder_sparse_step", 1)
    listed = settings.get("mlp_only_layers") or []
    if not isinstance(listed, list):
        raise UserError(f"mlp_only_layers must be a list of layers' numbers, not {listed!r}")
    return with_experts(
        shape, experts, [each for each in range(depth) if (each + 1) % step or each in listed]
    )


def vllm_experts_problem(shape: ModelShape) -> str | None:
    """What rules out vLLM for any family with experts."""
    if not shape.has_experts:
        return f"vLLM needs a layer with experts for model_type={shape.family}"
    return llama.vllm_bias_problem(shape)


def _vllm_config(shape: ModelShape) -> Settings:
    experts = shape.experts
    config = llama.vllm_config(shape)
    return config | {
        "use_sliding_window": bool(config["sliding_window"]),
        "num_experts": experts.count,
        "num_experts_per_tok": experts.top,
        "moe_intermediate_size": experts.width,
        "norm_topk_prob": experts.router.normalises,
        "mlp_only_layers": [number for number in range(shape.depth) if number not in shape.expert_layers],
    }


FAMILY = Family(
    _read_config,
    TENSORS,
    "Qwen3MoeForCausalLM",
    "Qwen3MoeForSequenceClassification",
    InVllm(_vllm_config, vllm_experts_problem),
)
