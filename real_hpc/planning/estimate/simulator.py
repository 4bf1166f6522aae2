"""Estimates one plan's time and memory."""

import dataclasses
import itertools
from collections import Counter

from real_hpc.planning.estimate.calls import priced_rows
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.estimate.simulation import new_simulation, play
from real_hpc.planning.plans.compiler import Kind
from real_hpc.planning.plans.document import (
    AssumedDrafts,
    AssumedLengths,
    CallEstimate,
    Estimate,
    RankMemory,
    plan_checksum,
)
from real_hpc.planning.plans.plan import CallPlan, Plan, cache_tokens, kept_tokens
from real_hpc.planning.plans.steps import Step
from real_hpc.planning.plans.tables import Table, join_tables
from real_hpc.planning.plans.workload import Evaluation, Workload, evaluated_calls


def priced_call(workload: Workload, profile: Profile | None, name: str, call: CallPlan) -> Table:
    """A table with the call's one row."""
    if workload.graph.calls[name].kind == "generate":
        call = dataclasses.replace(call, cache_tokens=cache_tokens(workload, name, call))
    if name == workload.kept_cache_call:
        call = dataclasses.replace(call, kept_tokens=kept_tokens(workload, name, call))
    return priced_rows(workload, profile, name, call)


def plan_table(workload: Workload, profile: Profile | None, plan: Plan) -> Table:
    return join_tables([priced_call(workload, profile, name, plan[name]) for name in workload.graph.order])


def evaluation_seconds(workload: Workload, evaluation: Evaluation, profile: Profile, plan: Plan) -> float:
    """A batch with fewer responses per prompt is priced as fewer whole groups, and a loss as an update."""
    graph = workload.graph
    seconds = 0.0
    group = graph.calls[graph.sampling_call].responses if graph.sampling_call else 1
    batches = evaluation.batches(graph, workload.batch_size)
    sizes = Counter(-(-len(rows) * len(members or range(group)) // group) for rows, members in batches)
    for prompts, count in sizes.items():
        smaller = dataclasses.replace(workload, batch_size=prompts, rollout=None, kept_cache_call=None)
        calls = plan_table(smaller, profile, plan)
        calls.included = [name in evaluated_calls(graph) for name in graph.order]
        seconds += count * float(play(new_simulation(smaller, profile, calls)).iteration_seconds)
    return seconds


def simulate(workload: Workload, profile: Profile | None, plan: Plan) -> Estimate:
    """Without a profile, or with a tp that the profile lacks, only memory is estimated."""
    graph = workload.graph
    lengths = workload.lengths
    rollout = workload.rollout
    needed = {(graph.calls[name].model, call.layout.tp) for name, call in plan.items()}
    if profile and not needed <= profile.models.keys():
        profile = None
    calls = plan_table(workload, profile, plan)
    simulation = new_simulation(workload, profile, calls)
    outcome = play(simulation)
    rows = dict(zip(graph.order, calls))
    steps = simulation.schedule.steps[outcome.loading_steps : simulation.schedule.length[0]]
    seconds = {graph.order[step.call]: float(step.seconds) for step in steps[steps.kind == Kind.CALL.value]}
    segments = simulation.segments[: outcome.segment_count]
    # The ledger has played a whole iteration, so what is still in use is static.
    alike = itertools.groupby(segments, lambda each: (round(each.used_bytes), int(each.peak_bytes)))
    estimate = Estimate(
        plan_checksum=plan_checksum(plan),
        peak_memory_bytes=int(segments.peak_bytes.max()),
        host_memory_bytes=int(outcome.host_bytes),
        connection_bytes=int(segments.connection_bytes.max()),
        devices=workload.world_size,
        tokens_per_iteration=workload.tokens_per_iteration,
        lengths=AssumedLengths(
            lengths.mean_prompt, lengths.mean_response, lengths.max_prompt, lengths.max_response
        ),
        iterations=workload.iterations,
        tools=workload.tools,
        dropped_share=rollout.dropped_share if rollout and rollout.drops_groups else None,
        calls={
            name: CallEstimate(seconds[name] if profile else None, int(rows[name].peak_bytes))
            for name in plan
        },
        memory=[
            RankMemory(int(sum(each.stop_rank - each.first_rank for each in group)), *sizes)
            for sizes, group in alike
        ],
    )
    if any(map(workload.may_skip, graph.calls)):
        estimate.equal_share = workload.equal_share
    if any(model.has_experts for model in workload.models.values()):
        estimate.expert_skew = workload.expert_skew
    if drafts := workload.drafts:
        estimate.drafts = AssumedDrafts(
            drafts.tokens, drafts.accepted, drafts.parameters, not drafts.is_assumed
        )
    if profile:
        estimate.iteration_seconds = float(outcome.iteration_seconds)
        estimate.profile_basis = profile.basis
        if rollout:
            batches = rollout.staleness + (rollout.rounds_per_response(lengths.max_response) > 1)
            filling = batches * sum(seconds[name] for name in workload.queued_calls)
            estimate.first_iteration_seconds = estimate.iteration_seconds + filling
        estimate.device_name = profile.device_name
        estimate.device_memory_bytes = profile.device_memory_bytes
        estimate.timeline = [
            Step.from_row(step, graph.order).timed(plan, start, start + float(step.seconds))
            for step, start in zip(steps, (steps.start - steps.start.min()).tolist())
        ]
    return estimate
