"""What the login node can find out about the machines that will run a job."""

import hashlib
from pathlib import Path

import psutil

from real_hpc.backend.device import device_memory_bytes, device_name
from real_hpc.config import ClusterConfig, Config
from real_hpc.files import write_atomically
from real_hpc.launchers.slurm.queue import ask_slurm
from real_hpc.launchers.slurm.scripts import host_memory_gb, stage_setting


def threads_per_rank(cluster: ClusterConfig) -> int:
    """For ranks that share this machine."""
    return max(1, len(psutil.Process().cpu_affinity()) // cluster.world_size)


def describe_hardware(config: Config, *, contact_slurm: bool) -> tuple[str, int | None]:
    """A text that identifies this hardware in the profile cache, and the bytes per device if known."""
    cluster = config.cluster
    on_cpu = cluster.device == "cpu"
    if cluster.launcher == "local":
        threads = f", {threads_per_rank(cluster)} threads" if on_cpu else ""
        memory_bytes = device_memory_bytes(cluster.device, cluster.world_size)
        return f"local: {device_name(cluster.device)}{threads}", memory_bytes
    partition, constraint = (stage_setting(cluster, "execute", name) for name in ("partition", "constraint"))
    cores = f"{cluster.execute.cpus_per_task or 1} cores" if on_cpu else ""
    request = ", ".join(fact for fact in ("slurm", partition, constraint, cluster.gpu_type, cores) if fact)

    # The login node cannot see the devices, so Slurm's description of them is used. It is cached for
    # `plan` and `render`, which must work where Slurm is unreachable.
    cached = Path(config.profile.cache_dir, f"nodes-{hashlib.sha256(request.encode()).hexdigest()[:20]}.txt")
    if contact_slurm:
        only = [f"--partition={partition}"] if partition else []
        listed = ask_slurm("sinfo", "--noheader", "--exact", "--format=%V %R %c %G %f", *only)
        write_atomically(cached, "; ".join(sorted(set(listed.splitlines()))))
    nodes = cached.read_text() if cached.exists() else ""
    memory_bytes = host_memory_gb(cluster, "execute") * 2**30 // cluster.node_size if on_cpu else 0
    return f"{request}: {nodes}", memory_bytes or None


def node_memory_bytes(cluster: ClusterConfig) -> int | None:
    """The host memory of a GPU node, if known. On CPU, the device memory limit already covers it."""
    if cluster.device == "cpu" or any(name.startswith("mem") for name in cluster.execute.directives):
        return None
    if cluster.launcher == "local" and cluster.hardware is None:
        return psutil.virtual_memory().total // cluster.nodes
    requested = host_memory_gb(cluster, "execute") if cluster.launcher == "slurm" else 0
    return int((requested or (cluster.hardware and cluster.hardware.host_memory_gb) or 0) * 2**30) or None
