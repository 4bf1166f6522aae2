"""ZeRO-3 gives the results of whole weights, and holds only two sections whole."""

import dataclasses
from unittest.mock import patch

import pytest
import torch

from real_hpc.core.config import OptimizerConfig
from real_hpc.core.files import read_json
from real_hpc.models.families import shape_from_config
from real_hpc.models.stage import Stage
from real_hpc.models.weights import RandomWeights
from real_hpc.parallel import gathering
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.batching import Batching
from real_hpc.training.optimizer import ShardedAdam
from real_hpc.training.pipeline import Pipeline
from real_hpc.training.rows import Rows
from real_hpc.training.training import Minibatch, update
from tests.support.models import CONFIGS, EXPERTS, LORA, SHAPE, SIZES
from tests.support.ranks import on_ranks
from tests.support.runs import call, finish, metrics_of, prepare, tiny, write_plan

TIED = shape_from_config(
    SIZES | {"model_type": "qwen2", "tie_word_embeddings": True, "num_key_value_heads": 1}
)
GPT2 = shape_from_config(CONFIGS["gpt2"][1] | {"model_type": "gpt2", "n_layer": 3})
SETTINGS = OptimizerConfig(eps=1e-4, weight_decay=0.1, max_grad_norm=0.5)
FLOAT32 = torch.float32
# A model, a layout, each replica's number of rows, whether layers are recomputed, and the dtype.
CASES = [
    (SHAPE, Layout(dp=4), [3, 0, 1, 2], False, FLOAT32),
    (TIED, Layout(dp=2, tp=2), [0, 3], True, FLOAT32),
    (TIED, Layout(dp=2, pp=2), [3, 1], False, FLOAT32),
    (GPT2, Layout(dp=2, pp=2), [1, 3], True, FLOAT32),
    (dataclasses.replace(LORA, head="value"), Layout(dp=2, tp=2), [2, 1], True, FLOAT32),
    (LORA, Layout(dp=4), [1, 1, 0, 2], False, FLOAT32),
    (EXPERTS, Layout(dp=2, tp=2), [2, 0], False, FLOAT32),
    (EXPERTS, Layout(dp=4, ep=2), [1, 0, 2, 1], True, FLOAT32),
    (EXPERTS, Layout(dp=2, tp=2, ep=4), [1, 2], False, FLOAT32),
    (TIED, Layout(cp=2, pp=2), [2], True, FLOAT32),
    (EXPERTS, Layout(dp=2, cp=2, ep=2), [0, 2], False, FLOAT32),
    (SHAPE, Layout(dp=2, tp=2), [1, 1], False, torch.bfloat16),
]


def _rows(count, replica):
    tokens = torch.randint(SHAPE.vocab, (count, 9), generator=torch.Generator().manual_seed(replica))
    return Rows.of_groups(tokens[:, :4], tokens[:, None, 4:])


def _loss(output, _):
    """For no rows it is a constant, which must not keep a rank from its backward pass."""
    return {"loss": -output.sum() if len(output) else output.new_zeros(())}


def _update(pipeline, optimizer, rows, recompute):
    batch = Minibatch(rows, torch.full((len(rows.prompt),), 5, device=pipeline.stage.device))
    return update(pipeline, optimizer, batch, _loss, 1e-2, Batching(3), recompute)


def _loaded(shape, groups, device, dtype):
    groups.open(device, "train", tied=shape.tied, has_experts=shape.has_experts)
    pipeline = Pipeline(Stage(shape, groups, device, dtype), groups, 1.0)
    optimizer = ShardedAdam(pipeline, SETTINGS)
    pipeline.stage.load(RandomWeights(0))
    optimizer.load("weight", RandomWeights(0))
    return pipeline, optimizer


def _train(shape, groups, counts, recompute, device, dtype):
    pipeline, optimizer = _loaded(shape, groups, device, dtype)
    rows = _rows(counts[groups.place.dp], groups.place.dp)
    before = pipeline.infer(rows, Batching(3)).cpu()
    metrics = [_update(pipeline, optimizer, rows, recompute) for _ in range(2)]
    optimizer.gather_weights()
    return before, metrics, pipeline.infer(rows, Batching(3)).cpu()


def _exchanges(groups, device):
    """The gathers and sums begun whenever a layer computes, and its workspaces' size in layers."""
    pipeline, optimizer = _loaded(SHAPE, groups, device, FLOAT32)
    layers = pipeline.stage.layers
    layer_elements = sum(parameter.numel() for parameter in layers["0"].parameters())
    weight = layers["0"].mlp.down.weight
    seen = []

    def record(*_):
        sizes = [
            each.untyped_storage().nbytes() // 4 // layer_elements for each in (weight, weight.main_grad)
        ]
        seen.append((gathers.call_count, sums.call_count, *sizes))

    def record_in_both_directions(module, inputs, output):
        record()
        output.register_hook(record)

    for layer in layers.values():
        layer.mixer.register_forward_hook(record_in_both_directions)
    with (
        patch.object(gathering, "all_gather", wraps=gathering.all_gather) as gathers,
        patch.object(gathering, "reduce_scatter", wraps=gathering.reduce_scatter) as sums,
    ):
        _update(pipeline, optimizer, _rows(1, 0), False)
    record()
    return seen


def _both_ways(device):
    factory = GroupFactory(device)
    results = []
    # The stand-in is slow, and the tests of random plans and of LoRA run ZeRO-3 on it too.
    for shape, layout, counts, recompute, dtype in CASES if device.type == "cpu" else CASES[-2:]:
        both = [factory.groups(layout._replace(zero3=zero3)) for zero3 in (False, True)]
        results.append([_train(shape, groups, counts, recompute, device, dtype) for groups in both])
    return results, _exchanges(factory.groups(Layout(dp=4, zero3=True)), device)


@pytest.mark.slow
def test_it_trains_and_infers_as_whole_weights_do_and_gathers_one_layer_ahead(device):
    # There are an embedding, five layers, and a head of two bundles. The last layer is gathered only once.
    forward = [(gathers, 0, 2, 2) for gathers in (3, 4, 5, 6, 8)]
    backward = [(9 + done, 2 + done, 2, 2) for done in range(5)]
    for results, exchanges in on_ranks(4, device, _both_ways):
        assert exchanges == [*forward, *backward, (13, 8, 0, 0)]
        for number, (whole, divided) in enumerate(results):
            torch.testing.assert_close(
                divided, whole, atol=2e-5, rtol=1e-4, msg=f"case {number}: {{}}".format
            )
            before, _, after = divided
            assert not len(before) or (after - before).abs().max() > 1e-2


@pytest.mark.slow
def test_it_has_no_effect_on_one_replica_in_a_plan_that_was_edited_in_its_folder(assets, tmp_path):
    folder = prepare(tmp_path / "run", [*tiny(assets, "grpo"), "iterations=1"])
    write_plan(folder.plan, read_json(folder.plan)["calls"] | {"actor_train": call(zero3=True)})
    assert metrics_of(finish(folder), "iteration") == [1]
