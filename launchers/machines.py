"""What the login node can tell of the machines that will run a job."""

import shutil

import psutil

from real_hpc.backend.device import device_memory_bytes, device_name
from real_hpc.config import ClusterConfig
from real_hpc.launchers.scripts import host_memory_gb, stage_setting
from real_hpc.launchers.slurm_queue import ask_slurm


def threads_per_rank(cluster: ClusterConfig) -> int:
    """For ranks that share this machine."""
    return max(1, len(psutil.Process().cpu_affinity()) // cluster.world_size)


def describe_hardware(cluster: ClusterConfig) -> tuple[str, int | None]:
    """A text that tells this hardware from other in the profile cache, and a device's bytes if known."""
    on_cpu = cluster.device == "cpu"
    if cluster.launcher == "local":
        threads = f", {threads_per_rank(cluster)} threads" * on_cpu
        return f"local: {device_name(cluster.device)}{threads}", device_memory_bytes(
            cluster.device, cluster.world_size
        )
    # The login node cannot see the devices, so Slurm's description of them stands in.
    partition, nodes = stage_setting(cluster, "execute", "partition"), ""
    if shutil.which("sinfo"):
        listed = ask_slurm(
            "sinfo",
            "--noheader",
            "--format=%V %R %c %G %f",
            *([f"--partition={partition}"] if partition else []),
        )
        nodes = "; ".join(sorted(set(listed.splitlines())))
    threads = (cluster.execute.cpus_per_task or 1) if on_cpu else None
    facts = (nodes, partition, stage_setting(cluster, "execute", "constraint"), cluster.gpu_type, threads)
    memory = host_memory_gb(cluster, "execute") * 2**30 // cluster.node_size if on_cpu else 0
    return "slurm: " + ", ".join(str(fact) for fact in facts if fact), memory or None
