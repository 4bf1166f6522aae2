"""Plans as NumPy tables with named fields, which both plain Python and Numba can read.

A row class only declares a table's fields. The rows themselves are NumPy records.
"""

from typing import Any, get_type_hints

import numpy as np

from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.workload import Workload

Table = Any
"""A NumPy record array. `table.dp` is a column, and `table[0].dp` is one row's field."""


class CallRow:
    """One call under a plan. A plan's table has its calls in the graph's order."""

    # The fields of its Layout and its CallPlan.
    first_rank: int
    dp: int
    tp: int
    pp: int
    cp: int
    ep: int
    zero3: bool
    micro_batches: int
    recompute: bool
    offload: bool
    cache_tokens: int
    micro_batch_tokens: int
    keep_groups: bool
    kept_tokens: int
    """This is -1 if the plan has none, because 0 is a valid room."""

    included: bool
    """Steps are compiled for included calls only."""
    level: int
    home: int
    """The row of the call on whose layout the model stays."""
    trained: bool
    """Whether any call trains the model."""
    sharded: bool
    keeps_copies: bool
    """Whether each of the model's layouts loads the weights at the start, and never frees them."""
    tied: bool
    has_experts: bool
    generates: bool
    needs_home_tp: bool
    """Whether the call must have its home's tp; see `Workload.needs_home_tp`."""
    uses_vllm: bool
    needs_own_weights: bool
    """With vLLM, whether the call may also run our own copy of the model."""

    # The estimate fills these in. Bytes are those of the call's fullest rank.
    seconds: float
    background_seconds: float
    """The work of reward functions that score early. `seconds` is then the least that the call waits."""
    weight_bytes: float
    moved_bytes: float
    """The part of the weights that a reallocation fills."""
    moved_expert_share: float
    state_bytes: float
    """Gradients and optimizer state."""
    optimizer_bytes: float
    """The part of the state whose values must survive between updates."""
    active_bytes: float
    """What the call adds to its weights and state while it runs."""
    host_bytes: float
    """What the call adds to the host's memory while it runs, loads or saves."""
    kept_cache_bytes: float
    """The host memory of kept caches, which is never freed."""
    engine_asleep_bytes: float
    """What vLLM holds while it sleeps. Without vLLM, this field and the next six are 0."""
    engine_weight_bytes: float
    """What vLLM adds when it wakes its weights."""
    engine_active_bytes: float
    """What vLLM's cache and passes add during the call."""
    engine_host_bytes: float
    update_bytes: float
    """The whole tensors from which vLLM takes its slices in an update."""
    update_seconds: float
    sleep_seconds: float
    """Waking takes as long, and `update_seconds` does not include it."""

    # The ledger fills these in.
    first_segment: int
    stop_segment: int
    peak_bytes: float
    """The fullest rank's memory while the call runs or receives its weights."""


def new_table(row: type, length: int) -> Table:
    return np.zeros(length, np.dtype(list(get_type_hints(row).items()), align=True)).view(np.recarray)


def join_tables(tables: list[Table]) -> Table:
    return np.concatenate(tables, dtype=tables[0].dtype).view(np.recarray)


def layout_of(row: CallRow) -> Layout:
    """A row's layout. Given a whole table, this returns a layout of arrays."""
    return Layout(row.first_rank, row.dp, row.tp, row.pp, row.cp, row.ep, row.zero3)


def call_rows(workload: Workload, name: str, plan: CallPlan) -> Table:
    """The call's row without its estimates, or a row per element if the plan holds arrays."""
    graph = workload.graph
    model = workload.model_of(name)
    rows = new_table(CallRow, np.size(plan.layout.dp))
    role = graph.calls[name].model
    for field, value in plan.layout._asdict().items():
        rows[field] = value
    rows.micro_batches = plan.micro_batches
    rows.recompute = plan.recompute
    rows.offload = plan.offload
    rows.cache_tokens = 0 if plan.cache_tokens is None else plan.cache_tokens
    rows.micro_batch_tokens = 0 if plan.micro_batch_tokens is None else plan.micro_batch_tokens
    rows.keep_groups = plan.keep_groups
    rows.kept_tokens = -1 if plan.kept_tokens is None else plan.kept_tokens
    rows.included = True
    rows.level = [name in level for level in graph.levels].index(True)
    rows.home = graph.order.index(graph.homes[role])
    rows.trained = role in graph.trainers
    rows.sharded = model.sharded
    rows.tied = model.tied
    rows.has_experts = model.has_experts
    rows.generates = graph.calls[name].kind == "generate"
    rows.keeps_copies = workload.keeps_copies(role) or not model.sharded
    rows.needs_home_tp = workload.needs_home_tp(name)
    rows.uses_vllm = workload.uses_vllm(name)
    rows.needs_own_weights = workload.is_custom and name not in workload.queued_calls
    return rows


def plan_of(row: CallRow) -> CallPlan:
    return CallPlan(
        Layout._make(np.asarray(value).item() for value in layout_of(row)),
        int(row.micro_batches),
        bool(row.recompute),
        bool(row.offload),
        int(row.cache_tokens) or None,
        int(row.micro_batch_tokens) or None,
        bool(row.keep_groups),
        None if row.kept_tokens < 0 else int(row.kept_tokens),
    )
