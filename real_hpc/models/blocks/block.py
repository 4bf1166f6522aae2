"""The interface of a block, and the records that describe its projections, work and memory."""

from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple

from real_hpc.backend.traits import DeviceTraits
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import Parameter, Sharding

FLOAT32 = 4

Numbers = Any
"""A number or a NumPy array, because the planner prices many plans in one call."""

PassKind = Literal["forward", "backward", "decode", "vllm_decode"]
ProfileKey = dict[str, Any]


class Projection(NamedTuple):
    """A linear map with a weight of the shape [outputs, inputs]."""

    name: str
    outputs: int
    inputs: int
    sharding: Sharding
    bias: bool

    @property
    def splits_outputs(self) -> bool:
        return self.sharding.dim == 0

    def parameters(self) -> list[Parameter]:
        weight = Parameter(f"{self.name}.weight", (self.outputs, self.inputs), self.sharding)
        bias = Parameter(f"{self.name}.bias", (self.outputs,), self.sharding if self.splits_outputs else None)
        return [weight, bias] if self.bias else [weight]

    def outputs_per_rank(self, layout: Layout) -> int:
        weight = self.parameters()[0]
        return weight.shape_of(weight.span(layout))[0]


Matmul = tuple[Projection, ...]
"""Projections of one input, which are stored in one tensor and computed together."""


class Work(NamedTuple):
    """What a pass does on a GPU, besides the arithmetic of its matmuls and its attention."""

    kernels: int
    row_bytes: float
    """Bytes read and written per token by norms, residuals, rotary, activations, softmax and copies."""


class Load(NamedTuple):
    """The tokens that one rank runs through a block at once."""

    layout: Layout
    device: DeviceTraits
    value_bytes: int
    tokens: Numbers
    """The rank's context-parallel part. A mixer's core has cp times as many, with a share of the heads."""
    keys: Numbers = 0
    """The tokens that are attended to. They are divided by cp too, and a prompt counts once per copy."""
    shares_prompts: bool = False
    block_padding: float = 1.0
    """The factor by which attention without flash pads uneven responses."""
    expert_load: float = 1.0
    """The pairs of a token and an expert that the busiest rank of an expert group gets, over their mean."""
    merges_prompts: Numbers = False
    """Whether shared prompts can be too long to copy. Attention then merges two outputs."""
    sequences: Numbers = 1
    """The responses, and the prompts that several of them share."""


class Memory(NamedTuple):
    """A block's bytes on one rank."""

    forward: Numbers
    """The block's peak without gradients, beyond the layer's own hidden states."""
    saved: Numbers
    """What the block keeps for its backward pass."""
    backward: Numbers = 0
    """What the backward pass adds for a moment."""


class Block(ABC):
    @property
    def matmuls(self) -> dict[str, Matmul]:
        return {}

    def parameters(self) -> list[Parameter]:
        """The gradient norm sums the parameters in this order, and an export stores them in it."""
        projections = (projection for matmul in self.matmuls.values() for projection in matmul)
        return [parameter for projection in projections for parameter in projection.parameters()]

    @abstractmethod
    def work(self, kind: PassKind, layout: Layout, value_bytes: int) -> Work:
        """A test compares the sum over a layer's blocks with what `benchmarks.kernels` counts."""

    @abstractmethod
    def memory(self, load: Load) -> Memory:
        """Each term follows the block's code in `models/layers.py`. `benchmarks.memory` checks the sum."""

    @abstractmethod
    def profile_key(self, layout: Layout) -> ProfileKey:
        """Every setting that affects the time of one rank's share of the block.

        Cached profiles are found by this key, so a new setting must be left out while it has its default.
        """
