"""What a call's micro-batches may hold. Training keeps to these limits, and the estimate relies on them."""

from typing import Any, NamedTuple

from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.workload import Workload

PADDED_PER_TOKEN = 64
"""The loss pads responses to their limit. Each budgeted token allows this many padded positions."""
BUDGET_SLACK = 1.2
"""A budget leaves this much room over the mean micro-batch, so that uneven rows can be packed."""
ASSIGNED_ROWS = 2
"""After balancing, a replica has at most this many times the rows that the fullest one had before."""


class Budget(NamedTuple):
    """The limits of one micro-batch."""

    tokens: Any
    """Packed tokens, in which responses that land together share their prompt."""
    responses: Any


class Batching(NamedTuple):
    micro_batches: int = 1
    budget: Budget | None = None


def batching_of(workload: Workload, plan: CallPlan) -> Batching:
    tokens: Any = plan.micro_batch_tokens
    if tokens is None:
        return Batching(plan.micro_batches)
    most_responses = PADDED_PER_TOKEN * tokens // workload.lengths.max_response
    return Batching(plan.micro_batches, Budget(tokens, most_responses))
