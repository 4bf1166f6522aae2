"""Plans really run on two ranks: estimated against measured, and searched against heuristic.

python -m benchmarks.plans [--model NAME] [--algorithm ppo] [--context 32] [--plans 12]
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from scipy.stats import spearmanr

from benchmarks.common import print_table, run
from real_hpc.files import read_json, read_lines, write_json
from real_hpc.planning.plan import CallPlan, plan_to_json


def random_plan(chance: random.Random, calls: list[str], splits_heads: bool) -> dict[str, CallPlan]:
    layouts = [(0, 1, 1, 1), (1, 1, 1, 1), (0, 2, 1, 1), (0, 1, 1, 2)] + [(0, 1, 2, 1)] * splits_heads
    plan = {}
    for name in calls:
        layout = chance.choice(layouts[:3] if name.startswith("reward") else layouts)
        plan[name] = CallPlan(
            *layout, chance.choice([1, 2, 4]), name.endswith("train") and chance.random() < 0.3
        )
    return plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--algorithm", default="ppo")
    parser.add_argument("--context", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256, help="tokens an iteration")
    parser.add_argument(
        "--plans", type=int, default=12, help="the searched and the heuristic plan, then random ones"
    )
    options = parser.parse_args()
    overrides = [
        f"actor.path={options.model}",
        f"algorithm={options.algorithm}",
        f"context_length={options.context}",
        "data=synthetic",
    ]
    overrides += [
        f"tokens_per_iteration={options.tokens}",
        "algorithm.minibatches=1",
        "reward.function=gsm8k_format",
    ]
    overrides += ["iterations=4", "cluster.devices_per_node=2", "plan.seconds=3"]
    rows, chance, searched = [], random.Random(0), {}
    for label in ["search", "heuristic", *(f"random {number}" for number in range(1, options.plans - 1))]:
        with tempfile.TemporaryDirectory() as scratch:
            choice = f"plan={label}"
            if label.startswith("random"):
                plan = random_plan(chance, list(searched["calls"]), "gpt2" in options.model)
                write_json(Path(scratch, "plan.json"), {"format": 1, "calls": plan_to_json(plan)})
                choice = f"plan.file={scratch}/plan.json"
            folder = run(Path(scratch, "run"), *overrides, choice)
            searched, lines = searched or read_json(folder.plan), list(read_lines(folder.metrics))[1:]
        estimated, measured = (
            lines[0]["estimated_seconds"],
            statistics.median(line["seconds"] for line in lines),
        )
        rows.append([label, estimated, measured, 100 * (estimated / measured - 1)])
    print_table(["plan", "estimated s", "measured s", "error %"], rows)
    _, estimates, times, errors = zip(*rows)
    print(f"median error {statistics.median(map(abs, errors)):.1f}%, worst {max(map(abs, errors)):.1f}%")
    print(f"rank correlation {spearmanr(estimates, times).statistic:.2f}")
    print(
        f"heuristic / searched {times[1] / times[0]:.2f}; "
        f"searched / fastest tried {times[0] / min(times):.2f}"
    )


if __name__ == "__main__":
    main()
