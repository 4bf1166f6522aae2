"""Qwen3.5 with experts, and with its vision tower, which passes through to exports."""

from real_hpc.models.families.qwen3_5 import wrapper_of

FAMILY = wrapper_of(
    "qwen3_5_moe_text", "Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForSequenceClassification"
)
