"""Begins a new period, for a `resume` that changes the data, lengths, batch, reward or loss."""

import shutil
import statistics
from contextlib import suppress
from typing import Any

from real_hpc.algorithms import build_graph
from real_hpc.core.bounds import settings_of
from real_hpc.core.config import Config
from real_hpc.core.errors import UserError, warn
from real_hpc.core.files import last_records
from real_hpc.core.graph import DataflowGraph
from real_hpc.core.manifest import Manifest, read_manifest
from real_hpc.core.periods import Changes, with_new_period
from real_hpc.core.run_folder import RunFolder
from real_hpc.core.stored import write_record
from real_hpc.data.tokenizer_loading import load_tokenizer
from real_hpc.experiment import Experiment
from real_hpc.inputs import Inputs
from real_hpc.launchers.preflight.fetch import check_positions, find_models
from real_hpc.launchers.preflight.lengths import resolve_expected_lengths, take_earlier_figures
from real_hpc.launchers.preflight.new_rows import ROW_KEYS, named_splits, read_new_rows
from real_hpc.launchers.preflight.settings import resolve_lengths
from real_hpc.launchers.preflight.tokenizer_files import match_tokenizers, store_tokenizer, tokenizer_source
from real_hpc.planning.plans.tool_load import whole_length

PERIOD_KEYS = (
    "context_length",
    "max_prompt_length",
    "batch_size",
    "tokens_per_iteration",
    "generation.",
    "tools.max_turns",
    "tools.max_output",
    "agent.max_tokens",
    "algorithm.",
    "reward.path",
    "reward.config",
    "reward.label",
    "reward.function",
    "reward.weights",
    "reward.model_weight",
    "reward.reward_kwargs",
    "reward.error_score",
    "lengths.",
    "rollout.staleness",
    "rollout.round_tokens",
    "rollout.drop_equal_rewards",
    "rollout.correct_stale_tokens",
    "rollout.keep_cache",
    "evaluation.temperature",
    "evaluation.responses",
    "data.weights",
    "data.retire_above",
    *ROW_KEYS,
)
_KEYS_WITHOUT_EFFECT = {
    "generation.python",
    "generation.plain_sampling",
    "generation.drafter",
    "generation.draft_tokens",
}
"""These keys match `PERIOD_KEYS`, but change no result."""
_REWARD_MODEL_KEYS = {"reward.path", "reward.config", "reward.label"}


def changed_settings(old: Config, new: Config) -> dict[str, list[Any]]:
    before = {key: value for key, value, _ in settings_of(old)}
    return {key: [before.get(key), value] for key, value, _ in settings_of(new) if value != before.get(key)}


def period_changes(old: Config, new: Config) -> Changes:
    keys = PERIOD_KEYS if new.data.retire_above is None else (*PERIOD_KEYS, "evaluation.pass_score")
    return {
        key: values
        for key, values in changed_settings(old, new).items()
        if key.startswith(keys) and key not in _KEYS_WITHOUT_EFFECT
    }


def changes_after_short_batch(stored: Experiment, config: Config) -> Changes:
    """A run that trains nothing may end in a short batch. Going on from its last row needs a new period."""
    saved = stored.folder.saved_iteration()
    if not saved or len(stored.batch_positions(saved)) == stored.config.batch_size:
        return {}
    changed = changed_settings(stored.config, config)
    return {key: changed[key] for key in ("epochs", "iterations") if key in changed}


def begin_period(
    stored: Experiment, config: Config, inputs: Inputs, given_keys: set[str], other_changes: Changes
) -> bool:
    """Completes `config`, and records the period in `inputs`. Returns whether the work needs a new plan."""
    graph = build_graph(config)
    if graph.trainers != stored.graph.trainers or graph.row_kind != stored.graph.row_kind:
        raise UserError("these settings change which models are trained, or on what; start a new run")
    read_again = named_splits(stored.config, config, given_keys)
    _resolve_new_lengths(stored, config, graph, given_keys, read_again)
    if config.lengths != stored.config.lengths:
        inputs.response_shape = resolve_expected_lengths(config, graph, has_rows=False)
        inputs.measured_response = None
        inputs.measured_shape = None
        take_earlier_figures(config, inputs)
    changes = period_changes(stored.config, config)
    _update_models(stored, config, graph, inputs, set(changes))
    changes |= read_new_rows(stored, Experiment(stored.folder, config, inputs), read_again)
    if "reward.function" in changes:
        inputs.measured_function_seconds = None
    if "generation.engine" in changes:
        inputs.memory_cap_bytes = None
    _record_period(stored, config, inputs, changes | other_changes)
    return _work_of(Experiment(stored.folder, config, inputs)) != _work_of(stored)


def _resolve_new_lengths(
    stored: Experiment, config: Config, graph: DataflowGraph, given_keys: set[str], read_again: list[str]
) -> None:
    old = stored.config
    summaries = [summary for split, summary in stored.inputs.data.items() if split not in read_again]
    if graph.generates and "generation.max_new_tokens" not in given_keys and "context_length" in given_keys:
        # The limit on prompts stays as it is, so the responses get the longer context.
        old_room = old.context_length - (old.max_prompt_length or 0)
        new_room = config.context_length - (config.max_prompt_length or 0)
        if new_room > old_room:
            config.generation.max_new_tokens = stored.new_tokens + new_room - old_room
        elif new_room > 0:
            config.generation.max_new_tokens = min(stored.new_tokens, new_room)
    resolve_lengths(config, graph)
    if not summaries:
        return
    old_limit = old.max_prompt_length or old.context_length
    new_limit = config.max_prompt_length or config.context_length
    longest = max(summary.max_prompt for summary in summaries)
    if new_limit < min(longest, old_limit):
        raise UserError(f"the run has prompts of {longest} tokens, over the new limit of {new_limit}")
    if graph.row_kind != "prompt" and config.context_length < old.context_length:
        raise UserError("the rows were checked against the earlier context_length, so it cannot shrink")
    has_grown = new_limit > old_limit or (
        graph.row_kind != "prompt" and config.context_length > old.context_length
    )
    if has_grown and (dropped := sum(summary.dropped for summary in summaries)):
        warn(f"{dropped} rows that were dropped as too long stay out; name data.path to read them again")


def _update_models(
    stored: Experiment, config: Config, graph: DataflowGraph, inputs: Inputs, changed: set[str]
) -> None:
    """Finds the models that the new settings need: a reference for a KL penalty, or another reward model."""
    replaced = {"reward"} if changed & _REWARD_MODEL_KEYS else set()
    if replaced & set(graph.trainers):
        raise UserError("the reward model is being trained, so it cannot be replaced; start a new run")
    kept = {name: source for name, source in inputs.models.items() if name not in replaced}
    added = find_models(config, graph, only=[name for name in graph.models if name not in kept], earlier=kept)
    inputs.models = {name: (kept | added)[name] for name in graph.models}
    if "reward" in graph.models and not config.names_reward and not inputs.models["reward"].config:
        raise UserError("name a reward: reward.path=NAME_OR_FOLDER, or reward.function=file.py:name")
    if changed & {"reward.function"} and ("reward" not in graph.models or "reward" in graph.trainers):
        warn(f"algorithm={config.algorithm.name} does not use reward.function")
    for name, source in kept.items():
        if "context_length" in changed and name in graph.models and source.unsharded is None:
            check_positions(source.shape(name), name, config.context_length)
    if added:
        tokenizer = load_tokenizer(str(stored.folder.tokenizer()))
        match_tokenizers(tokenizer, tokenizer_source(graph, inputs.models), added)


def _record_period(stored: Experiment, config: Config, inputs: Inputs, changes: Changes) -> None:
    saved = stored.folder.saved_iteration()
    manifest = _saved_manifest(stored.folder)
    inputs.periods = with_new_period(inputs.periods, config, changes, saved, manifest)
    emptying = [period for period in inputs.periods if period.iteration == saved and period.empties_queue]
    queued = len(manifest.queue.positions) if manifest.queue and emptying else 0
    if queued and emptying[0].has_new_rows:
        warn(f"the {queued} groups in the rollout queue come from the earlier data, and are dropped")
    elif queued:
        warn(f"the {queued} groups in the rollout queue do not fit the new settings, and are sampled again")


def _saved_manifest(folder: RunFolder) -> Manifest:
    """If the newest checkpoint is damaged, the job later moves the period to the checkpoint that it loads."""
    for checkpoint in folder.saved_checkpoints()[-1:]:
        with suppress(UserError):
            return read_manifest(checkpoint)
    return Manifest()


def _work_of(experiment: Experiment) -> tuple[Any, ...]:
    calls = [
        (
            name,
            call.model,
            call.kind,
            call.responses,
            call.minibatches,
            call.splits_groups,
            call.skips_equal_groups,
        )
        for name, call in experiment.graph.calls.items()
    ]
    workload = experiment.workload
    return (
        calls,
        workload.models,
        workload.evaluation and workload.evaluation.responses,
        experiment.config.batch_size,
        workload.lengths,
        workload.rollout,
        workload.kept_cache_call,
        workload.engine,
    )


def mean_response_so_far(folder: RunFolder, config: Config) -> float | None:
    """The recent mean length. Under a raised limit, truncated responses are assumed to reach that limit."""
    lines = last_records(folder.metrics)[-10:]
    if not all(line.get("response_length") for line in lines):
        return None
    limit = config.generation.max_new_tokens or 0
    means = []
    for line in lines:
        # If any response was truncated, the longest response shows the earlier limit.
        added = max(0, limit - line.get("longest_response", limit))
        means.append(whole_length(line) + line.get("truncated", 0) * added)
    return limit if limit and config.generation.ignore_eos else statistics.fmean(means)


def update_stored_inputs(experiment: Experiment) -> None:
    """Replaces the stored files that the new settings make stale. Call it before storing the settings."""
    folder = experiment.folder
    reward = experiment.inputs.models.get("reward")
    before = folder.read_config()
    changed = set(period_changes(before, experiment.config))
    if reward and reward.own_tokenizer and changed & _REWARD_MODEL_KEYS:
        shutil.rmtree(folder.tokenizer("reward"), ignore_errors=True)
        store_tokenizer(load_tokenizer(str(reward.folder)), folder.tokenizer("reward"))
    if before.cluster.world_size != experiment.config.cluster.world_size:
        folder.timings.unlink(missing_ok=True)  # On fewer nodes, a sound save would look like a stall.
    timings = folder.read_timings()
    if changed and timings.evaluation_seconds is not None:
        timings.evaluation_seconds = None
        write_record(folder.timings, timings)
    # Without a checkpoint the run starts over, so its first evaluation is made again.
    if (changed or experiment.period.changes) and not folder.saved_iteration():
        folder.evaluations.unlink(missing_ok=True)
