"""Counts our kernels and the bytes that they move, and compares both with the analytic profile.

tests/standin/run .venv-cuda/bin/python -m benchmarks.kernels
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import known, planned_experiment, print_table
from real_hpc.backend.attention import Segment, packed_attention
from real_hpc.backend.collectives import world_group
from real_hpc.backend.cuda import fused
from real_hpc.backend.device import claim_device
from real_hpc.backend.megatron import megatron_scope
from real_hpc.generation.builtin.kv_cache import KVCache
from real_hpc.generation.sampling import Sampling, sample
from real_hpc.models.blocks.block import Work
from real_hpc.models.rotary import RotaryTable
from real_hpc.models.spec import ModelShape
from real_hpc.models.stage import Stage
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.layout import ONE_RANK
from real_hpc.planning.estimate.kernels import OUR_KERNELS
from real_hpc.planning.estimate.roofline import EXPERT_GRADIENT_BYTES
from tests import standin

TOKENS = 128
# These operators move nothing, or the roofline prices them by their arithmetic.
_UNCOUNTED = ("mm", "empty", "_unsafe_view")
# These operators touch only the rows that they are given.
_INDEXING = ("index_copy_", "index_select", "gather", "scatter_add_")


def _distinct_bytes(tensor: Tensor) -> int:
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride()) if stride) * tensor.itemsize


class _Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0

    def add(self, values: Any) -> None:
        self.bytes += sum(
            _distinct_bytes(x) for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_cuda
        )

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        if name in _INDEXING:
            self.add([args[-1] if function._schema.is_mutable else result] * 2)
        elif (
            function.namespace == "aten"
            and not function.is_view
            and not any(word in name for word in _UNCOUNTED)
        ):
            self.add((args[1:] if name == "copy_" else args, result))
        return result

    def counting(self, kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def counted(*inputs: Tensor) -> Tensor:
            result = kernel(*inputs)
            self.add((inputs, result))
            return result

        return counted


@contextmanager
def _counted(results: list[Work]) -> Iterator[None]:
    with ExitStack() as stack:
        traffic = stack.enter_context(_Traffic())
        before = standin.counters().kernels
        for name in ("_rotate", "_rotate_back", "_swiglu", "_swiglu_slope"):  # these bypass the dispatcher
            stack.enter_context(patch.object(fused, name, traffic.counting(getattr(fused, name))))
        yield
    results.append(Work(standin.counters().kernels - before, traffic.bytes / TOKENS))


def count(shape: ModelShape, device: torch.device) -> dict[str, Work]:
    """Counts the work of one layer and of the head, in bfloat16."""
    spec = shape.layers[0]
    stage = Stage(
        dataclasses.replace(shape, layers=(spec,)),
        ProcessGroups.of_one_rank(world_group()),
        device,
        torch.bfloat16,
    )
    parameter: Any
    for parameter in stage.parameters():
        parameter.main_grad = torch.empty_like(parameter, dtype=torch.float32)
    x = torch.zeros(TOKENS, shape.hidden, device=device, dtype=torch.bfloat16, requires_grad=True)
    ids = torch.arange(TOKENS, device=device)
    layer = stage.layers["0"]
    results: list[Work] = []
    angles = RotaryTable(
        known(spec.attention.rotary), spec.attention.head_dim, device, torch.bfloat16
    ).angles(ids)
    kernel = packed_attention([Segment(range(TOKENS))], spec.attention.head_dim, device, torch.bfloat16)
    decode = KVCache(stage, 1, 256).decode(torch.zeros(TOKENS, 64, dtype=torch.int32, device=device), ids)
    passes = {
        "layer": lambda: layer(x, angles, lambda _, q, k, v: kernel(q, k, v, None)),
        "head": lambda: stage.read_out(x, ids, ids, 1.0)[0],
    }
    with megatron_scope(device):
        passes["layer"]()  # the first use checks the fused kernels
        for forward in passes.values():
            with _counted(results):
                output = forward()
            with _counted(results):
                output.backward(output.detach())
            x.grad = None
    with torch.no_grad():
        with _counted(results):
            layer(x, angles, decode)
        with _counted(results):
            sample(stage.logits(x), ids, ids, Sampling(1))
    names = [f"{name}_{direction}" for name in passes for direction in ("forward", "backward")]
    return dict(zip([*names, "layer_decode", "head_decode"], results))


def compare(model: str, device: torch.device) -> list[tuple[str, Work, Work]]:
    shape = planned_experiment(f"model@actor={model}", "cluster=dgx_h100").workload.shape_of("actor_train")
    with standin.without_values(), patch("real_hpc.backend.pointwise.fused_kernels_work", return_value=True):
        counted = count(shape, device)
    layer = shape.layers[0]
    modelled = {}
    for kind in ("forward", "backward", "decode"):
        modelled[f"layer_{kind}"] = OUR_KERNELS.layer(layer, kind, ONE_RANK, 2)
        modelled[f"head_{kind}"] = getattr(OUR_KERNELS, f"head_{kind}")(shape, ONE_RANK, 2)
    if experts := shape.expert_layers.get(0):  # adding up their gradients costs the same for any tokens
        # The count leaves out the bfloat16 value that the matmul writes.
        fixed_bytes = (EXPERT_GRADIENT_BYTES - 2) * experts.count * experts.expert_elements
        own = modelled["layer_backward"]
        modelled["layer_backward"] = own._replace(row_bytes=own.row_bytes + fixed_bytes / TOKENS)
    return [(name, work, modelled[name]) for name, work in counted.items()]


def main() -> None:
    device = claim_device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    rows = [
        [model, name, counted.kernels, modelled.kernels, counted.row_bytes / 1024, modelled.row_bytes / 1024]
        for model in ("llama3_8b", "qwen2_5_7b", "qwen3_8b", "olmo3_7b", "gemma3_4b", "qwen3_30b_a3b")
        for name, counted, modelled in compare(model, device)
    ]
    print_table(["model", "pass", "kernels", "in the profile", "KiB per token", "in the profile"], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
