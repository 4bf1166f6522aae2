"""A mixture of experts: a router sends each token to a few of many SwiGLU MLPs."""

from dataclasses import asdict, dataclass
from typing import ClassVar

import numpy as np

from real_hpc.models.blocks.block import FLOAT32, Block, Load, Matmul, Memory, PassKind, ProfileKey, Work
from real_hpc.models.blocks.mlp import Mlp
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import Parameter, Sharding

INDEX = 8
"""The bytes of an int64."""
PAIR_INDEX_BYTES = 300
"""What choosing, sorting and weighting a pair of a token and an expert reads and writes."""
SHARED = "shared_"
"""The prefix of the shared expert's projections."""


@dataclass(frozen=True)
class Router:
    normalises: bool = True
    """Whether the chosen experts' weights are scaled to add up to 1."""
    sigmoid: bool = False
    """Whether scores are sigmoids in float32, with an untrained bias that shifts only the choice."""
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """A token chooses only within this many groups of consecutive experts: those with the best two scores."""


def exchanges_tokens(layout: Layout, *, training: bool) -> bool:
    """Whether tokens travel to their experts. Without gradients, all tp ranks hold the same tokens."""
    return layout.ep > 1 and (training or layout.tp % layout.ep > 0)


@dataclass(frozen=True)
class Experts(Block):
    hidden: int
    width: int
    count: int
    top: int
    """The number of experts that each token goes to."""
    router: Router = Router()
    shared_width: int = 0
    """The width of a dense MLP that every token passes through too."""
    switches_shared: bool = False
    """Whether a sigmoid of the token scales the shared expert's output."""

    activation: ClassVar[str] = "silu"
    is_swiglu: ClassVar[bool] = True

    @property
    def shared(self) -> Mlp | None:
        return Mlp(self.hidden, self.shared_width, prefix=SHARED) if self.shared_width else None

    @property
    def sharding(self) -> Sharding:
        return Sharding("ep", self.count, "experts")

    @property
    def expert_elements(self) -> int:
        """The size of one expert."""
        return 3 * self.width * self.hidden

    @property
    def route_dtype(self) -> np.dtype:
        """The type in which routing replay keeps an expert's number."""
        return np.min_scalar_type(self.count - 1)

    @property
    def matmuls(self) -> dict[str, Matmul]:
        """The routed experts are not among these, so LoRA leaves them frozen."""
        return self.shared.matmuls if self.shared else {}

    def parameters(self) -> list[Parameter]:
        parameters = [Parameter("router.weight", (self.count, self.hidden))]
        if self.router.sigmoid:
            parameters.append(Parameter("router.bias", (self.count,), is_buffer=True))
        parameters.append(
            Parameter("experts.gate_up", (self.count, 2 * self.width, self.hidden), self.sharding)
        )
        parameters.append(Parameter("experts.down", (self.count, self.hidden, self.width), self.sharding))
        if self.switches_shared:
            parameters.append(Parameter("shared_switch.weight", (1, self.hidden)))
        return parameters + super().parameters()

    def work(self, kind: PassKind, layout: Layout, value_bytes: int) -> Work:
        """This is for even routing. A pair is a token with one of its experts."""
        hidden = self.hidden * value_bytes
        width = self.width * value_bytes
        if kind == "vllm_decode":
            # vLLM launches the router, its top-k, an alignment, two matmuls, the activation and the sum.
            own = Work(7, self.top / layout.ep * (3 * width + hidden))
        else:
            # Pairs are gathered, and later put back and summed. An exchange reorders them twice more.
            is_decoding = kind == "decode"
            exchanges = layout.ep > 1 and not is_decoding
            masks = layout.ep > 1 and is_decoding
            pair_bytes = (5 + 4 * exchanges + 2 * masks) * hidden + (17 if kind == "backward" else 5) * width
            kernels = 42 + 6 * exchanges if kind == "backward" else 29 + 12 * exchanges + 4 * masks
            row_bytes = self.top * (pair_bytes + PAIR_INDEX_BYTES) + hidden
            own = Work(kernels, row_bytes if is_decoding else row_bytes / layout.tp)
        if self.shared is None:
            return own
        shared = self.shared.work(kind, layout, value_bytes)
        joining_kernels = 1 + 3 * self.switches_shared
        return Work(
            own.kernels + shared.kernels + joining_kernels, own.row_bytes + shared.row_bytes + 3 * hidden
        )

    def memory(self, load: Load) -> Memory:
        layout = load.layout
        hidden = self.hidden * load.value_bytes
        width = self.width * load.value_bytes
        own_tokens = load.tokens / layout.tp
        sent = own_tokens * self.top
        received = sent * (load.expert_load if layout.ep > 1 else 1)
        scores = self.count * (FLOAT32 if self.router.sigmoid else load.value_bytes)
        scores += (0 if self.router.normalises else self.count * FLOAT32) + self.top * (INDEX + 3 * FLOAT32)
        widened = self.hidden * FLOAT32 * (self.router.sigmoid and load.value_bytes < FLOAT32)
        orders = 2 * INDEX * (sent + received * (layout.ep > 1))
        saved = own_tokens * (scores + widened) + orders + received * (hidden + 2 * width + FLOAT32)

        weight_gradient = self.sharding.units_per_rank(layout) * self.width * hidden
        in_transit = np.maximum(sent, received) * hidden + received * hidden
        backward = np.maximum.reduce(
            np.broadcast_arrays(
                in_transit,
                received * (hidden + 3 * width) + weight_gradient,
                received * 2 * width + 2 * weight_gradient,
                received * (hidden + 2 * width),
            )
        )

        # A pair's first matmul has its input beside its output, and then that output has its activation.
        computing = 2 * width + max(hidden, width)
        if exchanges_tokens(layout, training=False):
            forward = np.maximum(in_transit, received * computing) + orders
        else:
            # The rank has a row for every pair, so that it never waits to learn how many are its own.
            forward = load.tokens * self.top * (max(2 * hidden, computing) + 2 * INDEX)
        if self.shared is None:
            return Memory(forward, saved, backward)
        shared = self.shared.memory(load)
        output = own_tokens * hidden * self.switches_shared
        return Memory(
            forward=np.maximum(forward, shared.forward + 2 * load.tokens * hidden),
            saved=saved + shared.saved + output,
            backward=np.maximum(backward, shared.backward),
        )

    def profile_key(self, layout: Layout) -> ProfileKey:
        shared_width = self.shared_width // layout.tp
        return {"experts": asdict(self) | {"shared_width": shared_width}}

    @staticmethod
    def from_profile_key(key: ProfileKey) -> "Experts":
        stored = key["experts"]
        return Experts(**stored | {"router": Router(**stored["router"])})
