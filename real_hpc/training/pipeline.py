"""Runs packed micro-batches through Megatron's 1F1B schedule, with or without a backward pass."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from real_hpc.backend.device import upload
from real_hpc.backend.megatron import ModelType, StageLink, megatron_scope, schedules
from real_hpc.models.experts import Routing
from real_hpc.models.stage import Stage
from real_hpc.parallel.context import joined
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.sharing import max_over_replicas
from real_hpc.planning.plans.batching import Batching
from real_hpc.training.assignment import into_micro_batches, packed_tokens, total_work
from real_hpc.training.packing import Packed, pack, padded_length
from real_hpc.training.routes import ExpertLoad, PackedRouting
from real_hpc.training.rows import Rows, row_sizes

Finish = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]
"""Takes a micro-batch's rows, output and entropies on the last stage. In training, it returns the loss."""


class Pipeline(nn.Module):
    """A stage in the form that Megatron's schedules and gradient reduction expect."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, stage: Stage, groups: ProcessGroups, temperature: float) -> None:
        super().__init__()
        self.stage = stage
        self.groups = groups
        self.temperature = temperature
        self.config = stage.config
        self.pre_process = stage.first
        self.post_process = stage.last
        self.share_embeddings_and_output_weights = stage.shape.tied and not stage.shape.lora
        self.expert_load = ExpertLoad(stage) if stage.shape.has_experts else None
        self._received: Tensor | None = None

    def shared_embedding_or_output_weight(self) -> Tensor:
        return self.stage.tables["embedding"]

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self._received = received[0]

    def forward(
        self, packed: Packed, recompute: bool, with_entropy: bool, routing: Routing | None
    ) -> Tensor | tuple[Tensor, Any]:
        stage = self.stage
        received = self._received
        self._received = None
        attend = stage.attend_packed(packed.segments)
        # Megatron sends 3-D tensors between stages.
        x = stage.embed(packed.tokens, packed.positions) if received is None else received.squeeze(1)
        x = stage(x, packed.positions, attend, recompute, routing)
        if not stage.last:
            return x.unsqueeze(1)
        output, entropy = stage.read_out(x, packed.reads, packed.targets, self.temperature, with_entropy)
        # A loss may combine any tokens of its rows, so every context-parallel rank gets them all.
        output = joined(packed.unpack(output), self.groups.cp)
        return output, None if entropy is None else joined(packed.unpack(entropy), self.groups.cp)

    def _routing(self, packed: Packed, rows: Rows, own: list[int]) -> Routing | None:
        load = self.expert_load if torch.is_grad_enabled() else None
        routes = [rows.routes[row] for row in own] if rows.routes else None
        return PackedRouting(packed, routes, self.stage, self.groups, load) if load or routes else None

    def run(
        self,
        rows: Rows,
        batching: Batching,
        finish: Finish,
        *,
        with_gradients: nn.Module | None = None,
        recompute: bool = False,
        with_entropy: bool = False,
    ) -> None:
        """To train, set `with_gradients` to this module's DDP wrapper."""
        stage = self.stage
        groups = self.groups
        sizes = row_sizes(rows.lengths(stage.shape), stage)
        bins = into_micro_batches(sizes, batching)
        if groups.layout.in_lockstep:
            # Replicas wait for each other in every layer, so their heavy micro-batches should coincide.
            bins.sort(key=lambda own: total_work([sizes[row] for row in own]), reverse=True)
            most = max_over_replicas(upload(torch.tensor([len(bins)]), stage.device), groups)
            bins += [[] for _ in range(int(most) - len(bins))]
        multiple = groups.layout.cp * (1 if with_gradients is None else groups.layout.tp)
        tokens = [padded_length(packed_tokens([sizes[row] for row in own]), multiple) for own in bins]
        shapes: list[tuple[int, ...]] = [(count // multiple, 1, stage.shape.hidden) for count in tokens]

        def forward_step(remaining: Iterator[list[int]], module: nn.Module) -> tuple[Tensor, Any]:
            own = torch.tensor(next(remaining), dtype=torch.long)
            packed = pack(
                rows.prompt[own],
                rows.response[own],
                rows.group[own],
                stage.shape,
                multiple,
                stage.device,
                part=groups.place.cp,
                parts=groups.layout.cp,
            )
            routing = self._routing(packed, rows, own.tolist())
            device_rows = upload(own, stage.device)
            output = module(packed, recompute, with_entropy, routing)
            # Megatron would divide the loss by a token count. Ours is already divided.
            return output, lambda out: (finish(device_rows, *out), 0, None)

        pipelined = groups.layout.pp > 1
        schedule = (
            schedules.forward_backward_pipelining_without_interleaving
            if pipelined
            else schedules.forward_backward_no_pipelining
        )
        with megatron_scope(stage.device), torch.set_grad_enabled(with_gradients is not None):
            schedule(
                forward_step_func=forward_step,
                data_iterator=iter(bins),
                model=with_gradients or self,
                num_microbatches=len(bins),
                seq_length=1,  # unused: the link knows the shapes
                micro_batch_size=1,
                forward_only=with_gradients is None,
                p2p_communicator=StageLink(groups.pp, self.config, shapes) if pipelined else None,
                pg_collection=groups.for_megatron(),
            )
        stage.gatherer.finish()

    def infer(self, rows: Rows, batching: Batching) -> Tensor:
        """The head's output for every response, on every rank of the replica."""
        scored = self.stage.shape.head == "score"
        response = rows.response
        result = torch.zeros(response.shape[:2] if scored else response.shape, device=self.stage.device)

        def keep(indices: Tensor, output: Tensor, entropy: Tensor | None) -> None:
            result.index_copy_(0, indices, output)

        if result.numel() or self.groups.layout.in_lockstep:
            self.run(rows, batching, keep)
        if result.numel() and self.groups.layout.pp > 1:
            dist.broadcast(result, self.groups.stage_rank(-1), self.groups.pp)
        return result
