"""Opens every connection that a plan will use, while device memory is still empty.

NCCL allocates a communicator at a group's first collective, and a link at a pair's first send.
In mid-iteration there may be no room for either.
"""

import torch
import torch.distributed as dist

from real_hpc.backend.collectives import open_links
from real_hpc.experiment import Experiment
from real_hpc.plans.plan import Plan
from real_hpc.plans.steps import compile_steps
from real_hpc.runtime.hosted import HostedModel
from real_hpc.transfer.data import row_routes


def open_connections(
    experiment: Experiment, plan: Plan, models: dict[str, HostedModel], device: torch.device
) -> None:
    """All ranks call this together, and go through the steps in their one order."""
    workload, rank = experiment.workload, dist.get_rank()
    for step in compile_steps(workload, plan):
        call, layouts = workload.graph.calls[step.call], step.layouts(plan)
        model = models[call.model]
        if not any(rank in layout.ranks for layout in layouts):
            continue
        if step.kind == "call":
            tied = call.kind == "train" and getattr(workload.shape_of(call.name), "tied", False)
            model.groups[layouts[0]].open(device, call.kind, tied=tied)
        elif step.kind == "reallocate":
            open_links(model.parameter_routes(layouts[0]), None, device)
        elif step.kind == "data":
            for size in experiment.batch_sizes():
                routes = row_routes(layouts[1], layouts[0], size, workload.node_size, rank)
                open_links([(sender, receiver) for sender, receiver, _ in routes], None, device)
