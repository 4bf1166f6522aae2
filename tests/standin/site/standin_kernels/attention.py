"""The flash and the efficient attention kernels, which both `varlen_attn` and SDPA end in."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .registry import reference


class Mask(NamedTuple):
    """How many keys a query sees before and after its own position. None is no limit."""

    before: int | None
    after: int | None
    ends_aligned: bool
    """The last query stands at the last key. Otherwise the first stands at the first."""

    def hidden(self, queries: int, keys: int) -> Tensor:
        positions = torch.arange(queries) + (keys - queries if self.ends_aligned else 0)
        ahead = torch.arange(keys) - positions[:, None]
        before, after = (queries + keys if reach is None else reach for reach in (self.before, self.after))
        return (ahead < -before) | (ahead > after)


class Attention:
    """One sequence, or a batch of equal ones. Arguments and results are [..., tokens, heads, head_dim]."""

    def __init__(self, call, q: Tensor, k: Tensor, v: Tensor, mask: Mask, bias: Tensor | None = None) -> None:
        if call.dropout_p or getattr(call, "alibi_slopes", None) is not None:
            raise NotImplementedError("the stand-in's attention has neither dropout nor ALiBi")
        self.group = q.shape[-2] // k.shape[-2]
        self.scale = q.shape[-1] ** -0.5 if call.scale is None else call.scale
        self.q = q.float().transpose(-3, -2)
        self.k, self.v = (x.float().transpose(-3, -2).repeat_interleave(self.group, -3) for x in (k, v))
        scores = self.q @ self.k.mT * self.scale + (0 if bias is None else bias)
        scores.masked_fill_(mask.hidden(q.shape[-3], k.shape[-3]), -torch.inf)
        self.scores = scores
        logsumexp = scores.logsumexp(-1)
        # As in the flash kernel, a query that sees no key gets an infinite sum and an output of zero.
        self.logsumexp = logsumexp.masked_fill(logsumexp == -torch.inf, torch.inf)

    def output(self) -> Tensor:
        return ((self.scores - self.logsumexp[..., None]).exp() @ self.v).transpose(-3, -2)

    def gradients(self, grad_output: Tensor, output: Tensor, logsumexp: Tensor) -> list[Tensor]:
        """Of q, k, v and the bias. The output and the log-sum-exp may cover more keys than these."""
        weights = (self.scores - logsumexp[..., None]).exp()
        grad = grad_output.float().transpose(-3, -2)
        grad_scores = weights * (grad @ self.v.mT - (grad * output.transpose(-3, -2)).sum(-1, keepdim=True))
        grad_q = grad_scores @ self.k * self.scale
        grad_k, grad_v = (
            x.unflatten(-3, (x.shape[-3] // self.group, self.group)).sum(-3)
            for x in (grad_scores.mT @ self.q * self.scale, weights.mT @ grad)
        )
        return [*(x.transpose(-3, -2) for x in (grad_q, grad_k, grad_v)), grad_scores]


def _flash_mask(call) -> Mask:
    window = (call.window_size_left, call.window_size_right)
    before, after = (None if size is None or size < 0 else size for size in window)
    if before is not None and after is None:
        after = call.max_k  # The kernel does this, and so hides keys if there are more queries than that.
    return Mask(before, 0 if call.is_causal else after, ends_aligned=True)


def _key_indices(call) -> list:
    """Per sequence, the index of its keys: a span of tokens, or (pages, places within them)."""
    used, table = getattr(call, "seqused_k", None), getattr(call, "block_table", None)
    lengths = (call.cum_seq_k.diff() if used is None else used).tolist()
    if table is None:
        spans = [slice(start, start + length) for start, length in zip(call.cum_seq_k.tolist(), lengths)]
        _require(
            all(0 <= span.start <= span.stop <= len(call.key) for span in spans), "keys outside the tensor"
        )
        return spans
    page_size, indices = call.key.shape[1], []
    for row, length in zip(table, lengths):
        _require(0 <= length <= len(row) * page_size, "more keys than a row of the block table holds")
        positions = torch.arange(length)
        pages = row[positions // page_size]
        _require(bool(((pages >= 0) & (pages < len(call.key))).all()), "a page outside the cache")
        indices.append((pages, positions % page_size))
    return indices


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise RuntimeError(f"flash attention was given {fault}; a GPU would give wrong values or fault")


def _sequences(call) -> Iterator[tuple]:
    """Yield the index of each packed sequence's queries, that of its keys, and its attention."""
    offsets = call.cum_seq_q.tolist()
    for start, stop, keys in zip(offsets, offsets[1:], _key_indices(call)):
        _require(0 <= start <= stop <= len(call.query), "queries outside the tensor")
        q, k, v = call.query[start:stop], call.key[keys], call.value[keys]
        _require(len(q) <= call.max_q and len(k) <= call.max_k, "a sequence longer than max_q or max_k")
        yield slice(start, stop), keys, Attention(call, q, k, v, _flash_mask(call))


@reference("_flash_attention_forward")
def flash(call):
    if call.cum_seq_q is None:
        attention = Attention(call, call.query, call.key, call.value, _flash_mask(call))
        return [attention.output(), attention.logsumexp]
    # The kernel does not write the rows that belong to no sequence.
    output = torch.full(call.query.shape, torch.nan)
    logsumexp = torch.full((call.query.shape[1], len(call.query)), torch.nan)
    for queries, _, attention in _sequences(call):
        output[queries], logsumexp[:, queries] = attention.output(), attention.logsumexp
    return [output, logsumexp]


@reference("_flash_attention_forward_no_dropout_inplace")
def flash_into(call):
    output, logsumexp = flash(call)
    call.out.copy_(output)
    return [logsumexp]


@reference("_flash_attention_backward")
def flash_backward(call):
    inputs = call.query, call.key, call.value
    if call.cum_seq_q is None:
        attention = Attention(call, *inputs, _flash_mask(call))
        return attention.gradients(call.grad_out, call.out, call.logsumexp)[:3]
    grad_q, grad_k, grad_v = (torch.full(x.shape, torch.nan) for x in inputs)
    for queries, keys, attention in _sequences(call):
        grad_q[queries], grad_k[keys], grad_v[keys], _ = attention.gradients(
            call.grad_out[queries], call.out[queries], call.logsumexp[:, queries]
        )
    return [grad_q, grad_k, grad_v]


def _efficient(call) -> Attention:
    if call.cu_seqlens_q is not None or call.window_size:
        raise NotImplementedError("the stand-in's efficient attention takes neither packing nor a window")
    no_mask, causal_from_end = 0, 2
    mask = Mask(
        None, None if call.custom_mask_type == no_mask else 0, call.custom_mask_type == causal_from_end
    )
    return Attention(call, call.query, call.key, call.value, mask, call.bias)


@reference("_efficient_attention_forward")
def efficient(call):
    return [_efficient(call).output()]


@reference("_efficient_attention_backward")
def efficient_backward(call):
    attention = _efficient(call)
    return attention.gradients(call.grad_out_, attention.output(), attention.logsumexp)
