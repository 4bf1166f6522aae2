"""Packing prompts and responses into micro-batches."""

import torch

from real_hpc.data.packing import balance, pack, packed_lengths
from real_hpc.data.store import padded
from tests.support.models import SHAPE


def test_pad_equal_to_eos_keeps_every_loss_token():
    response = padded([[7, 2], [7, 8, 9, 2]], 4)[None]
    packed = pack(torch.tensor([[1, 5, 2, 6]]), response, SHAPE, 4, torch.device("cpu"))
    assert packed.unpack(torch.ones(6)).sum(2).tolist() == [[2, 4]]
    assert packed.tokens.tolist() == [1, 5, 2, 6, 7, 7, 8, 9]  # the shared prompt comes once
    assert packed_lengths(torch.tensor([[1, 5, 2, 6]]), response, SHAPE) == [8]


def test_micro_batches_are_balanced_by_tokens():
    assert balance([30, 1, 2, 7, 20, 3], 2) == [[0, 1, 2], [3, 4, 5]]
    assert balance([], 4) == [[]]
