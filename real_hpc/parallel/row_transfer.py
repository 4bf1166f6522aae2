"""Moves a call's outputs to the ranks of a call that reads them."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import exchange
from real_hpc.core.interface import Batch
from real_hpc.core.limits import BUCKET_BYTES
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import overlap
from real_hpc.parallel.routing import Need, route

DTYPES = (torch.float32, torch.int64, torch.bool, torch.bfloat16, torch.float64, torch.int32, torch.float16)
MAX_DIMENSIONS = 6

_RowRoute = tuple[int, int, range]


@functools.lru_cache(maxsize=256)
def row_routes(source: Layout, target: Layout, batch_size: int, node_size: int, rank: int) -> list[_RowRoute]:
    """The (sender, receiver, rows) that involve this rank, in row order for each receiver."""
    held = [(source.rows(dp, batch_size), source.replica(dp)) for dp in range(source.dp)]
    needs = []
    for dp in range(target.dp):
        wanted = target.rows(dp, batch_size)
        parts = [(span, holders) for rows, holders in held if (span := overlap(wanted, rows))]
        # A replica without rows still needs the tensors' shapes.
        for span, holders in parts or [(range(0), held[0][1])]:
            needs += [Need(receiver, holders, [span], len(span)) for receiver in target.replica(dp)]
    return [(*pair, pieces[0]) for pair, pieces in route(needs, node_size).items() if rank in pair]


def _describe(tensors: list[Tensor], device: torch.device) -> Tensor:
    """One row per tensor: the index of its dtype, then its shape padded with -1."""
    rows = [[DTYPES.index(t.dtype), *t.shape, *[-1] * (MAX_DIMENSIONS - t.dim())] for t in tensors]
    return torch.tensor(rows, device=device)


def _allocate(description: Tensor) -> list[Tensor]:
    return [
        torch.empty([size for size in sizes if size >= 0], dtype=DTYPES[dtype], device=description.device)
        for dtype, *sizes in description.tolist()
    ]


def move_rows(
    outputs: Mapping[str, Tensor],
    keys: Sequence[str],
    source: Layout,
    target: Layout,
    batch_size: int,
    node_size: int,
    device: torch.device,
) -> Batch:
    """Returns this rank's rows in `target`, or {} outside it. `outputs` are this rank's rows in `source`."""
    rank = dist.get_rank()
    routes = row_routes(source, target, batch_size, node_size, rank)
    offset = source.rows(source.place(rank).dp, batch_size).start

    @functools.cache  # all ranks of a replica get the same rows
    def part_of(key: str, rows: range) -> Tensor:
        return outputs[key][rows.start - offset : rows.stop - offset].contiguous()

    outgoing = {
        receiver: [part_of(key, rows) for key in keys] for sender, receiver, rows in routes if sender == rank
    }
    senders = [sender for sender, receiver, _ in routes if receiver == rank]
    parts = {rank: outgoing.pop(rank)} if rank in outgoing else {}

    # Shapes go first: only the producing call knows them.
    size = (len(keys), 1 + MAX_DIMENSIONS)
    descriptions = {
        peer: torch.empty(size, dtype=torch.long, device=device) for peer in senders if peer != rank
    }
    exchange(
        [dist.P2POp(dist.isend, _describe(tensors, device), peer) for peer, tensors in outgoing.items()]
        + [dist.P2POp(dist.irecv, description, peer) for peer, description in descriptions.items()]
    )
    incoming = {peer: _allocate(description) for peer, description in descriptions.items()}
    operations = []
    for operation, messages in ((dist.isend, outgoing), (dist.irecv, incoming)):
        for peer, tensors in messages.items():
            operations += [dist.P2POp(operation, tensor, peer) for tensor in tensors if tensor.numel()]
    exchange(operations)
    parts |= incoming
    return {key: torch.cat([parts[peer][i] for peer in senders]) for i, key in enumerate(keys) if senders}


def move_words(
    rows: Sequence[Sequence[np.ndarray]],
    source: Layout,
    target: Layout,
    batch_size: int,
    node_size: int,
    device: torch.device,
) -> Tensor:
    """As `move_rows`, for rows that are lists of int32 arrays on the host. They arrive there, joined.

    They may be far larger than a call's tensors, so they pass through the device a bucket at a time.
    """
    rank = dist.get_rank()
    routes = row_routes(source, target, batch_size, node_size, rank)
    offset = source.rows(source.place(rank).dp, batch_size).start

    @functools.cache
    def words_of(span: range) -> Tensor:
        arrays = (array for row in rows[span.start - offset : span.stop - offset] for array in row)
        return torch.from_numpy(np.concatenate([np.zeros(0, np.int32), *arrays]))

    outgoing = {receiver: words_of(span) for sender, receiver, span in routes if sender == rank}
    lengths = {sender: torch.zeros(1, dtype=torch.long) for sender, receiver, _ in routes if receiver == rank}
    _exchange_from_host({peer: torch.tensor([len(each)]) for peer, each in outgoing.items()}, lengths, device)
    sizes = [int(length) for length in lengths.values()]
    received = torch.empty(sum(sizes), dtype=torch.int32)
    incoming = dict(zip(lengths, received.split(sizes)))
    # A replica's rows overlap those of at most this many replicas of the other layout.
    most_parts = 1 + -(-max(source.dp, target.dp) // min(source.dp, target.dp))
    step = BUCKET_BYTES // received.itemsize // most_parts
    for start in range(0, max(map(len, [*outgoing.values(), *incoming.values()]), default=0), step):
        sent = {peer: words[start : start + step] for peer, words in outgoing.items()}
        wanted = {peer: words[start : start + step] for peer, words in incoming.items()}
        _exchange_from_host(sent, wanted, device)
    return received


def _exchange_from_host(
    outgoing: dict[int, Tensor], incoming: dict[int, Tensor], device: torch.device
) -> None:
    """Fills the host tensors in `incoming`. Both dicts are keyed by the other rank, which may be this one."""
    rank = dist.get_rank()
    if rank in outgoing:
        incoming[rank].copy_(outgoing[rank])
    outgoing = {peer: each for peer, each in outgoing.items() if peer != rank and len(each)}
    incoming = {peer: each for peer, each in incoming.items() if peer != rank and len(each)}
    # All ranks of a replica get the same words, which are uploaded once.
    distinct = {each.data_ptr(): each for each in outgoing.values()}
    uploaded = {address: each.to(device) for address, each in distinct.items()}
    staged = {peer: torch.empty_like(each, device=device) for peer, each in incoming.items()}
    exchange(
        [dist.P2POp(dist.isend, uploaded[each.data_ptr()], peer) for peer, each in outgoing.items()]
        + [dist.P2POp(dist.irecv, each, peer) for peer, each in staged.items()]
    )
    for peer, each in staged.items():
        incoming[peer].copy_(each)
