"""Which copies of a model a plan's calls use, share and offload. The step compiler asks these questions.

The search compiles these functions with Numba.
"""

from real_hpc.planning.plans.tables import CallRow, Table, layout_of


def offloaded_bytes(home: CallRow) -> float:
    return home.state_bytes if home.trained else home.weight_bytes


def host_copy_bytes(home: CallRow) -> float:
    """What an offload keeps on the host. Gradients are freed and not copied."""
    return home.optimizer_bytes if home.trained else home.weight_bytes


def needs_reallocation(calls: Table, call: int) -> bool:
    return calls[call].sharded and layout_of(calls[call]) != layout_of(calls[calls[call].home])


def borrows_weights(calls: Table, call: int) -> bool:
    return needs_reallocation(calls, call) and not calls[call].keeps_copies


def releases_early(calls: Table, call: int) -> bool:
    """Whether our copy of the weights serves only to fill vLLM's."""
    row = calls[call]
    if not row.uses_vllm or row.needs_own_weights or not borrows_weights(calls, call):
        return False
    for other in range(len(calls)):
        if other != call and calls[other].included and shares_weights(calls, call, other):
            return False
    return True


def engine_bytes(calls: Table, call: int) -> tuple[float, float]:
    """What vLLM holds asleep, and what it adds in a call. A shared engine has the largest cache."""
    asleep = 0.0
    active = 0.0
    if calls[call].uses_vllm:
        for other in range(len(calls)):
            if calls[other].uses_vllm and shares_weights(calls, call, other):
                asleep = max(asleep, calls[other].engine_asleep_bytes)
                active = max(active, calls[other].engine_active_bytes)
    return asleep, active


def offloads(calls: Table, home: int) -> bool:
    """Whether a model is offloaded. `offload` on any of its calls applies to the whole model."""
    for row in calls:  # noqa: SIM110, because Numba has no generator expressions
        if row.home == home and row.offload:
            return True
    return False


def is_loaded_earlier(calls: Table, call: int, in_vllm: bool) -> bool:
    """Whether an earlier call has the same weights, or with `in_vllm`, the same vLLM engine."""
    for other, row in enumerate(calls[:call]):
        if row.included and (row.uses_vllm or not in_vllm) and shares_weights(calls, call, other):
            return True
    return False


def shares_weights(calls: Table, call: int, other: int) -> bool:
    """Whether two calls run the same model on the same layout."""
    return calls[other].home == calls[call].home and layout_of(calls[other]) == layout_of(calls[call])
