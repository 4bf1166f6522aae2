"""The parallel axes, and a call's layout: a mesh of consecutive ranks, and how the axes divide it."""

import itertools
import math
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

Axis = Literal["dp", "tp", "pp", "cp"]
"""Each axis is a field of `Place` and of `Layout`, and a key of plan.json and of a checkpoint's manifest."""
AXES: tuple[Axis, ...] = get_args(Axis)
_NESTING: tuple[Axis, ...] = ("pp", "dp", "cp", "tp")
"""As in Megatron, the index along the last of these axes varies fastest over the ranks."""


class Place(NamedTuple):
    """A rank's index along each axis."""

    dp: int = 0
    tp: int = 0
    pp: int = 0
    cp: int = 0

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
    cp: int = 1
    """The number of context-parallel parts into which a micro-batch's tokens are cut."""
    ep: int = 1
    """This many consecutive ranks of a stage divide the experts. It is no further axis, and adds no ranks."""
    zero3: bool = False
    """Whether the ranks that use the same slice of a parameter each keep only a part of it."""

    @property
    def size(self) -> int:
        return self.stage_size * self.pp

    @property
    def stage_size(self) -> int:
        """The number of ranks that run one pipeline stage, over all replicas."""
        return self.dp * self.cp * self.tp

    @property
    def in_lockstep(self) -> bool:
        """Whether a layer communicates across replicas, so that all of them must make every pass together."""
        return (self.dp > 1) & (self.zero3 or self.cp * self.tp % self.ep > 0)  # the search's dp is an array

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

    def expert_index(self, place: Place) -> int:
        """Which of the `ep` shares of the experts the rank at this place holds."""
        return ((place.dp * self.cp + place.cp) * self.tp + place.tp) % self.ep

    def first_alike(self, place: Place) -> Place:
        """The first place in the same stage that holds the same slices of all parameters."""
        offset = (self.rank(place) - self.first_rank) % math.lcm(self.tp, self.ep)
        return self.place(self.first_rank + offset)._replace(pp=place.pp)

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

    def copy_groups(self) -> list[list[int]]:
        """The sets of ranks that hold the same slices of a stage's dense parameters."""
        return [self.ranks_at(pp=[pp], tp=[tp]) for pp in range(self.pp) for tp in range(self.tp)]

    def expert_groups(self) -> list[list[int]]:
        """The sets of ranks that together hold a stage's experts once."""
        return [list(range(first, first + self.ep)) for first in self.ranks[:: self.ep]]

    def expert_copy_groups(self) -> list[list[int]]:
        """The sets of ranks that hold the same experts."""
        stages = (self.ranks_at(pp=[pp]) for pp in range(self.pp))
        return [ranks[index :: self.ep] for ranks in stages for index in range(self.ep)]

    def replica(self, dp: int) -> list[int]:
        """The ranks that together work on one share of a batch."""
        return self.ranks_at(dp=[dp])

    def rows(self, dp: int, batch_size: int) -> range:
        """The rows of a batch that one replica works on."""
        return range(-(-dp * batch_size // self.dp), -(-(dp + 1) * batch_size // self.dp))

    def replica_of_row(self, row: int, batch_size: int) -> int:
        return row * self.dp // batch_size


ONE_RANK = Layout()
FIRST_PLACE = Place()
