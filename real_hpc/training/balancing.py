"""Evens out the work of a call's replicas, by moving some rows between them for one pass.

Rows travel in all-reduces of mostly zeros. Sends between pairs would open NCCL links, which take memory.
"""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.backend.device import upload
from real_hpc.core.limits import BUCKET_BYTES
from real_hpc.models.stage import Stage
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.sharing import exchange_words
from real_hpc.planning.plans.batching import ASSIGNED_ROWS, Budget
from real_hpc.training.assignment import assign
from real_hpc.training.routes import RowRoutes, read_routes
from real_hpc.training.rows import Rows, row_sizes


class Balancer:
    """All replicas create a balancer together, and work out the same moves. Rows are numbered across them."""

    def __init__(self, rows: Rows, most_rows: int, groups: ProcessGroups, stage: Stage) -> None:
        """No replica may have more than `most_rows`."""
        self._rows = rows
        self._groups = groups
        self._stage = stage
        self._device = stage.device
        # For each row, the replica that owns it and the replica that works on it.
        self._homes: list[int] = []
        self._assigned: list[int] = []
        if groups.layout.dp == 1:
            return
        if shared := self._share_lengths(rows.lengths(stage.shape), most_rows):
            sizes = row_sizes(torch.cat(shared), stage)
            self._homes = [replica for replica, lengths in enumerate(shared) for _ in range(len(lengths))]
            budget = Budget(math.inf, ASSIGNED_ROWS * most_rows * rows.response.shape[1])
            bins = assign(sizes, self._homes, groups.layout.dp, budget)
            replica_of = {row: replica for replica, own in enumerate(bins) for row in own}
            self._assigned = [replica_of[row] for row in range(len(sizes))]

    def _tensors(self) -> list[Tensor]:
        rows = self._rows
        return [rows.prompt, rows.response, rows.group, *(rows.data[key] for key in sorted(rows.data))]

    def _share_lengths(self, lengths: Tensor, most_rows: int) -> list[Tensor] | None:
        """Every replica's lengths, or None if their tensors differ in shape and so cannot be moved."""
        table = torch.zeros(self._groups.layout.dp, 1 + most_rows, lengths.shape[1], dtype=torch.long)
        form = zlib.crc32(repr([(each.dtype, each.shape[1:]) for each in self._tensors()]).encode())
        own = table[self._groups.place.dp]
        own[0, 0] = len(lengths)
        own[0, 1] = form
        own[1 : 1 + len(lengths)] = lengths
        table = upload(table, self._device)
        all_reduce(table, self._groups.dp)
        table = table.cpu()
        counts, forms = table[:, 0, :2].T.tolist()
        if len(set(forms)) > 1:
            return None
        return [each[1 : 1 + count] for each, count in zip(table, counts)]

    def assigned_rows(self) -> Rows:
        """The rows that this replica is to work on."""
        prompt, response, group, *data = (
            self._move(each, self._homes, self._assigned) for each in self._tensors()
        )
        routes = None if self._rows.routes is None else self._move_routes(self._rows.routes)
        return Rows(prompt, response, group, dict(zip(sorted(self._rows.data), data)), routes=routes)

    def _move_routes(self, routes: list[RowRoutes]) -> list[RowRoutes]:
        if self._homes == self._assigned:
            return routes
        replica = self._groups.place.dp
        held = {row: routes[index] for row, index in self._own_indices(self._homes).items()}
        outgoing: dict[int, list[np.ndarray]] = {}
        for row, own in held.items():
            if self._assigned[row] != replica:
                outgoing.setdefault(self._assigned[row], []).extend(own.to_words())
        joined = {target: np.concatenate(arrays) for target, arrays in outgoing.items()}
        words = exchange_words(joined, self._groups.dp, self._device)
        # Rows are numbered in the order of their homes, which is the order in which they arrive.
        arrived = read_routes(words, self._rows.response.shape[1], self._stage)
        return [held[row] if row in held else next(arrived) for row in self._own_indices(self._assigned)]

    def returned(self, values: Tensor) -> Tensor:
        """Takes a result for each assigned row, and returns the results of this replica's own rows."""
        return self._move(values, self._assigned, self._homes)

    def _move(self, values: Tensor, sources: list[int], targets: list[int]) -> Tensor:
        moved = [row for row, source in enumerate(sources) if source != targets[row]]
        if not moved:
            return values
        held = self._own_indices(sources)
        wanted = self._own_indices(targets)
        row_shape = values.shape[1:]
        result = values.new_empty(len(wanted), *row_shape)
        _copy_rows(values, held, result, wanted)
        step = max(1, BUCKET_BYTES // max(1, row_shape.numel() * values.itemsize))
        for start in range(0, len(moved), step):
            slots = {row: slot for slot, row in enumerate(moved[start : start + step])}
            bucket = values.new_zeros(len(slots), *row_shape, device=self._device)
            _copy_rows(values, held, bucket, slots)
            # The sum is of bytes, so that any value arrives exactly.
            all_reduce(bucket.view(-1).view(torch.uint8), self._groups.dp)
            _copy_rows(bucket, slots, result, wanted)
        return result

    def _own_indices(self, replicas: list[int]) -> dict[int, int]:
        """The index in this replica's tensors of each row that `replicas` gives to this replica."""
        own = [row for row, replica in enumerate(replicas) if replica == self._groups.place.dp]
        return {row: index for index, row in enumerate(own)}


def _copy_rows(source: Tensor, held: dict[int, int], target: Tensor, wanted: dict[int, int]) -> None:
    """Copies the rows that are both held and wanted. The dicts give each row's index in its tensor."""
    if common := [(held[row], at) for row, at in wanted.items() if row in held]:
        origins, places = torch.tensor(common).T.contiguous()
        taken = source[upload(origins, source.device)]
        taken = upload(taken, target.device) if taken.is_cpu else taken.to(target.device)
        target[upload(places, target.device)] = taken
