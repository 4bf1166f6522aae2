"""A period of training begins with each `resume` that changes what is trained. The user docs say "stage"."""

import json
import zlib
from typing import Any

from msgspec import Struct, field

from real_hpc.core.config import Config
from real_hpc.core.manifest import Manifest
from real_hpc.core.run_folder import FORMAT, RunFolder
from real_hpc.core.stored import Omissible, read_record

Changes = dict[str, list[Any]]
"""The old and the new value of each key."""
CODE_PREFIX = "code:"
"""A key with this prefix names one of the user's files, and its values are digests."""
ROWS_PREFIX = "rows:"
"""A key with this prefix names a split that has other rows now, and its values are digests."""
_TRAINING_ROWS = f"{ROWS_PREFIX}train"
_HELD_OUT_ROWS = f"{ROWS_PREFIX}eval"
_ROWS_IN_WORDS = {_TRAINING_ROWS: "new training rows", _HELD_OUT_ROWS: "new held-out rows"}
_REWARD_KEYS = (CODE_PREFIX, "reward.", "data.label_key")
_SOLVED_KEYS = (*_REWARD_KEYS, "data.retire_above", "evaluation.pass_score")
_QUEUE_KEYS = (
    *_REWARD_KEYS,
    _TRAINING_ROWS,
    "batch_size",
    "generation.",
    "tools.",
    "agent.",
    "algorithm.advantage",
    "algorithm.group_size",
    "algorithm.options",
    "algorithm.overlong_",
    "rollout.staleness",
    "rollout.round_tokens",
    "rollout.drop_equal_rewards",
)
_SCORE_KEYS = (
    *_REWARD_KEYS,
    _HELD_OUT_ROWS,
    "generation.",
    "tools.",
    "agent.",
    "evaluation.temperature",
    "evaluation.responses",
)


class Period(Struct):
    """A period's start. Its counts are the totals of all earlier periods. New rows are counted from 0."""

    iteration: int = 0
    rows_taken: int = 0
    updates: int = 0
    changes: Changes = {}
    rows_trained: Omissible[int] = None
    """The rows that were trained on, if the rollout queue has dropped some of the rows taken."""
    requeued: Omissible[list[int]] = None
    """The positions in the data of the groups that an emptied queue held. This period starts with these."""

    @property
    def trained_rows(self) -> int:
        return self.rows_taken if self.rows_trained is None else self.rows_trained

    def rows_taken_after(self, iteration: int, batch_size: int) -> int:
        return self.rows_taken + (iteration - self.iteration) * batch_size

    def trained_rows_after(self, iteration: int, batch_size: int) -> int:
        return self.trained_rows + (iteration - self.iteration) * batch_size

    @property
    def has_new_rows(self) -> bool:
        return _TRAINING_ROWS in self.changes

    @property
    def recalls_retired_rows(self) -> bool:
        """Whether the period changes what counts as solved."""
        return any(name.startswith(_SOLVED_KEYS) for name in self.changes)

    @property
    def shown_changes(self) -> Changes:
        return {name: [_without_free_texts(value) for value in pair] for name, pair in self.changes.items()}

    @property
    def empties_queue(self) -> bool:
        """Whether the period changes a setting that queued groups depend on."""
        # A queued prompt may be longer than its row, by an environment's observation.
        old_limit, new_limit = self.changes.get("max_prompt_length", (None, None))
        has_less_room = bool(old_limit and new_limit and new_limit < old_limit)
        return has_less_room or any(name.startswith(_QUEUE_KEYS) for name in self.changes)

    def __str__(self) -> str:
        changes = ", ".join(_in_words(name, *pair) for name, pair in self.shown_changes.items())
        return f"after iteration {self.iteration}: {changes}"

    def kept_state(self, state: dict[str, Any], iteration: int) -> dict[str, Any]:
        """A changed setting replaces the state of the same name, such as PPO's adapted `kl_coef`."""
        replaced = self.changes if iteration == self.iteration else {}
        return {name: value for name, value in state.items() if f"algorithm.{name}" not in replaced}

    def scoring_checksum(self, has_reward: bool) -> int:
        """Identifies the changes to what an evaluation measures, and is 0 if there are none."""
        sections = _SCORE_KEYS if has_reward else (*_SCORE_KEYS, "algorithm.")  # The loss is the score.
        changes = {name: pair for name, pair in self.changes.items() if name.startswith(sections)}
        return zlib.crc32(json.dumps(changes, sort_keys=True).encode()) if changes else 0


def _in_words(name: str, old: Any, new: Any) -> str:
    if name.startswith(CODE_PREFIX):
        return f"new code in {name.removeprefix(CODE_PREFIX)}"
    return _ROWS_IN_WORDS.get(name, f"{name} from {old} to {new}")


def _without_free_texts(value: Any, *, is_free: bool = False) -> Any:
    """Any text in a setting with keys of the user's own, such as `reward.reward_kwargs`, may be a secret."""
    if isinstance(value, dict):
        return {name: _without_free_texts(item, is_free=True) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_free_texts(item, is_free=is_free) for item in value]
    return "***" if is_free and isinstance(value, str) else value


def with_new_period(
    periods: list[Period], config: Config, changes: Changes, iteration: int, manifest: Manifest
) -> list[Period]:
    """The periods of a run that goes on under `config` from the checkpoint of `iteration`.

    Periods that begin there or later have no saved work, so their changes join the new period's.
    """
    kept = [period for period in periods if period.iteration < iteration]
    changes = dict(changes)
    for period in reversed(periods[len(kept) :]):
        for name, (old, new) in period.changes.items():
            changes[name] = [old, changes.get(name, [old, new])[1]]
    changes = {name: pair for name, pair in changes.items() if pair[0] != pair[1]}
    before = kept[-1] if kept else Period()
    batch_size = changes.get("batch_size", [config.batch_size])[0]
    next_row = before.rows_taken_after(iteration, batch_size)
    queue = manifest.queue
    # A run that trains nothing may have ended in a short batch.
    missing = next_row - manifest.rows_taken if queue is None and manifest.rows_taken is not None else 0
    if not (changes or missing):
        return kept
    minibatches = changes.get("algorithm.minibatches", [config.algorithm.minibatches])[0]
    done = iteration - before.iteration
    updates = before.updates + done * minibatches
    if _TRAINING_ROWS in changes:
        return [*kept, Period(iteration, 0, updates, changes)]
    next_row -= missing
    trained = before.trained_rows_after(iteration, batch_size) - missing
    period = Period(iteration, next_row, updates, changes)
    requeued: list[int] = []
    if period.empties_queue and queue:
        next_row = queue.next_row or before.rows_taken_after(queue.next_round - 1, batch_size)
        requeued = sorted(queue.positions)
        period.rows_taken = next_row - len(requeued)
    still_requeued = (before.requeued or [])[next_row - before.rows_taken :]
    period.requeued = requeued + still_requeued or None
    period.rows_trained = None if trained == period.rows_taken else trained
    return [*kept, period]


class RunOutline(Struct):
    """The part of inputs/run.json that `status` and the report need. Reading it imports no torch."""

    iterations: int | None = None
    periods: list[Period] = field(name="stages", default_factory=list)

    @property
    def period_starts(self) -> list[int]:
        return [period.iteration for period in self.periods]


def read_outline(folder: RunFolder) -> RunOutline:
    return read_record(RunOutline, folder.manifest, newest_format=FORMAT)
