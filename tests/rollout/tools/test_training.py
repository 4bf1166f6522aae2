"""Training with tools gives what a plain loop gives, under any plan and whichever tool ends first."""

import statistics

import pytest
from safetensors.numpy import load_file as load_arrays

from real_hpc.core.files import read_json, read_lines
from real_hpc.core.trajectory import read_groups
from real_hpc.experiment import Experiment
from real_hpc.launchers.resume import prepare_resume
from real_hpc.planning.adapt.replanning import Findings
from real_hpc.planning.plans.tool_load import ToolLoad
from real_hpc.report.html import write_reports
from tests.support.plain import assert_matches_plain
from tests.support.plain_tools import PIECES, PlainToolQueue, PlainTools, save_tool_assets, with_tools
from tests.support.runs import (
    PPO_CALLS,
    ROOT,
    assert_same_run,
    call,
    finish,
    logs_of,
    metrics_of,
    prepare,
    run,
    stopped_copy,
    write_plan,
)

pytestmark = pytest.mark.slow
TIMES = ("tools/seconds", "tools/longest_seconds", "eval_tools/seconds", "eval_tools/longest_seconds")
QUEUE = ("rollout.staleness=1", "rollout.round_tokens=6", "algorithm.kl_coef=0.1")


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    return save_tool_assets(tmp_path_factory.mktemp("tool_assets"))


def assert_matches(folder, plain):
    assert_matches_plain(folder, plain)
    samples, responses = list(read_lines(folder.samples)), [response for _, _, response in plain.tokens]
    assert [sample["loss_mask"] for sample in samples] == [response.mask for response in responses]
    outputs = [[turn["content"] for turn in each["messages"] if turn["role"] == "tool"] for each in samples]
    assert outputs == [response.outputs for response in responses]
    assert {response.turns for response in responses} == {0, 1, 2}
    for name, value in (
        ("response_length", lambda each: sum(each.mask)),
        ("tools/turns", lambda each: each.turns),
    ):
        assert statistics.mean(metrics_of(folder, name)) == pytest.approx(
            statistics.mean(map(value, responses))
        )


def ppo_settings(assets):
    return with_tools(assets, "ppo", "algorithm.gamma=0.9", "generation.stop=['7}}</tool_call>']")


@pytest.fixture(scope="module")
def ppo(assets, tmp_path_factory):
    return run(tmp_path_factory.mktemp("ppo") / "run", ppo_settings(assets))


def test_ppo_matches_a_plain_loop_and_counts_the_errors(assets, ppo):
    assert_matches(ppo, plain := PlainTools(assets, ppo.read_config()).run())
    turn_ends = [r[at] for _, _, r in plain.tokens for at in range(len(r) - 1) if r.mask[at] > r.mask[at + 1]]
    assert any(PIECES[token].endswith("7}}</tool_call>") for token in turn_ends)
    shown = "".join(output for _, _, response in plain.tokens for output in response.outputs)
    assert sum(metrics_of(ppo, "tools/failed")) >= shown.count("division by zero") > 0
    assert sum(metrics_of(ppo, "tools/malformed")) >= shown.count("malformed") + shown.count("not found") > 0
    assert metrics_of(ppo, "reward/Tally") and "tool: " in write_reports(ppo.path).read_text()


def test_ppo_is_the_same_on_a_pipeline_with_a_tight_cache(assets, ppo, tmp_path, device):
    layouts = [
        call(tp=2, pp=2, cache_tokens=300),
        call(1, dp=3),
        call(dp=2, micro_batch_tokens=200),
        call(2, pp=2),
    ]
    calls = dict(zip(PPO_CALLS, [*layouts, call(dp=2, tp=2, micro_batch_tokens=200), call(3)]))
    folder = run(tmp_path / "run", ppo_settings(assets), calls=calls, ranks=4, device=device)
    assert_same_run(folder, ppo, ignored=TIMES)


def test_remax_gives_its_greedy_response_the_same_task(assets, tmp_path):
    folder = run(
        tmp_path / "run", with_tools(assets, "remax", "algorithm.kl_coef=0.1", "iterations=1"), ranks=2
    )
    assert_matches(folder, PlainTools(assets, folder.read_config()).run())


def test_the_queue_matches_a_plain_loop_and_a_resume_rebuilds_live_environments(assets, tmp_path):
    overrides = with_tools(assets, "grpo", *QUEUE, "rollout.drop_equal_rewards=true")
    overrides += [f"data.eval_path={assets}/prompts.jsonl", "evaluation.responses=1"]
    folder = run(tmp_path / "run", overrides, ranks=2)
    assert_matches(folder, plain := PlainToolQueue(assets, folder.read_config()).run())
    assert metrics_of(folder, "token_age") == pytest.approx([statistics.mean(ages) for ages in plain.ages])
    assert any(0 in sample["loss_mask"] for sample in read_lines(folder.evaluation_samples))

    stopped = stopped_copy(folder, tmp_path / "stopped", 1)
    files = stopped.saved_checkpoints()[-1].glob("queue-*")
    groups = [group for file in files for words in load_arrays(file).values() for group in read_groups(words)]
    assert any(each.history for group in groups for each in group.trajectories)
    calls = dict.fromkeys(read_json(folder.plan)["calls"], call()) | {"actor_generate": call(dp=2, pp=2)}
    prepare_resume(
        [stopped], [f"plan.file={write_plan(tmp_path / 'plan.json', calls)}", "cluster.devices_per_node=4"]
    )
    assert_same_run(finish(stopped), folder, ignored=TIMES)
    assert "rebuilt" not in logs_of(stopped)


UNAWARE = """
import dataclasses, runpy
from real_hpc import auto
example = runpy.run_path("{root}/examples/best_of_n.py")

def learn(model, batch, context):
    response = batch["response"][range(len(batch["reward"])), batch["reward"].argmax(1)][:, None]
    every = (response >= 0).sum((1, 2))
    loss = lambda logprobs, data: dict(loss=-logprobs.sum(), used=(logprobs != 0).sum())
    context.log(**model.train(batch["prompt"], response, loss, dict(), every))

@auto
def unaware(config):
    *calls, train = example["best_of_n"].calls(config)
    return [*calls, dataclasses.replace(train, interface=learn, inputs=["prompt", "response", "reward"])]
"""


def test_an_algorithm_that_knows_no_mask_does_not_train_on_tool_output(assets, tmp_path, capsys):
    (tmp_path / "unaware.py").write_text(UNAWARE.format(root=ROOT))
    overrides = with_tools(assets, "custom", "iterations=1", "lora.rank=2", "algorithm.minibatches=1")
    aware = run(tmp_path / "aware", [*overrides, f"algorithm.file={ROOT}/examples/best_of_n.py"])
    assert "loss_mask" not in capsys.readouterr().err
    unaware = run(tmp_path / "unaware", [*overrides, f"algorithm.file={tmp_path}/unaware.py"])
    assert "no call of the algorithm reads 'loss_mask'" in capsys.readouterr().err
    samples = list(read_lines(aware.samples))
    best = [max(samples[at : at + 3], key=lambda each: each["reward"]) for at in (0, 3, 6)]
    share = statistics.mean(flag for sample in best for flag in sample["loss_mask"])
    assert metrics_of(unaware, "used") == [pytest.approx(share)] and share < 0.9
    for name in ("loss", "grad_norm"):  # only their divisors differ
        assert metrics_of(unaware, name) == [pytest.approx(share * metrics_of(aware, name)[0], rel=1e-4)]


def test_the_planner_takes_a_runs_measured_turns_and_waits(assets, ppo, tmp_path):
    overrides = [*ppo_settings(assets), f"lengths.from_run={ppo.path}"]
    workload = Experiment.load(folder := prepare(tmp_path / "run", overrides)).workload
    assert f"{workload.tools.turns:.2g} turns with tools" in write_reports(folder.path).read_text()
    mean = {
        name: statistics.mean(metrics_of(ppo, f"tools/{name}")) for name in ("turns", "tokens", "seconds")
    }
    assert {name: getattr(workload.tools, name) for name in mean} == pytest.approx(mean)
    sampled = statistics.mean(metrics_of(ppo, "response_length"))
    assert workload.lengths.mean_response == pytest.approx(sampled + mean["tokens"])
    prompts = [len(sample["prompt_ids"]) for sample in read_lines(ppo.samples)]
    assert workload.lengths.mean_prompt == pytest.approx(statistics.mean(prompts))


def test_guesses_replace_an_earlier_runs_values_until_the_run_has_its_own(assets, ppo, tmp_path):
    guesses = [f"lengths.from_run={ppo.path}", "plan.tool_seconds=7", "lengths.mean_prompt=5"]
    experiment = Experiment.load(prepare(tmp_path / "run", [*ppo_settings(assets), *guesses]))
    workload = experiment.workload
    assert (workload.tools.seconds, workload.lengths.mean_prompt) == (7, 5)
    assert workload.tools.turns == pytest.approx(statistics.mean(metrics_of(ppo, "tools/turns")))
    measured = ToolLoad(turns=1, tokens=2, seconds=3, longest_seconds=4, prompt_tokens=9)
    workload = Findings(tools=measured).applied_to(experiment).workload
    assert (workload.tools, workload.lengths.mean_prompt) == (measured, 9)
