"""A generating rank's side of the rollout queue: it holds the queued tokens, and samples a round.

Every rank of the sampling call keeps all groups in host memory. So any replica can continue or hand out any
group, and one rank can save them all.
"""

import threading

import numpy as np
import torch
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.data.store import RowStore
from real_hpc.experiment import Experiment
from real_hpc.generation.interface import Completion, Request
from real_hpc.limits import BUCKET_BYTES
from real_hpc.plans.plan import Plan
from real_hpc.runtime.checkpoints import QUEUE_FILE, Checkpoint
from real_hpc.runtime.hosted import ShardedModel
from real_hpc.runtime.queued_groups import (
    TOKEN,
    QueuedGroup,
    QueuedGroups,
    age_metrics,
    padded_responses,
    read_groups,
)
from real_hpc.runtime.rollout_queue import saved_queue
from real_hpc.runtime.rounds import Round
from real_hpc.runtime.sampler import Sampler


class RolloutStore:
    def __init__(
        self,
        experiment: Experiment,
        plan: Plan,
        model: ShardedModel,
        rows: RowStore,
        checkpoint: Checkpoint | None,
        device: torch.device,
    ) -> None:
        name = experiment.workload.queued_calls[0]
        self._plan, self._model, self._rows, self._device = plan[name], model, rows, device
        self._process_groups = model.groups[self._plan.layout]
        self._sampler = Sampler(experiment, name, "train")
        self._responses = experiment.graph.calls[name].responses
        self._settings = self._sampler.settings()
        self._round_tokens = experiment.config.rollout.round_tokens or experiment.new_tokens
        self._groups: QueuedGroups = {}
        if checkpoint and saved_queue(experiment, checkpoint):
            self._groups = read_groups(checkpoint.path / QUEUE_FILE, self._responses)
        self._iteration, self._lock = -1, threading.Lock()
        self._earlier: dict[int, QueuedGroups] = {}

    def groups_after(self, iteration: int) -> QueuedGroups | None:
        """For a finished iteration. A rescue asks from another thread, when the next may have begun."""
        with self._lock:
            return self._groups if iteration == self._iteration else self._earlier.get(iteration)

    def _begin(self, current: Round) -> None:
        with self._lock:
            if current.iteration != self._iteration:
                self._earlier, self._iteration = {self._iteration: self._groups}, current.iteration
            self._groups = {at: self._groups[at] for at in current.queued if at in self._groups}

    def take(self, current: Round) -> tuple[tuple[Tensor, Tensor], dict[str, float]]:
        """This replica's share of a batch, and the whole batch's metrics."""
        self._begin(current)
        groups = [self._groups[position] for position in current.positions]
        own = self._plan.layout.rows(self._process_groups.place.dp, len(groups))
        padded = padded_responses(
            groups[own.start : own.stop], self._responses, self._settings.max_new_tokens
        )
        return padded, age_metrics(groups, current.iteration - 1, self._round_tokens)

    def sample_round(self, current: Round) -> list[int]:
        """Continue or start the round's groups. Returns the positions of those that are now finished."""
        self._begin(current)
        empty = QueuedGroup(current.number, (), (np.zeros(0, TOKEN),) * self._responses)
        groups = [self._groups.get(position, empty) for position in current.positions]
        # Dealt in turn, so that each replica gets its share of the old groups and of the new.
        own = range(self._process_groups.place.dp, len(groups), self._plan.layout.dp)
        work = [(row, *each) for row in own for each in self._requests(current.positions[row], groups[row])]
        generator = self._sampler.generator(self._model, self._plan)
        completions = generator.generate([request for _, _, request, _ in work], self._settings)

        lengths, goes_on = table = np.zeros((2, len(groups), self._responses), np.int32)
        for (row, member, request, limit), (tokens, _) in zip(work, completions):
            lengths[row, member] = len(tokens)
            goes_on[row, member] = self._may_go_on(len(request.response) + len(tokens), tokens[-1], limit)
        self._sum_over_replicas(table)
        added = self._shared_tokens(lengths, {each[:2]: done for each, done in zip(work, completions)})
        for position, group, new in zip(current.positions, groups, added):
            responses = tuple(
                np.concatenate(pair) if len(pair[1]) else pair[0] for pair in zip(group.responses, new)
            )
            self._groups[position] = QueuedGroup(
                group.first_round, (*group.versions, current.iteration - 1), responses
            )
        return [position for position, members in zip(current.positions, goes_on) if not members.any()]

    def _may_go_on(self, length: int, last_token: int, limit: int) -> bool:
        return length < limit and last_token not in self._settings.stop_tokens

    def _requests(self, position: int, group: QueuedGroup) -> list[tuple[int, Request, int]]:
        """For each unfinished response: its number in the group, its request, and its final limit."""
        keys = self._sampler.keys(group.first_round, 0, [position], self._responses)
        limits = self._sampler.synthetic_lengths(keys) or [self._settings.max_new_tokens] * self._responses
        prompt, requests = tuple(self._rows.take([position])[0].prompt_ids), []
        for member, (tokens, key, limit) in enumerate(zip(group.responses, keys[0].tolist(), limits)):
            if not len(tokens) or self._may_go_on(len(tokens), int(tokens["id"][-1]), limit):
                most = min(limit, len(tokens) + self._round_tokens)
                requests.append((member, Request(prompt, key, tuple(tokens["id"].tolist()), most), limit))
        return requests

    def _shared_tokens(
        self, lengths: np.ndarray, own: dict[tuple[int, int], Completion]
    ) -> list[list[np.ndarray]]:
        """[group][response]: the new tokens from all replicas."""
        tokens = np.zeros(lengths.sum(), TOKEN)
        parts = np.split(tokens, lengths.cumsum()[:-1])
        by_group = [parts[start : start + self._responses] for start in range(0, len(parts), self._responses)]
        for (row, member), completion in own.items():
            by_group[row][member]["id"], by_group[row][member]["logprob"] = completion
        # Adding integer zeros leaves the bits of a log-probability as they are.
        self._sum_over_replicas(tokens.view(np.int32))
        return by_group

    def _sum_over_replicas(self, values: np.ndarray) -> None:
        if self._plan.layout.dp > 1:
            for part in torch.from_numpy(values).view(-1).split(BUCKET_BYTES // values.itemsize):
                on_device = part.to(self._device)
                all_reduce(on_device, self._process_groups.dp)
                part.copy_(on_device)
