"""The gap between sampler and trainer with and without routing replay, in LoRA runs of GRPO on Granite MoE.

python -m benchmarks.routing_replay [--iterations N] [OVERRIDE ...]

Both runs sample the same first batch, so its two gaps are of the same tokens.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import print_table, run
from real_hpc.core.files import read_lines

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "A train covers 150 km in 100 minutes. How fast is it?",
    "Tell a short story about a lighthouse.",
)
REWARD = "def varied(completion_ids): return [len(set(ids)) / len(ids) for ids in completion_ids]"
SETTINGS = (
    "algorithm=grpo",
    "algorithm.group_size=4",
    "batch_size=4",
    "context_length=192",
    "generation.max_new_tokens=64",
    "lora.rank=8",
    "dtype=bfloat16",
    "plan=symmetric",
    "cluster.devices_per_node=1",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=2)
    parser.add_argument("overrides", nargs="*", help="further settings for both runs")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prompts = [{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS]
        (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
        (folder / "reward.py").write_text(REWARD)
        overrides = [
            *SETTINGS,
            f"actor.path={MODEL}",
            f"data.path={folder}/prompts.jsonl",
            f"reward.function={folder}/reward.py:varied",
            f"iterations={arguments.iterations}",
            *arguments.overrides,
        ]
        for replays in (False, True):
            finished = run(folder / str(replays), *overrides, f"algorithm.replay_routing={replays}")
            lines = list(read_lines(finished.metrics))
            gaps = [line["logprob_gap"] for line in lines]
            loads = [statistics.mean(line[f"expert_load/ep{ep}"] for line in lines) for ep in (4, 8)]
            rows.append([replays, gaps[0], statistics.mean(gaps), *loads])
    print_table(["Replay", "First `logprob_gap`", "Mean `logprob_gap`", "Load at ep 4", "Load at ep 8"], rows)


if __name__ == "__main__":
    main()
