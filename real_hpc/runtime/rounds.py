"""The rounds of an iteration: one for training, and one per batch of held-out rows when it evaluates."""

from dataclasses import dataclass

from real_hpc.experiment import Experiment
from real_hpc.graph import DataflowGraph


@dataclass(frozen=True)
class Round:
    """One batch's pass through the graph."""

    iteration: int
    split: str = "train"
    positions: range = range(0)


def evaluated_calls(graph: DataflowGraph) -> set[str]:
    """An evaluation needs only the reward, or the loss if the graph has no reward."""
    return graph.upstream(graph.producers["reward"]) if "reward" in graph.producers else set(graph.calls)


def evaluation_rounds(experiment: Experiment, iteration: int) -> list[Round]:
    config, held_out = experiment.config, experiment.inputs.data.get("eval")
    if held_out is None or (iteration % config.evaluation.every and iteration != experiment.iterations):
        return []
    rows, size = range(held_out.rows), config.batch_size
    return [Round(iteration, "eval", rows[start : start + size]) for start in rows[::size]]
