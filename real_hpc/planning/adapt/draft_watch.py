"""Warns once if a run's drafts cost more than they gain. It watches under any plan, and changes none."""

import dataclasses
import functools
import math
from typing import Any

from real_hpc.core.config import HardwareConfig
from real_hpc.core.errors import warn
from real_hpc.experiment import Experiment
from real_hpc.planning.adapt.replanning import Findings
from real_hpc.planning.estimate.calls import analytic_profile
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.estimate.simulator import priced_call
from real_hpc.planning.plans.measured import accepted_tokens_of
from real_hpc.planning.plans.plan import Plan
from real_hpc.planning.plans.tool_load import whole_length
from real_hpc.planning.plans.workload import Workload
from real_hpc.planning.profiling.cache import cached_profile

# Two times on one device are compared, so its arithmetic per byte matters more than its speed.
_TYPICAL_HARDWARE = {
    "cuda": HardwareConfig("a typical GPU", 1000, 3000, 400, 50),
    "cpu": HardwareConfig("a typical CPU", 1, 10, 5, 1),
}


class DraftWatch:
    def __init__(self, experiment: Experiment, plan: Plan) -> None:
        self._experiment = experiment
        self._plan = plan
        self._is_watching = experiment.workload.drafts is not None

    def observe(self, metrics: dict[str, Any]) -> None:
        """Every iteration is checked, because a drafter falls behind as the actor learns."""
        accepted = accepted_tokens_of([metrics])
        if not (self._is_watching and accepted):
            return
        findings = Findings(mean_response=whole_length(metrics) or None, accepted_tokens=accepted)
        workload = findings.applied_to(self._experiment).workload
        slowdown = self._seconds(workload) / self._seconds(dataclasses.replace(workload, drafts=None))
        if slowdown > 1:
            self._is_watching = False
            warn(
                f"drafts cost more than they gain: a decode step gives {accepted:.2f} tokens, so generation "
                f"is simulated to take {slowdown:.2f} times as long as without them. Resume with "
                "generation.drafter=null, with fewer generation.draft_tokens, or with a better drafter"
            )

    def _seconds(self, workload: Workload) -> float:
        generating = filter(workload.uses_vllm, self._plan)
        return sum(
            float(priced_call(workload, self._profile, name, self._plan[name])[0].seconds)
            for name in generating
        )

    @functools.cached_property
    def _profile(self) -> Profile:
        """A plan that was given needs no measured profile, so there may be none."""
        experiment = self._experiment
        cluster = experiment.config.cluster
        workload = experiment.workload
        measured = cached_profile(experiment)
        calls = workload.graph.calls
        needed = {
            (calls[name].model, self._plan[name].layout.tp) for name in filter(workload.uses_vllm, calls)
        }
        if measured and needed <= measured.models.keys():
            return measured
        # A given plan may have a tp that spans nodes. It is priced as if one node held it.
        node_size = math.lcm(workload.node_size, *(tp for _, tp in needed))
        hardware = cluster.hardware or _TYPICAL_HARDWARE[cluster.device]
        return analytic_profile(dataclasses.replace(workload, node_size=node_size), hardware, 0)
