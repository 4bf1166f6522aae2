"""Device memory that torch's allocator does not see: the CUDA context, and NCCL's communicators and links.

The simulator calls this, and the search compiles it. The sizes are published ones for H100 nodes
(NVIDIA/nccl issues 964 and 1685). Between nodes, all of a communicator's links share one buffer (issue 1450).
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from real_hpc.plans.workload import Workload
from real_hpc.shapes import ModelShape

CONTEXT_BYTES = 0.6e9
COMMUNICATOR_BYTES = 0.6e9
LINK_BYTES = 0.23e9
"""For one peer and one direction."""

# Columns of a table of layouts, in the order of Layout's fields. The last three are also its axes.
FIRST_RANK, DP, TP, PP = range(4)


def feeding_calls(workload: Workload) -> np.ndarray:
    """[call, other], in the graph's order: whether the other call's ranks send it data or weights."""
    graph = workload.graph

    def feeds(name: str, other: str) -> bool:
        sharded = isinstance(workload.shape_of(name), ModelShape)
        return other in graph.parents[name] or (sharded and other == graph.homes[graph.calls[name].model])

    return np.array([[feeds(name, other) for other in graph.order] for name in graph.order])


def tied_trainers(workload: Workload) -> np.ndarray:
    """[call]: whether its first and last stage sum an embedding's gradient."""
    calls = [workload.graph.calls[name] for name in workload.graph.order]
    return np.array(
        [call.kind == "train" and getattr(workload.shapes[call.model], "tied", False) for call in calls]
    )


@register_jitable
def _size(layouts: Any, call: int) -> int:
    return layouts[call, DP] * layouts[call, TP] * layouts[call, PP]


@register_jitable
def _holds(layouts: Any, call: int, rank: int) -> bool:
    return 0 <= rank - layouts[call, FIRST_RANK] < _size(layouts, call)


@register_jitable
def _same_groups(layouts: Any, call: int, axis: int, other: int, other_axis: int) -> bool:
    """Groups of one size, one stride and one alignment are equal wherever they overlap."""
    if layouts[call, axis] != layouts[other, other_axis]:
        return False
    stride = _stride(layouts, call, axis)
    offset = layouts[call, FIRST_RANK] - layouts[other, FIRST_RANK]
    return stride == _stride(layouts, other, other_axis) and offset % (stride * layouts[call, axis]) == 0


@register_jitable
def _stride(layouts: Any, call: int, axis: int) -> int:
    return 1 if axis == TP else layouts[call, TP] * (1 if axis == DP else layouts[call, DP])


@register_jitable
def _is_first_of_its_kind(layouts: Any, call: int, axis: int, rank: int, least_axis: int) -> bool:
    for other in range(call):
        if _holds(layouts, other, rank):
            for other_axis in range(least_axis, PP + 1):
                if _same_groups(layouts, call, axis, other, other_axis):
                    return False
    return True


@register_jitable
def _differ(layouts: Any, call: int, other: int) -> bool:
    differences = 0
    for column in range(PP + 1):
        differences += layouts[call, column] != layouts[other, column]
    return differences > 0


@register_jitable
def connection_bytes(
    layouts: Any, feeds: Any, tied: Any, rank: int, node_size: int, world_size: int
) -> float:
    """What one rank opens. Communicators are counted exactly, and links at their most."""
    communicators, links, senders, receivers = int(world_size > 1), 0, 0, 0
    for call in range(len(layouts)):
        if not _holds(layouts, call, rank):
            continue
        for axis in range(DP, PP + 1):
            if 1 < layouts[call, axis] < world_size:
                communicators += _is_first_of_its_kind(layouts, call, axis, rank, DP)
        communicators += tied[call] and layouts[call, PP] > 2
        if layouts[call, PP] > 1 and _is_first_of_its_kind(layouts, call, PP, rank, PP):
            links += 2 * min(2, layouts[call, PP] - 1)
        for other in range(len(layouts)):
            if (feeds[call, other] or feeds[other, call]) and _differ(layouts, call, other):
                senders += feeds[call, other] * _size(layouts, other)
                receivers += feeds[other, call] * _size(layouts, other)
    # Transfers run on the world's communicator.
    links += min(senders, node_size - 1) + min(receivers, node_size - 1)
    links += world_size > node_size and senders + receivers > 0
    return CONTEXT_BYTES + communicators * COMMUNICATOR_BYTES + links * LINK_BYTES
