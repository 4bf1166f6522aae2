"""Says when memory is short: which call, by how much, and what would help."""

import numpy as np

from real_hpc.errors import UserError
from real_hpc.estimate.cost import Strategy
from real_hpc.estimate.memory import call_memory
from real_hpc.estimate.simulator import MemoryEstimate
from real_hpc.plans.workload import Workload

GIB = 2**30
REMEDIES = (
    "Use more cluster.nodes, a shorter context_length, a smaller algorithm.group_size or dtype=bfloat16"
)


class NoFit(UserError):
    """No plan of the kind asked for fits the devices' memory."""


def _over(name: str, need: float, limit_bytes: float) -> str:
    return (
        f"{name} needs {need / GIB:.3g} GiB on a device, {(need - limit_bytes) / GIB:.3g} GiB over "
        f"the {limit_bytes / GIB:.3g} GiB that are usable"
    )


def overflow_message(memory: MemoryEstimate, limit_bytes: float) -> str | None:
    name = max(memory.by_call, key=memory.by_call.__getitem__)
    return _over(name, memory.by_call[name], limit_bytes) if memory.by_call[name] > limit_bytes else None


def check_anything_fits(workload: Workload, limit_bytes: float) -> None:
    """A quick test for the login node: each call must fit even with the whole cluster to itself."""
    least = {}
    for name, call in workload.graph.calls.items():
        needs = []
        for tp, pp in workload.model_splits(call.model):
            if dps := workload.replica_counts(tp, pp):
                memory = call_memory(
                    workload, name, Strategy(dps[-1], tp, pp, workload.batch_size, np.array([0, 1]))
                )
                needs.append(np.min(memory.weights + memory.state + memory.active))
        least[name] = min(needs)
    name = max(least, key=least.__getitem__)
    if least[name] > limit_bytes:
        raise NoFit(f"no plan fits. Even alone, {_over(name, least[name], limit_bytes)}. {REMEDIES}")
