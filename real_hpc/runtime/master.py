"""The master, a thread on rank 0. It numbers the steps, sends them to the workers, and logs their reports.

The master holds metadata only. At any cluster size, it sends one message per round and gets one report per
step.
"""

import enum
import json
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec.structs import replace

from real_hpc.checkpoints.commits import Committer, SaveSupervision
from real_hpc.checkpoints.export_schedule import NEW_SCORING, Exporter, scoring_changes
from real_hpc.checkpoints.reading import Checkpoint
from real_hpc.core.errors import NoBatch, Stalled, UserError
from real_hpc.core.identity import Phase
from real_hpc.core.manifest import Manifest
from real_hpc.core.retries import retried
from real_hpc.experiment import Experiment
from real_hpc.metrics.learning_signal import SignalWatch, count_skipped_iterations
from real_hpc.metrics.logbook import Logbook
from real_hpc.metrics.totals import (
    FinishedStep,
    StepResult,
    evaluation_metrics,
    peak_memory,
    speed_metrics,
    total_metrics,
)
from real_hpc.planning.estimate.drift import StepClock
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.plans.steps import Step, TimedStep, iteration_steps, saving_steps
from real_hpc.planning.plans.workload import evaluated_calls
from real_hpc.rollout.queue import QueueResult, RolloutQueue
from real_hpc.rollout.rounds import Round, evaluation_rounds
from real_hpc.runtime.call import oversized_state
from real_hpc.runtime.messages import Channel, LastOrder, Order

ITERATIONS_IN_FLIGHT = 2


class Supervision(SaveSupervision, Protocol):
    """What the master needs from the code that supervises the job. See `supervision/deadline.py`."""

    longest_wait: float
    has_trained: bool
    """Whether the job trained before this master started. If not, the master works before it stops."""
    evaluation_seconds: float | None

    def may_send_ahead(self) -> bool: ...
    def must_stop(self, unfinished_iterations: int, unfinished_evaluations: int = 0) -> bool: ...
    def save_is_due(self, seconds_since_save: float) -> bool: ...
    def patience_seconds(self) -> float: ...
    def watch(self, task: str | None, extra_seconds: float = 0.0) -> None: ...
    def record_iteration(self, seconds: float) -> None: ...
    def record_evaluation(self, seconds: float) -> None: ...


class PlanAdviser(Protocol):
    """Decides whether the run should save and restart under another plan."""

    @property
    def wants_restart(self) -> bool: ...
    def observe(self, metrics: dict[str, Any], timeline: list[TimedStep]) -> None: ...
    def prepare_restart(self, iteration: int) -> Phase: ...


class _Work(enum.Enum):
    """The kinds of work, in the order in which an iteration does them."""

    TRAIN = enum.auto()
    SAVE = enum.auto()
    EVALUATE = enum.auto()


@dataclass
class _SentWork:
    """An iteration, a save or an evaluation that the workers were sent. Its dicts go by step number."""

    iteration: int
    work: _Work
    steps: dict[int, tuple[Step, Round]] = field(default_factory=dict)
    reports: dict[int, StepResult] = field(default_factory=dict)
    queue: QueueResult = QueueResult({})

    @property
    def is_reported(self) -> bool:
        return len(self.reports) == len(self.steps)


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
        on_save_error: Callable[[BaseException], Any] = print,
        on_iteration: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        self._on_iteration = on_iteration
        self._adviser = adviser
        self._experiment = experiment
        plan = document.plan
        self._plan = plan
        self._estimate = document.estimate
        self._supervision = supervision
        self._channel = channel
        workload = experiment.workload
        self._save_steps = saving_steps(workload, plan)
        self._evaluation_steps = iteration_steps(workload, plan, evaluated_calls(experiment.graph))
        self.progress = checkpoint.manifest if checkpoint else Manifest()
        """What a checkpoint of the last finished iteration needs. The master replaces it whole."""
        self._queue = RolloutQueue(experiment, plan, self.progress, self._add_round, self._wait_for)
        self._sent = self.progress.iteration
        self._saved = self.progress.iteration
        self._orders: deque[_SentWork] = deque()
        self._next_number = 0
        self._stopping = False
        self._may_stop = supervision.has_trained
        self._logbook = Logbook(experiment, self._sent)
        self._last_end = time.time()
        self._last_save = self._last_end
        lacks_last_line = self._logbook.last_iteration < self._sent
        self._evaluation_is_due = lacks_last_line and bool(self.progress.unevaluated)
        # A resume may have made the saved iteration the last one.
        if self._sent in (0, experiment.iterations) and self._logbook.last_evaluation < self._sent:
            self._evaluation_is_due |= bool(evaluation_rounds(experiment, self._sent))
        self._clock = StepClock(workload.world_size)
        self._exporter = Exporter(experiment, attempt_name)
        self.committer = Committer(
            experiment,
            plan,
            attempt_name,
            supervision,
            self._logbook.flush,
            self._exporter.keep_and_export,
            on_save_error,
        )
        self._code = experiment.code
        self._signal = SignalWatch(experiment, self.progress)
        self._reason_to_end: str | None = None
        """Once this is set, the master saves, and then ends the run with this text as the error."""
        self.is_running = True

    def run(self) -> None:
        try:
            self._run()
        finally:
            self.is_running = False

    def is_saving(self) -> bool:
        """Whether the ranks have been told to save the last finished iteration, and have not reported yet."""
        return any(order.work == _Work.SAVE for order in list(self._orders)[:1])

    def _run(self) -> None:
        self._exporter.keep_and_export()  # An earlier job may have ended before its exports did.
        self._send_ahead()
        while self._orders:
            if self._orders[0].is_reported:
                self._finish(self._orders.popleft())
            else:
                self._collect_report()
            self._send_ahead()
        finished = self._sent >= self._experiment.iterations and not self._evaluation_is_due
        self._finish_writing(is_last_job=finished or bool(self._reason_to_end))
        if self._reason_to_end:
            raise UserError(self._reason_to_end)
        if finished:
            self.committer.remove_old(self.progress)
        last_order = LastOrder(finished, f"iteration-{self._saved:08}")
        if self._adviser and self._adviser.wants_restart and not finished:
            last_order.next_phase = self._adviser.prepare_restart(self._sent)
        self._supervision.watch(None)
        self._channel.publish(last_order)

    def _finish_writing(self, *, is_last_job: bool) -> None:
        """Any other job leaves its exports to the next one."""
        self._wait_for_commit()
        self._supervision.watch("the closing of the logs")
        self._logbook.close()
        if is_last_job:
            self._exporter.finish(self._supervision.watch)

    def _send_ahead(self) -> None:
        """Sends the next iteration just early enough to keep all ranks busy, so that a stop is quick."""
        supervision = self._supervision
        if self._reason_to_end:
            self._stopping = True
            self._send_save()
        while not self._stopping and (self._evaluation_is_due or self._sent < self._experiment.iterations):
            unfinished = [order for order in self._orders if order.work != _Work.SAVE]
            iterations = sum(order.work == _Work.TRAIN for order in unfinished)
            if self._evaluation_is_due:
                work_ahead = (iterations - 1, len(unfinished) - iterations + 1)
                restarting = False
            elif unfinished and not self._may_follow(unfinished):
                return
            else:
                work_ahead = iterations, len(unfinished) - iterations
                restarting = self._adviser is not None and self._adviser.wants_restart
            self._stopping = restarting or (self._may_stop and supervision.must_stop(*work_ahead))
            if self._stopping or supervision.save_is_due(time.time() - self._last_save):
                self._send_save()
            if not self._stopping:
                if self._evaluation_is_due:
                    self._send_evaluation()
                else:
                    self._send_iteration()
                self._may_stop = True

    def _may_follow(self, unfinished: list[_SentWork]) -> bool:
        under_way = unfinished[-1].reports or len(self._experiment.graph.levels) == 1
        is_timed = unfinished[-1].work == _Work.TRAIN or self._supervision.evaluation_seconds is not None
        has_room = len(unfinished) < ITERATIONS_IN_FLIGHT
        # The iteration at which a run without a learning signal stops must not depend on timing.
        if self._signal.may_end_within(sum(order.work == _Work.TRAIN for order in unfinished)):
            return False
        return bool(has_room and under_way and is_timed and self._supervision.may_send_ahead())

    def _send_iteration(self) -> None:
        config = self._experiment.config
        self._sent += 1
        self._send_training()
        self._evaluation_is_due = bool(evaluation_rounds(self._experiment, self._sent))
        # The first evaluation's time is unknown, so a save comes before it.
        precedes_first_evaluation = self._evaluation_is_due and self._supervision.evaluation_seconds is None
        may_be_best = self._evaluation_is_due and config.export.keep_best
        is_regular = any(n and self._sent % n == 0 for n in (config.checkpoint.every, config.export.every))
        is_last = self._sent == self._experiment.iterations
        if precedes_first_evaluation or may_be_best or is_regular or is_last:
            self._send_save()

    def _send_training(self) -> None:
        order = _SentWork(self._sent, _Work.TRAIN)
        self._orders.append(order)
        try:
            order.queue = self._queue.send_iteration(self._sent)
        except NoBatch:
            while len(self._orders) > 1:  # The earlier iterations must finish before they can be saved.
                self._advance_earlier_orders()
            self._finish_writing(is_last_job=True)
            self._supervision.watch(None)
            raise

    def _wait_for(self, step_number: int) -> StepResult:
        while step_number not in self._orders[-1].reports:
            self._advance_earlier_orders()
        return self._orders[-1].reports[step_number]

    def _advance_earlier_orders(self) -> None:
        """Finishes the oldest order or collects a report. The last order is still getting steps."""
        if len(self._orders) > 1 and self._orders[0].is_reported:
            self._finish(self._orders.popleft())
        else:
            self._collect_report()

    def _send_save(self) -> None:
        if self._saved < self._sent:
            self._saved = self._sent
            self._last_save = time.time()
            self._send(_Work.SAVE, [Round(self._sent)], self._save_steps)

    def _send_evaluation(self) -> None:
        self._evaluation_is_due = False
        self._send(_Work.EVALUATE, evaluation_rounds(self._experiment, self._sent), self._evaluation_steps)

    def _send(self, work: _Work, rounds: list[Round], steps: list[Step]) -> None:
        self._orders.append(_SentWork(self._sent, work))
        for current in rounds:
            self._add_round(current, steps)

    def _add_round(self, current: Round, steps: list[Step]) -> list[int]:
        """Sends more steps of the last order, and returns their numbers."""
        self._channel.publish(Order(current, steps, self._next_number))
        numbered = dict(enumerate(steps, self._next_number))
        self._next_number += len(steps)
        self._orders[-1].steps |= {number: (step, current) for number, step in numbered.items()}
        return list(numbered)

    def _collect_report(self) -> None:
        began = time.monotonic()
        patience = self._supervision.patience_seconds()
        self._supervision.watch("the master's wait for a report", patience)
        report = self._channel.next_report(patience)
        if report is None:
            order = self._orders[0]
            step = next(step for number, (step, _) in order.steps.items() if number not in order.reports)
            ranks = self._plan[step.call].layout.ranks
            raise Stalled(
                f"{step.label} of iteration {order.iteration}, on ranks {ranks[0]} to {ranks[-1]}, did not "
                f"end in {patience:g} s (runtime.stuck_seconds). Each rank's log shows its stacks"
            )
        self._supervision.longest_wait = max(self._supervision.longest_wait, time.monotonic() - began)
        for order in self._orders:
            if report.step_number in order.steps:
                order.reports[report.step_number] = report.result

    def _finish(self, order: _SentWork) -> None:
        self._supervision.watch(f"the master's logging of iteration {order.iteration}")
        self._supervision.check_ownership()
        if self._code and order.work != _Work.SAVE:
            retried(self._code.check_data_files)
        finished = [FinishedStep(*entry, order.reports[number]) for number, entry in order.steps.items()]
        if order.work == _Work.TRAIN:
            self._finish_training(order.iteration, finished, order.queue)
        elif order.work == _Work.EVALUATE:
            self._finish_evaluation(order.iteration, finished)
        else:
            self._wait_for_commit()
            began = min((each.result.start for each in finished), default=time.time())
            self.committer.commit_in_background(self.progress, began)

    def _finish_training(self, iteration: int, finished: list[FinishedStep], queue: QueueResult) -> None:
        experiment = self._experiment
        now = time.time()
        timeline = [step.timed(self._plan, result.start, result.end) for step, _, result in finished]
        times = {"seconds": now - self._last_end, "estimated_seconds": self._estimate.iteration_seconds}
        metrics = {"iteration": iteration} | times | total_metrics(finished) | queue.metrics
        metrics |= speed_metrics(now - self._last_end, metrics.get("tokens"), self._clock.read(timeline))
        self._logbook.write_timeline(iteration, timeline)
        evaluates = bool(evaluation_rounds(experiment, iteration))
        if not evaluates:
            self._logbook.write(metrics, now)
        states = {step.call: result.state for step, _, result in finished if result.state is not None}
        self._signal.observe(metrics, finished)
        self.progress = Manifest(
            iteration=iteration,
            rows_taken=queue.rows_taken,
            states=self.progress.states | {call: json.loads(text) for call, text in states.items()},
            skipped_iterations=count_skipped_iterations(
                self.progress.skipped_iterations, finished, experiment.config.runtime.skipped_iterations
            ),
            learning=self._signal.saved_state(),
            # The line waits for its evaluation, which may fall to the next job.
            unevaluated=metrics if evaluates else None,
            queue=queue.state,
            draws=queue.draws,
        )
        self._reason_to_end = self._reason_to_end or oversized_state(states) or self._signal.reason_to_end()
        self._supervision.record_iteration(now - self._last_end)
        self._last_end = now
        if self._on_iteration:
            self._on_iteration(metrics)
        if self._adviser:
            self._adviser.observe(metrics, timeline)

    def _finish_evaluation(self, iteration: int, finished: list[FinishedStep]) -> None:
        results = evaluation_metrics(finished, self._experiment.config.evaluation.pass_score)
        now = time.time()
        if finished:
            evaluation = {"iteration": iteration, "seconds": now - self._last_end} | results
            if checksum := scoring_changes(self._experiment).get(iteration):
                evaluation[NEW_SCORING] = checksum
            self._logbook.write_evaluation(evaluation, now)
        if line := self.progress.unevaluated:
            peak = {"peak_memory_bytes": max(line.get("peak_memory_bytes", 0), peak_memory(finished))}
            self._logbook.write(line | peak | {f"eval_{name}": value for name, value in results.items()}, now)
        self.progress = replace(self.progress, unevaluated=None)
        self._exporter.keep_and_export()
        self._supervision.record_evaluation(now - self._last_end)
        self._last_end = now

    def _wait_for_commit(self) -> None:
        self._supervision.watch("the saving of a checkpoint", self._supervision.longest_task_seconds())
        if not self.committer.wait():
            threading.Event().wait()  # The code that failed reports the failure, which ends this attempt.
