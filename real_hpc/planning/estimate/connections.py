"""Device memory that torch's allocator does not see: the CUDA context, and NCCL's communicators and links.

The sizes are published ones (NVIDIA/nccl issues 964 and 1685), and vary with the GPU and NCCL's version. So a
run measures the total before it trains; see `planning/adapt/free_memory.py`. Between nodes, all of a
communicator's links share one buffer (issue 1450). The search compiles these functions with Numba.
"""

from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.tables import CallRow, Table, layout_of

CONTEXT_BYTES = 0.6e9
COMMUNICATOR_BYTES = 0.6e9
LINK_BYTES = 0.23e9
"""The buffers for sending to one peer, or for receiving from one."""

Group = tuple[int, int]
"""The size of a layout's process groups along one axis, and the distance between their ranks."""

NO_GROUP = (1, 1)

# These are the ways in which a call may use a group.
AT_ALL = 0
AS_PIPELINE = 1
FOR_EXCHANGES = 2


def _pipeline_group(layout: Layout) -> Group:
    return layout.pp, layout.stage_size


def _exchange_groups(call: CallRow) -> tuple[Group, Group]:
    """The groups that run all-to-alls, and so link each of their ranks with each other one."""
    if call.generates:
        return NO_GROUP, NO_GROUP
    return (call.cp, call.tp), (call.ep, 1)


def _groups(call: CallRow, number: int) -> tuple[Group, ...]:
    layout = layout_of(call)
    shares_experts = call.has_experts and (call.zero3 or (call.trained and call.home == number))
    return (
        (layout.tp, 1),
        (layout.dp, layout.cp * layout.tp),
        _pipeline_group(layout),
        (layout.cp, layout.tp),
        (layout.ep, 1),
        (layout.dp * layout.cp, layout.tp),
        (layout.stage_size // layout.ep, layout.ep) if shares_experts else NO_GROUP,
    )


def _runs_on(call: CallRow, segment: int) -> bool:
    return call.included and call.first_segment <= segment < call.stop_segment


def _is_new(calls: Table, call: int, group: Group, segment: int, use: int) -> bool:
    """Whether no earlier call uses the group this way. Groups of one size, distance and alignment are one."""
    for number in range(call):
        other = calls[number]
        if _runs_on(other, segment):
            if use == AS_PIPELINE:
                alike = group == _pipeline_group(layout_of(other))
            elif use == FOR_EXCHANGES:
                alike = group in _exchange_groups(other)
            else:
                alike = group in _groups(other, number)
            if alike and (calls[call].first_rank - other.first_rank) % (group[0] * group[1]) == 0:
                return False
    return True


def _new_communicators(calls: Table, call: int, segment: int, world_size: int) -> int:
    groups = _groups(calls[call], call)
    count = 0
    for position in range(len(groups)):
        group = groups[position]
        is_first = 1 < group[0] < world_size
        for earlier in range(position):
            is_first = is_first and groups[earlier] != group
        count += is_first and _is_new(calls, call, group, segment, AT_ALL)
    return count


def _exchange_links(group: Group, node_size: int) -> int:
    ranks, distance = group
    in_node = min(ranks, max(1, node_size // distance))
    return 2 * (in_node - 1) + (ranks > in_node)


def connection_bytes(calls: Table, steps: Table, segment: int, node_size: int, world_size: int) -> float:
    """The bytes on one rank of a segment. Communicators are counted exactly, and links are bounded."""
    communicators = int(world_size > 1)
    links = 0
    senders = 0
    receivers = 0
    for call, row in enumerate(calls):
        if _runs_on(row, segment):
            communicators += _new_communicators(calls, call, segment, world_size)
            if row.trained and row.home == call and row.tied and row.pp > 2:
                communicators += 1  # the first and the last stage sum a tied embedding's gradient
            if row.pp > 1 and _is_new(calls, call, _pipeline_group(layout_of(row)), segment, AS_PIPELINE):
                links += 2 * min(2, row.pp - 1)  # both directions, to one or two neighbours
            for group in _exchange_groups(row):
                if group[0] > 1 and _is_new(calls, call, group, segment, FOR_EXCHANGES):
                    if group[0] == world_size:
                        senders += world_size
                        receivers += world_size
                    else:
                        links += _exchange_links(group, node_size)
    for step in steps:
        if step.source != step.call:
            target = calls[step.call]
            source = calls[step.source]
            if _runs_on(target, segment):
                senders += layout_of(source).size
            if _runs_on(source, segment):
                receivers += layout_of(target).size
    # Transfers run on the world's communicator, as does an all-to-all among all ranks.
    links += min(senders, node_size - 1) + min(receivers, node_size - 1)
    if world_size > node_size and senders + receivers:
        links += 1
    return CONTEXT_BYTES + communicators * COMMUNICATOR_BYTES + links * LINK_BYTES
