"""Says when memory or a job's time is short: for what, and by how much."""

import math
from typing import Any

import numpy as np

from real_hpc.core.errors import UserError, warn
from real_hpc.planning.estimate.calls import needed_bytes, priced_rows
from real_hpc.planning.estimate.connections import CONTEXT_BYTES
from real_hpc.planning.estimate.simulation import process_bytes
from real_hpc.planning.plans.document import Estimate
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.workload import Workload
from real_hpc.planning.search.splits import splits_of

GIB = 2**30
USUAL_RESPONSE_SHARE = 0.2
"""A usual response's share of the length limit. Without known lengths, the estimate assumes the limit."""


class NoFit(UserError):
    """No plan of the kind asked for fits. `remedies.py` adds what would help."""

    def __init__(self, message: str, shortfall_bytes: float = 0.0) -> None:
        super().__init__(message)
        self.shortfall_bytes = shortfall_bytes


def _over(name: str, need: float, limit_bytes: float) -> str:
    return (
        f"{name} needs {need / GIB:.3g} GiB on a device, {(need - limit_bytes) / GIB:.3g} GiB over "
        f"the {limit_bytes / GIB:.3g} GiB that are usable"
    )


def overflow_message(estimate: Estimate, limit_bytes: float) -> str | None:
    name, call = max(estimate.calls.items(), key=lambda entry: entry[1].peak_memory_bytes)
    return _over(name, call.peak_memory_bytes, limit_bytes) if call.peak_memory_bytes > limit_bytes else None


def host_overflow_message(host_bytes: float, workload: Workload) -> str | None:
    if host_bytes <= workload.node_memory_bytes:
        return None
    return (
        f"a node needs {host_bytes / GIB:,.0f} GiB of host memory, and the job gets "
        f"{workload.node_memory_bytes / GIB:,.0f} GiB"
    )


def check_given_plan(workload: Workload, estimate: Estimate, usable_share: float) -> None:
    """The user's own plan may put NCCL's memory in the share that the search leaves free."""
    if limit_bytes := estimate.memory_limit_bytes:
        room = max(0.0, min(estimate.connection_bytes, limit_bytes / usable_share - limit_bytes))
        if problem := overflow_message(estimate, limit_bytes + room):
            longest = workload.lengths.max_prompt + workload.lengths.max_response
            raise UserError(
                f"the plan does not fit: {problem}. That is for sequences of up to {longest:,} tokens, as "
                "context_length, generation.max_new_tokens and an agent's agent.max_tokens allow. "
                "Lower those, or use plan=search. Under plan=symmetric you can also lower "
                "plan.micro_batch_tokens or plan.cache_tokens, raise plan.tp or plan.pp, or set "
                "plan.recompute=true; a plan's file has these for each call. "
                "To try it anyway, raise cluster.usable_memory"
            )
    if problem := host_overflow_message(estimate.host_memory_bytes, workload):
        less = "offload less, or lower kept_tokens" if workload.kept_cache_call else "or offload less"
        warn(f"under this plan {problem}. Raise cluster.execute.memory_gb (0 asks for all), {less}")


def check_plan_fits(workload: Workload, estimate: Estimate, limit_bytes: float, plan_name: str) -> None:
    opening = f"no {plan_name} plan fits. In the closest,"
    if problem := host_overflow_message(estimate.host_memory_bytes, workload):
        raise NoFit(f"{opening} {problem}", estimate.host_memory_bytes - workload.node_memory_bytes)
    if problem := overflow_message(estimate, limit_bytes):
        raise NoFit(f"{opening} {problem}", estimate.peak_memory_bytes - limit_bytes)


def _least_bytes(workload: Workload, name: str, enough_bytes: float) -> float:
    """The least that the call can need, or the first need that is within `enough_bytes`."""
    budget = workload.least_budget(name) if workload.takes_budget(name) else None
    context_bytes = CONTEXT_BYTES if workload.device.own_memory else 0
    least = math.inf
    for split in reversed(splits_of(workload, name)):
        dp: Any = np.full(2, workload.replica_counts(split)[-1])
        recompute: Any = np.array([False, True])
        least_cache = workload.least_pages(name, split) * workload.paging.page_tokens
        plans = CallPlan(split._replace(dp=dp), 1, recompute, False, least_cache, budget, kept_tokens=0)
        least = min(least, needed_bytes(priced_rows(workload, None, name, plans)).min() + context_bytes)
        if least <= enough_bytes:
            break
    return least


def check_anything_fits(workload: Workload, limit_bytes: float) -> None:
    """A quick test for the login node: each call must fit even with the whole cluster to itself."""
    processes = workload.node_size * process_bytes(workload)
    if problem := host_overflow_message(processes, workload):
        raise NoFit(
            f"no plan fits. For its ranks' processes alone, {problem}", processes - workload.node_memory_bytes
        )
    least, name = max((_least_bytes(workload, name, limit_bytes), name) for name in workload.graph.calls)
    if least > limit_bytes:
        raise NoFit(f"no plan fits. Even alone, {_over(name, least, limit_bytes)}", least - limit_bytes)


def check_work_fits_job(estimate: Estimate, job_minutes: float | None, knows_lengths: bool) -> None:
    """A job could never get past an iteration or an evaluation that is longer than the job."""
    for work, seconds, smaller in (
        ("iteration", estimate.first_iteration_seconds or estimate.iteration_seconds, "lower batch_size"),
        ("evaluation", estimate.evaluation_seconds, "evaluate fewer rows or evaluation.responses"),
    ):
        if not seconds or not job_minutes or seconds <= 60 * job_minutes:
            continue
        problem = f"one {work} takes about {seconds / 60:,.0f} minutes, and a job's limit is {job_minutes:g}"
        remedy = f"Raise cluster.time_minutes, add cluster.nodes, or {smaller}"
        if knows_lengths:
            raise UserError(f"{problem}. {remedy}")
        message = f"if all responses reach their limit, {problem}. {remedy}; or give lengths.mean_response"
        if USUAL_RESPONSE_SHARE * seconds > 60 * job_minutes:
            raise UserError(message)
        warn(message)
