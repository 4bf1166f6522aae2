"""What a rank sets up and measures on its GPU, at sites that differ."""

import json
import os
import subprocess
import sys

import pytest
import torch

from real_hpc.backend.attention import Segment, packed_attention
from real_hpc.backend.device import SIDE_COPY_BYTES, SideCopier, make_deterministic
from real_hpc.core.files import read_json
from real_hpc.generation.vllm.process import Child
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.planning.profiling.self_check import check_bfloat16
from tests import standin
from tests.support.ranks import on_ranks
from tests.support.runs import REAL_HPC, ROOT, prepare, tiny

PROBE = """
import json, os, resource, torch
import torch.distributed as dist
from real_hpc.backend.device import claim_device, measure_memory

def switches():
    compiled = getattr(torch.backends, "python_native", None)
    return [torch.backends.cuda.cudnn_sdp_enabled(), compiled.triton.enabled if compiled else None]

resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]))
found = {"before": switches()}
device = claim_device("cuda", 3)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.zeros(2**20, device=device))
found |= {"after": switches(), "index": device.index, "environment": dict(os.environ)}
found |= {"locked": resource.getrlimit(resource.RLIMIT_MEMLOCK), "memory": measure_memory(device)}
print(json.dumps(found), flush=True)
os._exit(0)
"""


@pytest.fixture(scope="module")
def fourth_rank():
    """What the fourth rank of a node finds, where each task sees one GPU and may lock little memory."""
    kept = ("PATH", "PYTHONPATH", "HOME", "LD_PRELOAD", "LD_LIBRARY_PATH", "STANDIN_BUILD")
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    environment |= {"CUDA_VISIBLE_DEVICES": "0", "STANDIN_CHARGE": "1", "STANDIN_COMMUNICATOR_MB": "1140"}
    output = subprocess.check_output([sys.executable, "-c", PROBE], env=environment, timeout=200)
    return json.loads(output.splitlines()[-1])


def test_a_rank_takes_its_one_visible_gpu_and_may_lock_all_the_memory_that_the_node_allows(fourth_rank):
    soft, hard = fourth_rank["locked"]
    assert fourth_rank["index"] == 0
    assert soft == hard != 4096


def test_the_product_and_not_the_stand_in_turns_off_cudnn_attention_and_triton(fourth_rank):
    assert fourth_rank["before"] in ([True, True], [True, None])
    assert not any(fourth_rank["after"])
    assert "TORCH_" not in (ROOT / "tests/standin/run").read_text()


def test_torch_leaves_a_waiting_rank_to_its_supervisor_and_copies_have_their_own_queues(fourth_rank):
    environment = fourth_rank["environment"]
    assert environment["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == environment["TORCH_NCCL_DUMP_ON_TIMEOUT"] == "0"
    assert 86400 < int(environment["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"]) < 2**31 / 1000  # torch counts in ms
    assert environment["CUDA_DEVICE_MAX_COPY_CONNECTIONS"] == "8"


@pytest.mark.standin_only
def test_the_memory_outside_torch_is_measured(fourth_rank):
    assert fourth_rank["memory"] == [81000 * 2**20, 600e6 + 1140e6]


@pytest.mark.standin_only
def test_an_old_driver_ends_the_run_at_once_and_names_the_build_to_install(assets, tmp_path):
    folder = prepare(tmp_path / "run", tiny(assets, "sft"), device="cuda")
    environment = os.environ | {"STANDIN_DRIVER": "12040"}
    for command in ([sys.executable, "-m", "real_hpc.jobs.execute", folder.path], [REAL_HPC, "doctor"]):
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
        assert result.returncode and "Traceback" not in result.stderr
        assert "supports CUDA 12.4" in (said := result.stdout + result.stderr) and "+cu126" in said
    assert read_json(folder.failure)["kind"] == "repeats"


@pytest.mark.standin_only
def test_a_rescue_copies_through_memory_that_was_pinned_beforehand():
    weights = torch.arange(SIDE_COPY_BYTES // 4 + 7, device="cuda", dtype=torch.float32)
    copier = SideCopier(weights.device)
    before = standin.counters()
    pieces = [(piece.is_pinned(), piece.clone()) for piece in copier.pieces(weights)]
    after = standin.counters()
    assert (after.pinned_bytes, after.kernels) == (before.pinned_bytes, before.kernels)
    assert [is_pinned for is_pinned, _ in pieces] == [True, True]
    assert torch.cat([piece for _, piece in pieces]).equal(weights.cpu())


def _backward_blocks(device):
    """How many blocks of the flash kernel add to one query's gradient."""
    q = torch.zeros(1024, 64, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    attend = packed_attention([Segment(range(1024))], 64, device, q.dtype)
    with standin.without_values(), standin.kernel_log() as log:
        attend(q, q, q, None).backward(q.detach())
    [blocks] = [kernel.grid[0] for kernel in log if "flash_bwd_dq_dk_dv" in kernel.name]
    return blocks


def _blocks_before_and_after(device):
    before = _backward_blocks(device)
    make_deterministic(device)
    check_bfloat16(GroupFactory(device).groups(Layout(0, 1, 1, 1)), device)
    return before, _backward_blocks(device)


@pytest.mark.standin_only
def test_deterministic_training_takes_flash_s_ordered_backward_pass():
    """That pass has a block for each processor and not for each 128 keys, and each has its own total."""
    assert on_ranks(1, "cuda", _blocks_before_and_after) == [(1024 // 128, -(-132 // 64))]


def test_a_closed_vllm_child_leaves_no_pinned_range_behind():
    for _ in range(2):  # the second bucket gets the address of the first
        child = Child("true", 0, torch.device("cuda", 0))
        assert child.bucket.is_pinned()
        child.close()
        child.close()
        assert not child.bucket.is_pinned()
        del child
