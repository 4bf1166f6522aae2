"""What a rank holds between updates and at its peak, alone and as one of four replicas.

python -m benchmarks.zero3

Real CPU ranks make two updates of a model with random weights, on 16 tokens each. The tensors' bytes are
traced, and the growth of the process's resident memory is the operating system's count of the same.
"""

import ctypes
import gc
import os
import tempfile
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from benchmarks.common import known, planned_experiment, print_table
from benchmarks.memory import Tracer
from real_hpc.backend.device import claim_device
from real_hpc.core.config import OptimizerConfig
from real_hpc.core.files import read_json, write_json
from real_hpc.models.spec import ModelShape
from real_hpc.models.stage import Stage
from real_hpc.models.weights import RandomWeights
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.batching import Batching
from real_hpc.training.optimizer import ShardedAdam
from real_hpc.training.pipeline import Pipeline
from real_hpc.training.rows import Rows
from real_hpc.training.training import Minibatch, update

MODEL = "actor.path=HuggingFaceTB/SmolLM2-135M"
LAYOUTS = {"one rank": Layout(), "dp=4": Layout(dp=4), "dp=4, ZeRO-3": Layout(dp=4, zero3=True)}


def _train(rank: int, shape: ModelShape, layout: Layout, scratch: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    device = claim_device("cpu", rank)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=layout.size)
    groups = known(GroupFactory(device).groups(layout))
    tokens = torch.randint(shape.vocab, (1, 16))
    batch = Minibatch(Rows.of_groups(tokens[:, :8], tokens[:, None, 8:]), torch.tensor([8]))
    torch.optim.AdamW([torch.zeros(1)])  # The first optimizer imports much of torch.
    resident = psutil.Process().memory_info().rss
    with Tracer() as tracer:
        pipeline = Pipeline(Stage(shape, groups, device, torch.float32), groups, 1.0)
        optimizer = ShardedAdam(pipeline, OptimizerConfig())
        pipeline.stage.load(RandomWeights(0))
        for _ in range(2):
            update(pipeline, optimizer, batch, lambda out, _: {"loss": -out.sum()}, 1e-5, Batching(1), False)
        optimizer.gather_weights()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # A CPU rank otherwise keeps freed pages for reuse.
    grown = psutil.Process().memory_info().rss - resident
    write_json(scratch / f"{rank}.json", {"static": tracer.now, "resident": grown, "peak": tracer.peak})
    dist.barrier()


def measure(shape: ModelShape, layout: Layout) -> list[int]:
    """The fullest rank's static bytes, its growth in resident bytes, and its peak."""
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_train, (shape, layout, Path(scratch)), nprocs=layout.size)
        ranks = [read_json(Path(scratch, f"{rank}.json")) for rank in layout.ranks]
    return [max(rank[key] for rank in ranks) for key in ("static", "resident", "peak")]


def main() -> None:
    shape = planned_experiment(*MODEL.split(), "cluster=dgx_h100").workload.shape_of("actor_train")
    results = {label: measure(shape, layout) for label, layout in LAYOUTS.items()}
    rows = []
    for label, figures in results.items():
        pairs = ((own / 2**20, own / alone) for own, alone in zip(figures, results["one rank"]))
        rows.append([label, *(value for pair in pairs for value in pair)])
    print_table(["layout", "static MiB", "share", "resident MiB", "share", "peak MiB", "share"], rows)


if __name__ == "__main__":
    main()
