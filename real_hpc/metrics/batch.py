"""Measures a batch's rewards, lengths and tool use, in the first call that sees all three."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from real_hpc.algorithms.own_functions import NamedScores
from real_hpc.core.graph import ADVANTAGES_KEY, DataflowGraph
from real_hpc.core.interface import Batch
from real_hpc.core.trajectory import PROBLEMS, Trajectory
from real_hpc.experiment import Experiment
from real_hpc.metrics.totals import StepResult
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.sharing import Mean, gather_json, max_over_replicas, mean_over_replicas
from real_hpc.rollout.batch import BatchTrajectories
from real_hpc.rollout.rounds import Round
from real_hpc.rollout.texts import stop_strings

ERROR_CHARACTERS = 300
Extras = dict[tuple[int, int], dict[str, Any]]
"""What the reward's call adds to each sample, by the replica's row and the response."""


def recording_call(graph: DataflowGraph) -> str:
    wanted = {"response", "reward"} & set(graph.producers) or set(graph.data_keys) - {"prompt"}
    candidates = (
        name for name in graph.order if wanted <= {*graph.calls[name].inputs, *graph.calls[name].outputs}
    )
    return next(candidates, graph.producers.get("response", graph.order[0]))


@dataclass
class RecordedBatch:
    """A replica's share of the batch. All ranks of the call's mesh use its methods together."""

    experiment: Experiment
    current: Round
    ranks: ProcessGroups
    tensors: Batch
    trajectories: BatchTrajectories
    extras: Extras = field(default_factory=dict)

    @functools.cached_property
    def sampled_lengths(self) -> Tensor:
        return self.trajectories.loss_mask(self.tensors["response"]).sum(2)

    def named_scores(self, row: int, member: int) -> dict[str, float | None]:
        """Each scorer's own score of a response. Only a replica's leading rank is sure to know them."""
        if self.current.named_scores and "reward" in self.tensors:
            group = self.current.named_scores[self.current.own_rows(self.ranks)[row]]
            return group[member] if member < len(group) else {}
        return self.extras.get((row, member), {}).get("scores", {})

    def all_named_scores(self) -> list[NamedScores]:
        reward = self.tensors["reward"]
        members = range(reward.shape[1])
        own = [[self.named_scores(row, member) for member in members] for row in range(len(reward))]
        return [group for groups in gather_json(own, self.ranks, reward.device) for group in groups]

    def metrics(self) -> dict[str, float]:
        batch = self.tensors
        ranks = self.ranks
        metrics = _reward_metrics(batch["reward"], ranks) if "reward" in batch else {}
        response = next((batch[key] for key in ("response", "completion", "pair") if key in batch), None)
        if response is None or "prompt" not in batch:
            return metrics
        lengths = (response >= 0).sum(2)
        sampled = self.trajectories.loss_mask(response).sum(2)
        prompts = (self.trajectories.observed(batch["prompt"], response) >= 0).sum(1, keepdim=True)
        metrics["response_length"] = mean_over_replicas(sampled, ranks)
        tokens_per_row = mean_over_replicas((lengths + prompts).sum(1), ranks)
        metrics["tokens"] = round(tokens_per_row * len(self.current.positions))
        if "response" not in batch:
            return metrics | self._metrics_by_source({"response_length": sampled})
        if self.trajectories.has_episodes:
            metrics["tools/tokens"] = mean_over_replicas(lengths - sampled, ranks)
            metrics |= _tool_metrics(self._flat_trajectories, ranks, response.device)
            metrics["tools/prompt_tokens"] = mean_over_replicas(prompts, ranks)
        if self.experiment.config.agent.function:
            segments = [each.segment_count for each in self._flat_trajectories]
            metrics["agent/segments"] = mean_over_replicas(torch.tensor(segments).to(response.device), ranks)
        is_cut = truncated_responses(self.experiment, self.trajectories, response)
        metrics["truncated"] = mean_over_replicas(is_cut, ranks)
        if self.current.split == "train":
            metrics["longest_response"] = max_over_replicas(lengths, ranks)
        return metrics | self._metrics_by_source({"response_length": sampled, "truncated": is_cut})

    def _metrics_by_source(self, values: Batch) -> dict[str, float]:
        """In training, each source's number of prompts, and its means of the reward and of these values."""
        summary = self.experiment.inputs.data["train"]
        if self.current.split != "train" or not summary.has_sources:
            return {}
        if "reward" in self.tensors:
            values = {"reward": self.tensors["reward"]} | values
        by_row = {
            name: [row.flatten().tolist() for row in each.double().cpu()] for name, each in values.items()
        }
        own = list(zip(self._data_sources, *by_row.values()))
        by_source = defaultdict(list)
        for rows in gather_json(own, self.ranks, values["response_length"].device):
            for source, *row in rows:
                by_source[source].append(row)
        metrics: dict[str, float] = {}
        for source in sorted(by_source.keys() - {None}):
            metrics[f"data_source/{source}/prompts"] = len(by_source[source])
            for name, groups in zip(values, zip(*by_source[source])):
                known = [value for group in groups for value in group if not math.isnan(value)]
                metrics[f"data_source/{source}/{name}"] = statistics.fmean(known or [math.nan])
        return metrics

    @property
    def _data_sources(self) -> list[str | None]:
        return list(map(self.experiment.inputs.data[self.current.split].data_source, self.trajectories.rows))

    def result(self) -> StepResult:
        """What the master needs besides the metrics, to evaluate or to find a learning signal."""
        batch = self.tensors
        result = StepResult()
        if self.current.split != "train":
            if {"prompt", "response", "reward"} <= set(batch):
                result.rewards = all_rewards(batch["reward"], self.ranks)
                by_replica = gather_json(self._data_sources, self.ranks, batch["reward"].device)
                result.sources = [source for own in by_replica for source in own]
            return result
        if "reward" in batch:
            scored = batch["reward"][~batch["reward"].isnan()].double()
            lowest = -max_over_replicas(-scored, self.ranks)
            highest = max_over_replicas(scored, self.ranks)
            result.reward_range = [lowest, highest] if lowest <= highest else []
            if self.experiment.config.data.retire_above is not None:
                result.rewards = all_rewards(batch["reward"], self.ranks)
        if ADVANTAGES_KEY in batch:
            result.has_advantage = max_over_replicas(batch[ADVANTAGES_KEY].abs(), self.ranks) > 0
        if self.trajectories.has_episodes and "response" in batch:
            own_errors = _first_errors(_tool_outputs(self.experiment, self._flat_trajectories))
            errors = gather_json(own_errors, self.ranks, batch["response"].device)
            result.tool_errors = _first_errors(item for each in errors for item in each.items())
        return result

    @functools.cached_property
    def _flat_trajectories(self) -> list[Trajectory]:
        return [each for members in self.trajectories.matching(self.tensors["response"]) for each in members]


def all_rewards(reward: Tensor, ranks: ProcessGroups) -> list[list[float]]:
    """Each row's rewards, from all replicas."""
    own = [row.flatten().tolist() for row in reward.float().cpu()]
    return [row for rows in gather_json(own, ranks, reward.device) for row in rows]


def _reward_metrics(reward: Tensor, ranks: ProcessGroups) -> dict[str, float]:
    metrics: dict[str, float] = {"reward": mean_over_replicas(reward[~reward.isnan()], ranks)}
    if reward.dim() == 2 and reward.shape[1] > 1:
        is_above_lowest = reward > reward.nan_to_num(math.inf).amin(1, keepdim=True)
        metrics["equal_rewards"] = mean_over_replicas(~is_above_lowest.any(1), ranks)
    return metrics


def _tool_metrics(
    trajectories: list[Trajectory], ranks: ProcessGroups, device: torch.device
) -> dict[str, float]:
    def mean(values: Sequence[float]) -> Mean:
        return mean_over_replicas(torch.tensor(values, dtype=torch.float64, device=device), ranks)

    seconds = [each.seconds for each in trajectories]
    metrics = {
        "tools/turns": mean([len(each.replies) for each in trajectories]),
        "tools/calls": mean([each.calls for each in trajectories]),
        "tools/seconds": mean(seconds),
        "tools/longest_seconds": max_over_replicas(torch.tensor(seconds, device=device), ranks),
    }
    for problem in PROBLEMS:
        per_response = mean([each.problems.count(problem) for each in trajectories])
        metrics[f"tools/{problem}"] = round(per_response * per_response.count)
    return metrics


def _tool_outputs(experiment: Experiment, trajectories: list[Trajectory]) -> Iterable[tuple[str, str | None]]:
    """The name of the tool in each call, and its error if the call failed."""
    names = {schema["function"]["name"] for schema in experiment.inputs.tools or []}
    for trajectory in trajectories:
        for message in trajectory.messages:
            if message["role"] == "tool" and message.get("name") in names:
                text = str(message["content"])
                has_failed = trajectory.problems and text.startswith("{'error': ")  # This is TRL's form.
                yield message["name"], text[:ERROR_CHARACTERS] if has_failed else None


def _first_errors(outputs: Iterable[tuple[str, str | None]]) -> dict[str, str | None]:
    errors: dict[str, str | None] = {}
    for name, error in outputs:
        errors[name] = error and errors.get(name, error)
    return errors


def truncated_responses(experiment: Experiment, trajectories: BatchTrajectories, response: Tensor) -> Tensor:
    """Whether each response reached the limit, without a stop token or a stop string at its end."""
    if trajectories.has_episodes:
        flags = [[each.is_truncated for each in group] for group in trajectories.matching(response)]
        return torch.tensor(flags, dtype=torch.bool, device=response.device).view(response.shape[:2])
    last = response[:, :, experiment.new_tokens - 1 : experiment.new_tokens]
    is_cut = last >= 0
    if not experiment.config.generation.ignore_eos:
        for token in experiment.inputs.stop_tokens:
            is_cut &= last != token
    if strings := stop_strings(experiment):
        for row, member, _ in is_cut.nonzero().tolist():
            is_cut[row, member] = not strings.end(response[row, member].tolist())
    return is_cut.any(2)
