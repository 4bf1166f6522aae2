"""The built-in engine: a replica's ranks run the scheduler's work, with one lane (batch) per stage."""

import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from real_hpc.backend.linear import packed_weights
from real_hpc.backend.traits import TRAITS
from real_hpc.core.limits import MOST_ROWS, Paging
from real_hpc.generation.builtin.runner import Burst, Runner
from real_hpc.generation.builtin.scheduler import Scheduler
from real_hpc.generation.builtin.work import Copy, Decode, Prefill, Restore, Work
from real_hpc.generation.host_caches import HostCaches
from real_hpc.generation.interface import Capacity, CollectReplies, Output, Reply, Request
from real_hpc.generation.replica_link import ReplicaLink
from real_hpc.generation.sampling import Sampling
from real_hpc.models.stage import Stage
from real_hpc.parallel.groups import ProcessGroups


class BuiltinEngine:
    """This engine reads the stage's own weights, and holds a cache on the device only while it has responses.

    A request waits for the responses under way to end if it has other settings, or is too long.
    """

    def __init__(
        self, stage: Stage, groups: ProcessGroups, capacity: Capacity, paging: Paging | None = None
    ) -> None:
        self._stage = stage
        self._groups = groups
        self._capacity = capacity
        self._paging = paging or TRAITS[stage.device.type].paging
        self._submitted: dict[int, tuple[Request, Sampling]] = {}
        self._decoding: _Decoding | None = None
        self._kept = HostCaches(capacity.kept_tokens, self._paging.page_tokens)

    @property
    def is_busy(self) -> bool:
        return bool(self._submitted or self._decoding)

    def submit(self, number: int, request: Request, settings: Sampling) -> None:
        self._submitted[number] = request, settings

    def listen(self, settings: Sampling, responses: int, longest_prompt: int) -> None:
        self._decoding = self._decoding_for(settings, responses, longest_prompt)
        self._decoding.scheduler.is_listening = True

    def abort(self, number: int) -> None:
        self._submitted.pop(number, None)
        if self._decoding:
            self._decoding.scheduler.abort(number)

    @torch.no_grad()
    def step(self, collect_replies: CollectReplies | None = None) -> list[Output]:
        if not self.is_busy:
            return []
        if self._decoding is None:
            self._decoding = self._new_decoding()
        decoding = self._decoding
        for number, (request, settings) in list(self._submitted.items()):
            if decoding.takes(request, settings):
                decoding.scheduler.add(number, request)
                del self._submitted[number]
        if not decoding.advance(self._stage, collect_replies):
            self._decoding = None
        return decoding.scheduler.take_outputs()

    @torch.no_grad()
    def sleep(self) -> None:
        if self._decoding:
            self._decoding.suspend()

    def update_weights(self, stage: Stage) -> None:
        self.sleep()
        self._stage = stage

    def close(self) -> None:
        self.sleep()

    def _new_decoding(self) -> "_Decoding":
        _, settings = next(iter(self._submitted.values()))
        prompts = [len(request.prompt) for request, own in self._submitted.values() if own == settings]
        return self._decoding_for(settings, len(prompts), max(prompts))

    def _decoding_for(self, settings: Sampling, responses: int, longest_prompt: int) -> "_Decoding":
        capacity = self._capacity._replace(
            rows=max(self._capacity.rows, responses),
            sequence_tokens=max(self._capacity.sequence_tokens, longest_prompt + settings.max_new_tokens),
        )
        return _Decoding(self._groups, settings, self._paging, capacity, self._kept)


@dataclass
class _Lane:
    number: int
    queue: deque[Work] = field(default_factory=deque)
    burst: Burst | None = None

    @property
    def is_between_bursts(self) -> bool:
        return not self.queue and (self.burst is None or self.burst.complete)


class _Decoding:
    """Responses that share their settings, a cache and their CUDA graphs."""

    def __init__(
        self, groups: ProcessGroups, settings: Sampling, paging: Paging, capacity: Capacity, kept: HostCaches
    ) -> None:
        self._groups = groups
        self._settings = settings
        self._paging = paging
        self._sequence_tokens = capacity.sequence_tokens
        self._reports_routes = capacity.reports_routes
        self._row_pages = paging.pages_for(capacity.sequence_tokens - 1)  # the last token is never cached
        self._pages = max(self._row_pages, paging.pages_for(capacity.cache_tokens))
        self._lane_rows = min(MOST_ROWS, -(-capacity.rows // groups.layout.pp))
        self.scheduler = Scheduler(settings, paging, self._pages, groups.layout.pp, self._lane_rows, kept)
        self._kept = kept
        self._visits: Iterator[bool] | None = None
        self._collect_replies: CollectReplies | None = None
        self._is_draining = False

    def takes(self, request: Request, settings: Sampling) -> bool:
        fits = len(request.prompt) + settings.max_new_tokens <= self._sequence_tokens
        return fits and settings == self._settings

    def advance(self, stage: Stage, collect_replies: CollectReplies | None) -> bool:
        """Visits one lane. Returns whether there is more to do."""
        self._collect_replies = collect_replies
        self._visits = self._visits or self._visits_with_cache(stage)
        return next(self._visits, False)

    def suspend(self) -> None:
        """Finishes the bursts under way, and frees the cache."""
        self._is_draining = True
        for _ in self._visits or ():
            pass
        self._is_draining = False
        self._visits = None
        self.scheduler.forget_cache()

    def _visits_with_cache(self, stage: Stage) -> Iterator[bool]:
        adapters = nullcontext() if self._settings.with_adapters else stage.without_adapters()
        with adapters, packed_weights(stage.matrices()):
            sizes = self._pages, self._row_pages, self._lane_rows
            runner = Runner(stage, self._settings, self._paging, *sizes, self._reports_routes)
            self._kept.memories = runner.cache.by_page
            yield from self._visit_lanes(stage, runner)
            self._kept.memories = ()

    def _visit_lanes(self, stage: Stage, runner: Runner) -> Iterator[bool]:
        """Each stage visits the lanes in turn, one forward pass per visit, a visit behind its predecessor.

        Sampled tokens go from the last stage to the first, and then down the pipeline. They are sent before
        the hidden states, because a stage must schedule with them to know how many hidden states will come.
        """
        scheduler = self.scheduler
        stages = self._groups.layout.pp
        link = ReplicaLink(self._groups, stage.device)
        lanes = [_Lane(number) for number in range(stages)]
        # Each visit sends the next stage these two results of the previous visit.
        sampled = None
        hidden = None
        for lane in itertools.cycle(lanes):
            burst = None if stage.last else lane.burst
            sampled_size = None if burst is None else (len(burst.tokens), 2)
            received = link.send_and_receive(sampled, sampled_size, torch.float64)
            if burst is not None and received is not None:
                burst.advance(received)
            replies = self._shared_replies(link, lane)
            is_drained = self._is_draining and not any(each.queue or each.burst for each in lanes)
            if scheduler.finished or is_drained:
                return
            for reply in replies:
                scheduler.reply(*reply)
            sampled = received if self._groups.place.pp < stages - 2 else None
            if lane.burst is not None and lane.burst.complete:
                scheduler.record(lane.number, *runner.result(lane.burst))
                lane.burst = None
            yield True  # This comes before the pass, so that a tool can start while the pass runs.

            work = self._next_pass(lane, runner)
            rows = 0
            if work is not None:
                rows = work.tokens if isinstance(work, Prefill) else work.next_rows
            size = (rows, stage.shape.hidden) if rows and not stage.first else None
            hidden = link.send_and_receive(hidden, size, stage.dtype)
            if isinstance(work, Prefill):
                hidden = runner.prefill(work, hidden)
            elif work is not None:
                hidden = runner.decode(work, hidden)
                if stage.last:
                    work.advance(hidden)
                    sampled = hidden if stages > 1 else None
            if stage.last:
                hidden = None

    def _shared_replies(self, link: ReplicaLink, lane: _Lane) -> list[Reply]:
        if not self._settings.takes_replies:
            return []
        collect = self._collect_replies
        # Sharing waits for the device, so replies are shared only at a burst's end, which waits anyway.
        if collect and self.scheduler.awaits_replies and lane.is_between_bursts and not self._is_draining:
            return link.share_replies(lambda: collect(self.scheduler.is_idle))
        return link.share_replies(None)

    def _next_pass(self, lane: _Lane, runner: Runner) -> Prefill | Burst | None:
        if lane.burst is not None:
            return lane.burst
        if not lane.queue and not self._is_draining:
            lane.queue.extend(self.scheduler.schedule(lane.number))
        while lane.queue:
            match work := lane.queue.popleft():
                case Copy():
                    runner.copy(work)
                case Restore():
                    self._kept.restore(*work)
                case Prefill():
                    return work
                case Decode():
                    lane.burst = runner.start(work)
        return lane.burst
