"""The sizes of generation's pages and batches. The generator and the planner both use them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Paging:
    page_tokens: int
    prefill_tokens: int
    """New tokens in one prefill chunk."""
    burst_steps: int
    """Decode steps between two looks at the sampled tokens. Each look makes the host wait for the device."""
    pads_rows: bool

    def pages_for(self, tokens: Any) -> Any:
        return -(-tokens // self.page_tokens)

    def pages_for_group(self, prompt: Any, responses: int, response: Any) -> Any:
        """The pages of a prompt's finished responses. The last token of a response is never cached."""
        shared = prompt // self.page_tokens
        return shared + responses * (self.pages_for(prompt + response - 1) - shared)

    def bucket(self, rows: int) -> int:
        """The rows of the step that decodes `rows` responses. Each bucket costs one graph capture.

        Up to about 128 rows a GPU's time goes to reading the weights, so padding is nearly free.
        """
        if not self.pads_rows:
            return rows
        power = 1 << (rows - 1).bit_length()
        return power if rows <= 128 else rows + -rows % (power // 8)
