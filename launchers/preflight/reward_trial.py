"""Calls the reward functions before queueing, to find a wrong name, signature or column."""

import dataclasses
import difflib
from typing import Any

from real_hpc.data.store import RowStore
from real_hpc.errors import UserError, warn
from real_hpc.experiment import Experiment
from real_hpc.rewards.functions import FunctionPool, failure_message, failure_of, trainer_state
from real_hpc.rewards.signatures import Group, verl_arguments
from real_hpc.user_processes.pool import Outcome

_RESPONSES = ("The answer is 42.", "7", "<think>Add them.</think>\n<answer>\\boxed{5}</answer>\n#### 5")
_ROWS = 3
_CODING_ERRORS = {
    "KeyError",
    "NameError",
    "ImportError",
    "TypeError",
    "AttributeError",
    "NotImplementedError",
}
_CODING_ERRORS |= {"FileNotFoundError", "UserError"}


def try_reward_functions(
    experiment: Experiment, tokenizer: Any, tried: set[str], environment: dict[str, Any] | None
) -> None:
    """`tried` holds the trials that other points of a sweep have passed. `environment` has its attributes."""
    config, settings = experiment.config, experiment.config.reward
    trial = repr((settings, config.data, config.actor.path, config.algorithm.group_size, config.tools))
    if config.tools.environment and environment is None:
        return  # it is not tried here, and a function may read it
    if not (settings.function and settings.trial and "reward" in experiment.graph.models) or trial in tried:
        return
    tried.add(trial)
    pool = FunctionPool(dataclasses.replace(settings, workers=1, retries=min(settings.retries, 1)))
    state = trainer_state(0, experiment.iterations * experiment.config.algorithm.minibatches, 0.0, 1.0)
    try:
        for split, summary in experiment.inputs.data.items():
            rows = RowStore(experiment.folder.rows(split), None).take(range(min(_ROWS, summary.rows)))
            place, count = (
                f"a trial response to {summary.place(rows[0])}",
                experiment.config.algorithm.group_size,
            )
            groups = [
                Group(
                    prompt=row.prompt,
                    texts=[text] * count,
                    ids=[tokenizer.encode(text, add_special_tokens=False)] * count,
                    cells=summary.all_cells(row.cells),
                )
                for row in rows
                for text in _RESPONSES
            ]
            for group in groups if environment is not None else []:
                group["environments"] = [environment or {}] * count
            if settings.error_score is None:
                pool.score(groups[:1], [place], state)
            else:
                _refuse_coding_errors(pool, groups, place, state, settings.function)
    finally:
        pool.close()


def _lacks_column(description: dict[str, Any], cells: dict[str, Any]) -> bool:
    """Whether the function gets no ground truth, or its code has a near miss of a column's name."""
    if description["takes_truth"] and verl_arguments("", cells)["ground_truth"] is None:
        return True
    names = {*cells, *(key for cell in cells.values() if isinstance(cell, dict) for key in cell)}
    return any(
        key not in names and difflib.get_close_matches(key, names, cutoff=0.8) for key in description["keys"]
    )


def _is_coding_error(outcome: Outcome, lacks_column: bool) -> bool:
    if outcome.error is None:  # NaN may be meant for a response that cannot be parsed, but a text is not
        return str(failure_of(outcome)).startswith("it returned '")
    if "NoneType" in outcome.error or "UnboundLocalError" in outcome.error_types:
        return lacks_column  # or else a pattern did not match the trial's response
    return bool(_CODING_ERRORS & set(outcome.error_types))


def _refuse_coding_errors(
    pool: FunctionPool, groups: list[Group], place: str, state: dict[str, Any], references: list[str]
) -> None:
    """`reward.error_score` is for faults of some responses, and must not hide one that all of them meet."""
    first = {call.function: outcome for call, outcome in pool.call_all(groups[:1], state, only_first=True)}
    suspects = {
        function
        for function, description in enumerate(pool.descriptions())
        if _is_coding_error(first[function], _lacks_column(description, groups[0]["cells"]))
    }
    for call, outcome in pool.call_all(groups[1:] if suspects else [], state, only_first=True):
        earlier = first[call.function]
        # A KeyError that names another key each time comes from the response.
        alike = outcome.error == earlier.error or "KeyError" not in earlier.error_types
        if not (alike and failure_of(outcome) and outcome.error_types == earlier.error_types):
            suspects.discard(call.function)
    for function, reference in enumerate(references):
        if cause := failure_of(first[function]):
            message = failure_message(reference, place, cause)
            if function in suspects:
                raise UserError(
                    f"{message}. Other rows and responses fail alike, so every score would be "
                    "reward.error_score. Fix it, or set reward.trial=false"
                )
            warn(message)
