"""Our step beside its peers' on the same cores, in turn. Each runs four steps, and the first is dropped.

python -m benchmarks.speed GSM8K_FILE [--only grpo ppo dpo generate] [--rounds 1] [--skip 0]
"""

import argparse
import importlib.util
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.common import print_table, run
from real_hpc.files import read_lines

PEERS = {
    "grpo": {"plain loop": peers.plain_grpo, "TRL": peers.trl_grpo},
    "ppo": {"plain loop": peers.plain_ppo},
    "dpo": {"TRL": peers.trl_dpo},
    "generate": {"Transformers generate": peers.plain_generate},
}


def matmul_flops(device: str, dtype: str) -> float:
    """The best rate seen on square products that grow until one is slow."""
    rates = []
    for size in (256, 512, 1024, 2048, 2048, 4096, 8192, 8192):
        a = torch.randn(size, size, device=device).to(getattr(torch, dtype))
        began = time.perf_counter()
        (a @ a.T).sum().item()
        seconds = time.perf_counter() - began
        rates.append(2 * size**3 / seconds)
        if seconds > 0.5:
            break
    return max(rates)


def ours(name: str, setting: peers.Setting, scratch: Path) -> tuple[list[float], float]:
    """The steps' seconds under the searched plan, and the mean prompt tokens of the timed steps."""
    rows = peers.pairs_of(setting) if name == "dpo" else [{"prompt": chat} for chat in setting.chats()]
    (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (scratch / "reward.py").write_text(
        "def odd(completion_ids): return [sum(t % 2 for t in ids) / len(ids) for ids in completion_ids]"
    )
    overrides = [
        f"algorithm={name}",
        f"actor.path={peers.MODEL}",
        f"data.path={scratch}/rows.jsonl",
        "data.shuffle=false",
    ]
    overrides += [
        f"batch_size={peers.PROMPTS}",
        f"iterations={peers.STEPS}",
        "algorithm.minibatches=1",
        "plan.seconds=3",
    ]
    overrides += [f"dtype={setting.dtype}", f"cluster.device={setting.device}"] + [
        "cluster.devices_per_node=1"
    ] * (setting.device == "cuda")
    if name != "dpo":
        overrides += [
            f"algorithm.group_size={setting.responses}",
            f"generation.max_new_tokens={peers.NEW_TOKENS}",
            "generation.ignore_eos=true",
        ]
        overrides += [f"reward.function={scratch}/reward.py:odd"] * (name != "generate")
    lines = list(read_lines(run(Path(tempfile.mkdtemp(dir=scratch)), *overrides).metrics))
    prompt_tokens = (
        statistics.mean(line["tokens"] for line in lines[1:]) / setting.responses
        - peers.PROMPTS * peers.NEW_TOKENS
    )
    return [line["seconds"] for line in lines], prompt_tokens


def grpo_matmul_seconds(setting: peers.Setting, prompt_tokens: float) -> float:
    """Five forward passes' worth (generation, reference, and three for training), each prompt once."""
    model = setting.model()
    head = model.lm_head.weight.numel()
    layers = sum(parameter.numel() for parameter in model.model.layers.parameters())
    responses = peers.PROMPTS * setting.responses * peers.NEW_TOKENS
    return (
        5
        * 2
        * (layers * (prompt_tokens + responses) + head * responses)
        / matmul_flops(setting.device, setting.dtype)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--only", nargs="+", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--skip", type=int, default=0, help="start at this question")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = max(("float32", "bfloat16"), key=lambda dtype: matmul_flops(device, dtype))
    setting = peers.Setting(
        list(read_lines(options.file))[options.skip :][: peers.STEPS * peers.PROMPTS], device, dtype
    )
    table = []
    for name in options.only:
        rivals = {
            label: peer
            for label, peer in PEERS[name].items()
            if label != "TRL" or importlib.util.find_spec("trl")
        }
        seconds: dict[str, list[float]] = {label: [] for label in ("ours", *rivals)}
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as scratch:
                steps, prompt_tokens = ours(name, setting, Path(scratch))
            seconds["ours"] += steps[1:]
            print(name, "ours", steps, file=sys.stderr, flush=True)
            for label, peer in rivals.items():
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    seconds[label] += pool.apply(peer, (setting,))[1:]
                print(name, label, seconds[label], file=sys.stderr, flush=True)
        medians = {label: statistics.median(values) for label, values in seconds.items()}
        if name == "grpo":
            medians["its matmuls alone"] = grpo_matmul_seconds(setting, prompt_tokens)
        own = medians.pop("ours")
        table += [[name, own, label, value, value / own] for label, value in medians.items()]
    print(f"{device}, {dtype}\n")
    print_table(["step", "ours, s", "peer", "peer, s", "peer / ours"], table)


if __name__ == "__main__":
    main()
