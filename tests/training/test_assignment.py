"""Assigning rows to micro-batches and replicas."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from real_hpc.models.blocks.attention import Attention
from real_hpc.models.spec import SequenceWork
from real_hpc.planning.plans.batching import ASSIGNED_ROWS, Batching, Budget
from real_hpc.training.assignment import RowSize, assign, into_micro_batches, packed_tokens

ATTENTION = 7.5e-5  # of Llama 3 8B
WORK = SequenceWork({Attention(4096, 32, 8, 128): ATTENTION})


def rows_of(groups):
    return [
        RowSize.of(n, prompt, [length], WORK) for n, (prompt, group) in enumerate(groups) for length in group
    ]


def work_of(rows):
    """Counted token by token."""
    prompts = {row.group: row.prompt_tokens for row in rows}.values()
    spans = [(0, length) for length in prompts] + [(row.prompt_tokens, row.response_tokens) for row in rows]
    return sum(length + ATTENTION * np.arange(start, start + length).sum() for start, length in spans)


@given(
    st.lists(st.tuples(st.integers(1, 40), st.lists(st.integers(0, 60), min_size=1, max_size=8)), max_size=8),
    st.integers(1, 6),
    st.integers(100, 400),
    st.integers(1, 9),
)
def test_micro_batches_keep_every_limit_and_every_row(groups, count, tokens, responses):
    rows = rows_of(groups)
    bins = into_micro_batches(rows, Batching(count, Budget(tokens, responses)))
    assert bins and sorted(row for each in bins for row in each) == list(range(len(rows)))
    for own in ([rows[row] for row in each] for each in bins):
        assert packed_tokens(own) <= tokens
        assert len(own) <= responses


def test_equal_groups_stay_whole_where_they_can_and_a_row_over_the_budget_is_alone():
    rows = rows_of([(10, [5] * 4)] * 4)
    assert into_micro_batches(rows, Batching(1, Budget(60, 99))) == [list(range(8)), list(range(8, 16))]
    assert into_micro_batches(rows, Batching(8, Budget(60, 99))) == [[n, n + 1] for n in range(0, 16, 2)]
    assert sorted(into_micro_batches(rows_of([(10, [500, 5, 5])]), Batching(1, Budget(60, 9)))) == [
        [0],
        [1, 2],
    ]


def test_a_long_prompt_counts_once_for_all_its_responses():
    rows = rows_of([(32768, [256] * 16)])
    assert into_micro_batches(rows, Batching(1, Budget(32768 + 16 * 256, 99))) == [list(range(16))]


def test_without_a_budget_micro_batches_have_equal_counts_and_close_sizes():
    rows = rows_of([(0, [length]) for length in (30, 1, 2, 7, 20, 3)])
    assert into_micro_batches(rows, Batching(2)) == [[0, 1, 2], [3, 4, 5]]
    assert into_micro_batches([], Batching(4)) == [[]]


@pytest.mark.parametrize("prompts, replicas", [(8, 8), (32, 8), (32, 32), (4, 16), (128, 64), (1, 4)])
@pytest.mark.parametrize("seed", range(3))
def test_the_fullest_replica_has_at_most_a_tenth_more_than_the_mean(prompts, replicas, seed):
    """Unless one response alone has more. Lengths are log-normal, and a group shares 2/3 of the variance."""
    random = np.random.default_rng(seed)
    scores = (2 / 3) ** 0.5 * random.normal(size=(prompts, 1)) + random.normal(size=(prompts, 16)) / 3**0.5
    lengths = np.clip(2000 * np.exp(0.9 * scores), 1, 16384).astype(int).tolist()
    rows = rows_of([(200, group) for group in lengths])
    homes = [row.group * replicas // prompts for row in rows]
    bins = assign(rows, homes, replicas, Budget(math.inf, ASSIGNED_ROWS * 16 * -(-prompts // replicas)))
    works = [work_of([rows[row] for row in each]) for each in bins]
    assert len(bins) == replicas
    assert max(works) <= max(1.1 * np.mean(works), 1.001 * max(work_of([row]) for row in rows))
