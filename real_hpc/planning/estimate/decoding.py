"""Predicts the generation scheduler's steps for a KV cache size. A test compares it with the scheduler."""

from typing import NamedTuple

import numpy as np

from real_hpc.core.lengths import Lengths
from real_hpc.core.limits import MOST_ROWS, Paging
from real_hpc.models.blocks.block import Numbers

# Both shares are fitted to the scheduler, on equal and on log-normal lengths.
DRAINING_SHARE = 0.45
"""Steps at the start and the end when an undersized cache is not full, as a share of the longest response."""
PREFILLED_AGAIN_SHARE = 0.3
"""Tokens that an undersized cache evicts and prefills again, per token sampled, if it starts empty."""


class DecodeLoad(NamedTuple):
    steps: Numbers
    """Decode steps per lane. A pipeline keeps one lane (a batch) per stage in flight."""
    rows: Numbers
    """The mean number of rows per step."""
    busy_rows: Numbers
    """The rows of the step that samples the mean token. It exceeds `rows` if the steps differ in size."""
    context: float
    """The mean number of tokens before the one that a row samples."""
    prefilled_again: Numbers


def decode_load(
    lengths: Lengths,
    prompts: Numbers,
    responses: Numbers,
    lanes: Numbers,
    paging: Paging,
    cache_tokens: Numbers,
    replicas: Numbers = 1,
    round_tokens: int | None = None,
    window: int | None = None,
    sharers: Numbers = 1,
    keeps_cache: bool = False,
) -> DecodeLoad:
    """The load of the slowest of some replicas, which each start `prompts` prompts per round.

    A replica has `responses` of each group, and `sharers` replicas have the whole group between them.
    With a `window`, the engine frees all but that many of a response's latest tokens.
    """
    mean = lengths.mean_response
    limit = lengths.max_response
    page = paging.page_tokens
    distribution = lengths.responses
    round_tokens = round_tokens or limit
    imbalance = distribution.imbalance(prompts, responses, replicas, round_tokens, sharers)
    started = prompts * responses * imbalance
    sampled = started * mean
    longest = distribution.longest(prompts * replicas / sharers, responses * sharers)
    longest = np.minimum(longest, round_tokens)
    resumptions, resumed_tokens = distribution.resumed_tokens(round_tokens)
    unfinished, unfinished_tokens = distribution.in_flight(round_tokens)
    # A long response takes part in more steps, so it weighs more in the mean.
    mean_generated = (mean + lengths.responses.variance / mean) / 2
    shared = lengths.mean_prompt // page * page
    beside_generated = lengths.mean_prompt - shared + shared / responses + page / 2
    held = beside_generated + mean_generated
    full_length = prompts * paging.pages_for_group(np.ceil(lengths.mean_prompt), responses, limit) * page
    fullest = unfinished_tokens.argmax()
    most_held = unfinished_tokens[fullest] + unfinished[fullest] * beside_generated
    if window is not None:
        # A window starts and ends within a page.
        held = np.minimum(held, window + page)
        full_length = np.minimum(full_length, prompts * responses * (window + page))
        most_held = np.minimum(most_held, unfinished.max() * (window + page))
    missing = np.maximum(0.0, 1 - cache_tokens / (full_length * (1 + resumptions)))
    tight = np.maximum(longest, (missing > 0) * (sampled * held / cache_tokens + DRAINING_SHARE * longest))
    # Cached tokens grow with the square of the lengths, so replicas differ more in those.
    room = np.minimum(1.0, cache_tokens / (started * imbalance * most_held))
    if round_tokens < limit:
        # Rounds keep the cache about equally full, so it may have room although `tight` says otherwise.
        tight = longest + (tight - longest) * np.minimum(1.0, 4 * (1 - room))
    # Among caches that seem large enough, the larger is safer.
    steps = np.maximum(tight, sampled / (lanes * MOST_ROWS)) * (1 + 1e-3 * missing)
    # Responses pause because the cache fills up, and a round that resumes many of them begins nearly full.
    growth = max(0.0, 1 - resumed_tokens / unfinished_tokens[fullest])
    prefilled_again = PREFILLED_AGAIN_SHARE * growth * sampled * np.minimum(1.0, 4 * (tight / longest - 1))
    # A new round prefills the unfinished responses again, except for what a kept cache had room for.
    lost = 1 - room if keeps_cache else 1.0
    prefilled_again += lost * prompts * (responses * resumed_tokens + resumptions * lengths.mean_prompt)
    rows = sampled / lanes / steps
    crowded = np.minimum(started * (unfinished**2).sum() / unfinished.sum(), cache_tokens / held)
    busy_rows = np.maximum(rows, np.minimum(crowded / lanes, MOST_ROWS))
    return DecodeLoad(steps, rows, busy_rows, lengths.mean_prompt + mean_generated, prefilled_again)
