"""Our step beside its peers', on the same cores and in turn, with ours first and last.

python -m benchmarks.speed GSM8K_FILE [--only grpo ppo dpo generate varied] [--skip 0] [--without TRL]

Each run has four steps, and the first is dropped.
"""

import argparse
import importlib.util
import json
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.common import best_dtype, first_iterations, planned_run, print_table
from benchmarks.matmuls import grpo_matmul_seconds
from real_hpc.backend.device import claim_device
from real_hpc.files import read_lines

PEERS = {
    "grpo": {"TRL": peers.trl_grpo, "plain loop": peers.plain_grpo},
    "ppo": {"plain loop": peers.plain_ppo},
    "dpo": {"TRL": peers.trl_dpo},
    "generate": {"generate": peers.plain_generate},
    "varied": {"generate": peers.plain_varied},
}


def overrides_of(name: str, setting: peers.Setting, scratch: Path) -> list[str]:
    rows = peers.pairs_of(setting) if name == "dpo" else [{"prompt": chat} for chat in setting.chats()]
    (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (scratch / "reward.py").write_text(
        "def odd(completion_ids): return [sum(t % 2 for t in ids) / len(ids) for ids in completion_ids]"
    )
    overrides = f"""
        algorithm={"generate" if name == "varied" else name} actor.path={peers.MODEL}
        data.path={scratch}/rows.jsonl data.shuffle=false batch_size={peers.PROMPTS} iterations=100
        algorithm.minibatches=1 plan.seconds=3 dtype={setting.dtype} cluster.device={setting.device}"""
    if setting.device == "cuda":
        overrides += " cluster.devices_per_node=1"
    if name != "dpo":
        overrides += f""" algorithm.group_size={setting.responses} generation.ignore_eos={name != "varied"}
            generation.max_new_tokens={peers.MOST_TOKENS if name == "varied" else peers.NEW_TOKENS}"""
    if name in ("grpo", "ppo"):
        overrides += f" reward.function={scratch}/reward.py:odd"
    return overrides.split()


def ours(name: str, setting: peers.Setting) -> tuple[list[float], int]:
    """The steps' seconds under the searched plan, and the mean prompt tokens of a timed step."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = planned_run(Path(scratch, "run"), overrides_of(name, setting, Path(scratch))).folder
        seconds = first_iterations(folder, peers.STEPS)
        lines, samples = list(read_lines(folder.metrics)), list(read_lines(folder.samples))
    if name == "varied":
        print("lengths", sorted(len(sample["response_ids"]) for sample in samples), file=sys.stderr)
        responses = peers.PROMPTS * setting.responses
        seconds = [1000 * time / (responses * line["response_length"]) for time, line in zip(seconds, lines)]
    timed = [len(sample["prompt_ids"]) for sample in samples if 1 < sample["iteration"] <= peers.STEPS]
    return seconds, sum(timed) // (setting.responses * (peers.STEPS - 1))


def _with_our_allocator(peer: Callable[[peers.Setting], list[float]], setting: peers.Setting) -> list[float]:
    """Reusing freed memory speeds any CPU program up, so the peers get it too."""
    claim_device(setting.device, 0)
    return peer(setting)


def compare(name: str, setting: peers.Setting, without: list[str]) -> list[list[object]]:
    def median(label: str, seconds: list[float]) -> float:
        print(name, label, [round(each, 2) for each in seconds], file=sys.stderr, flush=True)
        return statistics.median(seconds)

    before, prompt_tokens = ours(name, setting)
    medians = {}
    for label, peer in PEERS[name].items():
        if label not in without:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                medians[label] = median(label, pool.apply(_with_our_allocator, (peer, setting))[1:])
    if name == "grpo":
        medians["matmuls alone"] = median("matmuls", [grpo_matmul_seconds(setting, prompt_tokens)])
    own = median("ours", before[1:] + ours(name, setting)[0][1:])
    return [[name, own, label, value, value / own] for label, value in medians.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--only", nargs="+", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--skip", type=int, default=0, help="start at this question")
    parser.add_argument("--without", nargs="+", default=[], help="peers to leave out")
    options = parser.parse_args()
    without = options.without + ["TRL"] * (importlib.util.find_spec("trl") is None)
    rows = list(read_lines(options.file))[options.skip :][: peers.STEPS * peers.PROMPTS]
    setting = peers.Setting(rows, "cuda" if torch.cuda.is_available() else "cpu", best_dtype())
    table = [row for name in options.only for row in compare(name, setting, without)]
    print(f"{setting.device}, {setting.dtype}. `varied` is in seconds for 1,000 generated tokens.\n")
    print_table(["step", "ours, s", "peer", "peer, s", "peer / ours"], table)


if __name__ == "__main__":
    main()
