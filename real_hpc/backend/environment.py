"""Variables that CUDA and NCCL read once. Importing torch can start the driver, so set them before that."""

import os

_DEFAULTS = {
    # Megatron's sequence parallelism overlaps a collective with a matmul only if kernels start in order.
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    # A communicator allocates for all its algorithms when it opens, and not when memory is already full.
    "NCCL_RUNTIME_CONNECT": "0",
    # Registering a graph's buffers hangs with expandable segments (pytorch/pytorch issue 158029).
    "NCCL_GRAPH_REGISTER": "0",
}


def export_defaults() -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
