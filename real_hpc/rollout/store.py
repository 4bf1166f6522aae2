"""The groups that wait in the rollout queue. A response stays on the host of the replica that decodes it."""

import threading

import numpy as np

from real_hpc.core.trajectory import Group
from real_hpc.data.store import draw_of
from real_hpc.parallel.sharing import gather_json
from real_hpc.planning.plans.compiler import Part
from real_hpc.rollout.replicas import Replicas
from real_hpc.rollout.rounds import Round


class GroupStore:
    """This replica's part of each group. A stored part is never edited, so a save can read it at any time."""

    def __init__(self, replicas: Replicas, batch_size: int, responses: int) -> None:
        self.ranks = replicas.ranks
        self._replicas = replicas
        self._batch_size = batch_size
        self._responses = responses
        self._groups: dict[int, Group] = {}
        self._iteration = -1
        self._after_previous_iteration: dict[int, dict[int, Group]] = {}
        self._lock = threading.Lock()

    def own_members(self, position: int) -> list[int]:
        """Which of a group's responses this replica decodes. The group's row in a batch is not known yet."""
        size = self._batch_size
        by_replica = self._replicas.members_by_replica(draw_of(position) % size, size, self._responses)
        return by_replica.get(self.ranks.place.dp, [])

    def begin(self, current: Round) -> None:
        """Forgets the groups that the queue no longer needs."""
        with self._lock:
            if current.iteration != self._iteration:
                self._after_previous_iteration = {self._iteration: self._groups}
                self._iteration = current.iteration
            self._groups = {at: self._groups[at] for at in current.queued if at in self._groups}

    def copy_of(self, position: int) -> Group | None:
        return self._groups[position].copy() if position in self._groups else None

    def keep(self, groups: list[Group]) -> None:
        self._groups.update((group.position, group) for group in groups)

    def groups_after(self, iteration: int) -> list[Group] | None:
        """The groups at the end of an iteration. A rescue may ask after the next iteration has begun."""
        with self._lock:
            by_iteration = self._after_previous_iteration | {self._iteration: self._groups}
            groups = by_iteration.get(iteration)
            return None if groups is None else list(groups.values())

    def take(self, current: Round) -> list[Group]:
        """The whole groups of this replica's rows in a batch."""
        self.begin(current)
        parts = [self._groups[position] for position in current.positions if self.own_members(position)]
        if current.part == Part.SCORING:  # only the reward sees these groups now
            parts = [part.without_routes() for part in parts]
        return self._replicas.gather(parts, current.positions)

    def age_metrics(self, own: list[Group], version: int) -> dict[str, float]:
        """A token's age is the number of iterations that have trained the weights since it was sampled."""
        total = 0
        count = 0
        oldest = 0
        for trajectory in (each for group in own for each in group.trajectories):
            ages = version - trajectory.versions[trajectory.mask]
            total += int(ages.sum(dtype=np.int64))
            count += len(ages)
            oldest = max(oldest, int(ages.max(initial=0)))
        by_replica = gather_json((total, count, oldest), self.ranks, self._replicas.device)
        totals, counts, oldest_ages = zip(*by_replica)
        return {"token_age": sum(totals) / max(1, sum(counts)), "oldest_token_age": max(oldest_ages)}
