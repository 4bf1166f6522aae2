"""Reads a run's progress, its warnings and its row in a sweep's table from the run's folder."""

import itertools
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from real_hpc.core.errors import UserError
from real_hpc.core.files import last_records, read_json, read_lines
from real_hpc.core.periods import read_outline
from real_hpc.core.run_folder import RunFolder, runs_in
from real_hpc.core.stored import from_json
from real_hpc.planning.plans.document import Estimate
from real_hpc.supervision.state import read_failure, read_run_state

LOW_STATIC_MEMORY = 0.6
"""In the ReaL paper, more devices bring diminishing returns once static memory use is below this."""
LEAST_ADDED_GAIN = 0.5
"""Added devices pay off if each adds this share of what an earlier device gives."""


def iterations_done(folder: RunFolder) -> int:
    recent = last_records(folder.metrics)
    return recent[-1]["iteration"] if recent else 0


def read_estimate(folder: RunFolder) -> Estimate:
    """Reads only the estimate, so that a mistake in the calls of plan.json does not matter."""
    stored = read_json(folder.plan).get("estimate") if folder.plan.exists() else None
    return from_json(Estimate, stored or {}, folder.plan)


def progress_of(folder: RunFolder, *, is_running: bool = True) -> dict[str, Any]:
    """A run that is not running now will repeat the iterations after its last checkpoint."""
    recent = last_records(folder.metrics)[-10:]
    total = read_outline(folder).iterations
    done = recent[-1]["iteration"] if recent else 0
    if recent:
        seconds = statistics.median(from_json(float, line.get("seconds"), folder.metrics) for line in recent)
    else:
        seconds = read_estimate(folder).iteration_seconds or 0.0
    saved = folder.saved_iteration()
    kept = done if is_running or folder.finished.exists() else saved
    left = (total - kept) * seconds if total and seconds else None
    return {
        "iteration": done,
        "saved_iteration": saved,
        "iterations": total,
        "seconds_left": left,
        "last_metrics": recent[-1] if recent else None,
    }


def describe_outcome(folder: RunFolder) -> str:
    """How a finished run's main metric moved, and where its results are."""
    if not folder.model.exists():
        return f"See {folder.report.name} and {folder.samples.name} in the run's folder."
    places = f"See {folder.report.name} and {folder.model.name}/ in the run's folder."
    lines = list(read_lines(folder.metrics))
    for name in ("reward", "loss"):
        values = [line[name] for line in lines if line.get(name) is not None]
        if len(values) > 1:
            return f"The {name} went from {values[0]:.3g} to {values[-1]:.3g}. {places}"
    return places


def learning_warnings(folder: RunFolder) -> list[str]:
    """Why the run is not learning, as of its last iteration."""
    try:
        stored = read_json(folder.learning)
    except UserError:  # The job removes the file whenever all is well.
        return []
    return from_json(list[str], stored.get("warnings"), folder.learning)


def warnings_of(folder: RunFolder) -> list[str]:
    warnings = learning_warnings(folder)
    skipping = [
        line["iteration"]
        for line in read_lines(folder.metrics)
        if any(value for name, value in line.items() if name.endswith("skipped_updates"))
    ]
    if skipping:
        warnings.append(
            f"updates were skipped in {len(skipping)} of {iterations_done(folder)} iterations, "
            f"last in iteration {skipping[-1]}, because a gradient was not finite"
        )
    return warnings


def _sweep_row(label: str, folder: RunFolder) -> dict[str, Any]:
    estimate = read_estimate(folder)
    outline = read_outline(folder)
    recent = last_records(folder.metrics)
    row: dict[str, Any] = {"point": label, "devices": folder.read_config().cluster.world_size, "basis": None}
    if recent:
        start = max((each for each in outline.period_starts if each < recent[-1]["iteration"]), default=0)
        # A period's first iteration includes warm-up time.
        steady = [line for line in recent if line["iteration"] > start + 1] or recent[-1:]
        row |= {name: statistics.mean(line.get(name, 0) for line in steady) for name in ("seconds", "tokens")}
        row |= {"basis": "measured", "reward": recent[-1].get("reward"), "loss": recent[-1].get("loss")}
    elif estimate.iteration_seconds:
        row |= {"seconds": estimate.iteration_seconds, "tokens": estimate.tokens_per_iteration}
        row["basis"] = f"simulated, {estimate.profile_basis} profile"
    if "seconds" in row:
        row["tokens_per_second"] = row["tokens"] / row["seconds"]
        row["device_hours"] = row["devices"] * row["seconds"] / 3600
        if iterations := outline.iterations or estimate.iterations:
            row["hours"] = (iterations * row["seconds"] + estimate.all_evaluation_seconds) / 3600
    if estimate.static_share is not None:
        row["static_memory"] = estimate.static_share
    state = read_run_state(folder)
    failure = state.failure
    if state.is_cancelled and not state.is_finished:
        row["note"] = "cancelled"
    elif failure and failure.does_not_fit:
        short = f", by {failure.shortfall_bytes / 2**30:.3g} GiB" if failure.shortfall_bytes else ""
        row |= {"note": f"does not fit{short}", "advice": f"At {label}: {failure.cause}."}
    elif failure:
        row["note"] = "failed"
    return row


def _left_without_profile(folders: Iterable[RunFolder]) -> set[Path]:
    """The points of a sweep share a profile job, whose failure is recorded only in the first one's folder."""
    waiting = set()
    for folder in folders:
        failure = read_failure(folder.failure)
        if failure and failure.job_type == "profile" and folder.profile_tasks.exists():
            waiting |= {
                (folder.path / run).resolve() for run in read_json(folder.profile_tasks).get("runs", [])
            }
    return waiting


def sweep_rows(root: Path) -> list[dict[str, Any]]:
    folders = runs_in(root)
    unprofiled = _left_without_profile(folders.values())
    rows = []
    for label, folder in folders.items():
        rows.append(_sweep_row(label, folder))
        if folder.path.resolve() in unprofiled and not rows[-1]["basis"]:
            rows[-1].setdefault("note", "failed")
    return rows


def scaling_advice(rows: list[dict[str, Any]]) -> str | None:
    """Says where more devices stop paying off, if every point of the sweep has its own number of devices."""
    timed = sorted((row for row in rows if "seconds" in row), key=lambda row: row["devices"])
    if len(timed) < 2 or len({row["devices"] for row in timed}) < len(timed):
        return None
    advice = "More nodes still pay off at the largest size of this sweep."
    for smaller, larger in itertools.pairwise(timed):
        gain = larger["tokens_per_second"] / smaller["tokens_per_second"]
        cost = larger["devices"] / smaller["devices"]
        if gain - 1 < LEAST_ADDED_GAIN * (cost - 1):
            advice = (
                f"More nodes stop paying off after {smaller['point']}: "
                f"{cost:.3g}x the devices give {gain:.2f}x the throughput."
            )
            break
    # Offloading and sharding lower static memory too, so only a lasting fall is a sign.
    underused = list(
        itertools.takewhile(lambda row: row.get("static_memory", 1) < LOW_STATIC_MEMORY, timed[::-1])
    )
    if 0 < len(underused) < len(timed):
        advice += (
            f" From {underused[-1]['point']} on, static memory is under {LOW_STATIC_MEMORY:.0%}, "
            "the ReaL paper's sign of diminishing returns."
        )
    return advice
