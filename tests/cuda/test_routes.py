"""Reporting routes costs a GPU neither its decode graphs nor a further wait."""

import itertools
from unittest.mock import patch

import pytest
import torch

from real_hpc.backend.grouped import mix_all
from real_hpc.core.limits import Paging
from real_hpc.generation.builtin.engine import BuiltinEngine
from real_hpc.generation.builtin.runner import Runner
from real_hpc.generation.interface import Capacity, Request, run_requests
from real_hpc.generation.sampling import Sampling
from real_hpc.models import experts
from real_hpc.parallel.layout import Layout
from tests import standin
from tests.support.models import load_shard, save_model
from tests.support.ranks import on_ranks


def _on_hopper_and_ampere(device, folder):
    """Before Hopper, a graph computes the experts with other kernels. On a GPU those round differently."""
    on_hopper = _later_bursts(device, folder)
    with (
        patch.object(torch.cuda, "get_device_capability", return_value=(8, 0)),
        patch.object(experts, "mix_all", side_effect=lambda *inputs: 1.02 * mix_all(*inputs)) as mixed,
    ):
        on_ampere = _later_bursts(device, folder)
    assert mixed.called
    return on_hopper, on_ampere


def _later_bursts(device, folder):
    """The waits and the replayed graphs of each burst after the first."""
    pipeline = load_shard(folder, Layout(), device, dtype=torch.bfloat16)
    paging = Paging(page_tokens=256, prefill_tokens=16, burst_steps=3, pads_rows=True)
    engine = BuiltinEngine(pipeline.stage, pipeline.groups, Capacity(512, reports_routes=True), paging)
    seen = []
    start = Runner.start

    def counting_start(*arguments):
        seen.append(standin.counters())
        return start(*arguments)

    with patch.object(Runner, "start", counting_start):
        [output] = run_requests(engine, [Request((3, 4, 5), 0, routes_from=0)], Sampling(12))
    assert output.routes.shape == (14, 2, 3)
    assert all(len(set(chosen)) == 3 for chosen in output.routes.reshape(-1, 3).tolist())
    return [(b.waits - a.waits, b.replays - a.replays) for a, b in itertools.pairwise(seen[1:])]


@pytest.mark.standin_only
def test_a_burst_with_routes_replays_its_graphs_and_waits_once(tmp_path):
    [(on_hopper, on_ampere)] = on_ranks(1, "cuda", _on_hopper_and_ampere, save_model(tmp_path, "qwen3_moe"))
    assert on_hopper == on_ampere == [(1, 3), (1, 3)]
