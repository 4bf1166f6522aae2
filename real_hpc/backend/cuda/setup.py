"""Settings for a rank's GPU, and the check that the GPU can run our kernels."""

import os
import platform
import resource

import torch

from real_hpc.backend.environment import export_defaults
from real_hpc.backend.faults import lacks_memory_outside_torch, setup_mistake
from real_hpc.core.errors import UserError

_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def claim_gpu(local_rank: int) -> torch.device:
    export_defaults()
    _allow_most_locked_memory()
    choose_kernels()  # The stand-in driver keeps the kernels that it finds when CUDA starts.
    device = torch.device("cuda", _own_index(local_rank))
    _create_context(device)
    settings = next(filter(None, map(os.environ.get, _ALLOCATOR_VARIABLES)), "")
    if "expandable_segments" not in settings:
        # Micro-batches of varying sizes would otherwise fragment the allocator's memory.
        prefix = f"{settings}," if settings else ""
        torch._C._accelerator_setAllocatorSettings(f"{prefix}expandable_segments:True")
    return device


def _allow_most_locked_memory() -> None:
    """Slurm passes on the login shell's soft limit, which is often too low for InfiniBand's buffers."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def _own_index(local_rank: int) -> int:
    visible = torch.cuda.device_count()
    if visible == 1 and "CUDA_VISIBLE_DEVICES" in os.environ:
        return 0  # Some sites show each task only its own GPU. NCCL refuses ranks that share a GPU.
    if local_rank >= visible:
        if torch.version.cuda is None:
            start_driver()  # This raises, and names the build to install.
        raise UserError(
            f"cluster.device=cuda needs a GPU for local rank {local_rank}, but {platform.node()} shows "
            f"{visible}; check cluster.devices_per_node and cluster.gpu_request"
        )
    return local_rank


def start_driver() -> None:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        if mistake := setup_mistake(error):
            raise UserError(mistake) from None
        raise


def _create_context(device: torch.device) -> None:
    start_driver()
    try:
        torch.cuda.set_device(device)
        torch.cuda.mem_get_info(device)
    except RuntimeError as error:
        if not lacks_memory_outside_torch(error):
            raise
        # No smaller plan would help, so this error must count against the node.
        raise RuntimeError(f"CUDA error: another process has filled the memory of {device}") from None


def choose_kernels() -> None:
    """cuDNN's attention builds a plan for every shape, and torch's Triton kernels need a C compiler."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    if compiled := getattr(torch.backends, "python_native", None):  # torch 2.11 has no such kernels
        for language in compiled.available_dsls:
            getattr(compiled, language).disable()


def make_gpu_deterministic() -> None:
    """Call this before the first matmul and the first collective, which read the variables."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    # A ring adds in a fixed order, and a switch that reduces does not.
    os.environ["NCCL_ALGO"] = "Ring"
    os.environ["NCCL_NVLS_ENABLE"] = "0"
    torch.use_deterministic_algorithms(True)
    # We read no memory before we write it, so filling each new tensor would only take time.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def check_gpu_supports(dtype: str) -> None:
    start_driver()
    major, minor = torch.cuda.get_device_capability()
    if dtype == "bfloat16" and major < 8:
        raise UserError(
            f"{torch.cuda.get_device_name()} has compute capability {major}.{minor}, and flash attention in "
            "bfloat16 needs 8.0 or more (A100 and later). Use a newer GPU, or dtype=float32"
        )
