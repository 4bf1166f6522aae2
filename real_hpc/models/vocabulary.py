"""The embedding and the log-probabilities, with the vocabulary split over tensor-parallel ranks.

Both add their weight gradient straight to Megatron's float32 buffer: a temporary of the
vocabulary's size for every micro-batch would cost more than the work itself.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.megatron import accumulate_weight_gradient
from real_hpc.shapes import logit_rows


def _own_ids(ids: Tensor, span: range) -> tuple[Tensor, Tensor]:
    """Indices into this rank's rows, and which of them are really its own."""
    local = ids - span.start
    return local.clamp(0, len(span) - 1), (local >= 0) & (local < len(span))


class Embed(torch.autograd.Function):
    """This rank's part of the embeddings: zeros for tokens that another rank holds."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, span: range) -> Tensor:
        rows, own = _own_ids(ids, span)
        ctx.weight = weight
        ctx.save_for_backward(rows, own)
        return weight.index_select(0, rows).mul_(own[:, None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        rows, own = ctx.saved_tensors
        ctx.weight.main_grad.index_put_((rows,), (gradient * own[:, None]).float(), accumulate=True)
        return None, None, None


class LogProbs(torch.autograd.Function):
    """Log-probabilities of target tokens, from a bounded number of logit rows at a time.

    A single chunk's softmax is kept for the backward pass. Several are computed again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, span: range, temperature: float, group: Any
    ) -> Tensor:
        rows, own = _own_ids(targets, span)
        chunk = logit_rows(len(weight))
        peak, mass, target = hidden.new_zeros(3, len(hidden), dtype=torch.float32)
        exponentials = None
        for start in range(0, len(hidden), chunk):
            at = slice(start, start + chunk)
            del exponentials
            exponentials = _logits(hidden[at], weight[: len(span)], temperature)
            target[at] = exponentials.gather(1, rows[at, None])[:, 0] * own[at]
            peak[at] = exponentials.amax(1)
            mass[at] = exponentials.sub_(peak[at, None]).exp_().sum(1)
        log_total = peak + mass.log()
        if group.size() > 1 and len(hidden):
            parts = target.new_empty(group.size(), 2, len(hidden))
            dist.all_gather(list(parts), torch.stack([log_total, target]), group)
            log_total, target = parts[:, 0].logsumexp(0), parts[:, 1].sum(0)
        ctx.weight, ctx.span, ctx.temperature = weight, span, temperature
        ctx.save_for_backward(
            hidden, rows, own, peak, log_total, exponentials if len(hidden) <= chunk else None
        )
        return target - log_total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, rows, own, peak, log_total, kept = ctx.saved_tensors
        weight, total = ctx.weight[: len(ctx.span)], ctx.weight.main_grad[: len(ctx.span)]
        gradient = gradient / ctx.temperature
        hidden_gradient = torch.empty_like(hidden)
        chunk = logit_rows(len(ctx.weight))
        for start in range(0, len(hidden), chunk):
            at = slice(start, start + chunk)
            slope = kept
            if slope is None:
                slope = _logits(hidden[at], weight, ctx.temperature).sub_(peak[at, None]).exp_()
            slope.mul_((-gradient[at] * (peak[at] - log_total[at]).exp())[:, None])
            slope = slope.scatter_add_(1, rows[at, None], (gradient[at] * own[at])[:, None]).to(hidden.dtype)
            torch.mm(slope, weight, out=hidden_gradient[at])
            accumulate_weight_gradient(hidden[at], slope, total)
        return hidden_gradient, None, None, None, None, None


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ weight.T).float()
    return logits if temperature == 1 else logits.div_(temperature)
