"""Decides which rows a run takes next: by their sources' weights, and without the prompts that are solved.

Without `data.weights` and `data.retire_above`, draw number n takes position n of the stream of epochs.
"""

import bisect
import math
import zlib
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from real_hpc.core.manifest import DrawState
from real_hpc.data.store import RowStore, chosen_position


def apportion(count: int, weights: Sequence[float], owed: list[float]) -> list[int]:
    """Divides a batch among sources. Each gets its share, rounded down or up.

    `owed` has how far each source is behind its share of all batches so far, and is updated.
    The sources that are furthest behind are rounded up.
    """
    exact = [Fraction(str(weight)) for weight in weights]
    rows_per_weight = count / sum(exact, Fraction())
    shares = [weight * rows_per_weight for weight in exact]
    counts = [math.floor(share) for share in shares]
    rounded = [source for source, share in enumerate(shares) if share.denominator > 1]
    for source in rounded:
        owed[source] += float(shares[source] - counts[source])
    for source in sorted(rounded, key=lambda source: -owed[source])[: count - sum(counts)]:
        counts[source] += 1
        owed[source] -= 1
    return counts


class Draws:
    """A stream is one source, or all rows in a run that never had weights. Each makes its own passes."""

    def __init__(self, store: RowStore, weights: list[float] | None, seed: int, state: DrawState) -> None:
        self._store = store
        self._seed = seed
        self._taken = list(state.taken)
        self._streams = [range(len(store))]
        if weights or len(self._taken) > 1:
            self._streams = store.rows_by_file(len(weights or self._taken))
        if len(self._taken) < len(self._streams):
            self._taken = self._taken_by_source(self._taken[0])
        self._weights = weights
        self._owed = list(state.owed) or [0.0] * len(self._streams)
        self._is_retired = np.zeros(len(store), bool)
        if state.retired:
            bits = np.frombuffer(zlib.decompress(state.retired), np.uint8)
            self._is_retired = np.unpackbits(bits, count=len(store)).astype(bool)
        self._passes: dict[int, tuple[int, np.ndarray]] = {}

    @property
    def state(self) -> DrawState:
        retired = zlib.compress(np.packbits(self._is_retired).tobytes()) if self.retired_rows else None
        return DrawState(list(self._taken), list(self._owed) if any(self._owed) else [], retired)

    @property
    def retired_rows(self) -> int:
        return int(np.count_nonzero(self._is_retired))

    @property
    def has_rows(self) -> bool:
        return any(self._live_weights())

    def stream_of(self, position: int) -> int:
        return bisect.bisect_right(self._streams, self._store.index_of(position), key=lambda rows: rows.stop)

    def retire(self, position: int) -> None:
        self._is_retired[self._store.index_of(position)] = True

    def take(self, draws: Sequence[int]) -> list[int]:
        """The positions of the next rows. `draws` are their numbers in the order of the run."""
        if not (draws and self.has_rows):
            return []
        if self._taken == [draws[0]] and not self.retired_rows:
            self._taken[0] += len(draws)
            return list(draws)
        counts = apportion(len(draws), self._live_weights(), self._owed)
        # The sources are shuffled, so that no replica, minibatch or logged sample has one source alone.
        slots = np.repeat(np.arange(len(counts)), counts)
        np.random.RandomState([self._seed, draws[0]]).shuffle(slots)
        rows = [iter(self._next_rows(stream, count)) for stream, count in enumerate(counts)]
        return [chosen_position(draw, next(rows[stream])) for draw, stream in zip(draws, slots)]

    def streams_that_repeat(self, batch_size: int) -> dict[int, int]:
        """The streams that retiring has left with fewer rows than their share, and how many they have."""
        weights = self._live_weights()
        short = {}
        for stream, (rows, weight) in enumerate(zip(self._streams, weights)):
            live = self._live_rows(rows)
            if live < len(rows) and live * sum(weights) < batch_size * weight:
                short[stream] = live
        return short

    def _live_rows(self, stream: range) -> int:
        return len(stream) - int(np.count_nonzero(self._is_retired[stream.start : stream.stop]))

    def _live_weights(self) -> list[float]:
        """A source whose rows are all retired leaves its share to the others."""
        live = [self._live_rows(stream) for stream in self._streams]
        return [weight if rows else 0 for rows, weight in zip(live, self._weights or live)]

    def _next_rows(self, stream: int, count: int) -> list[int]:
        rows: list[int] = []
        while len(rows) < count:
            number, done = divmod(self._taken[stream], len(self._streams[stream]))
            rest = self._pass(stream, number)[done:]
            live = np.flatnonzero(~self._is_retired[rest])[: count - len(rows)]
            rows += rest[live].tolist()
            self._taken[stream] += int(live[-1]) + 1 if len(rows) == count else len(rest)
        return rows

    def _pass(self, stream: int, number: int) -> np.ndarray:
        """A stream's rows in one pass. They keep the order that they have in that epoch of all rows."""
        if stream not in self._passes or self._passes[stream][0] != number:
            self._passes[stream] = number, _within(self._store.epoch_order(number), self._streams[stream])
        return self._passes[stream][1]

    def _taken_by_source(self, taken: int) -> list[int]:
        """Where each source stands in a run that gets weights after it has taken some rows."""
        epoch, done = divmod(taken, len(self._store))
        rows = self._store.epoch_order(epoch)[:done]
        return [epoch * len(stream) + len(_within(rows, stream)) for stream in self._streams]


def _within(rows: np.ndarray, span: range) -> np.ndarray:
    return rows[(rows >= span.start) & (rows < span.stop)]
