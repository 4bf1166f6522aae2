"""`benchmarks.gpu`'s checks of results, on a small random model."""

import operator
import os
import sys
from collections.abc import Iterator
from unittest.mock import patch

import torch
import torch.distributed as dist

from benchmarks.common import known
from real_hpc.backend.device import check_fp8_runs_on, claim_device
from real_hpc.core.errors import UserError
from real_hpc.generation.vllm.engine import Placement
from real_hpc.generation.vllm.support import PYTHON_VARIABLE, installation_problem
from real_hpc.parallel.groups import GroupFactory, ProcessGroups
from real_hpc.parallel.layout import Layout
from real_hpc.planning.profiling.self_check import SmallModel, check_bfloat16, gaps, try_engines, try_speedups


def one_gpu() -> tuple[ProcessGroups, torch.device]:
    """A single rank never communicates, so its groups serve the CPU as well."""
    device = claim_device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    return known(GroupFactory(device).groups(Layout())), device


def vllm_python() -> str:
    return os.environ.get(PYTHON_VARIABLE, sys.executable)


def vllm_placement(device: torch.device) -> Placement | None:
    """Returns None where vLLM cannot run. A single rank needs no store."""
    return None if installation_problem(vllm_python(), device.type) else Placement(vllm_python())


def float32(small: bool) -> Iterator[str]:
    groups, device = one_gpu()
    ours = SmallModel(groups, device, torch.float32)
    cpu = SmallModel(groups, torch.device("cpu"), torch.float32)
    response, logprobs = ours.generate()
    expected, _ = cpu.generate()
    logprob_gap, gradient_gap = gaps(logprobs, ours.score(response), cpu.score(response))
    same = response.equal(expected)
    yield (
        f"{torch.cuda.get_device_name()} against the CPU: {'the same' if same else 'other'} tokens, "
        f"log-probabilities within {logprob_gap:.1g}, gradients within {gradient_gap:.1g}"
    )
    assert same and logprob_gap < 1e-3 and gradient_gap < 1e-3


def bfloat16(small: bool) -> Iterator[str]:
    yield check_bfloat16(*one_gpu())


def engines(small: bool) -> Iterator[str]:
    groups, device = one_gpu()
    yield from try_engines(groups, device, torch.bfloat16, vllm_placement(device))


def drafts(small: bool) -> Iterator[str]:
    groups, device = one_gpu()
    for method in ("ngram", "draft_model", "eagle3"):
        yield try_speedups(groups, device, torch.bfloat16, known(vllm_placement(device)), drafter=method)


def fp8(small: bool) -> Iterator[str]:
    groups, device = one_gpu()
    try:
        check_fp8_runs_on(device)
    except UserError as error:
        yield f"Not tried: {error}"
        return
    placement = known(vllm_placement(device))
    yield try_speedups(groups, device, torch.bfloat16, placement, quantization="fp8")
    yield try_speedups(
        groups, device, torch.bfloat16, placement, quantization="fp8_per_block", cache_dtype="fp8"
    )


def graphs(small: bool) -> Iterator[str]:
    groups, device = one_gpu()
    for dtype in (torch.bfloat16, torch.float32):
        model = SmallModel(groups, device, dtype)
        replay = torch.cuda.CUDAGraph.replay
        with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
            response, logprobs = model.generate()
        with patch("real_hpc.generation.builtin.runner.step_runner", return_value=operator.call):
            eager_response, eager_logprobs = model.generate()
        same = response.equal(eager_response)
        gap = float((logprobs - eager_logprobs).abs().max())
        yield (
            f"{dtype}, {replays.call_count} replays against eager steps: "
            f"{'the same' if same else 'other'} tokens, log-probabilities within {gap:.1g}"
        )
        assert replays.call_count > 8 and same and gap < 1e-3
