"""The master's choice of each round's new prompts. It follows from the config and the rewards."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from real_hpc.core.errors import warn
from real_hpc.core.manifest import DrawState, Manifest
from real_hpc.data.draws import Draws
from real_hpc.data.store import RowStore
from real_hpc.experiment import Experiment


def passes(reward: float, pass_score: float) -> bool:
    # Rewards travel in float32, where a sum such as 0.1 + 0.9 may fall just short.
    return reward >= pass_score - 1e-6 * abs(pass_score)


class PromptChooser:
    def __init__(self, experiment: Experiment, manifest: Manifest, next_row: int) -> None:
        """`next_row` is how many rows the run has taken."""
        config = experiment.config
        period = experiment.period
        self._config = config
        self._requeued = dict(enumerate(period.requeued or [], period.rows_taken))
        self._first_draw = period.rows_taken + len(self._requeued)
        state = _saved_draws(experiment, manifest) or self._plain_state(next_row)
        store = RowStore(experiment.rows_file("train"), config.seed if config.data.shuffle else None)
        self._draws = Draws(store, config.data.weights, config.seed, state)
        self._files = experiment.inputs.data["train"].files
        self._repeating: set[int] = set()

    @property
    def retires(self) -> bool:
        return self._config.data.retire_above is not None

    def has_row(self, row: int) -> bool:
        return row in self._requeued or self._draws.has_rows

    def source_of(self, position: int) -> int:
        return self._draws.stream_of(position)

    def take(self, rows: range) -> list[int]:
        """The positions of some rows, which are numbered in the order that the run takes them."""
        requeued = [self._requeued[row] for row in rows if row in self._requeued]
        return requeued + self._draws.take(rows[len(requeued) :])

    def observe(self, positions: Sequence[int], rewards: list[list[float]]) -> None:
        """Retires each prompt whose scored responses pass often enough."""
        limit = self._config.data.retire_above
        if limit is None:
            return
        pass_score = self._config.evaluation.pass_score
        for position, group in zip(positions, rewards, strict=True):
            passed = [passes(reward, pass_score) for reward in group if not math.isnan(reward)]
            if passed and sum(passed) / len(passed) > limit:
                self._draws.retire(position)
        self._warn_of_repeats()

    def _warn_of_repeats(self) -> None:
        """The last unsolved prompts are often those with a wrong answer, and now fill a whole share."""
        for stream, rows in self._draws.streams_that_repeat(self._config.batch_size).items():
            if stream not in self._repeating:
                self._repeating.add(stream)
                source = self._files[stream].source if self._config.data.weights else "the data"
                warn(
                    f"data.retire_above has left {source} with {rows} of its prompts, so a batch repeats "
                    "them. Consider a resume with other data.weights or another data.path"
                )

    def metrics(self) -> dict[str, float]:
        return {"retired_rows": self._draws.retired_rows} if self.retires else {}

    def state(self, next_row: int) -> DrawState | None:
        """What a checkpoint must keep, or None if `next_row` says it all."""
        state = self._draws.state
        return None if state == self._plain_state(next_row) else state

    def _plain_state(self, next_row: int) -> DrawState:
        return DrawState([max(next_row, self._first_draw)])


def _saved_draws(experiment: Experiment, manifest: Manifest) -> DrawState | None:
    later = [period for period in experiment.inputs.periods if period.iteration >= manifest.iteration]
    if manifest.draws is None or any(period.has_new_rows for period in later):
        return None
    if any(period.recalls_retired_rows for period in later):
        return replace(manifest.draws, retired=None)
    return manifest.draws
