"""Prices other engines' published GPU runs with the planner's own cost functions.

python -m benchmarks.published_runs [FILE] [--json]
"""

import argparse
import functools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from benchmarks.common import print_table
from real_hpc.core.config import HardwareConfig
from real_hpc.core.errors import UserError, exit_on_user_error
from real_hpc.core.files import read_json
from real_hpc.core.lengths import Lengths
from real_hpc.models.blocks.attention import Attention
from real_hpc.models.blocks.block import PassKind, Work
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.blocks.mlp import Mlp
from real_hpc.models.blocks.norm import Norm
from real_hpc.models.spec import ModelShape
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.cost import ModelCost
from real_hpc.planning.estimate.generation import GenerationCost
from real_hpc.planning.estimate.kernels import Kernels, logit_width
from real_hpc.planning.estimate.roofline import CONSTANTS, Constants, Roofline
from real_hpc.planning.plans.workload import Workload

FILE = Path(__file__).with_suffix(".json")
NODE_SIZE = 8
Row = dict[str, Any]


def _twice(work: Work) -> Work:
    return Work(2 * work.kernels, 2 * work.row_bytes)


@dataclass(frozen=True)
class FusedKernels(Kernels):
    """The published engines fuse more kernels than we do. Their host times per step and row are fitted."""

    step_seconds: float
    row_seconds: float
    launch_seconds = 0.0
    attention_share = None
    head_backward_matmuls = 2
    sampled_rows = math.inf

    def layer(self, layer: LayerSpec, kind: PassKind, layout: Layout, value_bytes: int) -> Work:
        rotated = layer.attention.query_width(layout) + layer.attention.key_width(layout)
        values = (10 * layer.mlp.hidden + 3 * layer.mlp.width) / layout.tp + 2 * rotated
        forward = Work(12, values * value_bytes)
        return _twice(forward) if kind == "backward" else forward

    def head_forward(self, shape: ModelShape, layout: Layout, value_bytes: int) -> Work:
        return Work(4, 16 * logit_width(shape, layout))

    def head_backward(self, shape: ModelShape, layout: Layout, value_bytes: int) -> Work:
        return _twice(self.head_forward(shape, layout, value_bytes))

    head_decode = head_forward


@dataclass(frozen=True)
class InterleavedCost(ModelCost):
    """NeMo gives each GPU several chunks of stages, which shortens the pipeline's filling and draining."""

    chunks: int = 1

    def pipelined(self, stages: Any, count: Any) -> Any:
        return count * stages.max(0) + (stages.sum(0) - stages.max(0)) / self.chunks


ENGINES = {"vLLM": FusedKernels(1.82e-3, 7.9e-5), "TensorRT-LLM": FusedKernels(2.19e-4, 5.07e-6)}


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
    engines: dict[str, FusedKernels] = ENGINES,
) -> float:
    sizes = models[row["model"]]
    hidden = sizes["hidden"]
    norm = Norm(hidden)
    mixer = Attention(hidden, sizes["heads"], sizes["kv_heads"], hidden // sizes["heads"])
    layer = LayerSpec(norm, mixer, norm, Mlp(hidden, sizes["ffn"]))
    depth = row.get("layers") or sizes["layers"]
    shape = ModelShape("llama", (layer,) * depth, norm, sizes["vocab"], max_positions=0)
    roofline = Roofline(
        data_sheet(row["gpu"]), 2, constants, engines.get(engine_of(row) or "", ENGINES["TensorRT-LLM"])
    )
    tp, pp, dp, cp = (row.get(key) or 1 for key in ("tp", "pp", "dp", "cp"))
    prompt = 0 if row["kind"] == "train" else row["prompt_len"]
    response = row["seq_len"] if row["kind"] == "train" else row["gen_len"]
    curves = roofline.model_curves(shape, Layout(tp=tp))
    device = roofline.device_curves(NODE_SIZE)
    no_graph: Any = None  # The cost of one call reads only the lengths and the sizes.
    workload = Workload(no_graph, {}, 0, Lengths(prompt, response, prompt, response), 2, 1, NODE_SIZE)
    # With context parallelism a GPU has a share of each sequence, and joins the gradient reduction.
    layout = Layout(dp=dp * cp, tp=tp, pp=pp)
    if row["kind"] == "generate":
        generation = GenerationCost(shape, curves, device, workload, 1, layout)
        return float(generation.generate(row["batch"] / dp, math.inf, round_tokens=response))
    cost = InterleavedCost(shape, curves, device, workload, 1, layout, chunks=row.get("virtual_pp") or 1)
    count = row["global_batch"] // (dp * row["micro_batch"])
    return float(cost.update(row["micro_batch"] / cp, count, False))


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
