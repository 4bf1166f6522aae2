"""Prices other engines' published GPU runs with the planner's own cost functions.

python -m benchmarks.published_runs [FILE] [--json]
"""

import argparse
import functools
import json
import math
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from benchmarks.common import print_table
from real_hpc.config import HardwareConfig
from real_hpc.errors import UserError, exit_on_user_error
from real_hpc.estimate.analytic import CONSTANTS, ENGINES, OUR_OVERHEAD, Constants, HostOverhead, Roofline
from real_hpc.estimate.cost import ModelCost
from real_hpc.files import read_json
from real_hpc.paging import CUDA_PAGING
from real_hpc.plans.workload import Lengths
from real_hpc.shapes import ModelShape

FILE = Path(__file__).with_suffix(".json")
NODE_SIZE = 8
Row = dict[str, Any]


@functools.cache
def data_sheet(gpu: str) -> HardwareConfig:
    path = Path(__file__).parent.parent / f"conf/cluster/dgx_{gpu.lower()}.yaml"
    if not path.exists():
        raise UserError(f"there is no data sheet for the GPU {gpu!r}")
    return HardwareConfig(**OmegaConf.load(path).hardware)


def engine_of(row: Row) -> str | None:
    return next((name for name in ENGINES if row.get("framework", "").startswith(name)), None)


def predict(
    row: Row,
    models: dict[str, Row],
    constants: Constants = CONSTANTS,
    engines: dict[str, HostOverhead] = ENGINES,
) -> float:
    sizes = {
        key: models[row["model"]][key] for key in ("layers", "hidden", "ffn", "heads", "kv_heads", "vocab")
    }
    sizes["layers"] = row.get("layers") or sizes["layers"]
    shape = ModelShape("llama", **sizes, head_dim=sizes["hidden"] // sizes["heads"], max_positions=0)
    roofline = Roofline(data_sheet(row["gpu"]), 2, constants, engines.get(engine_of(row) or "", OUR_OVERHEAD))
    tp, pp, dp, cp = (row.get(key) or 1 for key in ("tp", "pp", "dp", "cp"))
    prompt, response = (0, row["seq_len"]) if row["kind"] == "train" else (row["prompt_len"], row["gen_len"])
    curves = roofline.model_curves(shape, tp), roofline.device_curves(NODE_SIZE)
    cost = ModelCost(
        shape, *curves, Lengths(prompt, response, prompt, response), 1, tp, pp, NODE_SIZE, 2, True
    )
    if row["kind"] == "generate":
        return float(cost.generate(row["batch"] / dp, dp, CUDA_PAGING, math.inf))
    # With context parallelism a GPU has a share of each sequence, and joins the gradient reduction.
    count = row["global_batch"] // (dp * row["micro_batch"])
    return float(cost.update(row["micro_batch"] / cp, count, dp * cp, 0, row.get("virtual_pp") or 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", default=FILE)
    parser.add_argument("--json", action="store_true", help="print {id: predicted seconds}")
    options = parser.parse_args()
    document = read_json(options.file)
    try:
        models = read_json(FILE)["models"] | document.get("models", {})
        predicted = {row["id"]: predict(row, models) for row in document["rows"]}
    except KeyError as error:
        raise UserError(f"{options.file} lacks {error}") from None
    if options.json:
        print(json.dumps(predicted, indent=1))
    else:
        print_table(
            ["run", "published s", "predicted s"],
            [[row["id"], row.get("seconds", "-"), predicted[row["id"]]] for row in document["rows"]],
        )


if __name__ == "__main__":
    with exit_on_user_error():
        main()
