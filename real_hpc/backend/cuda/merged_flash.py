"""Attention to shared prompts with the flash kernel. `backend/shared_prompts.py` explains the method.

It calls the kernel's two operators directly, because `varlen_attn` cannot be given a merged output.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from real_hpc.backend.cuda.flash import FLASH_HEAD_MULTIPLE
from real_hpc.backend.device import upload
from real_hpc.backend.shared_prompts import Attended, MergedAttention, Piece, merge, prompt_pieces

UNBOUNDED = -1


class _Launch:
    """One run of the kernel, over pieces whose queries and keys both come in ascending order."""

    def __init__(
        self, pieces: Sequence[Piece], bounds: tuple[int, int], scale: float, device: torch.device
    ) -> None:
        """`bounds` are how far a query sees before and after itself. The last query is at the last key."""
        self.queries = slice(pieces[0].queries.start, pieces[-1].queries.stop)
        self.keys = slice(pieces[0].keys.start, pieces[-1].keys.stop)
        # The kernel's sequences lie end to end. So a gap is a sequence without keys, or without queries.
        lengths = [(0, 0), (len(pieces[0].queries), len(pieces[0].keys))]
        for previous, piece in itertools.pairwise(pieces):
            gaps = [
                (piece.queries.start - previous.queries.stop, 0),
                (0, piece.keys.start - previous.keys.stop),
            ]
            lengths += [*filter(any, gaps), (len(piece.queries), len(piece.keys))]
        table = torch.tensor(lengths).T
        assert table.min() >= 0, "the segments that share a prompt must be adjacent"
        offsets = upload(table.cumsum(1).int().contiguous(), device)
        # Both limits are the larger one, since the kernel replaces a missing bound with the limit on keys.
        # They are at least 2, since it lays out single queries differently.
        longest = max(2, int(table.max()))
        dropout = 0.0
        is_causal = bounds == (UNBOUNDED, 0)
        self._arguments = (*offsets, longest, longest, dropout, is_causal)
        self._options: dict[str, Any] = {
            "scale": scale,
            "window_size_left": bounds[0],
            "window_size_right": bounds[1],
        }

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
            q[self.queries], k[self.keys], v[self.keys], *self._arguments, False, **self._options
        )
        return output, logsumexp

    def backward(self, gradient: Tensor, attended: Attended) -> Sequence[Tensor]:
        q, k, v, output, logsumexp = attended
        unread_random_state = torch.empty(2, dtype=torch.uint64, device=q.device)
        return torch.ops.aten._flash_attention_backward(
            gradient[self.queries],
            q[self.queries],
            k[self.keys],
            v[self.keys],
            output[self.queries],
            logsumexp[:, self.queries].contiguous(),
            *self._arguments,
            unread_random_state,
            q.new_empty(0),
            **self._options,
        )


class MergedFlashAttention(MergedAttention):
    def __init__(self, segments: Sequence[tuple[range, range]], head_dim: int, device: torch.device) -> None:
        self._segments = segments
        self._scale = head_dim**-0.5
        self._device = device
        self._by_window: dict[int | None, list[_Launch]] = {}

    def _launches(self, window: int | None) -> list[_Launch]:
        """The first launch has every token, and lets it see its own segment."""
        if window not in self._by_window:
            own = [Piece(tokens, tokens, 0, window) for tokens, _ in self._segments]
            batches = [(own, (UNBOUNDED if window is None else window - 1, 0))]
            pieces = list(prompt_pieces(self._segments, window))
            if whole_prompts := [piece for piece in pieces if piece.window is None]:
                batches.append((whole_prompts, (UNBOUNDED, UNBOUNDED)))
            for piece in pieces:
                if piece.window is not None:
                    # The kernel puts the last query at the last key, and so every query this much too early.
                    shift = len(piece.queries)
                    batches.append(([piece], (piece.window - 1 - shift, UNBOUNDED)))
            self._by_window[window] = [_Launch(*batch, self._scale, self._device) for batch in batches]
        return self._by_window[window]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        head_dim = q.shape[2]
        if spare := -head_dim % FLASH_HEAD_MULTIPLE:
            q, k, v = (F.pad(x, (0, spare)) for x in (q, k, v))
        output = super().__call__(q, k, v, window)
        return output[..., :head_dim] if spare else output

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Attended:
        own, *to_prompts = self._launches(window)
        output, logsumexp = own.forward(q, k, v)
        for launch in to_prompts:
            other_output, other_logsumexp = launch.forward(q, k, v)
            # For a query without keys, the kernel reports plus infinity.
            other_logsumexp.masked_fill_(other_logsumexp == torch.inf, -torch.inf)
            merge(output[launch.queries], logsumexp.T[launch.queries], other_output, other_logsumexp.T)
        return Attended(q, k, v, output, logsumexp)

    def backward(self, gradient: Tensor, attended: Attended, window: int | None) -> Sequence[Tensor]:
        own, *to_prompts = self._launches(window)
        totals = own.backward(gradient, attended)
        for launch in to_prompts:
            spans = launch.queries, launch.keys, launch.keys
            for total, span, part in zip(totals, spans, launch.backward(gradient, attended)):
                total[span].add_(part)
        return totals
