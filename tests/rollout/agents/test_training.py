"""Training on an agent gives what a plain loop gives, under any plan and whichever request comes first."""

import statistics

import numpy as np
import pytest
from safetensors.numpy import load_file as load_arrays

from real_hpc.core.files import read_json, read_lines
from real_hpc.core.trajectory import read_groups
from real_hpc.experiment import Experiment
from real_hpc.launchers.resume import prepare_resume
from real_hpc.report.html import write_reports
from tests.support import some_agents
from tests.support.models import load_reference
from tests.support.plain_agents import TIMES, PlainAgentReplay, assert_matches_plain_agent, with_agent
from tests.support.plain_replay import routes_of
from tests.support.plain_tools import CALLS, PIECES, save_tool_assets
from tests.support.runs import (
    assert_same_run,
    call,
    finish,
    metrics_of,
    prepare,
    run,
    stopped_copy,
    write_plan,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    return save_tool_assets(tmp_path_factory.mktemp("agent_assets"), "qwen3_moe")


def queued(folder, iteration):
    files = folder.saved_checkpoints()[iteration - 1].glob("queue-*")
    groups = [group for file in files for words in load_arrays(file).values() for group in read_groups(words)]
    return {(group.position, at): each for group in groups for at, each in group.by_member().items()}


def test_grpo_matches_a_plain_loop_on_pipelines_with_a_tight_cache(assets, tmp_path):
    reward = [f"reward.function={some_agents.__file__}:replies", "reward.workers=1", "reward.trial=false"]
    overrides = with_agent(assets, "grpo", "algorithm.kl_coef=0.1", *reward)
    calls = {
        "actor_generate": call(dp=2, pp=2, cache_tokens=1000),
        "reward_infer": call(3),
        "reference_infer": call(2, pp=2),
        "actor_train": call(dp=2, cp=2, micro_batch_tokens=900),
    }
    folder = run(tmp_path / "run", overrides, calls=calls, ranks=4)
    assert_matches_plain_agent(folder, PlainAgentReplay(assets, folder.read_config()).run())

    samples = list(read_lines(folder.samples))
    # A call is one token, and its text would be encoded as many.
    assert any(PIECES[token] in CALLS for each in samples for token in each["response_ids"])
    assert [len(each["segment_starts"]) for each in samples[:8:2]] == [0, 0, 1, 3]
    assert samples[0]["prompt"] == [{"role": "system", "content": "Be brief"}, some_agents.user("Hi")]
    assert [each["role"][0] for each in samples[0]["messages"]] == list("auaua")
    assert samples[4]["prompt"] == [some_agents.user("A long story to sum up")]
    assert samples[4]["messages"][-2] == some_agents.user("So?")
    assert samples[0]["scores"].keys() == {"play", "replies"}
    assert metrics_of(folder, "agent/segments") == [2, 2]
    assert metrics_of(folder, "reward/play/kind") == [1.5, 1.5]
    assert "So?" in write_reports(folder.path).read_text()

    later = Experiment.load(prepare(tmp_path / "later", [*overrides, f"lengths.from_run={folder.path}"]))
    assert later.workload.tools.turns == pytest.approx(statistics.mean(metrics_of(folder, "tools/turns")))
    assert later.workload.tools.turns > 2
    whole = statistics.mean(len(each["response_ids"]) for each in samples)
    assert later.workload.lengths.mean_response == pytest.approx(whole)
    assert whole > later.new_tokens


def test_ppo_with_lora_rounds_and_validation_resumes_its_episodes_under_another_plan(assets, tmp_path):
    queue = ["rollout.staleness=1", "rollout.round_tokens=5", "agent.settle_seconds=0.5", "lora.rank=2"]
    validation = [
        f"data.eval_path={assets}/prompts.jsonl",
        "evaluation.responses=1",
        "evaluation.at_start=true",
    ]
    folder = run(tmp_path / "run", with_agent(assets, "ppo", *queue, *validation, "iterations=3"))
    assert max(metrics_of(folder, "token_age")) > 1
    assert {len(each["segment_starts"]) for each in read_lines(folder.evaluation_samples)} == {0, 1, 3}
    assert all(1 in each["loss_mask"] for each in read_lines(folder.evaluation_samples))

    stopped = stopped_copy(folder, tmp_path / "stopped", 1)
    assert any(len(each.history) > 1 for each in queued(stopped, 1).values())
    model = load_reference(assets / "actor")
    for each in queued(stopped, 1).values():
        for start, stop in zip(each.segment_starts, [*each.segment_starts[1:], len(each.ids)]):
            expected = routes_of(model, each.ids[start : stop - 1].tolist())
            assert np.array_equal(np.sort(each.routes[start : stop - 1]), np.sort(expected))
    calls = dict.fromkeys(read_json(folder.plan)["calls"], call()) | {"actor_generate": call(pp=2)}
    plan = write_plan(tmp_path / "plan.json", calls)
    prepare_resume([stopped], [f"plan.file={plan}", "cluster.devices_per_node=2"])
    assert_same_run(finish(stopped), folder, ignored=TIMES)
    resumed, unbroken = queued(stopped, 2), queued(folder, 2)
    assert all(np.array_equal(resumed[at].routes, each.routes) for at, each in unbroken.items())
