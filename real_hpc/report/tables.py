"""The tables and sentences that the terminal and the HTML report share, as plain text."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.document import CallEstimate, Estimate, PlanDocument
from real_hpc.planning.plans.kept_layouts import KeptLayouts

GIB = 2**30
SHOWN_ITERATIONS = 100
"""The number of iterations that is priced if neither `iterations` nor the data gives the run's length."""


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


class Gain(NamedTuple):
    """A job's seconds per iteration without and with one setting. They are infinite if no plan fits."""

    setting: str
    is_on: bool
    without_seconds: float
    with_seconds: float


class Gains(NamedTuple):
    rows: list[Gain]
    overrides: str
    """What to add to the command for the fastest settings. It is empty if the job has them already."""
    own_seconds: float
    fastest_seconds: float
    notes: list[str]


def format_number(value: float | None, form: str = ".3g", unit: float = 1) -> str:
    if value is None:
        return "-"
    value /= unit
    return f"{value:,.0f}" if form == ".3g" and abs(value) >= 1000 else format(value, form)


def rank_span(ranks: range) -> str:
    return f"{ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else str(ranks[0])


def describe_layout(layout: Layout) -> str:
    """How a layout divides its ranks, such as `dp=4 tp=2 zero3`. An axis of one rank is left out."""
    degrees = layout.degrees | {"ep": layout.ep}
    parts = [f"{axis}={degree}" for axis, degree in degrees.items() if degree > 1]
    return " ".join(parts + ["zero3"] * layout.zero3) or "dp=1"


def call_table(document: PlanDocument) -> Table:
    layouts = [call.layout for call in document.plan.values()]
    used = [axis for axis in ("cp", "ep") if any(getattr(layout, axis) > 1 for layout in layouts)]
    axes = ["dp", "tp", "pp", *used]
    rows = []
    for name, call in document.plan.items():
        layout = call.layout
        own = document.estimate.calls.get(name, CallEstimate())
        options = ["zero3"] if layout.zero3 else []
        options += [option for option in ("recompute", "offload") if getattr(call, option)]
        options += ["whole groups"] if call.keep_groups else []
        options += [f"{call.cache_tokens:,} cached tokens"] if call.cache_tokens else []
        options += [] if call.kept_tokens is None else [f"{call.kept_tokens:,} kept on the host"]
        options += [f"{call.micro_batch_tokens:,} tokens"] if call.micro_batch_tokens else []
        counts = [str(getattr(layout, axis)) for axis in axes] + [str(call.micro_batches)]
        figures = format_number(own.seconds), format_number(own.peak_memory_bytes or None, unit=GIB)
        rows.append([name, rank_span(layout.ranks), *counts, ", ".join(options), *figures])
    return Table(["call", "ranks", *axes, "micro", "options", "seconds", "GiB"], rows)


def baseline_table(document: PlanDocument) -> Table:
    own = document.estimate.iteration_seconds
    rows = []
    for name, baseline in document.baselines.items():
        seconds = baseline.iteration_seconds
        time = [format_number(seconds), f"{seconds / own:.2f}x"] if seconds and own else ["does not fit", "-"]
        rows.append([name, *time, format_number(baseline.peak_memory_bytes, unit=GIB)])
    return Table(["baseline placement", "seconds", "over this plan's", "GiB"], rows)


def gain_table(gains: Gains) -> Table:
    rows = []
    for gain in gains.rows:
        times = gain.without_seconds, gain.with_seconds
        cells = [format_number(seconds) if math.isfinite(seconds) else "no fit" for seconds in times]
        ratio = f"{gain.without_seconds / gain.with_seconds:.2f}x" if math.isfinite(max(times)) else "-"
        rows.append([gain.setting, "on" if gain.is_on else "off", *cells, ratio])
    return Table(["setting, simulated one at a time", "now", "s without", "s with", "gain"], rows)


def gain_summary(gains: Gains) -> list[str]:
    sentences = ["FP8, the engine and rollout.* change results, so the search never sets them."]
    if gains.overrides:
        seconds = gains.fastest_seconds
        outcome = f"{format_number(seconds)} s, {gains.own_seconds / seconds:.2f}x this plan's speed"
        sentences += [f"For the fastest settings (simulated: {outcome}), add:", f"  {gains.overrides}"]
    else:
        sentences.append("No other settings are simulated to be faster than this job's own.")
    return [*sentences, *gains.notes]


def estimate_summary(estimate: Estimate) -> list[str]:
    sentences = []
    if lengths := estimate.lengths:
        sentences.append(
            f"Assumed: prompts of {lengths.mean_prompt:,.0f} tokens on average "
            f"({lengths.max_prompt:,} at most), responses of {lengths.mean_response:,.0f} "
            f"({lengths.max_response:,} at most), "
            f"and {estimate.tokens_per_iteration:,.0f} tokens per iteration."
        )
    if tools := estimate.tools:
        sentences.append(
            f"Assumed per response: {tools.turns:.2g} turns with tools, which add {tools.tokens:,.0f} tokens "
            f"and {format_number(tools.seconds)} s (plan.tool_*, or lengths.from_run)."
        )
    if estimate.dropped_share is not None:
        sentences.append(
            f"Assumed: {estimate.dropped_share:.0%} of the groups are dropped (plan.dropped_share)."
        )
    if estimate.equal_share is not None:
        sentences.append(
            f"Assumed: {estimate.equal_share:.0%} of the groups have equal rewards, "
            "and training skips them (plan.equal_share)."
        )
    if estimate.expert_skew is not None:
        sentences.append(
            f"Assumed: the experts' loads deviate by {estimate.expert_skew:.0%} of their mean "
            "(plan.expert_skew)."
        )
    if drafts := estimate.drafts:
        size = f"{drafts.parameters / 1e9:.2g}B parameters"
        drafter = "the drafter" if drafts.is_named else f"a drafter like EAGLE-3 (one layer, {size})"
        sentences.append(
            f"Assumed: {drafter} drafts {drafts.draft_tokens} tokens, "
            f"and a decode step gives {drafts.accepted_tokens:.3g} (plan.accepted_tokens)."
        )
    if seconds := estimate.iteration_seconds:
        tokens = estimate.tokens_per_iteration
        least_seconds = estimate.lower_bound_seconds
        rate = f", {tokens / seconds:,.0f} tokens/s" if tokens else ""
        bound = f" No plan is simulated to beat {format_number(least_seconds)} s." if least_seconds else ""
        sentences.append(f"Simulated: {format_number(seconds)} s per iteration{rate}.{bound}")
        # Only a GPU needs memory for a context and for NCCL.
        device = "GPU" if estimate.connection_bytes else "device"
        hours = ((estimate.iterations or SHOWN_ITERATIONS) * seconds + estimate.all_evaluation_seconds) / 3600
        if estimate.evaluation_seconds:
            sentences.append(f"An evaluation adds {format_number(estimate.evaluation_seconds)} s.")
        evaluations = f"with {estimate.evaluations:,} evaluations and " if estimate.evaluations else ""
        span = (
            f"The whole run of {estimate.iterations:,}"
            if estimate.iterations
            else f"Every {SHOWN_ITERATIONS}"
        )
        sentences.append(
            f"{span} iterations: {format_number(hours)} hours and {format_number(hours * estimate.devices)} "
            f"{device}-hours, {evaluations}without start-up and saves."
        )
        if max((step.end for step in estimate.timeline or []), default=0) > 1.02 * seconds:
            sentences.append("The timeline is longer, because an iteration starts before the last has ended.")
    if peak := estimate.peak_memory_bytes:
        limit = estimate.memory_limit_bytes
        usable = f" of {limit / GIB:.3g} GiB usable" if limit else ""
        sentences.append(f"Estimated peak memory: {peak / GIB:.3g} GiB{usable}.")
    if host := estimate.host_memory_bytes:
        sentences.append(f"Estimated host memory: {format_number(host, unit=GIB)} GiB on the fullest node.")
    return [*sentences, profile_note(estimate)] if estimate.profile_basis else sentences


def profile_note(estimate: Estimate) -> str:
    device = estimate.device_name
    if estimate.profile_basis == "measured":
        return f"Times come from a measured profile of {device}."
    return (
        f"Times come from an analytic profile of {device}, which counts our kernels but is calibrated on "
        "other engines' published runs, not on ours."
    )


def layout_table(points: dict[int, KeptLayouts]) -> Table:
    """Each call's layout at each context length."""
    rows = []
    before = next(iter(points.values())).plan
    for length, point in points.items():
        kept = point.kept_seconds
        gain = [format_number(kept), f"{kept / point.seconds:.2f}x"] if kept else ["no fit", "-"]
        first = [f"{length:,}", format_number(point.seconds), *gain]
        for name, call in point.plan.items():
            words = ["*"] * (call.layout != before[name].layout) + [describe_layout(call.layout)]
            words += ["recompute"] * call.recompute
            rows.append([first[0], name, rank_span(call.layout.ranks), " ".join(words), *first[1:]])
            first = [""] * len(first)
        before = point.plan
    return Table(["context", "call", "ranks", "layout", "iteration", "kept", "gain"], rows)


def sweep_table(rows: list[dict[str, Any]], left_out: Collection[str] = ()) -> Table:
    columns = {
        "devices": ("devices", ".0f"),
        "tokens": ("tokens per iteration", ",.0f"),
        "seconds": ("seconds", ".3g"),
        "tokens_per_second": ("tokens/s", ",.0f"),
        "device_hours": ("device-hours per iteration", ".3g"),
        "hours": ("hours in all", ".3g"),
        "static_memory": ("static memory", ".0%"),
        "reward": ("reward", ".3g"),
        "loss": ("loss", ".3g"),
    }
    shown = [key for key in columns if key not in left_out and any(row.get(key) is not None for row in rows)]
    cells = []
    for row in rows:
        figures = [format_number(row.get(key), columns[key][1]) for key in shown]
        basis = (row["basis"] or "waiting").partition(",")[0]
        cells.append([row["point"], *figures, row.get("note") or basis])
    return Table(["point", *(columns[key][0] for key in shown), "figures"], cells)
