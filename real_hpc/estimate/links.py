"""The time of transfers between layouts. The simulator calls these, and the search compiles them."""

from typing import Any, NamedTuple

from numba.extending import register_jitable

from real_hpc.estimate.profile import Profile

LARGE_BYTES = 2**26


class Links(NamedTuple):
    node_size: int
    latency_seconds: float
    # In seconds a byte.
    near: float
    far: float
    copy: float
    host: float


def links_of(profile: Profile, node_size: int) -> Links:
    curves = profile.device
    near = curves.get("send") or curves.get("send_between_nodes") or curves["copy"]
    far = curves.get("send_between_nodes", near)
    rates = (
        float(curve(LARGE_BYTES)) / LARGE_BYTES for curve in (near, far, curves["copy"], curves["host_copy"])
    )
    return Links(node_size, float(far(1)), *rates)


@register_jitable
def _in_one_node(links: Links, start: int, stop: int) -> bool:
    return start // links.node_size == (stop - 1) // links.node_size


@register_jitable
def reallocation_seconds(links: Links, source: Any, target: Any, shard_bytes: float) -> float:
    """Layouts are (first_rank, dp, tp, pp), and `shard_bytes` is what a target rank ends up with."""
    source_start, source_dp, source_tp, source_pp = source
    target_start, target_dp, target_tp, target_pp = target
    source_size, target_size = source_dp * source_tp * source_pp, target_dp * target_tp * target_pp
    source_stop, target_stop = source_start + source_size, target_start + target_size
    inside = source_start <= target_start and target_stop <= source_stop

    # The share of its new shard that a rank of both meshes is sure to hold.
    held = 0.0
    if source_pp == 1 and source_tp % target_tp == 0 and (target_tp == 1 or target_tp == source_tp):
        held = target_tp / source_tp
    elif source_pp == 1 and source_tp == 1:
        held = 1.0
    elif target_tp == 1 and target_pp == 1:
        held = 1 / (source_tp * source_pp)
    shared = max(0, min(source_stop, target_stop) - max(source_start, target_start))
    received = shard_bytes * (1 - held if inside else 1.0)
    sent = shard_bytes * (target_size - shared * held) / source_size

    # Without a pipeline, each of the source's nodes has a whole copy.
    near = (inside and source_pp == 1) or _in_one_node(
        links, min(source_start, target_start), max(source_stop, target_stop)
    )
    wire = max(received, sent) * (links.near if near else links.far)
    # Column slices are staged on one side, and held pieces are copied.
    staged = 1.0 if held > 0 else 0.35 * (source_tp != target_tp)
    return (wire > 0) * links.latency_seconds + wire + staged * shard_bytes * links.copy


@register_jitable
def data_seconds(links: Links, source: Any, target: Any, size_bytes: float) -> float:
    source_size, target_size = source[1] * source[2] * source[3], target[1] * target[2] * target[3]
    near = _in_one_node(
        links, min(source[0], target[0]), max(source[0] + source_size, target[0] + target_size)
    )
    received = size_bytes / target[1]
    return 2 * links.latency_seconds + received * max(1.0, target_size / source_size) * (
        links.near if near else links.far
    )
