"""From a workload, a profile and `plan=` to the contents of plan.json."""

import itertools
import json
import math
import zlib
from pathlib import Path
from typing import Any

from real_hpc.config import PlanConfig
from real_hpc.errors import UserError
from real_hpc.estimate.profile import Profile
from real_hpc.estimate.simulator import estimate_memory, simulate
from real_hpc.plans.plan import FORMAT, CallPlan, Plan, check_plan, plan_to_json, read_plan
from real_hpc.plans.workload import Workload
from real_hpc.search.baselines import BASELINES, best_baseline
from real_hpc.search.bounds import lower_bound
from real_hpc.search.feasibility import GIB, REMEDIES, NoFit, host_overflow_message, overflow_message
from real_hpc.search.search import search
from real_hpc.search.space import build_space, to_plan
from real_hpc.shapes import ModelShape


def fixed_plan(settings: PlanConfig, workload: Workload) -> Plan:
    """The plan from `plan.file` or `plan=symmetric`."""
    if settings.file is not None:
        return read_plan(Path(settings.file), workload)
    world, tp, pp = workload.world_size, settings.tp, settings.pp
    if world % (tp * pp):
        raise UserError(f"plan.tp={tp} times plan.pp={pp} does not divide the cluster's {world} devices")
    plan = {}
    for name, call in workload.graph.calls.items():
        layout = (
            (world // (tp * pp), tp, pp) if isinstance(workload.shape_of(name), ModelShape) else (world, 1, 1)
        )
        plan[name] = CallPlan(
            0,
            *layout,
            settings.micro_batches,
            recompute=settings.recompute and call.kind == "train",
            cache_tokens=settings.cache_tokens if call.kind == "generate" else None,
        )
    check_plan(plan, workload)
    return plan


def make_plan(
    settings: PlanConfig,
    workload: Workload,
    profile: Profile,
    limit_bytes: float,
) -> dict[str, Any]:
    """Search, or take the baseline that `plan=` names, and describe it beside all baselines."""
    space = build_space(workload, profile, limit_bytes)
    choices = {
        name: choice for name in BASELINES if (choice := best_baseline(name, workload, space)) is not None
    }
    baselines = {name: to_plan(workload, space, choice) for name, choice in choices.items()}
    extras: dict[str, Any] = {}
    if settings.name == "search":
        result = search(space, list(choices.values()), settings.seconds, settings.seed, settings.early_stop)
        plan = to_plan(workload, space, result.choice)
        extras["search"] = {"plans_tried": result.plans_tried, "seconds": result.seconds}
    elif settings.name in baselines:
        plan = baselines[settings.name]
    else:
        raise NoFit(
            f"plan={settings.name} has no placement on {workload.world_size} devices: it needs a mesh "
            "for each of its groups, with room for their models. Use more devices, or plan=search"
        )
    memory = estimate_memory(workload, plan)
    if problem := host_overflow_message(memory.host, workload):
        raise NoFit(f"no {settings.name} plan fits. In the closest, {problem}")
    if problem := overflow_message(memory, limit_bytes):
        other = "" if settings.name == "search" else ", or plan=search"
        if math.isfinite(workload.node_memory_bytes):
            other += (
                f". Offloading is limited by the job's {workload.node_memory_bytes / GIB:,.0f} GiB of host "
                "memory per node (cluster.execute.memory_gb)"
            )
        raise NoFit(f"no {settings.name} plan fits. In the closest, {problem}. {REMEDIES}{other}")
    document = describe_plan(plan, workload, profile, limit_bytes) | extras
    document["estimate"]["lower_bound_seconds"] = lower_bound(workload, space)
    for name, baseline in baselines.items():
        estimate = simulate(workload, profile, baseline)
        peak = estimate.memory.peak.max()
        fits = bool(peak <= limit_bytes and estimate.memory.host <= workload.node_memory_bytes)
        seconds = estimate.iteration_seconds if fits else None
        document["baselines"][name] = {
            "iteration_seconds": seconds,
            "peak_memory_bytes": int(peak),
            "fits": fits,
        }
    return document


def plan_checksum(plan: Plan) -> int:
    """Shows whether the calls were edited after the estimate was made."""
    return zlib.crc32(json.dumps(plan_to_json(plan), sort_keys=True).encode())


def describe_plan(
    plan: Plan, workload: Workload, profile: Profile | None, limit_bytes: float | None
) -> dict[str, Any]:
    """The plan with its estimate. Without a profile, or with a tp that it lacks, only memory is estimated."""
    memory = estimate_memory(workload, plan)
    runs = itertools.groupby(zip(map(int, memory.static), map(int, memory.peak)))
    estimate: dict[str, Any] = {
        "iteration_seconds": None,
        "of_calls": plan_checksum(plan),
        "peak_memory_bytes": int(memory.peak.max()),
        "host_memory_bytes": int(memory.host),
        "memory_limit_bytes": None if limit_bytes is None else int(limit_bytes),
        "devices": workload.world_size,
        "tokens_per_iteration": workload.tokens_per_iteration,
        "calls": {name: {"seconds": None, "peak_memory_bytes": int(memory.by_call[name])} for name in plan},
        "memory": [
            {"ranks": len(list(ranks)), "static_bytes": static, "peak_bytes": peak}
            for (static, peak), ranks in runs
        ],
    }
    graph = workload.graph
    if profile and all((graph.calls[name].model, call.tp) in profile.models for name, call in plan.items()):
        simulated = simulate(workload, profile, plan)
        estimate |= {
            "iteration_seconds": simulated.iteration_seconds,
            "profile": profile.basis,
            "device": profile.device_name,
        }
        estimate["device_memory_bytes"] = profile.device_memory_bytes
        for name, seconds in simulated.call_seconds.items():
            estimate["calls"][name]["seconds"] = seconds
        estimate["timeline"] = [step.record(plan, start, end) for step, start, end in simulated.timeline]
    edges = {"levels": graph.levels, "data": graph.parents, "versions": graph.version_edges()}
    return {
        "format": FORMAT,
        "calls": plan_to_json(plan),
        "estimate": estimate,
        "baselines": {},
        "graph": edges,
    }
