"""The steps that a plan compiles to."""

import random

import pytest

from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.steps import iteration_steps, loading_steps, saving_steps
from tests.support.planning import GRAPHS, H100, experiment_of, random_calls, space_of


def labels(steps):
    return [step.label for step in steps]


def test_the_steps_of_a_small_plan():
    workload, whole = experiment_of(*H100, "algorithm=grpo").workload, Layout(0, 1, 8, 1)
    plan = {
        "actor_generate": CallPlan(Layout(0, 8), offload=True),
        "reward_infer": CallPlan(Layout(0, 2), offload=True),
        "reference_infer": CallPlan(whole),
        "actor_train": CallPlan(whole),
    }
    assert labels(loading_steps(workload, plan)) == [
        *("load reward_infer", "offload reward_infer", "load reference_infer"),
        *("load actor_train", "offload actor_train"),
    ]
    rollout = ["reallocate actor_train to actor_generate", "actor_generate", "release actor_generate"]
    scoring = ["onload reward_infer", "reward_infer", "offload reward_infer"]
    assert labels(iteration_steps(workload, plan)) == [
        *rollout,
        *("data actor_generate to reference_infer", "data actor_generate to reward_infer"),
        *("reference_infer", *scoring),
        *("data actor_generate to actor_train", "data reward_infer to actor_train"),
        *("onload actor_train", "actor_train", "offload actor_train"),
    ]
    evaluation = iteration_steps(workload, plan, {"actor_generate", "reward_infer"})
    assert labels(evaluation) == [*rollout, "data actor_generate to reward_infer", *scoring]
    assert labels(saving_steps(workload, plan)) == ["save actor_train"]


def test_calls_on_one_layout_need_no_other_steps():
    workload = experiment_of(*H100).workload
    plan = dict.fromkeys(workload.graph.calls, CallPlan(Layout(0, 2, 4, 1)))
    assert labels(iteration_steps(workload, plan)) == workload.graph.order


def test_vllm_starts_first_and_its_cache_takes_the_place_of_our_copy():
    workload = experiment_of(*H100, "algorithm=grpo", "generation.engine=vllm").workload
    plan = dict.fromkeys(workload.graph.calls, CallPlan(Layout(0, 1, 8, 1)))
    plan["actor_generate"] = CallPlan(Layout(0, 8))
    assert labels(loading_steps(workload, plan))[0] == "start_engine actor_generate"
    assert labels(iteration_steps(workload, plan))[:5] == [
        *("reallocate actor_train to actor_generate", "update_engine actor_generate"),
        *("release actor_generate", "actor_generate", "sleep_engine actor_generate"),
    ]


@pytest.mark.parametrize("engine", ["builtin", "vllm"])
@pytest.mark.parametrize("overrides", GRAPHS)
def test_every_step_finds_what_it_needs_and_an_iteration_leaves_nothing_behind(overrides, engine):
    space, chance = (
        space_of(*H100, *overrides, *["generation.engine=vllm"] * (engine == "vllm")),
        random.Random(0),
    )
    workload, graph = space.workload, space.workload.graph
    for plan in (space.to_plan(random_calls(space, chance)) for _ in range(40)):
        present, outputs = set(), set()

        def play(steps, plan=plan, present=present, outputs=outputs):
            for step in steps:
                model, layout = graph.calls[step.call].model, plan[step.call].layout
                weights, state = (model, layout), (model, "state")
                offloaded = state if model in graph.trainers else weights
                if step.kind == "load":
                    assert weights not in present
                    present |= {weights, offloaded}
                elif step.kind in ("reallocate", "onload"):
                    assert step.source is None or (model, plan[step.source].layout) in present
                    assert (arriving := weights if step.source else offloaded) not in present
                    present.add(arriving)
                elif step.kind in ("release", "offload"):
                    present.remove(weights if step.kind == "release" else offloaded)
                elif step.kind == "data":
                    assert (step.source, plan[step.source].layout) in outputs
                    outputs.add((step.source, layout))
                elif step.kind == "save":  # offloaded state is saved from the host
                    assert weights in present or step.call == graph.sampling_call
                elif step.kind == "start_engine":
                    assert not {(model, layout, "asleep"), (model, layout, "awake")} & present
                    present.add((model, layout, "asleep"))
                elif step.kind in ("update_engine", "sleep_engine"):
                    before, after = ("asleep", "awake")[:: 1 if step.kind == "update_engine" else -1]
                    assert weights in present or step.kind == "sleep_engine"
                    present.remove((model, layout, before))
                    present.add((model, layout, after))
                elif step.kind == "call" and workload.uses_vllm(step.call):
                    assert (model, layout, "awake") in present
                    outputs.add((step.call, layout))
                elif step.kind == "take":
                    outputs.add((step.call, layout))
                else:
                    assert weights in present and (graph.calls[step.call].kind != "train" or state in present)
                    assert all((parent, layout) in outputs for parent in graph.parents[step.call])
                    outputs.add((step.call, layout))

        play(loading_steps(workload, plan))
        loaded = set(present)
        play(iteration_steps(workload, plan) + saving_steps(workload, plan))
        assert present == loaded and {name for name, _ in outputs} == set(plan)
