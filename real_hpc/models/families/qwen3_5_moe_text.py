"""Qwen3.5's text model with experts in every layer, and a shared expert behind a gate."""

from dataclasses import replace

from real_hpc.models.blocks.experts import Experts
from real_hpc.models.families import qwen3_5_text, qwen3_moe
from real_hpc.models.family import Family, InVllm, Settings, require_settings, with_defaults
from real_hpc.models.spec import ModelShape

_SHARED_EXPERT = {
    "shared_gate": "mlp.shared_expert.gate_proj",
    "shared_up": "mlp.shared_expert.up_proj",
    "shared_down": "mlp.shared_expert.down_proj",
    "shared_switch": "mlp.shared_expert_gate",
}
_TENSORS = replace(
    qwen3_5_text.TENSORS,
    in_layer=qwen3_5_text.TENSORS.in_layer | qwen3_moe.TENSORS.in_layer | _SHARED_EXPERT,
    as_published=qwen3_moe.TENSORS.as_published,
)
_DEFAULTS: Settings = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def _read_config(settings: Settings) -> ModelShape:
    # Transformers ignores other values of these, and vLLM does not.
    require_settings(settings, {"norm_topk_prob": True, "mlp_only_layers": []})
    settings = with_defaults(settings, _DEFAULTS)
    shape = qwen3_5_text.read_config(settings)
    experts = Experts(
        shape.hidden,
        settings["moe_intermediate_size"],
        settings["num_experts"],
        settings["num_experts_per_tok"],
        shared_width=settings["shared_expert_intermediate_size"],
        switches_shared=True,
    )
    return qwen3_moe.with_experts(shape, experts)


def _vllm_config(shape: ModelShape) -> Settings:
    return qwen3_5_text.vllm_config(shape) | {
        "num_experts": shape.experts.count,
        "num_experts_per_tok": shape.experts.top,
        "moe_intermediate_size": shape.experts.width,
        "shared_expert_intermediate_size": shape.experts.shared_width,
    }


FAMILY = Family(
    _read_config,
    _TENSORS,
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeTextForSequenceClassification",
    InVllm(_vllm_config, qwen3_5_text.vllm_problem),
)
