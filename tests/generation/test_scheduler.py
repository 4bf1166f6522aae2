"""The generation scheduler, played on a cache that holds each token's history in place of its keys."""

import itertools
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.batching import ideal, log_normal_lengths, scheduled
from real_hpc.backend.traits import CUDA
from real_hpc.core.lengths import Lengths
from real_hpc.core.limits import Paging
from real_hpc.generation.builtin.scheduler import Scheduler
from real_hpc.generation.builtin.work import Copy, Decode, Prefill
from real_hpc.generation.interface import Request
from real_hpc.generation.sampling import Sampling
from real_hpc.planning.estimate.decoding import decode_load

STOP = 0


def next_token(history, key):
    return zlib.crc32(repr((history, key)).encode()) % 23


def unbatched(request, limit):
    tokens = request.response
    while len(tokens) < limit:
        tokens += (next_token(request.prompt + tokens, request.key),)
        if tokens[-1] == STOP:
            break
    return list(tokens[len(request.response) :])


def scheduler_of(requests, settings, paging, pages, lanes=1):
    scheduler = Scheduler(settings, paging, pages, lanes)
    for number, request in enumerate(requests):
        scheduler.add(number, request)
    return scheduler


class Player:
    """Does the work as a runner would, one pass per visit of a lane, and checks every slot that is read."""

    def __init__(self, paging, pages):
        self.page_tokens, self.slots = paging.page_tokens, [[None] * paging.page_tokens for _ in range(pages)]

    def run_token(self, sequence, history):
        page, offset = divmod(len(history) - 1, self.page_tokens)
        self.slots[sequence.pages[page]][offset] = history
        seen = [slot for page in sequence.pages for slot in self.slots[page]][: len(history)]
        assert seen == [history[: count + 1] for count in range(len(history))]

    def prefill(self, work):
        for sequence, positions in work.spans:
            for position in positions:
                self.run_token(sequence, tuple(sequence.tokens[: position + 1]))

    def passes(self, scheduler, lane):
        while True:
            work = scheduler.schedule(lane)
            for each in work:
                if isinstance(each, Copy):
                    self.slots[each.target][: each.tokens] = self.slots[each.source][: each.tokens]
                elif isinstance(each, Prefill):
                    self.prefill(each)
                    yield
                else:
                    self.prefill(each.prefill or Prefill([]))
                    histories = [tuple(sequence.tokens) for sequence in each.sequences]
                    for _ in range(each.steps):
                        for row, sequence in enumerate(each.sequences):
                            self.run_token(sequence, histories[row])
                            histories[row] += (next_token(histories[row], sequence.key),)
                        yield
                    tokens = [list(history[-each.steps :]) for history in histories]
                    scheduler.record(lane, tokens, tokens)
            if not work:
                yield

    def play(self, scheduler, lanes, on_tick=lambda tick: None, hear=None):
        visits, ended = [self.passes(scheduler, lane) for lane in range(lanes)], {}
        for tick in range(100_000):
            for number, tokens, _, awaits_reply, *_ in scheduler.take_outputs():
                if awaits_reply:
                    hear(number, tokens)
                else:
                    ended[number] = list(tokens)
            if scheduler.finished:
                return [ended[number] for number in sorted(ended)]
            on_tick(tick)
            next(visits[tick % lanes])
        raise AssertionError("the scheduler makes no progress")


TOKENS = st.lists(st.integers(1, 3), max_size=14).map(tuple)


@given(
    groups=st.lists(st.tuples(TOKENS, st.lists(TOKENS | st.just(()), min_size=1, max_size=4)), max_size=6),
    paging=st.builds(Paging, st.integers(1, 5), st.integers(1, 9), st.integers(1, 4), st.booleans()),
    limit=st.integers(1, 70),
    spare_pages=st.integers(0, 3) | st.integers(0, 80),
    lanes=st.integers(1, 3),
)
@pytest.mark.parametrize("lookahead", [0, 1])
def test_any_pool_gives_the_unbatched_tokens(groups, paging, limit, spare_pages, lanes, lookahead):
    pairs = [((9, *prompt), response[:limit]) for prompt, responses in groups for response in responses]
    requests = [Request(prompt, key, response) for key, (prompt, response) in enumerate(pairs)]
    pages = spare_pages + paging.pages_for_group(max((len(p) for p, _ in pairs), default=1), 1, limit)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("real_hpc.generation.builtin.scheduler.LOOKAHEAD_SHARE_OF_LIMIT", lookahead)
        scheduler = scheduler_of(requests, Sampling(limit, stop_tokens=(STOP,)), paging, pages, lanes)
    assert Player(paging, pages).play(scheduler, lanes) == [unbatched(each, limit) for each in requests]


def reply_to(response, limit):
    """Some turns get tokens, which may run past the limit as they do past a round's."""
    return [30] * (zlib.crc32(repr(list(response)).encode()) % 7) if len(response) < limit else []


@given(
    sizes=st.lists(st.tuples(st.integers(1, 14), st.integers(1, 4)), max_size=5),
    paging=st.builds(Paging, st.integers(1, 5), st.integers(1, 9), st.integers(1, 4), st.booleans()),
    spare_pages=st.integers(0, 3) | st.integers(0, 80),
    lanes=st.integers(1, 3),
    delays=st.lists(st.integers(0, 5) | st.integers(0, 200), min_size=1, max_size=5),
)
def test_replies_that_come_at_any_time_give_the_unbatched_tokens(sizes, paging, spare_pages, lanes, delays):
    prompts, limit = [(9,) * length for length, responses in sizes for _ in range(responses)], 70
    requests, expected = [Request(prompt, key) for key, prompt in enumerate(prompts)], []
    for request in requests:
        tokens = unbatched(request, limit)
        while tokens[-1] == STOP and (reply := reply_to(tokens, limit)):
            tokens += reply
            tokens += unbatched(Request(request.prompt, request.key, tuple(tokens)), limit)
        expected.append(tokens)
    heard, waits = {}, itertools.cycle(delays)

    def hear(number, response):
        heard[number] = [next(waits), reply_to(response, limit)]

    def on_tick(tick):
        for number, waiting in list(heard.items()):
            waiting[0] -= 1
            if waiting[0] < 0:
                scheduler.reply(number, heard.pop(number)[1])

    pages = spare_pages + paging.pages_for_group(14, 1, limit)
    scheduler = scheduler_of(
        requests, Sampling(limit, stop_tokens=(STOP,), takes_replies=True), paging, pages, lanes
    )
    assert Player(paging, pages).play(scheduler, lanes, on_tick, hear) == expected


def test_a_response_keeps_its_pages_during_a_quick_tool_and_gives_them_up_during_a_slow_one():
    paging = Paging(page_tokens=100, prefill_tokens=1000, burst_steps=1, pads_rows=False)
    requests = [Request((key + 1,) * 20, key) for key in range(3)]

    def after_steps(steps):
        scheduler = scheduler_of(requests, Sampling(70, stop_tokens=(STOP,), takes_replies=True), paging, 2)
        scheduler.schedule(0)
        scheduler.record(0, [[STOP], [7]], [[0], [0]])
        for _ in range(steps):
            running = [each.number for each in scheduler.schedule(0)[-1].sequences]
            scheduler.record(0, [[7]] * len(running), [[0]] * len(running))
        scheduler.reply(0, [5, 5])
        [decode] = scheduler.schedule(0)
        return running, decode.prefill and [span.positions for span in decode.prefill.spans]

    assert after_steps(3) == ([1], [range(20, 22)])
    assert after_steps(40) == ([1, 2], None)


@pytest.mark.parametrize("prompt, pages", [(512, 2 + 8), (600, 2 + 8), (100, 8)])
def test_a_group_prefills_its_prompt_once_and_shares_its_full_pages(prompt, pages):
    scheduler = scheduler_of(
        [Request((5,) * prompt, key) for key in range(8)], Sampling(50), CUDA.paging, pages
    )
    work = scheduler.schedule(0)
    assert sum(each.tokens for each in work if isinstance(each, Prefill)) == prompt - 1
    assert len(work[-1].sequences) == 8
    assert len({page for sequence in work[-1].sequences for page in sequence.pages}) == pages


def test_a_waiting_response_starts_when_another_ends_and_a_long_prompt_comes_in_chunks():
    paging = Paging(page_tokens=10, prefill_tokens=8, burst_steps=1, pads_rows=False)
    requests = [Request((key + 1,) * 21, key) for key in range(3)]
    scheduler = scheduler_of(requests, Sampling(5, stop_tokens=(STOP,)), paging, pages=6)
    *prefills, decode = scheduler.schedule(0)
    assert [each.tokens for each in prefills] == [8] * 5 and [each.number for each in decode.sequences] == [
        0,
        1,
    ]
    scheduler.record(0, [[STOP], [7]], [[0], [0]])
    assert [each.number for each in scheduler.schedule(0)[-1].sequences] == [1, 2]


def test_a_paused_response_prefills_only_the_pages_that_it_lost():
    paging = Paging(page_tokens=10, prefill_tokens=1000, burst_steps=1, pads_rows=False)
    scheduler = scheduler_of([Request((1,), 0), Request((2,), 1)], Sampling(100), paging, pages=18)
    spans = []
    while not scheduler.finished:
        for work in scheduler.schedule(0):
            if isinstance(work, Decode):
                scheduler.record(0, [[7]] * len(work.sequences), [[0]] * len(work.sequences))
            else:
                spans += [(span.sequence.number, span.positions) for span in work.spans]
    assert spans == [(1, range(80, 90))]


def test_a_tight_pool_stays_near_an_ideal_batcher_and_the_planner_knows_its_steps():
    uneven, equal = log_normal_lengths(24, 8, 3000, 16384, 0), np.full((24, 8), 2000)
    ours, best = scheduled(uneven, 200, 16384, 40_000, CUDA.paging), ideal(uneven, 200, 40_000)
    assert ours.prefilled > best.prefilled and best.steps > 1.5 * uneven.max()
    assert ours.steps <= 1.15 * best.steps and ours.tokens_read <= 1.15 * best.tokens_read
    for lengths, limit, cache_tokens in (
        (uneven, 16384, 40_000),
        (equal, 2000, 40_000),
        (equal, 2000, 10**6),
    ):
        load = decode_load(Lengths(200, lengths.mean(), 200, limit), 24, 8, 1, CUDA.paging, cache_tokens)
        assert load.steps == pytest.approx(
            scheduled(lengths, 200, limit, cache_tokens, CUDA.paging).steps, rel=0.2
        )
