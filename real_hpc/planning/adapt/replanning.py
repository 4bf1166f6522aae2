"""Searches again in the middle of a run, and replaces its plan."""

import copy
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from real_hpc.core.config import MOST_DROPPED_SHARE
from real_hpc.core.errors import UserError, warn
from real_hpc.core.files import append_lines
from real_hpc.core.identity import RankIdentity
from real_hpc.core.run_folder import RunFolder
from real_hpc.core.stored import read_record, to_json, write_record
from real_hpc.experiment import Experiment
from real_hpc.planning.plans.changes import KEEP, SWITCH, PlanChange, read_changes
from real_hpc.planning.plans.document import PlanDocument, plan_checksum
from real_hpc.planning.plans.tool_load import ToolLoad

SETUP_SECONDS = 300
"""The most that a search may take beyond `plan.seconds`, to start, compile and price the baselines."""
LEAST_GAIN_AFTER_PROFILING = 0.03
"""After profiling, the models are loaded again anyway, so a switch costs nothing."""


class TimeLimit(Protocol):
    """What replanning needs of the `Deadline` in `supervision/deadline.py`."""

    save_seconds: float

    def has_time(self, seconds: float) -> bool: ...
    def must_stop(self, unfinished_iterations: int) -> bool: ...
    def watch(self, task: str | None) -> None: ...


class Findings(Struct):
    """What a run has measured. The search reads it from a file."""

    reason: str = ""
    mean_response: float | None = None
    longest_response: float | None = None
    function_seconds: float | None = None
    out_of_memory: bool = False
    dropped_share: float | None = None
    tools: ToolLoad | None = None
    memory_cap_bytes: int | None = None
    """The most that a plan may be estimated at, now that the memory outside torch has been measured."""
    equal_share: float | None = None
    accepted_tokens: float | None = None
    expert_skew: float | None = None

    def applied_to(self, experiment: Experiment) -> Experiment:
        inputs = copy.copy(experiment.inputs)
        inputs.measured_response = self.mean_response or inputs.measured_response
        inputs.measured_function_seconds = self.function_seconds or inputs.measured_function_seconds
        inputs.measured_tools = self.tools or inputs.measured_tools
        inputs.memory_cap_bytes = self.memory_cap_bytes or inputs.memory_cap_bytes
        inputs.measured_accepted_tokens = self.accepted_tokens or inputs.measured_accepted_tokens
        if self.equal_share is not None:
            inputs.measured_equal_share = self.equal_share
        if self.expert_skew is not None:
            inputs.measured_expert_skew = self.expert_skew
        if self.dropped_share is not None:
            inputs.measured_dropped_share = min(self.dropped_share, MOST_DROPPED_SHARE)
        if self.longest_response:
            workload = experiment.with_inputs(inputs).workload
            group = max(call.responses for call in workload.graph.calls.values() if call.kind == "generate")
            inputs.measured_shape = workload.lengths.responses.shape_reaching(
                self.longest_response, workload.batch_size, group
            )
        return experiment.with_inputs(inputs)


class SearchFiles:
    def __init__(self, directory: Path) -> None:
        self.findings = directory / "findings.json"
        self.old_plan = directory / "old-plan.json"
        self.new_plan = directory / "new-plan.json"


@dataclass
class Comparison:
    """The running plan and the best one found, both priced with the findings."""

    findings: Findings
    old: PlanDocument
    new: PlanDocument

    @property
    def gain(self) -> float:
        """The share of an iteration's time that the new plan saves."""
        old = self.old.estimate.iteration_seconds
        new = self.new.estimate.iteration_seconds
        return 1 - new / old if old and new else 0.0

    def change(self, iteration: int, action: str) -> PlanChange:
        old_seconds = self.old.estimate.iteration_seconds
        new_seconds = self.new.estimate.iteration_seconds
        return PlanChange(iteration, action, self.findings.reason, old_seconds, new_seconds)


def log_change(folder: RunFolder, change: PlanChange) -> None:
    append_lines(folder.plan_changes, [to_json(change)])
    print(f"plan: {change}", flush=True)


def search_again(
    identity: RankIdentity, experiment: Experiment, findings: Findings, deadline: TimeLimit
) -> Comparison | None:
    """Runs the search in a process of its own, so that neither its memory nor its failure can end the run."""
    files = SearchFiles(identity.directory)
    write_record(files.findings, findings)
    folders = str(identity.folder.path), str(identity.directory)
    end = time.monotonic() + experiment.config.plan.seconds + SETUP_SECONDS
    with subprocess.Popen([sys.executable, "-m", "real_hpc.jobs.replan", *folders]) as search:
        while search.poll() is None:
            if time.monotonic() > end or not deadline.has_time(0):
                search.kill()
            deadline.watch("the search")
            time.sleep(0.1)
    if search.returncode:
        warn("the search for a better plan did not finish; the run keeps its plan")
        return None
    return Comparison(findings, PlanDocument.read(files.old_plan), PlanDocument.read(files.new_plan))


def switch_plan(experiment: Experiment, comparison: Comparison, iteration: int) -> None:
    """Replaces the run's plan. A crash at any point leaves a valid plan.json."""
    folder = experiment.folder
    change = comparison.change(iteration, SWITCH)
    earlier = folder.earlier_plan()
    shutil.copy(folder.plan, earlier)
    change.earlier_plan = str(earlier.relative_to(folder.path))
    changed = comparison.findings.applied_to(experiment)
    if comparison.findings.out_of_memory:
        changed.inputs.memory_cap_bytes = comparison.new.estimate.memory_limit_bytes
    changed.save()
    comparison.new.write(folder.plan)
    log_change(folder, change)


def was_given(experiment: Experiment, document: PlanDocument) -> bool:
    """Whether the user wrote, edited or laid out the plan. Only the planner stores baselines with a plan."""
    is_unedited = document.estimate.plan_checksum == plan_checksum(document.plan)
    return bool(experiment.config.plan.file) or not (is_unedited and (document.baselines or document.search))


def plan_with_more_margin(identity: RankIdentity, experiment: Experiment, deadline: TimeLimit) -> None:
    """Replaces a plan that has run out of device memory."""
    if was_given(experiment, PlanDocument.read(identity.folder.plan)):
        identity.folder.too_large.unlink()
        raise UserError(
            "the plan ran out of memory, and a plan that you give is never replaced. Resume with "
            "plan=search, or set more micro_batches, fewer cache_tokens, recompute or offload in plan.json"
        )
    findings = Findings("the plan ran out of memory", out_of_memory=True)
    if comparison := search_again(identity, experiment, findings, deadline):
        switch_plan(experiment, comparison, identity.folder.saved_iteration())
        identity.folder.too_large.unlink()
    elif deadline.has_time(0):
        raise UserError(
            "the plan ran out of memory, and the search found none that leaves a larger margin; "
            "resume with more cluster.nodes"
        )


def plan_with_new_profile(identity: RankIdentity, experiment: Experiment, deadline: TimeLimit) -> None:
    iteration = read_changes(identity.folder.plan_changes)[-1].iteration
    findings = read_record(Findings, SearchFiles(identity.directory).findings)
    comparison = search_again(identity, experiment, findings, deadline)
    if comparison and comparison.gain > LEAST_GAIN_AFTER_PROFILING:
        switch_plan(experiment, comparison, iteration)
    elif comparison:
        comparison.findings.applied_to(experiment).save()
        comparison.old.write(experiment.folder.plan)
        log_change(experiment.folder, comparison.change(iteration, KEEP))
