"""Decides which rank sends each piece of a transfer. Parameters and rows share this routing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

Piece = TypeVar("Piece")


class Need(NamedTuple, Generic[Piece]):
    receiver: int
    holders: Sequence[int]
    """Ranks that each hold all the pieces."""
    pieces: list[Piece]
    size: int


Routes = dict[tuple[int, int], list[Piece]]
"""Pieces, keyed by (sender, receiver). A rank that holds a piece is its own sender."""


def route(needs: Iterable[Need[Piece]], node_size: int) -> Routes[Piece]:
    """Picks each need's sender: the receiver, else the least loaded holder on its node, else on any node."""
    routes: Routes[Piece] = {}
    load: Counter[int] = Counter()
    for receiver, holders, pieces, size in needs:
        sender = receiver
        if receiver not in holders:
            near = [rank for rank in holders if rank // node_size == receiver // node_size]
            sender = min(near or holders, key=load.__getitem__)
            load[sender] += size
        routes.setdefault((sender, receiver), []).extend(pieces)
    return routes
