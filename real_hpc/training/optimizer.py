"""AdamW with float32 master weights, sharded over data-parallel ranks by Megatron."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.backend.megatron import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    DistributedOptimizer,
    OptimizerConfig,
    finalize_model_grads,
    megatron_scope,
)
from real_hpc.core.config import OptimizerConfig as Settings
from real_hpc.models.stage import Slice
from real_hpc.models.weights import Reader
from real_hpc.parallel.placement import Parameter, Sharding, overlap
from real_hpc.training.pipeline import Pipeline

STATE_KINDS = ("weight", "exp_avg", "exp_avg_sq")
_EXCHANGES = ("start_grad_sync", "finish_grad_sync", "start_param_sync", "finish_param_sync")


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

    @property
    def gradient(self) -> Tensor:
        start = self.slice.offset + self.elements.start
        return self.slice.owner.main_grad.view(-1).narrow(0, start, len(self.elements))


class _DataParallel(DistributedDataParallel):
    def _make_backward_post_hook(self, parameter: Any) -> Callable[..., None]:
        hook = super()._make_backward_post_hook(parameter)

        def after_backward(*unused: Any) -> None:
            # A gradient that went straight to main_grad leaves no .grad. Megatron's hook requires
            # a .grad, but discards it unread if this flag is set.
            if parameter.grad is None:
                parameter.grad = parameter.data
                parameter.grad_added_to_main_grad = True
            hook(*unused)

        return after_backward

    def _make_forward_pre_hook(self) -> Callable[..., None]:
        wait_for_weights = super()._make_forward_pre_hook()
        # The vocabulary tables are read without a call to their module.
        return lambda module, *_: wait_for_weights(module.stage.tables if module is self.module else module)

    def skip_lone_exchanges(self) -> None:
        """A rank that alone holds its parameters has nothing to exchange, but gloo would copy its buffers."""
        for ranks, bucket_groups in (
            (self.dp_cp_group, self.bucket_groups),
            (self.expt_dp_group, self.expert_parallel_bucket_groups),
        ):
            if ranks.size() == 1:
                for bucket_group, method in itertools.product(bucket_groups, _EXCHANGES):
                    setattr(bucket_group, method, lambda *arguments, **options: None)


class ShardedAdam:
    def __init__(self, pipeline: Pipeline, settings: Settings) -> None:
        """The trained weights move to Megatron's buffer and lose their values; load them afterwards."""
        self._stage = pipeline.stage
        self._groups = pipeline.groups
        self._settings = settings
        self.steps = 0
        self.lock = threading.Lock()
        """This lock is held while the state changes or moves, so that another thread can save the state."""
        self._trained = [parameter for parameter in self._stage.parameters() if parameter.requires_grad]
        self._mark_parameters()
        with megatron_scope(self._stage.device):
            self.module = self._wrap(pipeline)
            self._build_optimizer()
        self.pieces = list(self._find_pieces())

    def _mark_parameters(self) -> None:
        for part in self._stage.slices.values():
            # Each tp rank sees only its own tokens or heads, so unsplit parameters need summed gradients.
            part.owner.sequence_parallel = part.parameter.axis is None
            part.owner.allreduce = part.parameter.axis != "ep"  # Megatron keeps the experts' buffers apart
        if self._stage.shape.tied and self._groups.ends is not None:
            # The embedding gets its own bucket, so both stages shard it alike and can sum the shards.
            self._stage.tables["embedding"].shared_embedding = True

    def _wrap(self, pipeline: Pipeline) -> Any:
        # Free our weight buffer first: holding it and Megatron's at once would be the run's memory peak.
        for parameter in self._trained:
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)
        has_experts = not all(parameter.allreduce for parameter in self._trained)  # type: ignore[attr-defined]
        exchanges = self._groups.copies.size() > 1 or (has_experts and self._groups.expert_copies.size() > 1)
        config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=exchanges,
            overlap_param_gather=exchanges,
        )
        module = _DataParallel(pipeline.config, config, pipeline, pg_collection=self._groups.for_megatron())
        module.skip_lone_exchanges()
        if module.use_forward_hook:
            module.disable_forward_pre_hook(param_sync=False)  # until the first update
        pipeline.config.no_sync_func = module.no_sync
        pipeline.config.finalize_model_grads_func = self._finish_gradients
        return module

    def _finish_gradients(self, model: Any, _tokens: Any, **options: Any) -> None:
        finalize_model_grads(model, None, **options)  # without a token count, it leaves them unscaled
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

    def _build_optimizer(self) -> None:
        # We build it by hand, because get_megatron_optimizer gathers over all ranks and hangs on a sub-mesh.
        settings = self._settings
        parameters = self._trained
        self._adam = torch.optim.AdamW(
            [
                {"params": [p for p in parameters if p.dim() > 1], "weight_decay": settings.weight_decay},
                {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
            ],
            betas=(settings.beta1, settings.beta2),
            eps=settings.eps,
            fused=True,
        )
        dtype = self._stage.dtype
        self._megatron = DistributedOptimizer(
            self._adam,
            OptimizerConfig(bf16=dtype == torch.bfloat16, params_dtype=dtype, use_distributed_optimizer=True),
            grad_scaler=None,
            init_state_fn=None,
            model_chunks=[self.module],
            # Each buffer knows the ranks that share it, so one optimizer serves the experts too.
            per_model_buffers={0: self.module.buffers, 1: self.module.expert_parallel_buffers},
            data_parallel_group=self._groups.copies,
            data_parallel_group_gloo=None,
            data_parallel_group_idx=0,
            distributed_optimizer_instance_id=0,
        )
        self._masters = [master for group in self._adam.param_groups for master in group["params"]]
        for master in self._masters:
            moments = {kind: torch.zeros_like(master) for kind in STATE_KINDS[1:]}
            self._adam.state[master] = {"step": torch.zeros((), device=master.device), **moments}

    def _find_pieces(self) -> Iterator[StatePiece]:
        for part in self._stage.slices.values():
            if part.owner not in self._megatron.model_param_gbuf_map:
                continue
            shard = self._megatron._get_model_param_range_map(part.owner)["param"]
            whole = range(part.offset, part.offset + part.parameter.elements(part.span))
            if not (common := overlap(whole, range(shard.start, shard.end))):
                continue
            state = self._megatron._get_main_param_and_optimizer_states(part.owner)
            state["weight"] = state["param"]
            tensors = {
                kind: state[kind].data.narrow(0, common.start - shard.start, len(common))
                for kind in STATE_KINDS
            }
            elements = range(common.start - part.offset, common.stop - part.offset)
            yield StatePiece(part, elements, tensors, not self._is_duplicate(part.parameter))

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

    def load(self, kind: str, read: Reader) -> None:
        for piece in self.pieces:
            parameter = piece.slice.parameter
            start = 0
            for span in parameter.pieces(piece.slice.span):
                held = range(start, start + parameter.elements(span))
                start = held.stop
                if common := overlap(held, piece.elements):
                    stored = read(parameter, span).flatten().narrow(0, common.start - held.start, len(common))
                    own = piece.tensors[kind].narrow(0, common.start - piece.elements.start, len(common))
                    own.copy_(stored)

    def set_steps(self, steps: int) -> None:
        self.steps = steps
        for master in self._masters:
            self._adam.state[master]["step"].fill_(steps)

    def state_tensors(self) -> list[Tensor]:
        """The state that only training needs. In float32 the master weights are the model's own."""
        moments = [self._adam.state[master][kind] for master in self._masters for kind in STATE_KINDS[1:]]
        return moments if self._stage.dtype == torch.float32 else moments + self._masters

    def gradient_buffers(self) -> list[Tensor]:
        return [buffer.grad_data for buffer in self.module.buffers + self.module.expert_parallel_buffers]

    def zero_gradients(self) -> None:
        self.module.zero_grad_buffer()

    def squared_gradient_norm(self) -> Tensor:
        """This rank's share of the square. Without Apex, Megatron would wait for the device per tensor."""
        squares = [torch.zeros((), device=self._stage.device)]
        squares += [torch.dot(piece.gradient, piece.gradient) for piece in self.pieces if piece.counted]
        return torch.stack(squares).sum(dtype=torch.float64)

    def step(self, lr: float, gradient_norm: float) -> None:
        """The next forward pass gathers the other replicas' new weights as it goes. See `gather_weights`."""
        for group in self._adam.param_groups:
            group["lr"] = lr
        # The fused kernel divides by grad_scale as it reads, so clipping costs no pass of its own.
        limit = self._settings.max_grad_norm
        excess = (gradient_norm + 1e-6) / limit if limit else 0.0
        scale = torch.full((), excess, device=self._stage.device) if excess > 1 else None
        self._adam.grad_scale = scale  # type: ignore[attr-defined]
        with self.lock, megatron_scope(self._stage.device):
            self.steps += 1  # This comes first, so that a step that fails halfway counts as a change.
            self._megatron.prepare_grads()
            self._megatron.step_with_ready_grads()
        if self.module.use_forward_hook and not self.module.remove_forward_pre_hook_handles:
            self.module.enable_forward_pre_hook()

    def gather_weights(self) -> None:
        """Call this after the last update, before anything but training reads the weights."""
        if self.module.remove_forward_pre_hook_handles:
            with megatron_scope(self._stage.device):
                self.module.disable_forward_pre_hook(param_sync=True)
