"""Attention in plain torch, to check the kernels against."""

import torch


def plain_attention(q, k, v, seen):
    """Tensors are [tokens, heads, head_dim], and `seen` is [queries, keys]."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(2), v)


def assert_attends_as_plain_torch(kernel, segments, window, head_dim, dtype, device):
    """Compares the output and the gradients, for six query heads over two KV heads."""
    torch.manual_seed(0)
    length = segments[-1].tokens.stop
    seen = torch.zeros(length, length, dtype=torch.bool)
    for tokens, prefix in segments:
        for count, token in enumerate(tokens, 1):
            seen[token, [*prefix, *tokens[:count]][-(window or length) :]] = True
    inputs = [torch.randn(length, heads, head_dim).to(device, dtype).requires_grad_() for heads in (6, 2, 2)]
    incoming = torch.randn(length, 6, head_dim).to(device, dtype)
    ours = kernel(*inputs, window)
    gradients = torch.autograd.grad(ours, inputs, incoming)
    exact = plain_attention(*(x.cpu().double() for x in inputs), seen)
    expected = (exact.to(device, dtype), *torch.autograd.grad(exact, inputs, incoming.cpu().double()))
    tolerance = {"atol": 1e-5, "rtol": 1e-4} if dtype == torch.float32 else {"atol": 0.03, "rtol": 0.02}
    torch.testing.assert_close((ours, *gradients), expected, **tolerance)
