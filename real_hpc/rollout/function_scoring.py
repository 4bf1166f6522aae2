"""Runs the reward's functions on a batch, on the rank that leads one of the reward's replicas."""

from collections import defaultdict
from typing import Any

import torch

from real_hpc.core.trajectory import Group
from real_hpc.data.store import RowStore
from real_hpc.experiment import Experiment
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.sharing import exchange_json, gather_json
from real_hpc.rewards.functions import CallResult, FunctionCall, FunctionPool, Scores, trainer_state
from real_hpc.rollout.agents.exchanges import with_shared_prompt
from real_hpc.rollout.batch import BatchTrajectories, Matched, padded_responses
from real_hpc.rollout.early_scoring import EarlyReceiver
from real_hpc.rollout.rounds import Round
from real_hpc.rollout.texts import decode_groups, parse_replies

SECONDS_METRIC = "seconds_per_score"


class FunctionScorer:
    def __init__(self, experiment: Experiment, rows: dict[str, RowStore], device: torch.device) -> None:
        self._experiment = experiment
        self._rows = rows
        self._device = device
        self._pool = FunctionPool(experiment.config.reward, experiment.config.data.label_key)
        self.early = EarlyReceiver(self._begin_group)

    def close(self) -> None:
        self._pool.close()

    def score(self, call: str, ranks: ProcessGroups, current: Round, matched: Matched) -> Scores:
        """The scores of this replica's rows. Functions do not see a group that was dropped."""
        is_early = self._experiment.workload.scores_early
        begun: dict[int, list[FunctionCall]] = {}
        begun_anywhere: set[int] = set()
        if is_early:
            [sampler] = self._experiment.graph.parents[call]
            begun = self.early.take(sampler, current)
            begun_anywhere.update(*gather_json(list(begun), ranks, self._device))
        own_rows = current.own_rows(ranks)
        late = [at for at, row in enumerate(own_rows) if row not in begun_anywhere]
        if self._experiment.config.has_episodes:
            late = [at for at in late if not all(each.is_dropped for each in matched.trajectories[at])]
        calls = self._begin(matched.select(late), current.split, current.iteration)
        begun.update(zip((own_rows[at] for at in late), calls))
        summary = self._experiment.inputs.data[current.split]
        others = [row for row in begun if row not in own_rows]
        rows = dict(zip(own_rows, matched.rows))
        rows.update(zip(others, self._rows[current.split].take([current.positions[row] for row in others])))
        places = {number: summary.place(row) for number, row in rows.items()}
        begun = {row: calls for row, calls in begun.items() if calls}
        results = dict(zip(begun, self._pool.results(list(begun.values()), [places[row] for row in begun])))
        if is_early:
            results = self._to_rows_replicas(results, ranks, current)
        own = {row - own_rows.start: each for row, each in results.items()}
        sizes = [matched.response.shape[1]] * len(own_rows)
        unscorable = {
            (row, member)
            for row, group in enumerate(matched.trajectories)
            for member, trajectory in enumerate(group)
            if not trajectory.can_be_scored
        }
        scores = self._pool.total(own, [places[row] for row in own_rows], sizes, unscorable)
        if is_early and current.split == "train":  # The call's seconds do not show what the functions cost.
            by_replica = gather_json(self._pool.take_busy_seconds(), ranks, self._device)
            seconds, responses = map(sum, zip(*by_replica))
            scores.seconds_per_response = seconds / responses if responses else None
        return scores

    def _to_rows_replicas(
        self, results: dict[int, list[CallResult]], ranks: ProcessGroups, current: Round
    ) -> dict[int, list[CallResult]]:
        """A group is scored before its row in the batch is known, and so on any replica."""
        outgoing: dict[int, list[Any]] = defaultdict(list)
        for row, own in results.items():
            outgoing[ranks.layout.replica_of_row(row, len(current.positions))].append((row, own))
        incoming = exchange_json(outgoing, ranks.dp, self._device)
        return {row: [CallResult(*each) for each in own] for rows in incoming for row, own in rows}

    def _begin_group(self, group: Group, split: str, iteration: int) -> list[FunctionCall]:
        if all(each.is_dropped for each in group.trajectories):
            return []
        group = with_shared_prompt(group, self._experiment.config)
        rows = self._rows[split].take([group.position])
        trajectories = BatchTrajectories(self._experiment.config, [group.position], rows)
        trajectories.add([group])
        longest = max(len(each.ids) for each in group.trajectories)
        response, _ = padded_responses([group], len(group.trajectories), longest)
        [calls] = self._begin(trajectories.matched(response), split, iteration)
        return calls

    def _begin(self, matched: Matched, split: str, iteration: int) -> list[list[FunctionCall]]:
        experiment = self._experiment
        if not matched.rows:
            return []
        groups = decode_groups(experiment, matched, with_queries=self._pool.takes_queries)
        parse_replies(experiment, matched.rows, groups)
        for group in groups:
            group["cells"] = experiment.inputs.data[split].all_cells(group["cells"])
        state = self._trainer_state(iteration - 1 if split == "train" else iteration)
        return [self._pool.begin(group, state) for group in groups]

    def _trainer_state(self, iterations_done: int) -> dict[str, Any]:
        experiment = self._experiment
        minibatches = experiment.config.algorithm.minibatches
        return trainer_state(
            updates_done=experiment.updates_before(iterations_done + 1, minibatches),
            all_updates=experiment.updates_before(experiment.iterations + 1, minibatches),
            epoch=experiment.epochs_after(iterations_done),
            epochs=experiment.epochs_after(experiment.iterations),
        )
