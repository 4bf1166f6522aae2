"""The CPU channel between the master and the workers. It carries signed JSON only.

Any user of the cluster can connect to the store, so whatever the job did not sign is ignored.
"""

import hmac
import json
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from real_hpc.runtime.control import NO_TIMEOUT, signing_key
from real_hpc.runtime.identity import RankIdentity

SIGNATURE_BYTES = 32
REPORTS = "reports"


class Channel:
    """Each order is stored under one key that all workers read. Reports come back through one queue."""

    def __init__(self, store: dist.Store, identity: RankIdentity) -> None:
        self._store, self._workers, self._orders = store, identity.world_size, 0
        self._key = signing_key(identity)

    def publish(self, order: dict[str, Any]) -> None:
        name, self._orders = f"order/{self._orders}", self._orders + 1
        self._store.set(name, self._signed(name, order))

    def next_order(self) -> dict[str, Any]:
        name, self._orders = f"order/{self._orders}", self._orders + 1
        self._store.wait([name], NO_TIMEOUT)
        while (order := self._verified(name, self._store.get(name))) is None:
            time.sleep(0.1)  # the master will overwrite it
        if self._store.add(f"{self._signature(name, b'').hex()}/readers", 1) == self._workers:
            self._store.delete_key(name)
            self._store.delete_key(f"{self._signature(name, b'').hex()}/readers")
        return order

    def report(self, report: dict[str, Any]) -> None:
        self._store.queue_push(REPORTS, self._signed(REPORTS, report))

    def next_report(self, timeout_seconds: float) -> dict[str, Any] | None:
        end = time.monotonic() + timeout_seconds
        while (left := end - time.monotonic()) > 0.01:  # to the store, 0 means no limit
            self._store.set_timeout(timedelta(seconds=left))
            try:
                if report := self._verified(REPORTS, self._store.queue_pop(REPORTS)):
                    return report
            except dist.DistStoreError:
                break
        return None

    def _signature(self, name: str, text: bytes) -> bytes:
        return hmac.digest(self._key, name.encode() + b"\n" + text, "sha256")

    def _signed(self, name: str, message: dict[str, Any]) -> Any:
        text = json.dumps(message).encode()
        return self._signature(name, text) + text

    def _verified(self, name: str, stored: bytes) -> dict[str, Any] | None:
        signature, text = stored[:SIGNATURE_BYTES], stored[SIGNATURE_BYTES:]
        return json.loads(text) if hmac.compare_digest(signature, self._signature(name, text)) else None
