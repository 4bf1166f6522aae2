"""Keeps the experts that each cached token chose, in the same slots as its keys and values.

So a decode graph needs no further output, and a response that shares a prompt's pages shares its routes.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from real_hpc.backend.device import upload
from real_hpc.generation.builtin.work import Copy, Decode
from real_hpc.models.stage import Stage
from real_hpc.training.routes import blank_routes, routes_tensor


class CachedRoutes:
    def __init__(self, stage: Stage, pages: int, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._form = blank_routes(stage)
        size = pages, page_tokens, *self._form.shape[1:]
        self._pages = torch.zeros(size, dtype=routes_tensor(self._form).dtype, device=stage.device)
        self._slots = self._pages.flatten(0, 1)

    def write(self, slots: Tensor, choices: list[Tensor]) -> None:
        """`choices` has a tensor [tokens, experts per token] for each of the stage's layers with experts."""
        if choices:
            self._slots.index_copy_(0, slots, torch.stack(choices, 1).to(self._slots.dtype))

    def copy(self, work: Copy) -> None:
        self._pages[work.target, : work.tokens].copy_(self._pages[work.source, : work.tokens])

    def start_reading(self, work: Decode) -> Callable[[], list[np.ndarray]]:
        """Starts to copy to the host the routes that each sequence lacks after a burst.

        Call the returned function once the host has waited for the device. A burst then needs only one wait.
        """
        page_tokens = self._page_tokens
        slots: list[int] = []
        stops = []
        for each in work.sequences:
            if each.next_routed is not None:
                positions = range(each.next_routed, len(each.tokens) - 1 + work.steps)
                slots += [each.pages[at // page_tokens] * page_tokens + at % page_tokens for at in positions]
            stops.append(len(slots))
        index = upload(torch.tensor(slots, dtype=torch.long), self._slots.device)
        on_host = self._slots.index_select(0, index).to("cpu", non_blocking=True)
        # Each sequence gets a copy, because a view would keep the other sequences' routes alive.
        return lambda: [each.copy() for each in np.split(on_host.numpy().view(self._form.dtype), stops)[:-1]]
