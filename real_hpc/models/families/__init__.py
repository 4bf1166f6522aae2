"""The model families. Each file here is named after a `model_type`, and defines its `FAMILY`."""

import dataclasses
import importlib
import pkgutil

from real_hpc.core.errors import UserError
from real_hpc.core.graph import Head
from real_hpc.models.family import Family, Settings, require_settings, text_settings
from real_hpc.models.spec import ModelShape

_SUPPORTED_VALUES: Settings = {
    "auto_map": None,
    "rope_interleaved": False,
    "is_causal": True,
}


def family_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def family_named(model_type: str) -> Family:
    return importlib.import_module(f"{__name__}.{model_type}").FAMILY


def refuse_quantised(settings: Settings) -> None:
    for part in (settings, text_settings(settings)):
        # Early versions of compressed-tensors write the second key, and MLX writes the third.
        for key in ("quantization_config", "compression_config", "quantization"):
            if stated := part.get(key):
                method = stated.get("quant_method") if isinstance(stated, dict) else stated
                sign = f"{key} with {method}" if method else key
                raise UserError(
                    f"it is quantised ({sign}), which is not supported; "
                    "name the checkpoint that it was made from"
                )


def family_of(settings: Settings) -> Family:
    """Refuses an unknown family and a quantised checkpoint."""
    model_type = settings.get("model_type")
    names = family_names()
    if model_type not in names:
        kind = ", a model of images," if "vision_config" in settings or "image_size" in settings else ""
        raise UserError(f"model_type={model_type}{kind} is not supported; the choices are {', '.join(names)}")
    refuse_quantised(settings)
    return family_named(settings["model_type"])


def shape_from_config(settings: Settings, head: Head = "lm", pad_token: int | None = None) -> ModelShape:
    """A score head skips trailing `pad_token`s. The default is the pad token of the config."""
    family = family_of(settings)
    text = text_settings(settings)
    require_settings(settings, _SUPPORTED_VALUES)
    require_settings(text, _SUPPORTED_VALUES)
    try:
        shape = family.read_config(settings)
    except KeyError as error:
        raise UserError(f"the setting {error.args[0]} is missing") from None
    pad = text.get("pad_token_id", shape.padding_row) if pad_token is None else pad_token
    return dataclasses.replace(
        shape, head=head, tied=shape.tied and head == "lm", score_skips_token=pad if head == "score" else None
    )


def text_model(shape: ModelShape) -> ModelShape:
    """The model without its wrapper, if it has one."""
    text_family = family_named(shape.family).text_family
    return dataclasses.replace(shape, family=text_family, passed_through=()) if text_family else shape


def architecture(shape: ModelShape) -> str:
    """The Transformers class that loads an export of this model."""
    family = family_named(shape.family)
    return family.language_model if shape.head == "lm" else family.classifier
