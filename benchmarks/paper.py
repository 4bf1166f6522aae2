"""The ReaL paper's experiments, simulated on an analytic H100 profile. Nothing here is measured.

python -m benchmarks.paper

The critic and the reward have 8B, there are 8 minibatches, and the built-in engine generates. Baselines run
on our engine with their best layouts, so they carry none of those systems' own overheads. Static memory does
not fall steadily with more GPUs, because the search replicates, shards or offloads as room allows.
"""

import functools
import statistics
from typing import Any

import numpy as np

from benchmarks.common import known, paper_setting, print_table
from real_hpc.core.config import PlanConfig
from real_hpc.planning.estimate.simulator import simulate
from real_hpc.planning.plans.document import Baseline, PlanDocument
from real_hpc.planning.search.baselines import RULES
from real_hpc.planning.search.feasibility import NoFit
from real_hpc.planning.search.planner import make_plan

WEAK_SCALING = (("8b", 16), ("13b", 32), ("34b", 64), ("70b", 128))


@functools.cache
def planned(actor: str, gpus: int, *overrides: str, name: str = "search") -> PlanDocument:
    return make_plan(PlanConfig(name, seconds=5), *paper_setting(actor, gpus, *overrides))


def speed_up(document: PlanDocument, baseline: str) -> float | str:
    seconds = document.baselines.get(baseline, Baseline()).iteration_seconds
    return seconds / known(document.estimate.iteration_seconds) if seconds else "no fit"


def compare(title: str, documents: dict[str, PlanDocument]) -> None:
    names = ("heuristic", *RULES)
    rows: list[list[Any]] = [
        [label, each.estimate.iteration_seconds, *(speed_up(each, name) for name in names)]
        for label, each in documents.items()
    ]
    print(
        f"{title}: simulated speed-up over each baseline; "
        f"{statistics.mean(row[2] for row in rows) - 1:.0%} over the heuristic on average\n"
    )
    print_table(["setting", "searched, s", *names], rows)


def strong_scaling() -> None:
    rows = []
    for actor in ("8b", "34b"):
        for gpus in (8, 16, 32, 64, 128):
            try:
                estimate = planned(actor, gpus).estimate
            except NoFit:
                continue
            rate = estimate.tokens_per_iteration / known(estimate.iteration_seconds) / gpus
            rows.append([actor, gpus, estimate.iteration_seconds, rate, f"{estimate.static_share:.0%}"])
    print("Strong scaling at 512 prompts, simulated\n")
    print_table(["actor", "GPUs", "seconds", "tokens/s per GPU", "static memory"], rows)


def gain_by_kind() -> None:
    """Starts from the heuristic plan, and gives one more kind of call its searched layouts at a time."""
    rows = []
    for actor, gpus in (WEAK_SCALING[0], WEAK_SCALING[-1]):
        setting = actor, gpus, f"batch_size={32 * gpus}", "context_length=2048"
        workload, profile, _ = paper_setting(*setting)
        searched = planned(*setting, name="search").plan
        plan = dict(planned(*setting, name="heuristic").plan)
        seconds = [known(simulate(workload, profile, plan).iteration_seconds)]
        for kind in ("generate", "train", "infer"):
            plan |= {name: searched[name] for name, call in workload.graph.calls.items() if call.kind == kind}
            seconds.append(known(simulate(workload, profile, plan).iteration_seconds))
        rows.append([f"{actor} on {gpus}", *(seconds[0] / np.array(seconds[1:])).tolist()])
    print(
        "Simulated speed-up over the heuristic as calls take their searched layouts; "
        "memory is not checked in between\n"
    )
    print_table(["setting", "generation", "and training", "and inference"], rows)


def main() -> None:
    for context in (2048, 8192):
        sizes = {
            (actor, gpus): (f"batch_size={32 * gpus * 2048 // context}", f"context_length={context}")
            for actor, gpus in WEAK_SCALING
        }
        compare(
            f"PPO, weak scaling, context {context}",
            {f"{a} on {g}": planned(a, g, *size) for (a, g), size in sizes.items()},
        )
    compare(
        "70B on 128 GPUs, 512 prompts",
        {name: planned("70b", 128, f"algorithm={name}") for name in ("dpo", "grpo", "remax")},
    )
    strong_scaling()
    gain_by_kind()


if __name__ == "__main__":
    main()
