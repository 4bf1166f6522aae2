"""The device-specific kernels and collectives against plain torch, and graph capture against a stand-in."""

import contextlib
import warnings
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from real_hpc.backend import collectives
from real_hpc.backend.attention import PaddedAttention, Segment
from real_hpc.backend.capture import StepRunner
from real_hpc.backend.decode_attention import Sight, decode_attention, masked_attention
from real_hpc.backend.linear import packed_weights, project
from real_hpc.backend.megatron import accumulate_weight_gradient
from tests.ranks import on_ranks

DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def plain_attention(q, k, v, seen):
    """Tensors are [tokens, heads, head_dim], and `seen` is [queries, keys]."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(2), v)


@pytest.mark.parametrize("window", [None, 4])
def test_bfloat16_attention_and_its_gradients_in_many_tiles(window):
    segments = [
        Segment(range(5)),
        Segment(range(5, 12), range(5)),
        Segment(range(12, 21), range(5)),
        Segment(range(21, 32)),
    ]
    seen = torch.zeros(32, 32, dtype=torch.bool)
    for tokens, prefix in segments:
        for count, token in enumerate(tokens, 1):
            seen[token, [*prefix, *tokens[:count]][-(window or 32) :]] = True
    inputs = [torch.randn(32, heads, 16).bfloat16().requires_grad_() for heads in (6, 2, 2)]
    incoming = torch.randn(32, 6, 16).bfloat16()
    with patch.multiple("real_hpc.backend.cpu.matmul_attention", TILE_QUERIES=4, TILE_SCORES=300):
        ours = PaddedAttention(segments, torch.device("cpu"), torch.bfloat16)(*inputs, window)
        gradients = torch.autograd.grad(ours, inputs, incoming)
    exact = plain_attention(*(x.double() for x in inputs), seen)
    expected = (exact.bfloat16(), *torch.autograd.grad(exact, inputs, incoming.double()))
    torch.testing.assert_close((ours, *gradients), expected, atol=0.03, rtol=0.02)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("make", [decode_attention, masked_attention])
def test_decode_attention_sees_each_row_s_own_columns(make, dtype, device):
    q, cache = torch.randn(4, 2, 3, 24).to(dtype), torch.randn(2, 5, 2, 16, 24).to(dtype)
    starts, column, prompts = torch.tensor([0, 3, 8, 9]), torch.tensor([9]), torch.tensor([4, 4, 4, 1])
    cache[:, 1:3, :, :5] = cache[:, :1, :, :5]
    q[0, 0] *= 50  # some weights underflow
    sight = Sight(starts.to(device), column.to(device), 16, prompts.to(device), 5)
    ours = make(sight, dtype)(q.to(device), cache.to(device)).cpu()
    for row, start in enumerate(starts):
        k, v = cache[:, row].transpose(1, 2).double()
        seen = (torch.arange(16) >= start) & (torch.arange(16) <= column)
        exact = plain_attention(q[row].flatten(0, 1)[None].double(), k, v, seen[None])
        tolerance = 1e-5 if dtype == torch.float32 else 0.02
        torch.testing.assert_close(ours[row].double().view_as(exact), exact, atol=tolerance, rtol=0)


def test_decode_attention_does_not_hide_a_nan():
    cache, zero = torch.ones(2, 1, 2, 16, 24), torch.zeros(1, dtype=torch.long)
    cache[0, 0, 1, 3, 0] = torch.nan
    ours = decode_attention(Sight(zero, zero + 9, 16, zero, 0), cache.dtype)(torch.ones(1, 2, 3, 24), cache)
    assert ours[0, 0].allclose(torch.ones(())) and ours[0, 1].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_packed_weights_give_the_same_product_and_do_not_outlive_their_block(dtype):
    x, weight, bias = (torch.randn(size).to(dtype) for size in ((3, 40), (70, 40), (70,)))
    with packed_weights([weight]):
        expected = (x.double() @ weight.double().T + bias).to(dtype)
        torch.testing.assert_close(project(x, weight, bias), expected)
    assert not project(x, weight.zero_()).any()


def test_bfloat16_weight_gradients_add_up_in_float32():
    inputs, gradient = torch.randint(3, (4, 600)).bfloat16(), torch.randint(3, (4, 500)).bfloat16()
    total = torch.full((500, 600), 0.001)
    accumulate_weight_gradient(inputs, gradient, total)
    assert total.equal(0.001 + gradient.float().T @ inputs.float())


def _collectives(device):
    group, rank = dist.group.WORLD, dist.get_rank()
    everyone = torch.randn(3, 93, generator=torch.Generator().manual_seed(0)).to(device)
    total, sums = everyone.sum(0), []
    # Small limits, so that these tensors go in several buckets, and all-reduce takes both its ways.
    with patch.multiple(collectives, BUCKET_BYTES=96, DIRECT_BYTES=80):
        for size in (2, 10, 11, 92):
            collectives.all_reduce(x := everyone[rank, :size].clone(), group)
            torch.testing.assert_close(x, total[:size])
            sums += x.tolist()
        # In place, as Megatron calls them.
        whole = everyone[rank].clone()
        collectives.reduce_scatter(whole.chunk(3)[rank], whole, group)
        collectives.all_gather(whole, whole.chunk(3)[rank], group, async_op=True).wait()
    torch.testing.assert_close(whole, total)
    return sums


def test_collectives_sum_and_leave_every_rank_the_same_bits(device):
    first, *others = on_ranks(3, device, _collectives)
    assert others == [first, first]


def _steps_under_a_stand_in_graph(device, fault):
    """Like CUDA's, this graph computes nothing while it is captured, and replays into fixed outputs."""
    source, output, log, capturing = torch.zeros(1), torch.zeros(1), [], []
    faulty = dist.get_rank() == 1

    class Graph:
        def replay(self):
            log.append("replay")
            output.copy_(2 * source + (faulty and fault == "differs"))

    @contextlib.contextmanager
    def capture(graph, **options):
        log.append("capture")
        if faulty and fault == "raises":
            raise RuntimeError("operation not permitted when stream is capturing")
        capturing.append(graph)
        yield
        capturing.clear()

    runner, results = StepRunner(device, dist.group.WORLD), []
    runner._capturing = True
    with (
        patch.multiple(torch.cuda, CUDAGraph=Graph, graph=capture),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        for value, rows in enumerate((8, 8, 8, 4, 4), 1):
            source.fill_(value)
            results += runner.run(lambda: (output if capturing else 2 * source,), (rows, 16))[0].tolist()
    return results, log.count("capture"), log.count("replay"), len(said)


@pytest.mark.parametrize("fault, counts", [(None, (2, 6, 0)), ("raises", (1, 0, 1)), ("differs", (1, 1, 1))])
def test_a_graph_is_checked_once_and_all_ranks_fall_back_if_one_must(fault, counts):
    assert on_ranks(2, "cpu", _steps_under_a_stand_in_graph, fault) == [([2, 4, 6, 8, 10], *counts)] * 2
