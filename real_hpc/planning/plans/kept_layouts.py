"""kept_layouts.json: what a point of a context sweep gains over keeping the shortest length's layouts."""

import re
from pathlib import Path
from typing import Any

from msgspec import Struct

from real_hpc.core.run_folder import RunFolder, runs_in
from real_hpc.planning.plans.plan import Plan, plan_from_json

_LENGTH = re.compile(r"(?<!\S)\+*context_length=(\d+)(?!\S)")


class KeptLayouts(Struct):
    """A run may change its plan later, so this also has the plan that the search gave it."""

    calls: dict[str, dict[str, Any]]
    """As in plan.json."""
    seconds: float
    kept_seconds: float | None
    """The iteration's time on the shortest length's layouts, or None if it does not fit on them."""

    @property
    def plan(self) -> Plan:
        return plan_from_json(self.calls)


def length_series(root: Path) -> dict[str, dict[int, RunFolder]]:
    """A sweep's sets of points that differ only in their context, each from the shortest to the longest.

    A set's key is its points' other overrides.
    """
    series: dict[str, dict[int, RunFolder]] = {}
    for label, folder in runs_in(root).items():
        if found := _LENGTH.search(label):
            others = " ".join(_LENGTH.sub("", label).split())
            series.setdefault(others, {})[int(found[1])] = folder
    return {others: dict(sorted(points.items())) for others, points in series.items()}
