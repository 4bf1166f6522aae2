"""Agents that were written against other people's libraries train as they are."""

import json
from pathlib import Path

import pytest

from real_hpc.core.files import read_lines
from tests.support.plain_agents import with_agent
from tests.support.plain_tools import save_tool_assets
from tests.support.runs import ROOT, metrics_of, run

LIBRARIES = ("openai", "openai_agents", "verifiers", "game")


@pytest.mark.slow
def test_openai_openai_agents_and_verifiers_train_on_loopback_despite_a_proxy(tmp_path):
    assets = save_tool_assets(tmp_path)
    rows = tmp_path / "libraries.jsonl"
    rows.write_text("".join(json.dumps({"library": each}) + "\n" for each in LIBRARIES))
    overrides = [f"agent.function={Path(__file__).with_name('libraries.py')}:play", f"data.path={rows}"]
    overrides += ["iterations=1", "algorithm.group_size=6", "algorithm.kl_coef=0", "algorithm.minibatches=1"]
    overrides += ["context_length=256", "generation.max_new_tokens=100"]
    overrides.append("+cluster.environment.http_proxy=http://127.0.0.1:9")
    folder = run(tmp_path / "run", with_agent(assets, "grpo", *overrides))
    samples = list(read_lines(folder.samples))
    by_library = {name: samples[6 * at : 6 * at + 6] for at, name in enumerate(LIBRARIES)}
    for name, role in (("openai", "user"), ("openai_agents", "tool"), ("verifiers", "user")):
        assert any(message["role"] == role for each in by_library[name] for message in each["messages"]), name
        assert len({each["reward"] for each in by_library[name]}) > 1, name
    assert metrics_of(folder, "agent/segments") == [1]
    assert metrics_of(folder, "grad_norm")[0] > 0
    assert metrics_of(folder, "logprob_gap")[0] < 1e-4
    assert metrics_of(folder, "reward/play/letters")[0] > 0


@pytest.mark.parametrize("name", ["guessing_game", "verifiers_adapter"])
def test_an_example_is_short(name):
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) < 60
