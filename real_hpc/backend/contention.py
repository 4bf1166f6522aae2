"""How ranks that share a host's cores are placed and profiled. GPU ranks need none of this."""

import itertools
import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from real_hpc.backend.traits import TRAITS


def cores_of_rank(kind: str, rank: int, ranks: int, cores: list[int], threads: int) -> list[int]:
    """A CPU rank gets cores of its own, as under Slurm, which speeds up its communication."""
    pinned = TRAITS[kind].shares_cores and 1 < ranks <= len(cores)
    return cores[rank * threads : (rank + 1) * threads] if pinned else cores


def has_own_core(device: torch.device) -> bool:
    """Whether this is a CPU rank with one thread, which the job's other ranks do not interrupt."""
    cores, ranks = len(os.sched_getaffinity(0)), dist.get_world_size() if dist.is_initialized() else 1
    pinned = cores == 1 and (os.cpu_count() or 1) > 1
    return TRAITS[device.type].shares_cores and torch.get_num_threads() == 1 and (pinned or cores >= ranks)


def compute_clock(device: torch.device) -> Callable[[], float]:
    """A thread's own CPU time leaves out the moments when another program has its core."""
    return time.thread_time if has_own_core(device) else time.perf_counter


def competing_work(device: torch.device, rows: int) -> Callable[[], object] | None:
    """A matmul like a real run's, whose weights are never in the cache. None where ranks do not compete."""
    if not TRAITS[device.type].shares_cores:
        return None
    x, weights = torch.ones(rows, 1024), itertools.cycle(torch.ones(16, 1024, 1024))
    return lambda: torch.mm(x, next(weights))
