"""Reallocates a model's parameters from one layout to another."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import exchanging
from real_hpc.core.limits import BUCKET_BYTES
from real_hpc.parallel.layout import Layout, Place
from real_hpc.parallel.parts import (
    Bundle,
    Part,
    PlacedModel,
    bundle_of_each,
    copy_at,
    elements_within,
    stage_bundles,
)
from real_hpc.parallel.placement import Parameter, Sharding, holders, overlap
from real_hpc.parallel.routing import Need, Routes, route


class Piece(NamedTuple):
    """Consecutive elements of a parameter's flattened span. Without ZeRO-3, they are all its elements."""

    name: str
    span: range
    elements: range


class Shard(Protocol):
    """One rank's part of a model."""

    def kept(self, name: str) -> Part: ...


class _Source:
    """Says which ranks of a layout keep which elements."""

    def __init__(self, model: PlacedModel, layout: Layout) -> None:
        self._layout = layout
        self._stages: dict[Parameter, tuple[int, ...]] = {}
        self._bundles: dict[Parameter, Bundle] = {}
        self._holders = functools.cache(self._find_holders)
        for stage in range(layout.pp):
            self._bundles |= bundle_of_each(stage_bundles(model, layout, stage))
            for parameter in model.stage_parameters(layout.pp, stage):
                self._stages[parameter] = (*self._stages.get(parameter, ()), stage)

    def _find_holders(
        self, stages: tuple[int, ...], sharding: Sharding | None, shard: int, copies: int
    ) -> list[tuple[int, ...]]:
        """For each of a slice's parts, the ranks that keep it."""
        ranks: list[list[int]] = [[] for _ in range(copies)]
        for stage in stages:
            for rank in holders(sharding, self._layout, stage, shard):
                ranks[copy_at(self._layout, rank, copies)].append(rank)
        return list(map(tuple, ranks))

    def pieces(
        self, parameter: Parameter, span: range, elements: range
    ) -> Iterator[tuple[tuple[int, ...], Piece]]:
        """The pieces that make up some elements of a flattened span, each with the ranks that keep it."""
        bundle = self._bundles.get(parameter)
        for shard, held in enumerate(parameter.shards(self._layout)):
            if not (common := overlap(span, held)):
                continue
            wanted = elements_within(parameter, span, elements, common)
            ranks = self._holders(
                self._stages[parameter], parameter.sharding, shard, bundle.copies if bundle else 1
            )
            parts = bundle.parts(parameter, held) if bundle else {0: range(parameter.elements(held))}
            for copy, kept in parts.items():
                if moved := overlap(wanted, elements_within(parameter, held, kept, common)):
                    yield ranks[copy], Piece(parameter.name, common, moved)


@functools.lru_cache(maxsize=16)
def parameter_routes(
    model: PlacedModel, source: Layout, target: Layout, node_size: int, only_trained: bool = False
) -> Routes[Piece]:
    origin = _Source(model, source)
    parameters = [model.stage_parameters(target.pp, stage) for stage in range(target.pp)]
    bundles = [bundle_of_each(stage_bundles(model, target, stage)) for stage in range(target.pp)]

    @functools.cache
    def needs_of(place: Place) -> list[Need[Piece]]:
        pieces: dict[tuple[int, ...], list[Piece]] = {}
        for parameter in parameters[place.pp]:
            if only_trained and not model.is_trained(parameter):
                continue
            span = parameter.span(target, place)
            elements = range(parameter.elements(span))
            if bundle := bundles[place.pp].get(parameter):
                elements = bundle.kept(parameter, span, copy_at(target, target.rank(place), bundle.copies))
            if elements:
                for ranks, piece in origin.pieces(parameter, span, elements):
                    pieces.setdefault(ranks, []).append(piece)
        return [
            Need(-1, ranks, group, sum(len(piece.elements) for piece in group))
            for ranks, group in pieces.items()
        ]

    places = {rank: target.place(rank) for rank in target.ranks}
    if not target.zero3:  # All replicas of a shard need the same pieces, so the needs are worked out once.
        places = {rank: target.first_alike(place) for rank, place in places.items()}
    needs = (need._replace(receiver=rank) for rank, place in places.items() for need in needs_of(place))
    return route(needs, node_size)


class _Message(NamedTuple):
    peer: int
    tensor: Tensor


def _views(shard: Shard | None, pieces: list[Piece]) -> Iterator[Tensor]:
    """The sender's views of a piece have the same shapes as the receiver's."""
    for piece in pieces:
        assert shard is not None
        yield from shard.kept(piece.name).views(piece.span, piece.elements)


def _in_exchanges(views: Iterator[Tensor], limit_bytes: int) -> Iterator[tuple[int, Tensor]]:
    """Splits one pair's tensors by rows into numbered exchanges of bounded size. Both ranks split alike."""
    number = 0
    filled = 0
    for view in views:
        row_bytes = view.nbytes // len(view)
        for part in view.split(max(1, limit_bytes // row_bytes)):
            if filled and filled + part.nbytes > limit_bytes:
                number += 1
                filled = 0
            filled += part.nbytes
            yield number, part


class Reallocation:
    """One rank's part of a reallocation, worked out once and run every iteration.

    In each exchange, every pair moves its next few pieces, and no rank sends or receives more than a bucket.
    Contiguous pieces go straight from parameter to parameter.
    """

    def __init__(
        self,
        routes: Routes[Piece],
        source: Shard | None,
        target: Shard | None,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        rank = dist.get_rank()
        pairs = [pair for pair in routes if pair[0] != pair[1]]
        fan_out = Counter(sender for sender, _ in pairs)
        fan_in = Counter(receiver for _, receiver in pairs)
        own = routes.get((rank, rank), [])
        self._copies = list(zip(_views(source, own), _views(target, own)))
        sends: dict[int, list[_Message]] = defaultdict(list)
        receives: dict[int, list[_Message]] = defaultdict(list)
        for sender, receiver in pairs:
            if rank in (sender, receiver):
                is_sender = rank == sender
                shard = source if is_sender else target
                peer = receiver if is_sender else sender
                messages = sends if is_sender else receives
                views = _views(shard, routes[sender, receiver])
                limit_bytes = bucket_bytes // max(fan_out[sender], fan_in[receiver])
                for number, part in _in_exchanges(views, limit_bytes):
                    messages[number].append(_Message(peer, part))
        self._exchanges = [(sends[number], receives[number]) for number in sorted({*sends, *receives})]

    def run(self) -> None:
        exchanges = self._exchanges or [([], [])]
        for number, (sends, receives) in enumerate(exchanges):
            _exchange(sends, receives, self._copies[number :: len(exchanges)])


def _exchange(sends: list[_Message], receives: list[_Message], copies: list[tuple[Tensor, Tensor]]) -> None:
    """The pieces that this rank already holds are copied while the others are in transit."""
    buffers = [
        tensor if tensor.is_contiguous() else torch.empty_like(tensor, memory_format=torch.contiguous_format)
        for _, tensor in receives
    ]
    operations = [dist.P2POp(dist.irecv, buffer, peer) for (peer, _), buffer in zip(receives, buffers)]
    operations += [dist.P2POp(dist.isend, tensor.contiguous(), peer) for peer, tensor in sends]
    with exchanging(operations):
        for source, target in copies:
            target.copy_(source)
    for (_, tensor), buffer in zip(receives, buffers):
        if buffer is not tensor:
            tensor.copy_(buffer)
