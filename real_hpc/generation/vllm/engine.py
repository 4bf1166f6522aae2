"""The rank's side of the vLLM engine. It keeps each response's tokens, and decides where turns end."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from real_hpc.backend.device import check_fp8_runs_on
from real_hpc.backend.signed_store import StoreAddress
from real_hpc.backend.traits import TRAITS
from real_hpc.core.config import Fp8Settings
from real_hpc.core.errors import UserError
from real_hpc.core.limits import MOST_ROWS
from real_hpc.generation.interface import (
    LAST_REPLY,
    Capacity,
    CollectReplies,
    Output,
    Request,
    Response,
    Turn,
)
from real_hpc.generation.replica_link import ReplicaLink
from real_hpc.generation.sampling import Sampling
from real_hpc.generation.vllm.drafters import Drafter, drafter_config, drafter_files
from real_hpc.generation.vllm.messages import Done, Drafts, Progress, Routes, Sleep, Start, Step, Submission
from real_hpc.generation.vllm.process import Child
from real_hpc.generation.vllm.support import LORA_RANKS, model_config, most_positions
from real_hpc.generation.vllm.weights import send_weights
from real_hpc.models.spec import ModelShape
from real_hpc.models.stage import Stage
from real_hpc.models.tensor_names import linear_modules
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.planning.plans.vllm_pages import cached_values, vllm_pages


class Placement(NamedTuple):
    """Where a replica's children run, and how they find each other."""

    python: str
    store: StoreAddress | None = None
    """Needed if the replica has several ranks. No other replica may have its key."""
    address: str | None = None
    """This node's address, if the replica spans nodes."""


@dataclass(frozen=True)
class Speedups(Fp8Settings):
    """The settings under `generation` that only vLLM has."""

    drafter: Drafter | None = None
    draft_tokens: int = 0
    quantization: str | None = None
    cache_dtype: str | None = None


NO_SPEEDUPS = Speedups()


def _drafts(speedups: Speedups, sequence_tokens: int) -> Drafts | None:
    if (drafter := speedups.drafter) is None:
        return None
    files = [str(path) for path in drafter_files(drafter.folder)] if drafter.folder else []
    return Drafts(drafter.method, speedups.draft_tokens, drafter_config(drafter, sequence_tokens), files)


def _seed(key: int) -> int:
    return key % 2**63  # vLLM takes -1 for no seed


class VllmEngine:
    """The engine starts without weights. All ranks of a replica create it together, on a lasting thread."""

    def __init__(
        self,
        shape: ModelShape,
        groups: ProcessGroups,
        device: torch.device,
        dtype: torch.dtype,
        capacity: Capacity,
        placement: Placement,
        speedups: Speedups = NO_SPEEDUPS,
    ) -> None:
        if speedups.uses_fp8:
            check_fp8_runs_on(device)
        self._has_drafter = speedups.drafter is not None
        self._shape = shape
        self._paging = TRAITS[device.type].vllm_paging
        self._link = ReplicaLink(groups, device)
        self._sequence_tokens = min(capacity.sequence_tokens, most_positions(shape, capacity.sequence_tokens))
        self._responses: dict[int, Response] = {}
        self._parked: set[int] = set()
        self._listening: Sampling | None = None
        """While the engine listens, the settings of the responses that replies start."""
        self._outputs: list[Output] = []
        self._holding: set[int] = set()
        """The responses that may leave a cache on the host, or start from one."""
        # The next step sends these submissions, aborts and trims to the child.
        self._submitted: dict[int, Submission] = {}
        self._aborted: list[int] = []
        self._trimmed: list[tuple[int, int]] = []
        self._has_base = False
        self.child = Child(placement.python, groups.place.tp, device, placement.address)
        paging = self._paging
        lora = shape.lora
        cached_bytes = 1 if speedups.cache_dtype else dtype.itemsize
        pages = vllm_pages(shape, groups.layout, paging, dtype.itemsize, cached_bytes)
        wanted_tokens = max(capacity.cache_tokens, self._sequence_tokens - 1 + pages.state_tokens)
        cache_tokens = paging.pages_for(wanted_tokens) * paging.page_tokens + pages.spare_tokens
        rows = min(capacity.rows, MOST_ROWS)
        if pages.state_tokens:  # vLLM captures no graphs for more rows than the cache has states
            rows = min(rows, wanted_tokens // pages.state_tokens)
        lora_config = None
        if lora:
            targets = [module for module, parts in linear_modules(shape).items() if parts in lora.targets]
            lora_config = {"r": lora.rank, "lora_alpha": lora.rank * lora.scale, "target_modules": targets}
        start = Start(
            model_config=model_config(shape, self._sequence_tokens),
            device=device.type,
            dtype=str(dtype).removeprefix("torch."),
            tp=groups.layout.tp,
            store=placement.store,
            cache_bytes=cache_tokens * cached_values(shape, groups.layout, speedups.drafter) * cached_bytes,
            kept_tokens=capacity.kept_tokens,
            page_tokens=pages.page_tokens,
            prefill_tokens=paging.prefill_tokens,
            burst_steps=paging.burst_steps,
            rows=rows,
            sequence_tokens=self._sequence_tokens,
            lora_rank=min(rank for rank in LORA_RANKS if rank >= lora.rank) if lora else None,
            lora_config=lora_config,
            drafts=_drafts(speedups, self._sequence_tokens),
            quantization=speedups.quantization,
            cache_dtype=speedups.cache_dtype,
            has_experts=shape.has_experts,
            is_recurrent=shape.is_recurrent,
            reports_routes=capacity.reports_routes,
        )
        self.child.call(start)

    @property
    def is_busy(self) -> bool:
        return bool(self._responses or self._outputs or self._listening)

    def submit(self, number: int, request: Request, settings: Sampling) -> None:
        response = Response(number, request, settings)
        if (longest := len(response.tokens) + response.remaining) > self._sequence_tokens:
            raise UserError(  # vLLM would cut the response short, and say nothing
                f"a prompt with a full response has {longest} tokens, and vLLM was started for "
                f"{self._sequence_tokens}; raise context_length and the plan's cache_tokens, "
                "or set generation.engine=builtin"
            )
        self._responses[number] = response
        if request.response:
            self._holding.add(number)
        self._submit_rest(number)

    def listen(self, settings: Sampling, responses: int, longest_prompt: int) -> None:
        self._listening = settings

    def abort(self, number: int) -> None:
        self._outputs = [output for output in self._outputs if output.number != number]
        response = self._responses.pop(number, None)
        if response and number in self._holding:
            self._holding.remove(number)
            self._trimmed.append((response.key, 0))
        self._parked.discard(number)
        self._submitted.pop(number, None)
        self._aborted.append(number)

    def step(self, collect_replies: CollectReplies | None = None) -> list[Output]:
        if collect_replies and (self._parked or self._listening) and not self._outputs:
            is_idle = len(self._parked) == len(self._responses)
            for reply in self._link.share_replies(lambda: collect_replies(is_idle)):
                self._take_reply(*reply)
        submitted = list(self._submitted.values())
        self._submitted = {}
        done = self._order_steps(submitted, self._paging.burst_steps)
        for progress in done.progress:
            self._record(progress, done.routes.pop(progress.number, None))
        for number, routes in done.routes.items():
            self._add_routes(self._responses[number], routes)
        outputs = self._outputs
        self._outputs = []
        return outputs

    def sleep(self) -> None:
        self._order_steps([], 0)
        self.child.call(Sleep())

    def update_weights(self, stage: Stage) -> None:
        self._order_steps([], 0)  # a turn that a stop string has ended keeps its cache first
        if not (self._shape.lora and self._has_base):
            send_weights(self.child, stage, adapters=False)
            self._has_base = True
        if self._shape.lora:
            send_weights(self.child, stage, adapters=True)

    def close(self) -> None:
        self.child.close()

    def _order_steps(self, submitted: list[Submission], most_steps: int) -> Done:
        order = Step(self._aborted, submitted, most_steps, self._trimmed)
        self._aborted = []
        self._trimmed = []
        return self.child.call(order)

    def _submit_rest(self, number: int) -> None:
        """The noise follows a token's position, so a response can go on as a new request."""
        response = self._responses[number]
        if response.remaining <= 0:
            self._end(number, has_stopped=False)
            return
        if response.keeps_cache:
            self._holding.add(number)
        settings = response.settings
        self._submitted[number] = Submission(
            number,
            response.tokens.tolist(),
            seed=_seed(response.noise_key),
            cache_name=response.key,
            max_tokens=response.remaining,
            # vLLM's own greedy decoding would report log-probabilities at temperature 1.
            temperature=settings.temperature,
            top_k=1 if settings.greedy else settings.top_k,
            top_p=settings.top_p,
            stop_tokens=tuple(token for token in settings.stop_tokens if token < self._shape.vocab),
            with_adapters=settings.with_adapters,
            keeps_at_limit=response.keeps_cache,
            # A reply may end the round, and a cache of older weights is in no prefix cache.
            keeps_at_stop=settings.takes_replies and number in self._holding,
            routes_from=response.next_routed,
        )

    def _record(self, progress: Progress, routes: Routes | None) -> None:
        response = self._responses[progress.number]
        settings = response.settings
        earlier_length = len(response.tokens)
        has_stopped = response.add_sampled(progress.tokens, progress.logprobs)
        if routes:
            self._add_routes(response, routes)
        if self._has_drafter:
            response.checks += bisect.bisect_left(progress.step_starts, len(response.tokens) - earlier_length)
        if has_stopped and settings.stop_strings:  # vLLM knows no stop strings, and would sample on
            self._aborted.append(progress.number)
        if has_stopped and settings.takes_replies:
            self._park(progress.number)
        elif has_stopped or response.remaining <= 0:
            self._end(progress.number, has_stopped)

    def _add_routes(self, response: Response, routes: Routes) -> None:
        experts = self._shape.experts
        numbers = np.frombuffer(routes.experts, np.min_scalar_type(experts.count - 1))
        by_position = numbers.reshape(-1, len(self._shape.expert_layers), experts.top)
        response.add_routes(routes.first_position, by_position)

    def _take_reply(
        self, number: int, tokens: list[int], turn: Turn | None = None, request: Request | None = None
    ) -> None:
        if number == LAST_REPLY.number:
            self._listening = None
        if request and self._listening:
            self.submit(number, request, self._listening)
        if number not in self._parked:  # it was aborted meanwhile
            return
        self._parked.remove(number)
        self._responses[number].add_reply(tokens, turn)
        if tokens:
            self._submit_rest(number)
        else:
            self._end(number, has_stopped=True)

    def _park(self, number: int) -> None:
        response = self._responses[number]
        self._outputs.append(response.output(awaits_reply=True))
        self._parked.add(number)
        if number in self._holding:
            self._trimmed.append((response.key, len(response.tokens) - 1))

    def _end(self, number: int, has_stopped: bool) -> None:
        response = self._responses.pop(number)
        self._outputs.append(response.output(awaits_reply=False))
        if number in self._holding and (has_stopped or not response.keeps_cache):
            self._trimmed.append((response.key, 0))
        self._holding.discard(number)
