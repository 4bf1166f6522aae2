"""The benchmarks that only plan and simulate, at tiny sizes."""

from pathlib import Path

import pytest

from benchmarks import common, experts
from real_hpc.core.files import read_json, write_json
from real_hpc.parallel.layout import Layout
from tests.benchmarks.quick import number, quick_plan
from tests.support import runs

SMALL_JOB = ("qwen2_5_0_5b", 8, 16, 4, 50, 100, 400, "simulated", 10)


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
