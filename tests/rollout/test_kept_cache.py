"""With `rollout.keep_cache`, a response goes on from the keys and values that older weights computed."""

import pytest

from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from tests.support.plain import assert_matches_plain
from tests.support.plain_queue import PlainQueue
from tests.support.runs import (
    assert_same_run,
    call,
    heal,
    logs_of,
    metrics_of,
    prepare,
    run,
    tiny,
    tokens_of,
)

pytestmark = pytest.mark.slow


def settings(assets, *more):
    """The batch has 3 of 8 prompts, so a later round starts a prompt whose earlier cache is still kept."""
    sizes = ["batch_size=3", "iterations=4", "algorithm.group_size=3", "checkpoint.every=1"]
    return [*tiny(assets, "grpo"), *sizes, "rollout.round_tokens=3", "rollout.keep_cache=true", *more]


@pytest.fixture(scope="module")
def kept(assets, tmp_path_factory):
    return run(tmp_path_factory.mktemp("kept") / "run", settings(assets))


def test_a_kept_cache_matches_a_plain_loop_that_keeps_its_own(assets, kept):
    config = kept.read_config()
    assert_matches_plain(kept, PlainQueue(assets, config).run())
    config.rollout.keep_cache = False
    assert metrics_of(kept, "loss") != pytest.approx(PlainQueue(assets, config).run().losses, abs=1e-3)


def test_a_cache_with_room_gives_the_same_run_under_another_plan_and_with_evaluations(
    assets, kept, tmp_path, device
):
    calls = dict.fromkeys(read_json(kept.plan)["calls"], call(dp=2))
    calls["actor_generate"] = call(dp=2, pp=2, cache_tokens=10_000)
    evaluated = f"data.eval_path={assets}/prompts.jsonl", "evaluation.every=2", "evaluation.temperature=0"
    overrides = settings(assets, *evaluated, "evaluation.responses=1")
    other = run(tmp_path / "run", overrides, calls=calls, ranks=4, device=device)
    assert_same_run(other, kept, ignored=("eval_",))


KILLING = """
import os, psutil
def f(completion_ids, trainer_state):
    if trainer_state.global_step == 4 and os.path.exists("armed"):
        os.remove("armed")
        next(p for p in psutil.Process().parents() if "user_code.worker" not in str(p.cmdline())).kill()
    return [0.0] * len(completion_ids)
"""


def test_a_killed_run_with_a_small_cache_rebuilds_it_and_loses_no_prompt(assets, kept, tmp_path):
    (tmp_path / "killing.py").write_text(KILLING)
    more = "reward.function=killing.py:f", "reward.workers=1", "plan.cache_tokens=32"
    folder = prepare(tmp_path / "run", settings(assets, *more, "iterations=null", "epochs=3"))
    (tmp_path / "armed").touch()
    assert heal(folder), logs_of(folder)
    assert not (tmp_path / "armed").exists()
    prompts = sorted(prompt for _, prompt, _ in tokens_of(folder))
    assert prompts == sorted([row["prompt"] for row in PlainQueue(assets, kept.read_config()).rows] * 9)


def test_a_cache_cannot_be_kept_without_rounds(assets, tmp_path):
    with pytest.raises(UserError, match=r"needs rollout\.round_tokens"):
        prepare(tmp_path / "run", settings(assets, "rollout.round_tokens=null"))
