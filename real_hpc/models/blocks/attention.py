"""Causal self-attention, with grouped KV heads, rotary positions and a sliding window."""

import dataclasses
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from real_hpc.backend.traits import DeviceTraits
from real_hpc.core.limits import GATHERED_TOKENS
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
from real_hpc.models.blocks.norm import FLOAT32_BACKWARD_COPIES, Norm, float32_norm_work
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import Parameter, Sharding

KEY_AND_VALUE = 2
COSINE_AND_SINE = 2

# These constants count tensors that are alive at once. A name's last word gives the width of its tensors.
FLASH_QUERIES = 3
"""The projected queries, the rotated queries and the output."""
PADDED_QUERIES = 6
"""Attention without flash also has a padded copy of each of those three tensors."""
NORMED_QUERIES = 2
"""Queries that are normalised and then joined with the keys again."""
FORWARD_KEYS = 4
"""Keys and values, before and after the rotation."""
SAVED_PADDED_QUERIES = 3
"""The padded queries, and the output with and without padding."""
SAVED_EXCHANGED_QUERIES = 3
"""With context parallelism: the exchanged queries, and the output before and after its exchange."""
SAVED_KERNEL_COPIES = 2
"""The further copies that a GPU's kernel keeps without flash. The count is fitted to a trace in float32."""
FLASH_BACKWARD_QUERIES = 4
"""The incoming and outgoing gradients, and a float32 sum that is twice as wide."""
TILE_COPIES = 4
"""A tile's weights and their gradients, for the tile that is being computed and for the one before."""

PREFILL_MASK_BYTES = 10
"""Each entry of a prefill's mask is built from an int64 distance and two booleans."""


@dataclass(frozen=True)
class Rotary:
    theta: float = 10000.0
    kind: str = "default"
    settings: tuple[tuple[str, float], ...] = ()
    """The scaling method's parameters, under their Hugging Face names."""
    share: float = 1.0
    """The share of a head that is rotated, from its start."""


@dataclass(frozen=True)
class Attention(Mixer):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None = Rotary()
    window: int | None = None
    """A token attends to this many tokens at most, itself included."""
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Norm | None = None
    """Normalises each head's queries and keys."""
    pools_heads: bool = False
    """Whether `qk_norm` takes one mean over all of a token's heads, and has a weight for each head."""
    query_gain: float = 1.0
    """A factor on the queries after any norm, for scores that are not scaled by `head_dim ** -0.5`."""
    gated: bool = False
    """Whether a sigmoid gate multiplies the output. In `q`, each head's gate follows its query."""

    core: ClassVar[str] = "attention"
    length_power: ClassVar[int] = 2

    @property
    def norms_in_float32(self) -> bool:
        """Whether the queries and the keys go through one `float32_rms_norm` together."""
        return bool(self.qk_norm and (self.qk_norm.zero_centered or self.pools_heads or self.query_gain != 1))

    def pooled_bytes(self, layout: Layout) -> int:
        return self.pools_heads * (self.heads_per_rank(layout) + self.kv_heads_per_rank(layout)) * FLOAT32

    @property
    def _query_heads(self) -> Sharding:
        return Sharding("tp", self.heads, "attention heads")

    @property
    def _kv_heads(self) -> Sharding:
        return Sharding("tp", self.kv_heads, "KV heads", may_be_shared=True)

    @property
    def context_heads(self) -> Sharding:
        return self._query_heads

    def heads_per_rank(self, layout: Layout) -> int:
        return self._query_heads.units_per_rank(layout)

    def kv_heads_per_rank(self, layout: Layout) -> int:
        return self._kv_heads.units_per_rank(layout)

    def query_width(self, layout: Layout) -> int:
        """One rank's query values per token."""
        return self.heads_per_rank(layout) * self.head_dim

    def key_width(self, layout: Layout) -> int:
        return self.kv_heads_per_rank(layout) * self.head_dim

    def _attended_key_width(self, layout: Layout) -> int:
        """KV heads are repeated until the context-parallel ranks can divide them."""
        return math.lcm(self.kv_heads_per_rank(layout), layout.cp) * self.head_dim

    def exchanged_width(self, layout: Layout) -> int:
        queries_and_output = 2 * self.query_width(layout)
        return (queries_and_output + KEY_AND_VALUE * self._attended_key_width(layout)) * (layout.cp > 1)

    def cache_width(self, layout: Layout) -> int:
        return KEY_AND_VALUE * self.key_width(layout)

    def key_flops(self, layout: Layout) -> int:
        return 2 * KEY_AND_VALUE * self.query_width(layout)

    @property
    def matmuls(self) -> dict[str, Matmul]:
        queries = self.heads * self.head_dim
        q = Projection("q", queries * (1 + self.gated), self.hidden, self._query_heads, self.qkv_bias)
        k = Projection("k", self.kv_heads * self.head_dim, self.hidden, self._kv_heads, self.qkv_bias)
        out = Projection("out", self.hidden, queries, self._query_heads._replace(dim=1), self.out_bias)
        return {"qkv": (q, k, k._replace(name="v")), "out": (out,)}

    def parameters(self) -> list[Parameter]:
        parameters = [parameter for each in self.matmuls["qkv"] for parameter in each.parameters()]
        if self.pools_heads:
            for name, heads in (("q_norm", self._query_heads), ("k_norm", self._kv_heads)):
                parameters.append(Parameter(f"{name}.weight", (heads.units * self.head_dim,), heads))
        elif self.qk_norm:
            parameters += self.qk_norm.parameters_of("q_norm") + self.qk_norm.parameters_of("k_norm")
        [out] = self.matmuls["out"]
        return parameters + out.parameters()

    def work(self, kind: PassKind, layout: Layout, value_bytes: int) -> Work:
        queries = self.query_width(layout) * value_bytes
        keys = self.key_width(layout) * value_bytes
        parts = [self._plain_work(kind, layout, value_bytes)]
        if self.gated:
            # The queries are copied out from between the gates, and their gradients are copied back.
            gate = {"backward": Work(4, 13 * queries), "vllm_decode": Work(1, 3 * queries)}
            parts.append(gate.get(kind, Work(3, 7 * queries + 2 * keys)))
        if self.rotary and self.rotary.share < 1 and kind != "vllm_decode":
            # The rotated part is joined with the rest of each head again.
            parts.append(Work(1, 2 * self.rotary.share * (queries + keys)))
        return Work(sum(part.kernels for part in parts), sum(part.row_bytes for part in parts))

    def _plain_work(self, kind: PassKind, layout: Layout, value_bytes: int) -> Work:
        queries = self.query_width(layout) * value_bytes
        keys = self.key_width(layout) * value_bytes
        normed = self.qk_norm is not None and (kind == "vllm_decode" or not self.norms_in_float32)
        rotation = 2 * (queries + keys)
        norms = normed * (queries + keys)
        biases = self.qkv_bias * (queries + KEY_AND_VALUE * keys)
        copied_values = 2 * keys
        cache_writes = 2 * KEY_AND_VALUE * keys
        rotation_and_joins = 6 * queries + 8 * keys
        work = {
            "forward": Work(
                6 + 5 * normed + self.qkv_bias, rotation + copied_values + 4 * norms + 2 * biases
            ),
            "backward": Work(12 + 9 * normed + self.qkv_bias, rotation_and_joins + 5 * norms + biases),
            "decode": Work(11 + 5 * normed, rotation + cache_writes + 4 * norms),
            # vLLM launches two matmuls, the rotation, the cache write, attention and attention's join.
            "vllm_decode": Work(6 + normed, rotation + cache_writes),
        }[kind]
        if normed or self.qk_norm is None:
            return work
        norm = float32_norm_work(kind, (queries + keys) / value_bytes, value_bytes)
        if kind == "backward":
            gain_kernels = 3 if self.pools_heads else 5  # a weight that heads share needs a sum over them
        else:
            gain_kernels = 6 if self.qk_norm.zero_centered else 4
        pool_kernels = 4 * self.pools_heads
        return Work(
            work.kernels + norm.kernels + gain_kernels + pool_kernels, work.row_bytes + norm.row_bytes
        )

    def mean_keys(self, prefix: Numbers, length: Numbers) -> Numbers:
        without_window = prefix + length / 2
        if self.window is None:
            return without_window
        # The token at position n loses n - window keys. These losses add up to a triangle's area.
        first_loss = np.maximum(0, prefix - self.window)
        last_loss = np.maximum(0, prefix + length - self.window)
        return without_window - (last_loss**2 - first_loss**2) / 2 / np.maximum(length, 1)

    def as_computed(self, device: DeviceTraits, value_bytes: int) -> "Attention":
        """Only flash skips the keys outside a window."""
        skips_keys = device.flash_takes(self.head_dim, value_bytes)
        return self if skips_keys else dataclasses.replace(self, window=None)

    def _uses_flash(self, load: Load) -> bool:
        return load.device.flash_takes(self.head_dim, load.value_bytes)

    def memory(self, load: Load) -> Memory:
        tokens = load.tokens
        queries = self.query_width(load.layout) * load.value_bytes
        keys = self.key_width(load.layout) * load.value_bytes
        read_keys = self._attended_key_width(load.layout) * load.value_bytes
        cp = load.layout.cp
        if self._uses_flash(load):
            is_joined_again = self.qk_norm and not self.norms_in_float32
            query_copies = FLASH_QUERIES + (NORMED_QUERIES if is_joined_again else 0)
            attended = load.keys * KEY_AND_VALUE * read_keys
            rotated_and_output = tokens * (2 * queries + KEY_AND_VALUE * read_keys)
            # Gathered keys and values replace the plain values. The plain keys share the queries' tensor.
            saved = rotated_and_output + (attended - tokens * read_keys if load.shares_prompts else 0)
            if cp > 1:
                saved = tokens * SAVED_EXCHANGED_QUERIES * queries + attended
            # Keys and values get a gradient per query head, and those gradients are then summed.
            key_gradients = load.keys * KEY_AND_VALUE * (queries + read_keys)
            backward = tokens * FLASH_BACKWARD_QUERIES * queries + key_gradients
            # The attention to prompts has its own output and gradients, which are then added to the first.
            merged_forward = tokens * queries
            merged_backward = backward + tokens * (queries + KEY_AND_VALUE * read_keys)
        else:
            query_copies = PADDED_QUERIES
            repeats_keys = load.device.repeats_keys
            attended = (
                load.block_padding * load.keys * KEY_AND_VALUE * (queries if repeats_keys else read_keys)
            )
            saved_copies = SAVED_PADDED_QUERIES + (SAVED_KERNEL_COPIES if repeats_keys else 0)
            saved = tokens * saved_copies * queries + attended
            backward = 0
            scores = np.minimum(
                load.device.widened_elements, self.heads_per_rank(load.layout) * cp * tokens**2
            )
            merged_forward = TILE_COPIES * scores * FLOAT32
            totals = tokens * (queries + KEY_AND_VALUE * read_keys) * FLOAT32 / load.value_bytes
            merged_backward = merged_forward + totals
        attended = np.maximum(attended, load.merges_prompts * merged_forward)
        backward = np.maximum(backward, load.merges_prompts * merged_backward)
        before_qk_norm = queries + KEY_AND_VALUE * keys if self.qk_norm else 0
        softmax_sums = self.heads_per_rank(load.layout) * FLOAT32
        forward = tokens * (query_copies * queries + FORWARD_KEYS * keys) + attended
        if cp > 1:  # First come the exchanged queries, keys and values, and then two copies of the output.
            forward = forward + tokens * (queries + max(queries, KEY_AND_VALUE * read_keys))
        if self.norms_in_float32:
            normed = tokens * (queries + keys)
            widened = normed * FLOAT32 / load.value_bytes
            forward = np.maximum(forward, tokens * before_qk_norm + widened + normed)
            # By then, the gradients of the queries and keys have taken the place of what attention saved.
            backward = np.maximum(backward, FLOAT32_BACKWARD_COPIES * widened + normed)
            inverse_roots = (self.heads_per_rank(load.layout) + self.kv_heads_per_rank(load.layout)) * FLOAT32
            saved = saved + tokens * inverse_roots
        if self.gated:
            # The gate's sigmoid and its product with the output are saved. The projection is freed.
            forward = forward + tokens * 2 * queries
            saved = saved + tokens * (2 * queries - keys)
        return Memory(
            forward=forward,
            saved=saved + tokens * (before_qk_norm + softmax_sums),
            backward=backward,
        )

    def angle_bytes(self, load: Load) -> Numbers:
        return load.tokens * COSINE_AND_SINE * self.head_dim * load.value_bytes

    def shared_bytes(self, load: Load, response_tokens: Numbers, longest: int) -> dict[Hashable, Numbers]:
        """The bytes of a micro-batch's rotary angles and mask. Layers share a tensor if its key is equal."""
        shared: dict[Hashable, Numbers] = {("angles", self.rotary, self.head_dim): self.angle_bytes(load)}
        needs_mask = load.shares_prompts or (self.window is not None and self.window < longest)
        if needs_mask and not self._uses_flash(load):
            queries = response_tokens if load.shares_prompts else load.tokens * load.layout.cp
            entries = load.block_padding * queries * longest
            shared["mask", self.window] = entries * load.device.mask_copies * load.value_bytes
        return shared

    def prefill_bytes(self, load: Load, longest: Numbers, is_chunked: Numbers) -> Numbers:
        """What a prefill of the built-in engine adds to a plain pass."""
        is_masked = (is_chunked | (self.window is not None)) & (not self._uses_flash(load))
        mask = load.tokens * longest * (load.value_bytes + PREFILL_MASK_BYTES)
        return self.angle_bytes(load) + np.where(is_masked, mask, 0)

    def decode_bytes(self, load: Load, longest: int) -> Numbers:
        """What a decode step of the built-in engine adds to a plain pass: a mask, and copies of pages."""
        if not load.device.gathers_pages:
            return 0
        mask = load.tokens * longest
        gathered = np.minimum(mask, max(GATHERED_TOKENS, longest))
        return (mask + gathered * self.cache_width(load.layout)) * load.value_bytes

    def profile_key(self, layout: Layout) -> ProfileKey:
        """The window is left out, because the estimate derives its effect from the times without one."""
        key: ProfileKey = {
            "heads": self.heads_per_rank(layout),
            "kv_heads": self.kv_heads_per_rank(layout),
            "head_dim": self.head_dim,
            "rotary": self.rotary is not None,
            "qkv_bias": self.qkv_bias,
            "out_bias": self.out_bias,
            "qk_norm": self.qk_norm is not None,
        }
        if self.rotary and self.rotary.share < 1:
            key["rotated_share"] = self.rotary.share
        switches = {"pools_heads": self.pools_heads, "gated_attention": self.gated}
        return key | {name: True for name, is_on in switches.items() if is_on}

    @staticmethod
    def from_profile_key(key: ProfileKey) -> "Attention":
        return Attention(
            key["hidden"],
            key["heads"],
            key["kv_heads"],
            key["head_dim"],
            rotary=Rotary(share=key.get("rotated_share", 1.0)) if key["rotary"] else None,
            qkv_bias=key["qkv_bias"],
            out_bias=key["out_bias"],
            qk_norm=Norm(key["head_dim"], zero_centered="zero_centered" in key) if key["qk_norm"] else None,
            pools_heads="pools_heads" in key,
            gated="gated_attention" in key,
        )
