"""The one policy-gradient loss, with its switches. docs/algorithms.md gives the formulas."""

import math

import torch
from torch import Tensor

from real_hpc.algorithms.common import sampled_tokens, skips_zero_advantages, trained_tokens
from real_hpc.algorithms.own_functions import OwnLoss
from real_hpc.core.config import AlgorithmConfig
from real_hpc.core.interface import Batch, Context, Model


def train_policy(
    model: Model, batch: Batch, context: Context, advantages: Tensor, kl_in_loss: float = 0.0
) -> None:
    """`advantages` are per token, or [prompts, responses, 1]."""
    settings = context.config.algorithm
    mask = trained_tokens(batch)
    weights = _token_weights(mask, settings.loss_mean)
    # As in TRL, a mean over responses counts those that `mask_truncated` leaves out.
    is_counted = sampled_tokens(batch).any(2)
    count = mask.sum((1, 2)) if settings.loss_mean == "token" else is_counted.sum(1)
    entropy_coefs = _entropy_coefs(mask, is_counted, context)
    own_loss = OwnLoss(settings, context.iteration) if settings.loss else None
    skip = ~mask.any(2) if settings.mask_truncated else None
    if skips_zero_advantages(context.config):
        # `count` stays as it is, so the other responses' gradients do too.
        is_zero = (advantages == 0).all(2)
        skip = is_zero if skip is None else skip | is_zero
        weights.masked_fill_(skip[..., None], 0)

    def loss(logprobs: Tensor, data: Batch) -> Batch:
        is_first = context.minibatch == 0
        tokens = data["weights"] > 0
        sampled = data["old_logprobs"].where(tokens, 0)
        old = sampled
        if context.config.recomputes_logprobs:
            old = logprobs.detach() if is_first else data["recomputed_logprobs"].where(tokens, 0)
        log_ratio = logprobs - old
        if settings.ratio == "sequence":
            log_ratio = log_ratio.sum(2, keepdim=True) / tokens.sum(2, keepdim=True).clamp(min=1)
        ratio = log_ratio.exp()
        losses, clipped = _surrogate(settings, ratio, logprobs, data["advantages"])
        if own_loss:
            losses = own_loss(logprobs, old, data["advantages"], tokens, data["entropy"])
        terms = {"ratio": ratio, "clipped": clipped}
        if cap := context.config.importance_cap:
            terms["importance_weight"] = (old - sampled).exp().clamp(max=cap)
            losses = losses * terms["importance_weight"]
        if kl_in_loss:
            gap = data["reference_logprobs"] - logprobs
            losses = losses + kl_in_loss * (gap.exp() - gap - 1)
        sums = {name: (term * data["weights"]).sum() for name, term in ({"loss": losses} | terms).items()}
        sums |= {"weights": data["weights"].sum(), "entropy": data["entropy"].sum(), "tokens": tokens.sum()}
        if settings.entropy_coef:
            sums["loss"] = sums["loss"] - entropy_coefs[context.minibatch] * sums["entropy"]
        # Later minibatches no longer have the sampler's weights.
        gap_sum = (logprobs.detach() - sampled).abs().sum()
        return sums | {"logprob_gap": gap_sum * is_first, "first_tokens": sums["tokens"] * is_first}

    read = ["old_logprobs", "recomputed_logprobs", *(["reference_logprobs"] if kl_in_loss else [])]
    data = {"advantages": advantages, "weights": weights} | {key: batch[key] for key in read if key in batch}
    metrics = model.train(batch["prompt"], batch["response"], loss, data, count, entropy=True, skip=skip)
    divisors = {"entropy": metrics.pop("tokens"), "logprob_gap": metrics.pop("first_tokens")}
    weighted = [name for name in ("ratio", "clipped", "importance_weight") if name in metrics]
    divisors |= dict.fromkeys(weighted, metrics.pop("weights"))
    context.log(**metrics | {name: metrics[name] / (by or math.nan) for name, by in divisors.items()})


def _entropy_coefs(mask: Tensor, is_counted: Tensor, context: Context) -> list[float]:
    """Each minibatch's coefficient. The bonus is a mean over tokens, even if the loss is over responses."""
    settings = context.config.algorithm
    lengths = mask.sum(2)
    count = settings.minibatches
    coef = settings.entropy_coef
    if not coef or settings.loss_mean == "token":
        return [coef] * count
    minibatches = [slice((at - context.first_row) % count, None, count) for at in range(count)]
    means = [(context.mean(is_counted[rows].float()), context.mean(lengths[rows])) for rows in minibatches]
    return [coef * responses / tokens if tokens else 0.0 for responses, tokens in means]


def _token_weights(mask: Tensor, loss_mean: str) -> Tensor:
    """Each token's weight in the loss's sum."""
    weights = mask.float()
    if loss_mean == "token":
        return weights
    divisor = weights.sum(2, keepdim=True).clamp(min=1) if loss_mean == "sequence" else mask.shape[2]
    return weights / divisor


def _surrogate(
    settings: AlgorithmConfig, ratio: Tensor, logprobs: Tensor, advantages: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether it was clipped."""
    low = 1 - settings.clip
    high = 1 + (settings.clip if settings.clip_high is None else settings.clip_high)
    if settings.clip_mode == "weight":
        return -ratio.detach().clamp(max=high) * advantages * logprobs, ratio > high
    plain = -advantages * ratio
    bounded = -advantages * ratio.clamp(low, high)
    losses = torch.where(bounded > plain, bounded, plain)
    clipped = bounded > plain
    if settings.dual_clip is None:
        return losses, clipped
    capped = (advantages < 0) & (ratio > settings.dual_clip)
    return torch.where(capped, -advantages * settings.dual_clip, losses), clipped | capped
