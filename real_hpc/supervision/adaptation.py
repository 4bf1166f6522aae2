"""`plan.adapt`: watches a run's iterations, and decides when another plan is worth a restart."""

import statistics
import time
from collections import deque
from typing import Any, NamedTuple

from real_hpc.estimate.drift import Mismatch, StepClock, StepSeconds, find_mismatch
from real_hpc.estimate.simulator import simulate
from real_hpc.experiment import Experiment
from real_hpc.plans.changes import KEEP, PROFILE, SWITCH, PlanChange, read_changes
from real_hpc.plans.document import PlanDocument
from real_hpc.plans.steps import TimedStep
from real_hpc.profiling.cache import all_units, cached_profile
from real_hpc.supervision.attempt import Attempt
from real_hpc.supervision.deadline import Deadline
from real_hpc.supervision.replanning import (
    Comparison,
    Findings,
    SearchFiles,
    log_change,
    search_again,
    switch_plan,
)
from real_hpc.supervision.watchdog import Phase

FIRST_WINDOW, LONGEST_WINDOW = 2, 64
"""Evidence must hold in every iteration of a window. It doubles with each switch, so a run cannot flap."""
DRIFT = 1.3
"""A new search needs the work to differ by this factor from all that was searched for under this plan."""
LEAST_GAIN, HOPED_GAIN, UNEXPLAINED_SHARE = 0.08, 0.5, 0.25
PAYBACK = 2
"""The rest of the run must save this many times what a switch costs."""
UNIT_SECONDS, SEARCH_START_SECONDS = 5, 5


class Observation(NamedTuple):
    seconds: float
    steps: StepSeconds
    findings: Findings


def adapts(experiment: Experiment, document: PlanDocument) -> bool:
    """By default only a plan that came from the search does, and so not one that the user has edited."""
    settings = experiment.config.plan
    searched = settings.name == "search" and document.search is not None
    return settings.file is None and (searched if settings.adapt is None else settings.adapt)


class Adaptation:
    def __init__(
        self,
        attempt: Attempt,
        experiment: Experiment,
        document: PlanDocument,
        deadline: Deadline,
        startup_seconds: float,
    ) -> None:
        self._attempt, self._experiment, self._document = attempt, experiment, document
        self._deadline, self._startup_seconds = deadline, startup_seconds
        self._profile, self._clock = cached_profile(experiment), StepClock(attempt.world_size)
        actions = [change.action for change in read_changes(attempt.folder.plan_changes)]
        self._may_profile = PROFILE not in actions
        self._window = min(LONGEST_WINDOW, FIRST_WINDOW << actions.count(SWITCH))
        self._recent: deque[Observation] = deque(maxlen=self._window)
        self._first_seconds: float | None = None
        self._searched_for = [document.estimate.iteration_seconds or 0.0] if document.search else []
        self._next: Comparison | Findings | None = None
        # Profiling cannot correct the time of a user's function, so that is measured here.
        calls, has_functions = experiment.graph.calls, bool(experiment.config.reward.function)
        self._function_calls = [name for name in calls if has_functions and calls[name].model == "reward"]

    @property
    def wants_restart(self) -> bool:
        return self._next is not None

    def observe(self, metrics: dict[str, Any], timeline: list[TimedStep]) -> None:
        steps = self._clock.read(timeline)
        if self._first_seconds is None:  # the first iteration includes warm-up
            self._first_seconds = metrics["seconds"]
            return
        self._recent.append(Observation(metrics["seconds"], steps, self._findings(metrics, steps)))
        if len(self._recent) == self._window and not self.wants_restart:
            self._decide(metrics["iteration"])

    def prepare_restart(self, iteration: int) -> Phase:
        """Called once `iteration` is saved."""
        assert self._next is not None
        if isinstance(self._next, Comparison):
            switch_plan(self._experiment, self._next, iteration)
            return Phase.TRAIN
        SearchFiles(self._attempt.directory).write_findings(self._next)
        log_change(self._attempt.folder, PlanChange(iteration, PROFILE, self._next.reason))
        return Phase.PROFILE

    def _findings(self, metrics: dict[str, Any], steps: StepSeconds) -> Findings:
        workload, findings = self._experiment.workload, Findings()
        if workload.graph.generates:
            findings.mean_response = metrics.get("response_length")
        for name in self._function_calls:
            if not workload.model_of(name).parameters:
                prompts = workload.replica_prompts(name, self._document.plan[name].layout.dp)
                findings.function_seconds = steps[name] / (prompts * workload.graph.calls[name].responses)
        return findings

    def _decide(self, iteration: int) -> None:
        seconds = statistics.median(each.seconds for each in self._recent)
        left = (self._experiment.iterations - iteration - 1) * seconds  # one more is already under way
        warm_up = max(0.0, (self._first_seconds or 0.0) - seconds)
        switch = self._deadline.save_seconds + self._startup_seconds + warm_up
        effort = self._document.search
        search = SEARCH_START_SECONDS + (effort.seconds if effort else self._experiment.config.plan.seconds)
        if HOPED_GAIN * left < search + PAYBACK * switch or not self._has_time(search + switch + 2 * seconds):
            return

        findings, (mismatch, estimates) = self._mean_findings(), self._compare()
        profiling = search + switch + UNIT_SECONDS * len(all_units(self._experiment))
        if (
            self._may_profile
            and mismatch.share >= UNEXPLAINED_SHARE
            and mismatch.share * left > PAYBACK * profiling
            and self._has_time(profiling + 2 * seconds)
        ):
            findings.reason, self._next = mismatch.description, findings
        elif estimates and all(
            min(estimates) > DRIFT * known or max(estimates) < known / DRIFT for known in self._searched_for
        ):
            self._searched_for.append(statistics.mean(estimates))
            findings.reason = self._describe_drift(findings)
            if comparison := search_again(self._attempt, self._experiment, findings):
                if comparison.gain > LEAST_GAIN and comparison.gain * left > PAYBACK * switch:
                    self._next = comparison
                else:
                    log_change(self._attempt.folder, comparison.change(iteration, KEEP))
            # The search has slowed the iteration that is under way.
            self._recent.clear()

    def _has_time(self, seconds: float) -> bool:
        """Near the time limit, the next job can do it."""
        end = self._attempt.end_time
        return not self._attempt.stop_file.exists() and (end is None or time.time() + PAYBACK * seconds < end)

    def _compare(self) -> tuple[Mismatch, list[float]]:
        """How the window differs from the profile, and each of its iterations' estimated seconds."""
        estimates = [
            simulate(each.findings.applied_to(self._experiment).workload, self._profile, self._document.plan)
            for each in self._recent
        ]
        if not estimates[0].timeline:
            return Mismatch(UNEXPLAINED_SHARE, "the cache has no profile for this plan"), []
        steps = [StepClock(self._attempt.world_size).read(estimate.timeline or []) for estimate in estimates]
        priced = [{name: each[name] for name in each if name not in self._function_calls} for each in steps]
        mismatch = find_mismatch([each.steps for each in self._recent], priced)
        return mismatch, [estimate.iteration_seconds or 0.0 for estimate in estimates]

    def _mean_findings(self) -> Findings:
        def mean(values: list[float | None]) -> float | None:
            known = [value for value in values if value]
            return statistics.mean(known) if known else None

        found = [each.findings for each in self._recent]
        return Findings(
            mean_response=mean([each.mean_response for each in found]),
            function_seconds=mean([each.function_seconds for each in found]),
        )

    def _describe_drift(self, findings: Findings) -> str:
        if not self._document.search:
            return "the plan did not come from a search"
        assumed, facts = self._experiment.workload.lengths.mean_response, []
        if findings.mean_response:
            facts.append(
                f"responses average {findings.mean_response:,.0f} tokens, against {assumed:,.0f} planned"
            )
        in_functions = sum(self._recent[-1].steps[name] for name in self._function_calls)
        if findings.function_seconds and in_functions > LEAST_GAIN * self._recent[-1].seconds:
            facts.append(f"the reward functions take {findings.function_seconds:.2g} s per response")
        return ", and ".join(facts) or "the cached profile has changed"
