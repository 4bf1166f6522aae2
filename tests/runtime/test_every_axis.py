"""Random plans over dp, tp, pp, cp, ep and ZeRO-3 give one rank's results, and resume from each other.

To try more plans, set `PLAN_SEEDS` to a list such as `1,2,3`.
"""

import dataclasses
import math
import os
import random

import pytest

from real_hpc.core.errors import UserError
from real_hpc.experiment import Experiment
from real_hpc.launchers.resume import prepare_resume
from real_hpc.planning.plans.plan import check_plan, plan_from_json
from tests.support.models import save_model
from tests.support.runs import assert_same_run, call, finish, run, tiny, write_plan

SEEDS = os.environ.get("PLAN_SEEDS", "0").split(",")
SETTINGS = {
    "ppo": ["algorithm.group_size=2", "optimizer.weight_decay=0.1", "optimizer.max_grad_norm=0.5"],
    "grpo": ["algorithm.group_size=3", "algorithm.kl_coef=0.1"],
    "dpo": [],
}
RANKS = {"cpu": (8, 4), "cuda": (4, 4)}
"""The ranks before and after the resume. The stand-in's ranks take longer to start."""


def random_call(name, workload, ranks, chance):
    """Any call that a plan file may have."""
    others = dict.fromkeys(workload.graph.calls, call())
    while True:
        degrees = {axis: chance.choice([1, 1, 2, 2, 3, 4]) for axis in ("dp", "tp", "pp", "cp")}
        size = math.prod(degrees.values())
        if not ranks / 2 <= size <= ranks:
            continue
        options = {flag: chance.random() < 0.4 for flag in ("recompute", "offload")}
        options["zero3"] = degrees["dp"] * degrees["cp"] > 1 and chance.random() < 0.5
        options["ep"] = chance.choice([1, 2, 4, 8])
        options["micro_batch_tokens"] = chance.choice([None, 64])
        drawn = call(
            chance.randint(0, ranks - size), micro_batches=chance.randint(1, 3), **degrees, **options
        )
        try:
            check_plan(plan_from_json(others | {name: drawn}), workload)
        except UserError:
            continue
        return drawn


def random_plans(workload, rank_counts, chance):
    """Two plans that between them use every axis, and train the actor under ZeRO-3."""
    while True:
        plans = [
            {name: random_call(name, workload, ranks, chance) for name in workload.graph.calls}
            for ranks in rank_counts
        ]
        calls = [each for plan in plans for each in plan.values()]
        uses_all = all(any(each[axis] > 1 for each in calls) for axis in ("dp", "tp", "pp", "cp", "ep"))
        if uses_all and any(plan["actor_train"]["zero3"] for plan in plans):
            return plans


@pytest.fixture(scope="module", params=SETTINGS)
def one_rank(request, assets, tmp_path_factory):
    """An algorithm's settings, and its run on one rank. The actor has experts, and two KV heads to share."""
    algorithm = request.param
    root = tmp_path_factory.mktemp(algorithm)
    actor = save_model(
        root / "actor", "qwen3_moe", num_key_value_heads=2, tie_word_embeddings=algorithm != "grpo"
    )
    overrides = [*tiny(assets, algorithm), *SETTINGS[algorithm], f"actor.path={actor}"]
    return overrides, run(root / "run", overrides)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_that_changes_between_random_plans_is_that_of_one_rank(seed, one_rank, tmp_path, device):
    overrides, expected = one_rank
    before, after = RANKS[device]
    workload = dataclasses.replace(Experiment.load(expected).workload, node_size=before)
    first, second = random_plans(workload, (before, after), random.Random(f"{overrides[0]} {seed}"))
    print(first, second, sep="\n")
    folder = run(tmp_path / "run", [*overrides, "iterations=1"], calls=first, ranks=before, device=device)
    plan = write_plan(tmp_path / "second.json", second)
    assert prepare_resume(
        [folder], ["iterations=3", f"cluster.devices_per_node={after}", f"plan.file={plan}"]
    )
    assert_same_run(finish(folder), expected)
