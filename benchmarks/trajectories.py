"""What trajectories cost a rank's host, in memory and in CPU time, with an engine that answers at once.

The batch passes through the rollout queue in a shuffled order, and most responses change their replica.

python -m benchmarks.trajectories
"""

import contextlib
import itertools
import os
import random
import tempfile
import time
import tracemalloc
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from benchmarks.common import known, prepared_run, print_table
from real_hpc.core.files import read_json, write_json
from real_hpc.core.run_folder import RunFolder
from real_hpc.core.trajectory import Group, join_groups, read_groups
from real_hpc.data.store import RowStore, padded
from real_hpc.data.tokenizer_loading import load_tokenizer
from real_hpc.experiment import Experiment
from real_hpc.generation.interface import Output, Request
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.rewards.functions import FunctionPool
from real_hpc.rollout.batch import BatchTrajectories, padded_responses
from real_hpc.rollout.driver import Driver
from real_hpc.rollout.replicas import Replicas
from real_hpc.rollout.rounds import Round
from real_hpc.rollout.texts import decode_groups
from real_hpc.training.packing import pack

MODEL = "actor.path=HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 512
RESPONSES = 16
TOKENS = 3000
LIMIT = 16384
REPLICAS = (1, 2, 4)
PASSES = 3
"""GRPO packs a batch for the reference, for the old log-probabilities and for training."""
REWARD = "def length(completions, completion_ids, **_):\n    return [len(ids) for ids in completion_ids]\n"
CALL = "actor_generate"
CPU = torch.device("cpu")


class InstantEngine:
    """An engine that answers each request with the same tokens."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = array("i", ids)
        self._logprobs = array("f", [-1.0] * len(ids))
        self._numbers: list[int] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._numbers)

    def submit(self, number: int, request: Request, settings: Any) -> None:
        self._numbers.append(number)

    def step(self, collect_replies: Any) -> list[Output]:
        return [Output(self._numbers.pop(), self._ids, self._logprobs)]


def _cpu_seconds() -> float:
    """The CPU time of this rank and of its reward processes."""
    children = (each.cpu_times() for each in psutil.Process().children(recursive=True))
    return time.process_time() + sum(times.user + times.system for times in children)


def _rank(rank: int, replicas: int, path: Path, ids: list[int]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{path}/store-{replicas}", rank=rank, world_size=replicas)
    experiment = Experiment.load(RunFolder(path))
    config = experiment.config
    ranks = known(GroupFactory(CPU).groups(Layout(0, replicas, 1, 1)))
    store = RowStore(experiment.rows_file("train"), None)
    engine: Any = InstantEngine(ids)
    driver = Driver(
        experiment, CALL, Replicas(ranks, CPU, keeps_groups=False), lambda: engine, None, {"train": store}
    )
    pool = FunctionPool(config.reward)
    pool.descriptions()  # waits until its processes have started
    positions = list(range(config.batch_size))
    current = Round(1, "train", random.Random(0).sample(positions, len(positions)), queued=positions)
    rows = store.take(current.own_positions(ranks))
    prompt = padded([row.prompt_ids for row in rows], experiment.inputs.data["train"].max_prompt)
    seconds = {}

    @contextlib.contextmanager
    def timed(name: str) -> Iterator[None]:
        began = _cpu_seconds()
        yield
        seconds[name] = (_cpu_seconds() - began) * 1024 / (len(rows) * config.algorithm.group_size)

    def through_the_queue() -> list[Group]:
        driver.store.begin(Round(1))  # this empties the store
        driver.sample_ahead(Round(1, "train", positions, queued=positions, number=1))
        return driver.generate(current, prompt, earlier_uses=0, greedy=False)

    tracemalloc.start()  # tracing slows all allocations down, so nothing is timed meanwhile
    through_the_queue()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    with timed("Queue"):
        groups = through_the_queue()
        driver.store.age_metrics(groups, 0)
    with timed("Padded views"):
        response, _ = padded_responses(groups, config.algorithm.group_size, experiment.new_tokens)
        trajectories = BatchTrajectories(config, current.own_positions(ranks), rows)
        trajectories.add(read_groups(join_groups(groups)))
        trajectories.fresh_logprobs(CALL, 0, prompt, response)
    with timed("Detokenizing"):
        decoded = decode_groups(experiment, trajectories.matched(response))
    with timed("Rewards"):
        totals = pool.score(decoded, [""] * len(rows), {}).totals
    assert all(total == len(ids) for group in totals for total in group)
    shape = experiment.workload.shape_of(CALL)
    with timed("Packing"):
        for row in list(range(len(rows))) * PASSES:
            pack(prompt[row, None], response[row, None], torch.zeros(1), shape, 1, CPU)
    pool.close()
    if rank == 0:
        write_json(path / "result.json", {"Queued MB": held / 1e6, "Peak MB": peak / 1e6} | seconds)
    dist.barrier()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "run")
        Path(scratch, "reward.py").write_text(REWARD)
        overrides = [
            MODEL,
            "algorithm=grpo",
            f"batch_size={PROMPTS}",
            f"algorithm.group_size={RESPONSES}",
            f"generation.max_new_tokens={LIMIT}",
            f"context_length={LIMIT + 256}",
            f"reward.function={scratch}/reward.py:length",
            "rollout.staleness=1",
            "iterations=1",
            "cluster.device=cpu",
            "cluster.device_memory_gb=1000",
        ]
        experiment = prepared_run(path, overrides)
        text = (Path(__file__).parent.parent / "README.md").read_text()
        endless = itertools.cycle(load_tokenizer(experiment.folder.tokenizer()).encode(text))
        ids = [*itertools.islice(endless, TOKENS - 1), experiment.inputs.stop_tokens[0]]
        results = []
        for replicas in REPLICAS:
            torch.multiprocessing.spawn(_rank, (replicas, path, ids), nprocs=replicas)
            results.append(read_json(path / "result.json"))
    rows = [
        [replicas, *each.values(), sum(list(each.values())[2:])] for replicas, each in zip(REPLICAS, results)
    ]
    print_table(["Replicas", *results[0], "CPU-seconds per 1,024 responses"], rows)


if __name__ == "__main__":
    main()
