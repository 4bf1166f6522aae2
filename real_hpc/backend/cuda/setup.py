"""Settings for a rank's GPU, and the check that it can run our kernels."""

import os
import platform

import torch

from real_hpc.backend.environment import export_defaults
from real_hpc.errors import UserError

_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def claim_gpu(local_rank: int) -> torch.device:
    export_defaults()
    if local_rank >= torch.cuda.device_count():
        raise UserError(
            f"cluster.device=cuda needs a GPU for local rank {local_rank}, but {platform.node()} shows "
            f"{torch.cuda.device_count()}; check cluster.devices_per_node and cluster.gpu_request"
        )
    torch.cuda.set_device(local_rank)
    settings = next(filter(None, map(os.environ.get, _ALLOCATOR_VARIABLES)), "")
    if "expandable_segments" not in settings:
        # Micro-batches of varying sizes would otherwise fragment the allocator's memory.
        torch._C._accelerator_setAllocatorSettings(
            ",".join(filter(None, [settings, "expandable_segments:True"]))
        )
    return torch.device("cuda", local_rank)


def check_gpu_supports(dtype: str) -> None:
    major, minor = torch.cuda.get_device_capability()
    if dtype == "bfloat16" and major < 8:
        raise UserError(
            f"{torch.cuda.get_device_name()} has compute capability {major}.{minor}, and flash attention in "
            "bfloat16 needs 8.0 or more (A100 and later). Use a newer GPU, or dtype=float32"
        )
