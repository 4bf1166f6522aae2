"""Logs a batch's reward, lengths and sample responses, from the first call that sees them all."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.data.store import RowStore
from real_hpc.experiment import Experiment
from real_hpc.files import append_lines
from real_hpc.graph import DataflowGraph
from real_hpc.interface import Batch
from real_hpc.runtime.call import CallContext
from real_hpc.runtime.rounds import Round
from real_hpc.runtime.scoring import decode_groups


def recording_call(graph: DataflowGraph) -> str:
    wanted = {"response", "reward"} & set(graph.producers) or set(graph.data_keys) - {"prompt"}
    candidates = (
        name for name in graph.order if wanted <= {*graph.calls[name].inputs, *graph.calls[name].outputs}
    )
    return next(candidates, graph.producers.get("response", graph.order[0]))


def record(
    experiment: Experiment, store: RowStore, current: Round, batch: Batch, context: CallContext
) -> None:
    response = next((batch[key] for key in ("response", "completion", "pair") if key in batch), None)
    if "reward" in batch:
        context.log(reward=context.mean(batch["reward"][~batch["reward"].isnan()]))
    if response is None or "prompt" not in batch:
        return
    lengths = (response >= 0).sum(2)
    tokens = context.mean((lengths + (batch["prompt"] >= 0).sum(1, keepdim=True)).sum(1)) * len(
        current.positions
    )
    context.log(response_length=context.mean(lengths), tokens=round(tokens))
    if "response" not in batch or current.split != "train":
        return
    longest = torch.cat([lengths.flatten(), lengths.new_zeros(1)]).max()  # a replica may have no rows
    all_reduce(longest, context.groups.dp, dist.ReduceOp.MAX)
    context.log(longest_response=longest.item())
    limit = experiment.config.logging.samples
    if limit and context.groups.place.leads_replica:
        _write_samples(experiment, store, current, batch, context, None if limit < 0 else limit)


def _write_samples(
    experiment: Experiment,
    store: RowStore,
    current: Round,
    batch: Batch,
    context: CallContext,
    limit: int | None,
) -> None:
    groups = context.groups
    positions = current.positions[: limit and -(-limit // batch["response"].shape[1])]
    own = groups.layout.rows(groups.place.dp, len(current.positions))

    def first_rows(values: Tensor) -> Tensor:
        gathered = values.new_zeros(len(positions), *values.shape[1:])
        gathered[own.start : own.stop] = values[: len(gathered[own.start : own.stop])]
        all_reduce(gathered, groups.dp)
        return gathered

    response = first_rows(batch["response"])
    rewards = first_rows(batch["reward"].to(torch.float32)).tolist() if "reward" in batch else None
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
        for index, (row, group) in enumerate(zip(rows, decode_groups(experiment, rows, response)))
        for member, (text, ids) in enumerate(zip(group["texts"], group["ids"]))
    ]
    for number, extras in context.sample_extras.items():
        samples[number] = samples[number] | {"extra": extras}
    append_lines(experiment.folder.samples, samples[:limit])
