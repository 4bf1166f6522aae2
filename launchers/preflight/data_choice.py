"""Checks `data.weights`, `data.retire_above`, and what counts as a pass."""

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
    _check_pass_score(experiment)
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


def _check_pass_score(experiment: Experiment) -> None:
    """A response passes by the sum of its scores, which a reward for the format alone may reach."""
    config = experiment.config
    retires = config.data.retire_above is not None
    if not (retires or config.data.eval_path) or "reward" not in experiment.graph.models:
        return
    weights = experiment.score_weights
    if len(weights) < 2:
        return
    pass_score = config.evaluation.pass_score
    enough = [name for name, weight in weights.items() if weight >= pass_score]
    remedy = "Change evaluation.pass_score or reward.weights"
    if "gsm8k_format" in enough:
        problem = f"a wrong answer in the format of gsm8k_format reaches evaluation.pass_score={pass_score:g}"
        if retires:
            raise UserError(f"{problem}, so data.retire_above would leave out unsolved prompts. {remedy}")
        warn(f"{problem}, so pass@k counts it. {remedy}")
    elif retires and len(enough) > 1:
        warn(
            f"a score of 1 from any one of {', '.join(enough)} reaches evaluation.pass_score={pass_score:g}, "
            f"and data.retire_above takes that as solved. {remedy} if that is not meant"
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
