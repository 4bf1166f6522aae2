"""Copies a request's pages to the host at its end or its preemption, and back later. It runs in the child.

This wraps vLLM's scheduler and model runner. A KV connector would be longer, and would put the pages that it
loads into the prefix cache. Like `internals.py`, this file uses private parts of the version that we support.

The copies use this thread's stream, as the forward passes do. So a page may be freed once its copy is queued.
"""

import sys
from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from real_hpc.generation.host_caches import HostCache, HostCaches
from real_hpc.generation.vllm.messages import Start, Submission


class _Kept(NamedTuple):
    tokens: array
    """The tokens that need no prefill."""
    first_page: int
    """The host has none of the earlier pages, which a sliding window has left behind."""
    with_adapters: bool


def _by_page(runner: Any) -> list[Tensor]:
    """Each layer's cache, a drafter's too, with the scheduler's pages along the first dimension.

    In every layout, vLLM views a layer as [blocks, heads, tokens, contents]. A page may have several blocks.
    """
    config = runner.kv_cache_config
    # torch cannot index FP8, and copies words faster than bytes.
    layers = [each.view(torch.int32).unflatten(0, (config.num_blocks, -1)) for each in runner.kv_caches]
    found_bytes = sum(layer.nbytes for layer in layers)
    [cache_bytes] = {tensor.size for tensor in config.kv_cache_tensors}
    if found_bytes != cache_bytes or len(config.kv_cache_groups) != 1:
        raise RuntimeError(
            f"rollout.keep_cache cannot copy this cache of {cache_bytes} bytes, whose layers have "
            f"{found_bytes} bytes in {len(config.kv_cache_groups)} tables of pages"
        )
    return layers


class KeptCaches:
    """Every tp rank has one, and all of them decide alike."""

    def __init__(self, scheduler: Any, runner: Any, start: Start) -> None:
        self._pages = scheduler.kv_cache_manager
        self._table = self._pages.coordinator.single_type_managers[0]
        self._host = HostCaches(start.kept_tokens, self._table.block_size)
        self._host.memories = _by_page(runner)
        self._most_trimmed = start.burst_steps * (1 + scheduler.num_spec_tokens)
        """vLLM samples fewer tokens than this past a stop string."""
        self._kept: dict[int, _Kept] = {}
        """The caches by name."""
        self._submissions: dict[str, Submission] = {}
        self._resumable: dict[str, _Kept] = {}
        """The cache that each waiting request will start from."""
        self._admitted: list[tuple[HostCache, list[int]]] = []
        """The caches that the next pass needs, with their new pages."""
        self._find_prefix = scheduler._get_local_prefix_cache_hit
        self._allocate = self._pages.allocate_slots
        self._prepare_pages = runner.update_requests
        self._free = scheduler._free_blocks
        self._preempt = scheduler._preempt_request
        scheduler._preempt_request = self._keep_and_preempt
        scheduler._get_local_prefix_cache_hit = self._find_kept_or_prefix
        self._pages.allocate_slots = self._allocate_and_admit
        runner.update_requests = self._prepare_and_restore
        scheduler._free_blocks = self._keep_and_free
        # A sliding window frees its pages late, because a trimmed cache may need them.
        skipped = self._table.get_num_skipped_tokens
        self._table.get_num_skipped_tokens = lambda tokens: skipped(max(0, tokens - self._most_trimmed))

    def begin(self, request_id: str, submission: Submission) -> None:
        """Offers a request that vLLM has just queued its named cache, if that has its first tokens."""
        self._submissions[request_id] = submission
        kept = self._kept.get(submission.cache_name)
        if kept is None or kept.with_adapters != submission.with_adapters:
            return
        if submission.tokens[:-1][: len(kept.tokens)] == kept.tokens.tolist():
            self._resumable[request_id] = kept

    def trim(self, name: int, most_tokens: int) -> None:
        """Forgets all but the first tokens of a cache."""
        kept = self._kept.pop(name, None)
        if kept and most_tokens and len(kept.tokens) - most_tokens <= self._most_trimmed:
            self._kept[name] = kept._replace(tokens=kept.tokens[:most_tokens])
            self._host.shorten(name, most_tokens - kept.first_page * self._table.block_size)
        else:
            self._host.forget(name)

    def _cache_of(self, request: Any) -> _Kept | None:
        """Another request that names the cache may have taken or replaced it."""
        kept = self._resumable.get(request.request_id)
        name = self._submissions[request.request_id].cache_name
        return kept if kept and kept is self._kept.get(name) else None

    def _find_kept_or_prefix(self, request: Any, *limit: Any) -> Any:
        if kept := self._cache_of(request):
            return self._pages.empty_kv_cache_blocks, len(kept.tokens), 0, False
        return self._find_prefix(request, *limit)

    def _allocate_and_admit(self, request: Any, *arguments: Any, **options: Any) -> Any:
        if (kept := self._cache_of(request)) is None:
            return self._allocate(request, *arguments, **options)
        options |= {
            "num_new_computed_tokens": 0,
            "num_external_computed_tokens": len(kept.tokens),  # these get new pages
            "delay_cache_blocks": True,
        }
        if (new_pages := self._allocate(request, *arguments, **options)) is not None:
            # Older weights may have filled the cache, so none of the request's pages may enter the prefix
            # cache. vLLM enters only those past this count, and forgets the count if it preempts the request.
            self._table.num_cached_block[request.request_id] = sys.maxsize
            name = self._submissions[request.request_id].cache_name
            self._admitted.append((self._host.take(name), self._pages_of(request, kept.first_page)))
            del self._kept[name]
        return new_pages

    def _prepare_and_restore(self, step: Any) -> None:
        self._prepare_pages(step)  # this may zero the new pages
        while self._admitted:
            self._host.restore(*self._admitted.pop())

    def _keep_and_free(self, request: Any) -> None:
        has_waiting_cache = self._cache_of(request) is not None
        submission = self._submissions[request.request_id]
        is_at_limit = request.num_output_tokens >= request.max_tokens
        if submission.keeps_at_stop or (submission.keeps_at_limit and is_at_limit):
            self._keep(request)
        elif has_waiting_cache:
            self.trim(submission.cache_name, 0)
        self._resumable.pop(request.request_id, None)
        del self._submissions[request.request_id]
        self._free(request)

    def _keep_and_preempt(self, request: Any, timestamp: float, drop_stale_output: bool = False) -> None:
        """vLLM fills its cache and then preempts, so without this many responses would be prefilled again."""
        # Outputs are dropped when the weights change, and a running response then loses its cache.
        if not drop_stale_output and (kept := self._keep(request)):
            self._resumable[request.request_id] = kept
        self._preempt(request, timestamp, drop_stale_output)

    def _keep(self, request: Any) -> _Kept | None:
        # With async scheduling, vLLM's count includes a step that is still running.
        count = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
        if count <= 0:
            return None
        submission = self._submissions[request.request_id]
        name = submission.cache_name
        first = self._table.get_num_skipped_tokens(count) // self._table.block_size
        self._kept.pop(name, None)
        self._host.keep(name, count - first * self._table.block_size, self._pages_of(request, first))
        if self._host.tokens_of(name):
            tokens = array("i", request.all_token_ids[:count])
            self._kept[name] = _Kept(tokens, first, submission.with_adapters)
        return self._kept.get(name)

    def _pages_of(self, request: Any, first: int) -> list[int]:
        return [page.block_id for page in self._table.req_to_blocks[request.request_id][first:]]
