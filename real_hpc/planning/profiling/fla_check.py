"""Compares a delta net on fla's kernels with plain torch. Some versions of Triton compile them wrongly."""

import torch
from torch import Tensor

from real_hpc.backend.attention import Segment
from real_hpc.backend.delta_rule import DeltaRule
from real_hpc.backend.fla_support import fla_obstacle, fla_version
from real_hpc.backend.traits import TRAITS
from real_hpc.core.errors import UserError

# A prompt with two responses, and a sequence of its own. They end within chunks and at a chunk's end.
SEGMENTS = [
    Segment(range(70)),
    Segment(range(70, 200), range(70)),
    Segment(range(200, 202), range(70)),
    Segment(range(202, 266)),
]
SIZES = [(1, 128), (1, 128), (2, 128)]
"""The heads of q, k and v. Their size and their ratio are Qwen3.5's, which decides what Triton compiles."""
TAPS = 4
RESULTS = [
    "the output",
    *(f"the gradient of the {name}" for name in ("queries", "keys", "values", "decays", "betas")),
    *(f"the gradient of the {name} filters" for name in ("queries'", "keys'", "values'")),
]
GAP_LIMIT = 0.05
"""The largest error allowed in a result, relative to its norm. A bfloat16 value is rounded by up to 0.4%."""
_ADVICE = "It needs a C compiler, and on Hopper Triton 3.7.1 or later. Without fla-core, plain torch runs"


def _results(rule: DeltaRule, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    tokens = SEGMENTS[-1].tokens.stop

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device, dtype)

    q, k, v = (random(tokens, *size) for size in SIZES)
    # The decay is slow, so that a prompt's state still matters in its responses.
    log_decay = random(*v.shape[:2]).float().abs() / -50
    beta = random(*v.shape[:2]).sigmoid()
    filters = tuple(random(*size, TAPS) / 2 for size in SIZES)
    inputs = [x.requires_grad_() for x in (q, k, v, log_decay, beta, *filters)]
    output = rule(q, k, v, log_decay, beta, filters=filters)
    gradients = torch.autograd.grad(output, inputs, random(*output.shape))
    return [x.float().cpu() for x in (output.detach(), *gradients)]


def check_fla(device: torch.device, dtype: torch.dtype) -> str:
    """Says what a delta net runs on. Raises an error if fla's kernels would run, and are wrong."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    if obstacle := fla_obstacle(TRAITS[device.type], dtype.itemsize, deterministic):
        return f"plain torch, because {obstacle}"
    name = f"fla-core {fla_version()}"
    expected = _results(DeltaRule(SEGMENTS, device, dtype, plainly=True), device, dtype)
    try:
        found = _results(DeltaRule(SEGMENTS, device, dtype), device, dtype)
    except Exception as error:  # Triton's errors have no common class
        raise UserError(f"{name} does not work here ({error}). {_ADVICE}") from None
    gaps = [float((own - plain).norm() / plain.norm()) for own, plain in zip(found, expected)]
    for result, gap in zip(RESULTS, gaps):
        if not gap <= GAP_LIMIT:
            raise UserError(f"in a delta net on {name}, {result} is off by {gap:.0%}. {_ADVICE}")
    return f"{name}, whose outputs and gradients are within {max(gaps):.1%} of plain torch's"
