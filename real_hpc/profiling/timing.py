"""Times an operation at sizes that double, until it gets slow or large."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from real_hpc.backend.collectives import all_reduce, world_group
from real_hpc.backend.device import is_out_of_memory, synchronize
from real_hpc.estimate.profile import Curve

SLOW_SECONDS = 0.15
POINT_SECONDS = 0.02
# From this size on, a curve ends once a run takes over POINT_SECONDS: the fixed cost no longer shows.
LARGE_SIZE = 1024

Operation = Callable[[], object]
Setup = Callable[[int], Operation]
"""Maps a size to the operation to time."""


class Timer:
    def __init__(self, device: torch.device, *, together: bool = False) -> None:
        """With `together`, all ranks time the same sizes the same number of times, as collectives need."""
        self._device, self._together = device, together

    def _time(self, operation: Operation, repeats: int) -> float:
        synchronize(self._device)
        start = time.perf_counter()
        for _ in range(repeats):
            operation()
        synchronize(self._device)
        seconds = (time.perf_counter() - start) / repeats
        if not self._together:
            return seconds
        slowest = torch.tensor(seconds, device=self._device)
        all_reduce(slowest, world_group(), dist.ReduceOp.MAX)
        return slowest.item()

    def seconds(self, operation: Operation) -> float:
        self._time(operation, 1)  # a new size first loads kernels and touches fresh memory
        first = self._time(operation, 1)
        if first > POINT_SECONDS:
            return first if first > SLOW_SECONDS / 2 else (first + self._time(operation, 1)) / 2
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
        """`share` is the fraction of the measured time to record, such as one layer out of four."""
        sizes: list[float] = []
        seconds: list[float] = []
        size = smallest
        while size <= largest:
            try:
                elapsed = self.seconds(operation := setup(size))
                # Time again if growth exceeds the power, because a noisy last point spoils extrapolation.
                if seconds and elapsed * share(size) > 1.15 * 2**power * seconds[-1]:
                    elapsed = min(elapsed, self.seconds(operation))
                del operation
            except RuntimeError as error:
                if self._together or not sizes or not is_out_of_memory(error):
                    raise
                break
            sizes.append(size)
            seconds.append(elapsed * share(size))
            if elapsed > (POINT_SECONDS if size >= LARGE_SIZE else SLOW_SECONDS) and len(sizes) > 1:
                break
            size *= 2
        return Curve(sizes, never_falling(seconds), power)


class BetweenMatmulsTimer(Timer):
    """Times what a collective adds to a stream of matmuls.

    Between matmuls a CPU's caches are cold, and its ranks drift apart and fall asleep. So a collective
    takes several times as long there as when it is repeated back to back.
    """

    def __init__(self, device: torch.device, work: Operation) -> None:
        super().__init__(device, together=True)
        self._work = work

    def seconds(self, operation: Operation) -> float:
        alone = super().seconds(operation)
        repeats = min(12, int(POINT_SECONDS / alone))
        if repeats < 4:
            return alone
        added = [
            self._time(lambda: (self._work(), operation()), repeats) - self._time(self._work, repeats)
            for _ in range(3)
        ]
        return max(alone, statistics.mean(added))


def never_falling(seconds: list[float]) -> list[float]:
    """More work is never faster. Adjacent points that say otherwise are noisy, and get their median."""
    pools: list[list[float]] = []
    for value in seconds:
        pools.append([value])
        while len(pools) > 1 and statistics.median(pools[-2]) > statistics.median(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return [statistics.median(pool) for pool in pools for _ in pool]


def difference(total: Curve, part: Curve) -> Curve:
    """A backward pass cannot run alone, so its time is the total minus the forward pass."""
    seconds = [max(whole - float(part(size)), whole / 4) for size, whole in zip(total.sizes, total.seconds)]
    return Curve(total.sizes, never_falling(seconds), total.power)
