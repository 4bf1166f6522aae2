"""Prints a plan or a sweep, for the terminal and for Slurm's logs."""

import itertools
import string
import textwrap
from pathlib import Path
from typing import Any

import rich.table
from rich import box
from rich.console import Console

from real_hpc.core.run_folder import runs_in
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.plans.kept_layouts import length_series
from real_hpc.planning.plans.steps import Step
from real_hpc.report import context_sweep
from real_hpc.report.progress import read_estimate, scaling_advice, sweep_rows
from real_hpc.report.tables import (
    Gains,
    Table,
    baseline_table,
    call_table,
    estimate_summary,
    format_number,
    gain_summary,
    gain_table,
    profile_note,
    rank_span,
    sweep_table,
)
from real_hpc.report.timeline import bars_of

TIMELINE_COLUMNS = 64
CONTEXT_SWEEP_COLUMNS = 100


def _console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    return console if console.is_terminal else Console(highlight=False, markup=False, emoji=False, width=160)


def _print_table(console: Console, table: Table) -> None:
    grid = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(table.header):
        grid.add_column(name, justify="right" if index else "left", no_wrap=index == 0, overflow="fold")
    for row in table.rows:
        grid.add_row(*row)
    console.print(grid)


def _letter_of(step: Step | None, letters: dict[str, str]) -> str:
    if step is None:
        return "."
    return letters[step.call] if step.kind == "call" else "~"


def _timeline_lines(document: PlanDocument) -> list[str]:
    plan = document.plan
    bars = bars_of(document.estimate.timeline or [], document.plan)
    letters = dict(zip(plan, itertools.cycle(string.ascii_uppercase)))
    total = max(bar.end for bar in bars)
    edges = sorted({edge for bar in bars for edge in (bar.ranks.start, bar.ranks.stop)})
    lines = []
    for start, stop in itertools.pairwise(edges):
        own = [bar for bar in bars if start in bar.ranks]
        moments = ((column + 0.5) * total / TIMELINE_COLUMNS for column in range(TIMELINE_COLUMNS))
        steps = (next((bar.step for bar in own if bar.start <= moment < bar.end), None) for moment in moments)
        cells = "".join(_letter_of(step, letters) for step in steps)
        lines.append(f"{rank_span(range(start, stop)):>10} {cells}")
    axis = f"{'ranks':>10} 0 s{f'{format_number(total)} s':>{TIMELINE_COLUMNS - 3}}"
    legend = "  ".join(f"{letter} {name}" for name, letter in letters.items()) + "  ~ transfer  . idle"
    return [axis, *lines, legend]


def print_plan(document: PlanDocument) -> None:
    console = _console()
    _print_table(console, call_table(document))
    if document.estimate.timeline:
        console.print(*_timeline_lines(document), sep="\n")
    if document.baselines:
        _print_table(console, baseline_table(document))
    console.print(*estimate_summary(document.estimate), sep="\n")


def print_gains(gains: Gains) -> None:
    console = _console()
    _print_table(console, gain_table(gains))
    # The overrides stay on one line, so that they can be pasted.
    console.print(*gain_summary(gains), sep="\n", soft_wrap=True)


def sweep_notes(root: Path, rows: list[dict[str, Any]]) -> list[str]:
    estimates = [
        read_estimate(folder)
        for folder, row in zip(runs_in(root).values(), rows)
        if row["basis"] not in (None, "measured")
    ]
    notes = dict.fromkeys(map(profile_note, estimates))
    return [note for note in (*(row.get("advice") for row in rows), scaling_advice(rows), *notes) if note]


def _narrowed(table: Table) -> Table:
    """Breaks each heading to the width of its column's cells, and puts each override on its own line."""
    rows = [[label.replace(" ", "\n"), *cells] for label, *cells in table.rows]
    widths = (max(map(len, column)) for column in zip(*table.rows))
    header = [textwrap.fill(name, width, break_long_words=False) for name, width in zip(table.header, widths)]
    return Table(header, rows)


def _print_context_sweep(console: Console, root: Path, rows: list[dict[str, Any]]) -> None:
    console.width = min(console.width, CONTEXT_SWEEP_COLUMNS)
    has_one_size = len({row["devices"] for row in rows}) == 1
    _print_table(console, _narrowed(sweep_table(rows, ("devices", "device_hours") if has_one_size else ())))
    tables = context_sweep.layout_tables(root)
    for others, table in tables.items():
        if others:
            console.print(f"With {others}:")
        _print_table(console, table)
    if tables:
        console.print(context_sweep.NOTE)


def print_sweep(root: Path) -> None:
    console = _console()
    rows = sweep_rows(root)
    if length_series(root):
        _print_context_sweep(console, root, rows)
    else:
        _print_table(console, sweep_table(rows))
    console.print(*sweep_notes(root, rows), sep="\n")
