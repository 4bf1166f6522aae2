"""Says when memory is short: which call, by how much, and what would help."""

from real_hpc.errors import UserError, warn
from real_hpc.estimate.calls import needed_bytes, priced_rows
from real_hpc.estimate.connections import CONTEXT_BYTES
from real_hpc.estimate.simulation import process_bytes
from real_hpc.plans.document import Estimate
from real_hpc.plans.layout import Layout
from real_hpc.plans.plan import CallPlan
from real_hpc.plans.workload import Workload

GIB = 2**30
REMEDIES = (
    "Use more cluster.nodes, a shorter context_length, a smaller algorithm.group_size or dtype=bfloat16, "
    "or a cluster.usable_memory of up to 0.95"
)
HOST_REMEDIES = "Raise cluster.execute.memory_gb (0 asks for all), or use more cluster.nodes"


class NoFit(UserError):
    """No plan of the kind asked for fits the devices' memory."""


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
        f"{workload.node_memory_bytes / GIB:,.0f} GiB. {HOST_REMEDIES}"
    )


def check_given_plan(workload: Workload, estimate: Estimate, usable_share: float) -> None:
    """The user's own plan may put NCCL's memory in the share that the search leaves free."""
    if limit_bytes := estimate.memory_limit_bytes:
        room = max(0.0, min(estimate.connection_bytes, limit_bytes / usable_share - limit_bytes))
        if problem := overflow_message(estimate, limit_bytes + room):
            raise UserError(
                f"the plan does not fit: {problem}. Give the call more micro_batches, tp or pp, fewer "
                "cache_tokens, or recompute or offload; or use plan=search; "
                "or raise cluster.usable_memory to try it anyway"
            )
    if problem := host_overflow_message(estimate.host_memory_bytes, workload):
        warn(f"under this plan {problem}")


def check_anything_fits(workload: Workload, limit_bytes: float) -> None:
    """A quick test for the login node: each call must fit even with the whole cluster to itself."""
    if problem := host_overflow_message(workload.node_size * process_bytes(workload), workload):
        raise NoFit(f"no plan fits. For its ranks' processes alone, {problem}")
    least, least_cache = {}, workload.pages_for_group(1) * workload.paging.page_tokens
    for name, call in workload.graph.calls.items():
        needs = []
        for tp, pp in workload.model_splits(call.model):
            if dps := workload.replica_counts(tp, pp):
                for recompute in (False, True):
                    smallest = CallPlan(
                        Layout(0, dps[-1], tp, pp), workload.batch_size, recompute, False, least_cache
                    )
                    needs.append(needed_bytes(priced_rows(workload, None, name, smallest))[0])
        least[name] = min(needs) + (CONTEXT_BYTES if workload.device.own_memory else 0)
    name = max(least, key=least.__getitem__)
    if least[name] > limit_bytes:
        raise NoFit(f"no plan fits. Even alone, {_over(name, least[name], limit_bytes)}. {REMEDIES}")
