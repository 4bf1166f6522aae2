"""Shares values among the ranks of a call: totals, and host data of which each rank knows a part.

Everything here is an all-reduce, because sends between pairs would open NCCL links, which take memory.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.core.limits import BUCKET_BYTES
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.placement import overlap

Json = TypeVar("Json")


class Mean(float):
    """A float that knows how many values it is the mean of."""

    count: float

    def __new__(cls, value: float, count: float = 1.0) -> "Mean":
        mean = super().__new__(cls, value)
        mean.count = count
        return mean


def mean_over_replicas(values: Tensor, groups: ProcessGroups) -> Mean:
    own_count = values.new_full((), values.numel(), dtype=torch.float64)
    totals = torch.stack([values.sum(dtype=torch.float64), own_count])
    all_reduce(totals, groups.dp)
    total, count = totals.tolist()
    return Mean(total / count if count else math.nan, count)


def max_over_replicas(values: Tensor, groups: ProcessGroups) -> float:
    """Returns minus infinity if no replica has a value."""
    values = values.flatten().double()
    largest = torch.cat([values, values.new_full((1,), -math.inf)]).max()
    all_reduce(largest, groups.dp, dist.ReduceOp.MAX)
    return largest.item()


def _sum_in_place(values: np.ndarray, groups: Sequence[dist.ProcessGroup], device: torch.device) -> None:
    for group in groups:
        if group.size() == 1 or not values.size:
            continue
        for part in torch.from_numpy(values).split(BUCKET_BYTES // values.itemsize):
            on_device = part.to(device)
            all_reduce(on_device, group)
            part.copy_(on_device)


def share_words(
    own: np.ndarray, slot: int, slots: int, groups: Sequence[dist.ProcessGroup], device: torch.device
) -> np.ndarray:
    """Joins the ranks' int32 arrays in the order of their slots. Only one rank per slot may give words."""
    lengths = np.zeros(slots, np.int64)
    lengths[slot] = len(own)
    _sum_in_place(lengths, groups, device)
    words = np.zeros(lengths.sum(), np.int32)
    start = lengths[:slot].sum()
    words[start : start + len(own)] = own
    _sum_in_place(words, groups, device)  # adding integer zeros changes no bit
    return words


def exchange_words(
    outgoing: Mapping[int, np.ndarray], group: dist.ProcessGroup, device: torch.device
) -> np.ndarray:
    """Sends int32 arrays to some of a group's ranks. Returns those that this rank was sent, joined.

    All words pass through each rank's device, a bucket at a time, but its host copies only its own.
    """
    rank = group.rank()
    lengths = np.zeros((group.size(), group.size()), np.int32)  # [receiver, sender]
    for receiver, words in outgoing.items():
        lengths[receiver, rank] = len(words)
    _sum_in_place(lengths.reshape(-1), [group], device)
    stops = lengths.cumsum(dtype=np.int64).reshape(lengths.shape)
    starts = stops - lengths
    received = np.empty(lengths[rank].sum(), np.int32)
    total = int(stops[-1, -1])
    for start in range(0, total, BUCKET_BYTES // 4):
        span = range(start, min(total, start + BUCKET_BYTES // 4))
        bucket = torch.zeros(len(span), dtype=torch.int32, device=device)
        for receiver, words in outgoing.items():
            on_host, in_bucket = _common_words(words, int(starts[receiver, rank]), bucket, span)
            in_bucket.copy_(on_host)
        all_reduce(bucket, group)
        on_host, in_bucket = _common_words(received, int(starts[rank, 0]), bucket, span)
        on_host.copy_(in_bucket)
    return received


def _common_words(words: np.ndarray, start: int, bucket: Tensor, span: range) -> tuple[Tensor, Tensor]:
    """Two views of the same words. Among all ranks' words, `words` is at `start` and `bucket` at `span`."""
    common = overlap(range(start, start + len(words)), span)
    on_host = torch.from_numpy(words)[common.start - start :][: len(common)]
    return on_host, bucket[common.start - span.start :][: len(common)]


def exchange_json(outgoing: Mapping[int, Json], group: dist.ProcessGroup, device: torch.device) -> list[Json]:
    """As `exchange_words`, for one value per receiver."""
    words = {receiver: _words_of(json.dumps(value).encode() + b"\n") for receiver, value in outgoing.items()}
    return [json.loads(line) for line in exchange_words(words, group, device).tobytes().splitlines()]


def _words_of(text: bytes) -> np.ndarray:
    """Up to three spaces are put before the text, to fill its words."""
    return np.frombuffer(bytearray(b" " * (-len(text) % 4) + text), np.int32)


def share_lines(
    own: bytes, slot: int, slots: int, groups: Sequence[dist.ProcessGroup], device: torch.device
) -> bytes:
    """As `share_words`, for text that may gain spaces at its start."""
    return share_words(_words_of(own), slot, slots, groups, device).tobytes()


def gather_json(value: Json, groups: ProcessGroups, device: torch.device) -> list[Json]:
    """Every replica's value, as its leading rank gave it. All ranks of the mesh call this together."""
    if groups.layout.size == 1:
        return [value]
    line = json.dumps(value).encode() + b"\n" if groups.place.leads_replica else b""
    lines = share_lines(
        line, groups.place.dp, groups.layout.dp, (groups.tp, groups.copies, groups.pp), device
    )
    return [json.loads(each) for each in lines.splitlines()]
