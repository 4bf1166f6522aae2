"""Which calls get routes, and which routes hold when an algorithm selects, cuts or changes responses."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from real_hpc.algorithms import build_graph
from real_hpc.core.config import Config
from real_hpc.core.trajectory import Group, Trajectory, join_groups, read_groups
from real_hpc.data.store import padded
from real_hpc.models.blocks.experts import Experts
from real_hpc.rollout.batch import BatchTrajectories
from real_hpc.rollout.routes import routes_to_replay
from real_hpc.training.routes import read_routes

PROMPT = [4, 5]
RESPONSES = ([6, 7, 8, 9], [6, 3, 3])


def readers(name, *, has_experts=True, lora_rank=None, **settings):
    config = Config()
    config.lora.rank = lora_rank
    chosen = {"name": name, "group_size": 2, "kl_coef": 0.1, "minibatches": 2, "recompute_logprobs": True}
    for key, value in (chosen | settings).items():
        setattr(config.algorithm, key, value)
    graph = build_graph(config, actor_has_experts=has_experts)
    assert all(set(graph.route_sources[call]) <= set(graph.trajectory_sources[call]) for call in graph.calls)
    return {call for call, sources in graph.route_sources.items() if sources}


def test_only_the_actor_s_own_passes_get_routes():
    assert readers("ppo") == readers("grpo", lora_rank=4) == {"actor_infer", "actor_train"}
    assert not readers("grpo", replay_routing=False) | readers("grpo", has_experts=False)
    assert not readers("dpo") | readers("generate")


def stage_of(count):
    """The second stage, of a model whose layers 0 and 2 have experts."""
    experts = Experts(hidden=8, width=8, count=count, top=1)
    return SimpleNamespace(shape=SimpleNamespace(expert_layers={0: experts, 2: experts}), layers=["1", "2"])


def replayed(responses, prompt=PROMPT, call="sample", count=256):
    """In the stage's one layer with experts, each recorded position has chosen its token's id plus 100."""
    stage = stage_of(count)

    def routes(ids):
        return np.array([[[0], [each + 100]] for each in ids], stage.shape.expert_layers[0].route_dtype)

    members = [Trajectory(ids=np.array(ids, np.int32), routes=routes(ids[:-1])) for ids in RESPONSES]
    members[0].prompt_routes = routes(PROMPT)
    trajectories = BatchTrajectories(Config(), [0], [None])
    trajectories.add(read_groups(join_groups([Group("sample", 0, np.array(PROMPT, np.int32), members)])))
    [sources] = trajectories.sources([call], torch.tensor([prompt]), padded(responses, 6)[None])
    [row] = read_routes(np.concatenate(routes_to_replay(sources, stage).to_words()), len(responses), stage)
    return [(each.flatten() - 100).tolist() for each in (row.prompt, *row.responses)]


@pytest.mark.parametrize("count", [256, 257])
def test_routes_follow_a_response_that_is_selected_or_reordered(count):
    assert replayed(RESPONSES[::-1], count=count) == [PROMPT, [6, 3], [6, 7, 8]]
    assert replayed(RESPONSES[1:], count=count) == [PROMPT, [6, 3]]


def test_routes_end_where_the_algorithm_has_cut_or_changed_a_response():
    changed = [[6, 7, 2], [6, 7, 8, 9, 2], [1, 7, 8, 9], []]
    assert replayed(changed) == [PROMPT, [6, 7], [6, 7, 8], [], []]


def test_nothing_is_replayed_after_another_prompt_or_from_another_call():
    assert replayed(RESPONSES, prompt=[4, 4]) == replayed(RESPONSES, call="other") == [[], [], []]
