"""The busiest replica's micro-batches: the expected ones for time, and the largest possible for memory."""

from typing import NamedTuple

import numpy as np

from real_hpc.core.lengths import expected_top_score
from real_hpc.models.blocks.block import Numbers
from real_hpc.planning.plans.batching import BUDGET_SLACK, batching_of
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.workload import Workload

BLOCK_PADDING = 1.2
"""Attention without flash pads uneven responses to blocks, by at most about this much."""


class ExpectedShare(NamedTuple):
    micro_batches: Numbers
    prompts: Numbers
    """The prompts that the mean micro-batch packs."""
    responses: Numbers
    """Responses per packed prompt. A split group's prompt is packed more than once."""
    largest: Numbers
    """The largest micro-batch's work over the mean one's."""


class LargestMicroBatch(NamedTuple):
    tokens: Numbers
    prompt_keys: Numbers
    """Prompt tokens, counted once per response."""
    response_tokens: Numbers
    padded_tokens: Numbers
    """Positions that the loss adds to the batch's own tensors."""
    count: Numbers
    """How many such micro-batches a replica can have."""
    block_padding: float = 1.0


def replica_units(workload: Workload, name: str, dp: Numbers, groups: int | None = None) -> Numbers:
    """A replica's count of units after balancing. A unit is a response, or a group if groups stay whole.

    `groups` is how many are computed, by default all.
    """
    responses = (groups or workload.replica_prompts(name, 1)) * workload.graph.calls[name].responses
    return -(-responses // (workload.unit_responses(name) * dp))


def _packed_prompts(workload: Workload, name: str, responses: Numbers) -> Numbers:
    """The mean number of groups that this many adjacent responses belong to."""
    group_size = workload.graph.calls[name].responses
    if workload.unit_responses(name) == group_size:
        return responses / group_size
    aligned = workload.lengths.even & ((responses % group_size == 0) | (group_size % responses == 0))
    return np.where(aligned, np.ceil(responses / group_size), (responses - 1) / group_size + 1)


def budget_for(workload: Workload, name: str, dp: Numbers, micro_batches: Numbers) -> Numbers:
    """The smallest `micro_batch_tokens` under which a replica's share takes this many micro-batches."""
    lengths = workload.lengths
    responses = -(-replica_units(workload, name, dp) // micro_batches) * workload.unit_responses(name)
    prompts = np.ceil(_packed_prompts(workload, name, responses))
    expected = BUDGET_SLACK * (prompts * lengths.mean_prompt + responses * lengths.mean_response)
    most = prompts * lengths.max_prompt + responses * lengths.max_response
    return np.ceil(np.clip(expected, workload.least_budget(name), most)).astype(int)


def expected_share(workload: Workload, name: str, plan: CallPlan) -> ExpectedShare:
    lengths = workload.lengths
    group_size = workload.graph.calls[name].responses
    dp = plan.layout.dp
    distribution = lengths.responses
    budget = batching_of(workload, plan).budget
    computed = workload.computed_share(name)
    if budget is None:
        prompts = workload.replica_prompts(name, dp)
        if computed < 1:  # by chance, some replica has fewer groups to skip
            excess = expected_top_score(dp) * (prompts * computed * (1 - computed)) ** 0.5
            prompts = np.clip(prompts * computed + excess, 1, prompts)
        count = np.minimum(plan.micro_batches, prompts)
        busiest = distribution.imbalance(prompts, group_size, dp)
        largest = distribution.imbalance(prompts / count, group_size, count)
        return ExpectedShare(count, prompts / count, group_size * busiest, largest)

    # No assignment can split the unit that has the longest response.
    unit = workload.unit_responses(name)
    work = workload.shape_of(name).sequence_work(workload.device, workload.dtype_bytes)
    groups = max(1, round(workload.replica_prompts(name, 1) * computed))
    longest = distribution.longest(groups, group_size)
    mean_work = distribution.expected(lambda response: work(lengths.mean_prompt, response))
    heaviest = work(lengths.mean_prompt, longest) / mean_work + unit - 1
    units = replica_units(workload, name, dp, groups)
    responses = np.maximum(units * unit, heaviest)
    tokens = responses * (lengths.mean_prompt / group_size + lengths.mean_response)
    needed = np.maximum(tokens / budget.tokens, responses / budget.responses)
    count = np.minimum(np.maximum(plan.micro_batches, np.ceil(needed - 1e-9)), units)
    prompts = _packed_prompts(workload, name, responses / count)
    largest = np.maximum(heaviest, -(-units // count) * unit) / (responses / count)
    return ExpectedShare(count, prompts, responses / count / prompts, np.maximum(1, largest))


def largest_micro_batch(workload: Workload, name: str, plan: CallPlan) -> LargestMicroBatch:
    prompt = workload.lengths.max_prompt
    response = workload.lengths.max_response
    group_size = workload.graph.calls[name].responses
    budget = batching_of(workload, plan).budget
    if budget is None:
        prompts = workload.replica_prompts(name, plan.layout.dp)
        count = np.minimum(plan.micro_batches, prompts)
        own = -(-prompts // count)
        tokens = own * (prompt + group_size * response)
        return LargestMicroBatch(tokens, own * group_size * prompt, own * group_size * response, 0, count)
    # A budget above the whole minibatch is never reached.
    responses = np.minimum(workload.replica_prompts(name, 1) * group_size, budget.responses)
    tokens = np.minimum(budget.tokens, responses * (prompt + response))
    keys = responses * prompt
    # Balancing can give a replica one unit more than its share.
    units = replica_units(workload, name, plan.layout.dp) + np.minimum(1, plan.layout.dp - 1)
    count = np.maximum(1, units * workload.least_budget(name) / tokens)
    return LargestMicroBatch(
        tokens, keys, np.minimum(tokens, responses * response), responses * response, count, BLOCK_PADDING
    )
