"""Runs the benchmarks' scripts at tiny sizes. Only `make test-benchmarks` collects this file."""

import contextlib
import dataclasses
import importlib
import json
import os
import sys
from pathlib import Path

import pytest

from benchmarks import common, experts, tools
from real_hpc.core.config import HardwareConfig
from real_hpc.core.files import read_json, write_json
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.calls import analytic_profile
from real_hpc.planning.search.planner import make_plan
from tests.support import runs
from tests.support.ranks import Execution

CANNOT_RUN = {
    "adaptation": "It measures a profile twice, which takes minutes at any size.",
    "faults": "It needs root and minutes of waiting on Slurm. tests/supervision plants the same faults.",
    "fp8_gap": "It needs SmolLM2, and a minute for its four variants.",
    "full_size": "It needs the stand-in driver, and takes minutes for its smallest plan.",
    "generation": "Its peers load SmolLM2 in processes of their own, and one is a build of llama.cpp.",
    "gpu": "It needs CUDA. `make test-cuda` runs it with --small.",
    "kernels": "It needs the stand-in driver. `make test-cuda` runs its comparison.",
    "long_contexts": "It needs the stand-in driver, and searches for two plans.",
    "noise": "It fills every core while it measures six profiles. The runs that follow are those of `plans`.",
    "routing_replay": "It needs a model of 1.3 billion parameters, and minutes for its two runs.",
    "speed": "Its peers load SmolLM2 in processes of their own, and take minutes for a step.",
}
SMALL_JOB = ("qwen2_5_0_5b", 8, 16, 4, 50, 100, 400, "simulated", 10)


@pytest.fixture
def script(request, monkeypatch, capsys):
    """Runs the script that the test is named for, with some globals replaced. Returns the printed rows."""
    module = importlib.import_module(f"benchmarks.{request.node.name.removeprefix('test_')}")

    def run(*arguments, **replaced):
        for name, value in replaced.items():
            monkeypatch.setattr(module, name, value)
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
        module.main()
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        cells = [line[2:-2].split(" | ") for line in lines]
        assert not {"nan", "inf", "None"} & {cell for row in cells for cell in row}
        is_rule = [row[0] == "---" for row in cells] + [False]
        return [row for at, row in enumerate(cells) if not (is_rule[at] or is_rule[at + 1])]

    return run


def number(cell):
    return float(cell.replace(",", ""))


def quick_plan(settings, *problem):
    return make_plan(dataclasses.replace(settings, seconds=0.05), *problem)


def quick_run(path, *overrides):
    """A real run, on ranks that have already imported torch."""
    path.parent.mkdir(exist_ok=True)
    return runs.run(path, list(overrides))


def test_every_script_is_run_or_has_a_reason():
    files = (runs.ROOT / "benchmarks").glob("*.py")
    scripts = {file.stem for file in files if '__name__ == "__main__"' in file.read_text()}
    tested = {name.removeprefix("test_") for name in globals()} & scripts
    assert scripts - tested == set(CANNOT_RUN)


@pytest.mark.parametrize("name", CANNOT_RUN)
def test_a_script_that_cannot_run_here_imports_and_gives_its_command(name):
    module = importlib.import_module(f"benchmarks.{name}")
    assert f"python -m benchmarks.{name}" in module.__doc__


def test_published_runs(script):
    rows = script()
    assert len(rows) == 15
    assert all(
        number(predicted) == pytest.approx(number(published), rel=0.2) for _, published, predicted in rows
    )


def test_calibrate(script):
    document = read_json(runs.ROOT / "benchmarks/published_runs.json")
    write_json(Path("runs.json"), document | {"rows": document["rows"][::7]})
    rows = script(FILE=Path("runs.json"))
    assert len(rows) == 3
    assert all(abs(number(row[-1])) < 100 for row in rows)


def test_batching(script):
    rows = script(CASES=[("cuda", 4, 4, 200, 300, 1024, 4096), ("cpu", 4, 2, 20, 20, 64, 200)])
    assert [1 <= number(row[4]) < 2 for row in rows] == [True, True]


def test_long_jobs(script):
    [row] = script(JOBS=[SMALL_JOB], make_plan=quick_plan)
    generation, training, iteration = map(number, row[2:5])
    assert 0 < max(generation, training) <= iteration


def test_experts(script):
    small = experts.PeerJob(
        "qwen3_30b_a3b", 4, 100, 512, Layout(dp=4, tp=4, ep=4), Layout(dp=8, pp=2, ep=8), 1
    )
    even, skewed, _, peer, searched = script(JOBS=[small], make_plan=quick_plan)
    assert number(even[2]) < number(skewed[2])
    assert number(searched[5]) <= number(peer[5])


def test_rollouts(script, monkeypatch):
    monkeypatch.setattr("benchmarks.long_jobs.make_plan", quick_plan)
    rows = script("--only", "simulated", JOBS=[SMALL_JOB])
    assert [row[1] for row in rows] == ["none", "staleness", "rounds", "both"]
    assert all(number(row[5]) >= 1 for row in rows)


def test_tuned_verl(script, monkeypatch):
    monkeypatch.setattr("benchmarks.long_jobs.make_plan", quick_plan)
    seconds = [number(row[1].split()[0]) for row in script(JOBS=[SMALL_JOB])[:11]]
    synchronous, _, asynchronous, _, _, ours, skipping, *_ = seconds
    assert asynchronous < synchronous and skipping <= ours <= synchronous


def test_paper(script):
    def on_one_node(actor, gpus, *overrides):
        return common.paper_setting("8b", 8, *overrides, "batch_size=64", "context_length=256")

    rows = script(WEAK_SCALING=[("8b", 8)], paper_setting=on_one_node, make_plan=quick_plan)
    assert len(rows) == 2 + 3 + 10 + 2
    assert all(number(row[2]) >= 1 for row in rows[:5])


def test_search(script):
    [row] = script("--gpus", 16, "--long-seconds", 0.1, CASES={16: ("8b", 64, 0.1)}, SEEDS={16: 1})
    assert number(row[5]) >= 1
    assert number(row[6]) >= 1


def test_memory(script):
    tiny = "model@actor=tiny"
    calls = ("actor_train", "reference_infer", "actor_generate")
    rows = script(SMOL=tiny, CASES=[(tiny, "float32", 32, 2, 2, call, (1, 1, 1), 1, 0) for call in calls])
    assert [number(row[4]) > 0 < number(row[5]) for row in rows] == [True] * 3


def test_zero3(script):
    sizes = "actor.config.hidden_size=128 actor.config.num_hidden_layers=8"
    one_rank, replicas, divided = script(MODEL=f"model@actor=tiny {sizes}")
    assert number(divided[2]) <= 0.35 < number(replicas[2]) < number(one_rank[2])


def test_overheads(script):
    master, *batches = script(
        "--only", "master", "batch", run=lambda *given: quick_run(*given, "context_length=16")
    )
    assert number(master[0]) > 0
    assert [row[0] for row in batches] == ["8", "80"]


def test_wasted_work(script):
    from benchmarks.wasted_work import ASSIGNMENT, SCORING, SKIPPING

    singly, whole, skipping, late, early, *learning = script(
        MODEL="model@actor=tiny",
        ASSIGNMENT=f"{ASSIGNMENT} batch_size=4 lengths.mean_response=12 iterations=1",
        SKIPPING=f"{SKIPPING} generation.max_new_tokens=4 iterations=3",
        SCORING=f"{SCORING} generation.max_new_tokens=32 lengths.mean_response=8 iterations=2",
        DEMO="model@actor=tiny model@reward=tiny batch_size=4 generation.max_new_tokens=12 iterations=1",
        SEEDS=(0,),
        run=quick_run,
    )
    assert 1 <= number(singly[1]) < number(whole[1])
    assert min(map(number, [*skipping, *late[1:], *early[1:]])) > 0 and len(learning) == 2


def test_saving(script):
    job = "algorithm=sft model@actor=tiny data=synthetic batch_size=2 context_length=16"
    [row] = script(
        EVERY=3,
        JOB=f"{job} checkpoint.every=3 iterations=9",
        run=quick_run,
        slow_disk=lambda scratch, rate: contextlib.nullcontext(scratch),
    )
    assert min(map(number, row[:3])) > 0


def test_learning(script, assets, tmp_path):
    problems = [{"question": f" w{n} w3", "answer": f" w4 w{n}"} for n in range(3, 9)]
    (tmp_path / "gsm8k_test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in problems))
    pairs = [{"input": f" w{n}", "output_1": " w4", "output_2": " w5", "label": 1} for n in range(3, 9)]
    (tmp_path / "llmbar_natural.json").write_text(json.dumps(pairs))
    arguments = [tmp_path, "--only", "dpo", "sft", "--runs", tmp_path / "runs", "--picture", "curves.svg"]
    rows = script(*arguments, COMMON=f"actor.path={assets}/actor context_length=96", run=quick_run)
    assert [row[0] for row in rows] == ["dpo: accuracy", "sft: loss"]
    assert "<svg" in Path("curves.svg").read_text()


def test_agents(script, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(runs.ROOT))  # the agents' processes import the benchmark
    [row] = script(SIZES=[(4, 3)])
    assert number(row[-1]) < 1


def test_tools(script, monkeypatch):
    def shorter_run(path, *overrides):
        shorter = [each.replace("max_new_tokens=256", "max_new_tokens=24") for each in overrides]
        folder = runs.prepare(path, [*shorter, "iterations=2", "tools.workers=2"])
        sleep = {tools.SLEEP_VARIABLE: os.environ[tools.SLEEP_VARIABLE]}
        assert not any(Execution(folder, sleep).wait()), runs.logs_of(folder)
        return folder

    monkeypatch.setattr(common, "run", shorter_run)
    monkeypatch.setenv(tools.SLEEP_VARIABLE, "0")
    [row] = script(CASES={"A plain function": (tools.PLAIN, (0.05,))})
    assert min(map(number, row[2:5])) > 0


def test_plans(script, assets):
    def from_a_data_sheet(experiment):
        return analytic_profile(experiment.workload, HardwareConfig("tiny", 0.01, 1, 1, 1), 2**33)

    rows = script(
        *("--only", "distilgpt2-remax-short", "--plans", 2),
        MODELS={"distilgpt2": f"{assets}/actor"},
        TOKENS=128,
        TIMED_ITERATIONS=1,
        profile_to_plan_with=from_a_data_sheet,
        make_plan=quick_plan,
    )
    assert [row[0] for row in rows] == ["search", "heuristic", "distilgpt2-remax-short"]
    assert all(number(row[2]) > 0 for row in rows)


def test_trajectories(script):
    one, two = script(
        MODEL="model@actor=tiny", PROMPTS=8, RESPONSES=4, TOKENS=200, LIMIT=200, REPLICAS=(1, 2)
    )
    assert number(two[1]) < number(one[1])
