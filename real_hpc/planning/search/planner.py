"""Makes the contents of plan.json from a workload, a profile and `plan=`."""

import dataclasses
import math
import time
from pathlib import Path

from real_hpc.core.config import PlanConfig
from real_hpc.core.errors import UserError, warn
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.estimate.simulator import evaluation_seconds, simulate
from real_hpc.planning.plans.document import Baseline, GraphOutline, PlanDocument
from real_hpc.planning.plans.kept_room import needed_tokens
from real_hpc.planning.plans.plan import CallPlan, Plan, completed, kept_tokens, read_plan
from real_hpc.planning.plans.workload import Workload
from real_hpc.planning.search.baselines import BASELINES, EVEN_SPLIT, best_baseline, best_split
from real_hpc.planning.search.bounds import lower_bound
from real_hpc.planning.search.feasibility import NoFit, check_plan_fits
from real_hpc.planning.search.search import compile_search, search, simplify
from real_hpc.planning.search.space import build_space

MEASURED_NOISE = 0.03
"""A measured profile cannot tell apart plans whose times differ by less than this share."""


def fixed_plan(settings: PlanConfig, workload: Workload) -> Plan:
    """The plan from `plan.file` or `plan=symmetric`."""
    file = settings.file
    plan = _symmetric_plan(settings, workload) if file is None else read_plan(Path(file), workload)
    if name := workload.kept_cache_call:
        # The default room follows the job's memory, which the launch may still raise to suit this plan.
        plan[name] = dataclasses.replace(plan[name], kept_tokens=kept_tokens(workload, name, plan[name]))
    return plan


def _symmetric_layout(settings: PlanConfig, workload: Workload, name: str) -> Layout:
    """Each axis applies if the call can use it. If not, its ranks become dp."""
    model = workload.model_of(name)
    if not model.sharded:
        return Layout(dp=workload.world_size)
    ep = settings.ep if model.has_experts else 1
    if workload.uses_vllm(name):
        split = Layout(tp=settings.tp)
    elif workload.graph.calls[name].kind == "generate":
        split = Layout(tp=settings.tp, pp=settings.pp, ep=math.gcd(ep, settings.tp))
    else:
        split = Layout(tp=settings.tp, pp=settings.pp, cp=settings.cp, ep=ep, zero3=settings.zero3)
    return split._replace(dp=workload.world_size // split.size)


def _symmetric_plan(settings: PlanConfig, workload: Workload) -> Plan:
    world = workload.world_size
    if world % (settings.tp * settings.pp * settings.cp):
        product = f"plan.tp={settings.tp} times plan.pp={settings.pp}"
        if settings.cp > 1:
            product += f" times plan.cp={settings.cp}"
        raise UserError(f"{product} does not divide the cluster's {world} devices")
    plan = {}
    for name, call in workload.graph.calls.items():
        plan[name] = CallPlan(
            _symmetric_layout(settings, workload, name),
            settings.micro_batches,
            recompute=settings.recompute and call.kind == "train",
            cache_tokens=settings.cache_tokens if call.kind == "generate" else None,
            micro_batch_tokens=settings.micro_batch_tokens if workload.takes_budget(name) else None,
            keep_groups=settings.keep_groups and call.kind == "generate",
        )
    return completed(plan, workload)


def make_plan(settings: PlanConfig, workload: Workload, profile: Profile, limit_bytes: float) -> PlanDocument:
    """Search, or take the baseline that `plan=` names, and describe that plan beside all baselines."""
    began = time.monotonic()
    space = build_space(workload, profile, limit_bytes)
    effort = None
    pricing_seconds = time.monotonic() - began
    compile_search(space)
    began = time.monotonic() - pricing_seconds
    may_overlap = bool(workload.rollout and workload.rollout.staleness)
    names = [*BASELINES, EVEN_SPLIT] if may_overlap or settings.name == EVEN_SPLIT else BASELINES
    candidates = {name: best_baseline(name, space) for name in names}
    baselines = {name: calls for name, calls in candidates.items() if calls is not None}
    if settings.name == "search":
        # Single moves rarely lead from a colocated plan to a split one, so the search starts from both.
        split = best_split(space) if may_overlap else None
        starts = [*baselines.values()] if split is None else [split, *baselines.values()]
        seconds_left = max(settings.seconds - (time.monotonic() - began), settings.seconds / 2)
        chosen, effort = search(space, starts, seconds_left, settings.seed, settings.early_stop)
        if profile.basis == "measured":
            chosen = simplify(space, chosen, [*baselines.values()], MEASURED_NOISE, settings.seed)
    elif settings.name in baselines:
        chosen = baselines[settings.name]
    else:
        raise NoFit(
            f"plan={settings.name} has no placement on {workload.world_size} devices: it needs a mesh "
            "for each of its groups, with room for their models"
        )
    document = describe_plan(space.to_plan(chosen), workload, profile, limit_bytes)
    check_plan_fits(workload, document.estimate, limit_bytes, settings.name)
    document.search = effort
    document.estimate.lower_bound_seconds = lower_bound(space)
    for name, calls in baselines.items():
        estimate = simulate(workload, profile, space.to_plan(calls))
        peak = estimate.peak_memory_bytes
        fits = peak <= limit_bytes and estimate.host_memory_bytes <= workload.node_memory_bytes
        document.baselines[name] = Baseline(estimate.iteration_seconds if fits else None, peak, fits)
    return document


def _warn_of_lost_caches(plan: Plan, workload: Workload) -> None:
    if (name := workload.kept_cache_call) is None:
        return
    room = kept_tokens(workload, name, plan[name])
    needed = needed_tokens(workload, name, plan[name].layout, plan[name].keep_groups)
    if room < needed:
        warn(
            f"the plan has host memory for about {room / needed:.0%} of the caches that rollout.keep_cache "
            "would keep, so the others are prefilled again. Raise cluster.execute.memory_gb to keep more"
        )


def describe_plan(
    plan: Plan, workload: Workload, profile: Profile | None, limit_bytes: float | None
) -> PlanDocument:
    graph = workload.graph
    estimate = simulate(workload, profile, plan)
    for name in filter(workload.needs_home_tp, plan):
        home = graph.homes[graph.calls[name].model]
        if plan[name].layout.tp != plan[home].layout.tp:
            warn(f"{name} has another tp than {home}, so rounding alone will move the policy ratios")
    _warn_of_lost_caches(plan, workload)
    estimate.memory_limit_bytes = None if limit_bytes is None else int(limit_bytes)
    evaluation = workload.evaluation
    if profile and estimate.iteration_seconds and evaluation:
        estimate.evaluation_seconds = evaluation_seconds(workload, evaluation, profile, plan)
        if last := workload.iterations:
            estimate.evaluations = evaluation.at_start + -(-last // evaluation.every)
    outline = GraphOutline(graph.levels, graph.parents, graph.version_edges())
    return PlanDocument(plan, estimate, graph=outline)
