"""Writes this rank's parts of a checkpoint: at once, in the background, or beside a step that is stuck."""

import os
import threading
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor

from real_hpc.backend.device import side_stream
from real_hpc.experiment import Experiment
from real_hpc.models.tensor_files import Streamed, write_tensors
from real_hpc.plans.document import Estimate
from real_hpc.retries import retried
from real_hpc.runtime.checkpoints import part_name
from real_hpc.runtime.drafts import Draft, Refused
from real_hpc.runtime.hosted import ShardedModel
from real_hpc.runtime.identity import RankIdentity

LOCK_SECONDS = 15

State = dict[str, list[Tensor]]
"""Each saved tensor's elements, in one or more pieces."""


def spare_host_bytes(experiment: Experiment, estimate: Estimate) -> float:
    """Host memory per rank that the plan leaves unused. A plan with no estimate leaves none."""
    workload, granted = experiment.workload, psutil.virtual_memory().total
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


class Saver:
    def __init__(
        self,
        identity: RankIdentity,
        models: list[ShardedModel],
        device: torch.device,
        spare_bytes: float,
        on_error: Callable[[BaseException], Any],
    ) -> None:
        """`models` are the trained models of which this rank holds a shard."""
        self._identity, self._models, self._device, self._on_error = identity, models, device, on_error
        self._writers: dict[str, threading.Thread] = {}
        self._in_background = sum(model.saved_bytes for model in models) <= spare_bytes

    def save(self, model: ShardedModel, iteration: int) -> None:
        draft = Draft(self._identity.folder, iteration, self._identity.name)
        if not self._in_background:
            self._write(draft, model, model.state_to_save(), model.adam.steps)
            return
        if earlier := self._writers.get(model.name):
            earlier.join()  # there is room for one copy
        copy = {
            key: [piece.to("cpu", copy=True) for piece in pieces]
            for key, pieces in model.state_to_save().items()
        }
        arguments = draft, model, copy, model.adam.steps
        self._writers[model.name] = threading.Thread(target=self._write_behind, args=arguments, daemon=True)
        self._writers[model.name].start()

    def rescue(self, iteration: int) -> None:
        """Runs in a thread of its own. Refuses if this rank has begun to update the iteration's weights."""
        draft = Draft(self._identity.folder, iteration, self._identity.name, is_rescue=True)
        try:
            for model in self._models:
                if not model.adam.lock.acquire(timeout=LOCK_SECONDS):  # the worker is stuck in an update
                    raise Refused
                try:
                    if not model.holds_result_of(iteration):
                        raise Refused
                    with side_stream(self._device):
                        self._write(draft, model, model.state_to_save(), model.adam.steps)
                finally:
                    model.adam.lock.release()
        except (Refused, OSError, RuntimeError):  # the disk or the device may be what failed
            draft.refuse()

    def _write_behind(self, draft: Draft, model: ShardedModel, state: State, adam_steps: int) -> None:
        try:
            self._write(draft, model, state, adam_steps)
        except Exception as error:
            self._on_error(error)

    def _write(self, draft: Draft, model: ShardedModel, state: State, adam_steps: int) -> None:
        name = part_name(model.name, self._identity.rank - model.home.first_rank)
        tensors = {key: Streamed((sum(map(len, pieces)),), pieces) for key, pieces in state.items()}

        def write() -> None:
            draft.create()
            checksum = write_tensors(draft.path / name, tensors, torch.float32)
            size = (draft.path / name).stat().st_size
            draft.add_receipt(name, {"bytes": size, "crc32": checksum, "adam_steps": adam_steps})

        try:
            retried(write)
        except Exception:
            draft.refuse()
            raise
