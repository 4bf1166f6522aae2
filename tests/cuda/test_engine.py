"""What the engine asks of a GPU: graphs, waits, kernels, connections and memory."""

import contextlib
import functools
import io
import itertools
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention.varlen import varlen_attn

from benchmarks import kernels
from real_hpc.backend import pointwise
from real_hpc.backend.attention import packed_attention
from real_hpc.backend.collectives import all_reduce
from real_hpc.backend.cuda.flash import FlashAttention, paged_flash_obstacle
from real_hpc.backend.cuda.graphs import StepGraphs
from real_hpc.backend.cuda.merged_flash import MergedFlashAttention
from real_hpc.backend.decode_attention import decode_attention, gathered_attention
from real_hpc.backend.device import release_cached_memory
from real_hpc.backend.megatron import DistributedDataParallelConfig, accumulate_weight_gradient
from real_hpc.backend.traits import CUDA
from real_hpc.core.config import OptimizerConfig
from real_hpc.generation.builtin.kv_cache import KVCache
from real_hpc.generation.builtin.runner import Runner
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.offload import Offloadable
from real_hpc.planning.plans.batching import Batching
from real_hpc.planning.profiling.self_check import SmallModel, check_bfloat16
from real_hpc.training.optimizer import ShardedAdam
from real_hpc.training.rows import Rows
from real_hpc.training.training import Minibatch, update
from tests import standin
from tests.support.models import load_shard, save_model
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT


def _generate_twice(device):
    groups = GroupFactory(device).groups(Layout(0, 1, dist.get_world_size(), 1))
    groups.open(device, "generate")
    model = SmallModel(groups, device, torch.bfloat16)
    model.generate()
    release_cached_memory(device)
    before, pools, capture = standin.counters(), [], torch.cuda.CUDAGraph.capture_begin

    def begin(graph, pool, **options):
        pools.append(pool)
        capture(graph, pool, **options)

    with (
        patch.object(Runner, "start", autospec=True, side_effect=Runner.start) as bursts,
        patch.object(torch.cuda.CUDAGraph, "capture_begin", begin),
    ):
        model.generate()
    work = [call.args[1] for call in bursts.call_args_list]
    bursts.reset_mock()
    release_cached_memory(device)
    after = standin.counters()
    buckets = {CUDA.paging.bucket(len(each.sequences)) for each in work}
    assert len(buckets) > 1, buckets
    assert after.captures - before.captures == len(buckets) and len(set(pools)) == 1, pools
    # A bucket's first step runs eagerly, and the first graph is replayed once to check it.
    assert after.replays - before.replays == sum(each.steps for each in work) - len(buckets) + 1
    assert after.device_bytes == before.device_bytes


@pytest.mark.standin_only
@pytest.mark.parametrize("tp", [1, 2])
def test_each_bucket_is_captured_once_into_one_pool_that_the_call_gives_back(tp):
    on_ranks(tp, "cuda", _generate_twice)


def _waits_between_bursts(device):
    model = SmallModel(GroupFactory(device).groups(Layout(0, 1, 1, 1)), device, torch.bfloat16)
    seen, start = [], Runner.start
    with patch.object(Runner, "start", lambda *given: (seen.append(standin.counters()), start(*given))[1]):
        model.generate()
    return {b.waits - a.waits for a, b in itertools.pairwise(seen) if a.captures == b.captures}


@pytest.mark.standin_only
def test_a_burst_of_decode_steps_waits_for_the_device_once():
    assert on_ranks(1, "cuda", _waits_between_bursts) == [{1}]


def _steps_with_a_fault(device, fault):
    graphs, calls, results = StepGraphs(device, dist.group.WORLD, 8), itertools.count(), []

    def step(x):
        y = 2 * x
        if dist.get_rank() == 1 and fault == "waits":
            y.sum().item()
        if dist.get_rank() == 1 and fault == "differs" and torch.cuda.is_current_stream_capturing():
            y = y + 1
        next(calls)
        return y

    with contextlib.redirect_stderr(io.StringIO()) as said:
        for value, rows in enumerate((8, 8, 4, 8, 4), 1):
            result = graphs.run(step, torch.full((rows,), float(value), device=device))
            all_reduce(result, dist.group.WORLD)
            results.append(result[0].item() / 2)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    # The allocator must be sound after a failed capture.
    large = torch.empty(2**26, device=device)
    reserved = torch.cuda.memory_reserved()
    del large
    release_cached_memory(device)
    assert torch.cuda.memory_reserved() < reserved - 2**27
    return results, next(calls) > 4, said.getvalue().count("without CUDA graphs")


@pytest.mark.parametrize("fault", [None, "waits", "differs"])
def test_all_ranks_decode_eagerly_if_one_cannot_use_its_graph(fault):
    fell_back = fault is not None
    assert on_ranks(2, "cuda", _steps_with_a_fault, fault) == [([2, 4, 6, 8, 10], fell_back, fell_back)] * 2


@pytest.mark.standin_only
@pytest.mark.skipif(paged_flash_obstacle(128, torch.bfloat16) is not None, reason="needs paged flash")
@pytest.mark.parametrize("rows, splits", [(1, 32), (256, 8)])
def test_paged_flash_reads_a_kv_head_once_for_its_group_and_splits_long_rows(rows, splits):
    pages = torch.zeros(2, 64, 256, 2, 128, device="cuda", dtype=torch.bfloat16)
    table = torch.arange(64, device="cuda", dtype=torch.int32).repeat(rows, 1)
    with standin.kernel_log() as log:
        decode_attention(table, table[:, 0] + 10, None, pages)(pages.new_zeros(rows, 8, 128), pages)
    grids = [kernel.grid for kernel in log if "flash_fwd_splitkv_kernel" in kernel.name]
    assert grids == [(1, splits, rows * 2)]


@pytest.mark.skipif(paged_flash_obstacle(128, torch.bfloat16) is not None, reason="needs paged flash")
@pytest.mark.parametrize("rows", [2, 64])
@pytest.mark.parametrize("kv_heads, window", [(4, None), (1, None), (2, 700), (4, 700), (2, 4096)])
def test_paged_flash_gives_every_row_its_own_result(rows, kv_heads, window):
    """torch splits long rows when there are few, and has a right output stride only for grouped queries."""
    chance = torch.Generator().manual_seed(0)
    pages = torch.randn(2, 8, 256, kv_heads, 64, generator=chance).bfloat16()
    q = 4 * torch.randn(rows, 4, 64, generator=chance).bfloat16()
    table = torch.stack([torch.randperm(8, generator=chance) for _ in range(rows)]).int()
    lengths = torch.randint(1, 2049, (rows,), generator=chance).int()
    expected = gathered_attention(table, lengths, window, pages.float())(q.float(), pages.float())
    attend = decode_attention(table.cuda(), lengths.cuda(), window, pages.cuda())
    torch.testing.assert_close(attend(q.cuda(), pages.cuda()).float().cpu(), expected, atol=0.03, rtol=0.02)


@pytest.mark.standin_only
@pytest.mark.skipif(paged_flash_obstacle(128, torch.bfloat16) is not None, reason="needs paged flash")
def test_the_stand_in_refuses_split_rows_that_share_their_output():
    pages = torch.zeros(2, 8, 256, 4, 64, device="cuda", dtype=torch.bfloat16)
    table = torch.arange(8, device="cuda", dtype=torch.int32).repeat(2, 1)
    offsets = torch.arange(3, device="cuda", dtype=torch.int32)
    paging = {"block_table": table, "seqused_k": table[:, 0] + 2000}
    with pytest.raises(RuntimeError, match="several rows to one place"):
        varlen_attn(pages.new_zeros(2, 4, 64), *pages, offsets, offsets, 1, 2048, num_splits=2, **paging)


def _check_bfloat16(device, copies_prompts):
    if not copies_prompts:
        KVCache.copy = lambda *_: None
    with patch("real_hpc.models.stage.packed_attention", wraps=packed_attention) as built:
        check_bfloat16(GroupFactory(device).groups(Layout(0, 1, 2, 1)), device)
    last_pass = {type(packed_attention(*each.args)) for each in built.call_args_list[-2:]}
    assert last_pass == {FlashAttention, MergedFlashAttention}


def test_bfloat16_follows_float32_in_generation_and_gradients():
    """The check raises if they are apart by more than rounding, so a planted fault must make it raise."""
    on_ranks(2, "cuda", _check_bfloat16, 1)
    with pytest.raises(AssertionError, match="off by more than rounding"):
        on_ranks(2, "cuda", _check_bfloat16, 0)


def test_a_wrong_fused_kernel_is_found_and_not_used(capsys):
    x = torch.randn(3, 8, device="cuda")
    pointwise.fused_kernels_work.cache_clear()
    with patch.object(pointwise.fused, "_swiglu", torch.mul):
        torch.testing.assert_close(pointwise.swiglu(x), torch.nn.functional.silu(x[:, :4]) * x[:, 4:])
    pointwise.fused_kernels_work.cache_clear()
    assert "without fused rotary and SwiGLU" in capsys.readouterr().err


@pytest.mark.standin_only
def test_a_weight_gradient_is_one_matmul_with_no_temporary():
    inputs, total = torch.ones(8, 1024, device="cuda").bfloat16(), torch.zeros(1024, 1024, device="cuda")
    accumulate_weight_gradient(inputs, inputs, total)
    torch.cuda.reset_peak_memory_stats()
    with standin.kernel_log() as log:
        accumulate_weight_gradient(inputs, inputs, total)
    assert len(log) == 1 and torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def _second_update(device, folder, layout):
    pipeline = load_shard(folder, layout, device, dtype=torch.bfloat16)
    pipeline.groups.open(device, "train")
    # Small buckets, as a large model has many.
    config = functools.partial(DistributedDataParallelConfig, bucket_size=4000)
    with patch(
        "real_hpc.training.data_parallel.DistributedDataParallelConfig",
        config,
    ):
        optimizer = ShardedAdam(pipeline, OptimizerConfig())
    ids = torch.randint(60, (4, 3, 9))
    batch = Minibatch(Rows.of_groups(ids[:, 0], ids[:, 1:]), torch.ones(4, device=device))
    for _ in range(2):
        before = standin.counters().waits
        with standin.kernel_log() as log:
            update(
                pipeline,
                optimizer,
                batch,
                lambda logprobs, _: {"loss": logprobs.sum()},
                1e-3,
                Batching(3),
                False,
            )
        waits = standin.counters().waits - before
    optimizer.gather_weights()
    return waits, [kernel.name for kernel in log]


@pytest.mark.standin_only
@pytest.mark.parametrize("layout", [Layout(0, 1, 1, 1), Layout(0, 2, 2, 2)])
def test_an_update_waits_for_the_device_once(layout, tmp_path):
    results = on_ranks(layout.size, "cuda", _second_update, save_model(tmp_path / "model", "llama3"), layout)
    assert [waits for waits, _ in results] == [1] * layout.size


@pytest.mark.standin_only
def test_new_weights_are_gathered_amid_the_next_forward_pass(tmp_path):
    (_, names), _ = on_ranks(
        2, "cuda", _second_update, save_model(tmp_path / "model", "llama3"), Layout(0, 2, 1, 1)
    )
    attention = [at for at, name in enumerate(names) if "flash_fwd" in name]
    assert sum("nccl" in name.lower() for name in names[attention[0] : attention[4]]) >= 4


def _count_kernels(device, model):
    return kernels.compare(model, device)


@pytest.mark.standin_only
@pytest.mark.parametrize("model", ["qwen2_5_0_5b", "qwen3_0_6b", "qwen3_30b_a3b"])
def test_the_analytic_profile_has_the_counted_kernels_and_bytes(model):
    for name, counted, modelled in on_ranks(1, "cuda", _count_kernels, model)[0]:
        if "decode" in name and paged_flash_obstacle(128, torch.bfloat16):
            continue
        # The head takes a few more kernels for each block of rows.
        assert abs(modelled.kernels - counted.kernels) <= (5 if "head" in name else 0), name
        assert modelled.row_bytes == pytest.approx(counted.row_bytes, rel=0.03), name


@pytest.mark.standin_only
@pytest.mark.parametrize("model", ["olmo3_32b", "gemma3_27b"])
def test_layers_with_float32_norms_have_the_counted_kernels_and_bytes(model):
    passes = {name: works for name, *works in on_ranks(1, "cuda", _count_kernels, model)[0]}
    for counted, modelled in (passes["layer_forward"], passes["layer_backward"]):
        assert modelled.kernels == counted.kernels
        assert modelled.row_bytes == pytest.approx(counted.row_bytes, rel=0.03)


@pytest.mark.standin_only
def test_offloading_pins_what_it_holds_and_no_power_of_two():
    x = torch.arange(33 * 2**18 + 7, device="cuda", dtype=torch.float32)
    expected, before = x.cpu(), standin.counters().pinned_bytes
    memory = Offloadable([x], x.device, changes=True)
    assert standin.counters().pinned_bytes - before < x.nbytes + 2**20
    memory.release()
    memory.restore()
    assert x.cpu().equal(expected)


@pytest.mark.standin_only
def test_full_size_calls_stay_within_their_memory_estimates():
    """On torch's real allocator. Values are skipped above the limit, which only a new process can set."""
    program = """
from benchmarks.memory import L8, LONG_PROMPTS, claim_device, compare
TRAIN = "actor_train", (4, 4, 1), 1, 0
for case in [
    (L8, "bfloat16", 8192, 1, 4, "actor_train", (4, 4, 1), 1, 1),
    (L8, "bfloat16", 8192, 4, 1, "reference_infer", (1, 1, 1), 2, 0),
    (L8, "bfloat16", 1024, 8, 8, "actor_generate", (1, 2, 1), 2, 0),
    ("model@actor=gemma3_27b actor.config.num_hidden_layers=6", "bfloat16", 8192, 1, 4, *TRAIN),
    ("model@actor=olmo3_7b actor.config.num_hidden_layers=8", "bfloat16", 8192, 1, 4, *TRAIN),
    ("model@actor=qwen3_30b_a3b", "bfloat16", 4096, 16, 1, "actor_train", (16, 1, 1, 1, 16), 1, 0),
    (LONG_PROMPTS, "bfloat16", 36864, 1, 16, "actor_train", (2, 2, 1, 4), 1, 0, 36864),
]:
    traced, estimate = compare(case, claim_device("cuda", 0))
    assert traced <= estimate <= 1.15 * traced, (case, traced, estimate)
"""
    environment = os.environ | {"STANDIN_VALUE_LIMIT": "4194304"}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True, timeout=280)
