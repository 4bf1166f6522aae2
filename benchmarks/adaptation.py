"""Runs that correct their plan, against the best plan for where they end up.

python -m benchmarks.adaptation [--only wrong growing] [--cache DIR]

wrong    The cached profile makes communication 1,000 times too slow, and all else three times too fast.
growing  Responses are short for the first iterations, as the plan expects, and then four times as long.

The best plan is searched with a true profile and the final lengths, and runs the same iterations.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.common import planned_run, print_table
from real_hpc.checkpoints.reading import Checkpoint
from real_hpc.core.files import read_lines
from real_hpc.core.run_folder import RunFolder
from real_hpc.experiment import Experiment
from real_hpc.launchers.local import attempt_variables, start_ranks
from real_hpc.planning.plans.changes import read_changes
from real_hpc.report.progress import iterations_done

SHORT = 16
LONG = 64
GROWS_AT = 4
LATER = 5
TIMED = 5
JOB = f"""algorithm=grpo actor.path=distilbert/distilgpt2 data=synthetic reward.function=gsm8k_format
    algorithm.group_size=4 algorithm.minibatches=1 algorithm.kl_coef=0.05 batch_size=2 max_prompt_length=16
    generation.max_new_tokens={LONG} context_length={16 + LONG} cluster.devices_per_node=2 plan.seconds=3
    dtype=float32 optimizer.lr=1e-5 optimizer.eps=1e-4 iterations=1000 checkpoint.every=0""".split()
GROWING = f"""
import dataclasses

from real_hpc import auto
from real_hpc.algorithms.grpo import grpo


@auto
def growing(config):
    generate, *others = grpo.calls(config)

    def interface(model, batch, context):
        # Lengths that a real policy would learn, set through the hook that synthetic data uses.
        length = {SHORT} if context.iteration < {GROWS_AT} else {LONG}
        model.driver._limits = lambda keys: [length] * len(keys)
        return generate.interface(model, batch, context)

    return [dataclasses.replace(generate, interface=interface), *others]
"""


def spoil(cache: Path) -> None:
    for path in cache.glob("*.json"):
        unit = json.loads(path.read_text())
        factor = 1000 if unit["unit"]["kind"] == "collectives" else 0.3
        for curve in unit["curves"].values():
            curve["seconds"] = [factor * seconds for seconds in curve["seconds"]]
        path.write_text(json.dumps(unit))


def run_until(folder: RunFolder, last: int) -> list[float]:
    """Stops once iteration `last` has ended. The run does not know that it will stop."""
    ranks = start_ranks("execute", folder, folder.read_config().cluster, 1, ".", attempt_variables())
    while iterations_done(folder) < last and all(rank.poll() is None for rank in ranks):
        time.sleep(0.05)
    for rank in ranks:
        rank.terminate()
    if any([rank.wait() for rank in ranks]):
        raise RuntimeError("".join(log.read_text() for log in folder.logs.iterdir()))
    return [line["seconds"] for line in read_lines(folder.metrics)]


def weight_gap(first: RunFolder, second: RunFolder, iteration: int) -> float:
    name = f"iteration-{iteration:08}"
    read_first = Checkpoint(first.checkpoints / name).reader("actor")
    read_second = Checkpoint(second.checkpoints / name).reader("actor")
    parameters = Experiment.load(first).workload.shape_of("actor_train").stage_parameters()
    gaps = (read_first(each, each.whole) - read_second(each, each.whole) for each in parameters)
    return max(float(gap.abs().max()) for gap in gaps)


def compare(case: str, scratch: Path, cache: Path) -> list[object]:
    (scratch / "growing.py").write_text(GROWING)
    (scratch / "reward.py").write_text(
        "def odd(completion_ids): return [sum(t % 2 for t in ids) / len(ids) for ids in completion_ids]"
    )
    begins = GROWS_AT if case == "growing" else 1
    last = begins + LATER + TIMED - 1
    job = [*JOB, f"reward.function={scratch}/reward.py:odd", f"checkpoint.every={last}"]
    if case == "growing":
        job.append(f"algorithm.file={scratch}/growing.py:growing")
    best = planned_run(scratch / "best", [*job, f"profile.cache_dir={cache}", "plan.adapt=false"]).folder
    own_cache = scratch / "profiles"
    # Unsteady units stay in the run's folder. If they were measured again, they would not be spoiled.
    for source in filter(Path.exists, (cache, best.own_profile)):
        shutil.copytree(source, own_cache, dirs_exist_ok=True)
    if case == "wrong":
        spoil(own_cache)
    if case == "growing":
        job.append(f"lengths.mean_response={SHORT}")
    adapting = planned_run(scratch / "adapting", [*job, f"profile.cache_dir={own_cache}"]).folder
    seconds = run_until(adapting, last)
    best_seconds = run_until(best, last)
    print(*read_changes(adapting.plan_changes), seconds, best_seconds, sep="\n")
    later = slice(begins + LATER - 1, last)
    return [
        case,
        seconds[begins] / best_seconds[begins],
        statistics.median(seconds[later]) / statistics.median(best_seconds[later]),
        weight_gap(adapting, best, last),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["wrong", "growing"], choices=["wrong", "growing"])
    parser.add_argument("--cache", type=Path, help="reuse the true profile in this folder")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as path:
        for case in options.only:
            scratch = Path(path, case)
            scratch.mkdir()
            rows.append(compare(case, scratch, options.cache or Path(path, "profiles")))
    print_table(
        ["case", "time over the best plan's at first", "five iterations later", "weights differ by"], rows
    )


if __name__ == "__main__":
    main()
