"""What a launcher asks of the profile and doctor jobs, and what the doctor job answers."""

from typing import Any

from msgspec import Struct, field


class ProfileTasks(Struct):
    tasks: list[list[dict[str, Any]]]
    """The units that each task of the job array measures."""
    runs: list[str] = field(default_factory=lambda: ["."])
    """The folders of the runs that wait for these units, relative to the run that holds this file."""

    @property
    def units(self) -> list[dict[str, Any]]:
        return [unit for units in self.tasks for unit in units]


class EngineRequest(Struct):
    """The user's settings for generation. The doctor job's own config is that of a trial in float32."""

    engine: str
    """With `vllm`, a node that lacks vLLM fails. With `auto`, vLLM is tried if every node has it."""
    python: str | None
    dtype: str
    speedups: dict[str, Any] = {}
    """The arguments of `try_speedups`, if the user has set a drafter or FP8."""


class DoctorReport(Struct):
    """What one rank found."""

    bfloat16: str | None = None
    """The measurements in bfloat16, or None if the device lacks bfloat16."""
    warnings: list[str] = []
    engines: list[str] = []
    delta_net: str | None = None
    """What a delta net runs on in bfloat16, if the device is one for fla's kernels."""
