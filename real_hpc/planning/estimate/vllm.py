"""vLLM as the planner sees it: its kernels, its memory, and the time of its weight updates.

docs/cost-model.md gives the source of each figure. None of them was measured by us on a GPU.
"""

import math

import numpy as np

from real_hpc.core.limits import MOST_ROWS
from real_hpc.models.blocks.block import FLOAT32, PassKind, Work
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.spec import ModelShape
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import count_elements
from real_hpc.planning.estimate.activations import Activations
from real_hpc.planning.estimate.kernels import Kernels
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.tables import Table
from real_hpc.planning.plans.vllm_pages import vllm_pages
from real_hpc.planning.plans.workload import Workload

ASLEEP_BYTES = 7 * 2**30
"""What a sleeping vLLM keeps: its CUDA context, graphs and communicators. Reports give 4.75 to 7 GiB."""
PROCESS_BYTES = 1.1e9
GRAPH_ROWS = 512
"""Past this many rows, vLLM launches a step's kernels one by one."""
ALL_REDUCE_SECONDS = 8e-6
"""The latency of vLLM's own all-reduce."""
SLEEP_SECONDS = 0.31
"""The time that vLLM takes to unmap its memory. Mapping the memory again is assumed to take as long."""
HOST_STEP_SECONDS = 5e-4
HOST_ROW_SECONDS = 1.3e-5
"""The host's work per decode step, and per row of it. The device runs the previous step meanwhile."""
UPDATE_PASSES = 2
"""An update copies each byte to the host, and from there into the child."""
COUNT_BYTES = 4
CHECKED_LOGITS = 2**28
"""A check of drafts converts at most this many logits to float32 at once."""


class VllmKernels(Kernels):
    """The kernels of vLLM's Qwen3 and of its sampler. Its compiler fuses each residual with a norm."""

    step_seconds = 0.0
    row_seconds = 0.0
    sampled_rows = math.inf

    def layer(self, layer: LayerSpec, kind: PassKind, layout: Layout, value_bytes: int) -> Work:
        return layer.work("vllm_decode" if kind == "decode" else kind, layout, value_bytes)

    def head_decode(self, shape: ModelShape, layout: Layout, value_bytes: int) -> Work:
        """Logits are written, gathered, and read for the noise, the softmax's two passes and the rank."""
        return Work(16, shape.vocab * value_bytes * (5 + 2 * (layout.tp > 1)))


def _weight_bytes(workload: Workload, shape: ModelShape, layout: Layout) -> float:
    """The actor's weights on one rank. FP8 leaves the embedding and the head as they are."""
    elements = shape.stages(layout).elements[0]
    if not workload.fp8_weights:
        return elements * workload.dtype_bytes
    ends = count_elements(shape.end_parameters(first=True, last=True), layout)
    return ends * workload.dtype_bytes + (elements - ends)


def _drafter_bytes(workload: Workload, layout: Layout) -> float:
    return workload.drafts.parameters * workload.dtype_bytes / layout.tp if workload.drafts else 0.0


def _bytes_asleep_on_host(workload: Workload, shape: ModelShape, layout: Layout) -> float:
    """No update sends a drafter, or the frozen base under adapters, so those sleep on the host."""
    if not workload.device.own_memory:
        return 0.0
    return _drafter_bytes(workload, layout) + (_weight_bytes(workload, shape, layout) if shape.lora else 0)


def fill_engine_memory(rows: Table, workload: Workload, name: str, plan: CallPlan) -> None:
    shape = workload.shape_of(name)
    layout = plan.layout
    value_bytes = workload.dtype_bytes
    device = workload.device
    weights = _weight_bytes(workload, shape, layout) + _drafter_bytes(workload, layout)
    assert plan.cache_tokens is not None
    pages = vllm_pages(shape, layout, workload.paging, value_bytes, workload.cache_value_bytes)
    cache_tokens = plan.cache_tokens + pages.spare_tokens
    cache = cache_tokens * workload.cache_token_bytes(name, layout)
    step_rows = np.minimum(workload.decoding_responses(name, layout.dp, plan.keep_groups), MOST_ROWS)
    step_tokens = np.maximum(step_rows, workload.paging.prefill_tokens)
    activations = Activations(shape, workload.lengths, 1, layout, value_bytes, device)
    prefill = activations.forward(step_tokens, 0)
    # Logits are held before and after the gather, in float32, and in float32 again for top-k and top-p.
    logits = step_rows * shape.vocab * (2 * value_bytes + 2 * FLOAT32)
    if workload.drafts:
        checked = np.minimum(step_rows * (workload.drafts.tokens + 1), step_tokens) * shape.vocab
        widened = np.minimum(checked, CHECKED_LOGITS)
        logits = np.maximum(logits, checked * 2 * value_bytes + widened * 2 * FLOAT32)
    passes = device.allocator_gaps * np.maximum(prefill, logits)
    # The child makes room for a whole tensor, but experts arrive one by one.
    sizes = (math.prod(each.shape[each.axis == "ep" :]) for each in shape.stage_parameters())
    rows.update_bytes = 2 * value_bytes * max(sizes)
    if workload.fp8_weights:  # vLLM collects a layer's plain weights before it quantizes them
        layers = (count_elements(parameters, layout) for parameters in shape.layer_parameters.values())
        rows.update_bytes += value_bytes * max(layers)
    if device.own_memory:
        rows.engine_asleep_bytes = ASLEEP_BYTES
        # The sampler always has a table for penalties. It wakes with the weights, and keeps a host copy.
        token_counts = step_rows * shape.vocab * COUNT_BYTES
        rows.engine_weight_bytes = weights + token_counts
        rows.engine_active_bytes = cache + passes
        on_host = _bytes_asleep_on_host(workload, shape, layout)
        rows.engine_host_bytes = PROCESS_BYTES + device.driver_bytes + on_host + token_counts
    else:  # on a CPU, vLLM frees nothing when it sleeps
        rows.engine_asleep_bytes = weights + cache
        rows.engine_active_bytes = passes
        rows.engine_host_bytes = PROCESS_BYTES


def fill_engine_seconds(rows: Table, workload: Workload, profile: Profile, name: str, layout: Layout) -> None:
    shape = workload.shape_of(name)
    curves = profile.models[workload.graph.calls[name].model, layout.tp]
    on_host = _bytes_asleep_on_host(workload, shape, layout)
    rows.sleep_seconds = curves["vllm_sleep"](1) + (profile.device["host_copy"](on_host) if on_host else 0)
    rows.update_seconds = curves["vllm_update"](
        shape.stages(layout).trained_elements[0] * workload.dtype_bytes
    )
