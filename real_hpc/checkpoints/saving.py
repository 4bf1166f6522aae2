"""A rank's side of a save: it writes its files into a draft, and leaves a receipt for each.

A save uses no collective. So a rank can write in the foreground, in the background, or from a thread while
the main thread is stuck.
"""

import contextlib
import functools
import itertools
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import psutil
import torch
from msgspec import Struct
from torch import Tensor

from real_hpc.backend.device import SideCopier
from real_hpc.checkpoints.queue_files import queue_tensors
from real_hpc.checkpoints.reading import QUEUE, part_name
from real_hpc.core.files import PRIVATE, flush_to_disk
from real_hpc.core.identity import RankIdentity
from real_hpc.core.manifest import Manifest, SavedFile, write_manifest
from real_hpc.core.retries import retried, scaled
from real_hpc.core.run_folder import RunFolder
from real_hpc.core.stored import read_record, write_record
from real_hpc.core.trajectory import Group
from real_hpc.experiment import Experiment
from real_hpc.models.tensor_files import Streamed, write_tensors
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.document import Estimate
from real_hpc.rollout.store import GroupStore
from real_hpc.training.optimizer import ShardedAdam

_REFUSAL = "refused"
LOCK_SECONDS = 15

State = dict[str, list[Tensor]]
"""Each saved tensor's elements, in one or more pieces."""


class Refused(Exception):
    """A rank cannot write its part."""


class Receipt(Struct):
    """A rank leaves a receipt once its file is complete."""

    file: SavedFile
    adam_steps: int = 0


class Draft:
    """A checkpoint that is being written. It has a hidden name until it is complete."""

    def __init__(self, folder: RunFolder, iteration: int, attempt: str, *, is_rescue: bool = False) -> None:
        self._folder = folder
        self.iteration = iteration
        self.path = folder.checkpoints / f".{iteration}-{attempt}{'-rescue' if is_rescue else ''}"
        self._receipts = self.path / "receipts"

    def create(self) -> None:
        self._receipts.mkdir(parents=True, exist_ok=True)

    def add_receipt(self, part: str, receipt: Receipt) -> None:
        write_record(self._receipts / part, receipt, durable=False)

    def refuse(self) -> None:
        with contextlib.suppress(OSError):  # A failing disk may be why the rank refuses.
            self.create()
            (self._receipts / _REFUSAL).touch()

    def written_parts(self) -> set[str]:
        names = set(os.listdir(self._receipts))
        if _REFUSAL in names:
            raise Refused
        return names

    def receipt(self, part: str) -> Receipt:
        return read_record(Receipt, self._receipts / part)

    def seal(self, manifest: Manifest) -> None:
        write_manifest(self.path, manifest)
        shutil.rmtree(self._receipts, ignore_errors=True)
        flush_to_disk(self.path)

    def publish(self) -> Path:
        return self.path.rename(self._folder.checkpoints / f"iteration-{self.iteration:08}")


class TrainedModel(Protocol):
    """This rank's shard of a model. See `runtime/hosted.py`."""

    name: str
    home: Layout

    @property
    def adam(self) -> ShardedAdam: ...
    @property
    def saved_bytes(self) -> int: ...
    def state_to_save(self) -> State: ...
    def holds_result_of(self, iteration: int) -> bool: ...


def spare_host_bytes(experiment: Experiment, estimate: Estimate) -> float:
    """Host memory per rank that the plan leaves unused. A plan with no estimate leaves none."""
    workload = experiment.workload
    granted = psutil.virtual_memory().total
    if not estimate.peak_memory_bytes:
        return 0.0
    if not workload.device.own_memory:
        return (experiment.memory_limit_bytes() or 0.0) - estimate.peak_memory_bytes
    if not estimate.host_memory_bytes:
        return 0.0
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        granted = megabytes * 2**20
    elif megabytes := int(os.environ.get("SLURM_MEM_PER_CPU", 0)):
        granted = megabytes * 2**20 * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    usable = experiment.usable_share * min(granted, workload.node_memory_bytes)
    return (usable - estimate.host_memory_bytes) / workload.node_size


@dataclass
class _CopiedPieces:
    """A generator would not do, because a write that is tried again reads the pieces again."""

    pieces: list[Tensor]
    copier: SideCopier

    def __iter__(self) -> Iterator[Tensor]:
        return itertools.chain.from_iterable(map(self.copier.pieces, self.pieces))


@dataclass
class Saver:
    identity: RankIdentity
    models: Sequence[TrainedModel]
    device: torch.device
    spare_bytes: float
    on_error: Callable[[BaseException], Any]
    queue: GroupStore | None

    def __post_init__(self) -> None:
        self._copier = SideCopier(self.device)
        self._copier_lock = threading.Lock()
        self._writers: dict[str, threading.Thread] = {}
        self._in_background = sum(model.saved_bytes for model in self.models) <= self.spare_bytes

    def save(self, model: TrainedModel, iteration: int) -> None:
        draft = Draft(self.identity.folder, iteration, self.identity.name)
        if not self._in_background:
            self._write(draft, model, model.state_to_save(), model.adam.steps)
            return
        if earlier := self._writers.get(model.name):
            earlier.join()  # The host has room for only one copy.
        copy = {
            key: [piece.to("cpu", copy=True) for piece in pieces]
            for key, pieces in model.state_to_save().items()
        }
        write = functools.partial(self._write, draft, model, copy, model.adam.steps)
        self._write_in_background(model.name, write)

    def save_queue(self, iteration: int) -> None:
        """Queued groups never change, so they need no copy."""
        groups = self.queue.groups_after(iteration) if self.queue else None
        if self.queue and groups is not None:
            draft = Draft(self.identity.folder, iteration, self.identity.name)
            self._write_in_background(QUEUE, functools.partial(_write_queue, draft, self.queue, groups))

    def rescue(self, iteration: int) -> None:
        """A rescue runs in its own thread. It refuses if this rank has begun the next iteration's update."""
        draft = Draft(self.identity.folder, iteration, self.identity.name, is_rescue=True)
        try:
            if self.queue:
                groups = self.queue.groups_after(iteration)
                if groups is None:
                    raise Refused
                _write_queue(draft, self.queue, groups)
            for model in self.models:
                if not model.adam.lock.acquire(timeout=scaled(LOCK_SECONDS)):
                    raise Refused  # The worker is stuck in an update.
                try:
                    if not model.holds_result_of(iteration):
                        raise Refused
                    with self._copier_lock:
                        self._write(draft, model, model.state_to_save(), model.adam.steps, self._copier)
                finally:
                    model.adam.lock.release()
        except (Refused, OSError, RuntimeError):  # The disk or the device may be what failed.
            draft.refuse()

    def _write_in_background(self, name: str, write: Callable[[], None]) -> None:
        def work() -> None:
            try:
                write()
            except Exception as error:
                self.on_error(error)

        self._writers[name] = threading.Thread(target=work, daemon=True)
        self._writers[name].start()

    def _write(
        self,
        draft: Draft,
        model: TrainedModel,
        state: State,
        adam_steps: int,
        copier: SideCopier | None = None,
    ) -> None:
        name = part_name(model.name, self.identity.rank - model.home.first_rank)
        tensors = {
            key: Streamed((sum(map(len, pieces)),), _CopiedPieces(pieces, copier) if copier else pieces)
            for key, pieces in state.items()
        }
        _write_part(draft, name, tensors, torch.float32, adam_steps)


def _write_queue(draft: Draft, queue: GroupStore, groups: list[Group]) -> None:
    """The file is private, because an environment's attributes may hold a secret."""
    name = part_name(QUEUE, queue.ranks.place.dp)
    _write_part(draft, name, queue_tensors(groups), torch.int32, mode=PRIVATE)


def _write_part(
    draft: Draft,
    name: str,
    tensors: dict[str, Streamed],
    dtype: torch.dtype,
    adam_steps: int = 0,
    mode: int = 0o666,
) -> None:
    def write() -> None:
        draft.create()
        checksum = write_tensors(draft.path / name, tensors, dtype, mode)
        draft.add_receipt(name, Receipt(SavedFile((draft.path / name).stat().st_size, checksum), adam_steps))

    try:
        retried(write)
    except Exception:
        draft.refuse()
        raise
