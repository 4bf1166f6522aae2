"""Runs code on several ranks. They fork from a server that has imported everything once."""

import contextlib
import copy
import multiprocessing.forkserver
import os
import pickle
import resource
import shutil
import sys
import tempfile
import time
import traceback
import uuid
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist

from real_hpc.backend.cuda.setup import choose_kernels
from real_hpc.backend.device import claim_device, collective_backend
from real_hpc.core.identity import RankIdentity
from real_hpc.core.retries import TIME_SCALE
from real_hpc.core.run_folder import RunFolder
from real_hpc.jobs import execute
from real_hpc.runtime.control import serve, store_address
from real_hpc.supervision import deadline, supervisor
from tests.support.compiling import compile_in_turns

# Megatron's imports ask whether CUDA is available. Asked the usual way, that would keep the fork server's
# children from using it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# torch.set_num_threads would race with autograd's device threads in a forked child.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault(TIME_SCALE, "0.2")
choose_kernels()  # as a rank does, for the tests that use a GPU in pytest's own process
compile_in_turns()
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.ranks", "tests.support.preloaded"])
_STORES = []


def start_fork_server():
    """It finds `tests` only through its working folder. Elsewhere it would silently preload nothing."""
    with contextlib.chdir(Path(__file__).parents[2]):
        multiprocessing.forkserver.ensure_running()


def require_devices(device, count):
    if device == "cuda" and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


def wait_for_all(processes, timeout, *, until_failure=False):
    """No rank outlives the time-out."""
    end = time.monotonic() + timeout
    try:
        while any(process.is_alive() for process in processes):
            assert time.monotonic() < end, f"ranks still ran after {timeout} s"
            if until_failure and any(process.exitcode for process in processes):
                break
            time.sleep(0.02)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [process.exitcode for process in processes]


def _rank_main(function, rank, world_size, device_kind, folder, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        device = claim_device(device_kind, rank)
        dist.init_process_group(
            collective_backend(device), f"file://{folder}/store", timedelta(seconds=100), world_size, rank
        )
        dist.all_reduce(torch.zeros(1, device=device))
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(device, *arguments)))
        dist.all_reduce(torch.zeros(1, device=device))
    except BaseException:
        Path(folder, f"{time.time_ns()}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def on_ranks(world_size, device, function, *arguments, timeout=200):
    """Return each rank's result of `function(device, *arguments)`, or raise the first error."""
    require_devices(device, world_size)
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            CONTEXT.Process(target=_rank_main, args=(function, rank, world_size, device, folder, arguments))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        codes = wait_for_all(processes, timeout, until_failure=True)
        errors = sorted(Path(folder).glob("*.error"))
        assert not any(codes), errors[0].read_text() if errors else codes
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(world_size)]


def new_store():
    """All ranks call this together. The first serves a store, as it does in a job."""
    identity = RankIdentity(RunFolder(tempfile.mkdtemp()), "job", 0, 0, dist.get_world_size(), True)
    addresses = [None]
    if dist.get_rank() == 0:
        identity.directory.mkdir(parents=True)
        _STORES.append(serve(identity, timedelta(seconds=100)))
        addresses = [store_address(identity)]
    shutil.rmtree(identity.folder.path)
    dist.broadcast_object_list(addresses)
    return addresses[0]


def _reuse_config(path, text, config):
    """Parsing it again would be an eighth of each rank's work."""
    parse = RunFolder.read_config

    def read_config(folder):
        is_same = folder.path == path and folder.config.is_file() and folder.config.read_text() == text
        return copy.deepcopy(config) if is_same else parse(folder)

    RunFolder.read_config = read_config


def _execute_main(path, config_text, config, identity, environment):
    assert "tests.support.preloaded" in sys.modules
    _reuse_config(path, config_text, config)
    os.environ.update(environment, REAL_HPC_LOCAL=identity)
    log = os.open(
        Path(path, "logs", f"execute-{identity.split(':')[1]}.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND
    )
    os.dup2(log, 1)
    os.dup2(log, 2)
    if limit := os.environ.get("OPEN_FILES"):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (int(limit), resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )
    if clock := os.environ.get("CLOCK_FILE"):
        set_by_test = SimpleNamespace(**vars(time) | {"time": lambda: float(Path(clock).read_text())})
        deadline.time = supervisor.time = set_by_test
    # Drawing the report takes longer than a tiny run. The command-line and report tests cover it.
    # Profiling would wait for a quiet moment, and the other tests leave none.
    with (
        patch("real_hpc.report.html.write_reports_after_job"),
        patch("real_hpc.planning.profiling.task.have_own_cores", return_value=False),
    ):
        os._exit(execute.main(RunFolder(path)))


class Execution:
    """The execution stage of a prepared run, on ranks that start in a fraction of a second."""

    def __init__(self, folder, environment=None, job=None):
        config = folder.read_config()
        cluster = config.cluster
        job = job or uuid.uuid4().hex[:8]
        shared = folder.path, folder.config.read_text(), config
        require_devices(cluster.device, cluster.world_size)
        self.folder = folder
        self.processes = [
            CONTEXT.Process(
                target=_execute_main,
                args=(*shared, f"{job}:{rank}:{cluster.world_size}", environment or {}),
            )
            for rank in range(cluster.world_size)
        ]
        for process in self.processes:
            process.start()

    def worker(self, rank):
        return psutil.Process(self.processes[rank].pid).children()[0]

    def wait(self, timeout=120):
        return wait_for_all(self.processes, timeout)

    def wait_as_srun(self, timeout=120):
        """The first rank to fail ends the others. Returns its status."""

        def codes():
            return [process.exitcode for process in self.processes]

        try:
            wait_until(lambda: any(codes()) or None not in codes(), timeout)
            return next(filter(None, codes()), 0)
        finally:
            for process in self.processes:
                process.terminate()
                process.join(2)
                process.kill()
                process.join()


def wait_until(condition, timeout=90, pause=0.02):
    end = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < end, f"not true after {timeout} s"
        time.sleep(pause)
    return result
