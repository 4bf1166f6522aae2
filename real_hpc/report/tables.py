"""The tables and sentences that the terminal and the HTML report share, as plain text."""

from typing import Any, NamedTuple

from real_hpc.plans.plan import plan_from_json

GIB = 2**30


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def _number(value: float | None, form: str = ".3g", unit: float = 1) -> str:
    if value is None:
        return "-"
    return (
        f"{value / unit:,.0f}" if form == ".3g" and abs(value / unit) >= 1000 else format(value / unit, form)
    )


def rank_span(ranks: range) -> str:
    return f"{ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else str(ranks[0])


def call_table(document: dict[str, Any]) -> Table:
    figures = (document.get("estimate") or {}).get("calls", {})
    rows = []
    for name, call in plan_from_json(document["calls"]).items():
        ranks, own = call.layout.ranks, figures.get(name, {})
        layout = [rank_span(ranks), *map(str, (call.dp, call.tp, call.pp, call.micro_batches))]
        options = ", ".join(option for option in ("recompute", "offload") if getattr(call, option))
        if call.cache_tokens:
            options = ", ".join(filter(None, [options, f"{call.cache_tokens:,} cached tokens"]))
        rows.append(
            [
                name,
                *layout,
                options,
                _number(own.get("seconds")),
                _number(own.get("peak_memory_bytes"), unit=GIB),
            ]
        )
    return Table(["call", "ranks", "dp", "tp", "pp", "micro", "options", "seconds", "GiB"], rows)


def baseline_table(document: dict[str, Any]) -> Table:
    own, rows = (document.get("estimate") or {}).get("iteration_seconds"), []
    for name, baseline in (document.get("baselines") or {}).items():
        seconds = baseline.get("iteration_seconds")
        time = [_number(seconds), f"{seconds / own:.2f}x"] if seconds and own else ["does not fit", "-"]
        rows.append([name, *time, _number(baseline.get("peak_memory_bytes"), unit=GIB)])
    return Table(["baseline placement", "seconds", "of this plan's time", "GiB"], rows)


def estimate_summary(document: dict[str, Any]) -> list[str]:
    estimate = document.get("estimate") or {}
    sentences = []
    if seconds := estimate.get("iteration_seconds"):
        rate = (
            f", {estimate['tokens_per_iteration'] / seconds:,.0f} tokens/s"
            if "tokens_per_iteration" in estimate
            else ""
        )
        bound = f" No plan can beat {_number(low)} s." if (low := estimate.get("lower_bound_seconds")) else ""
        sentences.append(f"Simulated: {_number(seconds)} s an iteration{rate}.{bound}")
        span = max((step["end"] for step in estimate.get("timeline", [])), default=0)
        if span > 1.02 * seconds:
            sentences.append("The timeline is longer, because an iteration starts before the last has ended.")
    if peak := estimate.get("peak_memory_bytes"):
        limit = estimate.get("memory_limit_bytes")
        sentences.append(
            f"Estimated peak memory: {peak / GIB:.3g} GiB"
            + (f" of {limit / GIB:.3g} GiB usable." if limit else ".")
        )
    if host := estimate.get("host_memory_bytes"):
        sentences.append(f"Estimated host memory: {_number(host, unit=GIB)} GiB on the fullest node.")
    if "profile" in estimate:
        sentences.append(profile_note(estimate["profile"], estimate["device"]))
    return sentences


def profile_note(basis: str, device: str) -> str:
    if basis == "measured":
        return f"Times rest on a measured profile of {device}."
    return (
        f"Times rest on an analytic profile of {device}, which counts our kernels but is calibrated on "
        "other engines' published runs, not on ours."
    )


def sweep_table(rows: list[dict[str, Any]]) -> Table:
    columns = {
        "devices": ("devices", "d"),
        "tokens": ("tokens an iteration", ",.0f"),
        "seconds": ("seconds", ".3g"),
        "tokens_per_second": ("tokens/s", ",.0f"),
        "device_hours": ("device-hours an iteration", ".3g"),
        "static_memory": ("static memory", ".0%"),
        "reward": ("reward", ".3g"),
        "loss": ("loss", ".3g"),
    }
    shown = [key for key in columns if any(row.get(key) is not None for row in rows)]
    cells = [
        [
            row["point"],
            *(str(row[key]) if key == "devices" else _number(row.get(key), columns[key][1]) for key in shown),
            row.get("note") or (row["basis"] or "waiting").partition(",")[0],
        ]
        for row in rows
    ]
    return Table(["point", *(columns[key][0] for key in shown), "figures"], cells)
