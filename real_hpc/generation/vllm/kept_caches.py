"""Keeps a request's pages in vLLM's scheduler after its end, for a later request. It runs in the child.

vLLM's own prefix cache cannot do this: it holds only full pages, and gives them to any request. Like
`internals.py`, this file uses private parts of the one version that we support.
"""

import sys
from array import array
from typing import Any, NamedTuple

from real_hpc.generation.vllm.messages import Submission


class _Kept(NamedTuple):
    tokens: array
    """The tokens whose keys and values the pages hold."""
    pages: list[Any]
    with_adapters: bool


class KeptCaches:
    """Every tp rank has one, and all of them decide alike."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._pool = scheduler.kv_cache_manager.block_pool
        self._kept: dict[int, _Kept] = {}
        """The caches by seed, from the oldest to the newest."""
        self._keeping: set[str] = set()
        """The unfinished requests that will keep their pages."""
        self._free_finished = scheduler._free_blocks
        self._allocate = scheduler.kv_cache_manager.allocate_slots
        scheduler._free_blocks = self._keep_or_free
        scheduler.kv_cache_manager.allocate_slots = self._allocate_or_evict

    @property
    def _manager(self) -> Any:
        """All layers must share one table of pages, as they do where the launch allows vLLM."""
        [manager] = self._scheduler.kv_cache_manager.coordinator.single_type_managers
        return manager

    def __bool__(self) -> bool:
        return bool(self._kept)

    def begin(self, request_id: str, submission: Submission) -> None:
        """Gives a request that vLLM has just queued the cache of its seed, if that holds its first tokens."""
        if submission.keeps_cache:
            self._keeping.add(request_id)
        request = self._scheduler.requests[request_id]
        kept = self._kept.get(submission.seed)
        if kept is None or kept.with_adapters != (request.lora_request is not None):
            return
        if submission.tokens[:-1][: len(kept.tokens)] != kept.tokens.tolist():
            return
        del self._kept[submission.seed]
        self._manager.req_to_blocks[request_id] = kept.pages
        # Older weights may have filled these pages, so none that follow may enter the prefix cache. vLLM
        # enters only the pages past this count, and forgets the count if it preempts the request.
        self._manager.num_cached_block[request_id] = sys.maxsize
        self._scheduler.waiting.remove_request(request)
        request.num_computed_tokens = len(kept.tokens)
        self._scheduler._enqueue_waiting_request(request)

    def trim(self, seed: int, most_tokens: int) -> None:
        """Frees all but the first tokens of a cache. vLLM may have sampled past the end of a turn."""
        if (kept := self._kept.pop(seed, None)) is None:
            return
        page_tokens = self._manager.block_size
        count = min(most_tokens, len(kept.tokens))
        # The next request writes into a partial page, so no other request may use that page or find it.
        if count % page_tokens and kept.pages[count // page_tokens].ref_cnt > 1:
            count -= count % page_tokens
        # vLLM frees the pages that a sliding window has left behind, and a shorter cache may need them.
        if count and kept.pages[self._manager.get_num_skipped_tokens(count) // page_tokens].is_null:
            count = 0
        page_count = -(-count // page_tokens)
        self._pool.evict_blocks({page.block_id for page in kept.pages[count // page_tokens : page_count]})
        self._pool.free_blocks(reversed(kept.pages[page_count:]))
        if count:
            self._kept[seed] = kept._replace(tokens=kept.tokens[:count], pages=kept.pages[:page_count])

    def evict_all(self) -> None:
        while self._evict_one():
            pass

    def _keep_or_free(self, request: Any) -> None:
        if request.request_id in self._keeping:
            self._keeping.remove(request.request_id)
            seed = request.sampling_params.seed
            self.trim(seed, 0)
            # With async scheduling, vLLM's count includes a step that is still running.
            count = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
            if count > 0:
                pages = self._manager.req_to_blocks.pop(request.request_id)
                tokens = array("i", request.all_token_ids[:count])
                self._kept[seed] = _Kept(tokens, pages, request.lora_request is not None)
                self.trim(seed, count)
        self._free_finished(request)

    def _allocate_or_evict(self, request: Any, *arguments: Any, **options: Any) -> Any:
        while True:
            pages = self._allocate(request, *arguments, **options)
            if pages is not None or not self._evict_one(spared=request):
                return pages

    def _evict_one(self, spared: Any = None) -> bool:
        """vLLM preempts only running requests, so waiting ones that hold pages could block it for ever."""
        if self._kept:
            self.trim(next(iter(self._kept)), 0)
            return True
        for request in reversed(list(self._scheduler.kv_holding_waiting)):
            if request.num_computed_tokens and request is not spared:
                self._scheduler.kv_cache_manager.free(request)
                request.num_computed_tokens = 0
                return True
        return False
