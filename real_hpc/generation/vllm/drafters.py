"""The kinds of drafter: how to recognise each, what it costs, whom it can serve, and what vLLM is told."""

import math
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct, structs
from safetensors import SafetensorError

from real_hpc.core.errors import UserError
from real_hpc.generation.vllm.support import model_config, model_problem
from real_hpc.models.families import architecture, shape_from_config
from real_hpc.models.spec import ModelShape
from real_hpc.models.tensor_files import open_tensors
from real_hpc.models.tensor_names import stacked_shape, stored_tensors
from real_hpc.models.weights import StoredWeights, weight_files
from real_hpc.parallel.layout import ONE_RANK

NGRAM = "ngram"
PICKLED_WEIGHTS = "pytorch_model.bin"
"""Many EAGLE-3 heads are published only in this form."""
_EAGLE_ARCHITECTURES = {"llama": "Eagle3LlamaForCausalLM", "qwen3": "Eagle3Qwen3ForCausalLM"}
_EAGLE_TARGETS = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
_READ_LAYERS = "eagle_aux_hidden_state_layer_ids"
_EAGLE_KEYS = (
    *("draft_vocab_size", "target_hidden_size", "eagle_config", _READ_LAYERS),
    *("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"),
)
_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"


class Drafter(Struct):
    """What `generation.drafter` names."""

    method: str
    """vLLM's name for the kind of drafter: `ngram`, `draft_model` or `eagle3`."""
    folder: str | None = None
    config: dict[str, Any] = {}
    parameters: int = 0
    """The parameters that the drafter adds to the actor's."""
    layers: int = 0
    cache_width: int = 0
    """The values that a cached token takes in all the drafter's layers."""

    @property
    def shape(self) -> ModelShape | None:
        return shape_from_config(self.config) if self.config else None

    @property
    def kv_heads(self) -> int:
        return shape.attentions[0].kv_heads if (shape := self.shape) else 1


@contextmanager
def naming_drafter(name: str | None) -> Iterator[None]:
    """The errors of this file do not name the drafter."""
    try:
        yield
    except UserError as error:
        raise UserError(f"generation.drafter={name}: {error}") from None


def drafter_from_config(folder: str, config: dict[str, Any]) -> Drafter:
    """An EAGLE-3 head is taken to share the actor's embedding, until `with_checked_weights` finds its own."""
    if kind := config.get("speculators_model_type"):
        if kind != "eagle3":
            raise UserError(f"it is a drafter of the kind {kind}, and only EAGLE-3 heads are supported")
        own = {key: config[key] for key in _EAGLE_KEYS if config.get(key) is not None}
        config = {"norm_before_residual": True, **config.get("transformer_layer_config", {}), **own}
    named = config.get("architectures") or []
    is_eagle = bool(kind) or "draft_vocab_size" in config or any("Eagle3" in name for name in named)
    shape = shape_from_config(config)
    if is_eagle:
        if shape.family not in _EAGLE_ARCHITECTURES:
            raise UserError(f"vLLM has no EAGLE-3 head with model_type={shape.family}")
        config = config | {"tie_word_embeddings": False}
        parameters = sum(
            math.prod(size) for name, size in eagle_tensors(config).items() if name != _EMBEDDING
        )
    elif named and architecture(shape) not in named:
        raise UserError(f"it is saved as {named[0]}, which is neither a language model nor an EAGLE-3 head")
    else:
        parameters = shape.parameters
    method = "eagle3" if is_eagle else "draft_model"
    return Drafter(method, folder, config, parameters, shape.depth, shape.cache_width(ONE_RANK))


def eagle_tensors(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The tensors that an EAGLE-3 head reads, with their shapes."""
    shape = shape_from_config(config)
    tensors = {
        name.removeprefix("model."): stacked_shape(parts)
        for name, parts in stored_tensors(shape, shape.stage_parameters()).items()
    }
    for projection in "qkv":  # the first layer reads a token's embedding beside the actor's hidden state
        name = f"layers.0.self_attn.{projection}_proj.weight"
        tensors[name] = (tensors[name][0], 2 * shape.hidden)
    tensors |= {f"layers.{number}.hidden_norm.weight": (shape.hidden,) for number in range(shape.depth)}
    tensors["fc.weight"] = (shape.hidden, _count_read_layers(config) * _read_width(config))
    vocab = config.get("draft_vocab_size") or shape.vocab
    tensors[_HEAD] = (vocab, shape.hidden)
    if vocab != shape.vocab:
        tensors["d2t"] = (vocab,)
    return tensors


def _count_read_layers(config: dict[str, Any]) -> int:
    return len(config.get(_READ_LAYERS) or ()) or 3


def _read_width(config: dict[str, Any]) -> int:
    return config.get("target_hidden_size") or config["hidden_size"]


def drafter_files(folder: str) -> list[Path]:
    pickled = Path(folder, PICKLED_WEIGHTS)
    if pickled.exists() and not any(Path(folder).glob("model.safetensors*")):
        return [pickled]
    return weight_files(Path(folder))


def with_checked_weights(drafter: Drafter) -> Drafter:
    """Refuses files that do not fit the config. vLLM would fill an EAGLE-3 head's gaps with garbage."""
    shape = drafter.shape
    if shape is None or drafter.folder is None:
        return drafter
    if drafter.method == "draft_model":
        config = drafter.config
        if shape.tied and StoredWeights(Path(drafter.folder), shape).has_own_lm_head:
            config = config | {"tie_word_embeddings": False}
        StoredWeights(Path(drafter.folder), shape_from_config(config)).check()
        return drafter_from_config(drafter.folder, config)
    stored = {
        name.replace("midlayer.", "layers.0."): size
        for path in drafter_files(drafter.folder)
        for name, size in _stored_shapes(path).items()
    }
    expected = eagle_tensors(drafter.config)
    for name in (_EMBEDDING, _HEAD):
        if name not in stored and expected[name] == (shape.vocab, _read_width(drafter.config)):
            del expected[name]  # vLLM then gives the head the actor's
    for name, size in expected.items():
        if name not in stored:
            raise UserError(f"its weights lack {name}")
        if stored[name] != size:
            raise UserError(f"its {name} has the shape {stored[name]}, and its config.json implies {size}")
    return structs.replace(drafter, parameters=sum(map(math.prod, expected.values())))


def _stored_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        if path.name == PICKLED_WEIGHTS:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        file = open_tensors(path)
    except (OSError, RuntimeError, pickle.UnpicklingError, SafetensorError):
        raise UserError(f"cannot read {path} as plain tensors; fetch it again") from None
    return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def drafter_problem(
    drafter: Drafter, actor: ModelShape, device: str, dtype: str, sequence_tokens: int
) -> str | None:
    """Why the drafter cannot serve this actor, or None if it can. `split_problem` covers tp."""
    if actor.is_recurrent:
        return "drafts are not supported for a model with a delta net, whose state a wrong draft changes"
    shape = drafter.shape
    if shape is None:
        return None
    if shape.has_experts or shape.is_recurrent:
        return "a drafter must have neither experts nor a delta net"
    if shape.vocab != actor.vocab:
        return f"its vocab_size is {shape.vocab}, and vLLM needs the actor's {actor.vocab}"
    if len({attention.window for attention in actor.attentions}) > 1:
        return "only ngram can draft for a model with both sliding and full layers"
    if {each.window for each in (*shape.attentions, *actor.attentions)} != {shape.attentions[0].window}:
        return "its sliding window differs from the actor's, so the two cannot share pages"
    if drafter.method == "eagle3":
        if actor.family not in _EAGLE_TARGETS:
            return f"vLLM gives an EAGLE-3 head no hidden states of model_type={actor.family}"
        if (width := _read_width(drafter.config)) != actor.hidden:
            return f"it reads hidden states of size {width}, and the actor's have {actor.hidden}"
        layers = drafter.config.get(_READ_LAYERS) or [2, actor.depth // 2, actor.depth - 3]
        if len(set(layers) & set(range(1, actor.depth + 1))) < len(layers):
            return f"it reads the layers {layers}, which are not distinct layers of the actor's {actor.depth}"
    return model_problem(shape, device, dtype, sequence_tokens)


def drafter_config(drafter: Drafter, sequence_tokens: int) -> dict[str, Any]:
    """The config.json that vLLM gets. Like the actor's, it is made from the shape."""
    shape = drafter.shape
    if shape is None:
        return {}
    config = model_config(shape, sequence_tokens)
    if drafter.method == "eagle3":
        config |= {key: drafter.config[key] for key in _EAGLE_KEYS if drafter.config.get(key) is not None}
        config["num_aux_hidden_states"] = _count_read_layers(drafter.config)
        config["architectures"] = [_EAGLE_ARCHITECTURES[shape.family]]
    return config
