"""One rank's part of a transformer: a pipeline stage's layers, split for tensor parallelism."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from real_hpc.backend.attention import Segment, packed_attention
from real_hpc.backend.collectives import all_gather, all_reduce
from real_hpc.backend.delta_rule import DeltaRule
from real_hpc.backend.linear import project
from real_hpc.backend.megatron import TransformerConfig, mappings
from real_hpc.models.experts import Routing
from real_hpc.models.layers import Attend, Layer, NormModule
from real_hpc.models.rotary import RotaryTable
from real_hpc.models.spec import ModelShape
from real_hpc.models.vocabulary import Embed, LogProbs
from real_hpc.models.weights import Reader
from real_hpc.parallel.context import by_heads, by_tokens
from real_hpc.parallel.gathering import Gatherer
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.layout import Layout, Place
from real_hpc.parallel.parts import Part, stage_bundles
from real_hpc.parallel.placement import Parameter


def _owner_name(parameter: Parameter, layers: dict[str, Layer]) -> str:
    """The name in a `Stage` of the tensor that stores a parameter."""
    match parameter.name.split("."):
        case ["layers", number, module, kind]:
            return f"layers.{number}.{layers[number].module_paths()[module]}.{kind}"
        case [table]:
            return f"tables.{table}"
    return parameter.name


class Slice(NamedTuple):
    """Where a rank's span of a parameter is stored in `owner`, a tensor that may fuse several parameters."""

    parameter: Parameter
    span: range
    owner: Any
    offset: int
    """The number of elements before the span in `owner`."""

    @property
    def tensor(self) -> Tensor:
        flat = self.owner.data.view(-1).narrow(0, self.offset, self.parameter.elements(self.span))
        return flat.view(self.parameter.shape_of(self.span))

    def view(self, span: range) -> Tensor:
        """A part of the rank's own span."""
        return self.tensor.narrow(self.parameter.dim, span.start - self.span.start, len(span))


class Stage(nn.Module):
    def __init__(
        self, shape: ModelShape, groups: ProcessGroups, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        layout = groups.layout
        self.shape = shape
        self.layout = layout
        self.group = groups.tp
        self._context_group = groups.cp
        self.device = device
        self.dtype = dtype
        self.first = groups.place.pp == 0
        self.last = groups.place.pp == layout.pp - 1
        self.config = _megatron_config(shape, layout, dtype)
        self.vocab_span = shape.embedding.span(layout, groups.place)
        # Transformers and vLLM both round this factor to the model's dtype.
        self._embedding_scale = torch.tensor(shape.embedding_scale, dtype=dtype, device="cpu").item()
        specs = {number: shape.layers[number] for number in shape.stage_layers(layout.pp)[groups.place.pp]}
        self.attentions = {
            number: spec.attention for number, spec in specs.items() if spec.mixer in shape.attentions
        }
        """The mixers of the layers that attend. The other layers are delta nets."""
        self._rotary_tables = {
            (rotary, head_dim): RotaryTable(rotary, head_dim, device, dtype)
            for rotary, head_dim in {(mixer.rotary, mixer.head_dim) for mixer in self.attentions.values()}
            if rotary
        }
        self.tables = nn.ParameterDict()
        with torch.device("meta"):
            # Megatron reduces gradients in the reverse of this order, so the embedding comes first.
            for table in shape.end_parameters(first=self.first, last=self.last):
                if not table.name.startswith("norm."):
                    # Every tp rank takes the first rank's size, because Megatron needs equal buffers.
                    self.tables[table.name] = nn.Parameter(torch.empty(table.shape_of(table.span(layout))))
            layers = {str(number): Layer(spec, number, self.config, groups) for number, spec in specs.items()}
            self.layers = nn.ModuleDict(layers)
            if self.last:
                self.norm = NormModule(shape.final_norm)
        parameters = shape.stage_parameters(layout.pp, groups.place.pp)
        owners = {parameter: _owner_name(parameter, layers) for parameter in parameters}
        bundles = stage_bundles(shape, layout, groups.place.pp)
        self.gatherer = Gatherer(bundles, self._sections(), groups, device)
        self._allocate_divided(owners)
        kinds = {
            name: (shape.is_trained(parameter), torch.float32 if parameter.is_buffer else dtype)
            for parameter, name in owners.items()
            if not self.gatherer.divides(parameter)
        }
        for kind in dict.fromkeys(kinds.values()):
            self._allocate([name for name, _ in self.named_parameters() if kinds.get(name) == kind], *kind)
        self.slices = {part.parameter.name: part for part in self._find_slices(owners, groups.place)}

    def _sections(self) -> dict[str, list[str]]:
        """What ZeRO-3 gathers at once, in the order of the forward pass."""
        sections: dict[str, list[str]] = {"input": ["embedding", "positions"]} if self.first else {}
        sections |= {number: [f"layers.{number}"] for number in self.layers}
        if self.last:
            sections["head"] = ["norm", "score", "embedding" if self.shape.tied else "lm_head"]
        return sections

    def _allocate_divided(self, owners: dict[Parameter, str]) -> None:
        firsts = {name: parameter for parameter, name in reversed(owners.items())}
        shapes = {first: self.get_parameter(name).shape for name, first in firsts.items()}
        for first, parameter in self.gatherer.allocate_weights(shapes, self.dtype).items():
            self._register(owners[first], parameter)

    def _allocate(self, names: list[str], requires_grad: bool, dtype: torch.dtype) -> None:
        """Makes the parameters views of one buffer, which can be freed and restored as a whole."""
        placeholders = [self.get_parameter(name) for name in names]
        # Matmul kernels need aligned operands.
        sizes = [-(-placeholder.numel() // 64) * 64 for placeholder in placeholders]
        buffer = torch.zeros(sum(sizes), device=self.device, dtype=dtype)
        for name, placeholder, part in zip(names, placeholders, buffer.split(sizes)):
            view = part[: placeholder.numel()].view(placeholder.shape)
            self._register(name, nn.Parameter(view.data, requires_grad))

    def _register(self, name: str, parameter: nn.Parameter) -> None:
        module, _, attribute = name.rpartition(".")
        self.get_submodule(module).register_parameter(attribute, parameter)

    def _find_slices(self, owners: dict[Parameter, str], place: Place) -> Iterator[Slice]:
        used: dict[str, int] = {}
        for parameter, name in owners.items():
            span = parameter.span(self.layout, place)
            yield Slice(parameter, span, self.get_parameter(name), used.get(name, 0))
            used[name] = used.get(name, 0) + parameter.elements(span)

    def kept(self, name: str) -> Part:
        """The elements of a slice that stay on this rank. Without ZeRO-3, all do."""
        part = self.slices[name]
        if self.gatherer.divides(part.parameter):
            return self.gatherer.weight_part(part.parameter, part.span)
        values = part.tensor.view(-1)
        return Part(part.parameter, part.span, range(len(values)), values)

    def kept_weights(self) -> list[Tensor]:
        return [self.kept(name).values for name in self.slices]

    def load(self, read: Reader) -> None:
        for name in self.slices:
            self.kept(name).load(read)

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        linears: list[Any] = [module for module in self.modules() if getattr(module, "adapter", None)]
        adapters = {linear: linear.adapter for linear in linears}
        for linear in linears:
            linear.adapter = None
        try:
            yield
        finally:
            for linear, adapter in adapters.items():
                linear.adapter = adapter

    @property
    def _tokens_are_split(self) -> bool:
        return self.group.size() > 1 and torch.is_grad_enabled()

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        self.gatherer.enter("input")
        x = Embed.apply(self.tables["embedding"], tokens, self.vocab_span, self.shape.padding_row)
        if self._tokens_are_split:
            x = mappings.reduce_scatter_to_sequence_parallel_region(x, group=self.group)
            positions = positions.chunk(self.group.size())[self.group.rank()]
        else:
            all_reduce(x, self.group)
        if self._embedding_scale != 1:
            x = x * self._embedding_scale
        if self.shape.learned_positions:
            x = x + Embed.apply(self.tables["positions"], positions, range(self.shape.max_positions), None)
        self.gatherer.leave("input", x)
        return x

    def attend_packed(self, segments: list[Segment]) -> Attend:
        """The mixers' cores for one batch of packed tokens. The segments cover all cp ranks' tokens."""
        cp = self._context_group
        kernels = {
            head_dim: packed_attention(segments, head_dim, self.device, self.dtype)
            for head_dim in {mixer.head_dim for mixer in self.attentions.values()}
        }
        delta_rule = functools.cache(lambda: DeltaRule(segments, self.device, self.dtype))

        def core(layer: int, inputs: list[Tensor], filters: Sequence[Tensor]) -> Tensor:
            if mixer := self.attentions.get(layer):
                q, k, v = inputs
                return kernels[mixer.head_dim](q, k, v, mixer.window)
            return delta_rule()(*inputs, filters=[each.chunk(cp.size())[cp.rank()] for each in filters])

        def attend(layer: int, *inputs: Tensor, filters: Sequence[Tensor] = ()) -> Tensor:
            return by_tokens(core(layer, [by_heads(x, cp) for x in inputs], filters), cp)

        return attend

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        attend: Attend,
        recompute: bool = False,
        routing: Routing | None = None,
    ) -> Tensor:
        """Runs this stage's layers on x [tokens, hidden]."""
        all_angles = {key: table.angles(positions) for key, table in self._rotary_tables.items()}
        for number, layer in self.layers.items():
            self.gatherer.enter(number)
            mixer = self.attentions.get(int(number))
            angles = all_angles[mixer.rotary, mixer.head_dim] if mixer and mixer.rotary else None
            if recompute:
                x = checkpoint(
                    layer, x, angles, attend, routing, use_reentrant=False, preserve_rng_state=False
                )
            else:
                x = layer(x, angles, attend, routing)
            self.gatherer.leave(number, x)
        return x

    @property
    def _lm_head(self) -> Tensor:
        return self.tables["embedding" if self.shape.tied else "lm_head"]

    def matrices(self) -> list[Tensor]:
        """The weights that a decode step multiplies by."""
        named = self.layers.named_parameters()
        in_layers: list[Tensor] = [
            each for name, each in named if each.dim() == 2 and name.endswith("weight")
        ]
        return [*in_layers, self._lm_head] if self.last and self.shape.head == "lm" else in_layers

    def read_out(
        self, x: Tensor, rows: Tensor, targets: Tensor, temperature: float, with_entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The targets' log-probabilities or the values at some rows, in float32, and entropies if asked."""
        gather = mappings.gather_from_sequence_parallel_region
        self.gatherer.enter("head", backward_follows=True)
        x = self.norm(x)
        if self.shape.head != "lm":
            values = x.float() @ self.tables["score"].float().T
            if self._tokens_are_split:
                values = gather(values, tensor_parallel_output_grad=False, group=self.group)
            return values[:, 0].index_select(0, rows), None
        if self._tokens_are_split:
            x = gather(x, tensor_parallel_output_grad=True, group=self.group)
        return LogProbs.apply(
            x.index_select(0, rows),
            self._lm_head,
            targets,
            self.vocab_span,
            temperature * self.shape.logit_divisor,
            self.group,
            with_entropy,
        )

    def logits(self, x: Tensor) -> Tensor:
        """Float32 logits [rows, vocab] over the whole vocabulary, for sampling."""
        logits = project(self.norm(x), self._lm_head)
        if self.group.size() > 1:
            parts = logits.new_empty(self.group.size() * len(x), logits.shape[1])
            all_gather(parts, logits, self.group)
            logits = parts.unflatten(0, (-1, len(x))).transpose(0, 1).flatten(1)
        logits = logits[:, : self.shape.vocab].float()
        return logits if self.shape.logit_divisor == 1 else logits.div_(self.shape.logit_divisor)


def _megatron_config(shape: ModelShape, layout: Layout, dtype: torch.dtype) -> TransformerConfig:
    return TransformerConfig(
        # Megatron only validates these three, and would refuse a layer count that gives uneven stages.
        num_layers=layout.pp,
        hidden_size=shape.hidden,
        num_attention_heads=layout.tp,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        sequence_parallel=layout.tp > 1,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        use_cpu_initialization=True,
        gradient_accumulation_fusion=True,
        calculate_per_token_loss=True,
        variable_seq_lengths=True,
        batch_p2p_sync=False,  # a wait for the device that only old versions of torch need
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths
    )
