"""How ranks find each other, and the CPU channel between master and workers. It carries JSON only."""

import json
import os
import socket
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from real_hpc.backend.device import check_device_supports, claim_device, collective_backend
from real_hpc.config import Config
from real_hpc.files import read_json, write_json
from real_hpc.runtime.identity import RankIdentity

# A rank may wait for as long as another rank's call takes. The master and the supervisors detect real hangs.
NO_TIMEOUT = timedelta(days=7)


def serve(identity: RankIdentity, timeout: timedelta) -> dist.TCPStore:
    """The system picks a free port, so jobs that share a node never collide."""
    host = "127.0.0.1" if identity.on_one_host else socket.gethostname()
    listener = socket.create_server((host if identity.on_one_host else "", 0), backlog=4096)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    write_json(identity.address_file, {"host": host, "port": port})
    return store


def connect(identity: RankIdentity, timeout: timedelta) -> dist.TCPStore:
    deadline = time.monotonic() + timeout.total_seconds()
    identity.directory.mkdir(parents=True, exist_ok=True)
    while identity.address_file.name not in os.listdir(identity.directory):
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"rank 0 did not write {identity.address_file}; all nodes must share the run folder"
            )
        time.sleep(0.1)
    address = read_json(identity.address_file)
    return dist.TCPStore(address["host"], address["port"], timeout=timeout)


def join_ranks(identity: RankIdentity, config: Config) -> tuple[torch.device, dist.TCPStore]:
    if identity.on_one_host:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
    device = claim_device(config.cluster.device, identity.local_rank)
    check_device_supports(device.type, str(config.dtype))
    timeout = timedelta(seconds=config.runtime.startup_seconds)
    store = serve(identity, timeout) if identity.rank == 0 else connect(identity, timeout)
    dist.init_process_group(
        collective_backend(device),
        store=dist.PrefixStore("groups", store),
        rank=identity.rank,
        world_size=identity.world_size,
        timeout=NO_TIMEOUT,
    )
    barrier(device)  # NCCL needs all ranks in a group's first operation, and transfers are between pairs
    return device, store


def barrier(device: torch.device) -> None:
    """Return once every rank's device has done all its earlier work."""
    arrived = torch.ones(1, device=device)
    if dist.get_world_size() > 1:
        dist.all_reduce(arrived)
    arrived.item()


class Channel:
    """Each order is stored under one key that all workers read. Reports come back through one queue."""

    def __init__(self, store: dist.Store, workers: int) -> None:
        self._store, self._workers, self._orders = store, workers, 0

    def publish(self, order: dict[str, Any]) -> None:
        self._store.set(f"order/{self._orders}", json.dumps(order))
        self._orders += 1

    def next_order(self) -> dict[str, Any]:
        key, self._orders = f"order/{self._orders}", self._orders + 1
        self._store.wait([key], NO_TIMEOUT)
        order = json.loads(self._store.get(key))
        if self._store.add(f"{key}/readers", 1) == self._workers:
            self._store.delete_key(key)
            self._store.delete_key(f"{key}/readers")
        return order

    def report(self, report: dict[str, Any]) -> None:
        self._store.queue_push("reports", json.dumps(report))

    def next_report(self, timeout_seconds: float) -> dict[str, Any] | None:
        self._store.set_timeout(timedelta(seconds=timeout_seconds))
        try:
            return json.loads(self._store.queue_pop("reports"))
        except dist.DistStoreError:
            return None
