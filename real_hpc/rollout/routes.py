"""Records which experts the sampler chose, and finds them again for the responses that a call replays.

A position keeps the routes with which it was first computed, because those gave the next token's stored
log-probability. Training packs a prompt once, so only a group's first response records the prompt's routes.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from real_hpc.generation.interface import Output
from real_hpc.models.stage import Stage
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.sharing import share_words
from real_hpc.rollout.batch import Source
from real_hpc.training.routes import RowRoutes, blank_routes, stage_routes


def routes_to_replay(sources: list[Source | None], stage: Stage) -> RowRoutes:
    """A row's routes. Those of a response hold only as far as the algorithm has left its tokens unchanged."""
    first = next(filter(None, sources), None)
    prompt = stage_routes(first.group.trajectories[0].prompt_routes if first else None, stage)
    responses = [
        stage_routes(source.trajectory.routes, stage)[: source.shared] if source else blank_routes(stage)
        for source in sources
    ]
    return RowRoutes(prompt, responses)


@dataclass
class RouteRecorder:
    """Collects the routes of one pass of the engine. A stage learns only those of its own layers."""

    ranks: ProcessGroups
    device: torch.device
    _routes: list[np.ndarray] = field(default_factory=list, init=False)
    _numbers: list[int] = field(default_factory=list, init=False)

    def add(self, output: Output) -> None:
        if output.routes is not None:
            self._routes.append(output.routes)
            self._numbers.append(output.number)

    def finish(self) -> dict[int, np.ndarray]:
        """All layers' routes, by their requests' numbers. All ranks of the replica call this together."""
        return dict(zip(self._numbers, self._of_all_stages()))

    def _of_all_stages(self) -> list[np.ndarray]:
        ranks = self.ranks
        if ranks.layout.pp == 1 or not self._routes:
            return self._routes
        stops = np.cumsum([len(each) for each in self._routes])
        _, own_layers, chosen = self._routes[0].shape
        # With the layers first, joining the stages' words joins their layers. Four positions fill a word.
        # Responses of one token have no positions, and the layers are counted from the words' number.
        positions = max(4, stops[-1] + -stops[-1] % 4)
        own = np.zeros((own_layers, positions, chosen), self._routes[0].dtype)
        np.concatenate(self._routes, out=own.swapaxes(0, 1)[: stops[-1]])
        words = share_words(
            own.reshape(-1).view(np.int32), ranks.place.pp, ranks.layout.pp, [ranks.pp], self.device
        )
        whole = words.view(own.dtype).reshape(-1, positions, chosen).swapaxes(0, 1)
        return [each.copy() for each in np.split(whole, stops)[:-1]]
