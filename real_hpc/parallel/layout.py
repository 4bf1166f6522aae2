"""The parallel axes, and a call's layout: a mesh of consecutive ranks, and how the axes divide it."""

import itertools
import math
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

Axis = Literal["dp", "tp", "pp"]
"""Each axis is a field of `Place` and of `Layout`, and a key of plan.json and of a checkpoint's manifest."""
AXES: tuple[Axis, ...] = get_args(Axis)
_NESTING: tuple[Axis, ...] = ("pp", "dp", "tp")
"""As in Megatron, the index along the last of these axes varies fastest over the ranks."""


class Place(NamedTuple):
    """A rank's index along each axis."""

    dp: int = 0
    tp: int = 0
    pp: int = 0

    @property
    def leads_replica(self) -> bool:
        return self == Place(dp=self.dp)

    def index_on(self, axis: Axis) -> int:
        return getattr(self, axis)


class Layout(NamedTuple):
    first_rank: int = 0
    dp: int = 1
    """The number of data-parallel replicas."""
    tp: int = 1
    """The number of tensor-parallel ranks per stage."""
    pp: int = 1
    """The number of pipeline stages."""

    @property
    def size(self) -> int:
        return self.dp * self.tp * self.pp

    @property
    def stop_rank(self) -> int:
        return self.first_rank + self.size

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.stop_rank)

    @property
    def degrees(self) -> dict[str, int]:
        """The number of ranks along each axis."""
        return {axis: getattr(self, axis) for axis in AXES}

    @property
    def split(self) -> "Layout":
        """The layout of a single replica that starts at rank 0. It says only how the model is split."""
        return self._replace(first_rank=0, dp=1)

    def stride(self, axis: Axis) -> int:
        """The distance between two ranks that are neighbours along an axis."""
        return math.prod(getattr(self, inner) for inner in _NESTING[_NESTING.index(axis) + 1 :])

    def place(self, rank: int) -> Place:
        offset = rank - self.first_rank
        return Place(**{axis: offset // self.stride(axis) % getattr(self, axis) for axis in AXES})

    def rank(self, place: Place) -> int:
        return self.first_rank + sum(place.index_on(axis) * self.stride(axis) for axis in AXES)

    def ranks_at(self, **indices: Iterable[int]) -> list[int]:
        """The ranks, in order, that have one of the given indices along each axis that is named."""
        offsets = (
            [index * self.stride(axis) for index in indices.get(axis, range(getattr(self, axis)))]
            for axis in _NESTING
        )
        return [self.first_rank + sum(parts) for parts in itertools.product(*offsets)]

    def groups_along(self, axis: Axis) -> list[list[int]]:
        """The sets of ranks that differ only in their index along one axis."""
        stride = self.stride(axis)
        length = stride * getattr(self, axis)
        return [list(range(first, first + length, stride)) for first in self.ranks_at(**{axis: [0]})]

    def replica(self, dp: int) -> list[int]:
        """The ranks that together hold one copy of the model."""
        return self.ranks_at(dp=[dp])

    def rows(self, dp: int, batch_size: int) -> range:
        """The rows of a batch that one replica works on."""
        return range(-(-dp * batch_size // self.dp), -(-(dp + 1) * batch_size // self.dp))

    def replica_of_row(self, row: int, batch_size: int) -> int:
        return row * self.dp // batch_size


ONE_RANK = Layout()
FIRST_PLACE = Place()
