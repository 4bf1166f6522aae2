"""report.html: one file that opens offline, for a run, a plan or a sweep."""

import json
import traceback
from pathlib import Path
from typing import Any

import jinja2

from real_hpc.core.errors import warn
from real_hpc.core.files import read_lines, write_atomically
from real_hpc.core.periods import read_outline
from real_hpc.core.run_folder import RunFolder, runs_in, sweep_file
from real_hpc.planning.plans.changes import read_changes
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.report import charts, context_sweep
from real_hpc.report.curves import History, history_of, run_chart, sweep_curves_chart
from real_hpc.report.progress import sweep_rows, warnings_of
from real_hpc.report.samples import sample_browser
from real_hpc.report.secrets import hide, secrets_of_run
from real_hpc.report.tables import baseline_table, call_table, estimate_summary, sweep_table
from real_hpc.report.terminal import print_sweep, sweep_notes
from real_hpc.report.timeline import TRACED_ITERATIONS, bars_of, measured_iterations, trace_events
from real_hpc.supervision.restarts import read_restarts
from real_hpc.supervision.state import read_run_state


def _render(path: Path, **values: Any) -> Path:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("real_hpc.report", "."), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("report.html.j2").render(values)
    write_atomically(path, page.encode(errors="replace").decode())
    return path


def _plan_sections(folder: RunFolder, devices: int, metrics: list[dict[str, Any]]) -> dict[str, Any]:
    document = PlanDocument.read(folder.plan)
    plan = document.plan
    estimate = document.estimate
    colours = charts.call_colours(list(document.plan))
    sections: dict[str, Any] = {"plan_summary": estimate_summary(estimate)}
    sections |= {"calls": call_table(document), "baselines": baseline_table(document)}
    timelines = {"Estimated (simulated)": bars_of(estimate.timeline, plan)} if estimate.timeline else {}
    if measured := measured_iterations(folder, TRACED_ITERATIONS):
        timelines[f"Measured, iteration {max(measured)}"] = bars_of(measured[max(measured)], plan)
        write_atomically(folder.trace, json.dumps(trace_events(measured, plan)))
    if timelines:
        sections["timeline"] = charts.timeline_chart(timelines, devices, colours)
    if document.graph:
        sections["graph"] = charts.graph_chart(document.graph, colours)
    if estimate.memory:
        peak = metrics[-1].get("peak_memory_bytes") if metrics else None
        sections["memory"] = charts.memory_chart(estimate.memory, estimate.memory_limit_bytes, peak)
    return sections


def _history(folder: RunFolder) -> History:
    starts = read_outline(folder).period_starts
    return history_of(list(read_lines(folder.metrics)), list(read_lines(folder.evaluations)), starts)


def _write_run_report(folder: RunFolder) -> Path:
    config = folder.read_config()
    metrics = list(read_lines(folder.metrics))
    cluster = config.cluster
    outline = read_outline(folder)
    scorers = [
        config.reward.path,
        *(config.reward.function or []),
        config.tools.environment,
        config.agent.function,
    ]
    rewards = [Path(each).name for each in scorers if each]
    facts = [
        config.algorithm.name,
        config.actor.path,
        f"reward from {', '.join(rewards)}" if rewards and metrics and "reward" in metrics[-1] else None,
        f"{cluster.nodes} × {cluster.node_size} {cluster.device} ranks",
        config.dtype,
        f"batch {config.batch_size}",
        f"context {config.context_length}",
        f"iteration {len(metrics)} of {outline.iterations}" if outline.iterations else None,
    ]
    failure = read_run_state(folder).failure
    errors = {
        "failure": failure.cause if failure else None,
        "restarts": list(map(str, read_restarts(folder))),
        "warnings": warnings_of(folder),
    }
    return _render(
        folder.report,
        title=folder.path.name,
        facts=[fact for fact in facts if fact],
        curves=run_chart(_history(folder)) if metrics else None,
        periods=outline.periods,
        plan_changes=read_changes(folder.plan_changes),
        browser=sample_browser(folder.samples, secrets_of_run(folder)),
        **hide(errors, secrets_of_run(folder, suspect_all=True)),  # An error may quote any setting.
        on_cpu=cluster.device == "cpu",
        **(_plan_sections(folder, cluster.world_size, metrics) if folder.plan.exists() else {}),
    )


def _write_sweep_report(root: Path) -> Path:
    rows = sweep_rows(root)
    links = {
        label: f"{run.path.name}/{run.report.name}"
        for label, run in runs_in(root).items()
        if run.report.exists()
    }
    return _render(
        RunFolder(root).report,
        title=root.name,
        facts=[f"a sweep of {len(rows)} points"],
        links=links,
        summary=sweep_notes(root, rows),
        sweep=sweep_table(rows),
        layouts=context_sweep.layout_tables(root),
        layouts_note=context_sweep.NOTE,
        throughput=charts.sweep_chart(rows),
        curves=sweep_curves_chart({label: _history(run) for label, run in runs_in(root).items()}),
    )


def write_reports(path: Path) -> Path:
    """Writes the report of a run, or those of a sweep and all its points. Returns the top report's path."""
    reports = [_write_run_report(folder) for folder in runs_in(path).values()]
    return _write_sweep_report(path) if sweep_file(path).exists() else reports[0]


def write_reports_after_job(folder: RunFolder) -> None:
    """The model is already saved, so an error in a chart must not fail the job."""
    try:
        _write_run_report(folder)
        if sweep_file(folder.path.parent).exists():
            _write_sweep_report(folder.path.parent)
            print_sweep(folder.path.parent)
    except Exception:
        warn(f"the report could not be written:\n{traceback.format_exc()}")
