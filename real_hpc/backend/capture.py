"""Replays a decode step as a CUDA graph. On CPU the same step runs eagerly."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Step = Callable[[], tuple[Tensor, ...]]


class Granularity(NamedTuple):
    """How coarsely a decode step's shapes change. Each change costs a capture on CUDA."""

    rows: int
    columns: int
    steps_between_checks: int
    """Looking for finished sequences makes the host wait for the device."""


def decode_granularity(device: torch.device) -> Granularity:
    return Granularity(1, 1, 1) if device.type == "cpu" else Granularity(8, 256, 32)


class StepRunner:
    """Runs a step that reads its inputs from fixed buffers and gives the same result when repeated."""

    def __init__(self, device: torch.device, group: dist.ProcessGroup) -> None:
        self._device, self._group = device, group
        self._capturing = device.type == "cuda"
        self._checked = False
        self._shape: tuple[int, int] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._outputs: tuple[Tensor, ...] = ()

    def run(self, step: Step, shape: tuple[int, int]) -> tuple[Tensor, ...]:
        if self._capturing and shape != self._shape:
            self._shape = shape
            self._capture(step)
        if self._graph is None:
            return step()
        self._graph.replay()
        return self._outputs

    def _capture(self, step: Step) -> None:
        self._graph, self._outputs = None, ()
        expected = step()  # also loads kernels and opens communicators, which a capture cannot do
        graph, problem = torch.cuda.CUDAGraph(), None
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._outputs = step()
        except RuntimeError as error:
            problem = str(error)
        works = self._all_agree(problem is None)
        if works and not self._checked:
            graph.replay()
            pairs = zip(self._outputs, expected)
            works = self._all_agree(all(torch.allclose(a.float(), b.float(), atol=1e-3) for a, b in pairs))
            self._checked, problem = True, "its result differs from the eager step's"
        if works:
            self._graph = graph
        else:
            self._capturing = False
            warnings.warn(f"decoding without a CUDA graph: {problem or 'another rank failed'}", stacklevel=1)

    def _all_agree(self, fine: bool) -> bool:
        """A replay holds collectives, so all tensor-parallel ranks must make the same choice."""
        flag = torch.tensor(int(fine), device=self._device)
        dist.all_reduce(flag, dist.ReduceOp.MIN, self._group)
        return bool(flag)
