"""Gemma 3 with its vision tower. We train the text model, and the tower passes through to exports."""

from dataclasses import replace

from real_hpc.models.families import gemma3_text
from real_hpc.models.family import TEXT_CONFIG, Family, Settings, require_settings, with_defaults
from real_hpc.models.spec import ModelShape

_TEXT_FAMILY = "gemma3_text"
_TENSORS = replace(
    gemma3_text.TENSORS,
    body="model.language_model",
    other_spellings={"language_model.model.": "model.language_model.", "language_model.lm_head.": "lm_head."},
)
_VISION = ("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector.")


def _read_config(settings: Settings) -> ModelShape:
    text = with_defaults(settings.get(TEXT_CONFIG) or {}, {"model_type": _TEXT_FAMILY})
    require_settings(text, {"model_type": _TEXT_FAMILY})
    shape = gemma3_text.read_config(text)
    tied = bool(settings.get("tie_word_embeddings", True))
    return replace(shape, family="gemma3", tied=tied, passed_through=_VISION)


FAMILY = Family(
    _read_config,
    _TENSORS,
    "Gemma3ForConditionalGeneration",
    "Gemma3ForSequenceClassification",
    gemma3_text.IN_VLLM,
    sliding_theta_key=gemma3_text.FAMILY.sliding_theta_key,
    text_family=_TEXT_FAMILY,
)
