"""Choosing the device, and the few operations whose best form depends on it."""

import ctypes
import os
import platform
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from real_hpc.errors import UserError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def claim_device(kind: str, local_rank: int) -> torch.device:
    if kind == "cpu":
        _reuse_freed_memory()
        _let_threads_finish_their_turn()
        torch.set_flush_denormal(True)
        return torch.device("cpu")
    # Megatron's sequence parallelism overlaps a collective with a matmul only if kernels start in order.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if local_rank >= torch.cuda.device_count():
        raise UserError(
            f"cluster.device=cuda needs a GPU for local rank {local_rank}, but {platform.node()} shows "
            f"{torch.cuda.device_count()}; check cluster.devices_per_node and cluster.gpu_request"
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _reuse_freed_memory() -> None:
    """glibc maps each large tensor anew, and the page faults cost more than most element-wise work."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, -1)


def _let_threads_finish_their_turn() -> None:
    """gloo's network thread spins on a lock, for milliseconds, if it has preempted the lock's holder.

    Under this policy, which later threads inherit, a thread that wakes preempts no other.
    """
    with suppress(OSError):  # some sandboxes forbid the call
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def collective_backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def synchronize(device: torch.device) -> None:
    """Wait for the current stream. Copies on the offload stream go on."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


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
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def host_buffer(size_bytes: int, device: torch.device) -> Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")


class SideStream:
    """Runs copies to the host beside compute. On CPU they run at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def reading(self, tensors: list[Tensor]) -> Iterator[None]:
        """The tensors may be freed right after this block; the allocator waits for the copies."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        for tensor in tensors:
            tensor.record_stream(self._stream)

    def join(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
