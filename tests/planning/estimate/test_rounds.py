"""The estimate of rounds and of single responses, against the real scheduler and drawn lengths."""

import numpy as np
import pytest
import torch

from real_hpc.core.lengths import Distribution, Lengths
from real_hpc.core.limits import Paging
from real_hpc.generation.builtin.scheduler import Scheduler
from real_hpc.generation.builtin.work import Decode, Prefill, Restore
from real_hpc.generation.host_caches import HostCaches
from real_hpc.generation.interface import Request
from real_hpc.generation.sampling import Sampling
from real_hpc.planning.estimate.decoding import decode_load

LENGTHS = Lengths(20, 300, 20, 1600)
PAGING = Paging(page_tokens=4, prefill_tokens=1024, burst_steps=4, pads_rows=False)
STARTED = 64
WARM_UP = 8
ROUNDS = 16


def scheduled_rounds(round_tokens, cache_tokens, kept_tokens):
    """The mean round's decode steps, the tokens that it prefills beyond its new prompts, and restores."""
    random = np.random.RandomState(0)
    pages = cache_tokens // PAGING.page_tokens
    kept = HostCaches(kept_tokens, PAGING.page_tokens)
    kept.memories = [torch.zeros(pages, 1, dtype=torch.uint8)]
    ends, done, counts = [], [], []
    for _ in range(ROUNDS):
        ends += [LENGTHS.responses.draw(random, 1)[0] for _ in range(STARTED)]
        done += [0] * STARTED
        scheduler = Scheduler(Sampling(LENGTHS.max_response), PAGING, pages, kept=kept)
        for key in [key for key, end in enumerate(ends) if done[key] < end]:
            most = min(ends[key], done[key] + round_tokens)
            scheduler.add(
                key, Request((key,) * 20, key, (1,) * done[key], most, keeps_cache=most < ends[key])
            )
            done[key] = most
        steps, prefilled, restored = 0, -19 * STARTED, 0
        while not scheduler.finished:
            for work in scheduler.schedule(0):
                if isinstance(work, Prefill):
                    prefilled += work.tokens
                elif isinstance(work, Restore):
                    restored += work.kept.tokens
                elif isinstance(work, Decode):
                    steps += work.steps
                    tokens = [[1] * work.steps] * len(work.sequences)
                    scheduler.record(0, tokens, tokens)
        counts.append((steps, prefilled, restored))
    return np.mean(counts[WARM_UP:], axis=0)


@pytest.mark.parametrize(
    "round_tokens, cache_tokens, kept_tokens",
    [
        *((*sizes, kept) for sizes in [(200, 40_000), (200, 14_000), (600, 6000)] for kept in (0, 10**6)),
        (200, 14_000, 15_000),
    ],
)
def test_rounds_take_the_schedulers_steps_prefills_and_copies(round_tokens, cache_tokens, kept_tokens):
    steps, prefilled, restored = scheduled_rounds(round_tokens, cache_tokens, kept_tokens)
    load = decode_load(
        LENGTHS, STARTED, 1, 1, PAGING, cache_tokens, round_tokens=round_tokens, kept_tokens=kept_tokens
    )
    assert (load.steps, load.restored) == pytest.approx((steps, restored), rel=0.2)
    # What is prefilled is the remainder of what is resumed, so its error is a share of the whole.
    assert load.prefilled_again == pytest.approx(prefilled, abs=0.2 * (prefilled + restored))
    assert bool(load.prefilled_again) == bool(prefilled)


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
