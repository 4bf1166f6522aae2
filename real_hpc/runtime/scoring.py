"""The reward as algorithms see it: the weighted sum of a model's score and of Python functions."""

import functools
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.data.readers.sources import row_place
from real_hpc.data.store import Row
from real_hpc.data.tokenizing import load_tokenizer
from real_hpc.errors import UserError
from real_hpc.experiment import Experiment
from real_hpc.plans.layout import Layout
from real_hpc.rewards.functions import FunctionPool
from real_hpc.rewards.retokenize import retokenize
from real_hpc.rewards.signatures import Group
from real_hpc.runtime.hosted import HostedModel, Responses


@functools.cache
def _decoder(folder: Path) -> Tokenizer:
    """Decoding needs no Transformers, whose import would cost every rank seconds."""
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def decode_groups(experiment: Experiment, rows: list[Row], response: Tensor) -> list[Group]:
    decoder, stops = _decoder(experiment.folder.tokenizer()), experiment.inputs.stop_tokens
    groups: list[Group] = []
    for row, members in zip(rows, response.tolist()):
        ids = [[token for token in member if token >= 0] for member in members]
        texts = [decoder.decode(each[:-1] if each and each[-1] in stops else each) for each in ids]
        prompt = row.prompt or decoder.decode(row.prompt_ids)
        groups.append({"prompt": prompt, "texts": texts, "ids": ids, "cells": row.cells})
    return groups


class Scorer:
    def __init__(self, experiment: Experiment, hosted: HostedModel, device: torch.device) -> None:
        self._experiment, self._hosted, self._device = experiment, hosted, device
        self._settings = experiment.config.reward
        # A chat is rendered again, because reward models are trained on the template's closing tokens too.
        inputs = experiment.inputs
        self._model_reads_text = inputs.data["train"].chat or inputs.models["reward"].own_tokenizer
        runs_functions = any(groups.place.leads_replica for groups in hosted.groups.values())
        self._pool = FunctionPool(self._settings) if self._settings.function and runs_functions else None

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    @functools.cached_property
    def _tokenizer(self) -> Any:
        own = self._experiment.inputs.models["reward"].own_tokenizer
        return load_tokenizer(self._experiment.folder.tokenizer("reward" if own else "actor"))

    def score(
        self, layout: Layout, split: str, rows: list[Row], responses: Responses
    ) -> tuple[Tensor, float]:
        """Scores [prompts, responses], and the number of failed function calls, summed over replicas."""
        groups = self._hosted.groups[layout]
        reads_text = self._settings.function or self._model_reads_text
        decoded = decode_groups(self._experiment, rows, responses.response) if reads_text else []
        retokenized = functools.partial(self._retokenize, decoded) if self._model_reads_text else None
        scores = (
            self._hosted.score(layout, responses._replace(retokenized=retokenized))
            * self._settings.model_weight
        )
        summary = self._experiment.inputs.data[split]
        places = [row_place(summary.source, row.number) for row in rows]
        if not_finite := (~scores.isfinite()).any(1).nonzero()[:1].flatten().tolist():
            raise UserError(f"the reward model's score is not finite for {places[not_finite[0]]}")
        if not self._settings.function:
            return scores, 0.0
        added, failures = torch.zeros_like(scores), torch.zeros((), device=self._device)
        if groups.place.leads_replica and self._pool and rows:
            for group in decoded:
                group["cells"] = summary.all_cells(group["cells"])
            totals, failed = self._pool.score(decoded, places)
            added, failures = torch.tensor(totals, device=self._device), failures + failed
        for process_group in (groups.tp, groups.pp):
            if rows:
                all_reduce(added, process_group)
        groups.reduce_over_mesh(failures)
        return scores + added, failures.item()

    def _retokenize(self, decoded: list[Group], max_tokens: int, add_end: bool) -> list[list[int]]:
        stops = self._experiment.inputs.stop_tokens
        return [
            retokenize(
                self._tokenizer,
                group["prompt"],
                text,
                close=add_end and ids[-1] in stops,
                max_tokens=max_tokens,
            )
            for group in decoded
            for text, ids in zip(group["texts"], group["ids"])
        ]
