"""The device-specific kernels and collectives against plain torch."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers.models.llama.modeling_llama import rotate_half

from real_hpc.backend import collectives, pointwise
from real_hpc.backend.attention import Segment, packed_attention
from real_hpc.backend.decode_attention import decode_attention, gathered_attention
from real_hpc.backend.device import host_buffers
from real_hpc.backend.linear import packed_weights, project
from real_hpc.backend.megatron import accumulate_weight_gradient
from tests.support.attention import assert_attends_as_plain_torch, plain_attention
from tests.support.ranks import on_ranks

DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window, head_dim", [(None, 16), (4, 16), (None, 4), (4, 20), (None, 264)])
def test_packed_attention_and_its_gradients(window, head_dim, dtype, device):
    segments = [
        Segment(range(5)),
        Segment(range(5, 12), range(5)),
        Segment(range(12, 21), range(5)),
        Segment(range(21, 32)),
    ]
    kernel = packed_attention(segments, head_dim, torch.device(device), dtype)
    with patch.multiple("real_hpc.backend.cpu.matmul_attention", TILE_QUERIES=4, TILE_SCORES=300):
        assert_attends_as_plain_torch(kernel, segments, window, head_dim, dtype, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("make", [decode_attention, gathered_attention])
@pytest.mark.parametrize("window, head_dim", [(None, 24), (70, 24), (None, 4)])
def test_decode_attention_sees_each_row_s_own_pages(make, window, head_dim, dtype, device):
    q, pages = torch.randn(4, 6, head_dim).to(dtype), torch.randn(2, 7, 256, 2, head_dim).to(dtype)
    table = torch.tensor([[5, 0, 3], [5, 1, 6], [2, 6, 6], [4, 6, 6]], dtype=torch.int32)
    lengths = torch.tensor([600, 257, 256, 1], dtype=torch.int32)
    q[0, 0] *= 20  # some weights underflow
    with patch("real_hpc.backend.decode_attention.GATHERED_TOKENS", 3 * 768):
        kernel = make(table.to(device), lengths.to(device), window, pages.to(device))
    ours = kernel(q.to(device), pages.to(device)).cpu()
    for row, length in enumerate(lengths):
        k, v = pages[:, table[row]].flatten(1, 2)[:, :length][:, -(window or length) :].double()
        exact = plain_attention(q[row, None].double(), k, v, torch.ones(1, len(k), dtype=torch.bool))
        tolerance = 1e-5 if dtype == torch.float32 else 0.02
        torch.testing.assert_close(ours[row, None].double(), exact, atol=tolerance, rtol=0)


def test_decode_attention_does_not_hide_a_nan():
    pages, table = torch.ones(2, 1, 16, 2, 24), torch.zeros(1, 1, dtype=torch.int32)
    pages[0, 0, 3, 1, 0] = torch.nan
    ours = decode_attention(table, table[0] + 10, None, pages)(torch.ones(1, 6, 24), pages)
    assert ours[0, :3].allclose(torch.ones(())) and ours[0, 3:].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_rotary_and_swiglu_and_their_gradients_are_those_of_transformers(dtype, device):
    x = torch.randn(5, 4, 12).to(device, dtype).requires_grad_()
    phase = torch.randn(5, 1, 6).to(device, dtype)
    cos, sin = phase.cos().repeat(1, 1, 2), phase.sin().repeat(1, 1, 2)
    signed_sin = torch.cat([-phase.sin(), phase.sin()], -1)
    gate, up = x.float().flatten(1).chunk(2, 1)
    pairs = [
        (
            pointwise.rotate(x[:, :3], cos, signed_sin),
            x[:, :3].float() * cos + rotate_half(x[:, :3].float()) * sin,
        ),
        (pointwise.swiglu(x.flatten(1)), torch.nn.functional.silu(gate) * up),
    ]
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    for ours, plain in pairs:
        incoming = torch.randn_like(ours)
        actual, expected = (
            (y.to(dtype), *torch.autograd.grad(y.to(dtype), x, incoming)) for y in (ours, plain)
        )
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert device == "cpu" or pointwise.fused_kernels_work(x.device, dtype)


@pytest.mark.parametrize("size", [0, 1000, 2**20, 5 * 2**20 + 3])
def test_host_buffers_lose_under_a_mebibyte_to_rounding(size):
    sizes = [len(buffer) for buffer in host_buffers(size, torch.device("cpu"))]
    assert sum(sizes) == size and sum(1 << (each - 1).bit_length() for each in sizes) < size + 2**20


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("rows", [1, 2, 3, 9, 17, 200])
def test_packed_weights_give_the_same_product_and_do_not_outlive_their_block(dtype, threads, rows):
    x, weight, bias = (torch.randn(size).to(dtype) for size in ((rows, 40), (70, 40), (70,)))
    with patch("torch.get_num_threads", return_value=threads), packed_weights([weight]):
        expected = (x.double() @ weight.double().T + bias).to(dtype)
        torch.testing.assert_close(project(x, weight, bias), expected)
    assert not project(x, weight.zero_()).any()


def test_bfloat16_weight_gradients_add_up_in_float32(device):
    inputs, gradient = torch.randint(3, (4, 600)).bfloat16(), torch.randint(3, (4, 500)).bfloat16()
    total = torch.full((500, 600), 0.001, device=device)
    accumulate_weight_gradient(inputs.to(device), gradient.to(device), total)
    assert total.cpu().equal(0.001 + gradient.float().T @ inputs.float())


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


@pytest.mark.slow
def test_collectives_sum_and_leave_every_rank_the_same_bits(device):
    first, *others = on_ranks(3, device, _collectives)
    assert others == [first, first]
