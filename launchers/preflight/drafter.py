"""Finds the drafter on the login node, and refuses one that cannot serve the model."""

from pathlib import Path
from typing import Any

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from real_hpc.core.graph import DataflowGraph
from real_hpc.data.tokenizer_loading import load_tokenizer
from real_hpc.generation.vllm.drafters import (
    NGRAM,
    PICKLED_WEIGHTS,
    Drafter,
    drafter_from_config,
    drafter_problem,
    naming_drafter,
    with_checked_weights,
)
from real_hpc.inputs import ModelSource
from real_hpc.launchers.preflight.hub import HUB_FILES, TOKENIZER_FILES, local_folder
from real_hpc.models.spec import ModelShape

_KEY = "generation.drafter"
_LEAST_SHARED_TOKENS = 0.9
"""Models of one family name a few special tokens differently, which only costs those drafts."""


def generating_models(graph: DataflowGraph) -> list[str]:
    return list(dict.fromkeys(call.model for call in graph.calls.values() if call.kind == "generate"))


def find_drafter(
    config: Config,
    graph: DataflowGraph,
    models: dict[str, ModelSource],
    tokenizer: Any = None,
    earlier: Drafter | None = None,
) -> Drafter | None:
    """Without the run's tokenizer, only the drafter's config is fetched and checked.

    The `earlier` drafter's folder is read again if it is still there, so a Hub name keeps its commit.
    """
    name = config.generation.drafter
    if not (name and graph.generates):
        return None
    place = earlier.folder if earlier and earlier.folder and Path(earlier.folder).is_dir() else name
    drafter = read_drafter(place)
    for model in generating_models(graph):
        # The choice of the engine checks the positions, once the prompts' lengths are known.
        check_drafter_serves(config, drafter, models[model].shape(model), sequence_tokens=1)
    if tokenizer is None or drafter.folder is None:
        return drafter
    with naming_drafter(name):
        _check_tokenizer(local_folder(_KEY, place, TOKENIZER_FILES), tokenizer)
        if not any(local_folder(_KEY, place, HUB_FILES).glob("*.safetensors")) and drafter.method == "eagle3":
            local_folder(_KEY, place, [PICKLED_WEIGHTS])
        return with_checked_weights(drafter)


def read_drafter(name: str) -> Drafter:
    """Fetches only the config."""
    if name == NGRAM:
        return Drafter(NGRAM)
    folder = local_folder(_KEY, name, ["config.json"])
    with naming_drafter(name):
        if not (folder / "config.json").exists():
            raise UserError("it has no config.json")
        return drafter_from_config(str(folder), read_json(folder / "config.json"))


def check_drafter_serves(config: Config, drafter: Drafter, actor: ModelShape, sequence_tokens: int) -> None:
    if problem := drafter_problem(drafter, actor, config.cluster.device, str(config.dtype), sequence_tokens):
        raise UserError(f"{_KEY}={config.generation.drafter}: {problem}")


def _check_tokenizer(folder: Path, tokenizer: Any) -> None:
    """An EAGLE-3 head usually comes without a tokenizer."""
    if not (folder / "tokenizer_config.json").exists():
        return
    ours = tokenizer.get_vocab().items()
    shared = len(ours & load_tokenizer(str(folder)).get_vocab().items()) / len(ours)
    if shared < _LEAST_SHARED_TOKENS:
        raise UserError(f"its tokenizer has only {shared:.0%} of the actor's tokens under the same ids")
