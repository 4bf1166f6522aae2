"""The commands, as a user runs them on GPUs."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks.common import planned_run
from real_hpc.core.files import read_json
from real_hpc.core.identity import RankIdentity
from real_hpc.core.run_folder import RunFolder
from real_hpc.experiment import Experiment
from real_hpc.planning.estimate.connections import COMMUNICATOR_BYTES, CONTEXT_BYTES, LINK_BYTES
from real_hpc.planning.estimate.simulation import new_simulation, play
from real_hpc.planning.estimate.simulator import plan_table
from real_hpc.planning.plans.changes import read_changes
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.plans.plan import read_plan
from real_hpc.planning.plans.steps import iteration_steps, saving_steps
from real_hpc.rollout.rounds import Round
from real_hpc.runtime.worker import Worker
from tests import standin
from tests.support.models import save_model
from tests.support.plain import Plain
from tests.support.ranks import Execution, on_ranks, require_devices
from tests.support.runs import (
    ROOT,
    assert_same_run,
    call,
    cli,
    in_process,
    logs_of,
    metrics_of,
    prepare,
    run,
    tiny,
    tokens_of,
    weights_of,
)


@pytest.fixture(scope="module")
def flash_assets(assets, tmp_path_factory):
    """Models whose heads the paged flash kernel takes. They have one shape, so they share a profile."""
    root = tmp_path_factory.mktemp("flash")
    for seed, name in enumerate(("actor", "critic", "reward")):
        save_model(root / name, "llama3", score=name != "actor", seed=seed, num_hidden_layers=2)
    for name in ("prompts.jsonl", "pairs.jsonl"):
        (root / name).write_bytes((assets / name).read_bytes())
    return root


class _OnGivenTokens(Plain):
    """Plain torch in float32 on the CPU. It takes a run's responses, because rounding flips some tokens."""

    def __init__(self, assets, folder):
        super().__init__(assets, folder.read_config())
        self._responses = (response for _, _, response in tokens_of(folder))
        self.same_tokens, self.scores = [], []

    def generate(self, prompt, name):
        response = next(self._responses)
        for at, token in enumerate(response):
            self.same_tokens.append(token == self.next_token(prompt, response[:at], name, self.actor))
        self.scores.append(self.score(prompt, response))
        return response


def _assert_follows_the_cpu_on_its_own_tokens(folder, assets):
    plain = _OnGivenTokens(assets, folder).run()
    exported = weights_of(folder)
    start, expected = (dict(model.named_parameters()) for model in (plain.reference, plain.actor))
    update = torch.cat([(expected[name] - start[name]).flatten() for name in exported])
    error = torch.cat([(expected[name] - exported[name]).flatten() for name in exported])
    rewards = np.reshape(plain.scores, (3, -1)).mean(1)
    assert np.mean(plain.same_tokens) > 0.9
    assert metrics_of(folder, "reward") == pytest.approx(rewards, abs=0.03)
    assert metrics_of(folder, "loss") == pytest.approx(plain.losses, abs=0.02)
    # A run that did not train would be off by the whole update.
    assert error.norm() < 0.25 * update.norm()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "dpo"])
def test_a_searched_run_follows_the_cpu(algorithm, dtype, flash_assets, profile_cache, tmp_path):
    overrides = tiny(flash_assets, algorithm) + ["algorithm.group_size=3"] * (algorithm == "grpo")
    expected, folder = run(tmp_path / "cpu", overrides), RunFolder(tmp_path / "cuda")
    cluster = ["cluster.device=cuda", f"cluster.devices_per_node={min(2, torch.cuda.device_count())}"]
    paths = [f"run_dir={folder.path}", f"profile.cache_dir={profile_cache}"]
    in_process("run", *overrides, *cluster, *paths, f"dtype={dtype}", "plan.seconds=1")
    assert "search" in read_json(folder.plan)
    logs = "".join(log.read_text() for log in folder.logs.iterdir())
    assert "without CUDA graphs" not in logs and "without fused" not in logs
    if dtype == "float32":
        assert_same_run(folder, expected)
    elif algorithm == "dpo":
        assert metrics_of(folder, "loss") == pytest.approx(metrics_of(expected, "loss"), abs=0.02)
    else:
        _assert_follows_the_cpu_on_its_own_tokens(folder, flash_assets)
        assert metrics_of(folder, "kl")[0] == pytest.approx(0, abs=0.05)
        assert metrics_of(folder, "skipped_updates") == [0] * 3


@pytest.mark.standin_only
@pytest.mark.timeout(600)
def test_a_plan_is_replaced_before_it_trains_if_less_is_free_than_planned(
    flash_assets, profile_cache, tmp_path
):
    """It has one GPU, because the estimate of links is only an upper bound."""
    overrides = [*tiny(flash_assets, "grpo"), "algorithm.group_size=3", "dtype=bfloat16", "iterations=1"]
    overrides += ["context_length=8192", "generation.max_new_tokens=8000", "plan.seconds=1"]
    overrides += ["cluster.device=cuda", "cluster.devices_per_node=1", f"profile.cache_dir={profile_cache}"]
    folder = planned_run(tmp_path / "run", overrides).folder
    planned = PlanDocument.read(folder.plan).estimate
    # The plan would fit this device, with 40 MB to spare, if the context took what it was charged.
    total_bytes = (planned.peak_memory_bytes + 40e6) / 0.95
    sizes = {"STANDIN_MIB": total_bytes // 2**20, "STANDIN_CONTEXT_MB": CONTEXT_BYTES / 1e6 + 100}
    job = Execution(folder, {"STANDIN_CHARGE": "1"} | {name: str(int(size)) for name, size in sizes.items()})
    assert job.wait(500) == [0] and folder.finished.exists(), logs_of(folder)
    [change] = read_changes(folder.plan_changes)
    assert (change.iteration, change.action) == (0, "switch") and "less free memory" in change.reason
    assert PlanDocument.read(folder.plan).estimate.peak_memory_bytes < planned.peak_memory_bytes - 55e6
    assert not folder.restarts.exists()


def test_a_deterministic_run_repeats_bit_for_bit_and_keeps_its_graphs(flash_assets, tmp_path):
    overrides = [
        *tiny(flash_assets, "grpo"),
        "algorithm.group_size=3",
        "generation.top_p=0.9",
        "iterations=2",
    ]
    overrides += ["dtype=bfloat16", "runtime.deterministic=true"]
    ranks = min(2, torch.cuda.device_count())
    first, second = (run(tmp_path / name, overrides, device="cuda", ranks=ranks) for name in "ab")
    assert_same_run(first, second, exactly=True)
    assert "without CUDA graphs" not in logs_of(first)


def _connections_after_loading_and_at_the_end(device, path):
    experiment, rank = Experiment.load(folder := RunFolder(path)), dist.get_rank()
    workload, plan = experiment.workload, read_plan(folder.plan, experiment.workload)
    identity = RankIdentity(folder, "job", rank, rank, dist.get_world_size(), True)
    worker = Worker(experiment, plan, identity, device, None)
    loaded = standin.counters()
    # The second batch is the short last one of an evaluation.
    for current in (Round(1, "train", list(range(5))), Round(1, "eval", list(range(5, 8)))):
        for step in iteration_steps(workload, plan) + saving_steps(workload, plan):
            if step.involves(rank, plan):
                worker.take(step, current)
        worker.forget_round()
    return [(each.communicator_sizes, each.links) for each in (loaded, standin.counters())]


MIXED = {
    "actor_generate": call(0, tp=2, pp=2),
    "reward_infer": call(3, offload=True),
    "reference_infer": call(0, dp=2),
    "critic_infer": call(1, pp=3),
    "actor_train": call(0, pp=4, micro_batches=2),
    "critic_train": call(0, dp=2, tp=2, offload=True),
}


@pytest.mark.standin_only
def test_connections_open_before_the_first_step_and_the_planner_counts_them(assets, tmp_path):
    overrides = [*tiny(assets), f"data.eval_path={assets}/prompts.jsonl"]
    folder = prepare(tmp_path / "run", overrides, calls=MIXED, ranks=4, device="cuda")
    workload = Experiment.load(folder).workload
    simulation = new_simulation(workload, None, plan_table(workload, None, read_plan(folder.plan, workload)))
    segments = simulation.segments[: play(simulation).segment_count]
    estimates = np.repeat(segments.connection_bytes, segments.stop_rank - segments.first_rank)
    results = on_ranks(4, "cuda", _connections_after_loading_and_at_the_end, folder.path)
    for estimate, (loaded, (sizes, links)) in zip(estimates, results):
        assert loaded == (sizes, links) and min(sizes) > 1
        assert (
            0 <= estimate - (CONTEXT_BYTES + COMMUNICATOR_BYTES * len(sizes) + LINK_BYTES * links) + 1 < 2.5e9
        )


@pytest.mark.standin_only
def test_a_gpu_too_old_for_bfloat16_is_refused_before_anything_starts():
    refusal = cli("run", "experiment=smoke", status=2, env=os.environ | {"STANDIN_SM": "75"}).stderr
    assert "compute capability 7.5" in refusal and "dtype=float32" in refusal


def test_doctor_tries_bfloat16_and_graphs(tmp_path, capsys):
    require_devices("cuda", 2)
    in_process("doctor", "cluster.devices_per_node=2", f"profile.cache_dir={tmp_path}")
    said = capsys.readouterr().out
    assert "bfloat16 has log-probabilities within" in said and "decode graphs work" in said
    assert "a stuck rank can save" in said and "experts are within" in said
    assert "Qwen3.5's delta net: " in said
    assert "the built-in engine: within" in said
    assert "vLLM was not tried, because vLLM is not installed" in said


@pytest.mark.timeout(900)
def test_the_gpu_benchmark_runs_scaled_down():
    command = [sys.executable, "-m", "benchmarks.gpu", "--small"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=880)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("\nok ") == 7 and "x the bandwidth limit" in result.stdout
    assert "vLLM is not tried, because vLLM is not installed" in result.stdout
