"""Attention to prompts that are too long to copy for each response."""

import dataclasses
import random
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from benchmarks.memory import Tracer
from real_hpc.backend.attention import Segment, packed_attention
from real_hpc.backend.shared_prompts import MergedAttention
from real_hpc.backend.traits import TRAITS
from tests import standin
from tests.support.attention import assert_attends_as_plain_torch


def segments_of(groups):
    """Each group is a prompt's length, followed by its responses' lengths."""
    segments = []
    for prompt, *responses in groups:
        start = segments[-1].tokens.stop if segments else 0
        prefix = range(start, start + prompt)
        segments.append(Segment(prefix))
        for length in responses:
            start = segments[-1].tokens.stop
            segments.append(Segment(range(start, start + length), prefix))
    return segments


def assert_merges_correctly(groups, window, head_dim, dtype, device):
    segments = segments_of(groups)
    small_tiles = dataclasses.replace(TRAITS[device], widened_elements=6 * 5 * 5)
    with patch("real_hpc.backend.attention.most_copied_keys", return_value=0):
        kernel = packed_attention(segments, head_dim, torch.device(device), dtype)
    assert isinstance(kernel, MergedAttention)
    with patch.dict(TRAITS, {device: small_tiles}):
        assert_attends_as_plain_torch(kernel, segments, window, head_dim, dtype, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window, head_dim", [(None, 16), (None, 4), (1, 16), (2, 16), (9, 20), (4, 264)])
def test_merged_attention_and_its_gradients(window, head_dim, dtype, device):
    """A window of 9 covers the second and the fourth group whole, and the first has the shortest prompt."""
    groups = [(2, 12, 1), (4, 5, 3), (6,), (3, 1, 2, 6), (11, 7, 2)]
    assert_merges_correctly(groups, window, head_dim, dtype, device)


@pytest.mark.parametrize("seed", range(10))
def test_random_groups_and_windows(seed, device):
    draw = random.Random(seed)
    groups = [[draw.randint(1, 12) for _ in range(size)] for size in (3, *draw.choices(range(1, 5), k=2))]
    draw.shuffle(groups)
    assert_merges_correctly(groups, draw.randint(2, 20), 8, torch.bfloat16, device)


def _memory(segments, window, device):
    """The bytes that attention keeps for its backward pass, and its peak over both passes."""
    tokens = segments[-1].tokens.stop
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    kernel = packed_attention(segments, 8, torch.device(device), dtype)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    without_values = standin.without_values() if device == "cuda" and standin.ACTIVE else nullcontext()
    with without_values, Tracer() as tracer:
        q, k, v = (torch.ones(tokens, 1, 8, dtype=dtype, device=device, requires_grad=True) for _ in range(3))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = kernel(q, k, v, window)
        output.backward(output.detach())
    return sum(saved.values()) / q.nbytes, tracer.peak / q.nbytes


@pytest.mark.parametrize("window", [None, 1024])
def test_sixteen_responses_hold_a_long_prompt_s_keys_once(window, device):
    """Copies of the prompt would take 14 times the keys. On CPU, the prompt is shorter to save time."""
    prompt = 32768 if device == "cuda" else 2048
    with patch.dict(TRAITS, cpu=dataclasses.replace(TRAITS["cpu"], widened_elements=2**16)):
        saved, peak = _memory(segments_of([(prompt, *[prompt // 128] * 16)]), window, device)
    queries_and_output = 2
    logsumexp = 1 / 4 if device == "cuda" else 1 / 8
    assert saved - queries_and_output - logsumexp <= 1.2 * 2
    if device == "cuda":
        # Besides what is saved, there are the three gradients, and the prompt's share of two of them.
        assert peak - saved <= 1.2 * (3 + 2)
