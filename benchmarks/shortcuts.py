"""Skips repeated work that allocates nothing new, so that full-size runs on the stand-in take minutes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from real_hpc.backend import collectives
from real_hpc.backend.traits import CUDA, TRAITS
from real_hpc.checkpoints import saving
from real_hpc.generation.builtin.runner import Burst
from real_hpc.models.experts import RouterModule
from real_hpc.models.tensor_files import Streamed, write_tensors
from real_hpc.models.weights import RandomWeights
from real_hpc.parallel import dispatch
from real_hpc.parallel.placement import Parameter
from real_hpc.planning.plans.expert_load import WORST_LAYER_EXCESS, busiest_load
from real_hpc.runtime import call
from real_hpc.training import pipeline

BURST_STEPS = 256


@contextmanager
def long_bursts() -> Iterator[None]:
    """A burst is a page long, and runs only its first step. The scheduler still pauses and prefills again."""

    def result(burst: Burst) -> tuple[list[list[int]], list[list[float]]]:
        torch.stack(burst.sampled).cpu()
        rows = len(burst.work.sequences)
        steps = burst.work.steps
        return [[5] * steps] * rows, [[-1.0] * steps] * rows

    with (
        patch.dict(TRAITS, cuda=replace(CUDA, paging=replace(CUDA.paging, burst_steps=BURST_STEPS))),
        patch.object(Burst, "complete", property(lambda burst: bool(burst.sampled))),
        patch.object(Burst, "result", result),
        # The checks of the fused kernels and of the first graph would compare values that were skipped.
        patch("torch.allclose", return_value=True),
    ):
        yield


@contextmanager
def skewed_routing(ep: int, skew: float) -> Iterator[None]:
    """Makes one rank on a fake process group the busiest of its expert group, as the planner assumes it.

    In every sixth layer it gets the worst layer's load, and in the others so much less that the mean holds.
    """
    load = 1.0

    def choose_in_turn(router: RouterModule, scores: torch.Tensor) -> torch.Tensor:
        nonlocal load
        excess = WORST_LAYER_EXCESS if router.number % 6 == 5 else (6 - WORST_LAYER_EXCESS) / 5
        load = float(busiest_load(router.spec, ep, skew, len(scores) * ep, excess))
        pairs = torch.arange(len(scores) * router.spec.top, device=scores.device)
        return pairs.remainder(router.spec.count).view(len(scores), router.spec.top)

    def all_to_all(x: torch.Tensor, group: Any, *sizes: list[int]) -> torch.Tensor:
        if sizes:
            return collectives.all_to_all(x, group, *sizes)
        return torch.diff((x.cumsum(0) * load).int(), prepend=x.new_zeros(1))  # these are the counts

    with (
        patch.object(RouterModule, "_choose", choose_in_turn),
        patch.object(dispatch, "all_to_all", all_to_all),
    ):
        yield


@contextmanager
def first_of_each(minibatches: int, most_stages: int) -> Iterator[None]:
    """Loads only the first layer, runs two minibatches of a few micro-batches, and saves one tensor."""
    assign = pipeline.into_micro_batches
    update = call.update
    pieces = Parameter.pieces
    results: list[dict[str, float]] = []

    def two_updates(*arguments: Any) -> dict[str, float]:
        results.append(update(*arguments) if len(results) % minibatches < 2 else results[-1])
        return results[-1]

    def first_pieces(parameter: Parameter, span: range) -> list[range]:
        return [] if re.match(r"layers\.[1-9]", parameter.name) else pieces(parameter, span)[:2]

    def write_largest(path: Path, tensors: dict[str, Streamed], dtype: torch.dtype, mode: int) -> int:
        name = max(tensors, key=lambda name: tensors[name].shape)
        checksum = write_tensors(path, {name: tensors[name]}, dtype, mode)
        path.write_bytes(b"")
        return checksum

    with (
        # A pipeline's first stage keeps as many micro-batches alive as there are stages.
        patch.object(
            pipeline, "into_micro_batches", lambda *arguments: assign(*arguments)[: 1 + most_stages]
        ),
        patch.object(call, "update", two_updates),
        patch.object(Parameter, "pieces", first_pieces),
        patch.object(
            RandomWeights, "__call__", lambda _, parameter, span: torch.zeros(parameter.shape_of(span))
        ),
        patch.object(saving, "write_tensors", write_largest),
    ):
        yield
