"""The rounds of an iteration: one for training, and one per batch of held-out rows when it evaluates."""

from dataclasses import dataclass
from typing import Any

from real_hpc.config import Config
from real_hpc.experiment import Experiment


@dataclass(frozen=True)
class Round:
    """One batch's pass through the graph."""

    iteration: int
    split: str = "train"
    positions: range = range(0)
    members: range | None = None
    """Which of each prompt's responses it samples, if `evaluation.responses` decides that."""

    def as_message(self) -> list[Any]:
        spans = (None if span is None else [span.start, span.stop] for span in (self.positions, self.members))
        return [self.iteration, self.split, *spans]

    @staticmethod
    def from_message(message: list[Any]) -> "Round":
        iteration, split, positions, members = message
        return Round(iteration, split, range(*positions), members and range(*members))


def evaluation_rounds(experiment: Experiment, iteration: int) -> list[Round]:
    evaluation = experiment.workload.evaluation
    if evaluation is None or not evaluation.follows(iteration, experiment.iterations):
        return []
    batches = evaluation.batches(experiment.graph, experiment.config.batch_size)
    return [Round(iteration, "eval", *batch) for batch in batches]


def sample_limit(config: Config, current: Round, responses: int) -> int:
    """How many of a round's responses are written out. An evaluation keeps whole groups."""
    limit = config.logging.samples if current.split == "train" else config.evaluation.samples
    if limit < 0:
        return len(current.positions) * responses
    if current.split == "train":
        return limit
    prompts = -(-limit // (config.evaluation.responses or responses))
    return max(0, prompts - current.positions.start) * responses
