"""Real runs with and without each way of saving work.

python -m benchmarks.wasted_work [--only assignment skipping scoring learning] [--runs FOLDER]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import median_ratio, print_table, run
from real_hpc.core.files import read_lines
from real_hpc.core.run_folder import RunFolder

MODEL = "actor.path=HuggingFaceTB/SmolLM2-135M"
COMMON = "plan=symmetric data=synthetic logging.tensorboard=false generation.engine=builtin"
# The mean and the prompt are the same shares of the limit as in the long jobs.
ASSIGNMENT = """model@actor=tiny cluster.device=cpu cluster.devices_per_node=4 batch_size=64
    algorithm.group_size=16 max_prompt_length=6 generation.max_new_tokens=512 lengths.mean_response=94
    iterations=8"""
SKIPPING = """cluster.devices_per_node=1 algorithm=grpo algorithm.kl_coef=0 batch_size=4
    algorithm.group_size=8 max_prompt_length=32 generation.max_new_tokens=48 plan.micro_batch_tokens=512
    iterations=7"""
SCORING = """cluster.devices_per_node=2 algorithm=generate batch_size=16 algorithm.group_size=4
    max_prompt_length=8 generation.max_new_tokens=128 lengths.mean_response=24 iterations=4"""
DEMO = "experiment=demo plan=symmetric cluster.devices_per_node=1"
KEPT_CACHE = "rollout.round_tokens=8 rollout.keep_cache=true"
SEEDS = (0, 1, 2)

REWARDS = """
import itertools, time

calls = itertools.count()

def half_equal_in_even_iterations(completions, trainer_state):
    is_equal = next(calls) % 2 and trainer_state.global_step % 2
    return [0.0 if is_equal else float(at % 2) for at in range(len(completions))]

def sleeping(completions, seconds):
    time.sleep(seconds)
    return [0.0] * len(completions)
"""


def _run(path: Path, overrides: str) -> list[dict[str, float]]:
    """A finished run is reused."""
    folder = RunFolder(path)
    if not folder.finished.exists():
        run(path, *overrides.split())
    return list(read_lines(folder.metrics))


def assignment(runs: Path) -> None:
    algorithm = f"algorithm=custom algorithm.file={Path(__file__).with_name('kv_reads.py')}"
    rows = []
    for name, keeps in (("Singly", "false"), ("Whole groups", "true")):
        lines = _run(runs / f"groups-{keeps}", f"{COMMON} {algorithm} {ASSIGNMENT} plan.keep_groups={keeps}")
        ratios = [line["busiest_replica"] for line in lines]
        rows.append([name, statistics.fmean(ratios), min(ratios), max(ratios)])
    print_table(["Assignment", "The busiest replica's KV reads over the mean", "Least", "Most"], rows)


def skipping(runs: Path) -> None:
    reward = f"reward.function={runs}/rewards.py:half_equal_in_even_iterations reward.workers=1"
    _, *lines = _run(runs / "skipping", f"{COMMON} {MODEL} {SKIPPING} {reward}")
    halves = lines[::2]
    wholes = lines[1::2]
    assert [line["equal_rewards"] for line in lines] == [0.5, 0] * len(wholes)
    half, whole = ([line["seconds/actor_train"] for line in some] for some in (halves, wholes))
    row = [statistics.median(whole), statistics.median(half), median_ratio(half, whole)]
    print_table(["Training with no equal group, s", "With half of them equal, s", "Ratio"], [row])


def scoring(runs: Path) -> None:
    """The first iteration is not timed. All three runs have the same responses."""

    def timed_lines(name: str, sleep: float, more: str = "") -> list[dict[str, float]]:
        reward = f"reward.function={runs}/rewards.py:sleeping +reward.reward_kwargs.seconds={sleep}"
        return _run(runs / name, f"{COMMON} {MODEL} {SCORING} {reward} {more}")[1:]

    generation = [line["seconds/actor_generate"] for line in timed_lines("no-sleep", 0)]
    config = RunFolder(runs / "no-sleep").read_config()
    sleep = (
        statistics.fmean(generation) * config.cluster.world_size * config.reward.workers / config.batch_size
    )
    calls = ("seconds/actor_generate", "seconds/reward_infer")
    means = {}
    for name, is_early in (("After generation", "false"), ("As groups end", "true")):
        lines = timed_lines(f"early-{is_early}", sleep, f"reward.score_early={is_early}")
        means[name] = [statistics.fmean(line[call] for line in lines) for call in calls]
    # Each row has its own generation's time, so that this time's noise does not pass for a gain.
    _, scoring_seconds = means["After generation"]
    rows = [[name, *own, sum(own) / (own[0] + scoring_seconds)] for name, own in means.items()]
    print_table(["Scoring", "Generation, s", "Waiting for scores, s", "Both, over their plain sum"], rows)


def learning(runs: Path) -> None:
    rows = []
    for name, folder, more in (
        ("Synchronous", "plain", ""),
        ("Rounds with a kept cache", "kept", KEPT_CACHE),
    ):
        runs_by_seed = [_run(runs / f"{folder}-{seed}", f"{DEMO} seed={seed} {more}") for seed in SEEDS]
        curves = [[line["reward"] for line in lines] for lines in runs_by_seed]
        ends = ([curve[part] for curve in curves] for part in (slice(3), slice(-3, None)))
        rows.append([name, *(", ".join(f"{statistics.fmean(each):.2f}" for each in end) for end in ends)])
    print_table(["Mean reward by seed", "First three iterations", "Last three"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (assignment, skipping, scoring, learning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(parts), choices=list(parts))
    parser.add_argument("--runs", type=Path, help="keeps the runs here, and reuses those that have finished")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = (options.runs or Path(scratch)).absolute()
        runs.mkdir(parents=True, exist_ok=True)
        (runs / "rewards.py").write_text(REWARDS)
        for name in options.only:
            parts[name](runs)


if __name__ == "__main__":
    main()
