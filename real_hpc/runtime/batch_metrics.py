"""Logs a batch's reward, lengths and tool use, from the first call that sees them all."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.data.store import RowStore
from real_hpc.engine.groups import Groups
from real_hpc.experiment import Experiment
from real_hpc.graph import DataflowGraph
from real_hpc.interface import Batch
from real_hpc.runtime.batch_transcripts import BatchTranscripts
from real_hpc.runtime.context import CallContext
from real_hpc.runtime.decoding import stop_strings
from real_hpc.runtime.rounds import Round, sample_limit
from real_hpc.runtime.samples import first_rows, write_samples
from real_hpc.tools.transcripts import PROBLEMS


def recording_call(graph: DataflowGraph) -> str:
    wanted = {"response", "reward"} & set(graph.producers) or set(graph.data_keys) - {"prompt"}
    candidates = (
        name for name in graph.order if wanted <= {*graph.calls[name].inputs, *graph.calls[name].outputs}
    )
    return next(candidates, graph.producers.get("response", graph.order[0]))


def record(
    experiment: Experiment,
    store: RowStore,
    current: Round,
    batch: Batch,
    context: CallContext,
    transcripts: BatchTranscripts,
) -> dict[str, Any]:
    """Returns what the master needs besides the metrics: each held-out prompt's rewards and source."""
    response = next((batch[key] for key in ("response", "completion", "pair") if key in batch), None)
    if "reward" in batch:
        _log_rewards(batch["reward"], context)
    if response is None or "prompt" not in batch:
        return {}
    lengths, sampled = (response >= 0).sum(2), transcripts.loss_mask(response).sum(2)
    prompts = (transcripts.observed(batch["prompt"]) >= 0).sum(1, keepdim=True)
    tokens = context.mean((lengths + prompts).sum(1)) * len(current.positions)
    context.log(response_length=context.mean(sampled), tokens=round(tokens))
    if "response" not in batch:
        return {}
    if transcripts.has_tools:
        _log_tool_use(transcripts, response, lengths - sampled, context)
        context.log(**{"tools/prompt_tokens": context.mean(prompts)})
    else:
        context.log(truncated=context.mean(_is_truncated(experiment, response)))
    if current.split == "train":
        context.log(longest_response=_largest(lengths, context.groups))
    if not context.groups.place.leads_replica:
        return {}
    if limit := sample_limit(experiment.config, current, response.shape[1]):
        write_samples(experiment, store, current, batch, context, transcripts, limit)
    if current.split == "train" or "reward" not in batch:
        return {}
    sources = [row.cells.get("data_source") for row in store.take(current.positions)]
    return {"rewards": all_rewards(batch["reward"], current, context.groups), "sources": sources}


def all_rewards(reward: Tensor, current: Round, groups: Groups) -> list[list[float]]:
    count = len(current.positions)
    return first_rows(reward.float(), count, current, groups).view(count, -1).tolist()


def _log_rewards(reward: Tensor, context: CallContext) -> None:
    context.log(reward=context.mean(reward[~reward.isnan()]))
    if reward.dim() == 2 and reward.shape[1] > 1:
        is_above_lowest = reward > reward.nan_to_num(math.inf).amin(1, keepdim=True)
        context.log(equal_rewards=context.mean(~is_above_lowest.any(1)))


def _largest(values: Tensor, groups: Groups) -> float:
    largest = torch.cat([values.flatten(), values.new_zeros(1)]).max()  # a replica may have no rows
    all_reduce(largest, groups.dp, dist.ReduceOp.MAX)
    return largest.item()


def _log_tool_use(
    transcripts: BatchTranscripts, response: Tensor, inserted: Tensor, context: CallContext
) -> None:
    conversations = [each for group in transcripts.conversations(response) for each in group]

    def mean(values: list[Any]) -> Any:
        return context.mean(torch.tensor(values, dtype=torch.float64, device=response.device))

    context.log(truncated=mean([each.truncated for each in conversations]))
    metrics = {"tokens": context.mean(inserted)}
    for name in ("turns", "calls", "seconds"):
        metrics[name] = mean([getattr(each, name) for each in conversations])
    for problem in PROBLEMS:
        per_response = mean([each.problems.count(problem) for each in conversations])
        metrics[problem] = round(per_response * per_response.count)
    seconds = torch.tensor([each.seconds for each in conversations], device=response.device)
    metrics["longest_seconds"] = _largest(seconds, context.groups)
    context.log(**{f"tools/{name}": value for name, value in metrics.items()})


def _is_truncated(experiment: Experiment, response: Tensor) -> Tensor:
    """Whether each response reached the limit, and its last token is not one that stops it."""
    last = response[:, :, experiment.new_tokens - 1 : experiment.new_tokens]
    is_cut = last >= 0
    for token in () if experiment.config.generation.ignore_eos else experiment.inputs.stop_tokens:
        is_cut &= last != token
    if strings := stop_strings(experiment):
        for row, member, _ in is_cut.nonzero().tolist():
            is_cut[row, member] = not strings.end(response[row, member].tolist())
    return is_cut.any(2)
