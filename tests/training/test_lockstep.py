"""Replicas in lockstep, under a layer that communicates across them as experts or sharded weights would."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from real_hpc.backend.collectives import all_reduce
from real_hpc.core.config import OptimizerConfig
from real_hpc.models.stage import Stage
from real_hpc.models.weights import RandomWeights
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.batching import Batching, Budget
from real_hpc.training.optimizer import ShardedAdam
from real_hpc.training.pipeline import Pipeline
from real_hpc.training.rows import Rows
from real_hpc.training.training import Minibatch, update
from tests.support.models import SHAPE
from tests.support.ranks import on_ranks

ONE_ROW_EACH = Batching(1, Budget(10, 1))
CASES = [(Layout(dp=4), [3, 0, 1, 2]), (Layout(dp=2, pp=2), [0, 3]), (Layout(dp=2, tp=2), [3, 1])]
"""A layout, and each replica's number of rows."""


def _infer_and_train(groups, device, count, in_lockstep):
    stage = Stage(SHAPE, groups, device, torch.float32)
    pipeline = Pipeline(stage, groups, 1.0)
    optimizer = ShardedAdam(pipeline, OptimizerConfig())
    stage.load(RandomWeights(0))
    passes = []

    def meet(*_):
        passes.append(torch.tensor([len(passes)], device=device))
        if in_lockstep:  # otherwise this would wait for a replica that has finished
            all_reduce(passes[-1], groups.dp)
            assert passes[-1].item() == groups.layout.dp * (len(passes) - 1)

    def meet_in_both_directions(module, inputs, output):
        meet()
        if output.requires_grad:
            output.register_hook(meet)

    next(iter(stage.layers.values())).mlp.register_forward_hook(meet_in_both_directions)
    tokens = torch.randint(SHAPE.vocab, (count, 9), generator=torch.Generator().manual_seed(groups.place.dp))
    rows = Rows.of_groups(tokens[:, :4], tokens[:, None, 4:])
    logprobs = pipeline.infer(rows, ONE_ROW_EACH)
    inferred = len(passes)
    batch = Minibatch(rows, torch.full((count,), 5, device=device))
    metrics = update(
        pipeline, optimizer, batch, lambda out, _: {"loss": -out.sum()}, 1e-2, ONE_ROW_EACH, False
    )
    optimizer.gather_weights()
    weights = [parameter.detach().cpu().clone() for parameter in stage.parameters()]
    return (inferred, len(passes) - inferred), (logprobs.cpu(), metrics, weights)


def _both_ways(device):
    factory = GroupFactory(device)
    results = []
    for layout, counts in CASES:
        groups = factory.groups(layout)
        groups.open(device, "train")
        count = counts[layout.place(dist.get_rank()).dp]
        results.append([])
        for lockstep in (False, True):
            with patch.object(Layout, "in_lockstep", lockstep):
                results[-1].append(_infer_and_train(groups, device, count, lockstep))
    return results


@pytest.mark.slow
def test_replicas_run_equally_many_micro_batches_and_get_the_same_results(device):
    for rank, results in enumerate(on_ranks(4, device, _both_ways, timeout=120)):
        for (layout, counts), ((own_passes, alone), (passes, together)) in zip(CASES, results):
            count = counts[layout.place(rank).dp]
            assert own_passes == (count, 2 * max(1, count))
            assert passes == (3, 6)
            torch.testing.assert_close(together, alone, atol=0, rtol=0)
