"""The master, a thread on rank 0. It numbers the steps, sends them to the workers, and logs their reports.

It holds metadata only. Per iteration it sends one order and gets one report per step, at any cluster size.
"""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol

from real_hpc.experiment import Experiment
from real_hpc.plans.document import PlanDocument
from real_hpc.plans.steps import Step, TimedStep, iteration_steps, saving_steps
from real_hpc.runtime.checkpoints import Checkpoint, commit, draft_path
from real_hpc.runtime.control import Channel
from real_hpc.runtime.logbook import Logbook
from real_hpc.runtime.metrics import FinishedStep, total_metrics
from real_hpc.runtime.rounds import Round, evaluated_calls, evaluation_rounds

ITERATIONS_IN_FLIGHT = 2


class Stuck(Exception):
    """No step finished within the timeout."""


class Supervision(Protocol):
    """What the master needs from the code that supervises the job. See `supervision/deadline.py`."""

    longest_wait: float
    has_trained: bool
    """Whether the job trained before this master started. If not, it does an iteration before it stops."""

    def may_send_ahead(self) -> bool: ...
    def must_stop(self, unfinished_iterations: int) -> bool: ...
    def patience_seconds(self) -> float: ...
    def check_ownership(self) -> None: ...
    def record_iteration(self, seconds: float) -> None: ...
    def record_save(self, seconds: float) -> None: ...


class PlanAdviser(Protocol):
    """Decides whether the run should save and restart under another plan. See `supervision/adaptation.py`."""

    @property
    def wants_restart(self) -> bool: ...
    def observe(self, metrics: dict[str, Any], timeline: list[TimedStep]) -> None: ...
    def prepare_restart(self, iteration: int) -> int: ...


@dataclass
class _Order:
    """An iteration, or the save after one. Both dicts are keyed by step number."""

    iteration: int
    saves: bool
    steps: dict[int, tuple[Step, Round]] = field(default_factory=dict)
    reports: dict[int, dict[str, Any]] = field(default_factory=dict)


class Master:
    def __init__(
        self,
        experiment: Experiment,
        document: PlanDocument,
        attempt_name: str,
        supervision: Supervision,
        channel: Channel,
        checkpoint: Checkpoint | None,
        adviser: PlanAdviser | None = None,
    ) -> None:
        self._adviser = adviser
        self._experiment, self._plan, self._estimate = experiment, document.plan, document.estimate
        self._attempt_name, self._supervision, self._channel = attempt_name, supervision, channel
        workload, plan = experiment.workload, document.plan
        self._steps, self._save_steps = iteration_steps(workload, plan), saving_steps(workload, plan)
        self._evaluation_steps = iteration_steps(workload, plan, evaluated_calls(experiment.graph))
        self._checkpoint = checkpoint.path if checkpoint else None
        self._sent = self._saved = self._started_at = checkpoint.manifest["iteration"] if checkpoint else 0
        self._states = dict(checkpoint.manifest["states"]) if checkpoint else {}
        self._orders: deque[_Order] = deque()
        self._next_number, self._stopping = 0, False
        self._logbook, self._last_end = Logbook(experiment, self._sent), time.time()

    def run(self) -> None:
        self._send_ahead()
        while self._orders:
            if len(self._orders[0].reports) == len(self._orders[0].steps):
                self._finish(self._orders.popleft())
            else:
                self._collect_report()
            self._send_ahead()
        self._logbook.close()
        finished = self._sent >= self._experiment.iterations
        last_order = {
            "finished": finished,
            "checkpoint": self._checkpoint and self._checkpoint.name,
            "next": 0,
        }
        if self._adviser and self._adviser.wants_restart and not finished:
            last_order["next"] = self._adviser.prepare_restart(self._sent)
        self._channel.publish(last_order)

    def _send_ahead(self) -> None:
        """Send the next iteration only early enough to keep all ranks busy, so that a stop is quick."""
        experiment, supervision = self._experiment, self._supervision
        while not self._stopping and self._sent < experiment.iterations:
            if unfinished := [order for order in self._orders if not order.saves]:
                under_way = unfinished[-1].reports or len(experiment.graph.levels) == 1
                if len(unfinished) >= ITERATIONS_IN_FLIGHT or not (
                    under_way and supervision.may_send_ahead()
                ):
                    return
            restarting = self._adviser is not None and self._adviser.wants_restart
            may_stop = self._sent > self._started_at or supervision.has_trained
            self._stopping = restarting or (may_stop and supervision.must_stop(len(unfinished)))
            if not self._stopping:
                self._sent += 1
                rounds = [(Round(self._sent, "train", experiment.batch_positions(self._sent)), self._steps)]
                rounds += [
                    (each, self._evaluation_steps) for each in evaluation_rounds(experiment, self._sent)
                ]
                self._send(_Order(self._sent, saves=False), rounds)
            every = experiment.config.checkpoint.every
            due = self._stopping or self._sent == experiment.iterations or (every and self._sent % every == 0)
            if due and self._saved < self._sent:
                self._saved = self._sent
                self._send(_Order(self._sent, saves=True), [(Round(self._sent), self._save_steps)])

    def _send(self, order: _Order, rounds: list[tuple[Round, list[Step]]]) -> None:
        entries = []
        for current, steps in rounds:
            numbered = dict(enumerate(steps, self._next_number))
            self._next_number += len(steps)
            order.steps |= {number: (step, current) for number, step in numbered.items()}
            listed = [[number, step.kind, step.call, step.source] for number, step in numbered.items()]
            positions = [current.positions.start, current.positions.stop]
            entries.append({"split": current.split, "positions": positions, "steps": listed})
        self._orders.append(order)
        self._channel.publish({"iteration": order.iteration, "rounds": entries})

    def _collect_report(self) -> None:
        began, patience = time.monotonic(), self._supervision.patience_seconds()
        report = self._channel.next_report(patience)
        if report is None:
            order = self._orders[0]
            step = next(step for number, (step, _) in order.steps.items() if number not in order.reports)
            ranks = self._plan[step.call].layout.ranks
            raise Stuck(
                f"{step.label} of iteration {order.iteration}, on ranks {ranks[0]} to {ranks[-1]}, did not "
                f"end in {patience:g} s (runtime.stuck_seconds). Each rank's log shows its stacks"
            )
        self._supervision.longest_wait = max(self._supervision.longest_wait, time.monotonic() - began)
        order = next(order for order in self._orders if report["step"] in order.steps)
        order.reports[report["step"]] = report

    def _finish(self, order: _Order) -> None:
        self._supervision.check_ownership()
        finished = [FinishedStep(*entry, order.reports[number]) for number, entry in order.steps.items()]
        if order.saves:
            self._commit(order.iteration, [each.report for each in finished])
            return
        trained = [(step, report) for step, current, report in finished if current.split == "train"]
        self._states |= {step.call: report["state"] for step, report in trained if "state" in report}
        timeline = [step.timed(self._plan, report["start"], report["end"]) for step, report in trained]
        now = time.time()
        times = {"seconds": now - self._last_end, "estimated_seconds": self._estimate.iteration_seconds}
        metrics = {"iteration": order.iteration} | times | total_metrics(finished)
        self._logbook.write(metrics, timeline, now)
        self._supervision.record_iteration(now - self._last_end)
        self._last_end = now
        if self._adviser:
            self._adviser.observe(metrics, timeline)

    def _commit(self, iteration: int, reports: list[dict[str, Any]]) -> None:
        folder, keep = self._experiment.folder, self._experiment.config.checkpoint.keep
        models = {name: entry for report in reports for name, entry in report.get("saved", {}).items()}
        rows_taken = self._experiment.batch_positions(iteration).stop
        manifest = {
            "iteration": iteration,
            "rows_taken": rows_taken,
            "states": self._states,
            "models": models,
        }
        self._logbook.flush()
        self._checkpoint = commit(folder, draft_path(folder, iteration, self._attempt_name), manifest, keep)
        self._supervision.record_save(sum(report["end"] - report["start"] for report in reports))
