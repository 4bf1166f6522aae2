"""Sizes that the engine stays within, and that the memory estimate relies on."""

from dataclasses import dataclass
from typing import Any

BUCKET_BYTES = 2**26
"""The largest piece in which weights are sent, loaded or saved."""
CLASSIFIER_TOKENS = 4096
"""The most tokens in one batch of a classifier reward."""
MOST_ROWS = 2048
"""The most responses in one decode step."""
SAMPLED_ROWS = 128
"""The most responses whose logits exist at once during sampling."""
GROUPED_MATMUL_BYTES = 16
"""torch's grouped matmul needs both sides of an expert's matrices to be multiples of this."""
GATHERED_TOKENS = 2**16
"""The most cached tokens that attention copies out of their pages at once, unless one response has more."""
KEPT_CHUNK_TOKENS = 256
"""A cache that is kept on the host takes whole chunks of this many tokens."""
KEPT_SLAB_CHUNKS = 32
"""The host allocates at most this many chunks at once, and more than half as many. Under one is wasted."""
DELTA_CHUNK_TOKENS = 64
"""A delta net passes its state from one chunk of this many tokens to the next."""
DELTA_RUN_CHUNKS = 32
"""In plain torch, a delta net holds the intermediate results of this many chunks at once."""
VLLM_SPARE_PAGES = 3
"""vLLM keeps one page of its cache empty, and reserves room for the token after each sampled token."""


def most_copied_keys(tokens: Any) -> Any:
    """How many keys of shared prompts attention may copy. With more, it reads each prompt where it lies."""
    return 4096 + tokens // 8


@dataclass(frozen=True)
class Paging:
    page_tokens: int
    prefill_tokens: int
    """New tokens in one prefill chunk."""
    burst_steps: int
    """Decode steps between two reads of the sampled tokens. Each read makes the host wait for the device."""
    pads_rows: bool

    def pages_for(self, tokens: Any) -> Any:
        return -(-tokens // self.page_tokens)

    def pages_for_group(self, prompt: Any, responses: int, response: Any) -> Any:
        """Pages that a prompt and its finished responses fill. A response's last token is never cached."""
        shared = prompt // self.page_tokens
        return shared + responses * (self.pages_for(prompt + response - 1) - shared)

    def bucket(self, rows: int) -> int:
        """The padded batch size for decoding `rows` responses. Each size costs one CUDA graph capture.

        Up to about 128 rows, a GPU's time goes to reading the weights, so padding is nearly free.
        """
        if not self.pads_rows:
            return rows
        power = 1 << (rows - 1).bit_length()
        return power if rows <= 128 else rows + -rows % (power // 8)
