"""The master, a thread on rank 0. It numbers the steps, sends them ahead, and keeps the books.

It holds metadata only. Its work for an iteration is one order and a report a step, at any cluster size.
"""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from real_hpc.errors import UserError
from real_hpc.experiment import Experiment
from real_hpc.plans.plan import Plan
from real_hpc.plans.steps import Step, compile_steps, save_steps
from real_hpc.runtime.attempt import Attempt
from real_hpc.runtime.checkpoints import Checkpoint, commit, draft_path
from real_hpc.runtime.control import Channel
from real_hpc.runtime.logbook import Logbook
from real_hpc.runtime.pace import Pace
from real_hpc.shapes import ModelShape
from real_hpc.sharding import stage_elements

ITERATIONS_IN_FLIGHT = 2
_SUMMED = ("tokens", "reward_errors")


class Stuck(Exception):
    """No step ended for too long."""


@dataclass
class _Order:
    iteration: int
    saves: bool
    steps: dict[int, tuple[Step, str, int]] = field(default_factory=dict)
    """By number: the step, its split and its batch's size."""
    reports: dict[int, dict[str, Any]] = field(default_factory=dict)


class Master:
    def __init__(
        self,
        experiment: Experiment,
        plan: Plan,
        estimated_seconds: float | None,
        attempt: Attempt,
        channel: Channel,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._experiment, self._plan, self._attempt, self._channel = experiment, plan, attempt, channel
        self._estimated_seconds = estimated_seconds
        workload, graph = experiment.workload, experiment.graph
        self._steps, self._save_steps = compile_steps(workload, plan), save_steps(workload, plan)
        # An evaluation needs only the reward, or the loss where there is none.
        evaluated = graph.upstream(graph.producers["reward"]) if "reward" in graph.producers else None
        self._evaluation_steps = compile_steps(workload, plan, evaluated)
        self._checkpoint = checkpoint.path if checkpoint else None
        self._sent = self._saved = self._started_at = checkpoint.manifest["iteration"] if checkpoint else 0
        self._states = dict(checkpoint.manifest["states"]) if checkpoint else {}
        self._orders: deque[_Order] = deque()
        self._numbered, self._stopping = 0, False
        shapes = [workload.shapes[model] for model in graph.trainers]
        saved_bytes = 12 * sum(
            stage_elements(shape, 1, 1)[0] for shape in shapes if isinstance(shape, ModelShape)
        )
        self._pace = Pace(attempt, experiment.config.runtime, estimated_seconds, saved_bytes / workload.nodes)
        self._logbook = Logbook(experiment, self._sent)
        self._last_end = time.time()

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
        self._channel.publish(
            {"finished": finished, "checkpoint": self._checkpoint and self._checkpoint.name}
        )

    def _send_ahead(self) -> None:
        """Send the next iteration as late as keeps every rank busy, so that a stop comes soon."""
        while not self._stopping and self._sent < self._experiment.iterations:
            unfinished = [order for order in self._orders if not order.saves]
            if unfinished:
                under_way = unfinished[-1].reports or len(self._experiment.graph.levels) == 1
                if len(unfinished) >= ITERATIONS_IN_FLIGHT or not under_way or not self._pace.can_judge:
                    return
            self._stopping = self._sent > self._started_at and self._pace.must_stop(len(unfinished))
            if not self._stopping:
                self._sent += 1
                self._send(_Order(self._sent, saves=False), self._rounds(self._sent))
            every = self._experiment.config.checkpoint.every
            due = (
                self._stopping
                or self._sent == self._experiment.iterations
                or (every and self._sent % every == 0)
            )
            if due and self._saved < self._sent:
                self._saved = self._sent
                self._send(_Order(self._sent, saves=True), [("train", range(0), self._save_steps)])

    def _rounds(self, iteration: int) -> list[tuple[str, range, list[Step]]]:
        experiment, config = self._experiment, self._experiment.config
        rounds = [("train", experiment.batch_positions(iteration), self._steps)]
        if "eval" in experiment.inputs.data and (
            iteration % config.evaluation.every == 0 or iteration == experiment.iterations
        ):
            rows = range(experiment.inputs.data["eval"].rows)
            rounds += [
                ("eval", rows[start : start + config.batch_size], self._evaluation_steps)
                for start in rows[:: config.batch_size]
            ]
        return rounds

    def _send(self, order: _Order, rounds: list[tuple[str, range, list[Step]]]) -> None:
        entries = []
        for split, positions, steps in rounds:
            numbered = dict(enumerate(steps, self._numbered))
            self._numbered += len(steps)
            order.steps |= {number: (step, split, len(positions)) for number, step in numbered.items()}
            listed = [[number, step.kind, step.call, step.source] for number, step in numbered.items()]
            entries.append({"split": split, "positions": [positions.start, positions.stop], "steps": listed})
        self._orders.append(order)
        self._channel.publish({"iteration": order.iteration, "rounds": entries})

    def _collect_report(self) -> None:
        began, patience = time.monotonic(), self._pace.patience_seconds
        report = self._channel.next_report(patience)
        if report is None:
            order = self._orders[0]
            step = next(step for number, (step, _, _) in order.steps.items() if number not in order.reports)
            ranks = self._plan[step.call].layout.ranks
            raise Stuck(
                f"{step.label} of iteration {order.iteration}, on ranks {ranks[0]} to {ranks[-1]}, "
                "did not end in "
                f"{patience:g} s (runtime.stuck_seconds). Each rank's log shows its stacks"
            )
        self._pace.longest_wait = max(self._pace.longest_wait, time.monotonic() - began)
        next(order for order in self._orders if report["step"] in order.steps).reports[report["step"]] = (
            report
        )

    def _finish(self, order: _Order) -> None:
        if self._attempt.owner() != self._attempt.name:
            raise UserError("another job has taken over the run folder")
        reports = [order.reports[number] for number in order.steps]
        if order.saves:
            self._commit(order.iteration, reports)
            return
        now = time.time()
        metrics: dict[str, Any] = {
            "iteration": order.iteration,
            "seconds": now - self._last_end,
            "estimated_seconds": self._estimated_seconds,
        }
        evaluated: dict[tuple[str, str], float] = {}
        timeline = []
        for (step, split, rows), report in zip(order.steps.values(), reports):
            if split == "train":
                metrics |= report.get("metrics", {})
                timeline.append(step.record(self._plan, report["start"], report["end"]))
                if "state" in report:
                    self._states[step.call] = report["state"]
                continue
            for name, value in report.get("metrics", {}).items():
                share = 1 if name in _SUMMED else rows / self._experiment.inputs.data["eval"].rows
                evaluated[step.call, name] = evaluated.get((step.call, name), 0.0) + value * share
        metrics |= {f"eval_{name}": value for (_, name), value in evaluated.items()}
        metrics["peak_memory_bytes"] = max(report.get("peak_memory_bytes", 0) for report in reports)
        self._logbook.write(metrics, timeline, now)
        self._pace.iteration_seconds.append(now - self._last_end)
        self._last_end = now

    def _commit(self, iteration: int, reports: list[dict[str, Any]]) -> None:
        folder, config = self._experiment.folder, self._experiment.config
        models = {name: entry for report in reports for name, entry in report.get("saved", {}).items()}
        rows_taken = self._experiment.batch_positions(iteration).stop
        manifest = {
            "iteration": iteration,
            "rows_taken": rows_taken,
            "states": self._states,
            "models": models,
        }
        self._logbook.flush()
        self._checkpoint = commit(
            folder, draft_path(folder, iteration, self._attempt.name), manifest, config.checkpoint.keep
        )
        self._attempt.progress_file.touch()
        self._pace.save_seconds = sum(report["end"] - report["start"] for report in reports)
