"""Times operations at sizes that double, in several passes, so that no curve depends on one moment."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from real_hpc.backend.collectives import all_reduce, world_group
from real_hpc.backend.contention import compute_clock, has_own_core
from real_hpc.backend.device import is_out_of_memory, synchronize
from real_hpc.estimate.profile import Curve
from real_hpc.profiling.points import Point, physical_curve

SLOW_SECONDS = 0.15
POINT_SECONDS = 0.02
# From this size on, a curve ends once a run takes over POINT_SECONDS: the fixed cost no longer shows.
LARGE_SIZE = 1024
TIMING_SECONDS, MOST_REPEATS = 0.008, 50
STEADY_SHARE = 0.8
"""Measurements are steady if at least this share of their points are."""

Operation = Callable[[], object]
Setup = Callable[[int], Operation]
"""Maps a size to the operation to time."""


class Timer:
    """Each pass asks for the same curves in the same order, and times only the points that are not steady."""

    tolerance = 1.25

    def __init__(self, device: torch.device, *, together: bool = False) -> None:
        """With `together`, all ranks time the same sizes the same number of times, as collectives need."""
        self._device, self._together, self._clock = device, together, compute_clock(device)
        self._points: dict[tuple[int, int], Point] = {}
        self.start_pass()

    def start_pass(self) -> None:
        self._curves = 0
        self._used: list[Point] = []

    @property
    def done(self) -> bool:
        return all(point.steady for point in self._used)

    @property
    def steady(self) -> bool:
        return sum(point.steady for point in self._used) >= STEADY_SHARE * len(self._used)

    def _worst_of_ranks(self, value: float) -> float:
        if not self._together:
            return value
        worst = torch.tensor(value, device=self._device)
        all_reduce(worst, world_group(), dist.ReduceOp.MAX)
        return worst.item()

    def _time(self, operation: Operation, repeats: int) -> float:
        synchronize(self._device)
        start = self._clock()
        for _ in range(repeats):
            operation()
        synchronize(self._device)
        return self._worst_of_ranks(max(self._clock() - start, 1e-7) / repeats)

    def seconds(self, operation: Operation) -> float:
        self._time(operation, 1)  # a new size first loads kernels and touches fresh memory
        once = self._time(operation, 1)
        # Repeats run back to back, so that a device's queue stays as full as in real work.
        repeats = min(MOST_REPEATS, int(TIMING_SECONDS / once))
        return self._time(operation, repeats) if repeats > 1 else once

    def _add_timing(self, point: Point, operation: Operation) -> None:
        point.timings.append(self.seconds(operation))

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
        self._curves += 1
        points: dict[int, Point] = {}
        size = smallest
        while size <= largest:
            point = self._points.setdefault((self._curves, size), Point(self.tolerance))
            try:
                if not point.steady:
                    self._add_timing(point, setup(size))
            except RuntimeError as error:
                if self._together or not points or not is_out_of_memory(error):
                    raise
                break
            points[size] = point
            if point.seconds > (POINT_SECONDS if size >= LARGE_SIZE else SLOW_SECONDS) and len(points) > 1:
                break
            size *= 2
        self._used += points.values()
        seconds = [point.seconds * share(size) for size, point in points.items()]
        return physical_curve(list(points), seconds, power)


class BetweenMatmulsTimer(Timer):
    """Times what a collective adds to a stream of matmuls.

    Between matmuls a CPU's caches are cold, and its ranks drift apart and fall asleep. So a collective
    takes several times as long there as when it is repeated back to back, and varies far more.
    """

    tolerance = 2.5
    LOST_SHARE, PAUSE_SECONDS, MOST_PAUSES = 0.2, 0.25, 240

    def __init__(self, device: torch.device, work: Operation) -> None:
        super().__init__(device, together=True)
        self._work, self._clock, self._pauses = work, time.perf_counter, 0

    def seconds(self, operation: Operation) -> float:
        alone = super().seconds(operation)
        repeats = min(12, int(POINT_SECONDS / alone))
        if repeats < 4:
            return alone
        both = self._time(lambda: (self._work(), operation()), repeats)
        return max(alone, both - self._time(self._work, repeats))

    def _cores_are_shared(self) -> bool:
        """Whether another program is taking time from any rank right now."""
        start, used = time.perf_counter(), time.thread_time()
        while (elapsed := time.perf_counter() - start) < 1.5 * TIMING_SECONDS:
            pass
        lost = 1 - (time.thread_time() - used) / elapsed
        return self._worst_of_ranks(lost * has_own_core(self._device)) > self.LOST_SHARE

    def _add_timing(self, point: Point, operation: Operation) -> None:
        """A rank that waits for a peer uses no CPU time, so only a quiet moment gives a true timing."""
        seconds = self.seconds(operation)
        while self._cores_are_shared():
            if self._pauses >= self.MOST_PAUSES:
                point.disturbed.append(seconds)
                return
            self._pauses += 1
            time.sleep(self.PAUSE_SECONDS)
            seconds = self.seconds(operation)
        point.timings.append(seconds)
