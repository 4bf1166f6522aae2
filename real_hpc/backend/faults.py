"""Reads the errors of CUDA and its libraries, which torch passes on as text. This file needs no torch."""

import re
from importlib import metadata

from packaging.version import Version

_NO_MEMORY = re.compile(
    r"CUDA (driver |runtime )?error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|Triton Error \[CUDA\]: out of memory"  # in vLLM
    r"|CU[A-Z]+_\w*ALLOC(ATION)?_FAILED"  # cuBLAS, cuDNN and the other libraries
    r"|Cuda failure (2\b|'out of memory')|Failed to CUDA (calloc|malloc)",  # NCCL
    re.IGNORECASE,
)
_OLD_DRIVER = re.compile(
    "driver on your system is too old|driver version is insufficient|compiled with an unsupported toolchain"
    "|forward compatibility was attempted"
)
_WRONG_BUILD = re.compile("not compiled with CUDA enabled|no kernel image is available")
_FOUND_VERSION = re.compile(r"found version (\d+)")
_INDEX = "https://download.pytorch.org/whl"


def lacks_memory_outside_torch(error: BaseException) -> bool:
    """Whether the driver, cuBLAS or NCCL ran out of device memory. torch's allocator has its own error."""
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


def setup_mistake(error: BaseException) -> str | None:
    """The cause and its remedy, if the error comes from the build of torch or the request for GPUs."""
    if not isinstance(error, RuntimeError | AssertionError):
        return None
    text = str(error)
    if _OLD_DRIVER.search(text):
        return _old_driver(text)
    if _WRONG_BUILD.search(text):
        return (
            f"torch {metadata.version('torch')} has no kernels for this GPU. Run `{_install('cu130')}`, "
            "or take cu126 in place of cu130 for a V100 or a driver before version 580"
        )
    if "Duplicate GPU detected" in text:
        return "two ranks were given the same GPU; check cluster.devices_per_node and cluster.gpu_request"
    return None


def _old_driver(text: str) -> str:
    """A build for CUDA 12 runs on every driver for CUDA 12, whatever their minor versions."""
    problem = f"the NVIDIA driver is too old for torch {metadata.version('torch')}"
    remedy = f"Run `{_install('cu126')}`, or ask the site for driver 580 or later"
    if found := _FOUND_VERSION.search(text):
        major, rest = divmod(int(found[1]), 1000)
        problem += f": it supports CUDA {major}.{rest // 10}"
        if major < 12:
            remedy = f"Ask the site for driver 525 or later, and then run `{_install('cu126')}`"
    return f"{problem}. {remedy}"


def _install(build: str) -> str:
    release = Version(metadata.version("torch")).base_version
    return f"pip install torch=={release}+{build} --index-url {_INDEX}/{build}"
