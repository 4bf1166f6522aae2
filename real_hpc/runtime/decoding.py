"""Turns responses into text, for stop strings, rewards and samples."""

import functools
from pathlib import Path

from tokenizers import Tokenizer
from torch import Tensor

from real_hpc.experiment import Experiment
from real_hpc.generation.stop_strings import StopStrings
from real_hpc.rewards.signatures import Group
from real_hpc.runtime.batch_transcripts import BatchTranscripts


@functools.cache
def _decoder(folder: Path) -> Tokenizer:
    """Decoding needs no Transformers, whose import would cost every rank seconds."""
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def stop_strings(experiment: Experiment) -> StopStrings | None:
    if not (strings := experiment.config.generation.stop):
        return None
    decoder = _decoder(experiment.folder.tokenizer())
    return StopStrings(strings, functools.partial(decoder.decode, skip_special_tokens=False))


def decode_groups(experiment: Experiment, transcripts: BatchTranscripts, response: Tensor) -> list[Group]:
    decoder, stops = _decoder(experiment.folder.tokenizer()), experiment.inputs.stop_tokens
    groups: list[Group] = []
    for row, members in zip(transcripts.rows, response.tolist()):
        ids = [[token for token in member if token >= 0] for member in members]
        texts = [decoder.decode(each[:-1] if each and each[-1] in stops else each) for each in ids]
        prompt = row.prompt or decoder.decode(row.prompt_ids)
        groups.append({"prompt": prompt, "texts": texts, "ids": ids, "cells": row.cells})
    if not transcripts.has_tools:
        return groups
    for group, conversations in zip(groups, transcripts.conversations(response)):
        group["messages"] = [
            each.messages or [{"role": "assistant", "content": text}]
            for each, text in zip(conversations, group["texts"])
        ]
        if experiment.config.tools.environment:
            group["environments"] = [each.attributes or {} for each in conversations]
    return groups
