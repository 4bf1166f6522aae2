"""One chain of the search: Metropolis moves over meshes and strategies, with a falling temperature.

Costs are logarithms, so a temperature is a share of the iteration's time at any scale.
"""

import numpy as np

from real_hpc.search.fast_cost import compiled, compiled_leaf, new_scratch, score
from real_hpc.search.space import HOME, LEVEL, PP, SIZE, TP, Space

FINAL_TEMPERATURE = 2e-4


@compiled_leaf
def _uniform(state: np.ndarray) -> float:
    """A chain's own xorshift generator, so that threads cannot disturb its sequence."""
    x = state[0]
    x ^= x << np.uint64(13)
    x ^= x >> np.uint64(7)
    x ^= x << np.uint64(17)
    state[0] = x
    return (x >> np.uint64(11)) / 2.0**53


@compiled_leaf
def _below(state: np.ndarray, count: int) -> int:
    return int(_uniform(state) * count)


@compiled_leaf
def _place(
    space: Space, choice: np.ndarray, call: int, first: int, size: int, like: int, state: np.ndarray
) -> bool:
    """Put a call on a mesh, with the tp and pp of row `like` if it has them. Fast strategies come up most."""
    node = space.links.node_size
    if size < 1 or first < 0 or first + size > space.world_size or first % min(size, node):
        return False
    start, stop = space.starts[call, size], space.starts[call, size + 1]
    if start == stop:
        return False
    row = start + int((stop - start + 1) ** _uniform(state)) - 1
    if like >= 0:
        for other in range(start, stop):
            if (
                space.rows[other, TP] == space.rows[like, TP]
                and space.rows[other, PP] == space.rows[like, PP]
            ):
                row = other
                if _uniform(state) < 0.35:
                    break
    choice[call, 0], choice[call, 1] = row, first
    return True


@compiled_leaf
def _random_size(space: Space, most: int, state: np.ndarray) -> int:
    """A mesh size up to `most`; the caller's `_place` refuses parts of a node that do not divide it."""
    node = space.links.node_size
    if most >= node and _uniform(state) < (0.85 if most > node else 0.4):
        return node * (1 + _below(state, most // node))
    return min(most, node // (1 + _below(state, node)) if _uniform(state) < 0.5 else max(1, node // 2))


@compiled_leaf
def _share_mesh(
    space: Space, choice: np.ndarray, call: int, first: int, size: int, state: np.ndarray
) -> bool:
    """Deal a mesh out between the calls of one level, side by side or in turn."""
    count, level = len(choice), space.calls[call, LEVEL]
    left = 0
    for other in range(count):
        left += space.calls[other, LEVEL] == level
    at, fine = first, True
    for offset in range(count):
        other = (call + offset) % count
        if space.calls[other, LEVEL] == level:
            left -= 1
            room = first + size - at
            part = room if left == 0 or _uniform(state) < 0.3 else _random_size(space, room, state)
            fine = fine and _place(space, choice, other, at, part, -1, state)
            at = first if part == room else at + part
    return fine


@compiled_leaf
def _shift_edge(space: Space, choice: np.ndarray, edge: int, shift: int, state: np.ndarray) -> bool:
    """Move the edge between meshes, for every call that starts or ends there."""
    fine = True
    for call in range(len(choice)):
        row, first = choice[call, 0], choice[call, 1]
        size = space.rows[row, SIZE]
        if first == edge:
            fine = fine and _place(space, choice, call, first + shift, size - shift, row, state)
        elif first + size == edge:
            fine = fine and _place(space, choice, call, first, size + shift, row, state)
    return fine


@compiled_leaf
def _move(space: Space, choice: np.ndarray, state: np.ndarray) -> bool:
    count, node, kind = len(choice), space.links.node_size, _uniform(state)
    call, other = _below(state, count), _below(state, count)
    row, first = choice[call, 0], choice[call, 1]
    other_row, other_first = choice[other, 0], choice[other, 1]
    size, other_size = space.rows[row, SIZE], space.rows[other_row, SIZE]
    if kind < 0.2:  # another strategy
        return _place(space, choice, call, first, size, -1, state)
    if kind < 0.35:  # the same layout, with other micro-batches, recomputation or offload
        return _place(space, choice, call, first, size, row, state)
    if kind < 0.47:  # any mesh
        size = space.world_size if _uniform(state) < 0.2 else _random_size(space, space.world_size, state)
        unit = min(size, node)
        return _place(
            space, choice, call, unit * _below(state, (space.world_size - size) // unit + 1), size, -1, state
        )
    if kind < 0.59:  # another call's mesh, and perhaps its layout
        return _place(
            space, choice, call, other_first, other_size, other_row if _uniform(state) < 0.6 else -1, state
        )
    if kind < 0.65:  # two calls trade meshes
        return _place(space, choice, call, other_first, other_size, -1, state) and _place(
            space, choice, other, first, size, -1, state
        )
    if kind < 0.75:  # a new layout for all of a model's calls that shared one
        fine = _place(space, choice, call, first, size, -1, state)
        for sibling in range(count):
            same_mesh = choice[sibling, 1] == first and space.rows[choice[sibling, 0], SIZE] == size
            if sibling != call and same_mesh and space.calls[sibling, HOME] == space.calls[call, HOME]:
                fine = fine and _place(space, choice, sibling, first, size, choice[call, 0], state)
        return fine
    if kind < 0.88:
        whole = _uniform(state) < 0.7
        return _share_mesh(
            space, choice, call, 0 if whole else other_first, space.world_size if whole else other_size, state
        )
    shift = node * int((space.world_size // node + 1) ** (_uniform(state) ** 2)) * (2 * _below(state, 2) - 1)
    return _shift_edge(space, choice, first + size * _below(state, 2), shift, state)


@compiled_leaf
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for call in range(len(source)):
        target[call, 0], target[call, 1] = source[call, 0], source[call, 1]


@compiled_leaf
def _move_in_place(
    space: Space, choice: np.ndarray, ties: np.ndarray, max_pp: np.ndarray, state: np.ndarray
) -> bool:
    """A baseline's move: meshes stay, and calls with the same number in `ties` keep one layout."""
    call = _below(state, len(choice))
    row, first = choice[call, 0], choice[call, 1]
    size, keep_layout = space.rows[row, SIZE], _uniform(state) < 0.4
    _place(space, choice, call, first, size, row if keep_layout else -1, state)
    row = choice[call, 0]
    for other in range(len(choice)):
        if other != call and ties[other] == ties[call]:
            if not keep_layout:
                _place(space, choice, other, first, size, row, state)
            if (
                space.rows[choice[other, 0], TP] != space.rows[row, TP]
                or space.rows[choice[other, 0], PP] != space.rows[row, PP]
            ):
                return False
    return space.rows[row, PP] <= max_pp[call]


@compiled
def anneal(
    space: Space,
    start: np.ndarray,
    moves: int,
    temperature: float,
    seed: int,
    ties: np.ndarray,
    max_pp: np.ndarray,
) -> tuple[np.ndarray, float, int]:
    """Return the best choice seen, its rank from `score`, and how many plans were priced.

    With empty `ties` every move is allowed. Otherwise the chain keeps to a baseline's rules.
    """
    scratch = new_scratch(space)
    state = np.full(1, np.uint64(seed + 1) * np.uint64(0x9E3779B97F4A7C15))
    current, best, proposal = start.copy(), start.copy(), start.copy()
    cost, best_rank = score(space, current, scratch)
    cooling, tried = (FINAL_TEMPERATURE / temperature) ** (1 / moves), 0
    for _ in range(moves):
        temperature *= cooling
        _copy(current, proposal)
        if len(ties):
            legal = _move_in_place(space, proposal, ties, max_pp, state)
        else:
            legal = _move(space, proposal, state) and (
                _uniform(state) < 0.75 or _move(space, proposal, state)
            )
        if not legal:
            continue
        tried += 1
        new_cost, rank = score(space, proposal, scratch)
        if rank < best_rank - 1e-12:
            best_rank = rank
            _copy(proposal, best)
        if new_cost <= cost or _uniform(state) < np.exp((cost - new_cost) / temperature):
            cost = new_cost
            _copy(proposal, current)
    return best, best_rank, tried
