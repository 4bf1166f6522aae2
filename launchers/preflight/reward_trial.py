"""Calls the reward functions before queueing, to find a wrong name, signature, column or ground truth."""

import dataclasses
import difflib
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from real_hpc.core.errors import UserError, warn
from real_hpc.data.columns import BadRow
from real_hpc.data.readers.sources import delimiter_of
from real_hpc.data.store import Row, RowStore
from real_hpc.data.summary import Summary
from real_hpc.data.tokenizer_loading import load_tokenizer
from real_hpc.experiment import Experiment
from real_hpc.inputs import read_inputs
from real_hpc.rewards.functions import FunctionPool, failure_message, failure_of, trainer_state
from real_hpc.rewards.gsm8k import true_number
from real_hpc.rewards.latex import check_expression
from real_hpc.rewards.retokenize import Retokenizer
from real_hpc.rewards.signatures import BUILT_IN, DecodedGroup, label_of, verl_arguments, with_lowered_names
from real_hpc.rewards.truths import (
    ground_truths,
    may_be_thousands_or_decimals,
    refusal,
    refuse_decimal_comma,
    shows_a_decimal_point,
)
from real_hpc.user_code.pool import Outcome

_RESPONSES = ("The answer is 42.", "7", "<think>Add them.</think>\n<answer>\\boxed{5}</answer>\n#### 5")
_ROWS = 3
_SEARCHED_ROWS = 500
"""The size of the sample in which a file's sources are looked for."""
_MOST_SOURCES = 8
_CODING_ERRORS = {
    "KeyError",
    "NameError",
    "ImportError",
    "TypeError",
    "AttributeError",
    "NotImplementedError",
    "FileNotFoundError",
    "UserError",
}
_COLUMNS = {"gsm8k": ("reward_model", "answer"), "math": ("reward_model", "answer", "solution")}
_READERS = {"gsm8k": true_number, "math": check_expression}


def try_reward_functions(
    experiment: Experiment, tokenizer: Any, tried: set[str], environment: dict[str, Any] | None
) -> None:
    """Calls each reward function on a few made-up responses.

    `tried` holds the trials that other points of a sweep have passed. `environment` holds the attributes of
    an environment that was just reset.
    """
    config = experiment.config
    settings = experiment.config.reward
    # With data.overlong=drop, other lengths keep other rows.
    kept_rows = [summary.rows for summary in experiment.inputs.data.values()]
    trial = repr(
        (settings, config.data, kept_rows, config.actor.path, config.algorithm.group_size, config.tools)
    )
    if "reward" not in experiment.graph.models or "reward" in experiment.graph.trainers or trial in tried:
        return
    tried.add(trial)
    if experiment.inputs.models["reward"].own_tokenizer:
        _try_reward_template(experiment)
    if not settings.function:
        return
    _check_ground_truths(experiment)
    # An environment that is not tried here has no attributes, and a function may read them.
    if not settings.trial or (config.tools.environment and environment is None):
        return
    pool = FunctionPool(
        dataclasses.replace(settings, workers=1, retries=min(settings.retries, 1)), config.data.label_key
    )
    state = trainer_state(0, experiment.iterations * experiment.config.algorithm.minibatches, 0.0, 1.0)
    try:
        for summary, rows in _trial_rows(experiment):
            place = f"a trial response to {summary.place(rows[0])}"
            count = experiment.config.algorithm.group_size
            if any(description["reads_labels"] for description in pool.descriptions()):
                _check_labels(summary, rows[0], config.data.label_key)
            groups = [
                _trial_group(tokenizer, summary, row, text, count) for row in rows for text in _RESPONSES
            ]
            for group in groups:
                if environment is not None:
                    group["environments"] = [environment] * count
                if config.has_episodes:
                    group["messages"] = [[{"role": "assistant", "content": text}] for text in group["texts"]]
            if settings.error_score is None:
                pool.score(groups[:1], [place], state)
            else:
                _refuse_coding_errors(pool, groups, place, state, settings.function)
    finally:
        pool.close()


def _trial_rows(experiment: Experiment) -> Iterator[tuple[Summary, list[Row]]]:
    """A few rows of each source in each file that is used, because a function may know only some sources."""
    for split, summary in experiment.inputs.data.items():
        store = RowStore(experiment.rows_file(split), None)
        weights = experiment.config.data.weights if split == "train" else None
        if _may_rely_on_error_score(experiment, split):
            yield summary, store.take(range(min(_ROWS, summary.rows)))
            continue
        for file, rows in enumerate(store.rows_by_file(len(summary.files))):
            if weights and not weights[file]:
                continue
            by_source = defaultdict(list)
            sample = random.Random(0).sample(rows, min(len(rows), _SEARCHED_ROWS))
            for row in store.take(sorted({*rows[:_ROWS], *sample})):
                by_source[summary.data_source(row)].append(row)
            for own in itertools.islice(by_source.values(), _MOST_SOURCES):
                yield summary, own[:_ROWS]


def _trial_group(tokenizer: Any, summary: Summary, row: Row, text: str, count: int) -> DecodedGroup:
    rendered = tokenizer.decode(row.prompt_ids)
    return DecodedGroup(
        prompt=row.prompt,
        texts=[text] * count,
        ids=[tokenizer.encode(text, add_special_tokens=False)] * count,
        cells=summary.all_cells(row.cells),
        rendered_prompt=rendered,
        queries=[rendered + text] * count,
    )


def _check_labels(summary: Summary, row: Row, label_key: str | None) -> None:
    others = [name for name in summary.columns if name not in summary.used_columns]
    if label_of(row.cells, label_key) is None and (others or label_key):
        raise UserError(
            f"a reward function reads OpenRLHF's labels, and {summary.place(row)} has none; "
            f"set data.label_key to one of {summary.columns}"
        )


def _try_reward_template(experiment: Experiment) -> None:
    """A template that rejects all the first prompts would leave the run without a score."""
    retokenizer = Retokenizer(load_tokenizer(experiment.folder.tokenizer("reward")))
    summary = experiment.inputs.data["train"]
    rejections = []
    rows = RowStore(experiment.rows_file("train"), None).take(range(min(_ROWS, summary.rows)))
    for row in rows:
        try:
            retokenizer.tokens(row.prompt or "", _RESPONSES[0], row.arguments or {}, close=True, max_tokens=8)
        except BadRow as error:
            rejections.append(f"{summary.place(row)}: {error}")
    if len(rejections) == len(rows):
        raise UserError(f"the reward model cannot score {rejections[0]}; change the rows, or reward.path")


def _lacks_column(description: dict[str, Any], cells: dict[str, Any]) -> bool:
    """Whether the function gets no ground truth, or its code has a near miss of a column's name."""
    if description["takes_truth"] and verl_arguments("", cells)["ground_truth"] is None:
        return True
    names = {*cells, *(key for cell in cells.values() if isinstance(cell, dict) for key in cell)}
    return any(
        key not in names and difflib.get_close_matches(key, names, cutoff=0.8) for key in description["keys"]
    )


def _is_coding_error(outcome: Outcome, lacks_column: bool) -> bool:
    # A function may return NaN on purpose for a response that it cannot parse, but never a text.
    if outcome.error is None:
        return str(failure_of(outcome)).startswith("it returned '")
    if "NoneType" in outcome.error or "UnboundLocalError" in outcome.error_types:
        return lacks_column  # Otherwise a pattern just did not match the trial's response.
    return bool(_CODING_ERRORS & set(outcome.error_types))


def _refuse_coding_errors(
    pool: FunctionPool, groups: list[DecodedGroup], place: str, state: dict[str, Any], references: list[str]
) -> None:
    """`reward.error_score` is for errors on some responses. It must not hide an error on all responses."""
    outcomes = pool.outcomes([pool.begin(groups[0], state, only_first=True)])
    first = {call.function: outcome for _, call, outcome in outcomes}
    suspects = {
        function
        for function, description in enumerate(pool.descriptions())
        if _is_coding_error(first[function], _lacks_column(description, groups[0]["cells"]))
    }
    later = [pool.begin(group, state, only_first=True) for group in groups[1:] if suspects]
    for _, call, outcome in pool.outcomes(later):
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
                    f"{message}. Other rows and responses of this source fail alike, so every score would be "
                    "reward.error_score. Fix it, or set reward.trial=false"
                )
            warn(message)


def _check_ground_truths(experiment: Experiment) -> None:
    """Reads every row's ground truth as the built-in rewards will."""
    for name, split in itertools.product(_COLUMNS, experiment.inputs.data):
        if name in experiment.config.reward.function and not _may_rely_on_error_score(experiment, split):
            _check_split(experiment, name, split)


def _may_rely_on_error_score(experiment: Experiment, split: str) -> bool:
    """Rows that a run has begun on cannot be mended, so `reward.error_score` may cover the bad ones."""
    return experiment.config.reward.error_score is not None and _has_begun(experiment, split)


def _has_begun(experiment: Experiment, split: str) -> bool:
    """Whether these rows are those of a run that has saved, and not new ones."""
    stored = read_inputs(experiment.folder).data if experiment.folder.saved_checkpoints() else {}
    return split in stored and stored[split].version == experiment.inputs.data[split].version


def _truths(experiment: Experiment, name: str, split: str) -> Iterator[tuple[Row, Any]]:
    has_own_function = any(each not in BUILT_IN for each in experiment.config.reward.function)
    for row in RowStore(experiment.rows_file(split), None):
        cells = with_lowered_names(row.cells)
        values = [cells.get(column) for column in _COLUMNS[name]]
        [truth] = ground_truths(*([value] for value in values))
        if name == "math" and has_own_function and truth is None:
            continue  # In mixed data, such a row belongs to the other function.
        yield row, truth


def _check_split(experiment: Experiment, name: str, split: str) -> None:
    summary = experiment.inputs.data[split]
    delimiters = [delimiter_of(file.source, experiment.config.data) for file in summary.files]
    # A spreadsheet whose decimal mark is the comma saves with one of these delimiters.
    in_doubt = {file for file, delimiter in enumerate(delimiters) if delimiter in (";", "\t")}
    if in_doubt:
        in_doubt -= {
            row.file for row, truth in _truths(experiment, name, split) if shows_a_decimal_point(truth)
        }
    for row, truth in _truths(experiment, name, split):
        try:
            if delimiters[row.file]:  # In other files, as in the MATH data set, 3,5 is a list.
                refuse_decimal_comma(truth)
            if row.file in in_doubt and may_be_thousands_or_decimals(truth):
                raise refusal(
                    truth,
                    "may be thousands or decimals, and no other row shows the file's decimal mark; "
                    "write it as in 1250 or 1.2500",
                )
            _READERS[name](truth)
        except UserError as error:
            columns = " or ".join(_COLUMNS[name]).replace("reward_model", "reward_model.ground_truth")
            message = f"{summary.place(row)}: {error}. The reward {name} reads {columns}"
            if _has_begun(experiment, split):
                message += ". This run keeps its rows, so resume with reward.error_score=0 to score such ones"
            raise UserError(message) from None
