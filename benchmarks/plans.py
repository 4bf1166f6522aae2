"""Plans really run on two ranks: estimated against measured, and searched against heuristic.

python -m benchmarks.plans [--only distilgpt2-ppo-short ...] [--plans 4] [--rounds 1] [--calls]

A setting is profiled anew. Its plans are the searched one, the heuristic, and then random ones.
"""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from scipy.stats import spearmanr

from benchmarks.common import best_dtype, first_iterations, prepared_run, print_table
from real_hpc.experiment import Experiment
from real_hpc.files import read_lines, write_json
from real_hpc.launchers.plan_only import profile_to_plan_with
from real_hpc.planning.plan import CallPlan, Plan, plan_from_json
from real_hpc.planning.planner import describe_plan, make_plan
from real_hpc.planning.workload import Workload

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}
CONTEXTS = {"short": 32, "long": 256}
TOKENS, ITERATIONS = 512, 4
SETTINGS = ["-".join(words) for words in itertools.product(MODELS, ("ppo", "remax"), CONTEXTS)]


def random_plan(chance: random.Random, workload: Workload) -> Plan:
    layouts, plan = [(0, 1, 1, 1), (1, 1, 1, 1), (0, 2, 1, 1), (0, 1, 1, 2), (0, 1, 2, 1)], {}
    for name, call in workload.graph.calls.items():
        layout = chance.choice([each for each in layouts if not workload.shape_of(name).why_not(*each[2:])])
        plan[name] = CallPlan(
            *layout, chance.choice([1, 2, 4]), call.kind == "train" and chance.random() < 0.3
        )
    return plan


def prepared(setting: str, path: Path, cache: Path) -> Experiment:
    model, algorithm, context = setting.split("-")
    overrides = f"""
        actor.path={MODELS[model]} algorithm={algorithm} context_length={CONTEXTS[context]} data=synthetic
        tokens_per_iteration={TOKENS} algorithm.minibatches=1 reward.function=gsm8k_format iterations=100
        cluster.devices_per_node=2 plan.seconds=3 dtype={best_dtype()} profile.cache_dir={cache}"""
    return prepared_run(path, overrides.split())


def documents_of(experiment: Experiment, count: int) -> dict[str, dict[str, Any]]:
    """The contents of plan.json for each plan."""
    workload, profile, settings = (
        experiment.workload,
        profile_to_plan_with(experiment),
        experiment.config.plan,
    )
    limit_bytes, chance, documents = experiment.memory_limit_bytes(profile), random.Random(0), {}
    for settings.name in ("search", "heuristic"):
        documents[settings.name] = make_plan(settings, workload, profile, limit_bytes)
    for number in range(1, count - 1):
        plan = random_plan(chance, workload)
        documents[f"random {number}"] = describe_plan(plan, workload, profile, limit_bytes)
    return documents


def print_calls(label: str, document: dict[str, Any], timeline: list[dict[str, Any]]) -> None:
    """A call's measured time includes its first rank's wait for the others."""
    rows = []
    for name, call in plan_from_json(document["calls"]).items():
        steps = [s for line in timeline for s in line["steps"] if (s["kind"], s["call"]) == ("call", name)]
        layout = f"{call.first_rank}: {call.dp}/{call.tp}/{call.pp} x{call.micro_batches}"
        measured = statistics.median(step["end"] - step["start"] for step in steps)
        rows.append([name, layout, document["estimate"]["calls"][name]["seconds"], measured])
    print_table([label, "rank: dp/tp/pp", "estimated s", "measured s"], rows)


def measure(setting: str, scratch: Path, options: argparse.Namespace) -> list[list[Any]]:
    """A row of label, estimated and measured seconds for each plan."""
    cache = options.cache or scratch / "profiles"
    documents = documents_of(prepared(setting, scratch / "planning", cache), options.plans)
    seconds: dict[str, list[float]] = {label: [] for label in documents}
    for number, (label, document) in itertools.product(range(options.rounds), documents.items()):
        folder = prepared(setting, scratch / f"{label}-{number}".replace(" ", "-"), cache).folder
        write_json(folder.plan, document)
        seconds[label] += first_iterations(folder, ITERATIONS)[1:]
        print(setting, label, seconds[label], file=sys.stderr, flush=True)
        if options.calls:
            print_calls(label, document, list(read_lines(folder.timeline))[1:])
    return [
        [label, document["estimate"]["iteration_seconds"], statistics.median(seconds[label])]
        for label, document in documents.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=SETTINGS, choices=SETTINGS)
    parser.add_argument("--plans", type=int, default=4, help="for each setting; at least 2")
    parser.add_argument("--rounds", type=int, default=1, help="how often each plan runs, in turn")
    parser.add_argument("--calls", action="store_true", help="also compare each call's time")
    parser.add_argument("--cache", type=Path, help="reuse the profiles in this folder")
    options, summary, everything = parser.parse_args(), [], []
    for setting in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            rows = measure(setting, Path(scratch), options)
        print_table(
            [setting, "estimated s", "measured s", "error %"],
            [[*row, 100 * (row[1] / row[2] - 1)] for row in rows],
        )
        searched, heuristic, *_ = times = [row[2] for row in rows]
        summary.append([setting, searched, heuristic / searched, searched / min(times)])
        everything += rows
    print_table([best_dtype(), "searched, s", "heuristic / searched", "searched / fastest tried"], summary)
    _, estimates, times = zip(*everything)
    errors = [100 * abs(estimate / time - 1) for estimate, time in zip(estimates, times)]
    print(
        f"{len(errors)} plans: median error {statistics.median(errors):.1f}%, worst {max(errors):.1f}%, "
        f"rank correlation {spearmanr(estimates, times).statistic:.2f}"
    )


if __name__ == "__main__":
    main()
