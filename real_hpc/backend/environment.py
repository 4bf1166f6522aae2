"""Variables that CUDA and NCCL read once. Importing torch can start the driver, so set them first."""

import os

_DEFAULTS = {
    # Megatron's sequence parallelism overlaps a collective with a matmul only if kernels start in order.
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    # The line above would also leave one queue for copies, where a rescue waits behind a stuck collective.
    "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "8",
    # Our supervisors end a failed job, after its rescue. torch would abort a rank that waits or saves:
    # a minute after a NCCL error, after eight minutes without a heartbeat, or when a key is in the store.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": str(7 * 24 * 3600),
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # A communicator allocates for all its algorithms when it opens, and not when memory is already full.
    "NCCL_RUNTIME_CONNECT": "0",
    # Registering a graph's buffers hangs with expandable segments (pytorch/pytorch issue 158029).
    "NCCL_GRAPH_REGISTER": "0",
}


def let_streams_overlap() -> None:
    """Gives CUDA several queues of kernels. Call this before `export_defaults`.

    In one queue, a collective that waits for an earlier one holds up the matmuls behind it, and ZeRO-3
    starts two at once in every layer.
    """
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "8")


def export_defaults() -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
