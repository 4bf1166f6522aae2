"""Starts a rank's vLLM child, calls it, and ends it."""

import os
import site
import socket
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from real_hpc.backend.shared_memory import map_shared, unpin
from real_hpc.core.errors import EngineDied, UserError
from real_hpc.core.limits import BUCKET_BYTES
from real_hpc.core.processes import die_with_parent
from real_hpc.generation.vllm.messages import Answer, Done, Failed, Link, Message

_PROGRAM = Path(__file__).with_name("child.py")
# Caches would go to a home that may be read-only. vLLM's sleep does not work with expandable segments, and
# its streams need more connections than Megatron's one.
_NOT_INHERITED = (
    *("VLLM_", "XDG_", "PYTHONPATH", "PYTHONHOME", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    "CUDA_DEVICE_MAX_CONNECTIONS",
)
_SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would compile at the start, and seeded requests never use it
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",  # it would need nvcc and ninja, and not fall back without them
    "TRITON_F32_DEFAULT": "ieee",  # its attention would round float32 to 10 bits
    "VLLM_PLUGINS": "",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",  # the launch has checked the length
    "VLLM_HOST_IP": "127.0.0.1",  # it would look for its address by a route to a public server
    "VLLM_RPC_BASE_PATH": ".",  # a socket's path may have only 107 characters
}
_ON_ONE_HOST = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
EXIT_SECONDS = 5


def _scratch_folder() -> Path:
    """The user's private folder on the node's disk. It stays, so that a restart finds compiled kernels."""
    folder = Path(tempfile.gettempdir(), f"real-hpc-vllm-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user; set TMPDIR in cluster.environment")
    return folder


def _across_nodes(address: str) -> dict[str, str]:
    """gloo would listen where the host's name points, which may be loopback. NCCL needs no such help."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", interface)}
    return {}


class Child:
    def __init__(self, python: str, tp_rank: int, device: torch.device, address: str | None = None) -> None:
        """A replica that spans nodes needs this node's `address`. The child dies with the calling thread."""
        scratch = _scratch_folder()
        # Replicas on one node would write the same files of vLLM's compile cache, and each may see GPU 0.
        name = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else "cpu"
        home = scratch / f"device-{name}"
        home.mkdir(exist_ok=True)
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)
        }
        environment |= _SETTINGS | (_across_nodes(address) if address else _ON_ONE_HOST)
        environment |= {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}  # for `pip install --user`
        environment |= {"RANK": str(tp_rank), "LOCAL_RANK": str(device.index or 0)}
        ours, theirs = socket.socketpair()
        with theirs, open(os.memfd_create("weights"), "wb") as memory:
            memory.truncate(BUCKET_BYTES)
            self.bucket = map_shared(memory.fileno(), device, torch.uint8)
            self._unpin = weakref.finalize(self, unpin, self.bucket, device)  # a finalizer runs only once
            descriptors = theirs.fileno(), memory.fileno()
            try:
                self.process = subprocess.Popen(
                    [python, "-P", _PROGRAM, *map(str, descriptors)],
                    cwd=scratch,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    preexec_fn=die_with_parent,
                )
            except (FileNotFoundError, PermissionError) as error:
                raise UserError(f"generation.python: cannot run {python}: {error.strerror}") from None
        self._link: Link[Answer] = Link(ours.detach(), Answer)

    def call(self, order: Message) -> Done:
        """This has no time-out. If the child hangs, the master notices a step that does not end."""
        try:
            self._link.send(order)
            answer = self._link.receive()
        except (EOFError, OSError):
            self._report_death()
        if isinstance(answer, Failed):
            self.close()
            if "busy or unavailable" in answer.error:  # this rank is using the GPU, so the GPU is sound
                raise UserError(
                    "vLLM's process cannot share this rank's GPU, whose compute mode is exclusive. Ask the "
                    "site for the default mode or for MPS, or resume with generation.engine=builtin"
                )
            error_type = torch.OutOfMemoryError if answer.is_out_of_memory else RuntimeError
            raise error_type(f"vLLM: {answer.error}")
        return answer

    def _report_death(self) -> NoReturn:
        self.close()
        status = self.process.returncode
        cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise EngineDied(f"vLLM's process {cause}") from None

    def close(self) -> None:
        self._link.close()
        try:
            self.process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._unpin()
