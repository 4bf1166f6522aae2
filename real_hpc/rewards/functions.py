"""Runs reward functions in processes of their own, in parallel and with a time limit."""

import json
import select
import subprocess
import sys
import time
from collections import deque
from typing import Any

from real_hpc.config import RewardConfig
from real_hpc.errors import UserError, warn
from real_hpc.processes import kill_group
from real_hpc.rewards.signatures import Group

IMPORT_SECONDS = 300


class _Worker:
    def __init__(self, references: list[str]) -> None:
        command = [sys.executable, "-m", "real_hpc.rewards.worker", *references]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0
        )
        self._ready = False

    def fileno(self) -> int:
        assert self._process.stdout is not None
        return self._process.stdout.fileno()

    def send(self, request: Any) -> None:
        if not self._ready:
            started = select.select([self], [], [], IMPORT_SECONDS)[0]
            reply = self.receive() if started else {"error": f"its import took over {IMPORT_SECONDS} s"}
            if "error" in reply:
                raise UserError(f"reward.function: {reply['error']}")
            self._ready = True
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def receive(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        return (
            json.loads(line) if line else {"error": f"its process ended with status {self._process.wait()}"}
        )

    def stop(self) -> None:
        kill_group(self._process.pid)
        with self._process:  # closes the pipes and waits
            pass


class FunctionPool:
    def __init__(self, settings: RewardConfig) -> None:
        self._settings = settings
        self._references: list[str] = settings.function
        self._weights = settings.weights or [1.0] * len(self._references)
        self._workers = [_Worker(self._references) for _ in range(settings.workers)]

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def score(self, groups: list[Group], places: list[str]) -> tuple[list[list[float]], int]:
        """The weighted sum for each response, and how many calls failed. `places` name the rows."""
        scores: dict[tuple[int, int], list[float]] = {}
        waiting = deque(
            (row, function) for row in range(len(groups)) for function in range(len(self._references))
        )
        running: dict[_Worker, tuple[int, int, float]] = {}
        failures, limit = 0, self._settings.timeout_seconds
        while waiting or running:
            for worker in self._workers:
                if waiting and worker not in running:
                    row, function = waiting.popleft()
                    worker.send([function, groups[row]])
                    running[worker] = row, function, time.monotonic() + limit
            soonest = min(deadline for _, _, deadline in running.values())
            answered = select.select(list(running), [], [], max(0.0, soonest - time.monotonic()))[0]
            for worker, (row, function, deadline) in list(running.items()):
                if worker not in answered and time.monotonic() < deadline:
                    continue
                del running[worker]
                reply: dict[str, Any] = (
                    worker.receive()
                    if worker in answered
                    else {"error": f"it timed out after {limit:g} s (reward.timeout_seconds)"}
                )
                if "error" in reply:
                    failures += 1
                    reply["scores"] = [
                        self._after_failure(worker, function, places[row], reply["error"])
                    ] * len(groups[row]["texts"])
                scores[row, function] = reply["scores"]
        # Summed in a fixed order, so that timing cannot change the rounding.
        totals = [
            [
                sum(weight * scores[row, f][member] for f, weight in enumerate(self._weights))
                for member in range(len(group["texts"]))
            ]
            for row, group in enumerate(groups)
        ]
        return totals, failures

    def _after_failure(self, worker: _Worker, function: int, place: str, cause: str) -> float:
        message = f"the reward {self._references[function]} failed on {place}: {cause}"
        if self._settings.error_score is None:
            raise UserError(f"{message}. Fix it, or set reward.error_score to continue with that score")
        warn(message)
        worker.stop()
        self._workers[self._workers.index(worker)] = _Worker(self._references)
        return self._settings.error_score
