"""Turns repeated, noisy timings into a curve that real hardware could have."""

import statistics
from dataclasses import dataclass, field

from real_hpc.estimate.profile import Curve

CLOSE = 1.07
"""Two timings within this factor need no third."""


@dataclass
class Point:
    """The timings of one operation at one size, each from another pass."""

    tolerance: float
    """Other work only adds time, so a timing over this factor times the fastest is rejected."""
    timings: list[float] = field(default_factory=list)
    disturbed: list[float] = field(default_factory=list)
    """Timings that are known to have shared a core. They count only if there are no others."""

    @property
    def _accepted(self) -> list[float]:
        timings = self.timings or self.disturbed
        return [seconds for seconds in timings if seconds <= self.tolerance * min(timings)]

    @property
    def seconds(self) -> float:
        return statistics.median(self._accepted)

    @property
    def steady(self) -> bool:
        if len(self.timings) == 2:
            return max(self.timings) <= CLOSE * min(self.timings)
        return len(self.timings) > 2 and len(self._accepted) >= 2


def never_falling(values: list[float]) -> list[float]:
    """Adjacent values that fall are replaced by their median."""
    pools: list[list[float]] = []
    for value in values:
        pools.append([value])
        while len(pools) > 1 and statistics.median(pools[-2]) > statistics.median(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return [statistics.median(pool) for pool in pools for _ in pool]


def physical_curve(sizes: list[float], seconds: list[float], power: int) -> Curve:
    """More work is never faster, and neither is the same work in smaller pieces."""
    works = [size**power for size in sizes]
    speeds = never_falling([work / value for work, value in zip(works, never_falling(seconds))])
    seconds = [work / speed for work, speed in zip(works, speeds)]
    return Curve(sizes, [min(seconds[at:]) for at in range(len(sizes))], power)


def difference(total: Curve, part: Curve) -> Curve:
    """A backward pass cannot run alone, so its time is the total minus the forward pass."""
    seconds = [max(whole - float(part(size)), whole / 4) for size, whole in zip(total.sizes, total.seconds)]
    return physical_curve(total.sizes, seconds, total.power)
