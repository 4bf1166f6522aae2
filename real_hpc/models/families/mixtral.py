"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace

from real_hpc.models.blocks.experts import Experts
from real_hpc.models.families import llama, qwen3_moe
from real_hpc.models.family import Family, InVllm, Settings, with_defaults
from real_hpc.models.spec import ModelShape

_EXPERT = "block_sparse_moe.experts.{}"
_TENSORS = replace(
    qwen3_moe.TENSORS,
    as_published={
        "router.weight": ("block_sparse_moe.gate.weight",),
        "experts.gate_up": (f"{_EXPERT}.w1.weight", f"{_EXPERT}.w3.weight"),
        "experts.down": (f"{_EXPERT}.w2.weight",),
    },
)


def _read_config(settings: Settings) -> ModelShape:
    settings = with_defaults(settings, {"rope_theta": 1e6})
    windows = [settings.get("sliding_window") or None] * settings["num_hidden_layers"]
    shape = llama.read_decoder(settings, kv_heads=8, max_positions=131072, norm_eps=1e-5, windows=windows)
    count = qwen3_moe.read_expert_count(settings, "num_experts", 8)
    experts = Experts(
        shape.hidden, settings["intermediate_size"], count, settings.get("num_experts_per_tok", 2)
    )
    return qwen3_moe.with_experts(shape, experts)


def vllm_config(shape: ModelShape) -> Settings:
    return llama.vllm_config(shape) | {
        "num_local_experts": shape.experts.count,
        "num_experts_per_tok": shape.experts.top,
    }


_IN_VLLM = InVllm(vllm_config, qwen3_moe.vllm_experts_problem, mlp_module="block_sparse_moe")
FAMILY = Family(_read_config, _TENSORS, "MixtralForCausalLM", "MixtralForSequenceClassification", _IN_VLLM)
