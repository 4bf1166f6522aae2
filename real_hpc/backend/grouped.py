"""Many SwiGLU MLPs at once, over rows that are sorted by their MLP.

`ends` [MLPs] says where each MLP's rows end. Rows after the last end get undefined outputs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from real_hpc.backend.cuda.graphs import FOR_A_GRAPH
from real_hpc.backend.pointwise import swiglu


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if not len(rows):
        return rows.new_empty(0, matrices.shape[2])
    return F.grouped_mm(rows, matrices, offs=ends)


def accumulate_grouped_gradient(inputs: Tensor, output_gradient: Tensor, ends: Tensor, total: Tensor) -> None:
    """Adds each MLP's weight gradient to its float32 total."""
    if not len(inputs):
        return
    gradient = F.grouped_mm(output_gradient.T, inputs, offs=ends)
    # The kernel leaves the gradient of an MLP without rows uninitialised (pytorch 172439).
    is_empty = torch.diff(ends, prepend=ends.new_zeros(1)) == 0
    total.add_(gradient.masked_fill_(is_empty[:, None, None], 0))


def can_group(x: Tensor) -> bool:
    """A graph cannot wait for the device. torch waits, except in bfloat16 on sm_90 and sm_100."""
    if not FOR_A_GRAPH.get():
        return True
    return x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def mix_all(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
    """Runs every MLP on every row, and sums their outputs with `weights` [rows, MLPs]."""
    activated = swiglu(F.linear(x, gate_up.flatten(0, 1)).view(-1, gate_up.shape[1]))
    weighted = activated.view(*weights.shape, -1).mul_(weights[..., None])
    return torch.bmm(weighted.transpose(0, 1), down.mT).sum(0)
