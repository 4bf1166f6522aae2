"""Speculative decoding as the planner sees it."""

from typing import NamedTuple

from real_hpc.models.spec import ModelShape
from real_hpc.parallel.layout import ONE_RANK
from real_hpc.planning.plans.expert_load import touched_elements

ASSUMED_VOCAB = 32_000
"""The assumed drafter's head covers only this many of the most frequent tokens."""


class Drafts(NamedTuple):
    tokens: int
    """The tokens that are drafted for each response in a decode step."""
    accepted: float
    """The tokens that a response gains in a decode step, from 1 to `tokens` + 1."""
    parameters: int = 0
    layers: int = 0
    cache_width: int = 0
    kv_heads: int = 1
    """The drafter's size, as in `Inputs.drafter`. N-gram drafts have none."""
    is_assumed: bool = False
    """Whether the size is that of `assumed_drafts`, and not of a drafter that the user named."""


def assumed_drafts(actor: ModelShape, tokens: int, accepted: float) -> Drafts:
    """Drafts from a drafter like EAGLE-3's: one of the actor's layers, an input projection and a head."""
    layer = actor.layers[-1]
    # The projection joins the actor's hidden states from three depths.
    ends = actor.hidden * (3 * actor.hidden + min(actor.vocab, ASSUMED_VOCAB))
    # The drafter is dense, so of a layer with experts it has what one token uses.
    parameters = round(touched_elements(layer, 1)) + ends
    attention = actor.attentions[-1]
    cache = attention.cache_width(ONE_RANK), attention.kv_heads
    return Drafts(tokens, accepted, parameters, 1, *cache, is_assumed=True)
