"""A delta net's convolution and recurrence in plain torch, for wherever fla's kernels do not run.

The recurrence takes the tokens in chunks (Yang et al., 2024, arXiv 2412.06464). Matmuls do the work within a
chunk, and a loop passes the state from each chunk to the next. All arithmetic is in float32.
"""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from real_hpc.backend.attention import Segment
from real_hpc.backend.device import upload
from real_hpc.core.limits import DELTA_CHUNK_TOKENS, DELTA_RUN_CHUNKS

UNIT_LENGTH_EPS = 1e-6


def convolve(x: Tensor, filters: Tensor) -> Tensor:
    """SiLU of a causal convolution of one sequence x [tokens, channels] with `filters` [channels, taps]."""
    return _Convolution.apply(x, filters)


def _weighted_sum(x: Tensor, filters: Tensor) -> Tensor:
    by_distance = filters.float().T.flip(0).contiguous()
    total = x * by_distance[0]
    for distance in range(1, len(by_distance)):
        total[distance:].addcmul_(x[:-distance], by_distance[distance])
    return total


class _Convolution(torch.autograd.Function):
    """Keeps only its inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(x, filters)
        return F.silu(_weighted_sum(x, filters), inplace=True).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, filters = ctx.saved_tensors
        sum_gradient = _weighted_sum(x, filters)
        torch.ops.aten.silu_backward.grad_input(gradient, sum_gradient, grad_input=sum_gradient)
        by_tap = [
            (sum_gradient[distance:] * x[: -distance or None]).sum(0)
            for distance in reversed(range(filters.shape[1]))
        ]
        # An input reaches later outputs, so its gradient is the same convolution backwards in time.
        sum_gradient = sum_gradient.flip(0)
        x_gradient = _weighted_sum(sum_gradient, filters).to(x.dtype).flip(0)
        return x_gradient, torch.stack(by_tap, dim=1).to(filters.dtype)


class _Chunk(NamedTuple):
    length: int
    starts_segment: bool
    has_prefix: bool


class PlainRecurrence:
    """The backward pass computes each run of chunks again, so memory holds only one run's intermediates."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        for before, segment in itertools.pairwise(segments):
            assert not segment.prefix or segment.prefix == (before.prefix or before.tokens)
        chunks = [
            _Chunk(min(DELTA_CHUNK_TOKENS, len(tokens) - start), start == 0, bool(prefix))
            for tokens, prefix in segments
            for start in range(0, len(tokens), DELTA_CHUNK_TOKENS)
        ]
        starts = range(0, len(chunks), DELTA_RUN_CHUNKS)
        self._runs = [_Run(chunks[start : start + DELTA_RUN_CHUNKS], device) for start in starts]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2], dtype=torch.float32)
        prefix_state = state
        lengths = [run.length for run in self._runs]
        outputs = []
        for run, *inputs in zip(self._runs, *(x.split(lengths) for x in (q, k, v, log_decay, beta))):
            output, state, prefix_state = checkpoint(
                run, state, prefix_state, *inputs, use_reentrant=False, preserve_rng_state=False
            )
            outputs.append(output)
        return torch.cat(outputs)


class _Run:
    """Consecutive chunks, each padded to full length. A token of zeros leaves the state as it is."""

    def __init__(self, chunks: list[_Chunk], device: torch.device) -> None:
        lengths = torch.tensor([chunk.length for chunk in chunks])
        is_token = torch.arange(DELTA_CHUNK_TOKENS) < lengths[:, None]
        self.length = int(lengths.sum())
        self._chunks = chunks
        self._slots = upload(is_token.flatten().nonzero()[:, 0], device)

    def _in_chunks(self, x: Tensor) -> Tensor:
        """From [tokens, heads, ...] to float32 [chunks, heads, tokens of a chunk, ...]."""
        padded = x.new_zeros(len(self._chunks) * DELTA_CHUNK_TOKENS, *x.shape[1:])
        chunks = padded.index_copy(0, self._slots, x).unflatten(0, (-1, DELTA_CHUNK_TOKENS))
        return chunks.transpose(1, 2).contiguous().float()

    def __call__(self, state: Tensor, prefix_state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A state is [heads, key size, value size]. `prefix_state` is the one that responses start from."""
        q, k, v, log_decay, beta = map(self._in_chunks, inputs)
        q = _for_each_value_head(_unit_length(q) * q.shape[-1] ** -0.5, v)
        k = _for_each_value_head(_unit_length(k), v)
        since_start = log_decay.cumsum(-1).exp()
        between = _decays_between(log_decay)

        # A token writes beta times what the state lacks of its value. That depends on the chunk's earlier
        # writes, through a triangular system. Its solution is linear in the state at the chunk's start.
        solution = _unit_lower_inverse(k @ k.mT * between * beta[..., None]) * beta[..., None, :]
        from_values = solution @ v
        from_state = solution * since_start[..., None, :] @ k
        keys_at_end = (k * between[..., -1, :, None]).mT

        first_states = []
        writes = []
        steps = zip(self._chunks, from_values, from_state, keys_at_end, since_start[..., -1, None, None])
        for chunk, values, reading, keys, decay in steps:
            if chunk.starts_segment:
                state = prefix_state if chunk.has_prefix else torch.zeros_like(state)
            first_states.append(state)
            writes.append(torch.baddbmm(values, reading, state, alpha=-1))
            state = torch.baddbmm(state * decay, keys, writes[-1])
            if not chunk.has_prefix:
                prefix_state = state

        output = q * since_start[..., None] @ torch.stack(first_states)
        output = output + q @ k.mT * between @ torch.stack(writes)
        by_token = output.to(inputs[2].dtype).transpose(1, 2).flatten(0, 1)
        return by_token.index_select(0, self._slots), state, prefix_state


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt()


def _for_each_value_head(x: Tensor, v: Tensor) -> Tensor:
    return x[:, :, None].expand(-1, -1, v.shape[1] // x.shape[1], -1, -1).flatten(1, 2)


def _decays_between(log_decay: Tensor) -> Tensor:
    """Entry [i, j] is what is left at token i of what token j wrote, and 0 if j comes later.

    Each entry has a sum of its own. A difference of two running sums would lose digits after a strong decay.
    """
    steps = log_decay[..., None].expand(*log_decay.shape, log_decay.shape[-1])
    return steps.tril(-1).cumsum(-2).exp().tril()


def _unit_lower_inverse(matrix: Tensor) -> Tensor:
    """Inverts the identity plus the part below the diagonal, by halves. The size must be a power of two."""
    if matrix.shape[-1] == 1:
        return torch.ones_like(matrix)
    top, bottom = matrix.chunk(2, dim=-2)
    top_left, top_right = top.chunk(2, dim=-1)
    bottom_left, bottom_right = bottom.chunk(2, dim=-1)
    first, second = _unit_lower_inverse(torch.stack([top_left, bottom_right]))
    corner = -(second @ bottom_left @ first)
    rows = torch.cat([first, torch.zeros_like(top_right)], dim=-1), torch.cat([corner, second], dim=-1)
    return torch.cat(rows, dim=-2)
