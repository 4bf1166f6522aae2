"""The benchmarks that really run models, at tiny sizes."""

import contextlib
import json
import multiprocessing
import os
import re
from pathlib import Path
from unittest.mock import patch

import pytest

from benchmarks import adaptation, common, plans, tools
from real_hpc.core.files import append_lines
from tests.benchmarks.quick import (
    data_sheet_profile,
    number,
    quick_plan,
    quick_run,
    quickly_planned_run,
    small_peers,
)
from tests.support import runs
from tests.support.models import save_model, word_tokenizer
from tests.support.ranks import Execution, wait_until

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """A random model with room for the scripts' contexts, and a padding token for the peers."""
    folder = save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2, max_position_embeddings=1024)
    tokenizer = word_tokenizer()
    tokenizer.pad_token = "<pad>"
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def questions(tmp_path):
    """A file in GSM8K's format."""
    rows = [{"question": f" w{n}" * 8, "answer": f" w4 w{n}"} for n in range(3, 19)]
    append_lines(tmp_path / "questions.jsonl", rows)
    return tmp_path / "questions.jsonl"


@pytest.mark.slurm
@pytest.mark.usefixtures("sandboxes", "forked_jobs")  # `sandboxes` skips the test if it is not root's
def test_faults(script, monkeypatch):
    monkeypatch.setattr(common, "real_hpc", runs.in_process)
    # The script starts a sandbox of its own, and points the environment at it.
    with patch.dict(os.environ, SLURM_SANDBOX_ACCOUNTING="0"):
        rows = script(
            "--faults",
            1,
            # pytest's time-out cannot end the script's threads.
            wait_until=lambda condition, *_, pause: wait_until(condition, 180, pause),
        )
    assert rows == [["kill a worker", "1 of 1", "1", "0"]]


@pytest.mark.usefixtures("forked_jobs")
def test_adaptation(script, tiny_model):
    run_until = adaptation.run_until
    lengths = []

    def noting_lengths(folder, last):
        seconds = run_until(folder, last)
        lengths.append(runs.metrics_of(folder, "response_length")[:last])
        return seconds

    # A tiny run goes past the checkpoint that is compared before it stops.
    job = [*adaptation.JOB, f"actor.path={tiny_model}", "plan.seconds=0.05", "checkpoint.keep=1000"]
    # Only a long run changes its plan. That takes seconds, so one case does it.
    [wrong] = script("--only", "wrong", "--cache", "profiles", JOB=[*job, "iterations=1000000"], TIMED=1)
    [growing] = script(
        *("--only", "growing", "--cache", "profiles"),
        JOB=[*job, "iterations=8"],
        LATER=1,
        run_until=noting_lengths,
    )
    assert number(wrong[3]) < 1e-5 and number(growing[3]) < 1e-5
    assert lengths == [[16, 16, 16, 64, 64]] * 2


@pytest.mark.usefixtures("forked_jobs")
def test_speed(script, monkeypatch, tiny_model, questions):
    program = small_peers(monkeypatch, MODEL=tiny_model, PROMPTS=2, NEW_TOKENS=4, MOST_TOKENS=8, STEPS=2)
    rows = script(questions, program=program, planned_run=quickly_planned_run)
    assert [(row[0], row[2]) for row in rows] == [
        ("grpo", "TRL"),
        ("grpo", "plain loop"),
        ("grpo", "matmuls alone, in 1"),
        ("grpo", "matmuls alone, in 2"),
        ("ppo", "plain loop"),
        ("dpo", "TRL"),
        ("generate", "generate"),
        ("varied", "generate"),
    ]


@pytest.mark.usefixtures("forked_jobs")
def test_generation(script, monkeypatch, tiny_model, questions):
    """Leaves out llama.cpp, which would have to be built. `fixed` has no other peer, and so no row."""
    [row] = script(
        *(questions, "--prompts", 2, "--limit", 20, "--steps", 1),
        MODEL=tiny_model,
        program=small_peers(monkeypatch, MODEL=tiny_model),
        planned_run=quickly_planned_run,
    )
    assert (row[0], row[2]) == ("uneven", "generate_batch")
    assert "`fixed`: 2 x 8 responses per step, limit 20." in script.printed
    mean, longest = map(int, re.search(r"mean (\d+), .* longest (\d+)", script.printed).groups())
    assert 1 < mean < longest <= 20
    assert "The cache holds 2 x 256 tokens" in script.printed  # eight responses of two pages each


@pytest.mark.usefixtures("forked_jobs")
def test_noise(script, monkeypatch, tiny_model):
    others = set(multiprocessing.active_children())
    disturbers = []

    def noting_disturbers(experiment):
        disturbers.append(len(set(multiprocessing.active_children()) - others))
        return data_sheet_profile(experiment)

    monkeypatch.setitem(plans.MODELS, "distilgpt2", tiny_model)
    monkeypatch.setattr(plans, "TOKENS", 128)
    monkeypatch.setattr(plans, "TIMED_ITERATIONS", 1)
    monkeypatch.setattr(plans, "profile_to_plan_with", noting_disturbers)
    monkeypatch.setattr(plans, "make_plan", quick_plan)
    rows = script("--setting", "distilgpt2-remax-short", "--seeds", 1)
    assert [(row[0], row[4]) for row in rows] == [("quiet", "0"), ("seed 0", "0")]
    assert disturbers == [0, len(os.sched_getaffinity(0))]
    assert set(multiprocessing.active_children()) <= others


def test_routing_replay(script, tmp_path):
    model = save_model(tmp_path / "granite", "granitemoe", max_position_embeddings=192)
    shorter = ["generation.max_new_tokens=24", "generation.ignore_eos=true"]
    without, replayed = script("--iterations", 1, *shorter, MODEL=model, run=quick_run)
    assert (without[0], replayed[0]) == ("False", "True")
    assert 0 < number(replayed[1]) < number(without[1]) < 0.05
    assert all(1 <= number(row[3]) <= number(row[4]) for row in (without, replayed))


def test_fp8_gap(script, tiny_model):
    def mean_gaps(**replaced):
        script("--tokens", 6, MODEL=tiny_model, **replaced)
        return [float(gap) for gap in re.findall(r"a mean gap of (\S+) over 96 tokens", script.printed)]

    assert [0 < gap < 0.5 for gap in mean_gaps()] == [True] * 4
    assert mean_gaps(rounded=lambda values: values) == [0] * 4  # so the whole gap comes from FP8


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
    rows = script(
        *("--only", "distilgpt2-remax-short", "--plans", 2),
        MODELS={"distilgpt2": f"{assets}/actor"},
        TOKENS=128,
        TIMED_ITERATIONS=1,
        profile_to_plan_with=data_sheet_profile,
        make_plan=quick_plan,
    )
    assert [row[0] for row in rows] == ["search", "heuristic", "distilgpt2-remax-short"]
    assert all(number(row[2]) > 0 for row in rows)


def test_trajectories(script):
    one, two = script(
        MODEL="model@actor=tiny", PROMPTS=8, RESPONSES=4, TOKENS=200, LIMIT=200, REPLICAS=(1, 2)
    )
    assert number(two[1]) < number(one[1])
