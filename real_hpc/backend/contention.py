"""How ranks that share a host's cores are placed and profiled. GPU ranks need none of this."""

import itertools
from collections.abc import Callable

import torch

from real_hpc.backend.traits import TRAITS


def cores_of_rank(kind: str, rank: int, ranks: int, cores: list[int], threads: int) -> list[int]:
    """A CPU rank gets cores of its own, as under Slurm, which speeds up its communication."""
    pinned = TRAITS[kind].shares_cores and 1 < ranks <= len(cores)
    return cores[rank * threads : (rank + 1) * threads] if pinned else cores


def competing_work(device: torch.device, rows: int) -> Callable[[], object] | None:
    """A matmul like a real run's, whose weights are never in the cache. None where ranks do not compete."""
    if not TRAITS[device.type].shares_cores:
        return None
    x, weights = torch.ones(rows, 1024), itertools.cycle(torch.ones(16, 1024, 1024))
    return lambda: torch.mm(x, next(weights))
