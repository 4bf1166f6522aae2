"""One rank's part of a profiling task."""

import torch
import torch.distributed as dist

from real_hpc.backend.contention import competing_work
from real_hpc.backend.device import DTYPES, device_memory_bytes, device_name
from real_hpc.engine.groups import GroupFactory
from real_hpc.estimate.profile import Curves
from real_hpc.profiling.cache import Unit, store_unit
from real_hpc.profiling.collectives import measure_collectives, measure_network
from real_hpc.profiling.compute import ComputeProfiler
from real_hpc.profiling.memory_traffic import measure_memory_traffic

SHARED_KINDS = ("collectives", "network", "device")


def run_task(units: list[Unit], cache_dir: str, device: torch.device, node_size: int) -> None:
    """All ranks time communication and memory together, and then divide the other units among them."""
    rank, world, factory = dist.get_rank(), dist.get_world_size(), GroupFactory(device)

    def store(unit: Unit, curves: Curves) -> None:
        store_unit(
            cache_dir, unit, curves, device_name(device.type), device_memory_bytes(device.type, node_size)
        )
        print(f"measured {unit['kind']}", flush=True)

    for unit in units:
        if unit["kind"] in SHARED_KINDS:
            curves = _measure_together(unit, device, node_size, factory)
            if rank == 0:
                store(unit, curves)
    alone = factory.own_group([[each] for each in range(world)])
    assert alone is not None
    solo = sorted((unit for unit in units if unit["kind"] not in SHARED_KINDS), key=lambda unit: unit["kind"])
    for unit in solo[rank::world]:
        store(unit, ComputeProfiler(alone, device, DTYPES[unit["context"]["dtype"]]).measure(unit))
    _stay_busy_until_all_are_done(device)


def _measure_together(unit: Unit, device: torch.device, node_size: int, factory: GroupFactory) -> Curves:
    if unit["kind"] == "device":
        return measure_memory_traffic(device, DTYPES[unit["context"]["dtype"]])
    if unit["kind"] == "network":
        return measure_network(device, node_size)
    return measure_collectives(device, node_size, factory)


def _stay_busy_until_all_are_done(device: torch.device) -> None:
    """Ranks that share cores slow each other down, and in a real run all ranks are busy."""
    if work := competing_work(device, rows=128):
        done = dist.all_reduce(torch.zeros(1), async_op=True)
        while not done.is_completed():
            work()
        done.wait()
