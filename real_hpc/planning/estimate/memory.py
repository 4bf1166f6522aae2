"""A call's peak memory over its ranks, at the longest lengths. `benchmarks.memory` checks it by tracing."""

import functools
import math

import numpy as np

from real_hpc.core.limits import BUCKET_BYTES, CLASSIFIER_TOKENS
from real_hpc.models.blocks.block import FLOAT32, Numbers
from real_hpc.models.spec import ModelShape, UnshardedModel
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import Parameter, count_elements
from real_hpc.planning.estimate.activations import Activations
from real_hpc.planning.estimate.shares import largest_micro_batch
from real_hpc.planning.plans.batching import ASSIGNED_ROWS
from real_hpc.planning.plans.kept_room import room_bytes, staging_bytes
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.rollout import QUEUED_TOKEN_BYTES
from real_hpc.planning.plans.tables import Table
from real_hpc.planning.plans.workload import Workload

MARGIN = 1.02
"""Covers alignment, index tensors and other small things that have no term of their own."""
INT64 = 8
ADAM_MOMENT_BYTES = 2 * FLOAT32
PROMPT_TOKEN_BYTES = 16
RESPONSE_TOKEN_BYTES = 64
"""A call's inputs, its outputs and the algorithm's temporaries take about a dozen values per token."""
ASSIGNED_TOKEN_BYTES = {"train": 5 * FLOAT32, "infer": FLOAT32}
"""In rows that balancing has moved: the values per token that a policy loss reads, or else the output."""
PADDED_TOKEN_BYTES = {"train": 12 * FLOAT32, "infer": 3 * FLOAT32}
"""A micro-batch's output, with the two tensors that it is built from. A loss adds inputs and temporaries."""
HOST_TOKEN_BYTES = 24
"""An int64 id and its log-probability, and the same again while they are padded."""
HOST_ROUTE_COPIES = 4
"""While routes travel, a rank has its own, the words that it sends and gets, and what it reads from those."""
LISTED_TOKEN_BYTES = 64
"""A reward that reads text gets the ids as Python lists."""
CLASSIFIER_HIDDEN_COPIES = 24
"""A classifier's activations per token, in units of its hidden size."""


def _batch(workload: Workload, name: str, dp: Numbers) -> tuple[Numbers, Numbers]:
    """A replica's response tokens in a whole call, and its batch's bytes on the device."""
    prompts = -(-workload.batch_size // dp)
    lengths = workload.lengths
    tokens = prompts * workload.graph.calls[name].responses * lengths.max_response
    return tokens, prompts * lengths.max_prompt * PROMPT_TOKEN_BYTES + tokens * RESPONSE_TOKEN_BYTES


def _exchange_bytes(workload: Workload, name: str, plan: CallPlan) -> Numbers:
    """The bucket in which a generate call's replicas share their prompts and responses."""
    lengths = workload.lengths
    group_tokens = lengths.max_prompt + workload.graph.calls[name].responses * lengths.max_response
    token_bytes = QUEUED_TOKEN_BYTES + workload.route_token_bytes(name)
    bucket = min(BUCKET_BYTES, workload.batch_size * group_tokens * token_bytes)
    return bucket * (workload.exchanges_responses(name, plan.keep_groups) & (plan.layout.dp > 1))


def _cached_route_bytes(workload: Workload, name: str, plan: CallPlan) -> Numbers:
    """The built-in engine keeps each cached token's routes, and one burst may read a copy of them all."""
    token_bytes = workload.route_token_bytes(name)
    if not token_bytes or workload.uses_vllm(name):
        return 0
    assert plan.cache_tokens is not None
    shape = workload.shape_of(name)
    most_layers = max(map(len, shape.stage_layers(plan.layout.pp)))
    share = min(1.0, most_layers / len(shape.expert_layers))
    return plan.cache_tokens * (2 * token_bytes * share + INT64)


def _host_route_bytes(workload: Workload, name: str, plan: CallPlan) -> Numbers:
    """Every rank holds all the routes of its replica's rows. vLLM keeps those of its cached tokens."""
    calls = [name, *workload.graph.route_sources[name]]
    held = HOST_ROUTE_COPIES * sum(map(workload.route_bytes, calls)) / plan.layout.dp
    if workload.uses_vllm(name):
        assert plan.cache_tokens is not None
        return held + plan.cache_tokens * workload.route_token_bytes(name)
    return held


def _own_parts(elements: list[int], expert_elements: list[int], layout: Layout) -> list[Numbers]:
    """For each stage, a rank's part of its elements if all the ranks that use them divide them."""
    return [
        ((total - experts) * layout.tp + experts * layout.ep) / layout.stage_size
        for total, experts in zip(elements, expert_elements)
    ]


def _gathered_bytes(
    shape: ModelShape, layout: Layout, value_bytes: int, gradient_bytes: float
) -> list[Numbers]:
    """ZeRO-3's workspaces on each stage, for the weights and gradients of two neighbouring sections."""

    def section_bytes(parameters: list[Parameter]) -> Numbers:
        total = 0.0
        for parameter in parameters:
            is_divided = layout.stage_size > (layout.ep if parameter.axis == "ep" else layout.tp)
            element_bytes = value_bytes + gradient_bytes * shape.is_trained(parameter)
            total = total + count_elements([parameter], layout) * element_bytes * is_divided
        return total

    layer = functools.reduce(np.maximum, map(section_bytes, shape.layer_parameters.values()))
    if shape.tied and layout.pp == 1:
        return [2 * layer + section_bytes(shape.end_parameters(first=True, last=True))]
    neighbours = [layer] * layout.pp
    for stage, first in ((0, True), (-1, False)):
        end = section_bytes(shape.end_parameters(first=first, last=not first))
        neighbours[stage] = np.maximum(neighbours[stage], end)
    return [layer + neighbour for neighbour in neighbours]


def fill_unsharded_memory(
    rows: Table, model: UnshardedModel, workload: Workload, name: str, plan: CallPlan
) -> None:
    response_tokens, batch_bytes = _batch(workload, name, plan.layout.dp)
    all_tokens = workload.batch_size * workload.graph.calls[name].responses * model.max_tokens
    tokens = min(max(CLASSIFIER_TOKENS, model.max_tokens), all_tokens)
    rows.active_bytes = batch_bytes + tokens * CLASSIFIER_HIDDEN_COPIES * model.hidden * workload.dtype_bytes
    rows.weight_bytes = model.parameters * workload.dtype_bytes
    rows.host_bytes = response_tokens * LISTED_TOKEN_BYTES + rows.weight_bytes


def fill_sharded_memory(
    rows: Table, shape: ModelShape, workload: Workload, name: str, plan: CallPlan
) -> None:
    call = workload.graph.calls[name]
    dp = plan.layout.dp
    value_bytes = workload.dtype_bytes
    largest = largest_micro_batch(workload, name, plan)
    lengths = workload.lengths
    activations = Activations(
        shape, lengths, call.responses, plan.layout, value_bytes, workload.device, workload.expert_skew
    )
    # These are bytes per parameter. Only trained parameters have optimizer state and a gradient.
    optimizer = 0.0
    gradient = 0.0
    packed_copy = 0.0
    if workload.uses_vllm(name):  # `planning/estimate/vllm.py` has the engine's own memory
        stages = [activations.prefill_only() if workload.is_custom else 0.0]
    elif call.kind == "generate":
        continues = workload.tools is not None or workload.round_tokens(name) < lengths.max_response
        own = workload.assignment(name, dp, plan.keep_groups)
        batches = workload.decoding_batches(name)
        stages = activations.generate(
            batches * own.prompts, batches * own.responses, plan.cache_tokens, continues
        )
        packed_copy = value_bytes if workload.device.packs_weights else 0
    elif call.kind == "infer":
        stages = activations.infer(largest)
    else:
        stages = activations.train(largest, plan.recompute)
        master_copy = 0 if value_bytes == FLOAT32 else FLOAT32
        optimizer = ADAM_MOMENT_BYTES + master_copy
        gradient = FLOAT32
    layout = plan.layout
    counts = shape.stages(layout)
    elements: list[Numbers] = counts.elements
    trained: list[Numbers] = counts.trained_elements
    updated = _own_parts(trained, counts.trained_expert_elements, layout)
    if layout.zero3:
        elements = _own_parts(elements, counts.expert_elements, layout)
        trained = updated
        gathered = _gathered_bytes(shape, layout, value_bytes, gradient)
        stages = [own + whole for own, whole in zip(stages, gathered)]
    states = [held * gradient + own * optimizer for held, own in zip(trained, updated)]
    # The stage with the most weights need not be the one with the most activations.
    stage_bytes = [
        held_elements * (value_bytes + packed_copy) + state_bytes + activation_bytes
        for held_elements, state_bytes, activation_bytes in zip(elements, states, stages)
    ]
    fullest = np.max(stage_bytes, axis=0)
    response_tokens, batch_bytes = _batch(workload, name, dp)
    if call.kind == "generate":
        batch_bytes = batch_bytes + _exchange_bytes(workload, name, plan)
        batch_bytes = batch_bytes + _cached_route_bytes(workload, name, plan)
    split_prompts = 0
    if plan.micro_batch_tokens is not None:
        assigned = ASSIGNED_ROWS * workload.replica_prompts(name, dp) * call.responses * lengths.max_response
        moving = assigned * ASSIGNED_TOKEN_BYTES[call.kind] + 2 * np.minimum(
            BUCKET_BYTES, dp * assigned * FLOAT32
        )
        batch_bytes = batch_bytes + np.where(dp > 1, moving, 0)
        batch_bytes = (
            batch_bytes + np.minimum(largest.padded_tokens, assigned) * PADDED_TOKEN_BYTES[call.kind]
        )
        # Each split response has a copy of its prompt on the host, before and after balancing.
        split_prompts = (1 + 1 / ASSIGNED_ROWS) * assigned / lengths.max_response * lengths.max_prompt * INT64
    rows.weight_bytes = np.max(elements, axis=0) * MARGIN * value_bytes
    trained_bytes = np.max(trained, axis=0) * MARGIN * value_bytes
    rows.moved_bytes = trained_bytes if workload.keeps_copies(call.model) else rows.weight_bytes
    rows.state_bytes = np.max(states, axis=0) * MARGIN
    rows.optimizer_bytes = np.max(updated, axis=0) * MARGIN * optimizer
    peak = (fullest + batch_bytes + workload.device.workspace_bytes) * MARGIN
    rows.active_bytes = peak - rows.weight_bytes - rows.state_bytes
    if name == workload.kept_cache_call:
        rows.kept_cache_bytes = room_bytes(workload, name, plan.layout, plan.kept_tokens)
        rows.active_bytes += staging_bytes(workload, name, plan.layout)
    # Loading reads the whole of a column-split matrix in float32, and then copies a piece of it.
    in_layers = (parameter for layer in shape.layer_parameters.values() for parameter in layer)
    matrix = FLOAT32 * max(math.prod(parameter.shape) for parameter in in_layers if parameter.dim)
    rows.host_bytes = response_tokens * HOST_TOKEN_BYTES + split_prompts + matrix + min(matrix, BUCKET_BYTES)
    rows.host_bytes += _host_route_bytes(workload, name, plan)
