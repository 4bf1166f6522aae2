"""The process groups of a layout."""

import itertools
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import all_reduce, all_to_all, open_links, world_group
from real_hpc.backend.megatron import ProcessGroupCollection
from real_hpc.parallel.layout import AXES, Layout, Place


@dataclass(frozen=True)
class ProcessGroups:
    layout: Layout
    place: Place
    alone: dist.ProcessGroup
    """A group of only this rank, for the axes that we do not leave to Megatron."""
    tp: dist.ProcessGroup
    pp: dist.ProcessGroup
    dp: dist.ProcessGroup
    cp: dist.ProcessGroup
    copies: dist.ProcessGroup
    """The dp x cp ranks that hold the same slices of the dense parameters."""
    ep: dist.ProcessGroup
    expert_copies: dist.ProcessGroup
    """The ranks that hold the same experts."""
    ends: dist.ProcessGroup | None
    """The group of the first and the last stage, which both hold a tied embedding."""

    @staticmethod
    def of_one_rank(group: dist.ProcessGroup) -> "ProcessGroups":
        """The groups of a rank that works by itself. `group` has only this rank."""
        layout = Layout(first_rank=dist.get_rank())
        return ProcessGroups(layout, Place(), group, ends=None, **dict.fromkeys(_rank_sets(layout), group))

    def stage_rank(self, stage: int) -> int:
        """The rank of this pipeline that runs a stage; stages wrap around."""
        return self.layout.rank(self.place._replace(pp=stage % self.layout.pp))

    def reduce_over_mesh(self, x: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        """Reduces over three groups in turn to save a communicator, unless the mesh is the whole world."""
        is_world = self.layout.size == dist.get_world_size()
        for group in [world_group()] if is_world else [self.tp, self.copies, self.pp]:
            all_reduce(x, group, op)

    def open(self, device: torch.device, kind: str, *, tied: bool = False, has_experts: bool = False) -> None:
        """Opens the communicators and links that a call of this kind uses."""
        used = [self.tp, self.dp, self.cp, self.copies, self.pp, self.ep, self.ends if tied else None]
        if has_experts and (kind == "train" or self.layout.zero3):
            used.append(self.expert_copies)
        for group in used:
            if group is not None:
                all_reduce(torch.zeros(1, device=device), group)
        if kind != "generate":
            for group in (self.cp, self.ep):
                all_to_all(torch.zeros(group.size(), device=device), group)
        stages = [self.stage_rank(stage) for stage in range(self.layout.pp)]
        onward = list(itertools.pairwise(stages))
        back = {"train": [pair[::-1] for pair in onward], "generate": [(stages[-1], stages[0])], "infer": []}
        open_links(onward + back[kind], self.pp, device)

    def for_megatron(self) -> ProcessGroupCollection:
        collection = ProcessGroupCollection()
        collection.tp = self.tp
        collection.pp = self.pp
        collection.dp = collection.dp_cp = self.copies
        collection.expt_dp = self.expert_copies
        collection.cp = collection.ep = self.alone
        collection.embd = self.ends
        collection.pos_embd = None
        return collection


def _rank_sets(layout: Layout) -> dict[str, list[list[int]]]:
    """For each field of `ProcessGroups` that divides the mesh, its sets of ranks."""
    return {axis: layout.groups_along(axis) for axis in AXES} | {
        "copies": layout.copy_groups(),
        "ep": layout.expert_groups(),
        "expert_copies": layout.expert_copy_groups(),
    }


class GroupFactory:
    """Creates one group per set of ranks. Every rank must ask for the same layouts in the same order."""

    def __init__(self, device: torch.device, timeout: timedelta | None = None) -> None:
        self._device = device
        self._timeout = timeout
        self._groups: dict[tuple[int, ...], dist.ProcessGroup] = {
            tuple(range(dist.get_world_size())): world_group()
        }

    def own_group(self, rank_sets: list[list[int]]) -> dist.ProcessGroup | None:
        """Creates a group for each set of ranks, and returns the group that this rank is in."""
        own = None
        for ranks in map(tuple, rank_sets):
            if ranks not in self._groups:
                self._groups[ranks] = dist.new_group(list(ranks), timeout=self._timeout)
            if dist.get_rank() in ranks:
                own = self._groups[ranks]
        return own

    def groups(self, layout: Layout) -> ProcessGroups | None:
        """This rank's groups, or None if the rank is outside the layout."""
        alone = self.own_group([[rank] for rank in layout.ranks])
        along: dict[str, Any] = {name: self.own_group(sets) for name, sets in _rank_sets(layout).items()}
        pipelines = layout.groups_along("pp")
        ends = self.own_group([[ranks[0], ranks[-1]] for ranks in pipelines if len(ranks) > 1])
        if alone is None:
            return None
        if layout.pp > 1:
            # All of a group's ranks must join its first NCCL operation, but pipeline traffic is pairwise.
            dist.all_reduce(torch.zeros(1, device=self._device), group=along["pp"])
        return ProcessGroups(layout, layout.place(dist.get_rank()), alone, ends=ends, **along)
