"""RMSNorm or LayerNorm."""

from dataclasses import dataclass

from real_hpc.models.blocks.block import FLOAT32, Block, Load, Memory, PassKind, ProfileKey, Work
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import Parameter

FLOAT32_BACKWARD_COPIES = 2
"""The backward pass of `float32_rms_norm` holds the normalised input, and its product with the gradient."""


def float32_norm_work(kind: PassKind, values: float, value_bytes: int) -> Work:
    """The work of `float32_rms_norm` on this many values per token."""
    if kind == "backward":
        return Work(9, values * (4 * value_bytes + 12 * FLOAT32))
    return Work(7, values * (3 * value_bytes + 2 * FLOAT32))


@dataclass(frozen=True)
class Norm(Block):
    width: int
    eps: float = 1e-6
    layer_norm: bool = False
    """Whether this is LayerNorm with a bias, and not RMSNorm."""
    zero_centered: bool = False
    """Whether the gain is 1 + weight. bfloat16 would round that sum, so such a norm computes in float32."""

    def parameters(self) -> list[Parameter]:
        names = ("weight", "bias") if self.layer_norm else ("weight",)
        return [Parameter(name, (self.width,)) for name in names]

    def parameters_of(self, name: str) -> list[Parameter]:
        """The norm's parameters, with `name` as the prefix of their names."""
        return [Parameter(f"{name}.{parameter.name}", parameter.shape) for parameter in self.parameters()]

    def work(self, kind: PassKind, layout: Layout, value_bytes: int) -> Work:
        # In decoding, every tp rank holds all tokens.
        values = self.width / layout.tp if kind in ("forward", "backward") else self.width
        if self.zero_centered and kind != "vllm_decode":
            own = float32_norm_work(kind, values, value_bytes)
            gain_kernels = 1 if kind == "backward" else 2
            return Work(own.kernels + gain_kernels, own.row_bytes)
        return Work(2, 3 * values * value_bytes) if kind == "backward" else Work(1, 2 * values * value_bytes)

    def memory(self, load: Load) -> Memory:
        """A norm adds one saved tensor to its branch: its output if it comes first, and else its input."""
        is_fused = load.device.fused_norm and not self.zero_centered
        # Without a fused kernel, the norm makes a float32 copy and an intermediate product.
        temporary = 0 if is_fused else self.width * (load.value_bytes + FLOAT32)
        own_width = self.width / load.layout.tp
        scale = FLOAT32
        backward = own_width * (FLOAT32_BACKWARD_COPIES * FLOAT32 + load.value_bytes) * self.zero_centered
        return Memory(
            forward=load.tokens * temporary,
            saved=load.tokens * (own_width * load.value_bytes + scale),
            backward=load.tokens * backward,
        )

    def profile_key(self, layout: Layout) -> ProfileKey:
        key = {"hidden": self.width, "layer_norm": self.layer_norm}
        return key | {"zero_centered": True} if self.zero_centered else key

    @staticmethod
    def from_profile_key(key: ProfileKey) -> "Norm":
        return Norm(key["hidden"], layer_norm=key["layer_norm"], zero_centered="zero_centered" in key)
