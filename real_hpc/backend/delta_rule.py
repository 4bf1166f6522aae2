"""What a delta net computes across tokens: a short convolution, and then the gated delta rule.

Each value head has a state, a matrix that maps keys to values. A token decays the state, moves what the state
holds for the token's key a share `beta` of the way to the token's value, and reads the state at its query.
A response starts from its prompt's state and from its prompt's last inputs to the convolution.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from real_hpc.backend import plain_delta_rule
from real_hpc.backend.attention import Segment
from real_hpc.backend.cuda import fla_kernels
from real_hpc.backend.device import upload
from real_hpc.backend.fla_support import fla_obstacle
from real_hpc.backend.traits import TRAITS


class _Beginnings(NamedTuple):
    """The first tokens of the segments. Their convolutions must not read the tokens packed before them."""

    tokens: Tensor
    windows: Tensor
    """The tokens that each of them reads, [beginnings, taps]. A -1 lies before the sequence's start."""


class DeltaRule:
    """The delta rule over one micro-batch. All layers share it and its indices.

    The segments cover the tokens in order. A prefix must be the latest segment that has no prefix itself.
    """

    def __init__(
        self, segments: list[Segment], device: torch.device, dtype: torch.dtype, *, plainly: bool = False
    ) -> None:
        self._segments = [segment for segment in segments if segment.tokens]
        self._device = device
        self._known_beginnings: dict[int, _Beginnings] = {}
        deterministic = torch.are_deterministic_algorithms_enabled()
        self._recurrence: Callable[..., Tensor]
        if plainly or fla_obstacle(TRAITS[device.type], dtype.itemsize, deterministic):
            self._convolve_stream = plain_delta_rule.convolve
            self._recurrence = plain_delta_rule.PlainRecurrence(self._segments, device)
        else:
            self._convolve_stream = fla_kernels.convolve
            self._recurrence = fla_kernels.FlaRecurrence(self._segments, device)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, *, filters: Sequence[Tensor]
    ) -> Tensor:
        """q, k, v and the result are [tokens, heads, size], and the two gates are [tokens, value heads].

        q, k and v each have a filter [heads, size, taps]. A key head serves consecutive value heads.
        """
        q, k, v = map(self._convolve, (q, k, v), filters)
        return self._recurrence(q, k, v, log_decay, beta)

    def _convolve(self, x: Tensor, filters: Tensor) -> Tensor:
        """Convolves all tokens as one sequence, and then corrects each segment's beginning."""
        channels = x.flatten(1)
        filters = filters.flatten(0, 1)
        tokens, windows = self._beginnings(filters.shape[1])
        read = channels.index_select(0, windows.flatten().clamp(min=0)).unflatten(0, windows.shape)
        sums = (read.where(windows[:, :, None] >= 0, 0) * filters.float().T).sum(1)
        convolved = self._convolve_stream(channels, filters)
        return convolved.index_copy(0, tokens, F.silu(sums).to(x.dtype)).view(x.shape)

    def _beginnings(self, taps: int) -> _Beginnings:
        if taps not in self._known_beginnings:
            windows = []
            for tokens, prefix in self._segments:
                earlier = [*[-1] * taps, *prefix[-taps:]]
                for token in tokens[: taps - 1]:
                    earlier.append(token)
                    windows.append(earlier[-taps:])
            on_device = upload(torch.tensor(windows, dtype=torch.long).view(-1, taps), self._device)
            self._known_beginnings[taps] = _Beginnings(on_device[:, -1], on_device)
        return self._known_beginnings[taps]
