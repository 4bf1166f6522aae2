"""Compiles a plan to the steps of one iteration. The simulator prices these, and the master sends these.

Every worker takes its own steps in this one order, so overlapping meshes cannot deadlock.
"""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from real_hpc.plans.plan import Plan
from real_hpc.plans.workload import Workload
from real_hpc.shapes import ExternalModel
from real_hpc.sharding import Layout

StepKind = Literal["call", "data", "reallocate", "onload", "offload", "save"]


@dataclass(frozen=True)
class Step:
    kind: StepKind
    call: str
    """The call that the step runs or feeds. For onload, offload and save, the model's home call."""
    source: str | None = None
    """The call on whose layout the data or the parameters are."""

    def layouts(self, plan: Plan) -> list[Layout]:
        return [plan[name].layout for name in (self.call, self.source) if name is not None]

    def record(self, plan: Plan, start: float, end: float) -> dict[str, Any]:
        """The step as a timeline stores it. It names its ranks, because a resumed run may change plan."""
        meshes = [[layout.first_rank, layout.size] for layout in self.layouts(plan)]
        return dataclasses.asdict(self) | {"meshes": meshes, "start": start, "end": end}

    @property
    def label(self) -> str:
        if self.kind == "call":
            return self.call
        return f"{self.kind} {self.source} to {self.call}" if self.source else f"{self.kind} {self.call}"


def offloaded_models(workload: Workload, plan: Plan) -> set[str]:
    return {workload.graph.calls[name].model for name, call in plan.items() if call.offload}


def needs_reallocation(workload: Workload, plan: Plan, name: str) -> bool:
    """An external reward has no shards to move, and is loaded wherever a call needs it."""
    home = workload.graph.homes[workload.graph.calls[name].model]
    return plan[name].layout != plan[home].layout and not isinstance(workload.shape_of(name), ExternalModel)


def compile_steps(workload: Workload, plan: Plan, only: Collection[str] | None = None) -> list[Step]:
    """Steps level by level of the graph, for all calls or `only` some.

    A level's transfers come before its calls: a transfer needs both meshes, and would otherwise
    make one call wait for another. Larger meshes go first, so that smaller ones then run side by side.
    """
    graph, offloaded = workload.graph, offloaded_models(workload, plan)
    steps: list[Step] = []
    for level in graph.levels:
        calls: list[Step] = []
        for name in sorted(level, key=lambda name: -plan[name].layout.size):
            if only is not None and name not in only:
                continue
            model = graph.calls[name].model
            home, call = graph.homes[model], Step("call", name)
            frozen = model not in graph.trainers
            if needs_reallocation(workload, plan, name):
                steps += _with_onload(Step("reallocate", name, home), home, model in offloaded and frozen)
                calls.append(call)
            else:
                at_home = plan[name].layout == plan[home].layout
                calls += _with_onload(call, home, model in offloaded and at_home and (frozen or name == home))
            parents = graph.parents[name]
            steps += [
                Step("data", name, parent) for parent in parents if plan[parent].layout != plan[name].layout
            ]
        steps += calls
    return steps


def save_steps(workload: Workload, plan: Plan) -> list[Step]:
    """Steps that write a checkpoint. Each follows its model's update on the same ranks."""
    offloaded = offloaded_models(workload, plan)
    trainers = workload.graph.trainers.items()
    return [
        step
        for model, home in trainers
        for step in _with_onload(Step("save", home), home, model in offloaded)
    ]


def _with_onload(step: Step, home: str, needed: bool) -> list[Step]:
    return [Step("onload", home), step, Step("offload", home)] if needed else [step]
