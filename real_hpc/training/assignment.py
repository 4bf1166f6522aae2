"""Assigns rows to bins of equal work: to a call's replicas, and to a replica's micro-batches.

A row is one response, or a whole group for a loss that needs it. Rows of one group share their prompt
if they land in one bin, so a row stays with its neighbours unless that bin is full.
"""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from real_hpc.models.spec import SequenceWork
from real_hpc.planning.plans.batching import Batching, Budget

SLACK = 1.02
"""A bin may take this multiple of the mean work before its rows go elsewhere."""


class RowSize(NamedTuple):
    group: int
    prompt_tokens: int
    response_tokens: int
    responses: int
    prompt_work: float
    response_work: float

    @staticmethod
    def of(group: int, prompt: int, responses: Sequence[int], work: SequenceWork) -> "RowSize":
        response_work = sum(work(prompt, length) for length in responses)
        return RowSize(group, prompt, sum(responses), len(responses), work(0, prompt), response_work)


def assign(rows: Sequence[RowSize], homes: Sequence[int], count: int, budget: Budget) -> list[list[int]]:
    """Each bin's rows, in order. If the budget needs more than `count` bins, more are added.

    From the largest row to the smallest, each goes to its home bin if that bin stays within the mean work,
    and otherwise to the bin that then has the least work.
    """
    bins: list[list[int]] = [[] for _ in range(count)]
    work = np.zeros(count + len(rows))
    used = np.zeros((count + len(rows), len(budget)))
    has_prompt = {row.group: np.zeros(len(work), bool) for row in rows}
    prompts = {(row.group, home): row.prompt_work for row, home in zip(rows, homes)}
    fair_work = SLACK * (sum(prompts.values()) + sum(row.response_work for row in rows)) / count
    for index in sorted(range(len(rows)), key=lambda index: -rows[index].response_work):
        row = rows[index]
        response_use = (row.response_tokens, row.responses)
        for candidates in (np.array([homes[index]]), np.arange(len(bins))):
            lacks_prompt = ~has_prompt[row.group][candidates]
            new_work = work[candidates] + row.response_work + row.prompt_work * lacks_prompt
            new_used = used[candidates] + response_use
            new_used[:, 0] += row.prompt_tokens * lacks_prompt
            # A row that is over the budget by itself gets a bin of its own.
            new_work[(new_used > budget).any(1) & (used[candidates, 1] > 0)] = math.inf
            best = new_work.argmin()
            if new_work[best] <= fair_work:
                break
        if math.isfinite(new_work[best]):
            chosen = int(candidates[best])
        else:
            chosen = len(bins)
            bins.append([])
        work[chosen] += row.response_work
        used[chosen] += response_use
        if not has_prompt[row.group][chosen]:
            work[chosen] += row.prompt_work
            used[chosen, 0] += row.prompt_tokens
        has_prompt[row.group][chosen] = True
        bins[chosen].append(index)
    return [sorted(each) for each in bins]


def packed_tokens(rows: Sequence[RowSize]) -> int:
    prompts = {row.group: row.prompt_tokens for row in rows}
    return sum(prompts.values()) + sum(row.response_tokens for row in rows)


def total_work(rows: Sequence[RowSize]) -> float:
    prompts = {row.group: row.prompt_work for row in rows}
    return sum(prompts.values()) + sum(row.response_work for row in rows)


def into_micro_batches(rows: Sequence[RowSize], batching: Batching) -> list[list[int]]:
    """Each micro-batch's rows. There is always at least one micro-batch, which may be empty."""
    if batching.budget is None or not rows:
        sizes = [row.prompt_tokens + row.response_tokens for row in rows]
        return _equal_counts(sizes, batching.micro_batches)
    count = min(len(rows), max(batching.micro_batches, -(-packed_tokens(rows) // batching.budget.tokens)))
    # Homes are consecutive runs of rows with equal work, which keeps most of a group together.
    members = Counter(row.group for row in rows)
    work = np.array([row.response_work + row.prompt_work / members[row.group] for row in rows])
    homes = ((work.cumsum() - work / 2) * count // work.sum()).astype(int).tolist()
    return [each for each in assign(rows, homes, count, batching.budget) if each]


def _equal_counts(sizes: list[int], count: int) -> list[list[int]]:
    """Without a budget, no bin gets more than its share of rows, as the memory estimate assumes."""
    count = max(1, min(count, len(sizes)))
    capacity = -(-len(sizes) // count)
    bins: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, number) for number in range(count)]
    for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
        load, number = heapq.heappop(lightest)
        bins[number].append(row)
        if len(bins[number]) < capacity:
            heapq.heappush(lightest, (load + sizes[row], number))
    return [sorted(rows) for rows in bins]
