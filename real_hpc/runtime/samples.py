"""Logs a batch's reward, lengths and sample responses, from the first call that sees them all."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.data.store import RowStore
from real_hpc.engine.groups import Groups
from real_hpc.experiment import Experiment
from real_hpc.files import append_lines
from real_hpc.graph import DataflowGraph
from real_hpc.interface import Batch
from real_hpc.runtime.call import CallContext
from real_hpc.runtime.rounds import Round, sample_limit
from real_hpc.runtime.scoring import decode_groups


def recording_call(graph: DataflowGraph) -> str:
    wanted = {"response", "reward"} & set(graph.producers) or set(graph.data_keys) - {"prompt"}
    candidates = (
        name for name in graph.order if wanted <= {*graph.calls[name].inputs, *graph.calls[name].outputs}
    )
    return next(candidates, graph.producers.get("response", graph.order[0]))


def record(
    experiment: Experiment, store: RowStore, current: Round, batch: Batch, context: CallContext
) -> dict[str, Any]:
    """Returns what the master needs besides the metrics: each held-out prompt's rewards and source."""
    response = next((batch[key] for key in ("response", "completion", "pair") if key in batch), None)
    if "reward" in batch:
        _log_rewards(batch["reward"], context)
    if response is None or "prompt" not in batch:
        return {}
    lengths = (response >= 0).sum(2)
    tokens = context.mean((lengths + (batch["prompt"] >= 0).sum(1, keepdim=True)).sum(1)) * len(
        current.positions
    )
    context.log(response_length=context.mean(lengths), tokens=round(tokens))
    if "response" not in batch:
        return {}
    context.log(truncated=context.mean(_is_truncated(experiment, response)))
    if current.split == "train":
        longest = torch.cat([lengths.flatten(), lengths.new_zeros(1)]).max()  # a replica may have no rows
        all_reduce(longest, context.groups.dp, dist.ReduceOp.MAX)
        context.log(longest_response=longest.item())
    if not context.groups.place.leads_replica:
        return {}
    if limit := sample_limit(experiment.config, current, response.shape[1]):
        _write_samples(experiment, store, current, batch, context, limit)
    if current.split == "train" or "reward" not in batch:
        return {}
    sources = [row.cells.get("data_source") for row in store.take(current.positions)]
    return {"rewards": all_rewards(batch["reward"], current, context.groups), "sources": sources}


def all_rewards(reward: Tensor, current: Round, groups: Groups) -> list[list[float]]:
    count = len(current.positions)
    return _first_rows(reward.float(), count, current, groups).view(count, -1).tolist()


def _log_rewards(reward: Tensor, context: CallContext) -> None:
    context.log(reward=context.mean(reward[~reward.isnan()]))
    if reward.dim() == 2 and reward.shape[1] > 1:
        is_above_lowest = reward > reward.nan_to_num(math.inf).amin(1, keepdim=True)
        context.log(equal_rewards=context.mean(~is_above_lowest.any(1)))


def _is_truncated(experiment: Experiment, response: Tensor) -> Tensor:
    """Whether each response reached the limit, and its last token is not one that stops it."""
    last = response[:, :, experiment.new_tokens - 1 : experiment.new_tokens]
    is_cut = last >= 0
    for token in () if experiment.config.generation.ignore_eos else experiment.inputs.stop_tokens:
        is_cut &= last != token
    return is_cut.any(2)


def _first_rows(values: Tensor, count: int, current: Round, groups: Groups) -> Tensor:
    """The whole batch's first rows, from all replicas."""
    own = groups.layout.rows(groups.place.dp, len(current.positions))
    gathered = values.new_zeros(count, *values.shape[1:])
    gathered[own.start : own.stop] = values[: len(gathered[own.start : own.stop])]
    all_reduce(gathered, groups.dp)
    return gathered


def _write_samples(
    experiment: Experiment, store: RowStore, current: Round, batch: Batch, context: CallContext, limit: int
) -> None:
    groups, is_training = context.groups, current.split == "train"
    positions = current.positions[: -(-limit // batch["response"].shape[1])]
    response = _first_rows(batch["response"], len(positions), current, groups)
    rewards = None
    if "reward" in batch:
        rewards = _first_rows(batch["reward"].float(), len(positions), current, groups).tolist()
    if groups.place.dp:
        return
    rows = store.take(positions)
    samples = [
        {
            "iteration": current.iteration,
            "prompt": row.given or group["prompt"],
            "response": text,
            "prompt_ids": row.prompt_ids,
            "response_ids": ids,
            "reward": rewards[index][member] if rewards and not math.isnan(rewards[index][member]) else None,
        }
        | ({} if is_training else {"row": positions[index], "data_source": row.cells.get("data_source")})
        for index, (row, group) in enumerate(zip(rows, decode_groups(experiment, rows, response)))
        for member, (text, ids) in enumerate(zip(group["texts"], group["ids"]))
    ]
    for number, extras in context.sample_extras.items():
        samples[number] = samples[number] | {"extra": extras}
    folder = experiment.folder
    append_lines(folder.samples if is_training else folder.evaluation_samples, samples[:limit])
