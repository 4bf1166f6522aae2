"""The generator: one replica's ranks run the scheduler's work, with one lane (batch) per pipeline stage."""

import itertools
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from real_hpc.backend.linear import packed_weights
from real_hpc.backend.traits import TRAITS
from real_hpc.engine.groups import Groups
from real_hpc.generation.interface import Completion, Interlocutor, Reply, Request
from real_hpc.generation.pipeline_link import PipelineLink
from real_hpc.generation.runner import Burst, Runner
from real_hpc.generation.sampling import Sampling
from real_hpc.generation.scheduler import Scheduler
from real_hpc.generation.work import Copy, Decode, Prefill, Work
from real_hpc.limits import MOST_ROWS
from real_hpc.models.stage import Stage
from real_hpc.paging import Paging


@dataclass
class _Lane:
    number: int
    queue: deque[Work] = field(default_factory=deque)
    burst: Burst | None = None

    @property
    def is_between_bursts(self) -> bool:
        return not self.queue and (self.burst is None or self.burst.complete)


class PagedGenerator:
    def __init__(self, stage: Stage, groups: Groups, cache_tokens: int, paging: Paging | None = None) -> None:
        self._stage, self._groups, self._cache_tokens = stage, groups, cache_tokens
        self._paging = paging or TRAITS[stage.device.type].paging

    @torch.no_grad()
    def generate(
        self, requests: Sequence[Request], settings: Sampling, interlocutor: Interlocutor | None = None
    ) -> list[Completion]:
        if not requests:
            return []
        paging, limit, lanes = self._paging, settings.max_new_tokens, self._groups.layout.pp
        groups = Counter(request.prompt for request in requests)
        row_pages = paging.pages_for_group(max(map(len, groups)), 1, limit)
        # A group that is split between two lanes may cache its prompt in both.
        useful = sum(paging.pages_for_group(len(prompt), size, limit) for prompt, size in groups.items())
        useful += (lanes - 1) * (max(map(len, groups)) // paging.page_tokens)
        pages = max(row_pages, min(useful, paging.pages_for(self._cache_tokens)))
        scheduler = Scheduler(
            requests, settings, paging, pages, lanes, interlocutor.hear if interlocutor else None
        )
        most_rows = min(MOST_ROWS, -(-len(requests) // lanes))
        with packed_weights(self._stage.matrices()):
            runner = Runner(self._stage, settings, paging, pages, row_pages, most_rows)
            self._run_lanes(scheduler, runner, interlocutor)
        return scheduler.completions()

    def _run_lanes(self, scheduler: Scheduler, runner: Runner, interlocutor: Interlocutor | None) -> None:
        """Each stage visits the lanes in turn, one forward pass per visit, a visit behind its predecessor.

        Sampled tokens go from the last stage to the first, and then down the pipeline. They are sent before
        the hidden states, because a stage must schedule with them to know how many hidden states will come.
        """
        stage, stages = self._stage, self._groups.layout.pp
        link = PipelineLink(self._groups, stage.device)

        def collect() -> list[Reply]:
            return interlocutor.replies(wait=scheduler.is_idle) if interlocutor else []

        sampled = hidden = None  # for the next stage, from the previous visit
        for lane in itertools.cycle([_Lane(number) for number in range(stages)]):
            burst = None if stage.last else lane.burst
            sampled_size = None if burst is None else (len(burst.tokens), 2)
            received = link.send_and_receive(sampled, sampled_size, torch.float64)
            if burst is not None and received is not None:
                burst.advance(received)
            # Sharing waits for the device, so it is done only where a burst's end does that anyway.
            are_due = scheduler.awaits_replies and lane.is_between_bursts
            replies = link.share_replies(collect if are_due else None) if interlocutor else []
            if scheduler.finished:
                return
            for reply in replies:
                scheduler.reply(*reply)
            sampled = received if self._groups.place.pp < stages - 2 else None

            work = self._next_pass(lane, scheduler, runner)
            rows = 0 if work is None else work.tokens if isinstance(work, Prefill) else work.next_rows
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

    @staticmethod
    def _next_pass(lane: _Lane, scheduler: Scheduler, runner: Runner) -> Prefill | Burst | None:
        if lane.burst is not None:
            if not lane.burst.complete:
                return lane.burst
            scheduler.record(lane.number, *lane.burst.result())
            lane.burst = None
        if not lane.queue:
            lane.queue.extend(scheduler.schedule(lane.number))
        while lane.queue:
            match work := lane.queue.popleft():
                case Copy():
                    runner.cache.copy(work)
                case Prefill():
                    return work
                case Decode():
                    lane.burst = runner.start(work)
        return lane.burst
