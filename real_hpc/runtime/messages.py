"""What the master and the workers tell each other, and the CPU channel that carries it as signed JSON.

Any user of the cluster can connect to the store, so whatever the job did not sign is ignored.
"""

import json
import secrets
import time
from datetime import timedelta
from typing import Any

import msgspec
import torch.distributed as dist

from real_hpc.backend.signed_store import RETRY_SECONDS, Signer
from real_hpc.core.errors import Stalled
from real_hpc.core.identity import Phase, RankIdentity
from real_hpc.metrics.totals import StepResult
from real_hpc.planning.plans.steps import Step
from real_hpc.rollout.rounds import Round
from real_hpc.runtime.control import NO_TIMEOUT, signing_key

REPORTS = "reports"
PART_BYTES = 2**22
"""The store drops a connection that sends a value of 8 MiB, so a long message travels in parts."""


class Order(msgspec.Struct, tag=True):
    """The steps of one round. Each worker takes the steps that involve its rank."""

    round: Round
    steps: list[Step]
    first_number: int
    """The number of the first step. The other steps follow in order."""


class LastOrder(msgspec.Struct, tag=True):
    finished: bool
    """Whether the run has done all its work. If not, it has been saved and can go on later."""
    checkpoint: str
    next_phase: Phase = Phase.DONE


class Report(msgspec.Struct, tag=True):
    step_number: int
    result: StepResult


class _Parts(msgspec.Struct, tag=True):
    names: list[str]


class Channel:
    """Each order is stored under one key that all workers read. Reports come back through one queue."""

    def __init__(self, store: dist.Store, identity: RankIdentity) -> None:
        self._store = store
        self._workers = identity.world_size
        self._signer = Signer(signing_key(identity))
        self._orders = 0

    def publish(self, order: Order | LastOrder) -> None:
        name = self._next_name()
        self._store.set(name, self._signed(name, order))

    def next_order(self) -> Order | LastOrder:
        name = self._next_name()
        self._store.wait([name], NO_TIMEOUT)
        while (text := self._signer.verified(name, self._store.get(name))) is None:
            time.sleep(RETRY_SECONDS)  # The master will overwrite the unsigned value.
        order, parts = self._read(text)
        readers = self._signer.hidden(f"{name}/readers")
        if self._store.add(readers, 1) == self._workers:
            self._delete([*parts, name, readers])
        return order

    def report(self, report: Report) -> None:
        self._store.queue_push(REPORTS, self._signed(REPORTS, report))

    def next_report(self, timeout_seconds: float) -> Report | None:
        end = time.monotonic() + timeout_seconds
        while (left := end - time.monotonic()) > 0.01:  # To the store, a time-out of 0 means no limit.
            self._store.set_timeout(timedelta(seconds=left))
            try:
                text = self._signer.verified(REPORTS, self._store.queue_pop(REPORTS))
                if text:
                    report, parts = self._read(text)
                    self._delete(parts)
                    return report
            except dist.DistStoreError:
                break
        return None

    def _next_name(self) -> str:
        self._orders += 1
        return f"order/{self._orders - 1}"

    def _signed(self, name: str, message: msgspec.Struct) -> Any:
        text = json.dumps(msgspec.to_builtins(message)).encode()  # msgspec's own JSON has no NaN.
        if len(text) <= PART_BYTES:
            return self._signer.signed(name, text)
        parts = {secrets.token_hex(): text[at : at + PART_BYTES] for at in range(0, len(text), PART_BYTES)}
        for part, content in parts.items():
            self._store.set(part, self._signer.signed(part, content))
        return self._signed(name, _Parts(list(parts)))

    def _read(self, text: bytes) -> tuple[Any, list[str]]:
        """A message, and the keys of its parts."""
        message = msgspec.convert(json.loads(text), Order | LastOrder | Report | _Parts)
        if not isinstance(message, _Parts):
            return message, []
        texts = [self._signer.verified(part, self._store.get(part)) for part in message.names]
        if None in texts:
            raise Stalled("a part of a message between the ranks was overwritten from outside the job")
        return self._read(b"".join(filter(None, texts)))[0], message.names

    def _delete(self, keys: list[str]) -> None:
        for key in keys:
            self._store.delete_key(key)
