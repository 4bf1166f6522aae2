"""The rounds of an iteration: one for training, and more for the rollout queue and an evaluation."""

from typing import TYPE_CHECKING

import msgspec

from real_hpc.experiment import Experiment
from real_hpc.planning.plans.compiler import Part

if TYPE_CHECKING:  # The launch imports this file, and Megatron's import takes seconds.
    from real_hpc.parallel.groups import ProcessGroups


class ScoringOrder(msgspec.Struct, frozen=True):
    """Groups of a sampling round that take their places in later batches in the order in which they end."""

    positions: list[int]
    iterations: list[int]
    """For the first, second and later of them to end, the iteration that scores it.

    The list stops where that is not known yet, and at the run's end.
    """


class Round(msgspec.Struct, frozen=True, omit_defaults=True):
    """One batch's pass through the graph, or through a part of it."""

    iteration: int
    split: str = "train"
    positions: list[int] = []
    """The positions of its rows in the data."""
    members: list[int] | None = None
    """Which of each prompt's responses the round samples, if `evaluation.responses` decides that."""
    part: Part = Part.TRAINING
    queued: list[int] = []
    """The positions of all groups that the rollout queue still needs."""
    number: int = 0
    """The round's number among the rounds that sample for the queue. It seeds the noise of new groups."""
    scores: list[list[float | None]] | None = None
    """The batch's rewards, if it was scored ahead. None marks an unscored response."""
    named_scores: list[list[dict[str, float | None]]] = []
    """Each scorer's own scores, if the batch was scored ahead."""
    scoring_orders: list[ScoringOrder] = []
    """A sampling round has one, or one for each source if every batch must hold the sources' shares."""

    @property
    def version(self) -> int:
        """How many iterations have trained the weights with which the round samples."""
        return self.iteration - 1 if self.split == "train" else self.iteration

    def own_rows(self, groups: "ProcessGroups") -> range:
        """The rows of the batch that belong to this rank's replica."""
        return groups.layout.rows(groups.place.dp, len(self.positions))

    def own_positions(self, groups: "ProcessGroups") -> list[int]:
        return [self.positions[row] for row in self.own_rows(groups)]


def evaluation_rounds(experiment: Experiment, iteration: int) -> list[Round]:
    evaluation = experiment.workload.evaluation
    if evaluation is None or not evaluation.follows(iteration, experiment.iterations):
        return []
    return [
        Round(iteration, "eval", list(rows), None if members is None else list(members))
        for rows, members in evaluation.batches(experiment.graph, experiment.config.batch_size)
    ]
