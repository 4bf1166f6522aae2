"""A model whose layers all differ: what its spec states against what its modules hold."""

import dataclasses

import pytest
import torch

from real_hpc.generation.builtin.engine import BuiltinEngine
from real_hpc.generation.builtin.kv_cache import KVCache
from real_hpc.generation.interface import Capacity
from real_hpc.generation.sampling import Sampling, sequence_keys
from real_hpc.models.blocks.attention import Attention, Rotary
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.blocks.mlp import Mlp
from real_hpc.models.blocks.norm import Norm
from real_hpc.models.spec import ModelShape
from real_hpc.models.stage import Stage
from real_hpc.models.weights import RandomWeights
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.calls import analytic_profile, priced_rows
from real_hpc.planning.plans.batching import Batching
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.profiling.self_check import generate_groups
from real_hpc.training.pipeline import Pipeline
from real_hpc.training.rows import Rows
from tests.support.planning import H100, experiment_of
from tests.support.ranks import on_ranks

NORM = Norm(16)
LAYERS = (
    LayerSpec(NORM, Attention(16, 4, 4, 4), NORM, Mlp(16, 32)),
    LayerSpec(NORM, Attention(16, 4, 2, 8, Rotary(50.0), window=3, qk_norm=Norm(8)), NORM, Mlp(16, 8)),
    LayerSpec(
        NORM, Attention(16, 8, 4, 4, rotary=None, qkv_bias=True), NORM, Mlp(16, 12, "relu", gated=False)
    ),
)
SHAPE = ModelShape("llama", LAYERS, NORM, vocab=20, max_positions=64)
LAYOUTS = [Layout(), Layout(tp=2), Layout(pp=2)]


@torch.no_grad()
def _hold_and_generate(device):
    factory = GroupFactory(device)
    prompt = torch.tensor([[1, 5, 2, 6, 9], [7, 3, -1, -1, -1]])
    read = RandomWeights(0)
    results = {}
    for layout in LAYOUTS:
        if groups := factory.groups(layout):
            stage = Stage(SHAPE, groups, device, torch.float32)
            stage.load(lambda parameter, span: read(parameter, span) * (15 if parameter.shape[1:] else 1))
            engine = BuiltinEngine(stage, groups, Capacity(10_000))
            response, sampled = generate_groups(engine, prompt, sequence_keys("", range(2), 2), Sampling(8))
            scored = Pipeline(stage, groups, 1.0).infer(Rows.of_groups(prompt, response), Batching(2))
            results[layout] = {
                "elements": sum(parameter.numel() for parameter in stage.parameters()),
                "cached": sum(memory.numel() for memory in KVCache(stage, 1, 1)._memories),
                "sampled": sampled.cpu(),
                "scored": scored.cpu(),
            }
    return results


def test_each_layer_is_built_sharded_and_cached_by_its_own_spec(device):
    results = on_ranks(2, device, _hold_and_generate)
    for layout in LAYOUTS:
        ranks = [results[rank][layout] for rank in layout.ranks_at(tp=[0])]
        assert [rank["elements"] for rank in ranks] == SHAPE.stages(layout).elements
        assert max(rank["cached"] for rank in ranks) == SHAPE.cache_width(layout)
        for kind in ("sampled", "scored"):
            torch.testing.assert_close(ranks[0][kind], results[0][Layout()]["scored"], atol=1e-4, rtol=0)


def test_any_layer_can_forbid_a_split():
    odd = LayerSpec(NORM, Attention(16, 12, 3, 4), NORM, Mlp(16, 32))
    mixed = dataclasses.replace(SHAPE, layers=(*LAYERS, odd))
    assert mixed.split_error(Layout(tp=2)) == "tp=2 does not divide the model's 3 KV heads"
    assert mixed.split_error(Layout(tp=4)) == "tp=4 is no multiple of the model's 3 KV heads"
    assert SHAPE.split_error(Layout(tp=4)) is None
    assert SHAPE.split_error(Layout(dp=2, ep=2)) == "ep=2 needs a model with experts"


@pytest.mark.parametrize("call", ["actor_generate", "reference_infer", "actor_train"])
def test_a_model_of_two_kinds_of_layer_costs_the_mean_of_two_uniform_ones(call):
    experiment = experiment_of(*H100)
    shape = experiment.workload.shape_of(call)
    [wide] = shape.distinct_layers
    narrow = dataclasses.replace(
        wide, mlp=Mlp(4096, 2048), mixer=dataclasses.replace(wide.mixer, heads=16, kv_heads=2)
    )

    def priced(*pair):
        model = dataclasses.replace(shape, layers=pair * 16)
        workload = dataclasses.replace(experiment.workload, models=dict.fromkeys(experiment.models, model))
        profile = analytic_profile(workload, experiment.config.cluster.hardware, 80 * 2**30)
        return priced_rows(workload, profile, call, CallPlan(Layout(tp=2), 64, cache_tokens=10**7))[0]

    most = priced(wide, wide)
    least = priced(narrow, narrow)
    for mixed in (priced(wide, narrow), priced(narrow, wide)):
        assert mixed.seconds == pytest.approx((most.seconds + least.seconds) / 2)
        assert mixed.weight_bytes == pytest.approx((most.weight_bytes + least.weight_bytes) / 2)
        assert least.active_bytes < mixed.active_bytes <= most.active_bytes * (1 + 1e-9)
