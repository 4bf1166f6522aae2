"""The simulator again, compiled, for the search. A test holds the two equal.

Ranks between two mesh edges behave alike, so clocks and memories are kept for those few segments.
"""

from typing import Any

import numpy as np
from numba import njit

from real_hpc.estimate.connections import connection_bytes
from real_hpc.estimate.host import fullest_node_bytes
from real_hpc.estimate.links import data_seconds, reallocation_seconds
from real_hpc.estimate.simulator import ITERATIONS
from real_hpc.search.space import (
    ACTIVE,
    DP,
    EXTERNAL,
    HOME,
    HOST,
    LEVEL,
    OFFLOAD,
    PP,
    SAVED_STATE,
    SECONDS,
    SIZE,
    STATE,
    TP,
    TRAINED,
    WEIGHTS,
    Space,
)
from real_hpc.shapes import BUCKET_BYTES

compiled = njit(cache=True, nogil=True)
# These allocate nothing. Without reference counts on the arrays they run several times faster.
compiled_leaf = njit(cache=True, nogil=True, _nrt=False)

# Rows of the scratch arrays.
_EDGE, _LOW, _HIGH, _ORDER, _STEP_CALL, _STEP_SOURCE = range(6)
_USED, _FREE, _BEFORE, _STEP_SECONDS, _OFFLOADED = range(5)

OVERFLOW_PENALTY = 4.0


@compiled
def new_scratch(space: Space) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    most_steps = len(space.calls) * (len(space.calls) + 6)
    return (
        np.zeros((6, most_steps), np.int64),
        np.zeros((5, most_steps)),
        np.zeros((len(space.calls), 4), np.int64),
    )


@compiled_leaf
def _layout(rows: np.ndarray, choice: np.ndarray, call: int) -> tuple[int, int, int, int]:
    row = choice[call, 0]
    return choice[call, 1], rows[row, DP], rows[row, TP], rows[row, PP]


@compiled_leaf
def _find_segments(space: Space, choice: np.ndarray, ints: np.ndarray) -> int:
    """Sort the mesh edges, note each call's segments, and put the calls in step order."""
    rows, count, edges = space.rows, len(choice), 0
    for side in range(2 * count):
        edge = choice[side // 2, 1] + side % 2 * rows[choice[side // 2, 0], SIZE]
        at = 0
        while at < edges and ints[_EDGE, at] < edge:
            at += 1
        if at == edges or ints[_EDGE, at] != edge:
            for later in range(edges, at, -1):
                ints[_EDGE, later] = ints[_EDGE, later - 1]
            ints[_EDGE, at] = edge
            edges += 1
    for call in range(count):
        size = rows[choice[call, 0], SIZE]
        for at in range(edges):
            if ints[_EDGE, at] == choice[call, 1]:
                ints[_LOW, call] = at
            elif ints[_EDGE, at] == choice[call, 1] + size:
                ints[_HIGH, call] = at
        at = call
        while at > 0:
            earlier = ints[_ORDER, at - 1]
            if (
                space.calls[earlier, LEVEL] != space.calls[call, LEVEL]
                or rows[choice[earlier, 0], SIZE] >= size
            ):
                break
            ints[_ORDER, at] = earlier
            at -= 1
        ints[_ORDER, at] = call
    return edges - 1


@compiled_leaf
def _use(ints: np.ndarray, floats: np.ndarray, call: int, size_bytes: float) -> float:
    """Add bytes to a call's mesh, and return the most that any of its ranks then holds."""
    most = 0.0
    for segment in range(ints[_LOW, call], ints[_HIGH, call]):
        floats[_USED, segment] += size_bytes
        most = max(most, floats[_USED, segment])
    return most


@compiled_leaf
def _emit(ints: np.ndarray, floats: np.ndarray, steps: int, call: int, source: int, seconds: float) -> int:
    ints[_STEP_CALL, steps], ints[_STEP_SOURCE, steps], floats[_STEP_SECONDS, steps] = call, source, seconds
    return steps + 1


@compiled_leaf
def _compile(
    space: Space, choice: np.ndarray, ints: np.ndarray, floats: np.ndarray
) -> tuple[int, float, float]:
    """List the priced steps. Returns their number, the peak bytes and the bytes over the limit by call."""
    rows, costs, calls, links, count = space.rows, space.costs, space.calls, space.links, len(choice)
    for call in range(count):
        row, home = choice[call, 0], calls[call, HOME]
        if call == home:
            movable = costs[row, STATE] if calls[call, TRAINED] else costs[row, WEIGHTS]
            _use(ints, floats, call, costs[row, WEIGHTS] + costs[row, STATE] - rows[row, OFFLOAD] * movable)
        elif calls[call, EXTERNAL] and _layout(rows, choice, call) != _layout(rows, choice, home):
            _use(ints, floats, call, costs[row, WEIGHTS])

    steps, peak, excess, start = 0, 0.0, 0.0, 0
    while start < count:
        stop = start
        while stop < count and calls[stop, LEVEL] == calls[start, LEVEL]:
            stop += 1
        for at in range(start, stop):
            call = ints[_ORDER, at]
            home, layout = calls[call, HOME], _layout(rows, choice, call)
            if layout != _layout(rows, choice, home) and not calls[call, EXTERNAL]:
                weights = costs[choice[call, 0], WEIGHTS]
                onloaded = (
                    costs[choice[home, 0], WEIGHTS]
                    * rows[choice[home, 0], OFFLOAD]
                    * (1 - calls[call, TRAINED])
                )
                if onloaded:
                    steps = _emit(ints, floats, steps, home, home, onloaded * links.host)
                seconds = reallocation_seconds(links, _layout(rows, choice, home), layout, weights)
                steps = _emit(ints, floats, steps, call, home, seconds)
                _use(ints, floats, call, weights)
                most = max(_use(ints, floats, home, onloaded), _use(ints, floats, call, 0.0))
                peak = max(peak, most + 2 * min(BUCKET_BYTES, weights))
                _use(ints, floats, home, -onloaded)
            for slot in range(count):
                parent = space.parents[call, slot]
                if parent < 0:
                    break
                if _layout(rows, choice, parent) != layout:
                    seconds = data_seconds(
                        links, _layout(rows, choice, parent), layout, space.edge_bytes[call, parent]
                    )
                    steps = _emit(ints, floats, steps, call, parent, seconds)
        for at in range(start, stop):
            call = ints[_ORDER, at]
            row, home = choice[call, 0], calls[call, HOME]
            at_home = _layout(rows, choice, call) == _layout(rows, choice, home)
            seconds, onloaded = costs[row, SECONDS], 0.0
            # An onload and an offload use the call's own mesh, so they are priced with it.
            if at_home and rows[choice[home, 0], OFFLOAD]:
                if not calls[call, TRAINED]:
                    onloaded = costs[choice[home, 0], WEIGHTS]
                    seconds += onloaded * links.host
                elif call == home:
                    onloaded = costs[row, STATE]
                    seconds += 2 * costs[row, SAVED_STATE] * links.host
            steps = _emit(ints, floats, steps, call, call, seconds)
            freed = 0.0 if at_home or calls[call, EXTERNAL] else costs[row, WEIGHTS]
            most = _use(ints, floats, call, -freed) + freed + onloaded + costs[row, ACTIVE]
            peak, excess = max(peak, most), excess + max(0.0, most - space.limit_bytes)
        start = stop
    return steps, peak, max(excess, peak - space.limit_bytes)


@compiled_leaf
def _host_excess(space: Space, choice: np.ndarray, layouts: np.ndarray, offloaded: np.ndarray) -> float:
    """Host bytes over the limit, as a share of one rank, so that they weigh like a device's."""
    passing, node_size = 0.0, space.links.node_size
    for call in range(len(choice)):
        row = choice[call, 0]
        moved = space.costs[row, SAVED_STATE if space.calls[call, TRAINED] else WEIGHTS]
        offloaded[call], passing = space.rows[row, OFFLOAD] * moved, max(passing, space.costs[row, HOST])
    host = fullest_node_bytes(layouts, offloaded, space.process_bytes + passing, node_size)
    return max(0.0, host - space.node_memory_bytes) / node_size


@compiled_leaf
def evaluate(space: Space, choice: np.ndarray, scratch: Any) -> tuple[float, float, float]:
    """Seconds per iteration, peak bytes, and bytes over the devices' and the hosts' limits."""
    ints, floats, layouts = scratch
    segments = _find_segments(space, choice, ints)
    for call in range(len(choice)):
        layouts[call, 0], layouts[call, 1], layouts[call, 2], layouts[call, 3] = _layout(
            space.rows, choice, call
        )
    for segment in range(segments):
        floats[_USED, segment] = floats[_FREE, segment] = 0.0
        if not space.on_cpu:
            floats[_USED, segment] = connection_bytes(
                layouts,
                space.feeds,
                space.tied,
                ints[_EDGE, segment],
                space.links.node_size,
                space.world_size,
            )
    steps, peak, excess = _compile(space, choice, ints, floats)
    if not space.on_cpu:
        excess += _host_excess(space, choice, layouts, floats[_OFFLOADED])
    for _ in range(ITERATIONS):
        for segment in range(segments):
            floats[_BEFORE, segment] = floats[_FREE, segment]
        for step in range(steps):
            meshes = ints[_STEP_CALL, step], ints[_STEP_SOURCE, step]
            start = 0.0
            for call in meshes:
                for segment in range(ints[_LOW, call], ints[_HIGH, call]):
                    start = max(start, floats[_FREE, segment])
            for call in meshes:
                for segment in range(ints[_LOW, call], ints[_HIGH, call]):
                    floats[_FREE, segment] = start + floats[_STEP_SECONDS, step]
    seconds = 0.0
    for segment in range(segments):
        seconds = max(seconds, floats[_FREE, segment] - floats[_BEFORE, segment])
    return seconds, peak, excess


@compiled_leaf
def score(space: Space, choice: np.ndarray, scratch: Any) -> tuple[float, float]:
    """Two logarithmic costs: one that guides a chain, and one that ranks plans.

    The first lets a chain cross plans that overflow a little. In the second, all that fit come first.
    """
    seconds, _, excess = evaluate(space, choice, scratch)
    cost, overflow = np.log(seconds), excess / space.limit_bytes
    if overflow > 0:
        return cost + 0.01 + OVERFLOW_PENALTY * overflow, 1000.0 + overflow
    return cost, cost
