"""The random changes that the search makes to a plan. Each returns whether the result is a legal plan."""

from typing import NamedTuple

import numpy as np

from real_hpc.plans.layout import Layout
from real_hpc.plans.tables import Table, layout_of
from real_hpc.search.compiled import helper

ANY_SPLIT = Layout(0, 0, 0, 0)


class Mover(NamedTuple):
    calls: Table
    """The plan that is changed in place."""
    options: Table
    starts: np.ndarray
    """These two are the `Space`'s."""
    random_state: np.ndarray
    node_size: int
    world_size: int


@helper
def uniform(mover: Mover) -> float:
    """Each chain has its own xorshift generator, so that threads cannot disturb its sequence."""
    x = mover.random_state[0]
    x ^= x << np.uint64(13)
    x ^= x >> np.uint64(7)
    x ^= x << np.uint64(17)
    mover.random_state[0] = x
    return (x >> np.uint64(11)) / 2.0**53


@helper
def _below(mover: Mover, count: int) -> int:
    return int(uniform(mover) * count)


@helper
def _place(mover: Mover, call: int, first_rank: int, size: int, like: Layout) -> bool:
    """Put a call on a mesh, with the tp and pp of `like` if it has them. Fast options are drawn most."""
    if size < 1 or not 0 <= first_rank <= mover.world_size - size or first_rank % min(size, mover.node_size):
        return False
    start, stop = mover.starts[call, size], mover.starts[call, size + 1]
    if start == stop:
        return False
    option = start + int((stop - start + 1) ** uniform(mover)) - 1
    if like != ANY_SPLIT:
        for other in range(start, stop):
            if mover.options[other].tp == like.tp and mover.options[other].pp == like.pp:
                option = other
                if uniform(mover) < 0.35:
                    break
    mover.calls[call] = mover.options[option]
    mover.calls[call].first_rank = first_rank
    return True


@helper
def _place_on(mover: Mover, call: int, mesh: Layout, like: Layout) -> bool:
    return _place(mover, call, mesh.first_rank, mesh.size, like)


@helper
def _random_size(mover: Mover, most: int) -> int:
    """A mesh size up to `most`. `_place` then refuses a part of a node that does not divide it."""
    node = mover.node_size
    if most >= node and uniform(mover) < (0.85 if most > node else 0.4):
        return node * (1 + _below(mover, most // node))
    return min(most, node // (1 + _below(mover, node)) if uniform(mover) < 0.5 else max(1, node // 2))


@helper
def _share_mesh(mover: Mover, call: int, mesh: Layout) -> bool:
    """Divide a mesh between the calls of one level, to run side by side or in turn."""
    calls, left = mover.calls, 0
    for row in calls:
        left += row.level == calls[call].level
    first_rank, legal = mesh.first_rank, True
    for offset in range(len(calls)):
        other = (call + offset) % len(calls)
        if calls[other].level == calls[call].level:
            left, room = left - 1, mesh.stop_rank - first_rank
            size = room if left == 0 or uniform(mover) < 0.3 else _random_size(mover, room)
            legal = legal and _place(mover, other, first_rank, size, ANY_SPLIT)
            first_rank = mesh.first_rank if size == room else first_rank + size
    return legal


@helper
def _shift_edge(mover: Mover, edge: int, shift: int) -> bool:
    """Move an edge between meshes, for every call that starts or ends there."""
    legal = True
    for call, row in enumerate(mover.calls):
        layout = layout_of(row)
        if layout.first_rank == edge:
            legal = legal and _place(mover, call, edge + shift, layout.size - shift, layout)
        elif layout.stop_rank == edge:
            legal = legal and _place(mover, call, layout.first_rank, layout.size + shift, layout)
    return legal


@helper
def move(mover: Mover) -> bool:
    calls, node, world, kind = mover.calls, mover.node_size, mover.world_size, uniform(mover)
    call, other = _below(mover, len(calls)), _below(mover, len(calls))
    own, others = layout_of(calls[call]), layout_of(calls[other])
    if kind < 0.2:  # any option on the same mesh
        return _place_on(mover, call, own, ANY_SPLIT)
    if kind < 0.35:  # the same layout, with other micro-batches, recomputation or offload
        return _place_on(mover, call, own, own)
    if kind < 0.47:  # any mesh
        size = world if uniform(mover) < 0.2 else _random_size(mover, world)
        unit = min(size, node)
        return _place(mover, call, unit * _below(mover, (world - size) // unit + 1), size, ANY_SPLIT)
    if kind < 0.59:  # another call's mesh, and perhaps its layout
        return _place_on(mover, call, others, others if uniform(mover) < 0.6 else ANY_SPLIT)
    if kind < 0.65:  # two calls trade meshes
        return _place_on(mover, call, others, ANY_SPLIT) and _place_on(mover, other, own, ANY_SPLIT)
    if kind < 0.75:  # one new layout for all of a model's calls on this mesh
        legal = _place_on(mover, call, own, ANY_SPLIT)
        for sibling, row in enumerate(calls):
            same_mesh = row.first_rank == own.first_rank and layout_of(row).size == own.size
            if sibling != call and same_mesh and row.home == calls[call].home:
                legal = legal and _place_on(mover, sibling, own, layout_of(calls[call]))
        return legal
    if kind < 0.88:
        return _share_mesh(mover, call, Layout(0, world, 1, 1) if uniform(mover) < 0.7 else others)
    shift = node * int((world // node + 1) ** (uniform(mover) ** 2)) * (2 * _below(mover, 2) - 1)
    return _shift_edge(mover, own.first_rank + own.size * _below(mover, 2), shift)


@helper
def move_within_meshes(mover: Mover, ties: np.ndarray, max_pp: np.ndarray) -> bool:
    """A baseline's move. Meshes stay, and calls with the same number in `ties` keep one layout."""
    calls, call = mover.calls, _below(mover, len(mover.calls))
    old, keeps_layout = layout_of(calls[call]), uniform(mover) < 0.4
    _place_on(mover, call, old, old if keeps_layout else ANY_SPLIT)
    new = layout_of(calls[call])
    for other in range(len(calls)):
        if other != call and ties[other] == ties[call]:
            if not keeps_layout:
                _place_on(mover, other, new, new)
            if layout_of(calls[other]) != new:
                return False
    return new.pp <= max_pp[call]
