"""How long a transfer between two layouts takes. The search compiles these functions with Numba."""

from typing import NamedTuple

from real_hpc.parallel.layout import Layout

STAGED_SHARE = 0.35
"""The share of a model that is split by columns. When tp changes, its slices are copied once more."""


class Links(NamedTuple):
    """How fast data moves in the cluster. The last four fields are in seconds per byte."""

    node_size: int
    latency_seconds: float = 0.0
    within_node: float = 0.0
    between_nodes: float = 0.0
    device_copy: float = 0.0
    host_copy: float = 0.0


def _wire_rate(links: Links, source: Layout, target: Layout) -> float:
    first = min(source.first_rank, target.first_rank)
    last = max(source.stop_rank, target.stop_rank) - 1
    return links.within_node if first // links.node_size == last // links.node_size else links.between_nodes


def _held_share(source: Layout, target: Layout, source_ways: int, target_ways: int) -> float:
    """The share of its new shard that a rank of both meshes is sure to hold already."""
    share = 0.0
    if source.pp == 1 and source_ways in (1, target_ways):
        share = 1.0
    elif target_ways == 1 and (source.pp == 1 or target.pp == 1):
        share = 1 / (source_ways * source.pp)
    return share * source_ways / source.stage_size if source.zero3 else share


def _part_seconds(
    links: Links, source: Layout, target: Layout, shard_bytes: float, ways: tuple[int, int], staged: float
) -> float:
    """`ways` has the number of ranks that divide these parameters in the source, and in the target."""
    source_ways, target_ways = ways
    shared_ranks = max(0, min(source.stop_rank, target.stop_rank) - max(source.first_rank, target.first_rank))
    inside = shared_ranks == target.size
    held = _held_share(source, target, source_ways, target_ways)
    received = shard_bytes * (1 - held if inside else 1.0)
    sent = shard_bytes * (target.size - shared_ranks * held) / source.size
    nodes_have_copies = source.pp == 1 and source_ways <= links.node_size and not source.zero3
    rate = links.within_node if inside and nodes_have_copies else _wire_rate(links, source, target)
    wire = max(received, sent) * rate
    copied = 1.0 if held else staged
    return (links.latency_seconds + wire if wire else 0.0) + copied * shard_bytes * links.device_copy


def reallocation_seconds(
    links: Links, source: Layout, target: Layout, shard_bytes: float, expert_share: float
) -> float:
    """`shard_bytes` is what each target rank ends up with, and `expert_share` the experts' part of that."""
    staged = STAGED_SHARE if source.tp != target.tp else 0.0
    dense_bytes = shard_bytes * (1 - expert_share)
    seconds = _part_seconds(links, source, target, dense_bytes, (source.tp, target.tp), staged)
    if expert_share:
        seconds += _part_seconds(
            links, source, target, shard_bytes - dense_bytes, (source.ep, target.ep), 0.0
        )
    return seconds


def data_seconds(links: Links, source: Layout, target: Layout, size_bytes: float) -> float:
    """Shapes travel ahead of the tensors, so the latency counts twice."""
    busiest_rank_bytes = size_bytes / target.dp * max(1.0, target.size / source.size)
    return 2 * links.latency_seconds + busiest_rank_bytes * _wire_rate(links, source, target)
