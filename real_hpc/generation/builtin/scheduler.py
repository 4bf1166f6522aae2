"""Decides which responses decode and which pages they hold.

A waiting response starts as soon as there are pages for it. When no pages are free, the youngest
response pauses and gives up its pages, last page first and only as others need them. When it resumes,
it prefills the tokens that it lost. Decisions depend only on the sampled tokens and on the replies, so every
rank of a replica runs its own scheduler and all of them agree.

With tools, a response that stops is *parked* until its reply comes. Other responses may take its pages.
A response that goes on in a later request may leave its cache on the host, and then starts from that.

A pipeline keeps one batch per stage in flight. Each batch is a *lane*, and all lanes share the pool.
"""

import bisect
import itertools
from dataclasses import dataclass, field

import numpy as np

from real_hpc.core.limits import MOST_ROWS, Paging
from real_hpc.generation.builtin.work import (
    Copy,
    Decode,
    Prefill,
    Restore,
    Sequence,
    Span,
    Work,
    prefill_chunks,
)
from real_hpc.generation.host_caches import HostCaches
from real_hpc.generation.interface import LAST_REPLY, Output, Request, Turn
from real_hpc.generation.sampling import Sampling

# A response starts only if there are pages for all responses to run some more steps. Otherwise it would
# often pause at once and prefill again. Reserved pages are idle, so a short length limit looks ahead less.
LOOKAHEAD_STEPS = 16
LOOKAHEAD_SHARE_OF_LIMIT = 1 / 64
PARKED_STEPS = 32
"""For this many steps, a parked response's pages are not taken to start another. Most tools are quick."""


class PagePool:
    """Which pages of the KV cache are in use. A page is free once all its holders have released it."""

    def __init__(self, size: int) -> None:
        self._holders = [0] * size
        # The free pages are a stack, so that a large pool reuses the pages that it has already touched.
        self._free = list(reversed(range(size)))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._holders[page] += 1
        return pages

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)


@dataclass
class _Admissions:
    """The work that must run before newly admitted sequences can decode, in the order of the fields."""

    copies: list[Copy | Restore] = field(default_factory=list)
    leaders: dict[int, Span] = field(default_factory=dict)
    """For each group whose prompt is not cached yet, the sequence that prefills it."""
    copies_from_leaders: list[Copy | Restore] = field(default_factory=list)
    others: list[Span] = field(default_factory=list)


class Scheduler:
    def __init__(
        self,
        settings: Sampling,
        paging: Paging,
        pages: int,
        lanes: int = 1,
        lane_rows: int = MOST_ROWS,
        kept: HostCaches | None = None,
    ) -> None:
        """`pages` must hold the longest request at its full length."""
        self._settings = settings
        self._paging = paging
        self._pool = PagePool(pages)
        self._kept = kept or HostCaches(0, paging.page_tokens)
        self._lane_rows = lane_rows
        lookahead = min(LOOKAHEAD_STEPS, int(LOOKAHEAD_SHARE_OF_LIMIT * settings.max_new_tokens))
        self._lookahead = max(lookahead, paging.burst_steps)
        self._arrivals = itertools.count()
        self._sequences: dict[int, Sequence] = {}
        self._groups: dict[bytes, list[Sequence]] = {}
        self._outputs: list[Output] = []
        # These lists are sorted, oldest first.
        self._waiting: list[Sequence] = []
        self._running: list[list[Sequence]] = [[] for _ in range(lanes)]
        self._paused_with_pages: list[Sequence] = []
        self._parked: set[int] = set()
        self.is_listening = False
        self._steps = 0
        # This maps a response's number to the step at which it was parked, earliest first.
        self._parked_with_pages: dict[int, int] = {}

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not any(self._running)

    @property
    def awaits_replies(self) -> bool:
        return self.is_listening or bool(self._parked)

    @property
    def finished(self) -> bool:
        return self.is_idle and not self.awaits_replies

    def add(self, number: int, request: Request) -> None:
        sequence = Sequence(number, request, self._settings, next(self._arrivals))
        self._sequences[number] = sequence
        # Older weights may have filled a kept cache, so its sequence joins no group that would share it.
        if not self._kept.tokens_of(request.key):
            sequence.group = self._groups.setdefault(sequence.prompt_bytes, [])
        sequence.group.append(sequence)
        if sequence.remaining > 0:
            self._waiting.append(sequence)
        else:
            self._end(sequence)

    def abort(self, number: int) -> None:
        self._outputs = [output for output in self._outputs if output.number != number]
        if (sequence := self._sequences.pop(number, None)) is None:
            return
        sequence.is_aborted = True
        if any(sequence in lane for lane in self._running):
            return  # a burst may be writing to its pages, so it ends at its lane's next turn
        for sequences in (self._waiting, self._paused_with_pages):
            if sequence in sequences:
                sequences.remove(sequence)
        self._parked.discard(number)
        self._parked_with_pages.pop(number, None)
        self._end(sequence)

    def take_outputs(self) -> list[Output]:
        outputs = self._outputs
        self._outputs = []
        return outputs

    def forget_cache(self) -> None:
        """Each unfinished response will prefill its tokens again. Call this only with no work under way."""
        for running in self._running:
            self._end_aborted(running)
            self._waiting += running
            running.clear()
        self._waiting.sort()
        self._paused_with_pages.clear()
        self._parked_with_pages.clear()
        for sequence in self._sequences.values():
            self._truncate(sequence, 0)

    def schedule(self, lane: int) -> list[Work]:
        """A lane's work up to and including its next Decode, or nothing. Then call `record`."""
        running = self._running[lane]
        self._end_aborted(running)
        self._grow(running)
        new = self._admit(running)
        if not running:
            return []
        steps = min(self._paging.burst_steps, *(sequence.remaining for sequence in running))
        before: list[Work] = [
            *new.copies,
            *prefill_chunks(list(new.leaders.values()), self._paging.prefill_tokens),
            *new.copies_from_leaders,
            *prefill_chunks(new.others, self._paging.prefill_tokens),
        ]
        # Replies are short and come one by one, so a pass of their own would mostly read the weights.
        room = self._paging.prefill_tokens - self._paging.bucket(len(running))
        last = before[-1] if before and self._settings.takes_replies else None
        if isinstance(last, Prefill) and last.tokens <= room:
            return [*before[:-1], Decode(list(running), steps, last)]
        return [*before, Decode(list(running), steps)]

    def record(
        self,
        lane: int,
        tokens: list[list[int]],
        logprobs: list[list[float]],
        routes: list[np.ndarray] | None = None,
    ) -> None:
        """Records the result [sequences, steps] of the lane's Decode, and each sequence's missing routes."""
        running = self._running[lane]
        self._steps += len(tokens[0])
        still_running = []
        for row, (sequence, own_tokens, own_logprobs) in enumerate(zip(running, tokens, logprobs)):
            stopped = sequence.add_sampled(own_tokens, own_logprobs)
            if routes and sequence.next_routed is not None:
                sequence.add_routes(sequence.next_routed, routes[row])
            sequence.cached = len(sequence.tokens) - 1
            if stopped and self._settings.takes_replies and not sequence.is_aborted:
                self._park(sequence)
            elif stopped or not sequence.remaining:
                self._end(sequence, goes_on_later=not stopped)
            else:
                still_running.append(sequence)
        running[:] = still_running

    def reply(
        self, number: int, tokens: list[int], turn: Turn | None = None, request: Request | None = None
    ) -> None:
        """Takes the fields of a `Reply`."""
        self.is_listening &= number != LAST_REPLY.number
        if request:
            self.add(number, request)
        if number not in self._parked:  # it was aborted meanwhile
            return
        sequence = self._sequences[number]
        self._parked.remove(number)
        self._parked_with_pages.pop(number, None)
        sequence.add_reply(tokens, turn)
        if not tokens or sequence.remaining <= 0:
            self._end(sequence, goes_on_later=bool(tokens))
            return
        bisect.insort(self._waiting, sequence)
        if sequence.pages:
            bisect.insort(self._paused_with_pages, sequence)

    def _park(self, sequence: Sequence) -> None:
        self._parked.add(sequence.number)
        self._outputs.append(sequence.output(awaits_reply=True))
        self._truncate(sequence, self._paging.pages_for(sequence.cached))
        self._parked_with_pages[sequence.number] = self._steps

    def _end(self, sequence: Sequence, *, goes_on_later: bool = False) -> None:
        if sequence.is_aborted:
            self._kept.forget(sequence.key)
        elif goes_on_later and sequence.keeps_cache and sequence.cached >= sequence.prompt_length:
            self._kept.keep(sequence.key, sequence.cached, sequence.pages)
        self._truncate(sequence, 0)
        sequence.group.remove(sequence)
        if not sequence.group and self._groups.get(sequence.prompt_bytes) is sequence.group:
            del self._groups[sequence.prompt_bytes]
        if not sequence.is_aborted:
            del self._sequences[sequence.number]
            self._outputs.append(sequence.output(awaits_reply=False))

    def _end_aborted(self, running: list[Sequence]) -> None:
        for sequence in [each for each in running if each.is_aborted]:
            running.remove(sequence)
            self._end(sequence)

    def _pages_after(self, sequence: Sequence, steps: int) -> int:
        return self._paging.pages_for(len(sequence.tokens) - 1 + min(steps, sequence.remaining))

    def _pages_for_burst(self, sequence: Sequence) -> int:
        return self._pages_after(sequence, self._paging.burst_steps)

    def _pages_soon_needed(self, sequence: Sequence) -> int:
        return max(0, self._pages_after(sequence, self._lookahead) - len(sequence.pages))

    def _truncate(self, sequence: Sequence, pages: int) -> None:
        self._pool.release(sequence.pages[pages:])
        del sequence.pages[pages:]
        sequence.cached = min(sequence.cached, pages * self._paging.page_tokens)

    def _evict_page(self, for_sequence: Sequence) -> bool:
        """Takes one page from the youngest paused sequence, if it is younger than `for_sequence`."""
        paused = self._paused_with_pages
        if not paused or paused[-1].arrival <= for_sequence.arrival:
            return False
        self._truncate(paused[-1], len(paused[-1].pages) - 1)
        if not paused[-1].pages:
            paused.pop()
        return True

    def _evict_parked_page(self, least_steps: int = 0) -> bool:
        """Takes one page from the sequence that was parked first, if that was at least `least_steps` ago."""
        number = next(iter(self._parked_with_pages), None)
        if number is None or self._steps - self._parked_with_pages[number] < least_steps:
            return False
        sequence = self._sequences[number]
        self._truncate(sequence, len(sequence.pages) - 1)
        if not sequence.pages:
            del self._parked_with_pages[number]
        return True

    def _make_room(self, waiting: Sequence) -> bool:
        """Takes one page so that a waiting sequence can start."""
        # A sequence that is back from a tool was only just running, so it evicts as a running one does.
        is_back = bool(waiting.pages) and waiting.turn_start == len(waiting.tokens)
        if is_back or not any(self._running):
            return self._evict_page(waiting) or self._evict_parked_page()
        return self._evict_parked_page(PARKED_STEPS)

    def _grow(self, running: list[Sequence]) -> None:
        """Gives each running sequence the pages for another burst, pausing the youngest as needed."""
        index = 0
        while index < len(running):
            sequence = running[index]
            missing = self._pages_for_burst(sequence) - len(sequence.pages)
            if missing <= self._pool.free:
                if missing > 0:
                    sequence.pages += self._pool.take(missing)
                index += 1
            elif not (self._evict_page(sequence) or self._evict_parked_page()):
                youngest = running.pop()
                bisect.insort(self._waiting, youngest)
                bisect.insort(self._paused_with_pages, youngest)

    def _admit(self, running: list[Sequence]) -> _Admissions:
        """Starts waiting sequences in order, within this lane's share of the rows and of the free pages."""
        counts = [len(lane) for lane in self._running]
        new = _Admissions()
        most_rows = min(self._lane_rows, -(-(len(self._waiting) + sum(counts)) // len(counts)))
        if not self._waiting or len(running) >= most_rows:
            return new
        reserved = sum(self._pages_soon_needed(sequence) for lane in self._running for sequence in lane)
        # Lanes with no more rows than this one share the free pages equally.
        sharers = sum(count <= len(running) for count in counts)
        left_for_others = max(0, self._pool.free - reserved) * (sharers - 1) // sharers
        while self._waiting and len(running) < most_rows:
            sequence = self._waiting[0]
            donor = self._find_donor(sequence, new)
            shared_pages = sequence.prompt_length // self._paging.page_tokens
            held = len(sequence.pages) if donor is None else shared_pages
            missing = self._pages_after(sequence, self._lookahead) - held
            if missing <= self._pool.free - reserved - (left_for_others if running else 0):
                self._start(sequence, donor, new)
                bisect.insort(running, self._waiting.pop(0))
                reserved += self._pages_soon_needed(sequence)
            elif not self._make_room(sequence):
                break
        return new

    def _find_donor(self, sequence: Sequence, new: _Admissions) -> Sequence | None:
        """A sequence whose cached prompt this sequence can share. None if no donor is needed or found."""
        prompt = sequence.prompt_length - 1
        if sequence.cached >= prompt:
            return None
        if leader := new.leaders.get(id(sequence.group)):
            return leader.sequence
        return next((other for other in sequence.group if other.cached >= prompt), None)

    def _start(self, sequence: Sequence, donor: Sequence | None, new: _Admissions) -> None:
        if sequence.pages:
            self._paused_with_pages.remove(sequence)
        start = sequence.cached
        page_tokens = self._paging.page_tokens
        shared = sequence.prompt_length // page_tokens
        if donor is not None:
            self._truncate(sequence, 0)
            sequence.pages = self._pool.share(donor.pages[:shared])
            start = sequence.prompt_length - 1
        sequence.pages += self._pool.take(self._pages_for_burst(sequence) - len(sequence.pages))
        if kept_tokens := self._kept.tokens_of(sequence.key):
            new.copies.append(Restore(self._kept.take(sequence.key), list(sequence.pages)))
            start = kept_tokens
        elif donor is not None and start > shared * page_tokens:
            copies = new.copies_from_leaders if id(sequence.group) in new.leaders else new.copies
            copies.append(Copy(donor.pages[shared], sequence.pages[shared], start - shared * page_tokens))
        span = Span(sequence, range(start, len(sequence.tokens) - 1))
        if start < sequence.prompt_length - 1:
            new.leaders[id(sequence.group)] = span
        else:
            new.others.append(span)
