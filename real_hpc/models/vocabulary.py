"""The embedding and the log-probabilities, with the vocabulary split over tensor-parallel ranks.

Both add their weight gradient straight to Megatron's float32 buffer: a temporary of the
vocabulary's size for every micro-batch would cost more than the work itself.
"""

from typing import Any

import torch
from torch import Tensor

from real_hpc.backend.collectives import all_gather
from real_hpc.backend.megatron import accumulate_weight_gradient
from real_hpc.backend.traits import TRAITS


def _own_ids(ids: Tensor, span: range) -> tuple[Tensor, Tensor]:
    """Indices into this rank's rows, and which of them are really its own."""
    local = ids - span.start
    return local.clamp(0, len(span) - 1), (local >= 0) & (local < len(span))


class Embed(torch.autograd.Function):
    """This rank's part of the embeddings: zeros for tokens that another rank holds."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, span: range, padding_row: int | None) -> Tensor:
        rows, own = _own_ids(ids, span)
        ctx.weight = weight
        ctx.save_for_backward(rows, own if padding_row is None else own & (ids != padding_row))
        return weight.index_select(0, rows).mul_(own[:, None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        rows, own = ctx.saved_tensors
        ctx.weight.main_grad.index_put_((rows,), (gradient * own[:, None]).float(), accumulate=True)
        return None, None, None, None


class LogProbs(torch.autograd.Function):
    """Log-probabilities of target tokens, from a bounded number of logit rows at a time.

    With one chunk of rows, the logits are kept for the backward pass. With several, they are recomputed.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, span: range, temperature: float, group: Any
    ) -> Tensor:
        columns, own = _own_ids(targets, span)
        # Both are taken at the target, or at a placeholder column if another rank holds the target.
        logit, logprob = hidden.new_empty(2, len(hidden), 1, dtype=torch.float32)
        chunks, logits = _chunks(hidden, weight), None
        for chunk in chunks:
            del logits
            logits, indices = hidden[chunk] @ weight[: len(span)].T, columns[chunk, None]
            logit[chunk] = _scaled_float32(logits.gather(1, indices), temperature)
            for block in _blocks(logits):
                floats = _scaled_float32(logits[block], temperature)
                torch.gather(floats.log_softmax(1), 1, indices[block], out=logprob[chunk][block])
        result, own_share = logprob[:, 0].clone(), torch.ones_like(logit[:, 0])
        if group.size() > 1 and len(hidden):
            own_total, parts = (logit - logprob)[:, 0], logit.new_empty(group.size() * 2, len(hidden))
            all_gather(parts, torch.stack([own_total, logit[:, 0] * own]), group)
            log_total = parts[0::2].logsumexp(0)
            result, own_share = parts[1::2].sum(0) - log_total, (own_total - log_total).exp()
        ctx.weight, ctx.span, ctx.temperature = weight, span, temperature
        ctx.save_for_backward(hidden, columns, own, own_share, logits if len(chunks) == 1 else None)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, columns, own, own_share, kept = ctx.saved_tensors
        weight, total = ctx.weight[: len(ctx.span)], ctx.weight.main_grad[: len(ctx.span)]
        on_softmax, on_target = ((gradient * part / ctx.temperature)[:, None] for part in (-own_share, own))
        hidden_gradient = torch.empty_like(hidden)
        for chunk in _chunks(hidden, ctx.weight):
            # To save memory, `logits` is overwritten with its own gradient, a block at a time.
            logits = hidden[chunk] @ weight.T if kept is None else kept
            for block in _blocks(logits):
                part = _scaled_float32(logits[block], ctx.temperature).softmax(1)
                part.mul_(on_softmax[chunk][block])
                logits[block] = part.scatter_add_(1, columns[chunk, None][block], on_target[chunk][block])
            torch.mm(logits, weight, out=hidden_gradient[chunk])
            accumulate_weight_gradient(hidden[chunk], logits, total)
            del logits, part  # before the next chunk's are allocated
        return hidden_gradient, None, None, None, None, None


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    return _slices(len(hidden), TRAITS[weight.device.type].logit_rows(len(weight)))


def _blocks(logits: Tensor) -> list[slice]:
    return _slices(len(logits), TRAITS[logits.device.type].widened_rows(logits.shape[1]))


def _scaled_float32(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature
