"""torch's store accepts any client, so the job signs what it stores there, and ignores all other values."""

import hmac
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from msgspec import Struct

SIGNATURE_BYTES = 32
RETRY_SECONDS = 0.1


class Signer:
    """A signature covers the name too, so a stranger cannot copy a value from one name to another."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def signed(self, name: str, value: bytes) -> Any:
        return self._signature(name, value) + value

    def verified(self, name: str, stored: bytes) -> bytes | None:
        signature = stored[:SIGNATURE_BYTES]
        value = stored[SIGNATURE_BYTES:]
        return value if hmac.compare_digest(signature, self._signature(name, value)) else None

    def hidden(self, name: str) -> str:
        """A name that a stranger cannot guess."""
        return self._signature("hidden name", name.encode()).hex()

    def _signature(self, name: str, value: bytes) -> bytes:
        return hmac.digest(self._key, name.encode() + b"\n" + value, "sha256")


class StoreAddress(Struct):
    """Where rank 0's store listens, and the key that signs what is stored there."""

    host: str
    port: int
    key: str

    def for_group(self, name: str) -> "StoreAddress":
        """With a key of its own, a group of processes shares no value with the job's other groups."""
        return StoreAddress(self.host, self.port, Signer(bytes.fromhex(self.key)).hidden(f"group {name}"))


class SignedStore(dist.Store):
    """The store through which NCCL and gloo exchange their addresses. An unsigned value is absent."""

    def __init__(self, store: Any, key: bytes) -> None:
        super().__init__()
        self._store = store
        self._signer = Signer(key)

    def set(self, name: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        self._store.set(self._signer.hidden(name), self._signer.signed(name, data))

    def get(self, name: str) -> bytes:
        return self._wait_for(name, self._store.timeout)

    def wait(self, names: list[str], timeout: timedelta | None = None) -> None:
        for name in names:
            self._wait_for(name, timeout or self._store.timeout)

    def check(self, names: list[str]) -> bool:
        is_stored = self._store.check([self._signer.hidden(name) for name in names])
        return is_stored and all(self._read(name) is not None for name in names)

    def add(self, name: str, amount: int) -> int:
        """Only the store's barriers call this. A counter can be hidden, but not signed."""
        return self._store.add(self._signer.hidden(name), amount)

    def delete_key(self, name: str) -> bool:
        return self._store.delete_key(self._signer.hidden(name))

    deleteKey = delete_key  # the name by which torch's C++ code looks for it

    def clone(self) -> "SignedStore":
        return self

    def _read(self, name: str) -> bytes | None:
        return self._signer.verified(name, self._store.get(self._signer.hidden(name)))

    def _wait_for(self, name: str, timeout: timedelta) -> bytes:
        end = time.monotonic() + timeout.total_seconds()
        self._store.wait([self._signer.hidden(name)], timeout)
        while (value := self._read(name)) is None:
            if time.monotonic() > end:
                raise dist.DistStoreError(f"the store's value for {name} was not signed by this job")
            time.sleep(RETRY_SECONDS)
        return value
