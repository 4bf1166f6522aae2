"""Which slice of a parameter a rank holds.

The blocks in `models/blocks/` state their parameters in these terms. Loading, reallocation, checkpoints,
export and the memory estimate all derive from those statements.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from real_hpc.core.limits import BUCKET_BYTES
from real_hpc.parallel.layout import FIRST_PLACE, ONE_RANK, Layout, Place

SplitAxis = Literal["tp", "ep"]


class Sharding(NamedTuple):
    """How the ranks of an axis divide one dimension of a parameter, in equal units such as heads."""

    axis: SplitAxis
    units: int
    unit_name: str
    """The units' name in the plural, for error messages."""
    dim: int = 0
    may_be_uneven: bool = False
    """Whether the last rank may hold fewer units than the others."""
    may_be_shared: bool = False
    """Whether the axis may have more ranks than units. Consecutive ranks then hold the same unit."""

    def shard_count(self, layout: Layout) -> int:
        """The number of distinct slices."""
        degree = getattr(layout, self.axis)
        return min(degree, self.units) if self.may_be_shared else degree

    def shard_at(self, layout: Layout, place: Place) -> int:
        """The number of the slice that the rank at this place holds."""
        if self.axis == "ep":
            return layout.expert_index(place)
        return place.tp * self.shard_count(layout) // layout.tp

    def units_per_rank(self, layout: Layout) -> int:
        return -(-self.units // getattr(layout, self.axis))

    def error(self, layout: Layout) -> str | None:
        """Why this layout cannot divide the units, or None if it can."""
        degree = getattr(layout, self.axis)
        units = f"the model's {self.units} {self.unit_name}"
        if self.may_be_shared and degree > self.units:
            return f"{self.axis}={degree} is no multiple of {units}" if degree % self.units else None
        if self.units % degree and not self.may_be_uneven:
            return f"{self.axis}={degree} does not divide {units}"
        if (degree - 1) * self.units_per_rank(layout) >= self.units:
            return f"{self.axis}={degree} leaves a rank with none of {units}"
        return None


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    sharding: Sharding | None = None
    """None if every rank of its stage holds the whole parameter."""
    is_buffer: bool = False
    """Whether this is never trained, and is held and exported in float32 whatever the model's dtype."""

    @property
    def dim(self) -> int:
        """The dimension along which spans are counted."""
        return self.sharding.dim if self.sharding else 0

    @property
    def is_adapter(self) -> bool:
        return self.name.endswith((".lora_a", ".lora_b"))

    @property
    def whole(self) -> range:
        return range(self.shape[self.dim])

    @property
    def axis(self) -> SplitAxis | None:
        return self.sharding.axis if self.sharding else None

    def shard_at(self, layout: Layout, place: Place) -> int:
        return self.sharding.shard_at(layout, place) if self.sharding else 0

    def span(self, layout: Layout, place: Place = FIRST_PLACE) -> range:
        """The indices along `dim` that the rank at this place holds. No rank holds more than the first."""
        return self._span_of(layout, self.shard_at(layout, place))

    def shards(self, layout: Layout) -> list[range]:
        """Each distinct span, in the order of `shard_at`."""
        count = self.sharding.shard_count(layout) if self.sharding else 1
        return [self._span_of(layout, shard) for shard in range(count)]

    def _span_of(self, layout: Layout, shard: int) -> range:
        if self.sharding is None:
            return self.whole
        width = self.sharding.units_per_rank(layout) * (self.shape[self.dim] // self.sharding.units)
        return self.whole[shard * width : (shard + 1) * width]

    def shape_of(self, span: range) -> tuple[int, ...]:
        return (*self.shape[: self.dim], len(span), *self.shape[self.dim + 1 :])

    def elements(self, span: range) -> int:
        return math.prod(self.shape_of(span))

    def pieces(self, span: range) -> list[range]:
        """Splits a span into pieces to read one by one, so the host never holds a whole vocabulary table.

        Each piece is contiguous in memory, so a matrix that is split by columns stays in one piece.
        """
        step = len(span) if self.dim else max(1, BUCKET_BYTES // 4 // self.elements(range(1)))
        return [span[start : start + step] for start in range(0, len(span), step)]


@functools.lru_cache(maxsize=4096)
def holders(sharding: Sharding | None, layout: Layout, stage: int, shard: int) -> tuple[int, ...]:
    """The ranks of a stage that hold one slice of a parameter."""
    ranks = layout.ranks_at(pp=[stage])
    if sharding is None:
        return tuple(ranks)
    return tuple(rank for rank in ranks if sharding.shard_at(layout, layout.place(rank)) == shard)


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def count_elements(parameters: Iterable[Parameter], layout: Layout = ONE_RANK) -> int:
    """The number of elements on the first rank, which holds the most."""
    return sum(parameter.elements(parameter.span(layout)) for parameter in parameters)
