"""The report's learning curves. A legend is always outside its axes."""

import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from real_hpc.report.charts import as_svg, new_figure

MAX_POINTS = 400
FEWEST_SMOOTHED = 30
SMOOTHED_SHARE = 0.05
"""The share of a curve's points that its moving average spans."""
MAX_LINES = 10
MAX_REWARD_PANELS = 12
COLUMNS = 3
_LEGEND_LINE_INCHES = 0.17
_LABEL_CHARACTERS = 40
_PLOTTED = (
    *("kl", "loss", "grad_norm", "accuracy", "critic_loss", "critic_grad_norm"),
    *("entropy", "response_length", "longest_response"),
    *("truncated", "equal_rewards", "clipped", "logprob_gap", "importance_weight", "tokens_per_second"),
    *("token_age", "rounds", "dropped_groups", "reward_before_dropping", "retired_rows"),
    *("tools/calls", "tools/seconds", "tools/malformed", "tools/failed", "tools/timed_out"),
)
_COMPARED = ("reward", "loss", "accuracy", "entropy", "response_length")

Lines = list[dict[str, Any]]
Curve = np.ndarray
"""An array of two rows: the iterations, and the values at those iterations."""
Panels = dict[str, dict[str, Curve]]
"""Curves by their panel's title and their label."""


class History(NamedTuple):
    training: dict[str, Curve]
    held_out: dict[str, Curve]
    period_starts: list[int]


def history_of(metrics: Lines, evaluations: Lines, period_starts: list[int]) -> History:
    # A stored run may have its evaluations only in metrics.jsonl.
    by_iteration = {
        line["iteration"]: {
            name.removeprefix("eval_"): value for name, value in line.items() if name.startswith("eval_")
        }
        for line in metrics
    } | {line["iteration"]: line for line in evaluations}
    return History(
        _curves({line["iteration"]: line for line in metrics}), _curves(by_iteration), period_starts
    )


def _curves(lines: dict[int, dict[str, Any]]) -> dict[str, Curve]:
    points: dict[str, list[tuple[int, float]]] = {}
    for iteration, line in sorted(lines.items()):
        for name, value in line.items():
            if value is not None:
                points.setdefault(name, []).append((iteration, value))
    return {name: _downsampled(own) for name, own in points.items()}


def _downsampled(points: list[tuple[int, float]]) -> Curve:
    """Averages neighbouring points, so that a long run's chart stays small."""
    parts = np.array_split(np.array(points), min(len(points), MAX_POINTS))
    return np.array([part.mean(0) for part in parts]).T


def _matching(curves: dict[str, Curve], pattern: str) -> dict[str, Curve]:
    """The curves whose names match the pattern. Each is labelled by the text of the pattern's first group."""
    return {match[1]: curve for name, curve in curves.items() if (match := re.fullmatch(pattern, name))}


def run_chart(history: History) -> str:
    training, held_out, period_starts = history
    parts = list(_matching(training | held_out, "(reward/.+)"))[:MAX_REWARD_PANELS]
    splits = {"training": training, "held out": held_out}
    panels: Panels = {
        name: {label: curves[name] for label, curves in splits.items() if name in curves}
        for name in ("reward", *parts, *_PLOTTED)
    }
    for name in ("reward", "response_length", "prompts"):
        panels[f"{name} by source"] = _matching(training, f"data_source/(.+)/{name}")
    panels["expert_load"] = _matching(training, r"expert_load/(ep\d+)")
    panels["held-out pass rate"] = _matching(held_out, r"(pass@\d+)")
    panels["held-out reward by source"] = _matching(held_out, "data_source/(.+)/reward")
    panels["seconds"] = _matching(training, "(seconds)") | _matching(training, "seconds/(.+)")
    return as_svg(_draw(panels, lambda label: period_starts, own_legends=True))


def sweep_curves_chart(histories: dict[str, History]) -> str | None:
    panels: Panels = {}
    for name, (label, history) in itertools.product(_COMPARED, histories.items()):
        for title, curves in ((name, history.training), (f"held-out {name}", history.held_out)):
            if name in curves:
                panels.setdefault(title, {})[label] = curves[name]
    starts = {label: history.period_starts for label, history in histories.items()}
    return as_svg(_draw(panels, starts.__getitem__, own_legends=False)) if panels else None


def _draw(panels: Panels, period_starts: Callable[[str], list[int]], *, own_legends: bool) -> Figure:
    """Without `own_legends`, a label has one style in all panels, and the figure has one legend."""
    panels = {title: curves for title, curves in panels.items() if curves}
    rows = list(itertools.zip_longest(*[iter(panels)] * COLUMNS))
    shared = list(dict.fromkeys(label for curves in panels.values() for label in curves))
    legend_lines = sum(max(min(len(panels.get(title, ())), MAX_LINES) for title in row) for row in rows)
    figure = new_figure(
        2.1 * len(rows) + _LEGEND_LINE_INCHES * (legend_lines if own_legends else len(shared))
    )
    handles: dict[str, Artist] = {}
    for number, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(len(rows), COLUMNS, number, xlabel="iteration")
        labels = list(curves)[:MAX_LINES] if own_legends else shared
        left_out = f" (first {MAX_LINES})" if len(labels) < len(curves) else ""
        axes.set_title(_shortened(title) + left_out, loc="left")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        own = {
            label: _plot(axes, curves[label], index, period_starts(label))
            for index, label in enumerate(labels)
            if label in curves
        }
        for iteration in {each for label in own for each in period_starts(label)}:
            axes.axvline(iteration + 0.5, color="#999", linestyle=":")
        handles |= own
        if own_legends and labels not in (["training"], ["seconds"]):
            names = list(map(_shortened, own))
            axes.legend(list(own.values()), names, loc="upper left", bbox_to_anchor=(0, -0.3), frameon=False)
    if not own_legends:
        figure.legend(list(handles.values()), list(handles), loc="outside lower left", frameon=False)
    return figure


def _plot(axes: Axes, curve: Curve, index: int, period_starts: list[int]) -> Artist:
    colours = matplotlib.colormaps["tab10"]
    dashes = ("-", "--", ":", "-.")
    style: dict[str, Any] = {"color": colours(index % 10), "linestyle": dashes[index // 10 % len(dashes)]}
    iterations, values = curve
    if len(values) < FEWEST_SMOOTHED:
        return axes.plot(iterations, values, marker=".", **style)[0]
    axes.plot(iterations, values, alpha=0.25, linewidth=1, **style)
    reach = max(2, round(SMOOTHED_SHARE * len(values) / 2))
    # An average across a change of settings would show its effect before the change.
    periods = np.split(values, np.searchsorted(iterations, period_starts, side="right"))
    averages = np.concatenate([smoothed(part, reach) for part in periods if len(part)])
    return axes.plot(iterations, averages, **style)[0]


def smoothed(values: np.ndarray, reach: int) -> np.ndarray:
    """The mean of each value and of `reach` values on either side, so that it does not lag."""
    return np.array([values[max(0, at - reach) : at + reach + 1].mean() for at in range(len(values))])


def _shortened(text: str) -> str:
    return text if len(text) <= _LABEL_CHARACTERS else f"…{text[1 - _LABEL_CHARACTERS :]}"
