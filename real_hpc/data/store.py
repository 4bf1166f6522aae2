"""The tokenized rows, memory-mapped so that no rank loads them all, and the order in which they are read."""

import bisect
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

SCHEMA = pa.schema(
    {
        "prompt_ids": pa.list_(pa.int32()),
        "response_ids": pa.list_(pa.list_(pa.int32())),
        "number": pa.int64(),
        "row": pa.large_string(),
        "mask": pa.list_(pa.bool_()),
    }
)
_CHOSEN = 2**32
"""A position below this lies in the endless stream of epochs. A higher one names its row directly."""


class Row(NamedTuple):
    prompt_ids: list[int]
    response_ids: list[list[int]]
    number: int
    """The line or row number in the user's file."""
    prompt: Any
    """The prompt as the model receives it: a text or messages."""
    given: Any
    """The prompt as it appears in the data."""
    cells: dict[str, Any]
    mask: list[bool] | None = None
    """Which tokens of the completion are trained. None means all."""
    file: int = 0
    """The index of the row's file in `data.path`."""
    arguments: dict[str, Any] | None = None
    """The chat template's arguments."""
    place_in_data: int = 0
    """The row's number among the kept rows of all files, from 0."""


def chosen_position(draw: int, place_in_data: int) -> int:
    """The position of a row that was drawn out of turn. Each draw has its own, and they rise."""
    return (draw + 1) * _CHOSEN + place_in_data


def draw_of(position: int) -> int:
    """How many rows the run had taken before the row at this position."""
    return position if position < _CHOSEN else position // _CHOSEN - 1


@functools.lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    # numpy never changes RandomState's streams, so a resumed run sees the same order after an upgrade.
    return np.random.RandomState([seed, epoch]).permutation(rows)


class RowStore:
    def __init__(self, path: Path, shuffle_seed: int | None) -> None:
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        self._batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
        self._starts = np.cumsum([0] + [len(batch) for batch in self._batches])
        self._seed = shuffle_seed

    def __len__(self) -> int:
        return int(self._starts[-1])

    def epoch_order(self, epoch: int) -> np.ndarray:
        return np.arange(len(self)) if self._seed is None else _epoch_order(len(self), self._seed, epoch)

    def index_of(self, position: int) -> int:
        """The `place_in_data` of the row at a position."""
        if position >= _CHOSEN:
            return position % _CHOSEN
        epoch, index = divmod(position, len(self))
        return index if self._seed is None else int(self.epoch_order(epoch)[index])

    def take(self, positions: Sequence[int]) -> list[Row]:
        return [self._row_at(self.index_of(position)) for position in positions]

    def rows_by_file(self, files: int) -> list[range]:
        """Each file's rows, which lie together."""
        edges = [
            bisect.bisect_left(range(len(self)), file, key=lambda index: self._row_at(index).file)
            for file in range(files + 1)
        ]
        return [range(start, stop) for start, stop in itertools.pairwise(edges)]

    def __iter__(self) -> Iterator[Row]:
        """Each row once, in the order of the files."""
        rows = (values for batch in self._batches for values in batch.to_pylist())
        return itertools.starmap(_row_of, enumerate(rows))

    def _row_at(self, index: int) -> Row:
        batch = int(np.searchsorted(self._starts, index, side="right")) - 1
        return _row_of(index, self._batches[batch].slice(index - self._starts[batch], 1).to_pylist()[0])


def _row_of(index: int, values: dict[str, Any]) -> Row:
    """The column `row` holds, as JSON, the fields that have no column of their own."""
    other_fields = json.loads(values.pop("row"))
    return Row(**values, **other_fields, place_in_data=index)


def padded(sequences: Sequence[Sequence[int]], width: int) -> Tensor:
    tensor = torch.full((len(sequences), width), -1)
    for row, ids in zip(tensor, sequences):
        row[: len(ids)] = torch.tensor(ids, dtype=torch.long)
    return tensor
