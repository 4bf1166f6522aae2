"""Turns responses into text and messages, for stop strings, rewards and samples."""

import functools
import itertools
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from real_hpc.core.files import read_json
from real_hpc.core.trajectory import Trajectory, true_spans
from real_hpc.data.store import Row
from real_hpc.data.tokenizer_loading import load_tokenizer
from real_hpc.experiment import Experiment
from real_hpc.generation.stop_strings import StopStrings
from real_hpc.rewards.signatures import DecodedGroup
from real_hpc.rollout.batch import Matched, sampled_flags
from real_hpc.rollout.tools.chat_format import ChatFormat


@functools.cache
def _decoder(folder: Path) -> Tokenizer:
    """Decoding needs no Transformers, whose import would cost every rank seconds."""
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@functools.cache
def _reply_parser(folder: Path, stop_tokens: tuple[int, ...]) -> ChatFormat | None:
    if not read_json(folder / "tokenizer_config.json").get("response_template"):
        return None
    return ChatFormat(load_tokenizer(folder), stop_tokens)


def stop_strings(experiment: Experiment) -> StopStrings | None:
    strings = experiment.config.generation.stop or []
    if not (
        strings or experiment.config.agent.function
    ):  # An agent's requests may bring strings of their own.
        return None
    decoder = _decoder(experiment.folder.tokenizer())
    return StopStrings(strings, functools.partial(decoder.decode, skip_special_tokens=False))


def response_text(experiment: Experiment, ids: list[int]) -> str:
    is_closed = bool(ids) and ids[-1] in experiment.inputs.stop_tokens
    return _decoder(experiment.folder.tokenizer()).decode(ids[:-1] if is_closed else ids)


def decode_groups(
    experiment: Experiment, matched: Matched, *, with_queries: bool = False
) -> list[DecodedGroup]:
    """The texts have only what the model sampled, so that no tool's output can earn a reward."""
    decoder = _decoder(experiment.folder.tokenizer())
    groups: list[DecodedGroup] = []
    for row, members, trajectories in zip(matched.rows, matched.response.numpy(), matched.trajectories):
        ids = [member[member >= 0].tolist() for member in members]
        turns = list(map(_sampled_turns, ids, trajectories)) if trajectories else [[each] for each in ids]
        turn_texts = [[response_text(experiment, turn) for turn in own] for own in turns]
        group: DecodedGroup = {
            "prompt": row.prompt or decoder.decode(row.prompt_ids),
            "texts": ["".join(own) for own in turn_texts],
            "ids": ids,
            "cells": row.cells,
        }
        if with_queries:
            queries = [list(itertools.chain(row.prompt_ids, *own)) for own in turns]
            group["rendered_prompt"] = decoder.decode(row.prompt_ids, skip_special_tokens=False)
            group["queries"] = decoder.decode_batch(queries, skip_special_tokens=False)
        if trajectories:
            group["messages"] = list(map(messages_of, trajectories, turn_texts))
        if experiment.config.tools.environment:
            group["environments"] = [each.attributes for each in trajectories]
        groups.append(group)
    return groups


def _sampled_turns(ids: list[int], trajectory: Trajectory) -> list[list[int]]:
    return [ids[span] for span in true_spans(sampled_flags(trajectory, len(ids)))]


def messages_of(trajectory: Trajectory, turn_texts: list[str]) -> list[dict[str, Any]]:
    """If the algorithm has cut a response, its last turn was never parsed and is given as plain text."""
    if trajectory.has_ended and trajectory.messages:
        return trajectory.messages
    parsed = sum(message["role"] == "assistant" for message in trajectory.messages)
    return [*trajectory.messages, {"role": "assistant", "content": "".join(turn_texts[parsed:])}]


def parse_replies(experiment: Experiment, rows: list[Row], groups: list[DecodedGroup]) -> None:
    """As in TRL, a tokenizer with a `response_template` gives rewards parsed replies even without tools."""
    for group, row in zip(groups, rows):
        if experiment.config.has_episodes or not isinstance(row.prompt, list):
            continue
        if parser := _reply_parser(experiment.folder.tokenizer(), tuple(experiment.inputs.stop_tokens)):
            turns = (parser.read(ids, row.prompt_ids, row.arguments or {}) for ids in group["ids"])
            group["messages"] = [[turn.message] for turn in turns]
