"""A dense MLP, with or without a gate."""

from dataclasses import dataclass

from real_hpc.models.blocks.block import Block, Load, Matmul, Memory, PassKind, ProfileKey, Projection, Work
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import Sharding


@dataclass(frozen=True)
class Mlp(Block):
    hidden: int
    width: int
    activation: str = "silu"
    gated: bool = True
    bias: bool = False
    prefix: str = ""
    """Precedes the projections' names, to tell a shared expert from a dense layer's MLP."""

    @property
    def is_swiglu(self) -> bool:
        return self.gated and self.activation == "silu"

    @property
    def _columns(self) -> Sharding:
        return Sharding("tp", self.width, "MLP columns")

    @property
    def matmuls(self) -> dict[str, Matmul]:
        gate = Projection(f"{self.prefix}gate", self.width, self.hidden, self._columns, self.bias)
        up = gate._replace(name=f"{self.prefix}up")
        down = Projection(
            f"{self.prefix}down", self.hidden, self.width, self._columns._replace(dim=1), self.bias
        )
        return {"gate_up": (gate, up) if self.gated else (up,), "down": (down,)}

    def work(self, kind: PassKind, layout: Layout, value_bytes: int) -> Work:
        """An MLP without a gate, which no large model has, gets SwiGLU's counts."""
        row_bytes = self._columns.units_per_rank(layout) * value_bytes
        if self.gated and not self.is_swiglu and kind != "vllm_decode":
            # The activation and the product are separate kernels.
            return Work(10, 13 * row_bytes) if kind == "backward" else Work(4, 5 * row_bytes)
        return Work(7, 5 * row_bytes) if kind == "backward" else Work(3, 3 * row_bytes)

    def memory(self, load: Load) -> Memory:
        one_tensor = load.tokens * self._columns.units_per_rank(load.layout) * load.value_bytes
        gate_up = (2 if self.gated else 1) * one_tensor
        # SwiGLU's kernel does not keep the activated gate.
        activated = (2 if self.gated and not self.is_swiglu else 1) * one_tensor
        return Memory(forward=gate_up + activated, saved=gate_up + activated, backward=gate_up)

    def profile_key(self, layout: Layout) -> ProfileKey:
        return {
            "ffn": self._columns.units_per_rank(layout),
            "activation": self.activation,
            "gated": self.gated,
            "mlp_bias": self.bias,
        }

    @staticmethod
    def from_profile_key(key: ProfileKey) -> "Mlp":
        return Mlp(key["hidden"], key["ffn"], key["activation"], key["gated"], key["mlp_bias"])
