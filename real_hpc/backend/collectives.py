"""The collectives on the hot paths of training and generation.

On CUDA they are NCCL's. gloo's collectives copy the whole tensor and hand it to another thread, which
takes several times as long as the transfer itself. So on gloo we use batches of paired sends and receives.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.core.limits import BUCKET_BYTES

DIRECT_BYTES = 2**20
"""Up to this size, an all-reduce is faster as one exchange of whole tensors than as two of parts."""

# torch 2.13 renamed both, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@contextmanager
def exchanging(operations: list[dist.P2POp]) -> Iterator[None]:
    """Runs sends and receives during the `with` block. As one batch, they cannot deadlock NCCL."""
    requests = dist.batch_isend_irecv(operations) if operations else []
    yield
    for request in requests:
        request.wait()


def exchange(operations: list[dist.P2POp]) -> None:
    with exchanging(operations):
        pass


def open_links(
    pairs: Iterable[tuple[int, int]], group: dist.ProcessGroup | None, device: torch.device
) -> None:
    """Sends one value over each (sender, receiver) pair that this rank is in."""
    rank = dist.get_rank()
    operations = []
    for sender, receiver in pairs:
        if sender == rank != receiver:
            operations.append(dist.P2POp(dist.isend, torch.zeros(1, device=device), receiver, group))
        elif receiver == rank != sender:
            operations.append(dist.P2POp(dist.irecv, torch.zeros(1, device=device), sender, group))
    exchange(operations)


class _Finished:
    def wait(self) -> None:
        """Megatron calls this after an operation with `async_op`, but our operations finish at once."""


def _on_gloo(group: dist.ProcessGroup) -> bool:
    return dist.get_backend(group) == "gloo"


def _swap(outgoing: Sequence[Tensor], incoming: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """Sends each other rank its entry of `outgoing`, and fills its entry of `incoming`."""
    exchange(
        [
            dist.P2POp(operation, tensors[peer], group=group, group_peer=peer)
            for operation, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer in range(group.size())
            if peer != group.rank() and tensors[peer].numel()
        ]
    )


def _add_others(parts: Sequence[Tensor], total: Tensor, group: dist.ProcessGroup) -> None:
    """Adds the other ranks' entries for this rank to `total`, a bucket at a time. All tensors are 1-D."""
    step = BUCKET_BYTES // group.size() // total.itemsize
    for start in range(0, len(parts[0]), step):
        own = total[start : start + step]
        received = own.new_empty(group.size(), len(own)).unbind()
        _swap([part[start : start + step] for part in parts], received, group)
        for peer in range(group.size()):
            if peer != group.rank():
                own.add_(received[peer])


def all_gather(whole: Tensor, part: Tensor, group: dist.ProcessGroup, async_op: bool = False) -> Any:
    if not _on_gloo(group):
        return _all_gather(whole, part, group, async_op)
    parts = whole.detach().view(-1).tensor_split(group.size())
    parts[group.rank()].copy_(part.detach().flatten())
    _swap([parts[group.rank()]] * group.size(), parts, group)
    return _Finished()


def reduce_scatter(
    part: Tensor, whole: Tensor, group: dist.ProcessGroup, async_op: bool = False, op: Any = dist.ReduceOp.SUM
) -> Any:
    if not _on_gloo(group) or op != dist.ReduceOp.SUM:
        return _reduce_scatter(part, whole, op, group, async_op)
    parts = whole.detach().flatten().tensor_split(group.size())
    _add_others(parts, part.detach().view(-1).copy_(parts[group.rank()]), group)
    return _Finished()


def all_reduce(x: Tensor, group: dist.ProcessGroup, op: Any = dist.ReduceOp.SUM) -> None:
    """Every rank ends with the same bits. A group of one rank opens no communicator."""
    if group.size() == 1:
        return
    if not _on_gloo(group) or op != dist.ReduceOp.SUM:
        dist.all_reduce(x, op, group)
    elif x.nbytes * (group.size() - 1) <= DIRECT_BYTES:
        copies = x.new_empty(group.size(), *x.shape)
        all_gather(copies, x, group)
        torch.sum(copies, 0, dtype=x.dtype, out=x)
    else:
        parts = x.view(-1).tensor_split(group.size())
        _add_others(parts, parts[group.rank()], group)
        _swap([parts[group.rank()]] * group.size(), parts, group)


def all_to_all(
    x: Tensor, group: dist.ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """Sends each rank its number of x's rows, by default equally many. Returns the rows that came here."""
    if group.size() == 1:
        return x
    sent = sent or [len(x) // group.size()] * group.size()
    received = received or sent
    x = x.detach().contiguous()
    result = x.new_empty(sum(received), *x.shape[1:])
    if _on_gloo(group):
        outgoing = x.split(sent)
        incoming = result.split(received)
        incoming[group.rank()].copy_(outgoing[group.rank()])
        _swap(outgoing, incoming, group)
    else:
        dist.all_to_all_single(result, x, received, sent, group)
    return result


def world_group() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def any_rank(condition: bool, device: torch.device, group: dist.ProcessGroup | None = None) -> bool:
    """Whether the condition holds on any rank of the group, by default all. They must ask together."""
    count = torch.full((), float(condition), device=device)
    all_reduce(count, world_group() if group is None else group)
    return bool(count)
