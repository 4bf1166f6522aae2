"""Messages from rank to rank outside the order of the steps, for work that may begin early.

A collective would make replicas wait for each other while they decode, and a waiting NCCL kernel would take
turns on the GPU with vLLM. So each message is a TCP connection between two hosts' background threads.
"""

import contextlib
import hmac
import json
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from real_hpc.backend.collectives import world_group
from real_hpc.core.errors import warn
from real_hpc.core.identity import RankIdentity
from real_hpc.parallel.sharing import share_lines
from real_hpc.runtime.control import LOOPBACK, own_host

PASSWORD_SECONDS = 10.0
MOST_UNKNOWN_CLIENTS = 256
"""Further connections are closed while this many have not given the password."""
DELIVERY_SECONDS = 600.0
"""A receiver may still be importing the user's functions."""
CONNECT_SECONDS = 20.0


class Mailbox(socketserver.ThreadingTCPServer):
    """Any user of the cluster can connect. Only a message that begins with the password is read."""

    daemon_threads = True
    request_queue_size = 4096

    def __init__(self, host: str, receive: Callable[[bytes], None]) -> None:
        super().__init__((host, 0), _Delivery)
        self.password = secrets.token_hex()
        self.receive = receive
        self.unknown_clients = threading.Semaphore(MOST_UNKNOWN_CLIENTS)
        threading.Thread(target=self.serve_forever, args=[None], daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self.unknown_clients.acquire(blocking=False)


class _Delivery(socketserver.StreamRequestHandler):
    server: Mailbox
    timeout = PASSWORD_SECONDS

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            if self._has_password():
                size = int.from_bytes(self.rfile.read(8))
                if size == len(message := self.rfile.read(size)):  # The sender may have died halfway.
                    self.server.receive(message)

    def _has_password(self) -> bool:
        """The password comes in the first packet, so a client cannot hold a thread by sending it slowly."""
        password = self.server.password.encode()
        try:
            return hmac.compare_digest(self.request.recv(len(password)), password)
        finally:
            self.server.unknown_clients.release()


def deliver(host: str, port: int, password: str, message: bytes) -> None:
    """Returns once the receiver has handled the message."""
    with socket.create_connection((host, port), CONNECT_SECONDS) as connection:
        connection.settimeout(DELIVERY_SECONDS)
        connection.sendall(password.encode() + len(message).to_bytes(8) + message)
        connection.recv(1)


class TcpPost:
    def __init__(
        self, identity: RankIdentity, device: torch.device, receive: Callable[[bytes], None] | None
    ) -> None:
        """All ranks create their post together. A rank without `receive` only sends, and does not listen."""
        address = None
        if receive:
            mailbox = Mailbox(LOOPBACK if identity.on_one_host else "", receive)
            address = own_host(identity), mailbox.server_address[1], mailbox.password
        line = json.dumps(address).encode() + b"\n"
        lines = share_lines(line, dist.get_rank(), dist.get_world_size(), [world_group()], device)
        self._addresses = [json.loads(each) for each in lines.splitlines()]
        self._sender = ThreadPoolExecutor(1)
        self._has_failed = False

    def send(self, rank: int, message: bytes) -> None:
        self._sender.submit(self._deliver, rank, message)

    def flush(self) -> None:
        self._sender.submit(lambda: None).result()

    def _deliver(self, rank: int, message: bytes) -> None:
        host, port, password = self._addresses[rank]
        try:
            if not self._has_failed:
                deliver(host, port, password, message)
        except OSError as error:
            self._has_failed = True
            warn(f"rank {rank} at {host} cannot be reached ({error}), so scoring now waits for generation")
