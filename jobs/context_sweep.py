"""Prices each point of a context sweep on the layouts of the sweep's shortest length."""

import math
from collections.abc import Callable
from pathlib import Path

from real_hpc.core.errors import UserError, warn
from real_hpc.core.run_folder import RunFolder, sweep_file
from real_hpc.core.stored import write_record
from real_hpc.experiment import Experiment
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.plans.kept_layouts import KeptLayouts, length_series
from real_hpc.planning.plans.plan import plan_to_json
from real_hpc.planning.search.baselines import best_on_layouts
from real_hpc.planning.search.space import layout_space

ProfileOf = Callable[[Experiment], Profile]


def compare_lengths(root: Path, profile_of: ProfileOf) -> None:
    """Compares the points that have a plan by now. Each search calls this, so the last one misses none."""
    if not sweep_file(root).exists():
        return
    for points in length_series(root).values():
        shortest = next(iter(points.values()))
        for folder in points.values():
            if shortest.plan.exists() and folder.plan.exists() and not folder.kept_layouts.exists():
                try:
                    _compare(folder, shortest, profile_of)
                except UserError as error:  # another point's fault must not stop this one
                    warn(f"{folder.path.name} could not be compared with the shortest length: {error}")


def _compare(folder: RunFolder, shortest: RunFolder, profile_of: ProfileOf) -> None:
    document = PlanDocument.read(folder.plan)
    seconds = document.estimate.iteration_seconds
    if not (seconds and document.baselines):  # a plan that was given does not follow the length
        return
    layouts = {name: call.layout for name, call in document.plan.items()}
    kept = {name: call.layout for name, call in PlanDocument.read(shortest.plan).plan.items()}
    kept_seconds = seconds
    if kept != layouts:
        experiment = Experiment.load(folder)
        profile = profile_of(experiment)
        limit_bytes = experiment.memory_limit_bytes(profile)
        assert limit_bytes is not None
        _, kept_seconds = best_on_layouts(layout_space(experiment.workload, profile, limit_bytes, kept), kept)
    fitting_seconds = kept_seconds if math.isfinite(kept_seconds) else None
    write_record(folder.kept_layouts, KeptLayouts(plan_to_json(document.plan), seconds, fitting_seconds))
