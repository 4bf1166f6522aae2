"""Suggests settings that make a job fit. Each suggestion is backed by a plan that was found to fit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from real_hpc.core.config import Config, HardwareConfig
from real_hpc.core.lengths import Lengths
from real_hpc.planning.estimate.calls import analytic_profile
from real_hpc.planning.estimate.simulator import simulate
from real_hpc.planning.plans.document import Estimate
from real_hpc.planning.plans.workload import Workload
from real_hpc.planning.search.baselines import best_baseline
from real_hpc.planning.search.feasibility import GIB, NoFit, check_anything_fits, check_plan_fits
from real_hpc.planning.search.search import search
from real_hpc.planning.search.space import build_space

# Whether a plan fits does not depend on its speed, so any data sheet will do.
_ANY_HARDWARE = HardwareConfig("any", 1000, 3000, 400, 50)
MOST_NODES = 256
MOST_HALVINGS = 4
MOST_USABLE = 0.95


def _fitting_plan(workload: Workload, limit_bytes: float) -> Estimate | None:
    with suppress(NoFit):
        check_anything_fits(workload, limit_bytes)
        space = build_space(workload, analytic_profile(workload, _ANY_HARDWARE, 0), limit_bytes)
        colocated = best_baseline("verl", space)
        calls, _ = search(space, [] if colocated is None else [colocated], budget_seconds=0)
        estimate = simulate(workload, None, space.to_plan(calls))
        check_plan_fits(workload, estimate, limit_bytes, "search")
        return estimate
    return None


def _fewest_nodes(workload: Workload, limit_bytes: float) -> int | None:
    """Finds a node count that fits while one node fewer does not, by doubling and then bisection."""
    too_few = workload.nodes
    enough = None
    most = min(MOST_NODES, 32 * workload.nodes)
    while enough != too_few + 1:
        if too_few >= most:
            return None
        nodes = (too_few + enough) // 2 if enough else min(2 * too_few, most)
        if _fitting_plan(replace(workload, nodes=nodes), limit_bytes):
            enough = nodes
        else:
            too_few = nodes
    return enough


def _shortened(
    lengths: Lengths, divisor: int, config: Config, generates: bool
) -> tuple[Lengths, dict[str, Any]]:
    """Shorter limits, and all the settings that it takes to get them."""
    prompt = lengths.max_prompt
    response = lengths.max_response // divisor
    context = config.context_length // divisor
    settings: dict[str, Any]
    if config.agent.function:
        settings = {"agent.max_tokens": response}
        if response < config.context_length:
            prompt = response // 2
            settings |= {"context_length": response, "max_prompt_length": prompt}
            settings["generation.max_new_tokens"] = response - prompt
    elif generates:
        # Real prompts keep their length, and only the limit of synthetic prompts can shrink.
        is_synthetic = not config.data.path and prompt == config.max_prompt_length
        prompt = max(1, prompt // divisor) if is_synthetic else prompt
        settings = {
            "generation.max_new_tokens": response,
            "max_prompt_length": prompt if is_synthetic else config.max_prompt_length,
        }
    else:
        settings = {"context_length": context, "max_prompt_length": context // 2}
        prompt = context // 2
        response = context - context // 2
        if not config.data.synthetic:  # the rows that remain may be nearly all response
            prompt = 1
            response = context - 1
            settings["data.overlong"] = "drop"
        if config.tokens_per_iteration:
            settings["tokens_per_iteration"] = config.batch_size * context
    prompt_limit = settings.get("max_prompt_length", prompt)
    response_limit = response if generates else context - context // 2
    if config.lengths.mean_prompt and config.lengths.mean_prompt > prompt_limit:
        settings["lengths.mean_prompt"] = prompt_limit
    if config.lengths.mean_response and config.lengths.mean_response > response_limit:
        settings["lengths.mean_response"] = response_limit
    shorter = Lengths(
        min(lengths.mean_prompt, prompt), min(lengths.mean_response, response), prompt, response
    )
    return shorter, settings


def _shorter_lengths(workload: Workload, limit_bytes: float, config: Config) -> str | None:
    for divisor in (2**halvings for halvings in range(1, MOST_HALVINGS + 1)):
        lengths, settings = _shortened(workload.lengths, divisor, config, workload.graph.generates)
        has_room = min(lengths.max_prompt, lengths.max_response) > 0
        if has_room and _fitting_plan(replace(workload, lengths=lengths), limit_bytes):
            return " ".join(f"{key}={value}" for key, value in settings.items())
    return None


def _remedies(workload: Workload, limit_bytes: float, config: Config) -> Iterator[str]:
    cluster = config.cluster
    if config.plan.name != "search" and _fitting_plan(workload, limit_bytes):
        yield "plan=search"
        return
    # Local nodes would only share this machine.
    if (cluster.launcher == "slurm" or cluster.hardware) and (nodes := _fewest_nodes(workload, limit_bytes)):
        yield f"cluster.nodes={nodes}"
    if cluster.launcher == "slurm" and math.isfinite(workload.node_memory_bytes):
        whole_node = ((cluster.hardware and cluster.hardware.host_memory_gb) or math.inf) * GIB
        roomy = replace(workload, node_memory_bytes=whole_node)
        if whole_node > workload.node_memory_bytes and (estimate := _fitting_plan(roomy, limit_bytes)):
            yield f"cluster.execute.memory_gb={math.ceil(estimate.host_memory_bytes / GIB)}"
    if shorter := _shorter_lengths(workload, limit_bytes, config):
        yield shorter
    if workload.dtype_bytes > 2 and _fitting_plan(replace(workload, dtype_bytes=2), limit_bytes):
        yield "dtype=bfloat16"
    usable = cluster.usable_memory or MOST_USABLE
    if usable < MOST_USABLE and _fitting_plan(workload, limit_bytes * MOST_USABLE / usable):
        yield f"cluster.usable_memory={MOST_USABLE}"


@contextmanager
def with_remedies(workload: Workload, limit_bytes: float, config: Config) -> Iterator[None]:
    """Add the remedies to a `NoFit` that the block raises."""
    try:
        yield
    except NoFit as error:
        found = list(_remedies(workload, limit_bytes, config))
        searched = "" if config.plan.name == "search" or found == ["plan=search"] else "plan=search and "
        advice = (
            f"A plan fits with {searched}{'any one of: ' if len(found) > 1 else ''}{'; '.join(found)}"
            if found
            else "No single change that was tried makes it fit: more nodes or host memory, shorter lengths, "
            "or bfloat16. Combine several, or use smaller models"
        )
        raise NoFit(f"{error}. {advice}", error.shortfall_bytes) from None
