"""Attention to shared prompts in float32 matmuls, for CPU and for inputs that flash cannot take.

Only one tile of scores exists at a time, and the backward pass computes it again.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from real_hpc.backend.shared_prompts import Attended, MergedAttention, Piece, merge, prompt_pieces
from real_hpc.backend.traits import TRAITS

HIDDEN_SCORE = -1e30
"""A query may see none of a tile's keys, and minus infinity would then give NaN."""


def _as_slice(tokens: range) -> slice:
    return slice(tokens.start, tokens.stop)


def _folded(x: Tensor, kv_heads: int) -> Tensor:
    """Views [tokens, heads, ...] as [KV heads, tokens, query heads per KV head, ...]."""
    return x.unflatten(1, (kv_heads, -1)).transpose(0, 1)


def _tiles(piece: Piece, side: int) -> Iterator[Piece]:
    """The parts of a piece in which some query sees some key."""
    for start in range(0, len(piece.queries), side):
        queries = piece.queries[start : start + side]
        position = piece.lead + start
        first = 0 if piece.window is None else max(0, position - piece.window + 1)
        stop = min(len(piece.keys), position + len(queries))
        for at in range(first, stop, side):
            yield Piece(queries, piece.keys[at : min(at + side, stop)], position - at, piece.window)


def _scores(q: Tensor, k: Tensor, tile: Piece) -> Tensor:
    """Takes the tile's folded queries and its keys, and gives [KV heads, queries, group, keys]."""
    scores = (q.flatten(1, 2) @ k.mT).mul_(q.shape[-1] ** -0.5).view(*q.shape[:3], -1)
    queries = len(tile.queries)
    keys = len(tile.keys)
    reach = tile.window or tile.lead + queries
    if tile.lead < keys - 1 or tile.lead + queries > reach:
        visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        visible.tril_(tile.lead).triu_(tile.lead - reach + 1)
        scores.masked_fill_(~visible[:, None], HIDDEN_SCORE)
    return scores


class TiledAttention(MergedAttention):
    def __init__(self, segments: Sequence[tuple[range, range]]) -> None:
        self._segments = segments

    def _all_tiles(self, q: Tensor, window: int | None) -> Iterator[Piece]:
        side = max(1, math.isqrt(TRAITS[q.device.type].widened_elements // q.shape[1]))
        own = [Piece(tokens, tokens, 0, window) for tokens, _ in self._segments]
        for piece in (*own, *prompt_pieces(self._segments, window)):
            yield from _tiles(piece, side)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Attended:
        output = torch.zeros(q.shape, dtype=torch.float32, device=q.device)
        logsumexp = output.new_full((q.shape[1], len(q)), -torch.inf)
        by_query = [_folded(x, k.shape[1]) for x in (q, output, logsumexp.T)]
        for tile in self._all_tiles(q, window):
            queries, tile_output, tile_logsumexp = (x[:, _as_slice(tile.queries)] for x in by_query)
            keys, values = (x[_as_slice(tile.keys)].transpose(0, 1).float() for x in (k, v))
            scores = _scores(queries.float(), keys, tile)
            largest = scores.amax(-1, keepdim=True)
            weights = scores.sub_(largest).exp_()
            sums = weights.sum(-1, keepdim=True)
            weighted = (weights.flatten(1, 2) @ values).view_as(queries)
            merge(tile_output, tile_logsumexp, weighted / sums, (largest + sums.log())[..., 0])
        return Attended(q, k, v, output.to(q.dtype), logsumexp)

    def backward(self, gradient: Tensor, attended: Attended, window: int | None) -> Sequence[Tensor]:
        q, k, v, output, logsumexp = attended
        # This is the mean of a query's weight gradients, which the softmax's backward pass subtracts.
        means = (gradient.float() * output).sum(-1, keepdim=True)
        totals = [torch.zeros(x.shape, dtype=torch.float32, device=x.device) for x in (q, k, v)]
        by_query = [_folded(x, k.shape[1]) for x in (q, totals[0], gradient, logsumexp.T[..., None], means)]
        by_key = [x.transpose(0, 1) for x in (k, v, *totals[1:])]
        for tile in self._all_tiles(q, window):
            # The totals are in float32 already, and so they stay views.
            queries, q_total, incoming, sums, mean = (x[:, _as_slice(tile.queries)].float() for x in by_query)
            keys, values, k_total, v_total = (x[:, _as_slice(tile.keys)].float() for x in by_key)
            weights = _scores(queries, keys, tile).sub_(sums).exp_()
            incoming = incoming.flatten(1, 2)
            v_total.add_(weights.flatten(1, 2).mT @ incoming)
            of_weights = (incoming @ values.mT).view_as(weights)
            of_scores = of_weights.sub_(mean).mul_(weights).flatten(1, 2)
            q_total.add_((of_scores @ keys).view_as(queries), alpha=q.shape[-1] ** -0.5)
            k_total.add_(of_scores.mT @ queries.flatten(1, 2), alpha=q.shape[-1] ** -0.5)
        return [total.to(q.dtype) for total in totals]
