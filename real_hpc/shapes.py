"""The numbers and switches that define a transformer."""

from dataclasses import dataclass
from typing import Literal

# "lm" gives a log-probability a response token, "value" a number a response token,
# and "score" a number a response.
Head = Literal["lm", "value", "score"]


@dataclass(frozen=True)
class Rotary:
    theta: float
    kind: str = "default"
    settings: tuple[tuple[str, float], ...] = ()
    """The scaling's own numbers, under their Hugging Face names."""


@dataclass(frozen=True)
class ModelShape:
    family: str
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_positions: int
    head: Head = "lm"
    tied: bool = False
    rotary: Rotary | None = Rotary(10000.0)
    """None stands for learned position embeddings."""
    layer_norm: bool = False
    """LayerNorm with a bias, in place of RMSNorm."""
    norm_eps: float = 1e-6
    activation: str = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: tuple[int | None, ...] = ()
    """Each layer's sliding window; empty when no layer has one."""
    score_skips_token: int | None = None
    """Transformers reads a score at the last token that is not the pad token, and so do we."""

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def why_not(self, tp: int, pp: int) -> str | None:
        """Why the model cannot be split this way, or None if it can."""
        sizes = {"KV heads": self.kv_heads, "attention heads": self.heads, "MLP columns": self.ffn}
        for what, size in sizes.items():
            if size % tp:
                return f"tp={tp} does not divide the model's {size} {what}"
        if (tp - 1) * -(-self.vocab // tp) >= self.vocab:
            return f"tp={tp} leaves a rank with none of the model's {self.vocab} tokens"
        if pp > self.layers:
            return f"pp={pp} is more than the model's {self.layers} layers"
        return None


@dataclass(frozen=True)
class ExternalModel:
    """A reward that runs whole on each rank: a Transformers classifier, or Python functions alone."""

    parameters: int = 0
    hidden: int = 0
    max_tokens: int = 0

    def why_not(self, tp: int, pp: int) -> str | None:
        return None if tp == pp == 1 else "a classifier or function reward is data-parallel only (tp=1, pp=1)"


# Limits that the engine keeps to and the memory estimate counts on.
CLASSIFIER_TOKENS = 4096
BUCKET_BYTES = 2**26
FLASH_HEAD_MULTIPLE = 8
"""The flash kernel's head sizes are multiples of this. Others are padded."""


def flash_takes(head_dim: int, dtype_bytes: int) -> bool:
    return dtype_bytes == 2 and head_dim <= 256


def block_rows(width: int, *, on_cpu: bool) -> int:
    """How many rows of a large matrix are widened to float32 at once. A CPU's cache holds its block."""
    return max(1, (2**17 if on_cpu else 2**24) // width)


def logit_rows(vocab: int, *, on_cpu: bool) -> int:
    """How many rows of logits exist at once. With fewer, a GPU would wait on the head's float32 gradient."""
    return max(1, (2**26 if on_cpu else 2**27) // vocab)
