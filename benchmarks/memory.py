"""Compares the memory estimates of single calls with their traced peaks.

python -m benchmarks.memory                                  small models on CPU
STANDIN_VALUE_LIMIT=4194304 tests/standin/run .venv-cuda/bin/python -m benchmarks.memory      8B and 70B

One rank of a layout runs against torch's fake process group, so no other rank is needed. On CUDA the
peak is what torch's allocator reserved. Traces leave out the optimizer's step, which allocates nothing.
"""

import argparse
import dataclasses
import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import known, planned_experiment, print_table
from benchmarks.shortcuts import long_bursts, skewed_routing
from real_hpc.backend.device import DTYPES, claim_device, release_cached_memory
from real_hpc.backend.traits import TRAITS
from real_hpc.core.config import OptimizerConfig
from real_hpc.generation.builtin.engine import BuiltinEngine
from real_hpc.generation.interface import Capacity
from real_hpc.generation.sampling import Sampling, sequence_keys
from real_hpc.models.stage import Stage
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.calls import needed_bytes, priced_rows
from real_hpc.planning.plans.batching import batching_of
from real_hpc.planning.plans.plan import CallPlan, cache_tokens
from real_hpc.planning.plans.workload import Workload
from real_hpc.planning.profiling.self_check import generate_groups
from real_hpc.training.optimizer import ShardedAdam
from real_hpc.training.pipeline import Pipeline
from real_hpc.training.rows import Rows

SMOL = "actor.path=HuggingFaceTB/SmolLM2-135M"
GPT2 = "actor.path=distilbert/distilgpt2"
L8 = "model@actor=llama3_8b"
L70 = "model@actor=llama3_70b"
Q8 = "model@actor=qwen3_8b"
Q30 = "model@actor=qwen3_30b_a3b"
Q9 = "model@actor=qwen3_5_9b generation.engine=vllm"
Q35 = "model@actor=qwen3_5_35b_a3b generation.engine=vllm"
DAPO = "model@actor=qwen2_5_32b max_prompt_length=2048 generation.max_new_tokens=20480"
LONG_RESPONSES = f"{L8} max_prompt_length=2048 generation.max_new_tokens=129024"
LONG_PROMPTS = f"{L8} max_prompt_length=32768 generation.max_new_tokens=256"
# Model, dtype, context, prompts, responses, call, layout, micro-batches, recomputation, any budget.
# A layout is dp, tp and pp, and may go on with cp, ep and whether it has ZeRO-3.
CASES: list[tuple[Any, ...]] = [
    (SMOL, "float32", 128, 4, 1, "actor_train", (1, 1, 1), 1, 0),
    (SMOL, "float32", 128, 2, 4, "actor_train", (2, 3, 1), 1, 1),
    (SMOL, "float32", 256, 8, 1, "reference_infer", (1, 1, 1), 1, 0),
    (SMOL, "float32", 128, 4, 8, "actor_generate", (1, 1, 1), 1, 0),
    (GPT2, "float32", 256, 6, 1, "critic_train", (1, 2, 2), 3, 0),
    (GPT2, "bfloat16", 16, 1, 1, "actor_train", (1, 1, 1), 1, 0),
    (L8, "bfloat16", 2048, 32, 1, "actor_train", (8, 1, 1), 4, 1),
    (L8, "bfloat16", 2048, 16, 1, "actor_train", (2, 4, 1), 2, 0),
    (L8, "bfloat16", 8192, 4, 1, "critic_train", (1, 2, 4), 4, 0),
    (L8, "bfloat16", 2048, 4, 8, "actor_train", (4, 4, 1), 1, 0),
    (L8, "bfloat16", 8192, 16, 1, "reference_infer", (1, 1, 1), 2, 0),
    (L8, "bfloat16", 2048, 256, 1, "actor_generate", (4, 2, 1), 1, 0),
    (L70, "bfloat16", 2048, 32, 1, "actor_train", (4, 8, 4), 4, 0),
    (L70, "bfloat16", 8192, 16, 1, "actor_train", (2, 4, 8), 8, 1),
    (L70, "bfloat16", 2048, 64, 1, "critic_infer", (1, 4, 2), 2, 0),
    (L70, "bfloat16", 2048, 64, 4, "actor_generate", (1, 8, 2), 8, 0),
    (L8, "bfloat16", 16384, 4, 8, "actor_generate", (1, 1, 1), 2, 0),
    (L8, "bfloat16", 32768, 1, 4, "actor_train", (1, 8, 1), 1, 1),
    (Q8, "bfloat16", 16384, 1, 8, "actor_train", (4, 4, 1), 1, 1),
    (Q8, "bfloat16", 16384, 1, 8, "reference_infer", (1, 1, 1), 1, 0),
    (Q8, "bfloat16", 4096, 2, 1, "actor_train", (8, 2, 1), 1, 0),
    (Q8, "bfloat16", 16384, 1, 8, "actor_train", (4, 4, 1), 1, 1, 32768),
    (Q8, "bfloat16", 16384, 1, 8, "reference_infer", (1, 1, 1), 1, 0, 24576),
    # One rank of the plan that the search gives the DAPO recipe on 16 nodes, with one minibatch.
    (DAPO, "bfloat16", 22528, 32, 16, "actor_train", (16, 8, 1), 1, 0, 22528),
    (L8, "float32", 4096, 1, 2, "actor_train", (4, 4, 1), 1, 0),
    (L8, "float32", 2048, 4, 1, "actor_train", (4, 4, 1), 1, 0),
    (SMOL, "float32", 128, 8, 1, "actor_train", (4, 1, 1, 1, 1, True), 2, 1),
    (L8, "bfloat16", 2048, 16, 1, "actor_train", (4, 1, 1, 1, 1, True), 2, 1),
    (L8, "bfloat16", 4096, 128, 1, "actor_train", (64, 1, 1, 1, 1, True), 2, 0),
    (L8, "bfloat16", 8192, 128, 1, "actor_train", (64, 1, 1, 1, 1, True), 2, 1),
    (L8, "bfloat16", 8192, 32, 1, "reference_infer", (8, 1, 1, 1, 1, True), 2, 0),
    (f"{Q8} lora.rank=32", "bfloat16", 16384, 16, 1, "actor_train", (8, 1, 1, 1, 1, True), 2, 1),
    (L70, "bfloat16", 4096, 64, 1, "actor_train", (32, 1, 1, 1, 1, True), 2, 1),
    (L70, "bfloat16", 4096, 32, 1, "actor_train", (8, 4, 2, 1, 1, True), 4, 0),
    (L8, "bfloat16", 512, 128, 1, "actor_train", (64, 1, 1, 1, 1, True), 2, 1),
    (Q30, "bfloat16", 8192, 32, 1, "actor_train", (16, 1, 1, 1, 8, True), 2, 1),
    (Q30, "bfloat16", 4096, 32, 1, "actor_train", (16, 1, 1, 1, 16), 2, 0),
    (Q30, "bfloat16", 16384, 16, 2, "actor_train", (16, 1, 1, 1, 8), 1, 1),
    (Q30, "bfloat16", 8192, 16, 2, "actor_train", (4, 2, 2, 1, 4), 4, 0),
    (Q30, "bfloat16", 16384, 16, 4, "reference_infer", (16, 1, 1, 1, 8), 1, 0),
    (Q30, "bfloat16", 16384, 4, 2, "reference_infer", (4, 4, 1, 1, 4), 1, 0),
    (Q30, "bfloat16", 2048, 32, 8, "actor_generate", (2, 8, 1, 1, 8), 1, 0),
    (Q9, "bfloat16", 4096, 1, 4, "actor_train", (4, 4, 1), 1, 0),
    (Q9, "bfloat16", 16384, 4, 1, "actor_train", (4, 2, 1), 1, 1),
    (Q9, "bfloat16", 8192, 1, 4, "reference_infer", (1, 1, 1), 1, 0),
    (Q35, "bfloat16", 4096, 16, 2, "actor_train", (16, 1, 1, 2, 16), 1, 0),
    (LONG_RESPONSES, "bfloat16", 131072, 1, 2, "actor_train", (1, 4, 1, 4), 1, 1, 131072),
    (LONG_RESPONSES, "bfloat16", 131072, 1, 2, "actor_train", (1, 1, 1, 16, 1, True), 1, 1, 131072),
    (LONG_PROMPTS, "bfloat16", 36864, 1, 16, "actor_train", (2, 2, 1, 4), 1, 0, 36864),
]


class Tracer(TorchDispatchMode):
    """Counts the bytes of live storages."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self.peak = 0
        self._sizes: dict[int, int] = {}
        resize = torch.UntypedStorage.resize_

        def resize_and_count(storage: Any, size_bytes: int) -> None:
            resize(storage, size_bytes)
            self._count(storage)

        # ZeRO-3 and offloads resize storages, which is no operator.
        self._resizing = patch.object(torch.UntypedStorage, "resize_", resize_and_count)

    def __enter__(self) -> "Tracer":
        self._resizing.start()
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        self._resizing.stop()
        super().__exit__(*details)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.device.type != "meta" and not leaf.is_mkldnn:
                self._count(leaf.untyped_storage())
            elif isinstance(leaf, torch.Tensor) and leaf.is_mkldnn:
                self.now += leaf.numel() * leaf.itemsize  # a packed weight has no storage to follow
        return result

    def _count(self, storage: Any) -> None:
        if storage._cdata not in self._sizes:
            weakref.finalize(storage, self._forget, storage._cdata)
        self.now += storage.nbytes() - self._sizes.get(storage._cdata, 0)
        self._sizes[storage._cdata] = storage.nbytes()
        self.peak = max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)


@contextmanager
def _peak(device: torch.device, peaks: list[int]) -> Iterator[None]:
    if device.type == "cpu":
        with Tracer() as tracer:
            yield
        peaks.append(tracer.peak)
        return
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with long_bursts():
        yield
    peaks.append(torch.cuda.max_memory_reserved())


def _run_call(
    workload: Workload, name: str, plan: CallPlan, device: torch.device, dtype: torch.dtype
) -> None:
    groups = known(GroupFactory(device).groups(plan.layout))
    call = workload.graph.calls[name]
    lengths = workload.lengths
    prompts = workload.replica_prompts(name, plan.layout.dp)
    batching = batching_of(workload, plan)
    prompt = torch.arange(prompts)[:, None].repeat(1, lengths.max_prompt)
    response = torch.ones(prompts, call.responses, lengths.max_response, dtype=torch.long)
    rows = Rows.of_groups(prompt, response)
    if batching.budget:
        rows = rows.split_groups()
    stage = Stage(workload.shape_of(name), groups, device, dtype)
    pipeline = Pipeline(stage, groups, 1.0)
    if call.kind == "train":
        optimizer = ShardedAdam(pipeline, OptimizerConfig())
        release_cached_memory(device)
        options: dict[str, Any] = {"with_gradients": optimizer.module, "recompute": plan.recompute}
        options["with_entropy"] = stage.shape.head == "lm"  # as the policy loss asks
        pipeline.run(rows, batching, lambda _, output, entropy: output.sum(), **options)
    elif call.kind == "infer":
        pipeline.run(rows, batching, lambda *_: None)
    else:
        engine = BuiltinEngine(stage, groups, Capacity(known(plan.cache_tokens)))
        keys = sequence_keys("", range(prompts), call.responses)
        generate_groups(engine, prompt, keys, Sampling(lengths.max_response, top_p=0.9))


def compare(case: tuple[Any, ...], device: torch.device) -> tuple[int, float]:
    """The traced peak of the fullest stage, and its estimate."""
    model, dtype, context, prompts, responses, name, degrees, count, recompute, *budget = case
    settings = f"dtype={dtype} context_length={context} batch_size={prompts} algorithm.group_size={responses}"
    workload = planned_experiment(
        *model.split(), "cluster=dgx_h100", "algorithm.minibatches=1", *settings.split()
    ).workload
    workload = dataclasses.replace(workload, device=TRAITS[device.type])
    peaks: list[int] = []
    layout = Layout(0, *degrees)
    plan = CallPlan(layout, count, recompute, micro_batch_tokens=next(iter(budget), None))
    plan = dataclasses.replace(plan, cache_tokens=cache_tokens(workload, name, plan))
    for stage in {0, min(1, layout.pp - 1), layout.pp - 1}:
        dist.init_process_group(
            "fake", store=FakeStore(), rank=stage * layout.stage_size, world_size=layout.size
        )
        with _peak(device, peaks), skewed_routing(layout.ep, workload.expert_skew):
            _run_call(workload, name, plan, device, DTYPES[dtype])
        dist.destroy_process_group()
    return max(peaks), float(needed_bytes(priced_rows(workload, None, name, plan))[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", type=int, default=range(len(CASES)), help="case numbers, from 0")
    device = claim_device("cuda" if torch.cuda.is_available() else "cpu", 0)
    rows = []
    for case in (CASES[number] for number in parser.parse_args().only):
        model, dtype, context, prompts, responses, name, layout, count, recompute, *budget = case
        if (model in (SMOL, GPT2)) == (device.type == "cpu"):
            traced, estimate = compare(case, device)
            label = model.split()[0].split("=")[1].split("/")[-1] + ", float32" * (dtype == "float32")
            setting = "/".join(map(str, layout[:5])) + ", ZeRO-3" * Layout(0, *layout).zero3
            setting += f", {count} micro" + ", recompute" * recompute
            setting += "".join(f", {tokens:,} tokens" for tokens in budget)
            figures = traced / 2**30, estimate / 2**30, 100 * (estimate / traced - 1)
            rows.append([label, name, f"{prompts} x {responses} x {context:,}", setting, *figures])
    print_table(["model", "call", "batch", "dp/tp/pp/cp/ep", "traced GiB", "estimate GiB", "over, %"], rows)


if __name__ == "__main__":
    main()
