"""Times an operation at sizes that double, until it gets slow or large."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from real_hpc.backend.device import is_out_of_memory, synchronize
from real_hpc.planning.profile import Curve

SLOW_SECONDS = 0.15
POINT_SECONDS = 0.02
# From this size on, an operation that takes longer than a point has no fixed cost left to show.
LARGE_SIZE = 1024

Setup = Callable[[int], Callable[[], object]]
"""From a size to the operation to time."""


class Timer:
    def __init__(self, device: torch.device, *, together: bool = False) -> None:
        """With `together`, all ranks time the same sizes the same number of times, as collectives need."""
        self._device, self._together = device, together

    def _time(self, operation: Callable[[], object], repeats: int) -> float:
        synchronize(self._device)
        start = time.perf_counter()
        for _ in range(repeats):
            operation()
        synchronize(self._device)
        seconds = (time.perf_counter() - start) / repeats
        if not self._together:
            return seconds
        slowest = torch.tensor(seconds, device=self._device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()

    def seconds(self, operation: Callable[[], object]) -> float:
        first = self._time(operation, 1)
        if first > SLOW_SECONDS:
            return min(first, self._time(operation, 1))
        # Repeats run back to back, so that a device's queue stays as full as in real work.
        repeats = max(1, min(50, int(POINT_SECONDS / 3 / first)))
        return statistics.median(self._time(operation, repeats) for _ in range(3))

    def curve(
        self,
        setup: Setup,
        smallest: int,
        largest: int,
        *,
        share: Callable[[int], float] = lambda _: 1.0,
        power: int = 1,
    ) -> Curve:
        """`share` is the part of the timed operation that the curve is to hold, such as one layer of four."""
        sizes: list[float] = []
        seconds: list[float] = []
        size = smallest
        while size <= largest:
            try:
                elapsed = self.seconds(setup(size))
            except RuntimeError as error:
                if self._together or not sizes or not is_out_of_memory(error):
                    raise
                break
            sizes.append(size)
            seconds.append(elapsed * share(size))
            if elapsed > (POINT_SECONDS if size >= LARGE_SIZE else SLOW_SECONDS) and len(sizes) > 1:
                break
            size *= 2
        # More work is never faster, so a point above a later one was disturbed.
        return Curve(sizes, np.minimum.accumulate(seconds[::-1])[::-1].tolist(), power)


def difference(total: Curve, part: Curve) -> Curve:
    """A backward pass cannot run alone, so it is the whole less the forward pass."""
    seconds = [max(whole - float(part(size)), whole / 4) for size, whole in zip(total.sizes, total.seconds)]
    return Curve(total.sizes, seconds, total.power)
