"""The interface of a block that mixes information between tokens.

A mixer projects each token, runs a core across the tokens, and projects the result. In the core, a token
reads entries that earlier tokens left. Attention has an entry for each of them, and a delta net has only one.
"""

from abc import abstractmethod
from collections.abc import Hashable
from typing import ClassVar

from real_hpc.backend.traits import DeviceTraits
from real_hpc.models.blocks.block import Block, Load, Numbers
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import Sharding


class Mixer(Block):
    hidden: int

    core: ClassVar[str]
    """The kind of profile unit that times the core."""
    length_power: ClassVar[int]
    """The core's profiled time grows with this power of a sequence's length."""

    @abstractmethod
    def mean_keys(self, prefix: Numbers, length: Numbers) -> Numbers:
        """The entries that a token reads, on average over `length` tokens that follow a prefix."""

    @abstractmethod
    def key_flops(self, layout: Layout) -> int:
        """One rank's arithmetic for one token and one entry, in a forward pass."""

    @property
    @abstractmethod
    def context_heads(self) -> Sharding:
        """The heads that tp and cp must divide together."""

    @abstractmethod
    def exchanged_width(self, layout: Layout) -> int:
        """The values per token that one rank puts into context parallelism's all-to-alls, in one pass."""

    def cache_width(self, layout: Layout) -> int:
        """The values that one rank caches per token in generation."""
        return 0

    def state_bytes(self, layout: Layout, value_bytes: int) -> int:
        """What one rank keeps per response in generation, whatever the response's length."""
        return 0

    def pooled_bytes(self, layout: Layout) -> int:
        """The bytes per token that the tp ranks sum for a norm over all heads, in each direction."""
        return 0

    def as_computed(self, device: DeviceTraits, value_bytes: int) -> "Mixer":
        """The block whose work the device really does."""
        return self

    def shared_bytes(self, load: Load, response_tokens: Numbers, longest: int) -> dict[Hashable, Numbers]:
        """The bytes of a micro-batch's tensors that layers share. Equal keys stand for one tensor."""
        return {}
