"""`plan.adapt`: watches a run's iterations, and decides when another plan is worth a restart."""

import itertools
import statistics
from collections import deque
from typing import Any, NamedTuple

from real_hpc.core.files import read_lines
from real_hpc.core.identity import Phase, RankIdentity
from real_hpc.core.stored import from_json, write_record
from real_hpc.experiment import Experiment
from real_hpc.planning.adapt.replanning import (
    Comparison,
    Findings,
    SearchFiles,
    TimeLimit,
    log_change,
    search_again,
    switch_plan,
)
from real_hpc.planning.estimate.drift import Mismatch, StepClock, StepSeconds, find_mismatch
from real_hpc.planning.estimate.simulator import simulate
from real_hpc.planning.plans.changes import KEEP, PROFILE, SWITCH, PlanChange, read_changes
from real_hpc.planning.plans.document import PlanDocument, plan_checksum
from real_hpc.planning.plans.measured import accepted_tokens_of, equal_share_of, expert_skew_of
from real_hpc.planning.plans.steps import TimedStep
from real_hpc.planning.plans.tool_load import tool_load_of, whole_length
from real_hpc.planning.profiling.cache import all_units, cached_profile

FIRST_WINDOW = 2
LONGEST_WINDOW = 64
"""Evidence must hold in each iteration of a window. Each switch doubles the window, so a run cannot flap."""
DRIFT = 1.3
"""A new search needs the estimate to differ by this factor from that of each search under this plan."""
LEAST_GAIN = 0.08
HOPED_GAIN = 0.5
UNEXPLAINED_SHARE = 0.25
PAYBACK = 2
"""The rest of the run must save this many times what a switch costs."""
UNIT_SECONDS = 5
SEARCH_START_SECONDS = 5
LONG_ITERATION_SECONDS = 600
"""Warm-up or a search hardly shows in an iteration this long."""


class Observation(NamedTuple):
    seconds: float
    steps: StepSeconds
    findings: Findings
    metrics: dict[str, Any]


def adapts(experiment: Experiment, document: PlanDocument) -> bool:
    """Whether the run adapts its plan. By default it does only if the plan is the search's, and unedited."""
    settings = experiment.config.plan
    searched = settings.name == "search" and document.search is not None
    searched &= document.estimate.plan_checksum == plan_checksum(document.plan)
    return settings.file is None and (searched if settings.adapt is None else settings.adapt)


class Adaptation:
    def __init__(
        self,
        identity: RankIdentity,
        experiment: Experiment,
        document: PlanDocument,
        deadline: TimeLimit,
        startup_seconds: float,
    ) -> None:
        self._identity = identity
        self._experiment = experiment
        self._document = document
        self._deadline = deadline
        self._startup_seconds = startup_seconds
        self._profile = cached_profile(experiment)
        self._clock = StepClock(identity.world_size)
        changes = read_changes(identity.folder.plan_changes)
        actions = [change.action for change in changes]
        self._may_profile = PROFILE not in actions
        self._window = min(LONGEST_WINDOW, FIRST_WINDOW << actions.count(SWITCH))
        self._recent: deque[Observation] = deque(maxlen=self._window)
        self._first_seconds: float | None = None
        self._searched_for = [document.estimate.iteration_seconds or 0.0] if document.search else []
        since_switch = itertools.takewhile(lambda change: change.action != SWITCH, reversed(changes))
        self._searched_for += [change.old_seconds for change in since_switch if change.old_seconds]
        self._next_is_slowed = True  # by warm-up, or later by a search
        effort = document.search.seconds if document.search else experiment.config.plan.seconds
        self._search_seconds = SEARCH_START_SECONDS + effort
        self._profiling_seconds = self._search_seconds + UNIT_SECONDS * len(all_units(experiment))
        self._next: Comparison | Findings | None = None
        # Profiling cannot correct the time of a user's function, so that is measured here.
        calls = experiment.graph.calls
        has_functions = bool(experiment.config.reward.function)
        self._function_calls = [name for name in calls if has_functions and calls[name].model == "reward"]
        self._recall()

    def _recall(self) -> None:
        """Starts from earlier jobs' evidence, because a job may hold fewer iterations than a window."""
        folder = self._identity.folder
        estimate = self._document.estimate.iteration_seconds
        lines = {line["iteration"]: line for line in deque(read_lines(folder.metrics), self._window)}
        for entry in deque(read_lines(folder.timeline), self._window):
            metrics = lines.get(entry["iteration"], {})
            timeline = from_json(list[TimedStep], entry["steps"], folder.timeline)
            had_this_plan = estimate and metrics.get("estimated_seconds") == estimate
            if had_this_plan and all(step.meshes for step in timeline):
                self._record(metrics, self._clock.read(timeline))

    @property
    def wants_restart(self) -> bool:
        return self._next is not None

    def observe(self, metrics: dict[str, Any], timeline: list[TimedStep]) -> None:
        steps = self._clock.read(timeline)
        self._first_seconds = self._first_seconds or metrics["seconds"]
        slowed = self._next_is_slowed
        self._next_is_slowed = False
        if slowed and metrics["seconds"] < LONG_ITERATION_SECONDS:
            return
        self._record(metrics, steps)
        if len(self._recent) == self._window and not self.wants_restart:
            self._decide(metrics["iteration"])

    def prepare_restart(self, iteration: int) -> Phase:
        """Call this once `iteration` is saved. If time is short, the next job starts with the new plan."""
        assert self._next is not None
        if isinstance(self._next, Comparison):
            switch_plan(self._experiment, self._next, iteration)
            return Phase.DONE if self._deadline.must_stop(0) else Phase.TRAIN
        if not self._deadline.has_time(PAYBACK * self._profiling_seconds):
            return Phase.DONE
        write_record(SearchFiles(self._identity.directory).findings, self._next)
        log_change(self._identity.folder, PlanChange(iteration, PROFILE, self._next.reason))
        return Phase.PROFILE

    def _record(self, metrics: dict[str, Any], steps: StepSeconds) -> None:
        workload = self._experiment.workload
        findings = Findings()
        if workload.graph.generates:
            findings.mean_response = whole_length(metrics) or None
            findings.tools = tool_load_of([metrics])
            findings.longest_response = metrics.get("longest_response")
        if scored := metrics.get("scored_groups"):
            findings.dropped_share = metrics["dropped_groups"] / scored
        if any(map(workload.may_skip, workload.graph.calls)):
            findings.equal_share = equal_share_of([metrics])
        findings.accepted_tokens = accepted_tokens_of([metrics])
        findings.expert_skew = expert_skew_of([metrics])
        if busy_seconds := metrics.get("seconds_per_score"):
            findings.function_seconds = busy_seconds / self._experiment.config.reward.workers
        for name in self._function_calls:
            # A call that has only functions shows their time too, unless they have worked ahead of it.
            shows_time = not (busy_seconds or workload.scores_early or workload.model_of(name).parameters)
            if name in steps and shows_time:
                prompts = workload.replica_prompts(name, self._document.plan[name].layout.dp)
                if scored and name in workload.queued_calls:
                    prompts *= scored / workload.batch_size
                findings.function_seconds = steps[name] / (prompts * workload.graph.calls[name].responses)
        self._recent.append(Observation(metrics["seconds"], steps, findings, metrics))

    def _decide(self, iteration: int) -> None:
        seconds = statistics.median(each.seconds for each in self._recent)
        left = (self._experiment.iterations - iteration - 1) * seconds  # one iteration is under way
        warm_up = max(0.0, (self._first_seconds or 0.0) - seconds)
        switch = self._deadline.save_seconds + self._startup_seconds + warm_up
        search = self._search_seconds
        if HOPED_GAIN * left < search + PAYBACK * switch or not self._deadline.has_time(PAYBACK * search):
            return

        findings = self._mean_findings()
        mismatch, estimates = self._compare()
        profiling = self._profiling_seconds + switch
        if (
            self._may_profile
            and mismatch.share >= UNEXPLAINED_SHARE
            and mismatch.share * left > PAYBACK * profiling
            and self._deadline.has_time(PAYBACK * profiling)
        ):
            findings.reason = mismatch.description
            self._next = findings
        elif estimates and all(
            min(estimates) > DRIFT * known or max(estimates) < known / DRIFT for known in self._searched_for
        ):
            self._searched_for.append(statistics.mean(estimates))
            findings.reason = self._describe_drift(findings)
            if comparison := search_again(self._identity, self._experiment, findings, self._deadline):
                if comparison.gain > LEAST_GAIN and comparison.gain * left > PAYBACK * switch:
                    self._next = comparison
                else:
                    log_change(self._identity.folder, comparison.change(iteration, KEEP))
            self._recent.clear()
            self._next_is_slowed = True

    def _compare(self) -> tuple[Mismatch, list[float]]:
        """How the window differs from the profile, and each of its iterations' estimated seconds."""
        estimates = [
            simulate(each.findings.applied_to(self._experiment).workload, self._profile, self._document.plan)
            for each in self._recent
        ]
        if not estimates[0].timeline:
            return Mismatch(UNEXPLAINED_SHARE, "the cache has no profile for this plan"), []
        steps = [StepClock(self._identity.world_size).read(estimate.timeline or []) for estimate in estimates]
        for seconds in steps:
            for name in self._function_calls:
                seconds.pop(name, None)
        mismatch = find_mismatch([each.steps for each in self._recent], steps)
        return mismatch, [estimate.iteration_seconds or 0.0 for estimate in estimates]

    def _mean_findings(self) -> Findings:
        def mean(values: list[float | None]) -> float | None:
            known = [value for value in values if value is not None]
            return statistics.mean(known) if known else None

        found = [each.findings for each in self._recent]
        return Findings(
            mean_response=mean([each.mean_response for each in found]),
            longest_response=mean([each.longest_response for each in found]),
            function_seconds=mean([each.function_seconds for each in found]),
            dropped_share=mean([each.dropped_share for each in found]),
            equal_share=mean([each.equal_share for each in found]),
            accepted_tokens=mean([each.accepted_tokens for each in found]),
            expert_skew=mean([each.expert_skew for each in found]),
            tools=tool_load_of(each.metrics for each in self._recent),
        )

    def _describe_drift(self, findings: Findings) -> str:
        if not self._document.search:
            return "the plan did not come from a search"
        assumed = self._experiment.workload.lengths.mean_response
        facts = []
        if findings.mean_response:
            facts.append(
                f"responses average {findings.mean_response:,.0f} tokens, against {assumed:,.0f} planned"
            )
        if findings.longest_response:
            facts.append(f"the longest has {findings.longest_response:,.0f}")
        if tools := findings.tools:
            facts.append(f"a response waits {tools.seconds:.2g} s for tools, in {tools.turns:.2g} turns")
        if findings.dropped_share is not None:
            facts.append(f"{findings.dropped_share:.0%} of the groups are dropped")
        if findings.equal_share:
            facts.append(f"training skips {findings.equal_share:.0%} of the tokens")
        if findings.accepted_tokens:
            facts.append(f"a decode step gives {findings.accepted_tokens:.2g} tokens")
        if findings.expert_skew is not None:
            facts.append(f"the experts' loads deviate by {findings.expert_skew:.0%} of their mean")
        in_functions = sum(self._recent[-1].steps.get(name, 0.0) for name in self._function_calls)
        if findings.function_seconds and in_functions > LEAST_GAIN * self._recent[-1].seconds:
            facts.append(f"the reward functions take {findings.function_seconds:.2g} s per response")
        return ", and ".join(facts) or "the cached profile has changed"
