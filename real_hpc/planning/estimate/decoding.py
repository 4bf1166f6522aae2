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
    evicted: Numbers
    """The tokens that a full cache gives up within a round."""
    dropped: Numbers
    """The tokens of interrupted responses whose caches are not kept."""
    restored: Numbers
    """The tokens that go to the host at a round's end, and come back in the next round."""
    room: Numbers
    """The share of a round's tokens that the device's cache holds when they are most."""

    @property
    def prefilled_again(self) -> Numbers:
        return self.evicted + self.dropped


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
    kept_tokens: Numbers = 0,
    state_tokens: int = 0,
) -> DecodeLoad:
    """The load of the slowest of some replicas, which each start `prompts` prompts per round.

    A replica has `responses` of each group, and `sharers` replicas have the whole group between them.
    With a `window`, the engine frees all but that many of a response's latest tokens.
    The host has room for `kept_tokens` of the interrupted responses' caches.
    A running response's recurrent states take as much of the cache as `state_tokens`.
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
    # Cached tokens grow with the square of the lengths, so replicas differ more in those.
    interrupted = started * imbalance * lengths.kept_tokens(round_tokens)
    kept = np.minimum(1.0, kept_tokens / np.maximum(1.0, interrupted))
    # A restored response has its own copy of the prompt's pages.
    unshared = kept * shared * (1 - 1 / responses)
    later_share = distribution.expected(lambda length: np.maximum(0, length - round_tokens)) / mean
    beside_generated = lengths.mean_prompt - shared + shared / responses + later_share * unshared + page / 2
    beside_generated = beside_generated + state_tokens
    held = beside_generated + mean_generated
    full_length = prompts * paging.pages_for_group(np.ceil(lengths.mean_prompt), responses, limit) * page
    full_length = full_length + prompts * responses * state_tokens
    fullest = unfinished_tokens.argmax()
    most_held = unfinished_tokens[fullest] + unfinished[fullest] * beside_generated
    if window is not None:
        # A window starts and ends within a page.
        held = np.minimum(held, window + page)
        full_length = np.minimum(full_length, prompts * responses * (window + page))
        most_held = np.minimum(most_held, unfinished.max() * (window + page))
    everything = full_length * (1 + resumptions) + prompts * responses * resumptions * unshared
    missing = np.maximum(0.0, 1 - cache_tokens / everything)
    tight = np.maximum(longest, (missing > 0) * (sampled * held / cache_tokens + DRAINING_SHARE * longest))
    room = np.minimum(1.0, cache_tokens / (started * imbalance * most_held))
    if round_tokens < limit:
        # Rounds keep the cache about equally full, so it may have room although `tight` says otherwise.
        tight = longest + (tight - longest) * np.minimum(1.0, 4 * (1 - room))
    # Among caches that seem large enough, the larger is safer.
    steps = np.maximum(tight, sampled / (lanes * MOST_ROWS)) * (1 + 1e-3 * missing)
    # Among rooms on the host that seem large enough, the larger is safer.
    steps = steps * (1 + 1e-4 * kept * interrupted / np.maximum(1.0, interrupted + kept_tokens))
    # Responses pause because the cache fills up. New ones fill it, since resumed ones end about as they grow.
    growing = (1 - later_share) * sampled
    evicted = PREFILLED_AGAIN_SHARE * growing * np.minimum(1.0, 4 * (tight / longest - 1))
    dropped = (1 - kept) * prompts * (responses * resumed_tokens + resumptions * lengths.mean_prompt)
    restored = kept * started * (resumed_tokens + resumptions * lengths.mean_prompt)
    rows = sampled / lanes / steps
    crowded = np.minimum(started * (unfinished**2).sum() / unfinished.sum(), cache_tokens / held)
    busy_rows = np.maximum(rows, np.minimum(crowded / lanes, MOST_ROWS))
    context = lengths.mean_prompt + mean_generated
    return DecodeLoad(steps, rows, busy_rows, context, evicted, dropped, restored, room)
