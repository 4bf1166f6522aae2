"""Whether a delta net runs on the kernels of fla-core. This needs no torch."""

import functools
from importlib import metadata

from packaging.requirements import Requirement

from real_hpc.backend.traits import DeviceTraits

FLA = Requirement("fla-core>=0.6.2,<0.7")
"""The releases whose calls we know. The extra `fla` installs one."""


@functools.cache
def fla_version() -> str | None:
    return next((each.version for each in metadata.distributions(name=FLA.name)), None)


def fla_obstacle(device: DeviceTraits, value_bytes: int, deterministic: bool) -> str | None:
    """Why a delta net runs in plain torch, or None if it runs on fla's kernels."""
    if not device.fla_takes(value_bytes):
        return "fla-core is only for bfloat16 on GPUs"
    if deterministic:
        return "fla-core chooses its kernels by timing them, which runtime.deterministic rules out"
    if (version := fla_version()) is None:
        return f"fla-core is not installed; run pip install '{FLA}'"
    if not FLA.specifier.contains(version, prereleases=True):
        return f"fla-core is {version}; run pip install '{FLA}'"
    return None
