"""The memory estimate against traced peaks of our engine: real tensors for small models, fake ones for large.

python -m benchmarks.memory

One rank of a layout runs against torch's fake process group, so no other rank is needed. A fake
trace makes CUDA's choices but for the flash kernel, in whose place it has SDPA on padded blocks. Traces
leave out the optimizer's step, which allocates nothing.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.common import planned_experiment, print_table
from real_hpc.backend import attention
from real_hpc.backend.decode_attention import masked_attention
from real_hpc.backend.device import DTYPES
from real_hpc.backend.megatron import P2PCommunicator
from real_hpc.config import OptimizerConfig
from real_hpc.engine import decoder
from real_hpc.engine.groups import GroupFactory
from real_hpc.engine.optimizer import ShardedAdam
from real_hpc.engine.pipeline import Pipeline
from real_hpc.estimate.cost import Strategy
from real_hpc.estimate.memory import call_memory
from real_hpc.generation.sampling import Sampling, sequence_keys
from real_hpc.models.stage import Stage
from real_hpc.shapes import block_rows
from real_hpc.sharding import Layout

SMOL, GPT2 = "actor.path=HuggingFaceTB/SmolLM2-135M", "actor.path=distilbert/distilgpt2"
L8, L70 = "model@actor=llama3_8b", "model@actor=llama3_70b"
# Model, dtype, context, prompts, responses, call, (dp, tp, pp), micro-batches, recomputation.
CASES = [
    (SMOL, "float32", 128, 4, 1, "actor_train", (1, 1, 1), 1, 0),
    (SMOL, "float32", 128, 2, 4, "actor_train", (2, 3, 1), 1, 1),
    (SMOL, "float32", 256, 8, 1, "reference_infer", (1, 1, 1), 1, 0),
    (SMOL, "float32", 256, 4, 8, "actor_generate", (1, 1, 1), 1, 0),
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
    (L70, "bfloat16", 2048, 64, 4, "actor_generate", (1, 8, 2), 2, 0),
]


class Tracer(TorchDispatchMode):
    """Counts the bytes of live storages.

    With `fake`, floating-point tensors have no data, while token ids and indices keep theirs.
    """

    def __init__(self, fake: bool) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._seen: set[int] = set()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True) if fake else None

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.namespace == "c10d" and self._fake:
            # The fake group moves nothing anyway, and not all collectives take fake tensors.
            return function(*tree_map_only(torch.Tensor, lambda _: torch.zeros(0), args), **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        dtype = kwargs.get("dtype") or (tensors[0].dtype if tensors else torch.long)
        creates = self._fake is not None and dtype.is_floating_point and not any(t.is_meta for t in tensors)
        with self._fake if creates else contextlib.nullcontext():
            result = function(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.device.type != "meta":
                self._count(leaf.untyped_storage())
        return result

    def _count(self, storage: Any) -> None:
        if storage._cdata not in self._seen:
            self._seen.add(storage._cdata)
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._forget, storage._cdata, storage.nbytes())

    def _forget(self, key: int, size_bytes: int) -> None:
        self._seen.discard(key)
        self.now -= size_bytes


@contextlib.contextmanager
def _choices_of_cuda() -> Iterator[None]:
    with (
        patch("real_hpc.backend.attention.matmul_attention", attention._sdpa),
        patch("real_hpc.engine.kv_cache.decode_attention", masked_attention),
        patch("real_hpc.models.vocabulary.block_rows", lambda width, **_: block_rows(width, on_cpu=False)),
        patch("real_hpc.backend.megatron.block_rows", lambda *_, **__: 2**30),
    ):
        yield


def trace(
    workload: Any, name: str, strategy: Strategy, stage_number: int, dtype: torch.dtype, fake: bool
) -> int:
    layout, device = Layout(0, strategy.dp, strategy.tp, strategy.pp), torch.device("cpu")
    dist.init_process_group(
        "fake", store=FakeStore(), rank=layout.rank(0, 0, stage_number), world_size=layout.size
    )
    groups, call, lengths = GroupFactory(device).groups(layout), workload.graph.calls[name], workload.lengths
    prompts, count = map(int, strategy.split(call, workload.batch_size))
    shape, largest = workload.shape_of(name), -(-prompts // count)
    prompt = torch.ones(prompts, lengths.max_prompt, dtype=torch.long)
    response = torch.ones(prompts, call.responses, lengths.max_response, dtype=torch.long)
    # No neighbour sends the activations' shape, so it is worked out here.
    tokens = largest * (lengths.max_prompt + call.responses * (lengths.max_response - 1))
    size = [-(-tokens // layout.tp) if call.kind == "train" else tokens, 1, shape.hidden]
    with (
        _choices_of_cuda() if fake else contextlib.nullcontext(),
        Tracer(fake) as tracer,
        patch.object(P2PCommunicator, "_communicate_shapes", return_value=(size, size)),
    ):
        stage = Stage(shape, groups.tp, layout.pp, stage_number, device, dtype)
        pipeline = Pipeline(stage, groups, 1.0)
        if call.kind == "train":
            optimizer = ShardedAdam(pipeline, OptimizerConfig())
            pipeline.run(
                prompt,
                response,
                count,
                lambda output, _: output.sum(),
                with_gradients=optimizer.module,
                recompute=strategy.recompute,
            )
        elif call.kind == "infer":
            pipeline.run(prompt, response, count, lambda output, _: None)
        else:
            packed = [] if fake else stage.matrices()
            tracer.now += sum(weight.nbytes for weight in packed)  # a packed copy has no storage to count
            with torch.no_grad():
                keys, settings = (
                    sequence_keys("", range(largest), call.responses),
                    Sampling(lengths.max_response, top_p=0.9),
                )
                wave = [
                    decoder.Decoder(stage, prompt[:largest], keys, settings)
                    for _ in range(min(count, layout.pp))
                ]
                for each in wave * 2:  # the prefill and one step; later steps allocate no more
                    each.inbox()
                    each.advance()
    dist.destroy_process_group()
    return tracer.peak


def main() -> None:
    rows = []
    for model, dtype, context, prompts, responses, name, layout, count, recompute in CASES:
        settings = [
            f"dtype={dtype}",
            f"context_length={context}",
            f"batch_size={prompts}",
            f"algorithm.group_size={responses}",
        ]
        workload = planned_experiment(
            model, "cluster=dgx_h100", "algorithm.minibatches=1", *settings
        ).workload
        strategy, fake = Strategy(*layout, count, recompute), model in (L8, L70)
        workload = dataclasses.replace(workload, on_cpu=not fake)
        stages = {0, min(1, layout[2] - 1), layout[2] - 1}
        traced = max(trace(workload, name, strategy, stage, DTYPES[dtype], fake) for stage in stages)
        memory = call_memory(workload, name, strategy)
        estimate = float(memory.weights + memory.state + memory.active)
        setting = f"{'/'.join(map(str, layout))}, {count} micro" + ", recompute" * recompute
        label = model.split("=")[1].split("/")[-1]
        rows.append(
            [
                label,
                name,
                setting,
                "fake" if fake else "real",
                traced / 2**30,
                estimate / 2**30,
                100 * (estimate / traced - 1),
            ]
        )
    print_table(["model", "call", "dp/tp/pp", "tensors", "traced GiB", "estimate GiB", "over, %"], rows)


if __name__ == "__main__":
    main()
