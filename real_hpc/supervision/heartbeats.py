"""Each supervisor watches the next in a ring, so a frozen node is found at a fixed cost per rank."""

import contextlib
import time

from real_hpc.supervision.attempt import Attempt, node_name

_DONE = "done"


class Heartbeats:
    def __init__(self, attempt: Attempt, silence_seconds: float) -> None:
        self._attempt, self._silence = attempt, silence_seconds
        self.neighbour = (attempt.rank + 1) % attempt.world_size
        self._last_beat, self._neighbour_beat, self._neighbour_seen = 0.0, "", time.monotonic()

    def beat(self, *, done: bool = False) -> None:
        text = _DONE if done else f"{node_name()} {time.monotonic():.1f}"
        with contextlib.suppress(OSError):
            self._attempt.beat_file(self._attempt.rank).write_text(text)

    def read(self, rank: int) -> str | None:
        """None once rank 0 has left. It is empty while it is being written, or cannot be read."""
        try:
            return self._attempt.beat_file(rank).read_text()
        except FileNotFoundError:
            return None
        except OSError:
            return ""

    def silent_node(self) -> str | None:
        """Beats if it is time to, and returns the neighbour's node if that has been silent for too long."""
        now = time.monotonic()
        if now - self._last_beat < self._silence / 6:
            return None
        if self._last_beat and now - self._last_beat > self._silence / 2:
            self._neighbour_seen = now  # this rank was suspended too, so the silence proves nothing
        self._last_beat = now
        self.beat()
        if self.neighbour == self._attempt.rank:
            return None
        beat = self.read(self.neighbour)
        if beat and (beat != self._neighbour_beat or beat == _DONE):
            self._neighbour_beat, self._neighbour_seen = beat, now
        has_left = self.neighbour == 0 and beat is None
        if self._neighbour_beat and not has_left and now - self._neighbour_seen > self._silence:
            return self._neighbour_beat.split()[0]
        return None
