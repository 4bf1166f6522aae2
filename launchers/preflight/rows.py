"""Tokenizes the data on the login node: into the run folder, or only to measure it for a plan."""

import dataclasses
import math
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from real_hpc.core.config import Config, DataConfig
from real_hpc.core.errors import UserError, warn
from real_hpc.core.files import file_digest
from real_hpc.core.graph import MASK_KEY, DataflowGraph
from real_hpc.data.prepare import Limits, prepare, synthesize
from real_hpc.data.readers.sources import embedded_path
from real_hpc.data.store import RowStore
from real_hpc.data.summary import FileTotals, Summary, describe_data
from real_hpc.data.tokenizer_loading import byte_tokenizer, load_tokenizer, read_chat_template
from real_hpc.data.turns import TurnFinder
from real_hpc.experiment import Experiment
from real_hpc.launchers.preflight.hub import TOKENIZER_FILES, local_folder
from real_hpc.launchers.preflight.tools import data_settings

SPLITS = ("train", "eval")
SYNTHETIC_BATCHES = 4
BYTES_PER_TOKEN = 4
"""A typical value for English text. It stands in for a tokenizer that cannot be fetched."""


def prepare_data(
    experiment: Experiment, tokenizer: Any, splits: Collection[str] = SPLITS
) -> dict[str, Summary]:
    """Reads these splits, and returns the summaries of all. Rows that the run has are not overwritten."""
    config = experiment.config
    graph = experiment.graph
    folder = experiment.folder
    settings = data_settings(config, experiment.inputs.tools)
    context = config.context_length
    kind = graph.row_kind
    readers = [source for source in experiment.inputs.models.values() if source.reads_actor_tokens]
    vocab = min((source.vocab for source in readers), default=len(tokenizer))
    if settings.train_on != "all" and kind != "completion":
        warn(f"data.train_on is not used, because algorithm={config.algorithm.name} trains on no completions")
    if settings.synthetic:
        return {"train": _synthetic(experiment, vocab)}
    limits = Limits(config.max_prompt_length or context, context, vocab)
    paths = {
        "train": (settings.path or embedded_path("prompts" if kind == "prompt" else "pairs"), settings.split)
    }
    if settings.eval_path:
        paths["eval"] = settings.eval_path, settings.eval_split
    summaries = {}
    for name, (path, split) in paths.items():
        earlier = experiment.inputs.data.get(name)
        if earlier and name not in splits:
            summaries[name] = earlier
            continue
        version = (earlier.version or 0) + 1 if earlier else None
        summary = prepare(path, split, settings, kind, tokenizer, limits, folder.rows(name, version))
        summaries[name] = summary
        summary.version = version
        summary.sha256 = file_digest(summary.source)
        for file in summary.more_files:
            file.sha256 = file_digest(file.source)
    reads_mask = any(MASK_KEY in call.inputs for call in graph.calls.values())
    if summaries["train"].masked_tokens and graph.trainers and not reads_mask:
        raise UserError(
            "some tokens of the completions are masked, and would be trained, because no call of the "
            f"algorithm reads {MASK_KEY!r}; read it in the train call, or remove the masks"
        )
    return summaries


def stop_at_turn_end(experiment: Experiment, tokenizer: Any) -> None:
    """Adds the token that ends a chat's turn to the stop tokens. A base model's end token may be another."""
    has_turns = experiment.config.has_episodes or not experiment.graph.generates
    if not (experiment.inputs.data["train"].chat and has_turns):
        return
    token = TurnFinder(tokenizer).closing_token(experiment.config.data.template_arguments)
    if token is not None:
        experiment.inputs.stop_tokens = sorted({*experiment.inputs.stop_tokens, token})
    elif experiment.graph.exported_model == "actor":
        warn(
            "the chat template ends a reply with no special token of this tokenizer, so the model will not "
            "learn to stop; end replies with {{ eos_token }} in data.chat_template"
        )


def _synthetic(experiment: Experiment, vocab: int) -> Summary:
    config = experiment.config
    graph = experiment.graph
    lengths = experiment.expected_lengths
    if config.data.path or config.data.eval_path:
        raise UserError("data=synthetic makes its own rows; leave out data.path and data.eval_path")
    if graph.generates:  # Synthetic responses fill the context, whatever the limit on generated responses is.
        rest = config.context_length - lengths.max_prompt
        lengths = dataclasses.replace(
            lengths, mean_response=config.lengths.mean_response or rest, max_response=rest
        )
    rows = config.batch_size * SYNTHETIC_BATCHES
    responses = ("prompt", "completion", "pair").index(graph.row_kind)
    return synthesize(rows, responses, lengths, vocab, config.seed, experiment.folder.rows("train"))


def write_preview(experiment: Experiment, tokenizer: Any) -> None:
    config = experiment.config
    if config.data.synthetic:
        return
    [row] = RowStore(experiment.rows_file("train"), None).take(range(1))
    has_functions = (
        bool(config.reward.function or config.tools.environment or config.agent.function)
        and experiment.graph.row_kind == "prompt"
    )
    parts = [
        describe_data(
            split, summary, tokenizer, row if split == "train" else None, has_functions=has_functions
        )
        for split, summary in experiment.inputs.data.items()
    ]
    has_prompt = len(row.prompt_ids) > 1  # data.chat would not change a row that is one whole text.
    has_own_texts = config.data.path and not experiment.inputs.data["train"].chat
    if has_prompt and has_own_texts and config.actor.path and tokenizer.chat_template:
        parts[0] += "  The model has a chat template, which plain texts get only with data.chat=true.\n"
    experiment.folder.data_preview.write_text("".join(parts), encoding="utf-8")


def measure_data(config: Config, graph: DataflowGraph, settings: DataConfig) -> tuple[Summary, int]:
    """Measures the data for `real-hpc plan`. Returns the training rows' summary and the held-out count."""
    model = config.actor if "actor" in graph.models or not config.reward.path else config.reward
    tokenizer = byte_tokenizer()
    scale = 1
    if model.path:
        try:
            tokenizer = load_tokenizer(local_folder("actor.path", model.path, TOKENIZER_FILES))
        except UserError:
            scale = BYTES_PER_TOKEN
            warn(
                f"the tokenizer of {model.path} is not available, so {scale} bytes of data count as one token"
            )
    if config.data.chat_template:
        tokenizer.chat_template = read_chat_template(config.data.chat_template)
    prompt_limit = config.max_prompt_length or config.context_length
    context = config.context_length
    # A rough count must not refuse a row, so the lengths are cut to the limits below instead.
    limits = (
        Limits(prompt_limit, context, len(tokenizer)) if scale == 1 else Limits(2**31, 2**31, len(tokenizer))
    )
    sources = [(settings.path, settings.split), (settings.eval_path, settings.eval_split)]
    with tempfile.TemporaryDirectory() as scratch:
        train, *held_out = (
            prepare(source, split, settings, graph.row_kind, tokenizer, limits, Path(scratch, "rows"))
            for source, split in sources
            if source
        )
    # No token is shorter than a byte, so the maxima stay in bytes, and the plan fits the real lengths.
    train.max_prompt = min(max(each.max_prompt for each in (train, *held_out)), prompt_limit)
    train.max_response = min(max(each.max_response for each in (train, *held_out)), context - 1)
    all_totals: list[Summary | FileTotals] = [train, *(train.by_file or [])]
    for totals in all_totals:
        totals.prompt_tokens = min(math.ceil(totals.prompt_tokens / scale), totals.rows * train.max_prompt)
        totals.response_tokens = min(totals.response_tokens / scale, totals.rows * train.max_response)
    return train, sum(each.rows for each in held_out)
