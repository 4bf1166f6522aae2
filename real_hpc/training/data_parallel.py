"""How the ranks that use the same slices sum their gradients, and share the weights that each updates.

Megatron keeps weights and gradients whole on every rank, and ZeRO-3 keeps only a rank's part of them.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from real_hpc.backend.collectives import all_reduce
from real_hpc.backend.megatron import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    DistributedOptimizer,
    OptimizerConfig,
    finalize_model_grads,
    megatron_scope,
)
from real_hpc.models.stage import Slice
from real_hpc.parallel.placement import overlap
from real_hpc.training.pipeline import Pipeline

_EXCHANGES = ("start_grad_sync", "finish_grad_sync", "start_param_sync", "finish_param_sync")


class Updated(NamedTuple):
    """The elements of a flattened slice that this rank updates."""

    slice: Slice
    elements: range
    gradient: Tensor
    master: Tensor
    """The float32 tensor that Adam updates. It may have other slices' elements too."""
    start: int
    """The number of elements before these in `master`."""


class DataParallel(Protocol):
    """Its constructor replaces the stage's parameters in Adam's groups with this rank's float32 masters."""

    module: nn.Module
    """The module that the pipeline's schedule runs."""
    updated: list[Updated]

    def gradient_buffers(self) -> list[Tensor]: ...
    def zero_gradients(self) -> None: ...
    def finish_gradients(self, **options: Any) -> None: ...
    def step(self) -> None: ...
    def gather_weights(self) -> None: ...


class _MegatronModule(DistributedDataParallel):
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


class MegatronDataParallel:
    def __init__(self, pipeline: Pipeline, adam: torch.optim.AdamW) -> None:
        """The trained weights move to Megatron's buffer and lose their values."""
        self._stage = pipeline.stage
        self._groups = pipeline.groups
        self._trained = [parameter for parameter in self._stage.parameters() if parameter.requires_grad]
        self._mark_parameters()
        with megatron_scope(self._stage.device):
            self.module = self._wrap(pipeline)
            self._optimizer = self._shard(adam)
        self.updated = list(self._find_updated(adam))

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
        module = _MegatronModule(pipeline.config, config, pipeline, pg_collection=self._groups.for_megatron())
        module.skip_lone_exchanges()
        if module.use_forward_hook:
            module.disable_forward_pre_hook(param_sync=False)  # until the first update
        pipeline.config.no_sync_func = module.no_sync
        return module

    def _shard(self, adam: torch.optim.AdamW) -> Any:
        # We build it by hand, because get_megatron_optimizer gathers over all ranks and hangs on a sub-mesh.
        dtype = self._stage.dtype
        return DistributedOptimizer(
            adam,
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

    def _find_updated(self, adam: torch.optim.AdamW) -> Iterator[Updated]:
        for part in self._stage.slices.values():
            if part.owner not in self._optimizer.model_param_gbuf_map:
                continue
            shard = self._optimizer._get_model_param_range_map(part.owner)["param"]
            whole = range(part.offset, part.offset + part.parameter.elements(part.span))
            if common := overlap(whole, range(shard.start, shard.end)):
                group, position = self._optimizer.model_param_group_index_map[part.owner]
                master = adam.param_groups[group]["params"][position]
                gradient = part.owner.main_grad.view(-1).narrow(0, common.start, len(common))
                elements = range(common.start - part.offset, common.stop - part.offset)
                yield Updated(part, elements, gradient, master, common.start - shard.start)

    def gradient_buffers(self) -> list[Tensor]:
        return [buffer.grad_data for buffer in self.module.buffers + self.module.expert_parallel_buffers]

    def zero_gradients(self) -> None:
        self.module.zero_grad_buffer()

    def finish_gradients(self, **options: Any) -> None:
        finalize_model_grads([self.module], None, **options)  # without a token count, it does not scale

    def step(self) -> None:
        """The next forward pass gathers the other replicas' new weights as it goes."""
        with megatron_scope(self._stage.device):
            self._optimizer.prepare_grads()
            self._optimizer.step_with_ready_grads()
        if self.module.use_forward_hook and not self.module.remove_forward_pre_hook_handles:
            self.module.enable_forward_pre_hook()

    def gather_weights(self) -> None:
        if self.module.remove_forward_pre_hook_handles:
            with megatron_scope(self._stage.device):
                self.module.disable_forward_pre_hook(param_sync=True)


class Zero3DataParallel:
    """The stage's `Gatherer` sums the gradients over the replicas, during the backward pass."""

    def __init__(self, pipeline: Pipeline, adam: torch.optim.AdamW) -> None:
        self.module: nn.Module = pipeline
        self._stage = pipeline.stage
        self._groups = pipeline.groups
        self._adam = adam
        self._gradients = self._stage.gatherer.allocate_gradients()
        self.updated = list(self._find_updated())
        for group in adam.param_groups:
            owners = set(group["params"])
            group["params"] = [each.master for each in self.updated if each.slice.owner in owners]

    def _find_updated(self) -> Iterator[Updated]:
        for name, part in self._stage.slices.items():
            kept = self._stage.kept(name)
            if part.owner.requires_grad and kept.elements:
                master = kept.values.float()  # In float32, this is no copy.
                master.grad = self._stage.gatherer.gradient_part(part.parameter, part.span).values
                yield Updated(part, kept.elements, master.grad, master, 0)

    def gradient_buffers(self) -> list[Tensor]:
        return [self._gradients]

    def zero_gradients(self) -> None:
        self._gradients.zero_()

    def finish_gradients(self, **options: Any) -> None:
        """The ranks of a tp group keep the same elements, and so do the first and the last stage."""
        self._stage.gatherer.finish()
        # Each tp rank sees only its own tokens or heads, so unsplit parameters need summed gradients.
        unsplit = [each.gradient for each in self.updated if each.slice.parameter.axis is None]
        if unsplit and self._groups.tp.size() > 1:
            joined = torch.cat(unsplit)
            all_reduce(joined, self._groups.tp)
            torch._foreach_copy_(unsplit, joined.split([len(gradient) for gradient in unsplit]))
        if self._stage.shape.tied and self._groups.ends is not None:
            for each in self.updated:
                if each.slice.parameter.name == "embedding":
                    all_reduce(each.gradient, self._groups.ends)

    def step(self) -> None:
        self._adam.step()
        if self.updated and self._stage.dtype != torch.float32:
            weights = [self._stage.kept(each.slice.parameter.name).values for each in self.updated]
            torch._foreach_copy_(weights, [each.master for each in self.updated])

    def gather_weights(self) -> None:
        """Every pass gathers the weights that it needs."""
