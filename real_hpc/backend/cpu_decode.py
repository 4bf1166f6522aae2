"""Attention of one new token a row over a KV cache, on CPU.

torch's kernel spends BLAS calls on every head of every row, and takes over twice as long.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

# Sums may be reordered, so that they vectorise. NaNs and infinities keep their meaning.
_FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}


@numba.njit(inline="always")
def _value(bits: np.ndarray, column: int, i: int) -> Any:
    """Numba has no bfloat16, whose bits are the upper half of a float32's."""
    return np.uint32(np.uint32(bits[column, i]) << np.uint32(32 - 8 * bits.itemsize)).view(np.float32)


@numba.njit(cache=True, nogil=True, fastmath=_FAST_MATH, error_model="numpy")
def _kernel(q: np.ndarray, cache: np.ndarray, starts: np.ndarray, stop: int) -> np.ndarray:
    output, weights, head_dim = np.zeros_like(q), np.empty(stop, np.float32), q.shape[3]
    for row, head, member in np.ndindex(q.shape[:3]):
        keys, values = cache[0, row, head, starts[row] : stop], cache[1, row, head, starts[row] : stop]
        query, total = q[row, head, member], output[row, head, member]
        peak, mass, scale = np.float32(-np.inf), np.float32(0), np.float32(head_dim**-0.5)
        for column in range(len(keys)):
            score = np.float32(0)
            for i in range(head_dim):
                score += query[i] * _value(keys, column, i)
            weights[column], peak = score, max(peak, score)
        for column in range(len(keys)):
            weight = np.exp((weights[column] - peak) * scale)
            weights[column], mass = weight, mass + weight
        # Two columns a pass, because the total goes through memory in each.
        for column in range(0, len(keys), 2):
            other = min(column + 1, len(keys) - 1)
            a, b = weights[column] / mass, weights[other] / mass * np.float32(other - column)
            for i in range(head_dim):
                total[i] += a * _value(values, column, i) + b * _value(values, other, i)
    return output


def attend(q: Tensor, cache: Tensor, starts: Tensor, stop: int) -> Tensor:
    """Each row of q [rows, KV heads, group, head_dim] sees its columns from `starts` to `stop`."""
    bits = cache.view(torch.uint16 if cache.dtype == torch.bfloat16 else torch.uint32).numpy()
    output = _kernel(q.float().contiguous().numpy(), bits, starts.numpy(), stop)
    return torch.from_numpy(output).to(q.dtype)
