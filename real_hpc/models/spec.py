"""Describes each kind of model: a transformer that we shard, or a reward that runs unsharded."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from real_hpc.backend.traits import DeviceTraits
from real_hpc.core.graph import Head
from real_hpc.models.blocks.attention import Attention, Rotary
from real_hpc.models.blocks.block import Numbers
from real_hpc.models.blocks.experts import Experts
from real_hpc.models.blocks.layer import LayerSpec, Lora
from real_hpc.models.blocks.mixer import Mixer
from real_hpc.models.blocks.norm import Norm
from real_hpc.parallel.layout import ONE_RANK, Layout
from real_hpc.parallel.placement import Parameter, Sharding, count_elements


class Stages(NamedTuple):
    """What one rank of each pipeline stage holds."""

    layer_counts: dict[LayerSpec, np.ndarray]
    """How many copies of each distinct layer each stage has."""
    elements: list[int]
    trained_elements: list[int]
    expert_elements: list[int]
    """The part of `elements` that is the routed experts'."""
    trained_expert_elements: list[int]

    def total(self, per_layer: Callable[[LayerSpec], Numbers]) -> np.ndarray:
        """Each stage's sum of a quantity over its layers. The stages are the result's first dimension."""
        values = np.broadcast_arrays(*map(per_layer, self.layer_counts))
        return np.sum(list(map(np.multiply.outer, self.layer_counts.values(), values)), axis=0)


class SequenceWork(NamedTuple):
    """Measures a sequence's work. The unit is one token's time in the matmuls of all layers."""

    key_work: dict[Mixer, float]
    """The work of one query against one key, in all the layers that have this mixer."""

    def __call__(self, prefix: Numbers, length: Numbers) -> Numbers:
        """The work of `length` tokens that follow a prefix."""
        attending = sum(work * mixer.mean_keys(prefix, length) for mixer, work in self.key_work.items())
        return length * (1 + attending)


@dataclass(frozen=True)
class ModelShape:
    """A transformer: a spec for each layer, and what lies before and after the layers."""

    sharded: ClassVar[bool] = True
    """Whether a model's weights move between layouts. If not, each of its layouts loads a copy."""

    family: str
    layers: tuple[LayerSpec, ...]
    final_norm: Norm
    vocab: int
    max_positions: int
    learned_positions: bool = False
    head: Head = "lm"
    tied: bool = False
    score_skips_token: int | None = None
    """Transformers reads a score at the last token that is not the pad token, and so do we."""
    padding_row: int | None = None
    """As in Transformers, this token's embedding gets no gradient from being an input."""
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    passed_through: tuple[str, ...] = ()
    """The prefixes of stored tensors that we never compute with. An export copies them from the source."""

    @property
    def hidden(self) -> int:
        return self.final_norm.width

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def parameters(self) -> int:
        return self.stages(ONE_RANK).elements[0]

    @functools.cached_property
    def distinct_layers(self) -> Counter[LayerSpec]:
        """How often each layer occurs. The planner prices each distinct layer once."""
        return Counter(self.layers)

    @functools.cached_property
    def curve_suffixes(self) -> dict[LayerSpec, str]:
        """The suffix of each layer's curves in a profile. Layers that take equally long share a suffix."""
        keys = [layer.profile_key(ONE_RANK) for layer in self.distinct_layers]
        numbers = map(keys.index, keys)
        return {layer: f"#{number}" if number else "" for layer, number in zip(self.distinct_layers, numbers)}

    @functools.cached_property
    def expert_layers(self) -> dict[int, Experts]:
        """The experts of each layer that has any, by the layer's number."""
        return {number: each.mlp for number, each in enumerate(self.layers) if isinstance(each.mlp, Experts)}

    @property
    def experts(self) -> Experts:
        """The experts of a model that has any. All its layers with experts have the same."""
        return next(iter(self.expert_layers.values()))

    @property
    def has_experts(self) -> bool:
        return bool(self.expert_layers)

    @functools.cached_property
    def is_wholly_trained(self) -> bool:
        """Whether a checkpoint holds all the model's parameters."""
        return all(map(self.is_trained, itertools.chain(*self.layer_parameters.values())))

    @property
    def attentions(self) -> list[Attention]:
        """The distinct mixers that attend."""
        mixers = dict.fromkeys(layer.mixer for layer in self.distinct_layers)
        return [mixer for mixer in mixers if isinstance(mixer, Attention)]

    @functools.cached_property
    def is_recurrent(self) -> bool:
        """Whether some layer keeps a state in place of a KV cache. The built-in engine has no such states."""
        return any(layer.mixer.state_bytes(ONE_RANK, 1) for layer in self.distinct_layers)

    @property
    def rotaries(self) -> list[Rotary]:
        return list(dict.fromkeys(attention.rotary for attention in self.attentions if attention.rotary))

    @functools.cached_property
    def lora(self) -> Lora | None:
        """The model's adapters. If it has any, only they and a score head are trained."""
        return next((layer.lora for layer in self.layers if layer.lora), None)

    def with_lora(self, lora: Lora | None) -> "ModelShape":
        layers = tuple(dataclasses.replace(layer, lora=lora) for layer in self.layers)
        return dataclasses.replace(self, layers=layers)

    def is_trained(self, parameter: Parameter) -> bool:
        """Whether training the model changes the parameter."""
        if parameter.is_buffer:
            return False
        return self.lora is None or parameter.is_adapter or parameter.name == "score"

    @property
    def embedding(self) -> Parameter:
        tokens = Sharding("tp", self.vocab, "tokens", may_be_uneven=True)
        return Parameter("embedding", (self.vocab, self.hidden), tokens)

    def end_parameters(self, *, first: bool, last: bool) -> list[Parameter]:
        """A stage's parameters outside its layers. The first and last stages both hold a tied embedding."""
        parameters = []
        if first or (last and self.tied):
            parameters.append(self.embedding)
        if first and self.learned_positions:
            parameters.append(Parameter("positions", (self.max_positions, self.hidden)))
        if last:
            parameters += self.final_norm.parameters_of("norm")
            if self.head != "lm":
                parameters.append(Parameter("score", (1, self.hidden)))
            elif not self.tied:
                parameters.append(dataclasses.replace(self.embedding, name="lm_head"))
        return parameters

    def stage_parameters(self, pp: int = 1, stage: int = 0) -> list[Parameter]:
        """A stage's parameters; by default, the whole model's."""
        parameters = self.end_parameters(first=stage == 0, last=stage == pp - 1)
        for number in self.stage_layers(pp)[stage]:
            for each in self.layer_parameters[self.layers[number]]:
                parameters.append(dataclasses.replace(each, name=f"layers.{number}.{each.name}"))
        return parameters

    @functools.cached_property
    def layer_parameters(self) -> dict[LayerSpec, list[Parameter]]:
        return {layer: layer.parameters() for layer in self.distinct_layers}

    @functools.cached_property
    def _active_elements(self) -> int:
        """The elements that one token is multiplied by, so only those of its own experts."""
        idle = sum((each.count - each.top) * each.expert_elements for each in self.expert_layers.values())
        return sum(count_elements(self.layer_parameters[layer]) for layer in self.layers) - idle

    def stage_layers(self, pp: int) -> list[range]:
        """Each stage's layers. The last stage gets fewer if that makes up for the cost of its LM head."""
        if pp == 1:
            return [range(self.depth)]
        # The head sees response tokens only, which are assumed to be half of all tokens.
        head_elements = self.vocab * self.hidden / 2 if self.head == "lm" else 0
        head_layers = head_elements / (self._active_elements / self.depth)
        last_layers = min(
            range(self.depth // pp, 0, -1),
            key=lambda count: max(count + head_layers, -(-(self.depth - count) // (pp - 1))),
        )
        # Earlier stages keep more micro-batches alive in training, so later ones take the spare layers.
        per_stage, spare = divmod(self.depth - last_layers, pp - 1)
        edges = [stage * per_stage + max(0, stage - (pp - 1 - spare)) for stage in range(pp)] + [self.depth]
        return [range(start, stop) for start, stop in itertools.pairwise(edges)]

    @functools.cached_property
    def _known_stages(self) -> dict[Layout, Stages]:
        """Caches `stages` per split. `functools.cache` would hash the whole shape, which is slow."""
        return {}

    def stages(self, layout: Layout) -> Stages:
        split = layout.split
        if split not in self._known_stages:
            self._known_stages[split] = self._count_stages(split)
        return self._known_stages[split]

    def _count_stages(self, layout: Layout) -> Stages:
        counts = {layer: np.zeros(layout.pp, int) for layer in self.distinct_layers}
        for stage, numbers in enumerate(self.stage_layers(layout.pp)):
            for number in numbers:
                counts[self.layers[number]][stage] += 1

        def elements(is_counted: Callable[[Parameter], bool]) -> list[int]:
            totals = np.zeros(layout.pp, int)
            for layer, parameters in self.layer_parameters.items():
                totals += counts[layer] * count_elements(filter(is_counted, parameters), layout)
            for stage in {0, layout.pp - 1}:
                ends = self.end_parameters(first=stage == 0, last=stage == layout.pp - 1)
                totals[stage] += count_elements(filter(is_counted, ends), layout)
            return totals.tolist()

        trained = elements(self.is_trained)
        experts = elements(lambda parameter: parameter.axis == "ep")
        return Stages(
            counts, elements(lambda _: True), trained, experts, [0] * layout.pp if self.lora else experts
        )

    def cache_width(self, layout: Layout) -> int:
        """The values that a cached token takes on a rank of the fullest stage."""
        return int(self.stages(layout).total(lambda layer: layer.mixer.cache_width(layout)).max())

    def state_bytes(self, layout: Layout, value_bytes: int) -> int:
        """The bytes that a response's states take on a rank of the fullest stage."""
        by_stage = self.stages(layout).total(lambda layer: layer.mixer.state_bytes(layout, value_bytes))
        return int(by_stage.max())

    def sequence_work(self, device: DeviceTraits, value_bytes: int) -> SequenceWork:
        """A mixer's arithmetic counts twice, because its kernels reach about half of a matmul's speed."""
        flops: Counter[Mixer] = Counter()
        for layer, count in self.distinct_layers.items():
            flops[layer.mixer.as_computed(device, value_bytes)] += count * layer.mixer.key_flops(ONE_RANK)
        matmul_flops = 2 * self._active_elements
        return SequenceWork({mixer: 2 * own / matmul_flops for mixer, own in flops.items()})

    def split_error(self, layout: Layout) -> str | None:
        """Why the model cannot be split this way, or None if it can."""
        parameters = itertools.chain(*self.layer_parameters.values())
        in_layers = {parameter.sharding for parameter in parameters if parameter.sharding}
        if layout.ep > 1 and not self.has_experts:
            return f"ep={layout.ep} needs a model with experts"
        # The sharding with the fewest units is checked first, because it limits the split most.
        for sharding in [*sorted(in_layers), self.embedding.sharding]:
            if sharding and (error := sharding.error(layout)):
                return error
        for heads in sorted({layer.mixer.context_heads for layer in self.distinct_layers}):
            if heads.units % (layout.tp * layout.cp):
                split = f"tp={layout.tp} times cp={layout.cp}"
                return f"{split} does not divide the model's {heads.units} {heads.unit_name}"
        if layout.pp > self.depth:
            return f"pp={layout.pp} is more than the model's {self.depth} layers"
        return None


@dataclass(frozen=True)
class UnshardedModel:
    """A reward that runs unsharded on each rank: a Transformers classifier, or only Python functions."""

    sharded: ClassVar[bool] = False
    depth: ClassVar[int] = 1
    tied: ClassVar[bool] = False
    lora: ClassVar[None] = None
    has_experts: ClassVar[bool] = False

    parameters: int = 0
    """The classifier's parameter count, or 0 if the reward has only functions."""
    hidden: int = 0
    max_tokens: int = 0

    def split_error(self, layout: Layout) -> str | None:
        if layout.split == ONE_RANK:
            return None
        return "a classifier or function reward is data-parallel only (tp=1, pp=1, cp=1)"


AnyModel = ModelShape | UnshardedModel
