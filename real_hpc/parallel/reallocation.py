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
from real_hpc.parallel.placement import Parameter, Sharding, holders, overlap
from real_hpc.parallel.routing import Need, Piece, Routes, route


class PlacedModel(Protocol):
    """A model that says which parameters each pipeline stage holds."""

    def stage_parameters(self, pp: int, stage: int) -> list[Parameter]: ...

    def is_trained(self, parameter: Parameter) -> bool: ...


class Shard(Protocol):
    """One rank's part of a model."""

    def view(self, name: str, span: range) -> Tensor: ...


@functools.lru_cache(maxsize=16)
def parameter_routes(
    model: PlacedModel, source: Layout, target: Layout, node_size: int, only_trained: bool = False
) -> Routes:
    holding_stages: dict[Parameter, tuple[int, ...]] = {}
    for stage in range(source.pp):
        for parameter in model.stage_parameters(source.pp, stage):
            holding_stages[parameter] = (*holding_stages.get(parameter, ()), stage)

    @functools.cache
    def holders_of(stages: tuple[int, ...], sharding: Sharding | None, shard: int) -> tuple[int, ...]:
        return tuple(rank for stage in stages for rank in holders(sharding, source, stage, shard))

    @functools.cache
    def needs_of(place: Place) -> list[Need]:
        """All replicas of a shard need the same pieces, so the needs are worked out once."""
        pieces: dict[tuple[int, ...], list[Piece]] = {}
        sizes: Counter[tuple[int, ...]] = Counter()
        for parameter in model.stage_parameters(target.pp, place.pp):
            if only_trained and not model.is_trained(parameter):
                continue
            wanted = parameter.span(target, place)
            for shard, held in enumerate(parameter.shards(source)):
                if span := overlap(wanted, held):
                    ranks = holders_of(holding_stages[parameter], parameter.sharding, shard)
                    pieces.setdefault(ranks, []).append(Piece(parameter.name, span))
                    sizes[ranks] += parameter.elements(span)
        return [Need(-1, ranks, group, sizes[ranks]) for ranks, group in pieces.items()]

    places = {rank: target.first_alike(target.place(rank)) for rank in target.ranks}
    needs = (need._replace(receiver=rank) for rank, place in places.items() for need in needs_of(place))
    return route(needs, node_size)


class _Message(NamedTuple):
    peer: int
    tensor: Tensor


def _view(shard: Shard | None, piece: Piece) -> Tensor:
    assert shard is not None
    return shard.view(piece.name, piece.span)


def _in_exchanges(views: list[Tensor], limit_bytes: int) -> Iterator[tuple[int, Tensor]]:
    """Splits one pair's tensors by rows into numbered exchanges of bounded size. Both ranks split alike."""
    number = 0
    filled = 0
    for view in views:
        if view.dim() > 2:  # one expert may be larger than the limit
            view = view.flatten(0, -2)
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
        self, routes: Routes, source: Shard | None, target: Shard | None, bucket_bytes: int = BUCKET_BYTES
    ) -> None:
        rank = dist.get_rank()
        pairs = [pair for pair in routes if pair[0] != pair[1]]
        fan_out = Counter(sender for sender, _ in pairs)
        fan_in = Counter(receiver for _, receiver in pairs)
        self._copies = [
            (_view(source, piece), _view(target, piece)) for piece in routes.get((rank, rank), [])
        ]
        sends: dict[int, list[_Message]] = defaultdict(list)
        receives: dict[int, list[_Message]] = defaultdict(list)
        for sender, receiver in pairs:
            if rank in (sender, receiver):
                is_sender = rank == sender
                shard = source if is_sender else target
                peer = receiver if is_sender else sender
                messages = sends if is_sender else receives
                views = [_view(shard, piece) for piece in routes[sender, receiver]]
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
