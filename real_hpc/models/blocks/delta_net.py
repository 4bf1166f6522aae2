"""A gated delta net (Yang et al., 2024): a mixer whose heads each keep a state of a fixed size."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from real_hpc.core.limits import DELTA_CHUNK_TOKENS, DELTA_RUN_CHUNKS
from real_hpc.models.blocks.block import (
    FLOAT32,
    Load,
    Matmul,
    Memory,
    Numbers,
    PassKind,
    ProfileKey,
    Projection,
    Work,
)
from real_hpc.models.blocks.mixer import Mixer
from real_hpc.models.blocks.norm import Norm
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import Parameter, Sharding

GATED_VALUES = 4
"""The gated norm and the last projection save the core's output, its norm, the gate and their product."""
SAVED_GATES = 5
"""The float32 numbers that a token saves per value head, for its decay, its beta and its norms."""
RUN_TENSORS = (4, 5, 3, 2)
RECOMPUTED_RUN_TENSORS = (7, 6, 10, 3)
"""How many tensors of each width a run of chunks in plain torch holds at once. Both are fitted to traces."""


@dataclass(frozen=True)
class DeltaNet(Mixer):
    hidden: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int = 4
    """The convolution reads this many tokens."""
    norm_eps: float = 1e-6

    core: ClassVar[str] = "delta_rule"
    length_power: ClassVar[int] = 1

    @property
    def _heads(self) -> Sharding:
        """A key head stays together with the value heads that it serves."""
        return Sharding("tp", self.key_heads, "key heads of the delta net")

    @property
    def context_heads(self) -> Sharding:
        return self._heads

    @property
    def output_norm(self) -> Norm:
        return Norm(self.value_dim, self.norm_eps)

    def key_heads_per_rank(self, layout: Layout) -> int:
        return self._heads.units_per_rank(layout)

    def value_heads_per_rank(self, layout: Layout) -> int:
        return self.key_heads_per_rank(layout) * self.value_heads // self.key_heads

    def _widths(self, layout: Layout) -> tuple[int, int]:
        """One rank's keys and values per token. The queries are as wide as the keys."""
        return (
            self.key_heads_per_rank(layout) * self.key_dim,
            self.value_heads_per_rank(layout) * self.value_dim,
        )

    def exchanged_width(self, layout: Layout) -> int:
        """The queries, keys, values and output, the betas, and the decays, which are twice as wide."""
        keys, values = self._widths(layout)
        return (2 * keys + 2 * values + 3 * self.value_heads_per_rank(layout)) * (layout.cp > 1)

    def _state_elements(self, layout: Layout) -> int:
        return self.value_heads_per_rank(layout) * self.key_dim * self.value_dim

    @property
    def matmuls(self) -> dict[str, Matmul]:
        keys = self.key_heads * self.key_dim
        values = self.value_heads * self.value_dim
        outputs = {"q": keys, "k": keys, "v": values, "gate": values}
        outputs |= {"beta": self.value_heads, "step": self.value_heads}
        inputs = tuple(
            Projection(f"delta_{name}", width, self.hidden, self._heads, False)
            for name, width in outputs.items()
        )
        out = Projection("delta_out", self.hidden, values, self._heads._replace(dim=1), False)
        return {"delta_in": inputs, "delta_out": (out,)}

    def parameters(self) -> list[Parameter]:
        filters = [
            Parameter(f"{projection.name}_filter.weight", (projection.outputs, 1, self.taps), self._heads)
            for projection in self.matmuls["delta_in"][:3]
        ]
        decay = [
            Parameter(f"decay.{name}", (self.value_heads,), self._heads) for name in ("A_log", "dt_bias")
        ]
        return [*super().parameters(), *filters, *decay, *self.output_norm.parameters_of("delta_norm")]

    def mean_keys(self, prefix: Numbers, length: Numbers) -> Numbers:
        return 1.0

    def key_flops(self, layout: Layout) -> int:
        """A token meets the state in three matmuls, and the tokens of its chunk in five."""
        in_chunk = DELTA_CHUNK_TOKENS * (3 * self.key_dim + 2 * self.value_dim)
        return 2 * (3 * self._state_elements(layout) + self.value_heads_per_rank(layout) * in_chunk)

    def state_bytes(self, layout: Layout, value_bytes: int) -> int:
        """The state is in float32. The convolution keeps its last inputs."""
        keys, values = self._widths(layout)
        return self._state_elements(layout) * FLOAT32 + (self.taps - 1) * (2 * keys + values) * value_bytes

    def work(self, kind: PassKind, layout: Layout, value_bytes: int) -> Work:
        """The counts are for fla's kernels and a shared prompt. Its kernels' bytes are read from its code."""
        keys, values = (width * value_bytes for width in self._widths(layout))
        convolved = 2 * keys + values
        if kind in ("decode", "vllm_decode"):
            # vLLM launches three matmuls, the convolution, the rule and the gated norm.
            return Work(6, 3 * convolved + 4 * values)
        # fla's kernels pass each other the state at every chunk's start, and tensors as wide as the values.
        states = self._state_elements(layout) * value_bytes / DELTA_CHUNK_TOKENS
        in_rule = 5 * keys + 11 * values + 2 * states
        # The convolution's output is corrected and regrouped. The rule's is regrouped, normalised and gated.
        if kind == "forward":
            return Work(75, 6 * convolved + in_rule + 9 * values)
        return Work(120, 19 * convolved + 2.5 * in_rule + 16 * values)

    def memory(self, load: Load) -> Memory:
        """Where fla may run, this has room for both forms, so a plan fits whether or not a node has fla."""
        keys, values = (load.tokens * width * load.value_bytes for width in self._widths(load.layout))
        convolved = 2 * keys + values
        projected = convolved + values
        exchanged = convolved * (load.layout.cp > 1)
        gates = load.tokens * self.value_heads_per_rank(load.layout) * SAVED_GATES * FLOAT32
        before_core = projected + exchanged + convolved + gates
        core = self._plain_memory(load, keys, values)
        if load.device.fla_takes(load.value_bytes):
            core = Memory(*map(np.maximum, core, self._fla_memory(load, keys, values)))
        # By the core's backward pass, its output's gradient and the gate's have replaced the gated values.
        gradients = 2 * values
        return Memory(
            forward=before_core + core.forward,
            saved=before_core + core.saved + GATED_VALUES * values,
            backward=np.maximum(gradients, gradients - GATED_VALUES * values + core.backward),
        )

    def _plain_memory(self, load: Load, keys: Numbers, values: Numbers) -> Memory:
        """The core's bytes in `backend/plain_delta_rule.py`, beyond its convolved inputs."""
        cp = load.layout.cp
        chunks = load.tokens * cp / DELTA_CHUNK_TOKENS + load.sequences
        run_tokens = np.minimum(chunks, DELTA_RUN_CHUNKS) * DELTA_CHUNK_TOKENS
        column_bytes = run_tokens * self.value_heads_per_rank(load.layout) / cp * FLOAT32
        # A run's tensors have a row per token and head, which is as wide as a key, a value or a chunk.
        # The states at the chunks' starts come to rows of the last width.
        widths = (
            self.key_dim,
            self.value_dim,
            DELTA_CHUNK_TOKENS,
            self.key_dim * self.value_dim / DELTA_CHUNK_TOKENS,
        )
        run = column_bytes * np.dot(RUN_TENSORS, widths)
        recomputed_run = column_bytes * np.dot(RECOMPUTED_RUN_TENSORS, widths)
        state = self._state_elements(load.layout) / cp * FLOAT32
        # The convolution sums in float32, over all tokens at once.
        widened = values * FLOAT32 / load.value_bytes
        return Memory(
            forward=np.maximum(run + values, 2 * values),
            saved=(1 + load.shares_prompts) * np.ceil(chunks / DELTA_RUN_CHUNKS) * state,
            backward=np.maximum(recomputed_run + 2 * keys + values, 2 * widened + values),
        )

    def _fla_memory(self, load: Load, keys: Numbers, values: Numbers) -> Memory:
        """The core's bytes on fla's kernels, beyond its convolved inputs."""
        state = self._state_elements(load.layout)
        sequences = load.sequences / load.layout.cp
        chunk_states = (load.tokens / DELTA_CHUNK_TOKENS + sequences) * state * load.value_bytes
        heads = self.value_heads_per_rank(load.layout)
        solutions = load.tokens * heads * DELTA_CHUNK_TOKENS * load.value_bytes
        repeated_keys = keys * self.value_heads / self.key_heads
        # With shared prompts, the prompts and the responses are copied apart.
        first_states = load.shares_prompts * sequences * state * FLOAT32
        regrouped_inputs = load.shares_prompts * (2 * keys + values)
        regrouped_gradient = load.shares_prompts * values
        saved = solutions + first_states
        gradients = keys + 3 * repeated_keys + 4 * values + regrouped_gradient
        return Memory(
            forward=regrouped_inputs + 2 * keys + repeated_keys + 3 * values + chunk_states + saved,
            saved=saved,
            backward=gradients + 2 * chunk_states + first_states,
        )

    def profile_key(self, layout: Layout) -> ProfileKey:
        heads = {
            "key_heads": self.key_heads_per_rank(layout),
            "value_heads": self.value_heads_per_rank(layout),
        }
        return {
            "delta_net": heads | {"key_dim": self.key_dim, "value_dim": self.value_dim, "taps": self.taps}
        }

    @staticmethod
    def from_profile_key(key: ProfileKey) -> "DeltaNet":
        return DeltaNet(key["hidden"], **key["delta_net"])
