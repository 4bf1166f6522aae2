"""The choice of a device, and the few operations whose best form depends on the device."""

import operator
import resource
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.cpu.setup import claim_cpu
from real_hpc.backend.cuda.graphs import StepGraphs
from real_hpc.backend.cuda.setup import check_gpu_supports, claim_gpu, make_gpu_deterministic, start_driver
from real_hpc.backend.faults import lacks_memory_outside_torch
from real_hpc.core.errors import UserError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
SIDE_COPY_BYTES = 2**24


def claim_device(kind: str, local_rank: int) -> torch.device:
    return claim_cpu() if kind == "cpu" else claim_gpu(local_rank)


def check_device_supports(kind: str, dtype: str) -> None:
    if kind == "cuda":
        check_gpu_supports(dtype)


def check_fp8_runs_on(device: torch.device) -> None:
    """On a CPU, vLLM's own start decides."""
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        raise UserError(
            f"{torch.cuda.get_device_name(device)} has compute capability {capability[0]}.{capability[1]}, "
            "and FP8 needs 8.9 or more (L40, H100 and later). Leave generation.quantization and "
            "generation.cache_dtype out"
        )


def make_deterministic(device: torch.device) -> None:
    """Our CPU kernels always repeat bit for bit."""
    if device.type == "cuda":
        make_gpu_deterministic()


def collective_backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class SideCopier:
    """Copies tensors to the host without waiting for the device's other work, such as a stuck collective.

    Create the copier early. Pinning memory may wait for the device, and so may a copy to unpinned memory.
    """

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._buffer = torch.empty(SIDE_COPY_BYTES, dtype=torch.uint8, pin_memory=True)

    def pieces(self, flat: Tensor) -> Iterator[Tensor]:
        """The tensor's elements on the host. Each piece overwrites the one before."""
        if flat.is_cpu:
            yield flat
            return
        buffer = self._buffer.view(flat.dtype)
        for piece in flat.detach().split(len(buffer)):
            with torch.cuda.device(flat.device), torch.cuda.stream(self._stream):
                copy = buffer[: len(piece)].copy_(piece, non_blocking=True)
            self._stream.synchronize()
            yield copy


def device_name(kind: str) -> str:
    if kind == "cuda":
        start_driver()
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "CPU")
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def device_memory_bytes(kind: str, ranks_on_host: int) -> int:
    if kind == "cuda":
        start_driver()
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return psutil.virtual_memory().total // ranks_on_host


class DeviceMemory(NamedTuple):
    total_bytes: int
    outside_torch_bytes: int
    """The memory that the CUDA context, NCCL and other processes hold."""


def measure_memory(device: torch.device) -> DeviceMemory | None:
    """Returns None for a device without memory of its own."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return DeviceMemory(total, total - free - torch.cuda.memory_reserved(device))


def peak_memory_bytes(device: torch.device) -> int:
    if memory := measure_memory(device):
        return torch.cuda.max_memory_reserved(device) + memory.outside_torch_bytes
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or "can't allocate memory" in str(error)
        or lacks_memory_outside_torch(error)
    )


def release_cached_memory(device: torch.device) -> None:
    """Releases the allocator's cached blocks, so that their fragmentation does not affect the next call."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copies a small host tensor to the device. A plain `to` would wait for all the device's earlier work."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x


def host_buffers(size_bytes: int, device: torch.device) -> list[Tensor]:
    """Pinned buffers that add up to the size. They are powers of two, because torch would round them up."""
    sizes = [1 << bit for bit in reversed(range(20, size_bytes.bit_length())) if size_bytes >> bit & 1]
    if remainder := size_bytes % 2**20:
        sizes.append(remainder)
    return [torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda") for size in sizes]


def step_runner(device: torch.device, group: dist.ProcessGroup, most_rows: int) -> Callable[..., Tensor]:
    """Returns `run(step, *inputs)`, which gives `step(*inputs)`. On a GPU, `run` replays a CUDA graph.

    See StepGraphs for what a step may do.
    """
    return StepGraphs(device, group, most_rows).run if device.type == "cuda" else operator.call
