"""How vLLM divides its cache. The engine sizes the cache by this, and the planner prices it."""

import math
from typing import NamedTuple, Protocol

from real_hpc.core.limits import DELTA_CHUNK_TOKENS, VLLM_SPARE_PAGES, Paging
from real_hpc.models.spec import ModelShape
from real_hpc.parallel.layout import Layout

HELD_STATES = 2
"""A running response holds its present state, and the state at its last full page for the prefix cache."""
SPARE_STATES = 2
"""A response takes more states for one step, when it begins a page and when its prefill ends."""


class VllmPages(NamedTuple):
    """All three are counted in cached tokens."""

    page_tokens: int
    state_tokens: int
    """What a running response's recurrent states take of the cache."""
    spare_tokens: int
    """What vLLM gets beyond the plan's `cache_tokens`."""


class DrafterSize(Protocol):
    @property
    def cache_width(self) -> int: ...

    @property
    def kv_heads(self) -> int: ...


def cached_values(shape: ModelShape, layout: Layout, drafter: DrafterSize | None) -> int:
    """The values that one cached token takes on a rank of the fullest stage, with the drafter's part."""
    in_drafter = -(-drafter.cache_width // min(layout.tp, drafter.kv_heads)) if drafter else 0
    return shape.cache_width(layout) + in_drafter


def vllm_pages(
    shape: ModelShape, layout: Layout, paging: Paging, value_bytes: int, cached_bytes: int
) -> VllmPages:
    """`cached_bytes` is the size of one key or value, which is 1 in FP8.

    Recurrent states lie in the same pages as keys and values. So a page grows until one attention layer's
    part of it can hold one layer's state.
    """
    if not shape.is_recurrent:
        return VllmPages(paging.page_tokens, 0, VLLM_SPARE_PAGES * paging.page_tokens)
    attending = sum(layer.mixer in shape.attentions for layer in shape.layers)
    recurrent = shape.depth - attending
    token_bytes = shape.cache_width(layout) * cached_bytes / attending
    state_bytes = shape.state_bytes(layout, value_bytes) / recurrent
    page_tokens = DELTA_CHUNK_TOKENS * math.ceil(state_bytes / token_bytes / DELTA_CHUNK_TOKENS)
    state_pages = math.ceil(recurrent / attending)
    # One more page makes up for a `cache_tokens` that ends within a page.
    spare_pages = VLLM_SPARE_PAGES + SPARE_STATES * state_pages + 1
    return VllmPages(page_tokens, HELD_STATES * state_pages * page_tokens, spare_pages * page_tokens)
