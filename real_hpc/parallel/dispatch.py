"""Brings each pair of a token and an expert to that expert's rank, sorted by expert, and back again."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import all_to_all


class Exchange(NamedTuple):
    """How many pairs go to each rank of an expert group, and come from each."""

    group: dist.ProcessGroup
    sent: list[int]
    received: list[int]


class Orders(NamedTuple):
    ends: Tensor
    """Where the pairs of each of this rank's experts end."""
    sorting: Tensor
    """Sorts this rank's pairs by expert."""
    unsorting: Tensor
    merging: Tensor | None = None
    """Sorts the pairs that have arrived rank by rank."""
    unmerging: Tensor | None = None


class Dispatch(NamedTuple):
    """`spread` and `collect` are each other's gradient. Both only gather, so they repeat bit for bit."""

    top: int
    orders: Orders
    exchange: Exchange | None = None

    @staticmethod
    def within_rank(choices: Tensor, own: range) -> "Dispatch":
        """Pairs with other ranks' experts come last, past `ends`. This never waits for the device."""
        experts = choices.flatten() - own.start
        return Dispatch(choices.shape[1], _sorted(experts.masked_fill_(experts < 0, len(own)), len(own)))

    @staticmethod
    def between_ranks(choices: Tensor, experts: int, group: dist.ProcessGroup) -> "Dispatch":
        """All ranks of the group call this together, even those without tokens."""
        leaving = _sorted(choices.flatten(), experts)
        sent = torch.diff(leaving.ends, prepend=leaving.ends.new_zeros(1))
        received = all_to_all(sent, group)
        exchange = Exchange(group, *torch.stack([sent, received]).view(2, group.size(), -1).sum(2).tolist())
        # The pairs arrive in runs, one for each rank and expert.
        pairs = torch.arange(sum(exchange.received), device=choices.device)
        own_experts = experts // group.size()
        runs = torch.searchsorted(received.cumsum(0), pairs, right=True)
        arriving = _sorted(runs % own_experts, own_experts)
        orders = Orders(
            arriving.ends, leaving.sorting, leaving.unsorting, arriving.sorting, arriving.unsorting
        )
        return Dispatch(choices.shape[1], orders, exchange)

    def spread(self, x: Tensor, *, per_pair: bool = False) -> Tensor:
        """From a row per token, or per pair, to a row for each pair of this rank's experts."""
        orders = self.orders
        x = x.index_select(0, orders.sorting if per_pair else orders.sorting // self.top)
        if self.exchange and orders.merging is not None:
            x = all_to_all(x, self.exchange.group, self.exchange.sent, self.exchange.received)
            x = x.index_select(0, orders.merging)
        return x

    def collect(self, rows: list[Tensor]) -> Tensor:
        """The way back, to [tokens, top, ...]. It takes the rows out of their list, to free them early."""
        x = rows.pop()
        if self.exchange and self.orders.unmerging is not None:
            x = x.index_select(0, self.orders.unmerging)
            x = all_to_all(x, self.exchange.group, self.exchange.received, self.exchange.sent)
        return x.index_select(0, self.orders.unsorting).unflatten(0, (-1, self.top))


def _sorted(experts: Tensor, count: int) -> Orders:
    """`bincount` would wait for the device."""
    in_order, sorting = experts.sort(stable=True)
    numbers = torch.arange(count, device=experts.device)
    ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
    unsorting = torch.empty_like(sorting).scatter_(
        0, sorting, torch.arange(len(sorting), device=sorting.device)
    )
    return Orders(ends, sorting, unsorting)
