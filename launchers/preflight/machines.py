"""What the login node can find out about the machines that will run a job."""

import contextlib
import hashlib
import math
import re
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from real_hpc.backend.device import device_memory_bytes, device_name
from real_hpc.core.config import ClusterConfig, Config
from real_hpc.core.errors import UserError, warn
from real_hpc.core.files import write_atomically
from real_hpc.inputs import Inputs
from real_hpc.launchers.slurm.allocation import current_allocation, uses_current_allocation
from real_hpc.launchers.slurm.directives import (
    CORE_OPTIONS,
    CORES_PER_GPU,
    default_memory_gb,
    is_chosen,
    job_minutes,
    job_options,
    requested_memory_bytes,
)
from real_hpc.launchers.slurm.queue import ask_slurm
from real_hpc.launchers.slurm.units import gpus_of
from real_hpc.planning.profiling.cache import describe_software


class _NodeKind(NamedTuple):
    cores: str
    resources: str
    features: str


def threads_per_rank(cluster: ClusterConfig) -> int:
    """The number of threads that each rank gets when all ranks share this machine."""
    return max(1, len(psutil.Process().cpu_affinity()) // cluster.world_size)


def warn_of_torch_without_cuda(clusters: list[ClusterConfig]) -> None:
    """This only warns, because a site's template or profile may give the compute nodes another torch."""
    use_our_python = (each for each in clusters if not (each.python or each.wrapper))
    if torch.version.cuda is None and any(each.device == "cuda" for each in use_our_python):
        warn(
            f"the jobs ask for GPUs, and will fail if they get this torch {torch.__version__}, which has no "
            "CUDA. Install a CUDA build, name another Python in cluster.python, or set cluster.device=cpu"
        )


def describe_machines(
    config: Config, inputs: Inputs, *, contact_slurm: bool, listings: dict[str, str] | None = None
) -> None:
    """Records the machines in `inputs`. `listings` keeps Slurm's answers for the other points of a sweep."""
    listings = {} if listings is None else listings
    _limit_cores_to_node(config, contact_slurm, listings)
    inputs.hardware, inputs.device_memory_bytes = _describe_hardware(config, contact_slurm, listings)
    inputs.software = describe_software(config.cluster)
    inputs.node_memory_bytes = node_memory_bytes(config)
    inputs.job_minutes = job_minutes(config)


def _list_nodes(partition: str | None, listings: dict[str, str], *, patiently: bool = True) -> str:
    """Lists the cluster, partition, cores, generic resources and features of each kind of node."""
    key = partition or ""
    if key not in listings:
        only = [f"--partition={partition}"] if partition else []
        command = ["sinfo", "--noheader", "--exact", "--format=%V %R %c %G %f", *only]
        listed = ask_slurm(*command, patiently=patiently)
        listings[key] = "; ".join(sorted(set(listed.splitlines())))
    return listings[key]


def _limit_cores_to_node(config: Config, needs_slurm: bool, listings: dict[str, str]) -> None:
    cluster = config.cluster
    if cluster.launcher != "slurm" or cluster.device != "cuda" or is_chosen(cluster, CORE_OPTIONS):
        return
    with contextlib.suppress(UserError):  # `plan` and `render` must work where Slurm is unreachable.
        cores = _cores_per_node(config, needs_slurm, listings)
        if cores < CORES_PER_GPU * cluster.node_size:
            cluster.execute.cpus_per_task = max(1, int(cores) // cluster.node_size)


def _cores_per_node(config: Config, needs_slurm: bool, listings: dict[str, str]) -> float:
    """The fewest cores of any node that could run the job, or infinity if Slurm lists no such node."""
    cluster = config.cluster
    if uses_current_allocation(cluster):
        return current_allocation().cores_per_node
    options = job_options(config, "execute")
    listing = _list_nodes(options.get("partition"), listings, patiently=needs_slurm)
    kinds = [_NodeKind(*fields) for fields in re.findall(r" (\d+)\+? (\S+) ([^\s;]+)(?:;|$)", listing)]
    # A filter that leaves no node is skipped: a site may list no GPUs, and a constraint may be an expression.
    kinds = [kind for kind in kinds if gpus_of(kind.resources) >= cluster.node_size] or kinds
    kinds = [kind for kind in kinds if f":{cluster.gpu_type}:" in kind.resources] or kinds
    kinds = [kind for kind in kinds if options.get("constraint") in kind.features.split(",")] or kinds
    return min((int(kind.cores) for kind in kinds), default=math.inf)


def _describe_hardware(
    config: Config, contact_slurm: bool, listings: dict[str, str]
) -> tuple[str, int | None]:
    """A text that identifies this hardware in the profile cache, and the bytes per device if known."""
    cluster = config.cluster
    on_cpu = cluster.device == "cpu"
    if cluster.launcher == "local":
        threads = f", {threads_per_rank(cluster)} threads" if on_cpu else ""
        memory_bytes = device_memory_bytes(cluster.device, cluster.world_size)
        return f"local: {device_name(cluster.device)}{threads}", memory_bytes
    options = job_options(config, "execute")
    partition = options.get("partition")
    constraint = options.get("constraint")
    cores = f"{cluster.execute.cpus_per_task or 1} cores" if on_cpu else ""
    request = ", ".join(fact for fact in ("slurm", partition, constraint, cluster.gpu_type, cores) if fact)

    # The login node cannot see the devices, so Slurm's description of them is used. It is cached for
    # `plan` and `render`, which must work where Slurm is unreachable.
    cached = Path(config.profile.cache_dir, f"nodes-{hashlib.sha256(request.encode()).hexdigest()[:20]}.txt")
    nodes = cached.read_text() if cached.exists() else ""
    if contact_slurm and nodes != _list_nodes(partition, listings):
        nodes = _list_nodes(partition, listings)
        with contextlib.suppress(OSError):  # The home folder may be read-only.
            write_atomically(cached, nodes)
    node_bytes = requested_memory_bytes(config) or default_memory_gb(cluster, "execute") * 2**30
    is_known = on_cpu and cluster.execute.memory_gb != 0
    return f"{request}: {nodes}", node_bytes // cluster.node_size if is_known else None


def node_memory_bytes(config: Config) -> int | None:
    """The host memory of a GPU node, if known. On a CPU, the device's memory limit covers the host too."""
    cluster = config.cluster
    if cluster.device == "cpu":
        return None
    if cluster.launcher == "local" and cluster.hardware is None:
        return psutil.virtual_memory().total // cluster.nodes
    requested = requested_memory_bytes(config) if cluster.launcher == "slurm" else 0
    data_sheet_gb = cluster.hardware.host_memory_gb if cluster.hardware else None
    return requested or int((data_sheet_gb or 0) * 2**30) or None
