"""Choosing the device, and the few operations whose best form depends on it."""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import Tensor

from real_hpc.backend.cpu.setup import claim_cpu
from real_hpc.backend.cuda.setup import check_gpu_supports, claim_gpu

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def claim_device(kind: str, local_rank: int) -> torch.device:
    return claim_cpu() if kind == "cpu" else claim_gpu(local_rank)


def check_device_supports(kind: str, dtype: str) -> None:
    if kind == "cuda":
        check_gpu_supports(dtype)


def collective_backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Copies in this block do not wait for the device's other work, which may be a stuck collective."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        yield


def device_name(kind: str) -> str:
    if kind == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "CPU")
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def device_memory_bytes(kind: str, ranks_on_host: int) -> int:
    if kind == "cuda":
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return psutil.virtual_memory().total // ranks_on_host


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        outside_torch = total - free - torch.cuda.memory_reserved(device)  # the context and NCCL
        return torch.cuda.max_memory_reserved(device) + outside_torch
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def release_cached_memory(device: torch.device) -> None:
    """Release the allocator's cached blocks, so that their fragmentation does not affect the next call."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy a small host tensor to the device. A plain `to` would wait for all the device's earlier work."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x


def host_buffers(size_bytes: int, device: torch.device) -> list[Tensor]:
    """Pinned buffers that add up to the size. Sizes are powers of two, as torch rounds up to those."""
    sizes = [1 << bit for bit in reversed(range(20, size_bytes.bit_length())) if size_bytes >> bit & 1]
    if remainder := size_bytes % 2**20:
        sizes.append(remainder)
    return [torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda") for size in sizes]
