"""GLM-4.5: dense layers and then experts, with a shared expert. Its extra prediction layers pass through."""

from dataclasses import replace

from real_hpc.core.errors import UserError
from real_hpc.models.blocks.experts import Experts, Router
from real_hpc.models.families import qwen3_moe
from real_hpc.models.families.llama import read_decoder
from real_hpc.models.family import Family, Settings, read_rotary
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
    extra = tuple(f"model.layers.{depth + number}." for number in range(extra_layers))
    dense_layers = range(settings.get("first_k_dense_replace", 1))
    return qwen3_moe.with_experts(replace(shape, passed_through=extra), _read_experts(settings), dense_layers)


FAMILY = Family(_read_config, _TENSORS, "Glm4MoeForCausalLM", "Glm4MoeForSequenceClassification")
