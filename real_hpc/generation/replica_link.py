"""The messages between the ranks of a generating replica."""

from collections.abc import Callable

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import exchange
from real_hpc.generation.interface import Reply
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.sharing import share_words


class ReplicaLink:
    def __init__(self, groups: ProcessGroups, device: torch.device) -> None:
        self._groups = groups
        self._device = device
        self._unsent_replies: Tensor | None = None

    def send_and_receive(
        self, outgoing: Tensor | None, size: tuple[int, ...] | None, dtype: torch.dtype
    ) -> Tensor | None:
        """Sends to the next stage and receives from the previous stage, in one paired exchange."""
        groups = self._groups
        incoming = None if size is None else torch.empty(size, dtype=dtype, device=self._device)
        exchange(
            [
                dist.P2POp(operation, tensor, groups.stage_rank(groups.place.pp + direction), groups.pp)
                for operation, tensor, direction in ((dist.isend, outgoing, 1), (dist.irecv, incoming, -1))
                if tensor is not None and tensor.numel()
            ]
        )
        return incoming

    def share_replies(self, collect: Callable[[], list[Reply]] | None) -> list[Reply]:
        """The replies that the leading rank collects. Call this at every visit, with None to collect nothing.

        Only the leading rank knows when replies come, so each stage passes them on at its next visit.
        """
        groups = self._groups
        outgoing = self._unsent_replies
        if groups.layout.tp == groups.layout.pp == 1:
            return collect() if collect else []
        expects = collect is not None and groups.place.pp > 0
        sent_size = None if outgoing is None else outgoing.new_full((1,), len(outgoing))
        size = self.send_and_receive(sent_size, (1,) if expects else None, torch.int32)
        flat = self.send_and_receive(outgoing, None if size is None else (int(size),), torch.int32)
        if collect and groups.place.pp == 0:
            own = _words_of(collect() if groups.place.leads_replica else [])
            flat = torch.from_numpy(share_words(own, 0, 1, [groups.tp], self._device)).to(self._device)
        self._unsent_replies = flat if groups.place.pp < groups.layout.pp - 1 else None
        return [] if flat is None else _replies_in(flat)


def _words_of(replies: list[Reply]) -> np.ndarray:
    text = msgspec.json.encode(replies) if replies else b""
    return np.frombuffer(bytearray(text + b" " * (-len(text) % 4)), np.int32)


def _replies_in(words: Tensor) -> list[Reply]:
    return msgspec.json.decode(words.cpu().numpy().tobytes(), type=list[Reply]) if len(words) else []
