"""Which replica decodes which response, and how responses travel between a call's replicas."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from real_hpc.core.trajectory import Group, join_groups, join_parts, read_groups
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.sharing import exchange_words


@dataclass
class Replicas:
    """A group's lengths are correlated, so its responses go to the replicas in turn unless `keeps_groups`."""

    ranks: ProcessGroups
    device: torch.device
    keeps_groups: bool

    def members_by_replica(self, row: int, rows: int, responses: int) -> dict[int, list[int]]:
        """The responses that each replica decodes, of the group in one of a batch's `rows`."""
        layout = self.ranks.layout
        if self.keeps_groups or responses == 1:
            return {layout.replica_of_row(row, rows): list(range(responses))}
        members = defaultdict(list)
        for member in range(responses):
            members[(row * responses + member) % layout.dp].append(member)
        return members

    def scatter(self, groups: list[Group], positions: Sequence[int]) -> list[Group]:
        """Takes the groups of this replica's rows in a batch, and returns the parts that it decodes."""
        if self.keeps_groups:
            return groups
        own_rows = self.ranks.layout.rows(self.ranks.place.dp, len(positions))
        outgoing = defaultdict(list)
        for row, group in zip(own_rows, groups):
            by_replica = self.members_by_replica(row, len(positions), len(group.trajectories))
            for replica, members in by_replica.items():
                outgoing[replica].append(group.part(members))
        return self._exchange(outgoing)

    def gather(self, parts: Iterable[Group], positions: Sequence[int]) -> list[Group]:
        """Takes this replica's parts of a batch's groups, and returns the whole groups of its rows."""
        layout = self.ranks.layout
        row_of = {position: row for row, position in enumerate(positions)}
        outgoing = defaultdict(list)
        for part in parts:
            outgoing[layout.replica_of_row(row_of[part.position], len(positions))].append(part)
        arrived = defaultdict(list)
        for part in self._exchange(outgoing):
            arrived[part.position].append(part)
        own_rows = layout.rows(self.ranks.place.dp, len(positions))
        return [join_parts(arrived[positions[row]]) for row in own_rows]

    def _exchange(self, outgoing: dict[int, list[Group]]) -> list[Group]:
        own = self.ranks.place.dp
        words = {replica: join_groups(parts) for replica, parts in outgoing.items() if replica != own}
        received = exchange_words(words, self.ranks.dp, self.device)
        words.clear()  # Reading copies the received words, so these should be gone by then.
        return sorted([*outgoing.get(own, []), *read_groups(received)], key=lambda part: part.position)
