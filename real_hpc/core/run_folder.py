"""The paths in a run's folder. Jobs communicate only through these files."""

import copy
import dataclasses
import functools
import itertools
import re
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import yaml
from msgspec import Meta, Struct
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.files import PRIVATE, check_format, write_atomically
from real_hpc.core.stored import read_record

FORMAT = Config.format

_Seconds = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


class Timings(Struct, omit_defaults=True):
    """The last measured times, from which later jobs start."""

    save_seconds: _Seconds | None = None
    evaluation_seconds: _Seconds | None = None


class SweepPoint(Struct):
    label: str
    folder: str


class Sweep(Struct):
    points: list[SweepPoint]


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.yaml"
        self.plan = self.path / "plan.json"
        self.data_preview = self.path / "data.txt"
        self.plan_changes = self.path / "plan_changes.jsonl"
        self.kept_layouts = self.path / "kept_layouts.json"
        self.restarts = self.path / "restarts.jsonl"
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.evaluations = self.path / "evaluations.jsonl"
        self.evaluation_samples = self.path / "evaluation_samples.jsonl"
        self.timeline = self.path / "timeline.jsonl"
        self.learning = self.path / "learning.json"
        self.report = self.path / "report.html"
        self.trace = self.path / "trace.json"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.exports = self.path / "exports"
        self.best_export = self.exports / "best"
        self.earlier_models = self.path / "earlier_models"
        self.checkpoints = self.path / "checkpoints"
        self.logs = self.path / "logs"
        self.scripts = self.path / "sbatch"
        # These hold what the login node fetched and checked, for nodes without internet.
        self.inputs = self.path / "inputs"
        self.manifest = self.inputs / "run.json"
        self.profile_tasks = self.inputs / "profile_tasks.json"
        self.engine_request = self.inputs / "engines.json"
        self.export_files = self.inputs / "export"
        self.own_profile = self.inputs / "profile"
        self.timings = self.inputs / "timings.json"
        # These hold what running jobs tell each other and `status`. See `supervision/state.py`.
        self.state = self.path / "state"
        self.jobs = self.state / "jobs.json"
        self.owner = self.state / "owner.json"
        self.failure = self.state / "failure.json"
        self.requeue = self.state / "requeue"
        self.finished = self.state / "finished"
        self.cancelled = self.state / "cancelled"
        self.successors = self.state / "successors"
        self.verdict = self.state / "verdict"
        self.too_large = self.state / "plan-too-large"
        self.no_retry = self.state / "no-retry"

    def rows(self, split: str, version: int | None = None) -> Path:
        """`Experiment.rows_file` knows the version that is in use."""
        return self.inputs / (f"{split}-{version}.arrow" if version else f"{split}.arrow")

    def tokenizer(self, model: str = "actor") -> Path:
        return self.inputs / f"{model}_tokenizer"

    def doctor_report(self, rank: int) -> Path:
        return self.state / f"doctor-{rank}.json"

    def code(self, number: int) -> Path:
        return self.path / "code" / str(number)

    def make_parts(self) -> None:
        """An error's text may quote a setting, so the logs and the state are private."""
        self.inputs.mkdir(parents=True, exist_ok=True)
        for part in (self.logs, self.state):
            part.mkdir(exist_ok=True)
            part.chmod(0o700)

    def earlier_plan(self) -> Path:
        """An unused name under which to keep a plan that is being replaced."""
        paths = (self.inputs / f"earlier-plan-{number}.json" for number in itertools.count(1))
        return next(path for path in paths if not path.exists())

    def saved_checkpoints(self) -> list[Path]:
        """The checkpoints, from the oldest to the newest."""
        return sorted(self.checkpoints.glob("iteration-" + "[0-9]" * 8))

    def saved_iteration(self) -> int:
        return max(map(iteration_of, self.saved_checkpoints()), default=0)

    def remove_drafts(self) -> None:
        """Call this only while no job is writing."""
        for pattern in (".[0-9]*", ".iteration-*", ".model-*"):
            for draft in self.checkpoints.glob(pattern):
                shutil.rmtree(draft, ignore_errors=True)

    def read_timings(self) -> Timings:
        """If the file is missing or damaged, the times are measured again."""
        try:
            return read_record(Timings, self.timings)
        except UserError:
            return Timings()

    def read_config(self) -> Config:
        if not self.config.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml")
        return copy.deepcopy(_parse_config(self.config, self.config.read_text(encoding="utf-8")))

    def write_config(self, config: Config) -> None:
        text = OmegaConf.to_yaml(escape_interpolations(dataclasses.asdict(config) | {"format": FORMAT}))
        write_atomically(self.config, text, mode=PRIVATE)


@functools.lru_cache(maxsize=4)
def _parse_config(path: Path, text: str) -> Config:
    """The result is cached, because parsing takes a sixth of a second, and a rank asks three times."""
    try:
        stored: Any = OmegaConf.create(text)
        if not OmegaConf.is_dict(stored):
            raise UserError(f"{path} holds no settings")
        check_format(path, stored.get("format"), FORMAT)
        config = OmegaConf.to_object(OmegaConf.unsafe_merge(OmegaConf.structured(Config), stored))
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"{path}: {str(error).splitlines()[0]}") from None
    assert isinstance(config, Config)
    if "engine" not in stored.get("generation", {}):  # A run without this key used the built-in engine.
        config.generation.engine = "builtin"
    return config


def iteration_of(checkpoint: Path) -> int:
    return int(checkpoint.name.split("-")[1])


def escape_interpolations(value: Any) -> Any:
    """Keeps a `${` in resolved text from being resolved again."""
    if isinstance(value, dict):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def sweep_file(path: Path) -> Path:
    return path / "sweep.json"


def runs_in(path: Path) -> dict[str, RunFolder]:
    """A sweep's runs, keyed by their overrides, or a single run under the key ""."""
    if sweep_file(path).exists():
        sweep = read_record(Sweep, sweep_file(path), newest_format=FORMAT)
        return {point.label: RunFolder(path / point.folder) for point in sweep.points}
    if not RunFolder(path).config.exists():
        raise UserError(f"{path} holds neither a run nor a sweep")
    return {"": RunFolder(path)}
