"""What the login node found out about a run's inputs, as inputs/run.json stores it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from real_hpc.data.summary import Summary
from real_hpc.graph import HEADS
from real_hpc.models.adapters import AdapterSource, with_adapters
from real_hpc.models.families import shape_from_config
from real_hpc.plans.tool_load import ToolLoad
from real_hpc.shapes import ModelShape, UnshardedModel
from real_hpc.staging import TrainingStage
from real_hpc.stored import key, optional_key


@dataclass
class ModelSource:
    folder: str | None = key("folder", None)
    """None for random weights, and for a reward that has only functions and no model."""
    config: dict[str, Any] = key("config", dict)
    unsharded: UnshardedModel | None = key("external", None)
    """Set for a reward that is not one of our sharded transformers."""
    label: int | None = key("label", None)
    own_tokenizer: bool = key("own_tokenizer", False)
    fingerprint: str | None = key("fingerprint", None)
    """Identifies the weight files, so that `resume` can tell if they were replaced."""
    pad_token: int | None = key("pad_token", None)
    """For a reward model in training: the token that its export pads with, and so skips in scoring."""
    adapter: AdapterSource | None = optional_key("adapter")

    def shape(self, name: str) -> ModelShape:
        return with_adapters(shape_from_config(self.config, HEADS[name], self.pad_token), self.adapter)

    def folder_with(self, file_name: str) -> str | None:
        """A starting adapter's tokenizer and generation settings replace those of its base."""
        own = self.adapter.folder if self.adapter else None
        return own if own and Path(own, file_name).exists() else self.folder

    @property
    def reads_actor_tokens(self) -> bool:
        return self.unsharded is None and not self.own_tokenizer


@dataclass
class Inputs:
    """The contents of inputs/run.json."""

    models: dict[str, ModelSource] = key("models")
    data: dict[str, Summary] = key("data", dict)
    """Keyed by split: `train`, and `eval` if there is one. Empty for a run that is only planned."""
    stop_tokens: list[int] = key("stop_tokens", list)
    hardware: str = key("hardware", "")
    """Distinguishes this cluster's profiles from other clusters' in the cache."""
    device_memory_bytes: int | None = key("device_memory_bytes", None)
    work_dir: str = key("work_dir", ".")
    measured_response: float | None = key("measured_response", None)
    """The mean response length so far, when a run is planned again."""
    measured_function_seconds: float | None = key("measured_function_seconds", None)
    """The time that a replica's reward functions have taken per response."""
    node_memory_bytes: int | None = key("node_memory_bytes", None)
    response_shape: list[float] | None = key("response_shape", None)
    """The spread of response lengths in `lengths.from_run`."""
    measured_shape: list[float] | None = key("measured_shape", None)
    """Their spread so far, when a run is planned again."""
    planned_data: Summary | None = key("planned_data", None)
    """For a run that is only planned: the lengths and the count of its rows, which are not stored."""
    software: str | None = key("software", None)
    """Distinguishes profiles as `hardware` does. Stored, because compute nodes may have other versions."""
    memory_cap_bytes: int | None = key("memory_cap_bytes", None)
    """Lowers the memory that a plan may use per device, after a plan ran out of it."""
    job_minutes: int | None = key("job_minutes", None)
    """The time limit that the execution job asks for."""
    code_digests: dict[str, str] = key("code_digests", dict)
    """Of the user's Python files, so that `resume` can tell if they have changed."""
    planned_eval_rows: int = key("planned_eval_rows", 0)
    stages: list[TrainingStage] = key("stages", list)
    """One for each `resume` that changed what is trained."""
    measured_dropped_share: float | None = optional_key("measured_dropped_share")
    tools: list[Any] | None = optional_key("tools")
    """The schemas in the prompts, if the run has tools."""
    earlier_tools: ToolLoad | None = optional_key("earlier_tools")
    """From `lengths.from_run`. Settings replace these values, and `measured_tools` replaces both."""
    measured_tools: ToolLoad | None = optional_key("measured_tools")

    @property
    def train_data(self) -> Summary | None:
        return self.data.get("train", self.planned_data)
