"""What the planner charges for experts: their uneven loads, their traffic and their communicators."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

from benchmarks.experts import STEPS, published_step
from real_hpc.models.blocks.experts import Experts
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.reallocation import parameter_routes
from real_hpc.planning.adapt.replanning import Findings
from real_hpc.planning.estimate.calls import priced_rows
from real_hpc.planning.estimate.connections import COMMUNICATOR_BYTES, CONTEXT_BYTES, LINK_BYTES
from real_hpc.planning.estimate.simulator import simulate
from real_hpc.planning.plans.compiler import new_schedule
from real_hpc.planning.plans.expert_load import busiest_load, experts_hit
from real_hpc.planning.plans.measured import expert_skew_of
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.tables import join_tables
from real_hpc.planning.plans.transfers import Links, reallocation_seconds
from tests.support.planning import EXPERTS, H100, experiment_of, profile_of

SPEC = Experts(hidden=2048, width=768, count=128, top=8)
GRPO = (*H100, *EXPERTS, "cluster.nodes=2", "algorithm=grpo", "algorithm.kl_coef=0", "reward.function=gsm8k")


@pytest.fixture(scope="module")
def experiment():
    return experiment_of(*GRPO)


def drawn_loads(skew, tokens, layers=2000):
    """Each expert's tokens in some layers, whose routers have these preferences."""
    random = np.random.default_rng(0)
    preferences = random.gamma(skew**-2, size=(layers, SPEC.count))
    return random.multinomial(tokens * SPEC.top, preferences / preferences.sum(1, keepdims=True))


def busiest_of(loads, ep):
    by_rank = loads.reshape(len(loads), ep, -1).sum(2)
    return float((by_rank.max(1) / by_rank.mean(1)).mean())


@pytest.mark.parametrize("skew, tokens", [(0.8, 10_000), (0.3, 10_000), (0.01, 4), (0.8, 32)])
def test_the_busiest_rank_is_that_of_drawn_routes(skew, tokens):
    loads = drawn_loads(skew, tokens)
    for ep in (1, 2, 8, 16):
        assert busiest_load(SPEC, ep, skew, tokens) == pytest.approx(busiest_of(loads, ep), rel=0.1)


def test_a_run_s_metrics_replace_the_assumed_skew(experiment):
    loads = drawn_loads(0.3, 10_000)
    line = {f"expert_load/ep{2**power}": busiest_of(loads, 2**power) for power in range(1, 8)}
    assert expert_skew_of([{"loss": 1.0}]) is None
    measured = Findings(expert_skew=expert_skew_of([line | {"critic_expert_load/ep2": 2.0}]))
    assert measured.applied_to(experiment).workload.expert_skew == pytest.approx(0.3, rel=0.1)
    assert experiment.workload.expert_skew == 0.8


def test_skew_costs_time_and_memory_only_where_ranks_divide_the_experts(experiment):
    def priced(ep, skew):
        workload = dataclasses.replace(experiment.workload, expert_skew=skew)
        [row] = priced_rows(workload, profile, "actor_train", CallPlan(Layout(dp=16, ep=ep), 32))
        return np.array([row.seconds, row.active_bytes])

    profile = profile_of(experiment)
    assert priced(1, 0.8) == pytest.approx(priced(1, 0.0))
    assert (priced(16, 0.8) > 1.1 * priced(16, 0.0)).all()


def test_routes_cost_host_memory_and_a_transfer_only_where_they_are_replayed():
    def priced(replays):
        queue = (
            "algorithm.kl_coef=0.1",
            "algorithm.minibatches=2",
            "rollout.staleness=1",
            "generation.engine=builtin",
        )
        experiment = experiment_of(*GRPO, *queue, f"algorithm.replay_routing={replays}")
        workload = experiment.workload
        plans = dict.fromkeys(workload.graph.order, CallPlan(Layout(dp=16), 32))
        plans["actor_generate"] = CallPlan(Layout(dp=16), cache_tokens=10**5)
        rows = [priced_rows(workload, profile_of(experiment), name, plan) for name, plan in plans.items()]
        return workload, new_schedule(workload, join_tables(rows), Links(8))

    workload, with_routes = priced(True)
    _, without = priced(False)
    lengths = workload.lengths
    responses = workload.graph.calls["actor_generate"].responses
    routes = workload.batch_size * (lengths.mean_prompt + responses * lengths.mean_response) * 4 * SPEC.top
    sent = dict(zip(workload.graph.order, (with_routes.input_bytes - without.input_bytes).sum(1)))
    assert sent["actor_train"] == pytest.approx(routes) and sent["actor_infer"] >= routes
    assert sent["reference_infer"] == sent["reward_infer"] == 0
    on_host = with_routes.calls.host_bytes - without.calls.host_bytes
    holders = {name for name, more in zip(workload.graph.order, on_host) if more >= routes / 16}
    assert holders == {"actor_generate", "actor_infer", "actor_train"}
    assert with_routes.queue_bytes - without.queue_bytes > 2 * routes
    assert with_routes.calls.active_bytes[0] - without.calls.active_bytes[0] > 10**5 * 4 * SPEC.top


@pytest.mark.parametrize("curve", ["experts_decode", "vllm_layer_decode"])
def test_a_decode_step_reads_only_the_experts_that_are_hit(experiment, curve):
    random = np.random.default_rng(0)
    seconds = profile_of(experiment).models["actor", 1][curve]
    reading = 2 * SPEC.expert_elements / (experiment.config.cluster.hardware.memory_gb_per_s * 1e9)
    for rows in (4, 16, 64):
        choices = random.random((200, rows, SPEC.count)).argsort()[..., : SPEC.top]
        hit = np.mean([len(np.unique(step)) for step in choices])
        assert experts_hit(SPEC, rows) == pytest.approx(hit, rel=0.02)
        assert seconds(rows) - seconds(1) == pytest.approx((hit - SPEC.top) * reading, rel=0.15)


def test_the_published_all_to_all_step_is_estimated_within_a_quarter():
    _, settings, published = STEPS[0]
    assert published_step(settings).iteration_seconds == pytest.approx(published, rel=0.25)


@pytest.mark.parametrize(
    "source, target",
    [
        (Layout(dp=16, ep=16), Layout(dp=8, tp=2, ep=2)),
        (Layout(dp=16, ep=8), Layout(dp=2, tp=8, ep=8)),
        (Layout(dp=4, pp=4, ep=4), Layout(dp=1, tp=16, ep=16)),
        (Layout(dp=8, ep=8), Layout(8, dp=2, tp=4, ep=4)),
    ],
)
def test_a_reallocation_is_priced_by_the_bytes_that_its_routes_move(experiment, source, target):
    workload = experiment.workload
    shape = workload.shape_of("actor_train")
    parameters = {each.name: each for each in shape.stage_parameters()}
    links = Links(8, within_node=1.0, between_nodes=10.0)
    seconds = Counter()
    for (sender, receiver), pieces in parameter_routes(shape, source, target, 8).items():
        rate = links.within_node if sender // 8 == receiver // 8 else links.between_nodes
        moved = 2 * sum(parameters[piece.name].elements(piece.span) for piece in pieces)
        for end in (("from", sender), ("to", receiver)):
            seconds[end] += moved * rate * (sender != receiver)
    [row] = priced_rows(workload, None, "actor_generate", CallPlan(target, cache_tokens=4096))
    estimate = reallocation_seconds(links, source, target, row.moved_bytes, row.moved_expert_share)
    # The estimate loads all senders equally, and over the slowest link, although half may stay in a node.
    assert 0.9 * max(seconds.values()) <= estimate <= 2 * max(seconds.values()) + 0.01 * row.moved_bytes


@pytest.mark.parametrize(
    "layout, links",
    [
        (Layout(dp=16, ep=8), 14),
        (Layout(dp=8, tp=2, ep=2), 2),
        (Layout(dp=4, tp=2, cp=2, ep=4), 2 + 6),
        (Layout(dp=16, ep=16), 14 + 1),
    ],
)
def test_each_set_of_ranks_is_one_communicator_and_an_all_to_all_links_its_ranks(layout, links):
    workload = experiment_of(*H100, *EXPERTS, "cluster.nodes=2", "algorithm=sft").workload
    kinds = [*map(layout.groups_along, layout.degrees), layout.copy_groups()]
    kinds += [layout.expert_groups(), layout.expert_copy_groups(), [list(layout.ranks)]]
    communicators = len({tuple(groups[0]) for groups in kinds if len(groups[0]) > 1})
    estimate = simulate(workload, None, {"actor_train": CallPlan(layout)})
    expected = CONTEXT_BYTES + communicators * COMMUNICATOR_BYTES + links * LINK_BYTES
    assert estimate.connection_bytes == pytest.approx(expected)
