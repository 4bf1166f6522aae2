"""When a run changes its plan. Most tests play a long GPU job, whose true times come from a simulation."""

import dataclasses
import functools
import time

import pytest

from real_hpc.core.files import append_lines, read_lines
from real_hpc.core.identity import Phase
from real_hpc.core.run_folder import RunFolder
from real_hpc.core.stored import to_json
from real_hpc.data.summary import Summary
from real_hpc.experiment import Experiment
from real_hpc.launchers.resume import prepare_resume
from real_hpc.parallel.layout import Layout
from real_hpc.planning.adapt import adaptation
from real_hpc.planning.adapt.replanning import Comparison, Findings
from real_hpc.planning.estimate.drift import TRANSFERS, StepClock
from real_hpc.planning.estimate.simulator import simulate
from real_hpc.planning.plans.changes import read_changes
from real_hpc.planning.plans.document import PlanDocument, plan_checksum
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.steps import TimedStep
from real_hpc.planning.search.planner import describe_plan, make_plan
from real_hpc.report.html import write_reports
from real_hpc.report.progress import iterations_done
from real_hpc.supervision.deadline import Deadline
from real_hpc.supervision.state import Attempt
from tests.support.planning import experiment_of, profile_of, space_of
from tests.support.ranks import Execution, wait_until
from tests.support.runs import assert_same_run, finish, logs_of, prepare, run, tiny

JOB = """algorithm=grpo model@actor=qwen2_5_7b reward.function=gsm8k cluster=dgx_h100 batch_size=512
    algorithm.group_size=8 algorithm.kl_coef=0.01 context_length=17408 max_prompt_length=1024
    generation.max_new_tokens=16384 lengths.mean_response=100 plan.seconds=0.2 cluster.nodes=2"""


def job_at(length):
    experiment = experiment_of(*JOB.split())
    experiment.inputs.data = {"train": Summary("rows", 1000, 0, 200_000, 0, 1024)}
    return Findings(mean_response=length).applied_to(experiment)


@functools.cache
def best_plan(length):
    experiment, space = job_at(length), space_of(*JOB.split())
    return make_plan(experiment.config.plan, experiment.workload, space.profile, space.limit_bytes)


class PlayedRun:
    def __init__(self, path, monkeypatch, iterations=1000, end_time=None):
        self.folder, self.space = RunFolder(path), space_of(*JOB.split())
        self.attempt = Attempt(self.folder, "job", 0, 0, 8, True, "execute", "job", end_time)
        experiment, self.phases, self.now = job_at(100), [], 0.0
        experiment.folder, experiment.config.iterations = self.folder, iterations
        experiment.save()
        best_plan(100).write(self.folder.plan)
        monkeypatch.setattr(adaptation, "cached_profile", lambda _: self.space.profile)
        monkeypatch.setattr(adaptation, "search_again", self._search)

    def _search(self, attempt, experiment, findings, deadline):
        workload, plan = findings.applied_to(experiment).workload, PlanDocument.read(self.folder.plan).plan
        old = describe_plan(plan, workload, self.space.profile, self.space.limit_bytes)
        return Comparison(findings, old, best_plan(findings.mean_response))

    def play(self, lengths, slowdown=lambda iteration: 1, per_job=1000):
        """Returns each iteration's seconds."""
        watcher, seconds = None, []
        for iteration, length in enumerate(lengths, iterations_done(self.folder) + 1):
            now = self.now
            if watcher is None or (iteration - 1) % per_job == 0:
                experiment, document = Experiment.load(self.folder), PlanDocument.read(self.folder.plan)
                deadline = Deadline(self.attempt, experiment, None)
                deadline.save_seconds = 30
                watcher = adaptation.Adaptation(self.attempt, experiment, document, deadline, 60)
            workload = Findings(mean_response=length).applied_to(experiment).workload
            truth, factor = simulate(workload, self.space.profile, document.plan), slowdown(iteration)
            steps = [
                dataclasses.replace(step, start=now + factor * step.start, end=now + factor * step.end)
                for step in truth.timeline
            ]
            self.now = max(step.end for step in steps)
            seconds.append(factor * truth.iteration_seconds)
            metrics = {"iteration": iteration, "seconds": seconds[-1], "response_length": length}
            metrics["estimated_seconds"] = document.estimate.iteration_seconds
            append_lines(self.folder.metrics, [metrics])
            append_lines(self.folder.timeline, [{"iteration": iteration, "steps": to_json(steps)}])
            watcher.observe(metrics, steps)
            if watcher.wants_restart:
                self.phases.append(watcher.prepare_restart(iteration))
                watcher = None
        return seconds

    @property
    def actions(self):
        return [change.action for change in read_changes(self.folder.plan_changes)]


def test_a_wait_for_a_busy_rank_is_not_part_of_a_step():
    steps = [
        TimedStep("call", "slow", None, None, [[1, 1]], 0, 5),
        TimedStep("data", "both", "slow", None, [[0, 2], [1, 1]], 0, 6),
        TimedStep("call", "both", None, None, [[0, 2]], 6, 8),
    ]
    assert StepClock(2).read(steps) == {"slow": 5, TRANSFERS: 1, "both": 2}


@pytest.mark.slow
def test_growing_responses_get_a_better_plan_within_five_iterations(tmp_path, monkeypatch):
    played = PlayedRun(tmp_path, monkeypatch)
    seconds = played.play([100] * 5 + [8000] * 8)
    [change] = read_changes(played.folder.plan_changes)
    assert played.phases == [Phase.TRAIN] and "8,000 tokens, against 100" in change.reason
    assert (
        seconds[9] == pytest.approx(best_plan(8000).estimate.iteration_seconds)
        and seconds[9] < 0.92 * seconds[5]
    )
    assert PlanDocument.read(tmp_path / change.earlier_plan).plan == best_plan(100).plan
    assert change.reason in write_reports(tmp_path).read_text()


@pytest.mark.slow
def test_lengths_that_swing_do_not_make_the_plan_flap(tmp_path, monkeypatch):
    played = PlayedRun(tmp_path, monkeypatch)
    played.play(([100] * 3 + [8000] * 3) * 8)
    assert played.actions == ["switch"]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"iterations": 9}, {"end_time": 0.0}])
def test_a_switch_that_cannot_pay_for_itself_is_not_made(tmp_path, monkeypatch, limit):
    played = PlayedRun(tmp_path, monkeypatch, **limit)
    played.play([100] * 5 + [8000] * 4)
    assert "switch" not in played.actions


@pytest.mark.slow
def test_only_a_lasting_mismatch_is_profiled_again_and_only_once(tmp_path, monkeypatch):
    played = PlayedRun(tmp_path, monkeypatch)
    played.play([100] * 8, lambda iteration: 5 if iteration in (1, 4, 7) else 1)
    assert played.actions == []
    played.play([100] * 12, lambda _: 3)
    assert played.actions == ["profile"]


@pytest.mark.slow
def test_jobs_of_one_iteration_each_switch_when_they_requeue(tmp_path, monkeypatch):
    played = PlayedRun(tmp_path, monkeypatch, end_time=time.time() + 300)
    monkeypatch.setattr(Deadline, "must_stop", lambda *_: True)
    assert min(played.play([8000] * 3, per_job=1)) > adaptation.LONG_ITERATION_SECONDS
    assert (played.actions, played.phases) == (["switch"], [Phase.DONE])


def test_the_functions_time_and_the_equal_share_come_from_the_metrics(tmp_path, monkeypatch):
    experiment = experiment_of(*JOB.split(), "algorithm.kl_coef=0", "reward.workers=4", "iterations=1000")
    experiment.folder = RunFolder(tmp_path)
    plan = dict.fromkeys(experiment.workload.graph.calls, CallPlan(Layout(0, 8)))
    document = describe_plan(plan, experiment.workload, profile_of(experiment), None)
    searched_with = []
    monkeypatch.setattr(adaptation, "cached_profile", profile_of)
    monkeypatch.setattr(adaptation, "UNEXPLAINED_SHARE", 2)
    monkeypatch.setattr(adaptation, "search_again", lambda *given: searched_with.append(given[2]))
    attempt = Attempt(experiment.folder, "job", 0, 0, 8, True, "execute", "job", None)
    watcher = adaptation.Adaptation(attempt, experiment, document, Deadline(attempt, experiment, None), 60)
    for iteration in (1, 2, 3):
        metrics = {
            "iteration": iteration,
            "seconds": 100,
            "seconds_per_score": 2,
            "tokens": 8,
            "trained_tokens": 6,
        }
        watcher.observe(metrics, document.estimate.timeline)
    workload = searched_with[0].applied_to(experiment).workload
    assert (workload.function_seconds, workload.equal_share) == (0.5, 0.25)


@pytest.mark.parametrize(("mean", "longest"), [(2000, 2100), (2000, 6000), (200, 16384), (3000, 16384)])
def test_the_longest_response_is_priced_as_measured(mean, longest):
    workload = Findings(mean_response=mean, longest_response=longest).applied_to(job_at(100)).workload
    assert workload.lengths.responses.longest(512, 8) == pytest.approx(longest, rel=0.02)


@pytest.mark.slow
def test_an_edited_plan_does_not_adapt(tmp_path):
    best_plan(100).write(tmp_path / "plan.json")
    document = PlanDocument.read(tmp_path / "plan.json")
    assert adaptation.adapts(job_at(100), document)
    name, call = next(iter(document.plan.items()))
    document.plan[name] = dataclasses.replace(call, micro_batches=call.micro_batches + 1)
    assert not adaptation.adapts(job_at(100), document)


@pytest.mark.parametrize(
    ("settings", "searched", "expected"),
    [
        ([], True, True),
        ([], False, False),
        (["plan.adapt=false"], True, False),
        (["plan=heuristic"], True, False),
        (["plan=heuristic", "plan.adapt=true"], False, True),
        (["plan.file=plan.json", "plan.adapt=true"], True, False),
    ],
)
def test_only_a_searched_plan_adapts_by_default_and_a_given_one_never(settings, searched, expected):
    document = PlanDocument(search=object() if searched else None)
    document.estimate.plan_checksum = plan_checksum(document.plan)
    assert adaptation.adapts(experiment_of(*JOB.split(), *settings), document) == expected


@pytest.mark.slow
def test_a_real_run_profiles_searches_and_goes_on_with_the_same_results(assets, tmp_path):
    settings = [*tiny(assets, "sft"), "batch_size=2", "algorithm.minibatches=1", "optimizer.lr=1e-4"]
    wasteful = [
        "plan.tp=2",
        "plan.recompute=true",
        "plan.adapt=true",
        "plan.seconds=0.5",
        "iterations=1000000",
    ]
    folder = prepare(tmp_path / "run", [*settings, *wasteful], ranks=2)
    execution = Execution(folder)
    try:
        wait_until(lambda: len(read_changes(folder.plan_changes)) == 2 or folder.failure.exists(), 250, 0.2)
        profiled, switched = read_changes(folder.plan_changes)
        wait_until(lambda: iterations_done(folder) > switched.iteration)
    finally:
        for process in execution.processes:
            process.terminate()
        assert not any(execution.wait()), logs_of(folder)
    assert (profiled.action, switched.action) == ("profile", "switch") and str(switched) in logs_of(folder)
    assert list(folder.own_profile.iterdir()) and not list(tmp_path.glob("cache/**/*.json"))
    lines = list(read_lines(folder.metrics))
    assert lines[-1]["estimated_seconds"] == switched.new_seconds
    prepare_resume([folder], [f"iterations={len(lines) + 1}", "plan.adapt=false"])
    assert_same_run(finish(folder), run(tmp_path / "plain", [*settings, f"iterations={len(lines) + 1}"]))


@pytest.mark.slow
@pytest.mark.parametrize("event", ["stop", "error"])
def test_a_stop_or_an_error_during_profiling_is_no_failure(assets, tmp_path, event):
    folder = prepare(
        tmp_path / "run", [*tiny(assets, "sft"), "plan.adapt=true", "iterations=1000000"], ranks=2
    )
    if event == "error":
        folder.own_profile.write_text("not a folder")
    execution = Execution(folder)
    try:
        [profiled] = wait_until(lambda: read_changes(folder.plan_changes))
        if event == "error":
            wait_until(lambda: iterations_done(folder) > profiled.iteration, 250)
        else:
            wait_until(lambda: list(folder.state.glob("*/address-1.json")))
    finally:
        for process in execution.processes:
            process.terminate()
        assert not any(execution.wait()), logs_of(folder)
    assert folder.requeue.exists() and not folder.failure.exists() and "keeps its plan" in logs_of(folder)
    assert (iterations_done(folder) == profiled.iteration) == (event == "stop")
