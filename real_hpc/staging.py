"""The record of a `resume` that changed what is trained."""

from dataclasses import dataclass
from typing import Any

from real_hpc.run_folder import RunFolder
from real_hpc.stored import from_json, key, optional_key

_QUEUE_KEYS = (
    "batch_size",
    "generation.",
    "tools.",
    "reward.",
    "algorithm.group_size",
    "algorithm.options",
    "algorithm.overlong_",
    "rollout.staleness",
    "rollout.round_tokens",
    "rollout.drop_equal_rewards",
)


@dataclass
class TrainingStage:
    """The counts are those of all earlier stages together."""

    iteration: int = key("iteration", 0)
    rows_taken: int = key("rows_taken", 0)
    updates: int = key("updates", 0)
    changes: dict[str, list[Any]] = key("changes", dict)
    """The old and the new value of each key."""
    rows_trained: int | None = optional_key("rows_trained")
    """If it is not `rows_taken`, because of the rollout queue."""

    @property
    def trained_rows(self) -> int:
        return self.rows_taken if self.rows_trained is None else self.rows_trained

    def rows_taken_after(self, iteration: int, batch_size: int) -> int:
        return self.rows_taken + (iteration - self.iteration) * batch_size

    @property
    def empties_queue(self) -> bool:
        """Whether it changes a setting that queued groups depend on."""
        return any(name.startswith(_QUEUE_KEYS) for name in self.changes)

    def __str__(self) -> str:
        changes = ", ".join(f"{name} from {old} to {new}" for name, (old, new) in self.changes.items())
        return f"after iteration {self.iteration}: {changes}"

    def kept_state(self, state: dict[str, Any], iteration: int) -> dict[str, Any]:
        """A new setting replaces the value that a call has adapted under its name, as PPO's `kl_coef`."""
        replaced = self.changes if iteration == self.iteration else {}
        return {name: value for name, value in state.items() if f"algorithm.{name}" not in replaced}

    def changes_scores(self, has_reward: bool) -> bool:
        """Whether evaluations before and after it differ in kind. Without a reward, they give the loss."""
        sections = (
            "reward.",
            "generation.",
            "tools.",
            "evaluation.",
            *(() if has_reward else ("algorithm.",)),
        )
        return any(name.startswith(sections) for name in self.changes)


def read_stages(folder: RunFolder) -> list[TrainingStage]:
    return [
        from_json(TrainingStage, stage, folder.manifest) for stage in folder.read_manifest().get("stages", [])
    ]
