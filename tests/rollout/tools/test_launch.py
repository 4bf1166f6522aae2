"""What is wrong with tools is said before queueing, and what they cost is planned."""

import dataclasses

import pytest

from real_hpc.core.errors import UserError
from real_hpc.core.files import read_lines
from real_hpc.launchers.preflight.tools import compare_schemas
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.calls import analytic_profile, priced_rows
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.tool_load import ToolLoad
from tests.support.plain_tools import save_tool_assets
from tests.support.planning import H100, experiment_of
from tests.support.ranks import Execution
from tests.support.runs import logs_of, prepare, run

SOURCE = """
import os, random

def bare(x): return x

class Unseeded:
    def reset(self, **row): return str(random.SystemRandom().random())

class Riddle:
    def reset(self, **row):
        self.number = random.randrange(1000)
        return f"Say {self.number}"
    def get_reward(self): return self.number

class Flaky(Riddle):
    count = 0
    def get_reward(self):
        self._key = os.environ["SEARCH_KEY"]
        Flaky.count += 1
        if Flaky.count % 2:
            raise ValueError(f"429 for {self._key}")
        return 1

def numbers(environments): return [each.number for each in environments]

class NoReset: pass
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = save_tool_assets(tmp_path_factory.mktemp("tool_assets"))
    (root / "mine.py").write_text(SOURCE)
    common = f"""algorithm=grpo actor.path={root}/actor algorithm.group_size=2 batch_size=2 context_length=64
        iterations=2 generation.max_new_tokens=8 tools.workers=2 logging.tensorboard=false"""
    return lambda more: f"{common} {more.format(f=root / 'mine.py')}".split()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("tools.functions={f}:bare", "no docstring.*needs type hints"),
        ("tools.functions={f}:bar", "defines no 'bar'. Did you mean"),
        ("tools.functions={f}", "takes file.py:name"),
        ("tools.functions={f}:Riddle", "a class goes in tools.environment"),
        ("tools.functions=[{f}:bare,{f}:bare]", "two tools are named bare"),
        ("tools.functions={f}:bare generation.ignore_eos=true", "turns that end"),
        ("tools.environment={f}:NoReset", "needs a method reset"),
        ("tools.environment={f}:Unseeded reward.function=gsm8k_format", "gave two tasks"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_named_before_queueing(overrides, message, settings, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / "run", settings(overrides))


@pytest.mark.slow
def test_an_environment_alone_gives_each_group_its_own_task_and_the_reward(settings, tmp_path):
    samples = list(
        read_lines(
            run(tmp_path / "run", settings("tools.environment={f}:Riddle tools.timeout_seconds=1")).samples
        )
    )
    assert [each["prompt"] for each in samples] == [
        [{"role": "user", "content": f"Say {each['reward']:g}"}] for each in samples
    ]
    rewards = [each["reward"] for each in samples]
    assert rewards[::2] == rewards[1::2] and len(set(rewards)) == 4


@pytest.mark.slow
def test_a_failed_get_reward_costs_no_other_score_and_leaks_no_key(settings, tmp_path):
    key = "Qz9" * 6
    more = """tools.environment={f}:Flaky reward.function={f}:numbers reward.error_score=-1 tools.workers=1
        reward.workers=1 tools.trial=false rollout.staleness=1"""
    folder = prepare(tmp_path / "run", settings(more))
    assert not any(Execution(folder, {"SEARCH_KEY": key}).wait()), logs_of(folder)
    samples = list(read_lines(folder.samples))
    assert {each["scores"]["Flaky"] for each in samples} == {-1, 1}
    assert all(each["prompt"][0]["content"] == f"Say {each['scores']['numbers']:g}" for each in samples)
    assert "429 for ***" in logs_of(folder)
    holders = [
        path for path in folder.path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()
    ]
    assert [path.name for path in holders] == ["queue-00000.safetensors"]
    assert not any(path.stat().st_mode & 0o077 for path in (*holders, folder.samples))


def test_new_code_must_take_the_calls_that_the_runs_prompts_describe(capsys):
    def schemas(name="area", required=("width",), **types):
        properties = {parameter: {"type": kind} for parameter, kind in types.items()}
        parameters = {"properties": properties, "required": list(required)}
        return [{"type": "function", "function": {"name": name, "parameters": parameters}}]

    shown = schemas(width="integer")
    compare_schemas(shown, schemas(width="integer", unit="string"))
    assert "keep showing the earlier ones" in capsys.readouterr().err
    for current in (
        schemas("surface", width="integer"),
        schemas(width="string"),
        schemas(required=("side",), side="integer"),
        schemas(required=("width", "unit"), width="integer", unit="string"),
    ):
        with pytest.raises(UserError, match="the tool area is gone or takes other arguments"):
            compare_schemas(shown, current)


def test_a_wait_for_tools_adds_to_generation_and_their_tokens_are_not_decoded():
    plain = experiment_of(*H100, "algorithm=grpo", "batch_size=16", "lengths.mean_response=300")
    profile = analytic_profile(plain.workload, plain.config.cluster.hardware, 80 * 2**30)

    def seconds(**load):
        workload = dataclasses.replace(plain.workload, tools=ToolLoad(**load))
        plan = CallPlan(Layout(0, 8, 1, 1), cache_tokens=100_000)
        return priced_rows(workload, profile, "actor_generate", plan).seconds.item()

    base = seconds()
    assert seconds(seconds=5, longest_seconds=5) == pytest.approx(base + 5)
    assert seconds(longest_seconds=base / 10) == base
    assert 100 < seconds(seconds=1, longest_seconds=100) < 100 + base
    assert 0.5 * base < seconds(tokens=150) < 0.8 * base and base < seconds(turns=3) < 2 * base
