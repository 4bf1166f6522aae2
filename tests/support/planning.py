"""Planning problems on analytic H100 profiles."""

import functools

import numpy as np

from real_hpc.core.run_folder import RunFolder
from real_hpc.launchers.plan_only import experiment_to_plan
from real_hpc.planning.estimate.calls import analytic_profile
from real_hpc.planning.plans.tables import join_tables, layout_of
from real_hpc.planning.search.planner import make_plan
from real_hpc.planning.search.space import build_space
from tests.support.runs import compose

H100 = ("cluster=dgx_h100", "model@actor=llama3_8b", "batch_size=512", "context_length=2048")
EXPERTS = ("model@actor=qwen3_30b_a3b", "actor.config.num_hidden_layers=4", "actor.config.vocab_size=12800")
"""A twelfth of the model, with its proportions."""
GRAPHS = [
    ("cluster.nodes=3",),
    ("algorithm=remax", "cluster.nodes=2"),
    ("algorithm=remax", "reward.function=gsm8k"),
    ("algorithm=dpo",),
    (*EXPERTS, "algorithm=grpo", "actor.config.num_hidden_layers=12", "cluster.nodes=2"),
    ("algorithm=dapo", "algorithm.kl_coef=0.1", "rollout.staleness=1", "rollout.round_tokens=100"),
    (
        *("algorithm=remax", "algorithm.kl_coef=0", "reward.function=gsm8k", "plan.reward_seconds=0.1"),
        *("lengths.mean_response=200", "rollout.round_tokens=100", "rollout.keep_cache=true"),
    ),
]


def experiment_of(*overrides):
    return experiment_to_plan(compose(overrides)[0].config, RunFolder("unused"))


def profile_of(experiment):
    return analytic_profile(experiment.workload, experiment.config.cluster.hardware, 80 * 2**30)


@functools.cache
def space_of(*overrides):
    experiment = experiment_of(*overrides)
    return build_space(experiment.workload, profile_of(experiment), experiment.memory_limit_bytes())


def planned(*overrides):
    space = space_of(*overrides)
    return make_plan(experiment_of(*overrides).config.plan, space.workload, space.profile, space.limit_bytes)


def random_calls(space, chance):
    workload, rows = space.workload, []
    for options in map(space.options_of, range(len(space.starts))):
        row = options[[chance.randrange(len(options))]]
        size = layout_of(row[0]).size
        row.first_rank = chance.choice(
            [at for at in range(workload.world_size - size + 1) if workload.is_mesh(at, size)]
        )
        # Equal layouts drop steps, and chance alone would seldom give them.
        if rows and chance.random() < 0.4:
            first_rank, *split = layout_of(chance.choice(rows)[0])
            if len(alike := options[(np.column_stack(layout_of(options)[1:]) == split).all(1)]):
                row = alike[[chance.randrange(len(alike))]]
                row.first_rank = first_rank
        rows.append(row)
    return join_tables(rows)
