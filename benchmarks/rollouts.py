"""What the rollout queue gains: simulated on H100s, really run on two ranks, and in the demo's learning.

python -m benchmarks.rollouts [--only simulated speed overlap learning] [--runs runs/rollouts]

The real runs take one iteration each in turn. Skipping is off, because their model earns equal rewards.
In the simulation the baselines have our engine and no extra pass, so `verl` there is only a placement.
"""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.common import best_dtype, known, planned_run, print_table, run
from benchmarks.long_jobs import JOBS, planned_job
from benchmarks.turns import our_run
from real_hpc.core.files import read_lines
from real_hpc.core.run_folder import RunFolder
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.report.timeline import measured_iterations

LIMIT = 256
ROUND_TOKENS = 64
UNEVEN = f"""
    actor.path=distilbert/distilgpt2 algorithm=grpo algorithm.kl_coef=0 algorithm.group_size=4 batch_size=4
    data=synthetic lengths.mean_response=48 max_prompt_length=16 generation.max_new_tokens={LIMIT}
    context_length={16 + LIMIT} reward.function=gsm8k_format cluster.devices_per_node=2 iterations=100
    plan.adapt=false plan.seconds=3 checkpoint.every=0 runtime.silence_seconds=3600
    algorithm.skip_zero_advantages=false"""
"""This model earns equal rewards, which would otherwise skip its training and end its run."""
STALE = "rollout.staleness=1"
ROUNDS = f"rollout.round_tokens={ROUND_TOKENS}"
DATA_PARALLEL = "plan=symmetric plan.micro_batch_tokens=1024"
SYNCHRONOUS = ("", DATA_PARALLEL)
"""The search may miss the best plan on two shared cores, so the obvious plan runs too."""
CONTESTANTS = (*SYNCHRONOUS, STALE, ROUNDS, f"{ROUNDS} {DATA_PARALLEL}")
WARM_UP = LIMIT // ROUND_TOKENS - 1
"""The queue holds its usual mix of lengths only after as many iterations as a response may take rounds."""
TIMED = 16


def simulated(runs: Path) -> None:
    rows = []
    for job in JOBS[:4]:
        model, gpus, prompts, responses, _, _, limit, *_ = job
        rounds = f"rollout.round_tokens={limit // 4}"
        verl = None
        for label, settings in {
            "none": [],
            "staleness": [STALE],
            "rounds": [rounds],
            "both": [STALE, rounds],
        }.items():
            document = planned_job(job, *settings)
            own = known(document.estimate.iteration_seconds)
            sampler = document.plan["actor_generate"].layout.size
            others = {name: each.iteration_seconds for name, each in document.baselines.items()}
            verl = verl or others["verl"]
            ratios = (each / own if each else "" for each in (verl, others["verl"], others.get("even_split")))
            name = "" if settings else f"{model}, {gpus}, {prompts} x {responses}"
            rows.append([name, label, sampler, own, *ratios])
    header = ["model, GPUs, prompts x responses", "settings", "GPUs that generate", "seconds"]
    print_table([*header, "synchronous verl", "verl, same settings", "even split"], rows)


def _overlap(folder: RunFolder, iterations: list[int]) -> float:
    """The share of the training call's time in which generation ran too."""
    both = 0.0
    total = 0.0
    timelines = measured_iterations(folder, 1000)
    for iteration in iterations:
        calls = [step for step in timelines[iteration] if step.kind == "call"]
        [train] = (step for step in calls if step.call == "actor_train")
        total += train.end - train.start
        for step in calls:
            if step.call == "actor_generate":
                both += max(0.0, min(step.end, train.end) - max(step.start, train.start))
    return both / total


def _decode_steps(line: dict[str, Any], settings: str) -> float:
    """An iteration's decode steps. With rounds, the count is an upper bound."""
    return line["rounds"] * ROUND_TOKENS if ROUNDS in settings else line["longest_response"]


def speed(runs: Path) -> None:
    """All runs take one iteration each in turn."""
    common = [*UNEVEN.split(), f"dtype={best_dtype()}", f"profile.cache_dir={runs}/profiles"]
    folders = {
        settings: planned_run(runs / f"speed-{number}", [*common, *settings.split()]).folder
        for number, settings in enumerate(CONTESTANTS)
    }
    with ExitStack() as stack:
        contestants = {settings: stack.enter_context(our_run(folder)) for settings, folder in folders.items()}
        turns = [{name: each.step() for name, each in contestants.items()} for _ in range(WARM_UP + TIMED)]
    rows: list[list[Any]] = []
    for settings, folder in folders.items():
        lines = contestants[settings].lines[1 + WARM_UP :]
        seconds = sum(each[settings] for each in turns[WARM_UP:])
        rate = sum(line["tokens"] for line in lines) / seconds
        document = PlanDocument.read(folder.plan)
        layouts = (document.plan[name].layout for name in ("actor_generate", "actor_train"))
        rows.append(
            [
                settings or "none",
                " and ".join(str(tuple(layout)) for layout in layouts),
                rate,
                seconds / len(lines),
                document.estimate.iteration_seconds,
                statistics.mean(_decode_steps(line, settings) for line in lines),
                _overlap(folder, [line["iteration"] for line in lines]),
            ]
        )
    best = max(row[2] for row in rows[: len(SYNCHRONOUS)])
    rows = [[*row[:3], row[2] / best, *row[3:]] for row in rows]
    header = [
        "settings",
        "generation and training (first rank, dp, tp, pp)",
        "tokens/s",
        "over the best synchronous",
    ]
    print_table([*header, "seconds", "estimated", "decode steps", "overlap"], rows)


def overlap(runs: Path) -> None:
    """Uses equal lengths, so that every iteration has the same work."""
    equal = "generation.max_new_tokens=48 iterations=9 plan=even_split"
    words = f"{UNEVEN} {equal} {STALE} dtype={best_dtype()} profile.cache_dir={runs}/overlap-profiles"
    folder = run(runs / "overlap", *words.split())
    lines = list(read_lines(folder.metrics))[1:]
    seconds = statistics.mean(line["seconds"] for line in lines)
    estimate = lines[0]["estimated_seconds"]
    calls = [
        statistics.mean(line[f"seconds/actor_{kind}"] for line in lines) for kind in ("generate", "train")
    ]
    row = [*calls, seconds, estimate, _overlap(folder, [line["iteration"] for line in lines])]
    print_table(["generation, s", "training, s", "iteration, s", "estimated", "overlap"], [row])


def learning(runs: Path) -> None:
    """Finished runs are reused."""
    rows = []
    for name, settings in {"synchronous": [], "queued": [STALE, "rollout.round_tokens=6"]}.items():
        for seed in range(3):
            folder = RunFolder(runs / f"{name}-{seed}")
            if not folder.finished.exists():
                run(folder.path, "experiment=demo", f"seed={seed}", "plan.adapt=false", *settings)
            rewards, kl = zip(*((line["reward"], line["kl"]) for line in read_lines(folder.metrics)))
            rows.append([name, seed, *map(statistics.mean, (rewards[:3], rewards[-3:], kl[-3:]))])
    print_table(["run", "seed", "reward, first three iterations", "last three", "KL, last three"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (simulated, speed, overlap, learning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(parts), choices=list(parts))
    parser.add_argument("--runs", type=Path, default=Path("runs/rollouts"))
    options = parser.parse_args()
    for name in options.only:
        parts[name](options.runs.absolute())


if __name__ == "__main__":
    main()
