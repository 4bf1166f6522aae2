"""A node's host memory. The simulator calls `fullest_node_bytes`, and the search compiles it."""

from typing import Any

from numba.extending import register_jitable

from real_hpc.estimate.connections import DP, FIRST_RANK, PP, TP
from real_hpc.estimate.profile import Numbers
from real_hpc.plans.workload import Workload
from real_hpc.shapes import BUCKET_BYTES, ModelShape

PYTHON_BYTES = 0.9 * 2**30
"""A rank's interpreter and libraries."""
DRIVER_BYTES = 2**30
"""An allowance for what the CUDA driver and NCCL keep on the host. It has not been measured."""

# Token ids as int64 with their log-probabilities, and the same again while they are padded.
TOKEN_BYTES = 24
# A reward that reads text gets the ids as Python lists.
LISTED_TOKEN_BYTES = 64


def process_bytes(workload: Workload) -> float:
    return PYTHON_BYTES + DRIVER_BYTES * (not workload.on_cpu)


def passing_host_bytes(workload: Workload, name: str, dp: Numbers) -> Numbers:
    """What a rank of a call holds for a while: its batch, and a piece that is being loaded or saved."""
    shape, responses = workload.shape_of(name), workload.graph.calls[name].responses
    tokens = -(-workload.batch_size // dp) * responses * workload.lengths.max_response
    if not isinstance(shape, ModelShape):
        return tokens * LISTED_TOKEN_BYTES + shape.parameters * workload.dtype_bytes
    # A checkpoint's matrix that is split by columns is read whole, in float32.
    matrix = 4 * shape.hidden * max(shape.ffn, shape.heads * shape.head_dim)
    return tokens * TOKEN_BYTES + matrix + min(matrix, BUCKET_BYTES)


@register_jitable
def fullest_node_bytes(layouts: Any, offloaded: Any, rank_bytes: float, node_size: int) -> float:
    """`offloaded` [call] is what each of its ranks keeps on the host, and every rank has `rank_bytes`."""
    most = 0.0
    for call in range(len(layouts)):
        if offloaded[call]:
            # The sum rises only where a mesh begins, or on the node after it if the mesh begins midway.
            for later in range(1 + (layouts[call, FIRST_RANK] % node_size > 0)):
                start, total = (layouts[call, FIRST_RANK] // node_size + later) * node_size, 0.0
                for other in range(len(layouts)):
                    first = layouts[other, FIRST_RANK]
                    stop = first + layouts[other, DP] * layouts[other, TP] * layouts[other, PP]
                    total += max(0, min(stop, start + node_size) - max(first, start)) * offloaded[other]
                most = max(most, total)
    return most + node_size * rank_bytes
