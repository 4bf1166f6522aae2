"""Compares routed experts in bfloat16 with plain torch. Their grouped matmuls differ from GPU to GPU."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from real_hpc.backend.device import step_runner
from real_hpc.core.errors import UserError
from real_hpc.models.blocks.experts import Experts
from real_hpc.models.experts import RoutedExperts
from real_hpc.parallel.groups import ProcessGroups

SPEC = Experts(hidden=128, width=64, count=8, top=2)
TOKENS = 37
CHOSEN = (0, 2, 3, 5, 6)
"""The other experts get no token, and a kernel may leave their gradients unwritten."""
RESULTS = [
    "the output in training",
    *(f"the gradient of the {name}" for name in ("inputs", "weights", "first matrices", "second matrices")),
    "the output of a decode step",
]
GAP_LIMIT = 0.05
"""The largest error allowed in a result, relative to its norm. A bfloat16 value is rounded by up to 0.4%."""


def _plainly(x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = torch.einsum("th,tkwh->tkw", x, gate_up[choices]).chunk(2, dim=2)
    return torch.einsum("tkw,tkhw->th", F.silu(gate) * up * weights[..., None], down[choices])


def check_experts(groups: ProcessGroups, device: torch.device) -> float:
    """Returns the largest relative error. The tp ranks divide the experts, and so exchange their tokens."""
    groups = dataclasses.replace(groups, layout=groups.layout._replace(ep=groups.layout.tp), ep=groups.tp)
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return (torch.randn(size, generator=generator) / 4).requires_grad_()

    choices = torch.tensor(CHOSEN)[random(TOKENS, len(CHOSEN)).topk(SPEC.top).indices]
    x = random(TOKENS, SPEC.hidden)
    weights = random(TOKENS, SPEC.top)
    matrices = random(SPEC.count, 2 * SPEC.width, SPEC.hidden), random(SPEC.count, SPEC.hidden, SPEC.width)
    gradient = random(TOKENS, SPEC.hidden).detach()
    output = _plainly(x, choices, weights, *matrices)
    of_x, of_weights, *of_matrices = torch.autograd.grad(output, [x, weights, *matrices], gradient)

    experts = RoutedExperts(SPEC, groups)
    own = slice(experts.own.start, experts.own.stop)
    totals = []
    for parameter, whole in zip(experts.parameters(), matrices):
        parameter.data = whole.data[own].to(device, torch.bfloat16)
        totals.append(torch.zeros(parameter.shape, device=device))
        parameter.main_grad = totals[-1]  # type: ignore[attr-defined]
    x = x.detach().to(device, torch.bfloat16).requires_grad_()
    weights = weights.detach().to(device).requires_grad_()
    choices = choices.to(device)
    trained = experts(x, choices, weights)
    gradients = torch.autograd.grad(trained, [x, weights], gradient.to(trained))
    with torch.no_grad():
        run_step = step_runner(device, groups.tp, TOKENS)
        run_step(experts, x, choices, weights)  # On a GPU, the next step replays a graph of this one.
        decoded = run_step(experts, x, choices, weights)

        found = [trained, *gradients, *totals, decoded]
        # Every rank has trained on the same tokens.
        expected = [output, of_x, of_weights, *(each[own] * groups.ep.size() for each in of_matrices), output]
        gaps = [float((ours.cpu() - plain).norm() / plain.norm()) for ours, plain in zip(found, expected)]
    for result, gap in zip(RESULTS, gaps):
        if not gap <= GAP_LIMIT:
            raise UserError(
                f"with experts in bfloat16, {result} is off by {gap:.0%}. Dense models do not use these "
                "kernels; for a model with experts, try another release of torch"
            )
    return max(gaps)
