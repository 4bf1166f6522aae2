"""The memory ledger: what each rank and each node holds as a plan's steps run.

Ranks between two mesh edges all behave alike, so the ledger has one row per such segment of the cluster.
The search compiles these functions with Numba.
"""

from real_hpc.planning.plans.tables import Table, layout_of


class SegmentRow:
    """The ranks between two mesh edges. All bytes are those of one rank."""

    first_rank: int
    stop_rank: int
    connection_bytes: float
    """What the CUDA context and NCCL take."""
    used_bytes: float
    peak_bytes: float
    host_bytes: float
    host_peak_bytes: float
    free_at: float
    """When the segment's latest step ends. Only the simulator uses this."""
    began_at: float
    """What `free_at` was when the latest iteration began."""


def find_segments(calls: Table, segments: Table, world_size: int) -> int:
    """Cut the cluster at every mesh edge, and give each call its segments. Returns the segment count."""
    count = 0
    edge = 0
    while edge < world_size:
        next_edge = world_size
        for call in calls:
            stop_rank = layout_of(call).stop_rank
            if call.first_rank == edge:
                call.first_segment = count
            if stop_rank > edge:
                call.stop_segment = count + 1
                next_edge = min(next_edge, call.first_rank if call.first_rank > edge else stop_rank)
        segments[count].first_rank = edge
        segments[count].stop_rank = next_edge
        count += 1
        edge = next_edge
    return count


def play_memory(calls: Table, steps: Table, segments: Table, devices_have_memory: bool) -> None:
    """Add up the memory of the loading steps and of one iteration, which frees all that it takes."""
    for segment in segments:
        segment.used_bytes = segment.connection_bytes
        segment.peak_bytes = segment.connection_bytes
        segment.host_bytes = 0.0
        segment.host_peak_bytes = 0.0
    for call in calls:
        call.peak_bytes = 0.0
        if call.kept_cache_bytes:
            for segment in segments[call.first_segment : call.stop_segment]:
                if devices_have_memory:
                    segment.host_bytes += call.kept_cache_bytes
                else:  # a CPU rank has one limit, which must hold its kept caches too
                    segment.used_bytes += call.kept_cache_bytes
    for step in steps:
        call = calls[step.call]
        source = calls[step.source]
        for segment in segments[call.first_segment : call.stop_segment]:
            segment.used_bytes += step.kept_bytes
            segment.host_bytes += step.host_bytes
            segment.host_peak_bytes = max(segment.host_peak_bytes, segment.host_bytes)
            segment.peak_bytes = max(segment.peak_bytes, segment.used_bytes)
        if step.temporary_bytes:
            for mesh in (call, source):
                for segment in segments[mesh.first_segment : mesh.stop_segment]:
                    segment.peak_bytes = max(segment.peak_bytes, segment.used_bytes + step.temporary_bytes)
                    call.peak_bytes = max(call.peak_bytes, segment.used_bytes + step.temporary_bytes)


def fullest_node_bytes(segments: Table, node_size: int, devices_have_memory: bool) -> float:
    """The most host memory that the steps take on any node, as if its ranks all peaked at once."""
    most = 0.0
    for edge in segments:
        # A node differs from the one before only if a segment begins in either of them.
        node = edge.first_rank // node_size * node_size
        for first_rank in range(node, edge.first_rank + node_size, node_size):
            total = 0.0
            for segment in segments:
                ranks = min(segment.stop_rank, first_rank + node_size) - max(segment.first_rank, first_rank)
                on_host = 0.0 if devices_have_memory else segment.peak_bytes
                total += max(0, ranks) * (segment.host_peak_bytes + on_host)
            most = max(most, total)
    return most
