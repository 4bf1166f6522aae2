"""The rollout queue gives what a plain loop over its rules gives, under any plan and across any stop."""

import math
import random
import shutil
import statistics
from collections import Counter

import pytest
from safetensors.numpy import load_file

from real_hpc.core.errors import UserError
from real_hpc.core.files import append_lines, read_json, read_lines
from real_hpc.launchers.resume import prepare_resume
from real_hpc.report.html import write_reports
from tests.support.plain import assert_matches_plain
from tests.support.plain_queue import REWARD, PlainQueue
from tests.support.ranks import Execution
from tests.support.runs import (
    ROOT,
    assert_same_run,
    call,
    finish,
    heal,
    logs_of,
    metrics_of,
    prepare,
    random_calls,
    run,
    stopped_copy,
    tiny,
    tokens_of,
    write_plan,
)

STALE, ROUNDS, DROP = "rollout.staleness=1", "rollout.round_tokens=4", "rollout.drop_equal_rewards=true"
CALLS = ("actor_generate", "reward_infer", "reference_infer", "actor_infer", "actor_train")
DISJOINT = dict(zip(CALLS, [call(0, dp=2), call(0), call(2), call(2, dp=2), call(2, tp=2)]))


def settings(assets, folder, *more, algorithm="grpo", reward=REWARD):
    """With a weight of 0, the reward model runs and the function decides."""
    (folder / "judge.py").write_text(reward)
    rewards = [f"reward.function={folder}/judge.py:f", "reward.model_weight=0", "reward.workers=1"]
    sizes = [
        "batch_size=3",
        "iterations=4",
        "algorithm.group_size=3",
        "checkpoint.every=1",
        "checkpoint.keep=4",
    ]
    return [*tiny(assets, algorithm), *sizes, *rewards * (DROP in more), *more]


def assert_follows_the_rules(assets, folder):
    plain, rollout = PlainQueue(assets, folder.read_config()).run(), folder.read_config().rollout
    assert_matches_plain(folder, plain)
    assert metrics_of(folder, "token_age") == pytest.approx([statistics.mean(ages) for ages in plain.ages])
    assert metrics_of(folder, "oldest_token_age") == [max(ages) for ages in plain.ages]
    assert max(map(max, plain.ages)) > 0 and (plain.dropped > 0) == rollout.drop_equal_rewards
    return plain


@pytest.fixture(scope="module")
def together(assets, tmp_path_factory):
    root = tmp_path_factory.mktemp("together")
    return run(root / "run", settings(assets, root, STALE, ROUNDS, DROP), calls=DISJOINT, ranks=4)


@pytest.mark.parametrize(
    ("algorithm", "switches"),
    [
        ("grpo", [STALE]),
        ("grpo", [ROUNDS]),
        ("grpo", [DROP]),
        ("rloo", ["rollout.staleness=2", "rollout.correct_stale_tokens=false"]),
        ("ppo", [STALE, ROUNDS]),
    ],
)
@pytest.mark.slow
def test_each_setting_matches_plain_torch_on_one_rank_and_on_several(algorithm, switches, assets, tmp_path):
    overrides = settings(assets, tmp_path, *switches, algorithm=algorithm)
    assert_follows_the_rules(assets, one := run(tmp_path / "one", overrides))
    names = list(read_json(one.plan)["calls"])
    disjoint = dict.fromkeys(names, call(2)) | {"actor_generate": call(0, dp=2)}
    assert_same_run(run(tmp_path / "disjoint", overrides, calls=disjoint, ranks=3), one)
    drawn = dict(zip(names, random_calls(len(names), 3, random.Random(algorithm + switches[0]))))
    assert_same_run(run(tmp_path / "drawn", overrides, calls=drawn, ranks=3), one)


@pytest.mark.slow
def test_all_settings_together_match_plain_torch(assets, together):
    assert_follows_the_rules(assets, together)
    assert max(metrics_of(together, "rounds")) > 1 and sum(
        filter(None, metrics_of(together, "dropped_groups"))
    )
    assert metrics_of(together, "equal_rewards") == [0] * 4
    assert 0.5 < min(metrics_of(together, "importance_weight")[1:]) != 1
    assert "token_age" in write_reports(together.path).read_text()


PLANS = {
    "colocated": [call(dp=2)] * 5,
    "colocated, with a copy": [call(pp=2), *[call(dp=2, offload=True)] * 3, call(tp=2)],
    "the sampler's copy also recomputes": [call(0), call(1), call(0), call(0), call(1, offload=True)],
    "replicas without rows": [call(0, dp=4), call(0, dp=4), call(4), call(4), call(4)],
    **{f"random {seed}": random_calls(5, 4, random.Random(seed)) for seed in range(2)},
}


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.slow
def test_all_settings_together_are_the_same_under_any_plan(name, assets, together, tmp_path):
    calls, overrides = dict(zip(CALLS, PLANS[name])), settings(assets, tmp_path, STALE, ROUNDS, DROP)
    ranks = max(each["first_rank"] + each["dp"] * each["tp"] * each["pp"] for each in calls.values())
    assert_same_run(run(tmp_path / "run", overrides, calls=calls, ranks=ranks), together)


@pytest.mark.cuda
def test_all_settings_together_run_on_cuda(assets, together, tmp_path):
    overrides = settings(assets, tmp_path, STALE, ROUNDS, DROP)
    assert_same_run(run(tmp_path / "run", overrides, calls=DISJOINT, ranks=4, device="cuda"), together)


@pytest.mark.slow
def test_a_resume_with_work_in_the_queue_gives_the_same_bits_and_takes_a_new_plan(together, tmp_path):
    queue = read_json(together.saved_checkpoints()[1] / "manifest.json")["queue"]
    assert queue["unfinished"] and queue["ready"]
    files = sorted(together.saved_checkpoints()[1].glob("queue-*"))
    names = [[list(map(int, name.split())) for name in load_file(file)] for file in files]
    first, second = ({(at, member) for at, *members in own for member in members} for own in names)
    assert first and second and not first & second  # each replica holds only its own responses
    positions = [*queue["unfinished"], *queue["unscored"], *queue["ready"]]
    assert first | second >= {(at, member) for at in positions for member in range(3)}
    prepare_resume([same := stopped_copy(together, tmp_path / "same", 2)], [])
    assert_same_run(finish(same), together, exactly=True)

    other = stopped_copy(together, tmp_path / "other", 3)
    (other.saved_checkpoints()[-1] / "queue-00001.safetensors").write_bytes(b"")
    plan = write_plan(tmp_path / "plan.json", dict.fromkeys(CALLS, call(tp=2)))
    prepare_resume([other], [f"plan.file={plan}", "cluster.devices_per_node=2"])
    assert_same_run(finish(other), together)
    assert "queue-00001.safetensors is missing, truncated or changed" in logs_of(other)


# It kills its rank or fails once, when iteration 3 scores.
FAILING = """
import os, pathlib, signal, psutil
def f(completion_ids, trainer_state):
    if trainer_state.global_step == 4 and os.path.exists("armed"):
        os.remove("armed")
        if "{fault}" == "kill":
            next(p for p in psutil.Process().parents() if "user_code.worker" not in str(p.cmdline())).kill()
        raise ValueError("a mistake")
    return [float(sum(ids) % 3 == 0) for ids in completion_ids]
"""


@pytest.mark.parametrize(("fault", "every"), [("kill", 1), ("error", 0)])
@pytest.mark.slow
def test_a_failed_run_heals_with_its_queue(fault, every, assets, tmp_path):
    more = STALE, ROUNDS, DROP, f"checkpoint.every={every}", "reward.retries=0"
    overrides = settings(assets, tmp_path, *more, reward=FAILING.format(fault=fault))
    unbroken, broken = (prepare(tmp_path / name, overrides, ranks=2) for name in ("unbroken", "broken"))
    finish(unbroken)
    (tmp_path / "armed").touch()
    assert heal(broken) == (fault == "kill"), logs_of(broken)
    if fault == "error":
        assert broken.saved_iteration() == 2
        prepare_resume([broken], [])
        finish(broken)
    assert_same_run(broken, unbroken, exactly=True)
    assert not (tmp_path / "armed").exists()


@pytest.mark.slow
def test_a_longer_run_goes_on_as_an_unbroken_one_and_a_new_stage_skips_no_prompt(assets, tmp_path, capsys):
    overrides = settings(assets, tmp_path, STALE, ROUNDS)
    folder = run(tmp_path / "run", [*overrides, "iterations=2"])
    staged = type(folder)(shutil.copytree(folder.path, tmp_path / "staged"))
    prepare_resume([folder], ["iterations=4", "lengths.mean_response=3"])  # a hint for the planner
    assert_follows_the_rules(assets, finish(folder))

    queue = read_json(staged.saved_checkpoints()[-1] / "manifest.json")["queue"]
    prepare_resume([staged], ["iterations=3", "rollout.staleness=0", "rollout.round_tokens=null"])
    assert "groups in the rollout queue do not fit" in capsys.readouterr().err
    queued = sorted(queue["unfinished"] + queue["ready"])
    rows = PlainQueue(assets, staged.read_config()).rows
    prompts = [prompt for iteration, prompt, _ in tokens_of(finish(staged)) if iteration == 3]
    assert prompts[::3] == [rows[position % 8]["prompt"] for position in queued[:3]]


@pytest.mark.slow
def test_each_row_is_trained_once_per_epoch_across_extensions_and_stages(assets, tmp_path):
    prompts = [[3 + number // 8, 3 + number % 8] for number in range(24)]
    rows = [{"prompt": f" w{first} w{second}"} for first, second in prompts]
    append_lines(tmp_path / "rows.jsonl", rows)
    overrides = settings(
        assets, tmp_path, "rollout.round_tokens=2", STALE, "data.path=rows.jsonl", "generation.stop=[w1,w2]"
    )
    folder = run(tmp_path / "run", [*overrides, "iterations=null", "epochs=1", "checkpoint.keep=9"])

    def counts(of):
        return set(Counter(str(prompt) for _, prompt, _ in tokens_of(of)).values()), len(tokens_of(of))

    assert counts(folder) == ({3}, 72)
    assert max(metrics_of(folder, "oldest_token_age")) > 2  # so later rows could have overtaken

    staged = stopped_copy(folder, tmp_path / "staged", 2)
    prepare_resume([staged], ["batch_size=2", "rollout.staleness=0", "rollout.round_tokens=null"])
    assert counts(finish(staged)) == ({3}, 72)

    prepare_resume([folder], ["epochs=2"])
    assert counts(finish(folder)) == ({6}, 144)


@pytest.mark.slow
def test_a_new_stage_counts_epochs_in_trained_groups(together, tmp_path):
    folder = stopped_copy(together, tmp_path / "run", 3)
    [experiment] = prepare_resume([folder], ["epochs=2", "generation.temperature=0.5"])
    assert experiment.period.rows_taken > 9 and experiment.iterations == 3 + math.ceil((16 - 9) / 3)
    assert experiment.epochs_after(3) == 9 / 8


@pytest.mark.slow
def test_equal_responses_are_dropped_however_a_reward_model_rounds(assets, tmp_path):
    sizes = [
        "algorithm.group_size=5",
        "generation.temperature=0",
        "optimizer.lr=0",
        "rollout.max_rounds=2",
        "plan.micro_batch_tokens=32",
    ]
    folder = prepare(tmp_path / "run", [*tiny(assets, "grpo"), DROP, *sizes], ranks=2)
    assert Execution(folder).wait_as_srun() and "iteration 1's batch has only 0" in logs_of(folder)


@pytest.mark.slow
def test_evaluation_uses_the_newest_weights_and_adapters_alone_may_move(assets, tmp_path):
    """After one iteration, a stale run has the weights of a synchronous one, and its sampler does not."""
    evaluated = [
        f"data.eval_path={assets}/prompts.jsonl",
        "evaluation.every=1",
        "lora.rank=2",
        "optimizer.lr=0.01",
    ]
    overrides = settings(assets, tmp_path, *evaluated, "algorithm.importance_cap=2", "iterations=2")
    synchronous = run(tmp_path / "synchronous", overrides)
    stale = run(tmp_path / "stale", [*overrides, STALE], calls=DISJOINT, ranks=4)
    assert_same_run(stale, run(tmp_path / "one", [*overrides, STALE]))
    first, second = zip(*(metrics_of(folder, "eval_reward") for folder in (stale, synchronous)))
    assert first[0] == pytest.approx(first[1], abs=1e-5) and second[0] != pytest.approx(second[1], abs=1e-5)


# Training waits until the next batch is scored, so the run ends only if the two really overlap.
MEETING = """
import dataclasses, pathlib, time
from real_hpc import auto
from real_hpc.algorithms.grpo import grpo

def waiting(call):
    def interface(model, batch, context):
        seen = pathlib.Path(context.config.run_dir, f"scored-{context.iteration}")
        if call.name == "reward_infer":
            seen.touch()
        while call.name == "reference_infer" and context.iteration == 2 and not seen.exists():
            time.sleep(0.01)
        return call.interface(model, batch, context)
    return dataclasses.replace(call, interface=interface)

@auto
def meeting(config):
    return [waiting(call) for call in grpo.calls(config)]
"""


@pytest.mark.slow
def test_generation_runs_while_the_other_ranks_work_on_the_earlier_batch(assets, tmp_path):
    (tmp_path / "meeting.py").write_text(MEETING)
    overrides = settings(assets, tmp_path, STALE, DROP, f"algorithm.file={tmp_path}/meeting.py:meeting")
    folder = run(tmp_path / "run", overrides, calls=dict(zip(CALLS, [call(0)] * 2 + [call(1)] * 3)), ranks=2)
    steps = [step for step in list(read_lines(folder.timeline))[1]["steps"] if step["kind"] == "call"]
    sampling, reference = (next(step for step in steps if step["call"] == CALLS[at]) for at in (0, 2))
    assert sampling["offset"] == 1 and "offset" not in reference and sampling["end"] < reference["end"]


CONSTANT_LATER = """
def f(completion_ids, trainer_state):
    return [float(at % 2 and trainer_state.global_step < 4) for at in range(len(completion_ids))]
"""


@pytest.mark.parametrize(("switches", "saved"), [([], 2), ([STALE], 3)])
@pytest.mark.slow
def test_dropping_gives_up_with_a_clear_message_and_keeps_the_work(switches, saved, assets, tmp_path):
    more = DROP, "rollout.max_rounds=2", "checkpoint.every=0", *switches
    calls = dict(zip(CALLS, [call(0)] * 2 + [call(1)] * 3))
    folder = prepare(
        tmp_path / "run", settings(assets, tmp_path, *more, reward=CONSTANT_LATER), calls=calls, ranks=2
    )
    assert Execution(folder).wait_as_srun()
    assert f"after 2 rounds of 3 scored groups, iteration {saved + 1}'s batch has only 0" in logs_of(folder)
    assert folder.saved_iteration() == saved
    prepare_resume([folder], ["rollout.drop_equal_rewards=false", "algorithm.importance_cap=2"])
    finish(folder)


@pytest.mark.slow
def test_a_custom_graph_runs_through_the_queue(assets, tmp_path, capsys):
    """Without updates, rounds give each prompt the tokens that it gets at once."""
    custom = f"algorithm.file={ROOT}/examples/best_of_n.py", "optimizer.lr=0"
    whole = run(tmp_path / "whole", settings(assets, tmp_path, *custom, "iterations=7", algorithm="custom"))
    queued = run(
        tmp_path / "queued", settings(assets, tmp_path, *custom, STALE, ROUNDS, algorithm="custom"), ranks=2
    )
    assert "its own loss must correct for that" in capsys.readouterr().err
    responses = [sample[1:] for sample in tokens_of(whole)]
    assert len(tokens_of(queued)) == 36 and all(sample[1:] in responses for sample in tokens_of(queued))


GREEDY = """
from real_hpc import ModelFunctionCallDef as Call, auto
def sample(model, batch, context): return {"response": model.generate(batch["prompt"], greedy=True)[0]}
@auto
def greedy(config):
    return [
        Call("sample", "actor", "generate", sample, ["prompt"], ["response"]),
        Call("learn", "actor", "train", print, ["response"]),
    ]
"""


@pytest.mark.parametrize(
    ("algorithm", "overrides", "reason"),
    [
        ("dpo", [STALE], "no generate call produces `response`"),
        ("generate", [ROUNDS], "the actor is not trained"),
        ("ppo", [DROP], "raise algorithm.group_size"),
        ("custom", [STALE, "algorithm.file=greedy.py"], "sample decodes greedily"),
        ("grpo", ["rollout.staleness=-1"], "must be at least 0"),
    ],
)
def test_what_cannot_use_the_queue_is_refused_before_queueing(algorithm, overrides, reason, assets, tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY)
    with pytest.raises(UserError, match=reason):
        prepare(tmp_path / "run", [*tiny(assets, algorithm), *overrides])
