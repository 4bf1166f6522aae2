"""The search's speed and quality, on analytic H100 profiles.

python -m benchmarks.search [--long-seconds 600] [--gpus 8 128 1024] [--grpo]

A seed's time includes pricing the options and the baselines, but not Numba's compilation. The yardstick is
the exact optimum by branch and bound on 8 GPUs, and otherwise a long search from another seed.
"""

import argparse
import resource
import time
from typing import Any

from benchmarks.common import known, paper_setting, print_table
from benchmarks.exact import solve_exactly
from real_hpc.core.config import PlanConfig
from real_hpc.planning.search.planner import make_plan
from real_hpc.planning.search.search import search
from real_hpc.planning.search.space import build_space

# For each number of GPUs: the actor, the batch and the search's budget in seconds.
CASES = {8: ("8b", 512, 4.3), 128: ("70b", 4096, 8.0), 1024: ("70b", 32768, 28.0)}
SEEDS = {8: 10, 128: 5, 1024: 3}
GRPO = """algorithm=grpo algorithm.kl_coef=0 algorithm.group_size=16 reward.function=gsm8k
    context_length=17408 max_prompt_length=1024 generation.max_new_tokens=16384 lengths.mean_response=3000
    plan.equal_share=0.3 plan.accepted_tokens=2.8 plan.reward_seconds=0.1 generation.cache_dtype=fp8
    generation.engine=vllm rollout.staleness=1 rollout.round_tokens=2000 rollout.keep_cache=true"""
"""With `--grpo`, this job with every speed-up replaces PPO. It has as many responses as PPO has prompts."""


def measure(gpus: int, long_seconds: float, is_grpo: bool) -> list[Any]:
    actor, batch, budget = CASES[gpus]
    job = [*GRPO.split(), f"batch_size={batch // 16}"] if is_grpo else [f"batch_size={batch}"]
    workload, profile, limit = paper_setting(actor, gpus, *job)
    space = build_space(workload, profile, limit)
    make_plan(PlanConfig(seconds=0.01), workload, profile, limit)  # compiles, once for an installation
    began = time.process_time()
    rate = search(space, [], 2.0, early_stop=False)[1].plans_tried / (time.process_time() - began)

    results = []
    slowest = 0.0
    for seed in range(SEEDS[gpus]):
        began = time.monotonic()
        results.append(make_plan(PlanConfig(seconds=budget, seed=seed), workload, profile, limit))
        slowest = max(slowest, time.monotonic() - began)
    times = [known(result.estimate.iteration_seconds) for result in results]
    if gpus == 8:
        best = solve_exactly(space, max(times) * (1 + 1e-9))
    else:
        long = make_plan(
            PlanConfig(seconds=long_seconds, seed=1000, early_stop=False), workload, profile, limit
        )
        best = known(long.estimate.iteration_seconds)
    fastest_baseline = min(
        known(each.iteration_seconds) for each in results[0].baselines.values() if each.fits
    )
    hits = f"{sum(seconds <= best * (1 + 1e-9) for seconds in times)} of {len(times)}"
    bound = known(results[0].estimate.lower_bound_seconds)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return [
        gpus,
        rate,
        slowest,
        100 * (max(times) / best - 1),
        hits,
        fastest_baseline / max(times),
        max(times) / bound,
        peak_gb,
        max(times),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long-seconds", type=float, default=600)
    parser.add_argument("--gpus", type=int, nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--grpo", action="store_true")
    options = parser.parse_args()
    header = [
        "GPUs",
        "plans per CPU-second",
        "slowest seed, s",
        "worst gap to the yardstick, %",
        "seeds that reach it",
    ]
    header += ["best baseline / ours", "ours / lower bound", "process GB", "iteration, s"]
    print_table(header, [measure(gpus, options.long_seconds, options.grpo) for gpus in options.gpus])


if __name__ == "__main__":
    main()
