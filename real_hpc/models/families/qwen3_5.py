"""Qwen3.5 with its vision tower. We train the text model, and the tower passes through to exports."""

from dataclasses import replace

from real_hpc.models.families import family_named
from real_hpc.models.family import TEXT_CONFIG, Family, Settings, require_settings, with_defaults
from real_hpc.models.spec import ModelShape

_BODY = "model.language_model"
_OTHER_SPELLINGS = {"model.layers.": f"{_BODY}.layers."}
"""An adapter has these names if it was trained on the text model alone."""


def wrapper_of(text_family: str, language_model: str, classifier: str) -> Family:
    inner = family_named(text_family)

    def read_config(settings: Settings) -> ModelShape:
        text = with_defaults(settings.get(TEXT_CONFIG) or {}, {"model_type": text_family})
        require_settings(text, {"model_type": text_family})
        shape = inner.read_config(text)
        tied = bool(settings.get("tie_word_embeddings", shape.tied))
        return replace(shape, family=settings["model_type"], tied=tied)

    tensors = replace(inner.tensors, body=_BODY, other_spellings=_OTHER_SPELLINGS)
    return replace(
        inner,
        read_config=read_config,
        tensors=tensors,
        language_model=language_model,
        classifier=classifier,
        text_family=text_family,
    )


FAMILY = wrapper_of("qwen3_5_text", "Qwen3_5ForConditionalGeneration", "Qwen3_5ForSequenceClassification")
