"""The random changes that the search makes to a plan. Each returns whether the result is a legal plan."""

from typing import NamedTuple

import numpy as np

from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.tables import Table, layout_of
from real_hpc.planning.search.compiled import helper

ANY_SPLIT = Layout(tp=0)


class Proposal(NamedTuple):
    """A plan that is being changed, and what the changes are drawn from."""

    calls: Table
    options: Table
    starts: np.ndarray
    """`options` and `starts` come from the `Space`."""
    random_state: np.ndarray
    node_size: int
    world_size: int


@helper
def uniform(proposal: Proposal) -> float:
    """Each chain has its own xorshift generator, so that threads cannot disturb its sequence."""
    x = proposal.random_state[0]
    x ^= x << np.uint64(13)
    x ^= x >> np.uint64(7)
    x ^= x << np.uint64(17)
    proposal.random_state[0] = x
    return (x >> np.uint64(11)) / 2.0**53


@helper
def _random_below(proposal: Proposal, count: int) -> int:
    return int(uniform(proposal) * count)


@helper
def _similar_option(proposal: Proposal, start: int, stop: int, like: Layout, otherwise: int) -> int:
    """An option with the split of `like`. Another kind of call or model may have only its tp and pp."""
    option = otherwise
    has_match = False
    for other in range(start, stop):
        row = proposal.options[other]
        if row.tp == like.tp and row.pp == like.pp:
            if row.cp == like.cp and row.ep == like.ep and row.zero3 == like.zero3:
                option = other
                if uniform(proposal) < 0.35:
                    break
                has_match = True
            elif not has_match:
                option = other
                has_match = True
    return option


@helper
def _place(proposal: Proposal, call: int, first_rank: int, size: int, like: Layout) -> bool:
    """Put a call on a mesh, split as `like` is if possible. Fast options are drawn most often."""
    if (
        size < 1
        or not 0 <= first_rank <= proposal.world_size - size
        or first_rank % min(size, proposal.node_size)
    ):
        return False
    start = proposal.starts[call, size]
    stop = proposal.starts[call, size + 1]
    if start == stop:
        return False
    option = start + int((stop - start + 1) ** uniform(proposal)) - 1
    if like != ANY_SPLIT:
        option = _similar_option(proposal, start, stop, like, option)
    proposal.calls[call] = proposal.options[option]
    proposal.calls[call].first_rank = first_rank
    return True


@helper
def _place_on(proposal: Proposal, call: int, mesh: Layout, like: Layout) -> bool:
    return _place(proposal, call, mesh.first_rank, mesh.size, like)


@helper
def _random_size(proposal: Proposal, most: int) -> int:
    """A mesh size up to `most`. `_place` then refuses a part of a node that does not divide it."""
    node = proposal.node_size
    if most >= node and uniform(proposal) < (0.85 if most > node else 0.4):
        return node * (1 + _random_below(proposal, most // node))
    size = node // (1 + _random_below(proposal, node)) if uniform(proposal) < 0.5 else max(1, node // 2)
    return min(most, size)


@helper
def _share_mesh(proposal: Proposal, call: int, start: int, stop: int) -> bool:
    """Divide some ranks between the calls of one level, to run side by side or in turn."""
    calls = proposal.calls
    left = 0
    for row in calls:
        left += row.level == calls[call].level
    first_rank = start
    legal = True
    for offset in range(len(calls)):
        other = (call + offset) % len(calls)
        if calls[other].level == calls[call].level:
            left -= 1
            room = stop - first_rank
            size = room if left == 0 or uniform(proposal) < 0.3 else _random_size(proposal, room)
            legal = legal and _place(proposal, other, first_rank, size, ANY_SPLIT)
            first_rank = start if size == room else first_rank + size
    return legal


@helper
def _shift_edge(proposal: Proposal, edge: int, shift: int) -> bool:
    """Move an edge between meshes, for every call that starts or ends there."""
    legal = True
    for call, row in enumerate(proposal.calls):
        layout = layout_of(row)
        if layout.first_rank == edge:
            legal = legal and _place(proposal, call, edge + shift, layout.size - shift, layout)
        elif layout.stop_rank == edge:
            legal = legal and _place(proposal, call, layout.first_rank, layout.size + shift, layout)
    return legal


@helper
def move(proposal: Proposal) -> bool:
    calls = proposal.calls
    node = proposal.node_size
    world = proposal.world_size
    kind = uniform(proposal)
    call = _random_below(proposal, len(calls))
    other = _random_below(proposal, len(calls))
    own = layout_of(calls[call])
    others = layout_of(calls[other])
    if kind < 0.2:  # any option on the same mesh
        return _place_on(proposal, call, own, ANY_SPLIT)
    if kind < 0.35:  # the same layout, with other micro-batches, recomputation or offload
        return _place_on(proposal, call, own, own)
    if kind < 0.47:  # any mesh
        size = world if uniform(proposal) < 0.2 else _random_size(proposal, world)
        unit = min(size, node)
        first_rank = unit * _random_below(proposal, (world - size) // unit + 1)
        return _place(proposal, call, first_rank, size, ANY_SPLIT)
    if kind < 0.59:  # another call's mesh, and perhaps its layout
        return _place_on(proposal, call, others, others if uniform(proposal) < 0.6 else ANY_SPLIT)
    if kind < 0.65:  # two calls trade meshes
        return _place_on(proposal, call, others, ANY_SPLIT) and _place_on(proposal, other, own, ANY_SPLIT)
    if kind < 0.75:  # one new layout for all of a model's calls on this mesh
        legal = _place_on(proposal, call, own, ANY_SPLIT)
        for sibling, row in enumerate(calls):
            same_mesh = row.first_rank == own.first_rank and layout_of(row).size == own.size
            if sibling != call and same_mesh and row.home == calls[call].home:
                legal = legal and _place_on(proposal, sibling, own, layout_of(calls[call]))
        return legal
    if kind < 0.88:
        if uniform(proposal) < 0.7:
            return _share_mesh(proposal, call, 0, world)
        return _share_mesh(proposal, call, others.first_rank, others.stop_rank)
    shift = node * int((world // node + 1) ** (uniform(proposal) ** 2)) * (2 * _random_below(proposal, 2) - 1)
    return _shift_edge(proposal, own.first_rank + own.size * _random_below(proposal, 2), shift)


@helper
def move_within_meshes(proposal: Proposal, ties: np.ndarray) -> bool:
    """A baseline's move. Meshes stay, and calls with the same number in `ties` keep one layout."""
    calls = proposal.calls
    call = _random_below(proposal, len(calls))
    old = layout_of(calls[call])
    keeps_layout = uniform(proposal) < 0.4
    _place_on(proposal, call, old, old if keeps_layout else ANY_SPLIT)
    new = layout_of(calls[call])
    for other in range(len(calls)):
        if other != call and ties[other] == ties[call]:
            if not keeps_layout:
                _place_on(proposal, other, new, new)
            if layout_of(calls[other]) != new:
                return False
    return True
