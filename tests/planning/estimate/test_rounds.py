"""The estimate of rounds and of single responses, against the real scheduler and drawn lengths."""

import numpy as np
import pytest

from real_hpc.core.lengths import Distribution, Lengths
from real_hpc.core.limits import Paging
from real_hpc.generation.builtin.pages import PagePool
from real_hpc.generation.builtin.scheduler import Scheduler
from real_hpc.generation.builtin.work import Decode, Prefill
from real_hpc.generation.interface import Request
from real_hpc.generation.sampling import Sampling
from real_hpc.planning.estimate.decoding import decode_load

LENGTHS = Lengths(20, 300, 20, 1600)
PAGING = Paging(page_tokens=4, prefill_tokens=1024, burst_steps=4, pads_rows=False)
STARTED = 64
WARM_UP = 6
ROUNDS = 12


def scheduled_rounds(round_tokens, cache_tokens, keeps_cache):
    """The mean round's decode steps, and the tokens that it prefills beyond its new prompts."""
    random = np.random.RandomState(0)
    pool = PagePool(cache_tokens // PAGING.page_tokens, PAGING.page_tokens)
    ends, done, counts = [], [], []
    for _ in range(ROUNDS):
        ends += [LENGTHS.responses.draw(random, 1)[0] for _ in range(STARTED)]
        done += [0] * STARTED
        scheduler = Scheduler(Sampling(LENGTHS.max_response), PAGING, pool)
        unfinished = [key for key, end in enumerate(ends) if done[key] < end]
        for key in sorted(unfinished, key=lambda key: key not in pool.kept):
            most = min(ends[key], done[key] + round_tokens)
            goes_on = keeps_cache and most < ends[key]
            scheduler.add(key, Request((key,) * 20, key, (1,) * done[key], most, keeps_cache=goes_on))
            done[key] = most
        steps, prefilled = 0, -19 * STARTED
        while not scheduler.finished:
            for work in scheduler.schedule(0):
                if isinstance(work, Prefill):
                    prefilled += work.tokens
                elif isinstance(work, Decode):
                    steps += work.steps
                    tokens = [[1] * work.steps] * len(work.sequences)
                    scheduler.record(0, tokens, tokens)
        counts.append((steps, prefilled))
    return np.mean(counts[WARM_UP:], axis=0)


@pytest.mark.parametrize("keeps_cache", [False, True])
@pytest.mark.parametrize("round_tokens, cache_tokens", [(200, 40_000), (200, 14_000), (600, 6000)])
def test_rounds_take_the_schedulers_steps_and_prefills(round_tokens, cache_tokens, keeps_cache):
    steps, prefilled = scheduled_rounds(round_tokens, cache_tokens, keeps_cache)
    load = decode_load(
        LENGTHS, STARTED, 1, 1, PAGING, cache_tokens, round_tokens=round_tokens, keeps_cache=keeps_cache
    )
    assert (load.steps, load.prefilled_again) == pytest.approx((steps, prefilled), rel=0.2)


@pytest.mark.parametrize("replicas", [4, 8, 12, 32])
def test_the_busiest_replica_of_single_responses_is_that_of_drawn_lengths(replicas):
    distribution, random = Distribution(3000, 16384), np.random.RandomState(0)
    batches = np.array([distribution.draw(random, 8) for _ in range(100 * 48)]).reshape(100, -1, replicas)
    tokens = batches.sum(1)
    prompts = min(48, 48 * 8 // replicas)
    responses = 48 * 8 / replicas / prompts
    singly = distribution.imbalance(prompts, responses, replicas, sharers=min(replicas, 8))
    assert singly == pytest.approx((tokens.max(1) / tokens.mean(1)).mean(), rel=0.05)
    assert singly < distribution.imbalance(48 / replicas, 8, replicas)
