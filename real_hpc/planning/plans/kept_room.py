"""The room in host memory for the caches that `rollout.keep_cache` keeps, in tokens and in bytes."""

import math
from typing import Any

import numpy as np

from real_hpc.core.limits import BUCKET_BYTES, KEPT_CHUNK_TOKENS, KEPT_SLAB_CHUNKS
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.workload import Workload

MARGIN = 1.5
"""The room over the expected need. The need varies from round to round, and grows as responses do."""
SMALL_ROOM_BYTES = 2**31
"""A rank may have this much whatever the expected need, so that a small job keeps everything."""
ASSUMED_GPU_RANK_BYTES = 64 * 2**30
ASSUMED_CPU_RANK_BYTES = 4 * 2**30
"""A rank is taken to have this much host memory if the node's is not known."""
SLAB_OVERHEAD = 1 + 2 / KEPT_SLAB_CHUNKS
STAGED_BUCKETS = 3


def needed_tokens(workload: Workload, name: str, layout: Layout, keep_groups: bool) -> float:
    """The room that the busiest replica is expected to need."""
    lengths = workload.lengths
    round_tokens = workload.round_tokens(name)
    prompts, responses, sharers = workload.assignment(name, layout.dp, keep_groups)
    imbalance = lengths.responses.imbalance(prompts, responses / prompts, layout.dp, round_tokens, sharers)
    # Cached tokens grow with the square of the lengths, so replicas differ more in those.
    return responses * imbalance**2 * lengths.kept_tokens(round_tokens)


def room_tokens(workload: Workload, name: str, layout: Layout, keep_groups: bool, host_share: float) -> int:
    """The room that a replica wants, within this share of its ranks' host memory."""
    expected = needed_tokens(workload, name, layout, keep_groups)
    chunk_bytes = KEPT_CHUNK_TOKENS * workload.cache_token_bytes(name, layout)
    wanted = max(MARGIN * expected / KEPT_CHUNK_TOKENS, SMALL_ROOM_BYTES / chunk_bytes)
    affordable = (host_share * _rank_host_bytes(workload) / chunk_bytes - KEPT_SLAB_CHUNKS) / SLAB_OVERHEAD
    most = workload.decoding_responses(name, layout.dp, keep_groups) * _longest_chunks(workload)
    return KEPT_CHUNK_TOKENS * max(0, int(min(wanted, affordable, most)))


def room_bytes(workload: Workload, name: str, layout: Layout, tokens: Any) -> Any:
    """The most that a rank allocates for this room. Each slab has a remainder, and the last is not full."""
    chunks = tokens // KEPT_CHUNK_TOKENS
    allocated = (chunks > 0) * (chunks * SLAB_OVERHEAD + KEPT_SLAB_CHUNKS)
    return allocated * KEPT_CHUNK_TOKENS * workload.cache_token_bytes(name, layout)


def staging_bytes(workload: Workload, name: str, layout: Layout) -> float:
    """The device memory through which a cache passes on its way to or from the host."""
    chunk_bytes = KEPT_CHUNK_TOKENS * workload.cache_token_bytes(name, layout)
    return STAGED_BUCKETS * np.clip(BUCKET_BYTES, chunk_bytes, _longest_chunks(workload) * chunk_bytes)


def _longest_chunks(workload: Workload) -> int:
    return -(-(workload.lengths.max_prompt + workload.lengths.max_response) // KEPT_CHUNK_TOKENS)


def _rank_host_bytes(workload: Workload) -> float:
    if math.isfinite(workload.node_memory_bytes):
        return workload.node_memory_bytes / workload.node_size
    return ASSUMED_GPU_RANK_BYTES if workload.device.own_memory else ASSUMED_CPU_RANK_BYTES
