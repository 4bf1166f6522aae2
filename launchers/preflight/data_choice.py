"""Checks `data.weights` and `data.retire_above`."""

import math

from real_hpc.core.config import DataConfig
from real_hpc.core.errors import UserError, warn
from real_hpc.data.readers.sources import sources_of
from real_hpc.data.store import RowStore
from real_hpc.experiment import Experiment


def check_data_choice(settings: DataConfig) -> None:
    if settings.retire_above == 1:
        raise UserError(
            "no pass rate is above data.retire_above=1; 0.99 leaves out the prompts whose responses all pass"
        )
    weights = settings.weights
    if weights is None:
        return
    sources = sources_of(settings.path)
    if len(weights) != len(sources):
        raise UserError(
            f"data.weights has {len(weights)} entries for {len(sources)} in data.path; "
            "give one for each, or data.weights=null"
        )
    # OmegaConf lets a nested list through as a number.
    are_sound = all(isinstance(each, float | int) and 0 <= each < math.inf for each in weights)
    if not (are_sound and any(weights)):
        raise UserError(f"data.weights must be finite numbers of at least 0, and not all 0; it is {weights}")


def check_rows_can_be_chosen(experiment: Experiment) -> None:
    if experiment.config.data.retire_above is not None:
        _check_retiring(experiment)
    if experiment.config.data.weights:
        _check_sources(experiment, experiment.config.data.weights)


def _check_retiring(experiment: Experiment) -> None:
    config = experiment.config
    if (config.agent.function or config.tools.environment) and not config.data.path:
        raise UserError("data.retire_above leaves out rows, and without data.path every task is a new one")
    graph = experiment.graph
    scorer = graph.calls.get(graph.producers.get("reward", ""))
    if scorer is None or "response" not in {*scorer.inputs, *scorer.outputs}:
        raise UserError(
            "data.retire_above needs the rewards of sampled responses, "
            f"and algorithm={config.algorithm.name} has none here"
        )


def _check_sources(experiment: Experiment, weights: list[float]) -> None:
    if experiment.config.rollout.drop_equal_rewards:
        warn(
            "data.weights gives the shares of the prompts that are started. A batch has the groups that "
            "rollout.drop_equal_rewards keeps, which data_source/SOURCE/prompts counts"
        )
    files = experiment.inputs.data["train"].files
    rows_by_file = RowStore(experiment.rows_file("train"), None).rows_by_file(len(files))
    for file, rows, weight in zip(files, rows_by_file, weights):
        share = experiment.config.batch_size * weight / sum(weights)
        if weight and not rows:
            raise UserError(f"{file.source} has no rows within the length limits; give it a weight of 0")
        if share > len(rows):
            warn(f"{file.source} has {len(rows)} rows for {share:.3g} in each batch, so a batch repeats them")
