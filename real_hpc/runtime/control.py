"""Connects a job's ranks at its start, and lets them exit safely at its end."""

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from real_hpc.backend.device import (
    check_device_supports,
    claim_device,
    collective_backend,
    make_deterministic,
)
from real_hpc.backend.signed_store import SignedStore, StoreAddress
from real_hpc.core.config import Config
from real_hpc.core.errors import Stalled, UserError
from real_hpc.core.files import PRIVATE
from real_hpc.core.identity import RankIdentity
from real_hpc.core.processes import allow_most_open_files
from real_hpc.core.retries import growing_pauses
from real_hpc.core.stored import read_record, write_record

# A rank may wait for as long as another rank's call takes. The master and the supervisors detect real hangs.
NO_TIMEOUT = timedelta(days=7)
CONNECT_TIMEOUT = timedelta(seconds=20)
"""Rank 0 listens before it writes its address, so a longer wait would not help. torch tries twice."""
LOOPBACK = "127.0.0.1"
SPARE_DESCRIPTORS = 128

_rendezvous: SignedStore | None = None
"""The store of this process's groups. torch does not keep a store alive that is written in Python."""


def master_host(master_address: str | None) -> str:
    host = socket.gethostname()
    interfaces = psutil.net_if_addrs()
    if master_address not in interfaces:
        return master_address.replace("{host}", host.partition(".")[0]) if master_address else host
    for address in interfaces[str(master_address)]:
        if address.family == socket.AF_INET:
            return address.address
    raise UserError(f"cluster.master_address: the interface {master_address} of {host} has no IPv4 address")


def _allow_connections(identity: RankIdentity, config: Config) -> None:
    """Every rank connects to rank 0's store, and so may its vLLM process."""
    limit = allow_most_open_files()
    connections = identity.world_size * (2 if config.generation.engine == "vllm" else 1)
    if identity.rank == 0 and limit < connections + SPARE_DESCRIPTORS:
        raise UserError(
            f"rank 0 needs an open file for each of {connections} processes, and the hard limit on "
            f"{socket.gethostname()} is {limit}; ask the site to raise slurmd's LimitNOFILE"
        )


def serve(identity: RankIdentity, timeout: timedelta, master_address: str | None = None) -> dist.TCPStore:
    """The system picks a free port, so jobs that share a node never collide."""
    listener = socket.create_server((LOOPBACK if identity.on_one_host else "", 0), backlog=4096)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    host = LOOPBACK if identity.on_one_host else master_host(master_address)
    write_record(identity.address_file, StoreAddress(host, port, secrets.token_hex()), mode=PRIVATE)
    return store


def store_address(identity: RankIdentity) -> StoreAddress:
    """Where this rank reaches the store. Only the job's user may read the file, because it has the key."""
    address = read_record(StoreAddress, identity.address_file)
    if identity.rank == 0:
        address.host = LOOPBACK
    return address


def signing_key(identity: RankIdentity) -> bytes:
    return bytes.fromhex(store_address(identity).key)


def own_host(identity: RankIdentity) -> str:
    """This node's address on the network through which it reaches rank 0."""
    if identity.on_one_host:
        return LOOPBACK
    address = read_record(StoreAddress, identity.address_file)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((address.host, address.port))  # This sends nothing.
        host = route.getsockname()[0]
    return address.host if host.startswith("127.") else host


def connect(identity: RankIdentity, timeout: timedelta) -> dist.TCPStore:
    deadline = time.monotonic() + timeout.total_seconds()
    pauses = growing_pauses(0.05, 2.0, factor=1.2)
    identity.directory.mkdir(parents=True, exist_ok=True)
    while identity.address_file.name not in os.listdir(identity.directory):
        if time.monotonic() > deadline:
            raise Stalled(
                f"rank 0 did not write {identity.address_file}; all nodes must share the run folder"
            )
        time.sleep(next(pauses))
    address = store_address(identity)
    with contextlib.suppress(dist.DistError):
        store = dist.TCPStore(address.host, address.port, timeout=CONNECT_TIMEOUT)
        store.set_timeout(timeout)
        return store
    # If this address has never worked, even after a restart, another restart would only repeat the wait.
    never_worked = identity.folder.restarts.exists() and not identity.folder.metrics.exists()
    kind = UserError if never_worked else Stalled
    raise kind(
        f"{socket.gethostname()} cannot connect to rank 0 at {address.host}, port {address.port}; "
        "set cluster.master_address to an interface or a name on the network between the nodes"
    )


def join_ranks(identity: RankIdentity, config: Config) -> tuple[torch.device, dist.TCPStore]:
    global _rendezvous
    _allow_connections(identity, config)
    master_address = config.cluster.master_address
    interface = "lo" if identity.on_one_host else master_address
    if interface in psutil.net_if_addrs():
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, str(interface))
    device = claim_device(config.cluster.device, identity.local_rank)
    check_device_supports(device.type, str(config.dtype))
    if config.runtime.deterministic:
        make_deterministic(device)
    timeout = timedelta(seconds=config.runtime.startup_seconds)
    store = serve(identity, timeout, master_address) if identity.rank == 0 else connect(identity, timeout)
    _rendezvous = SignedStore(store, signing_key(identity))
    dist.init_process_group(
        collective_backend(device),
        store=_rendezvous,
        rank=identity.rank,
        world_size=identity.world_size,
        timeout=NO_TIMEOUT,
    )
    barrier(device)  # NCCL needs all ranks in a group's first operation, and transfers are between pairs.
    return device, store


def leave_ranks(device: torch.device, set_alarm: Callable[[str], None]) -> None:
    """All ranks call this together, and may then exit at once.

    A barrier can end on one rank before NCCL has sent that rank's last message, which an exit would drop.
    So each rank waits until every rank has said that its barrier has ended.
    """
    assert _rendezvous is not None
    barrier(device)
    set_alarm("the wait for the other ranks' last barrier")
    others = range(1, dist.get_world_size())
    rank = dist.get_rank()
    if rank > 0:
        _rendezvous.set(f"ready to leave/{rank}", "")
        _rendezvous.wait(["all may leave"])
        _rendezvous.set(f"has left/{rank}", "")
    else:
        _rendezvous.wait([f"ready to leave/{other}" for other in others])
        _rendezvous.set("all may leave", "")
        _rendezvous.wait([f"has left/{other}" for other in others])  # The store ends with this process.


def barrier(device: torch.device) -> None:
    """Returns once every rank's device has done all its earlier work."""
    arrived = torch.ones(1, device=device)
    if dist.get_world_size() > 1:
        dist.all_reduce(arrived)
    arrived.item()
