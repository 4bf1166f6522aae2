"""Runs a decode step: as a replayed CUDA graph on a GPU, and directly on CPU."""

import operator
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.cuda.graphs import StepGraphs


def step_runner(device: torch.device, group: dist.ProcessGroup, most_rows: int) -> Callable[..., Tensor]:
    """Returns `run(step, *inputs)`, which gives `step(*inputs)`. See StepGraphs for what a step may do."""
    return StepGraphs(device, group, most_rows).run if device.type == "cuda" else operator.call
