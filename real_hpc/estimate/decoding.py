"""Predicts the generation scheduler's steps for a size of cache. A test compares it with the real one."""

from typing import NamedTuple

import numpy as np

from real_hpc.estimate.profile import Numbers
from real_hpc.limits import MOST_ROWS
from real_hpc.paging import Paging
from real_hpc.plans.workload import Lengths

# Both are fitted to the scheduler, on equal and on log-normal lengths.
DRAINING_SHARE = 0.45
"""Steps at the start and the end during which a tight cache is not full, as a share of the length limit."""
PREFILLED_AGAIN_SHARE = 0.3
"""Tokens that a tight cache loses to pauses, as a share of those sampled."""


class DecodeLoad(NamedTuple):
    steps: Numbers
    """Of each lane."""
    rows: Numbers
    """In the mean step."""
    context: float
    """Cached tokens that the mean row reads."""
    prefilled_again: Numbers


def decode_load(
    lengths: Lengths, prompts: Numbers, responses: int, lanes: Numbers, paging: Paging, cache_tokens: Numbers
) -> DecodeLoad:
    mean, limit, page = lengths.mean_response, lengths.max_response, paging.page_tokens
    sampled = prompts * responses * mean
    # Long responses are in more steps. Lengths spread as an exponential's do, unless they press on the limit.
    written = mean / 2 * (1 + (1 - mean / limit) ** 2)
    shared = lengths.mean_prompt // page * page
    held = lengths.mean_prompt - shared + shared / responses + written + page / 2
    full_length = prompts * paging.pages_for_group(np.ceil(lengths.mean_prompt), responses, limit) * page
    missing = np.maximum(0.0, 1 - cache_tokens / full_length)
    tight = np.maximum(limit, (missing > 0) * (sampled * held / cache_tokens + DRAINING_SHARE * limit))
    # Among caches that seem large enough, the larger is safer.
    steps = np.maximum(tight, sampled / (lanes * MOST_ROWS)) * (1 + 1e-3 * missing)
    prefilled_again = PREFILLED_AGAIN_SHARE * sampled * np.minimum(1.0, 4 * (tight / limit - 1))
    return DecodeLoad(steps, sampled / lanes / steps, lengths.mean_prompt + written, prefilled_again)
