"""Captures a decode step once per number of rows, and replays it."""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import any_rank
from real_hpc.core.errors import warn

Step = Callable[..., Tensor]
FOR_A_GRAPH = ContextVar("for_a_graph", default=False)
"""This is true while a step is captured, and in its eager run before that. Both must use the same kernels."""


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """A process has only one such stream, because cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)


class StepGraphs:
    """Runs a step whose inputs and output vary only in their first dimension, the number of rows.

    The step must not wait for the device, and must give the same result when it is repeated. All graphs
    share one memory pool and one set of buffers, which is safe because only one graph runs at a time.
    """

    def __init__(self, device: torch.device, group: dist.ProcessGroup, most_rows: int) -> None:
        self._device = device
        self._group = group
        self._most_rows = most_rows
        self._pool = torch.cuda.graph_pool_handle()
        self._buffers: list[Tensor] = []
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
        self._failed = False

    def run(self, step: Step, *inputs: Tensor) -> Tensor:
        if self._failed:
            return step(*inputs)
        if len(inputs[0]) in self._graphs:
            return self._replay(inputs)
        before = FOR_A_GRAPH.set(True)
        try:
            return self._run_and_capture(step, inputs)
        finally:
            FOR_A_GRAPH.reset(before)

    def _replay(self, inputs: tuple[Tensor, ...]) -> Tensor:
        graph, fixed_inputs, output = self._graphs[len(inputs[0])]
        for fixed, given in zip(fixed_inputs, inputs):
            fixed.copy_(given)
        graph.replay()
        return output.clone()

    def _run_and_capture(self, step: Step, inputs: tuple[Tensor, ...]) -> Tensor:
        rows = len(inputs[0])
        stream = _capture_stream(self._device)
        first = not self._graphs
        graph = torch.cuda.CUDAGraph()
        problem = None
        result = step(*inputs)  # this also loads the kernels for these shapes
        if first:
            self._buffers = [x.new_zeros(self._most_rows, *x.shape[1:]) for x in (*inputs, result)]
        *fixed_inputs, output = (buffer[:rows] for buffer in self._buffers)
        # The outer block restores the stream, which a failed capture does not.
        with torch.cuda.stream(stream):
            # cuBLAS would otherwise make its workspace in the pool, which would keep the pool alive.
            torch.cuda.current_blas_handle()
            try:
                with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                    output.copy_(step(*fixed_inputs))
            except RuntimeError as error:
                problem = str(error.__context__ or error).partition("\n")[0]
                # torch 2.11 would keep allocating from the pool, and would never free cached memory again.
                with contextlib.suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
        self._graphs[rows] = graph, fixed_inputs, output
        # A graph contains collectives, so all tensor-parallel ranks must make the same choice.
        self._failed = any_rank(problem is not None, self._device, self._group)
        if first and not self._failed:
            same = torch.allclose(self._replay(inputs).float(), result.float(), atol=1e-3, equal_nan=True)
            self._failed = any_rank(not same, self._device, self._group)
            problem = None if same else "a replay differs from the eager step"
        if self._failed:
            self._graphs = {}
            warn(f"decoding without CUDA graphs, which is slower: {problem or 'another rank failed'}")
        return result
