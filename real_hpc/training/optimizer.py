"""AdamW with float32 master weights. The ranks that use the same slices each update a part of them."""

import math
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.core.config import OptimizerConfig as Settings
from real_hpc.models.stage import Slice
from real_hpc.models.weights import Reader
from real_hpc.parallel.parts import Part
from real_hpc.parallel.placement import Parameter, Sharding
from real_hpc.training.data_parallel import DataParallel, MegatronDataParallel, Updated, Zero3DataParallel
from real_hpc.training.pipeline import Pipeline

STATE_KINDS = ("weight", "exp_avg", "exp_avg_sq")


def lr_ratio(settings: Settings, update: int, total_updates: int) -> float:
    """The learning rate at an update, as a fraction of the peak. Updates are counted from 0."""
    if update < settings.warmup_updates:
        return (update + 1) / settings.warmup_updates
    progress = min(1.0, (update - settings.warmup_updates) / max(1, total_updates - settings.warmup_updates))
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.final_lr_ratio + (1 - settings.final_lr_ratio) * left[settings.decay]


class StatePiece(NamedTuple):
    """The part of a slice that this rank updates."""

    slice: Slice
    elements: range
    """Indices into the flattened slice."""
    tensors: dict[str, Tensor]
    counted: bool
    """Whether this is the copy of the piece that is saved and that counts in the gradient norm."""
    gradient: Tensor


def _new_adam(parameters: list[Any], settings: Settings) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        [
            {"params": [p for p in parameters if p.dim() > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
        ],
        betas=(settings.beta1, settings.beta2),
        eps=settings.eps,
        fused=True,
    )


class ShardedAdam:
    def __init__(self, pipeline: Pipeline, settings: Settings) -> None:
        """The trained weights may lose their values, so load them afterwards."""
        self._stage = pipeline.stage
        self._groups = pipeline.groups
        self._settings = settings
        self.steps = 0
        self.lock = threading.Lock()
        """This lock is held while the state changes or moves, so that another thread can save the state."""
        self._adam = _new_adam([each for each in self._stage.parameters() if each.requires_grad], settings)
        kind = Zero3DataParallel if self._groups.layout.zero3 else MegatronDataParallel
        self._parallel: DataParallel = kind(pipeline, self._adam)
        self.module = self._parallel.module
        pipeline.config.finalize_model_grads_func = self._finish_gradients
        self._masters = [master for group in self._adam.param_groups for master in group["params"]]
        for master in self._masters:
            moments = {kind: torch.zeros_like(master) for kind in STATE_KINDS[1:]}
            self._adam.state[master] = {"step": torch.zeros((), device=master.device), **moments}
        self.pieces = [self._piece(updated) for updated in self._parallel.updated]

    def _piece(self, updated: Updated) -> StatePiece:
        state = self._adam.state[updated.master] | {"weight": updated.master}
        tensors = {
            kind: state[kind].data.narrow(0, updated.start, len(updated.elements)) for kind in STATE_KINDS
        }
        is_counted = not self._is_duplicate(updated.slice.parameter)
        return StatePiece(updated.slice, updated.elements, tensors, is_counted, updated.gradient)

    def _is_duplicate(self, parameter: Parameter) -> bool:
        """Whether an earlier tp rank or stage updates the same elements."""
        if parameter.name == "embedding" and not self._stage.first:
            return True
        layout = self._groups.layout
        place = self._groups.place
        if parameter.axis == "ep" or place.tp == 0:
            return False
        return parameter.shard_at(layout, place) == parameter.shard_at(
            layout, place._replace(tp=place.tp - 1)
        )

    def _finish_gradients(self, _model: Any, _tokens: Any, **options: Any) -> None:
        self._parallel.finish_gradients(**options)
        for piece in self.pieces:
            sharding = piece.slice.parameter.sharding
            if sharding and sharding.may_be_shared and sharding.units < self._groups.layout.tp:
                self._sum_over_sharers(piece.gradient, sharding)

    def _sum_over_sharers(self, gradient: Tensor, sharding: Sharding) -> None:
        """Each unit has its row in one sum over the tp group, which saves a communicator."""
        rows = gradient.new_zeros(sharding.units, len(gradient))
        own = rows[sharding.shard_at(self._groups.layout, self._groups.place)]
        own.copy_(gradient)
        all_reduce(rows, self._groups.tp)
        gradient.copy_(own)

    def load(self, kind: str, read: Reader) -> None:
        for piece in self.pieces:
            Part(piece.slice.parameter, piece.slice.span, piece.elements, piece.tensors[kind]).load(read)

    def set_steps(self, steps: int) -> None:
        self.steps = steps
        for master in self._masters:
            self._adam.state[master]["step"].fill_(steps)

    def state_tensors(self) -> list[Tensor]:
        """The state that only training needs. In float32 the master weights are the model's own."""
        moments = [self._adam.state[master][kind] for master in self._masters for kind in STATE_KINDS[1:]]
        return moments if self._stage.dtype == torch.float32 else moments + self._masters

    def gradient_buffers(self) -> list[Tensor]:
        return self._parallel.gradient_buffers()

    def zero_gradients(self) -> None:
        self._parallel.zero_gradients()

    def squared_gradient_norm(self) -> Tensor:
        """This rank's share of the square. Without Apex, Megatron would wait for the device per tensor."""
        squares = [torch.zeros((), device=self._stage.device)]
        squares += [torch.dot(piece.gradient, piece.gradient) for piece in self.pieces if piece.counted]
        return torch.stack(squares).sum(dtype=torch.float64)

    def step(self, lr: float, gradient_norm: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = lr
        # The fused kernel divides by grad_scale as it reads, so clipping costs no pass of its own.
        limit = self._settings.max_grad_norm
        excess = (gradient_norm + 1e-6) / limit if limit else 0.0
        scale = torch.full((), excess, device=self._stage.device) if excess > 1 else None
        self._adam.grad_scale = scale  # type: ignore[attr-defined]
        with self.lock:
            self.steps += 1  # This comes first, so that a step that fails halfway counts as a change.
            self._parallel.step()

    def gather_weights(self) -> None:
        """Call this after the last update, before anything but training reads the weights."""
        self._parallel.gather_weights()
