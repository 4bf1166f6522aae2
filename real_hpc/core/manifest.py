"""A checkpoint's manifest.json: where the run stands, and which files hold its tensors."""

import json
import zlib
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from real_hpc.core.errors import UserError
from real_hpc.core.files import PRIVATE, check_format, read_json, write_json
from real_hpc.core.retries import may_pass
from real_hpc.core.stored import Omissible, from_json, to_json

FORMAT = 2
MANIFEST = "manifest.json"


class Damaged(UserError):
    """A checkpoint's file is missing, or is not what was written."""


class SavedFile(Struct):
    size_bytes: int = field(name="bytes")
    crc32: int


class SavedModel(Struct):
    layout: dict[str, int]
    stage_layers: list[int]
    adam_steps: int
    files: dict[str, SavedFile]


class QueueState(Struct):
    """The queued groups, by their positions in the data. Groups pass through the three lists in order."""

    next_round: int
    unfinished: list[int] = []
    unscored: list[int] = []
    """This list stays empty unless groups are dropped, because only then are groups scored ahead."""
    ready: list[int] = []
    scores: list[list[float | None]] = []
    """The ready groups' scores, if they were scored ahead."""
    next_row: Omissible[int] = None
    """How many rows the run has taken. None means a whole batch in each round."""
    files: dict[str, SavedFile] = {}
    """The files that hold the groups' tokens."""
    named_scores: Omissible[dict[str, list[dict[str, float | None]]]] = None
    """Each scorer's own scores of the ready groups that were scored ahead, by the groups' positions."""
    due_sources: Omissible[list[int]] = None
    """With `data.weights` and rounds, the source of each row of the next batches, one for each group."""

    @property
    def positions(self) -> list[int]:
        return self.unfinished + self.unscored + self.ready


class DrawState(Struct, omit_defaults=True):
    """Where a run stands in data that it does not take in the plain order of its epochs."""

    taken: list[int]
    """How many rows each source has given or passed over. A run that never had weights has one source."""
    owed: list[float] = []
    """How many rows each source is behind its share."""
    retired: bytes | None = None
    """A bit for each row, compressed with zlib."""


class LearningState(Struct):
    flat_iterations: int = 0
    """How many iterations in a row, up to the last, had no learning signal."""
    first_cause: Omissible[str] = None
    last_reward: Omissible[float] = None
    """The last batch's lowest reward. A batch of one response can only be compared with this."""
    failing_tools: dict[str, str] = {}
    """The tools whose latest calls have all failed, each with an error."""


class Manifest(Struct, frozen=True):
    """A checkpoint's manifest.json. The master makes one per iteration, and a commit adds the files."""

    iteration: int = 0
    rows_taken: Omissible[int] = None
    states: dict[str, dict[str, Any]] = {}
    """Each call's `context.state`."""
    skipped_iterations: dict[str, int] = {}
    """For each train call, the iterations in a row in which it skipped all its updates."""
    learning: LearningState = field(default_factory=LearningState)
    unevaluated: dict[str, Any] | None = None
    """The iteration's line of metrics, while it waits for an evaluation."""
    queue: Omissible[QueueState] = None
    draws: Omissible[DrawState] = None
    models: dict[str, SavedModel] = {}

    @property
    def files(self) -> dict[str, SavedFile]:
        of_models = {name: file for model in self.models.values() for name, file in model.files.items()}
        return of_models | (self.queue.files if self.queue else {})


def write_manifest(checkpoint: Path, manifest: Manifest) -> None:
    # The round trip makes the checksum cover exactly what a reader will see.
    stored = json.loads(json.dumps({"format": FORMAT} | to_json(manifest)))
    write_json(checkpoint / MANIFEST, stored | {"crc32": _checksum(stored)}, mode=PRIVATE)


def read_manifest(checkpoint: Path) -> Manifest:
    """A file that cannot be read just now, or that a later release wrote, does not count as `Damaged`."""
    path = checkpoint / MANIFEST
    try:
        stored = read_json(path)
    except UserError as error:
        if may_pass(error) or isinstance(error.__context__, PermissionError):
            raise
        raise Damaged(str(error)) from None
    if stored.pop("crc32", None) != _checksum(stored):
        raise Damaged(f"{path} does not match its checksum")
    check_format(path, stored.get("format"), FORMAT)
    return from_json(Manifest, stored, path)


def _checksum(stored: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(stored, sort_keys=True).encode())
