"""What the login node found out about a run's inputs, as inputs/run.json stores it."""

from pathlib import Path
from typing import Any

from msgspec import Struct, field

from real_hpc.core.errors import UserError
from real_hpc.core.files import file_digest
from real_hpc.core.graph import HEADS
from real_hpc.core.periods import Period
from real_hpc.core.retries import retried
from real_hpc.core.run_folder import FORMAT, RunFolder
from real_hpc.core.stored import Omissible, read_record
from real_hpc.data.summary import Summary
from real_hpc.generation.vllm.drafters import Drafter
from real_hpc.models.adapters import AdapterSource, with_adapters
from real_hpc.models.families import shape_from_config
from real_hpc.models.spec import ModelShape, UnshardedModel
from real_hpc.planning.plans.tool_load import ToolLoad
from real_hpc.user_code.copies import CodeCopy
from real_hpc.user_code.loading import use_copy, watch_data_files


class ModelSource(Struct):
    folder: str | None = None
    """The folder is None for random weights, and for a reward that has only functions."""
    config: dict[str, Any] = {}
    unsharded: UnshardedModel | None = field(name="external", default=None)
    """This is set only for a reward that is not one of our sharded transformers."""
    label: int | None = None
    own_tokenizer: bool = False
    fingerprint: str | None = None
    """Identifies the weight files, so that `resume` can tell if they were replaced."""
    pad_token: int | None = None
    """The token that a trained reward model's export pads with, and so skips in scoring."""
    adapter: Omissible[AdapterSource] = None
    fused_experts: Omissible[bool] = None
    """Whether the folder stores the experts as Transformers holds them. An export then does too."""

    def shape(self, name: str) -> ModelShape:
        return with_adapters(shape_from_config(self.config, HEADS[name], self.pad_token), self.adapter)

    @property
    def vocab(self) -> int:
        """A config.json may leave the size out, or have it in its `text_config`."""
        return shape_from_config(self.config).vocab

    def folder_with(self, file_name: str) -> str | None:
        """A starting adapter's tokenizer and generation settings replace the base model's."""
        own = self.adapter.folder if self.adapter else None
        return own if own and Path(own, file_name).exists() else self.folder

    @property
    def reads_actor_tokens(self) -> bool:
        return self.unsharded is None and not self.own_tokenizer


class Inputs(Struct):
    """The contents of inputs/run.json."""

    models: dict[str, ModelSource]
    data: dict[str, Summary] = {}
    """The summaries of the splits `train` and `eval`. A run that is only planned has none."""
    stop_tokens: list[int] = []
    hardware: str = ""
    """Distinguishes this cluster's profiles from other clusters' profiles in the cache."""
    device_memory_bytes: int | None = None
    work_dir: str = "."
    measured_response: float | None = None
    """The mean response length so far, when a run is planned again."""
    measured_function_seconds: float | None = None
    """The time that a replica's reward functions have taken per response."""
    node_memory_bytes: int | None = None
    response_shape: list[float] | None = None
    """The spread of response lengths in `lengths.from_run`."""
    measured_shape: list[float] | None = None
    """The spread of response lengths so far, when a run is planned again."""
    planned_data: Summary | None = None
    """The lengths and the count of the rows of a run that is only planned, and so stores no rows."""
    software: str | None = None
    """Distinguishes profiles as `hardware` does. It is stored, because nodes may have other versions."""
    memory_cap_bytes: int | None = None
    """Lowers the memory that a plan may use per device, after a plan ran out of it."""
    job_minutes: int | None = None
    """The time limit that the execution job asks for."""
    code_digests: dict[str, str] = {}
    """The SHA-256 of the user's Python files, in a stored run that has no copy of them."""
    planned_eval_rows: int = 0
    periods: list[Period] = field(name="stages", default_factory=list)
    """A period for each `resume` that changed what is trained."""
    measured_dropped_share: Omissible[float] = None
    measured_equal_share: Omissible[float] = None
    measured_accepted_tokens: Omissible[float] = None
    measured_expert_skew: Omissible[float] = None
    earlier_expert_skew: Omissible[float] = None
    earlier_equal_share: Omissible[float] = None
    earlier_accepted_tokens: Omissible[float] = None
    """These three come from `lengths.from_run`. Settings replace them, and measured values replace both."""
    drafter: Omissible[Drafter] = None
    tools: Omissible[list[Any]] = None
    """The schemas in the prompts, if the run has tools."""
    earlier_tools: Omissible[ToolLoad] = None
    """The tool load in `lengths.from_run`. Settings replace it, and `measured_tools` replaces both."""
    measured_tools: Omissible[ToolLoad] = None
    code_number: Omissible[int] = field(name="code", default=None)
    """Which of the run's copies of the user's Python files is in use."""
    iterations: int | None = None
    """Only `RunOutline` reads this, because `status` must not import an algorithm to work it out."""

    @property
    def train_data(self) -> Summary | None:
        return self.data.get("train", self.planned_data)


def read_inputs(folder: RunFolder) -> Inputs:
    return read_record(Inputs, folder.manifest, newest_format=FORMAT)


def code_of(folder: RunFolder, inputs: Inputs) -> CodeCopy | None:
    return None if inputs.code_number is None else CodeCopy(folder.code(inputs.code_number))


def changed_uncopied_files(inputs: Inputs) -> list[Path]:
    files = {Path(source): digest for source, digest in inputs.code_digests.items()}
    return [file for file, digest in files.items() if file_digest(file) not in (None, digest)]


def check_code_is_kept(folder: RunFolder, inputs: Inputs) -> None:
    remedy = "`real-hpc resume --new-code` goes on with your files as they are"
    if (copy := code_of(folder, inputs)) and not copy.exists:
        raise UserError(f"{copy.path}, the run's copy of your Python files, is gone. {remedy}")
    if changed := changed_uncopied_files(inputs):
        raise UserError(f"{changed[0]} has changed, and this run has no copy of it. Restore it, or {remedy}")


def use_own_code(folder: RunFolder) -> None:
    """Makes this job and its child processes import the user's code from the run's copy."""
    inputs = retried(lambda: read_inputs(folder))
    check_code_is_kept(folder, inputs)
    if copy := code_of(folder, inputs):
        use_copy(copy)
        watch_data_files()
