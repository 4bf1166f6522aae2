"""Calls the reward functions before queueing, to find a wrong name, signature or column."""

import dataclasses
from typing import Any

from real_hpc.data.store import RowStore
from real_hpc.errors import UserError, warn
from real_hpc.experiment import Experiment
from real_hpc.rewards.functions import FunctionPool, failure_message, failure_of, trainer_state
from real_hpc.rewards.signatures import Group
from real_hpc.user_processes.pool import Outcome

_RESPONSES = ("The answer is 42.", "7", "<think>Add them.</think>\n<answer>\\boxed{5}</answer>\n#### 5")
_ROWS = 3
_CODING_ERRORS = {"UserError", "KeyError", "NameError", "ImportError", "TypeError", "FileNotFoundError"}


def try_reward_functions(experiment: Experiment, tokenizer: Any) -> None:
    settings = experiment.config.reward
    pool = FunctionPool(dataclasses.replace(settings, workers=1))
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
            if settings.error_score is None:
                pool.score(groups[:1], [place], state)
            else:
                _refuse_coding_errors(pool, groups, place, state, settings.function)
    finally:
        pool.close()


def _is_coding_error(outcome: Outcome) -> bool:
    # Indexing a pattern's failed match gives a TypeError too, and that depends on the response.
    return bool(_CODING_ERRORS & set(outcome.error_types)) and "subscriptable" not in str(outcome.error)


def _refuse_coding_errors(
    pool: FunctionPool, groups: list[Group], place: str, state: dict[str, Any], references: list[str]
) -> None:
    """`reward.error_score` is for faults of some responses, and must not hide one that all of them meet."""
    first = list(pool.call_all(groups[:1], state))
    suspects = any(_is_coding_error(outcome) for _, outcome in first)
    tried = first + list(pool.call_all(groups[1:], state)) if suspects else first
    for function, reference in enumerate(references):
        outcomes = [outcome for call, outcome in tried if call.function == function]
        if cause := failure_of(outcomes[0]):
            message = failure_message(reference, place, cause)
            if _is_coding_error(outcomes[0]) and all(each.error == cause for each in outcomes):
                raise UserError(
                    f"{message}. Other rows and responses fail alike, so every score would be "
                    "reward.error_score. Fix it, or set reward.trial=false"
                )
            warn(message)
