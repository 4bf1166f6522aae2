"""The benchmarks that need the stand-in driver, on a few layers of their models."""

import os
import subprocess
import sys

import pytest

from tests.benchmarks.quick import number, table_rows
from tests.support.runs import ROOT

pytestmark = pytest.mark.standin_only


def script(name, *arguments, environment=None, **replaced):
    """Runs a script with some globals replaced. Only a new process can change the stand-in's settings."""
    program = f"from benchmarks import {name}; vars({name}).update({replaced!r}); {name}.main()"
    result = subprocess.run(
        [sys.executable, "-c", program, *arguments],
        cwd=ROOT,
        env=os.environ | {"STANDIN_VALUE_LIMIT": "4194304"} | (environment or {}),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return table_rows(result.stdout)


def test_full_size():
    models = "llama3_8b actor.config.num_hidden_layers=2 reward.config.num_hidden_layers=2"
    [row] = script(
        "full_size",
        "--calls",
        environment={"STANDIN_CHARGE": "1"},
        CASES={"small": f"{models} algorithm=grpo batch_size=2 algorithm.group_size=4 context_length=512"},
        RANKS=2,
        ITERATIONS=1,
        MINIBATCHES=1,
        SEARCH_SECONDS=0.05,
        MINUTES=4,
    )
    peak, estimate = map(number, row[1:3])
    assert peak <= estimate <= 1.3 * peak
    assert row[-1] == "0"  # no connection was opened after loading


def test_long_contexts():
    smaller = ["actor.config.num_hidden_layers=2", "plan.seconds=0.05"]
    rows = script("long_contexts", *smaller, JOBS=[("qwen3_30b_a3b", 8, 65536)])
    assert [row[1] for row in rows] == ["reference_infer", "actor_train"]
    for row in rows:
        peak, estimate = map(number, row[3:5])
        assert peak <= estimate <= 1.4 * peak, row
