"""The groups in the rollout queue, in memory and in a checkpoint."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from real_hpc.models.tensor_files import Streamed, open_tensors

TOKEN = np.dtype([("id", np.int32), ("logprob", np.float32)])


class QueuedGroup(NamedTuple):
    """It is never edited, so a save can hold on to it while sampling goes on."""

    first_round: int
    versions: tuple[int, ...]
    """For each of its rounds, how many iterations had trained the sampling weights."""
    responses: tuple[np.ndarray, ...]
    """Arrays of `TOKEN`."""


QueuedGroups = dict[int, QueuedGroup]
"""By the prompt's position in the data."""


def padded_responses(groups: list[QueuedGroup], responses: int, width: int) -> tuple[Tensor, Tensor]:
    """Ids and log-probabilities, as `Model.generate` returns them."""
    ids = np.full((len(groups), responses, width), -1, np.int64)
    logprobs = np.zeros(ids.shape, np.float32)
    for row, group in enumerate(groups):
        for member, tokens in enumerate(group.responses):
            ids[row, member, : len(tokens)] = tokens["id"]
            logprobs[row, member, : len(tokens)] = tokens["logprob"]
    return torch.from_numpy(ids), torch.from_numpy(logprobs)


def age_metrics(groups: list[QueuedGroup], version: int, round_tokens: int) -> dict[str, float]:
    """A token's age is the number of iterations that have trained the weights since it was sampled."""
    total = count = 0
    for group in groups:
        lengths = np.array([len(tokens) for tokens in group.responses])
        for number, sampled_by in enumerate(group.versions):
            tokens = int(np.clip(lengths - number * round_tokens, 0, round_tokens).sum())
            total, count = total + tokens * (version - sampled_by), count + tokens
    oldest = version - min(group.versions[0] for group in groups)
    return {"token_age": total / count, "oldest_token_age": oldest}


def tensors_to_save(groups: QueuedGroups) -> dict[str, Streamed]:
    """All are int32. docs/formats.md describes them."""
    responses = [tokens for group in groups.values() for tokens in group.responses]
    rows = [[at, group.first_round, len(group.versions)] for at, group in groups.items()]
    lists = {
        "groups": [value for row in rows for value in row],
        "versions": [version for group in groups.values() for version in group.versions],
        "lengths": [len(tokens) for tokens in responses],
    }
    tensors = {
        name: Streamed((len(each),), [torch.tensor(each, dtype=torch.int32)]) for name, each in lists.items()
    }
    parts = [torch.from_numpy(tokens.view(np.int32)) for tokens in responses]
    return tensors | {"tokens": Streamed((sum(lists["lengths"]), 2), parts)}


def read_groups(path: Path, responses: int) -> QueuedGroups:
    file = open_tensors(path)
    versions, lengths = (file.get_tensor(name).tolist() for name in ("versions", "lengths"))
    tokens = file.get_tensor("tokens").flatten().numpy().view(TOKEN)
    members = (part.copy() for part in np.split(tokens, np.cumsum(lengths, dtype=int)))
    rounds = iter(versions)
    return {
        position: QueuedGroup(
            first_round, tuple(itertools.islice(rounds, count)), tuple(itertools.islice(members, responses))
        )
        for position, first_round, count in file.get_tensor("groups").view(-1, 3).tolist()
    }
