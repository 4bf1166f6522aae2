"""SAPO (Gao et al., 2025, arXiv 2511.20347). Use it with algorithm.loss=real_hpc.examples.sapo:sapo."""

import torch


def sapo(logprobs, old_logprobs, advantages, mask, tau_pos=1.0, tau_neg=1.05, **_):
    ratio = (logprobs - old_logprobs).exp()
    tau = torch.where(advantages > 0, tau_pos, tau_neg)
    return -advantages * torch.sigmoid(tau * (ratio - 1)) * 4 / tau
