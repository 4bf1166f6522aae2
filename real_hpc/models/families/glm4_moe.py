"""GLM-4.5: dense layers and then experts, with a shared expert. Its extra prediction layers pass through."""

from dataclasses import replace

from real_hpc.core.errors import UserError
from real_hpc.models.blocks.experts import Experts, Router
from real_hpc.models.families import qwen3_moe
from real_hpc.models.families.llama import read_decoder, vllm_config
from real_hpc.models.family import ROTATED_SHARE, Family, InVllm, Settings, read_rotary
from real_hpc.models.spec import ModelShape

_MAX_POSITIONS = 131072
_TENSORS = replace(
    qwen3_moe.TENSORS,
    in_layer=qwen3_moe.TENSORS.in_layer
    | {
        "router.bias": "mlp.gate.e_score_correction_bias",
        "shared_gate": "mlp.shared_experts.gate_proj",
        "shared_up": "mlp.shared_experts.up_proj",
        "shared_down": "mlp.shared_experts.down_proj",
    },
)


def _read_experts(settings: Settings) -> Experts:
    router = Router(
        normalises=settings.get("norm_topk_prob", True),
        sigmoid=True,
        scale=settings.get("routed_scaling_factor", 1.0),
        groups=settings.get("n_group", 1),
        top_groups=settings.get("topk_group", 1),
    )
    count = qwen3_moe.read_expert_count(settings, "n_routed_experts", 128)
    if count % router.groups or count < 2 * router.groups:
        raise UserError(f"n_group={router.groups} must divide the {count} experts into groups of two or more")
    width = settings.get("moe_intermediate_size", 1408)
    shared_width = width * settings.get("n_shared_experts", 1)
    top = settings.get("num_experts_per_tok", 8)
    return Experts(settings["hidden_size"], width, count, top, router, shared_width)


def _read_config(settings: Settings) -> ModelShape:
    depth = settings["num_hidden_layers"]
    rotary = read_rotary(settings, settings.get("max_position_embeddings", _MAX_POSITIONS), default_share=0.5)
    shape = read_decoder(
        settings,
        kv_heads=8,
        max_positions=_MAX_POSITIONS,
        norm_eps=1e-5,
        rotaries=[rotary] * depth,
        qkv_bias=settings.get("attention_bias", False),
        qk_norm=settings.get("use_qk_norm", False),
    )
    extra_layers = settings.get("num_nextn_predict_layers", settings.get("num_mtp_layers", 1))
    extra = tuple(f"model.layers.{depth + number}." for number in range(extra_layers or 0))
    dense_layers = range(settings.get("first_k_dense_replace", 1))
    return qwen3_moe.with_experts(replace(shape, passed_through=extra), _read_experts(settings), dense_layers)


def _vllm_config(shape: ModelShape) -> Settings:
    [attention] = shape.attentions
    experts = shape.experts
    return vllm_config(shape) | {
        ROTATED_SHARE: shape.rotaries[0].share,
        "attention_bias": attention.qkv_bias,
        "use_qk_norm": attention.qk_norm is not None,
        "first_k_dense_replace": min(shape.expert_layers),
        "n_routed_experts": experts.count,
        "num_experts_per_tok": experts.top,
        "moe_intermediate_size": experts.width,
        "n_shared_experts": experts.shared_width // experts.width,
        "norm_topk_prob": experts.router.normalises,
        "routed_scaling_factor": experts.router.scale,
        "n_group": experts.router.groups,
        "topk_group": experts.router.top_groups,
    }


def _vllm_problem(shape: ModelShape) -> str | None:
    if problem := qwen3_moe.vllm_experts_problem(shape):
        return problem
    if shape.tied:
        return "vLLM does not tie GLM's head to its embedding"
    return None if shape.experts.shared else "vLLM needs a shared expert for GLM"


FAMILY = Family(
    _read_config,
    _TENSORS,
    "Glm4MoeForCausalLM",
    "Glm4MoeForSequenceClassification",
    InVllm(_vllm_config, _vllm_problem),
)
