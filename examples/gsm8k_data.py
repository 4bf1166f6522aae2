"""Turns a JSON Lines file of GSM8K into verl's Parquet rows. Its arguments are FILE HELD_OUT_ROWS."""

import json
import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

# A 135M model needs the example: without it, it almost never uses the mark.
INSTRUCTION = 'Output the final answer after "####", as in "#### 12".'


def verl_row(question: str, answer: str) -> dict[str, Any]:
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": f"{question} {INSTRUCTION}"}],
        "reward_model": {"style": "rule", "ground_truth": answer.rpartition("####")[2].strip()},
    }


if __name__ == "__main__":
    rows = [
        verl_row(**json.loads(line)) for line in Path(sys.argv[1]).read_bytes().splitlines() if line.strip()
    ]
    first_held_out = len(rows) - int(sys.argv[2])
    pq.write_table(pa.Table.from_pylist(rows[:first_held_out]), "train.parquet")
    pq.write_table(pa.Table.from_pylist(rows[first_held_out:]), "test.parquet")
