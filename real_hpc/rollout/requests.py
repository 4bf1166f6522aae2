"""What one round asks of the engine, and where the routes that it asks for go."""

from typing import NamedTuple

import numpy as np

from real_hpc.core.trajectory import Group, Trajectory
from real_hpc.generation.interface import Request
from real_hpc.generation.sampling import Sampling


class Terms(NamedTuple):
    """How one round samples."""

    settings: Sampling
    version: int
    round_tokens: int | None = None
    keeps_cache: bool = False
    with_routes: bool = False

    def requests(self, group: Group) -> list[tuple[Trajectory, Request]]:
        """A request for each of the group's unfinished responses."""
        prompt = tuple(group.prompt_ids.tolist())
        requests = []
        for member, each in group.by_member().items():
            if not each.has_ended:
                most = min(each.limit, len(each.ids) + (self.round_tokens or each.limit))
                keeps_cache = self.keeps_cache and most < each.limit
                routes_from = first_missing_position(group, member) if self.with_routes else None
                response = tuple(each.ids.tolist())
                request = Request(prompt, each.key, response, most, each.turn_start, keeps_cache, routes_from)
                requests.append((each, request))
        return requests


def first_missing_position(group: Group, member: int) -> int:
    """The position from which a request for this response must ask for routes."""
    trajectory = group.by_member()[member]
    if member == 0 and trajectory.prompt_routes is None:
        return 0
    return len(group.prompt_ids) + (0 if trajectory.routes is None else len(trajectory.routes))


def append_routes(trajectory: Trajectory, request: Request, routes: np.ndarray) -> None:
    prompt_positions = len(request.prompt) if request.routes_from == 0 else 0
    if prompt_positions:
        trajectory.prompt_routes = routes[:prompt_positions].copy()
    earlier = [] if trajectory.routes is None else [trajectory.routes]
    trajectory.routes = np.concatenate([*earlier, routes[prompt_positions:]])
