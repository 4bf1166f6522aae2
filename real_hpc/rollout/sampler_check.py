"""Stops a run before an update if the trainer does not reproduce the sampler's log-probabilities.

Tokens of age 0 were sampled with the weights that are about to be trained, so their two
log-probabilities may differ only by rounding.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.interface import Batch, Context, Loss

DEFAULT_LIMITS = {"float32": 0.005, "bfloat16": 0.25}
FP8_LIMIT = 0.5
"""Three times the gap that `benchmarks.fp8_gap` finds with FP8 weights and an FP8 cache."""
_EXPECTED = "the sampler's log-probabilities"
_GAP = "the gap to the sampler"
_TOKENS = "the compared tokens"


def with_gap(loss: Loss, data: Batch, expected: Tensor) -> tuple[Loss, Batch]:
    """A loss that also sums the gap, and its data. `expected` is NaN for tokens that are not compared."""

    def loss_with_gap(logprobs: Tensor, data: Batch) -> Batch:
        data = dict(data)
        sampled = data.pop(_EXPECTED)
        is_known = ~sampled.isnan()
        gap = (logprobs.detach() - sampled).abs().where(is_known, 0).sum()
        return loss(logprobs, data) | {_GAP: gap, _TOKENS: is_known.sum()}

    return loss_with_gap, data | {_EXPECTED: expected}


def check_gap(config: Config, is_first_update: bool, metrics: dict[str, float]) -> None:
    """Removes the gap's sums from `metrics`. Only the first update has the sampler's weights to compare."""
    total = metrics.pop(_GAP)
    tokens = metrics.pop(_TOKENS)
    if is_first_update and tokens:
        _check_mean_gap(config, total / tokens)


def check_a_skipped_group(
    context: Context, expected: Tensor, is_first_trained: Tensor, infer: Callable[[Tensor], Tensor]
) -> None:
    """Checks one group per replica if the first update would compare nothing.

    A faulty sampler earns equal rewards, so that all its responses are skipped. `is_first_trained` marks the
    first update's responses. `infer` takes the responses to skip, and gives the others' log-probabilities.
    """
    known = (~expected.isnan()).sum(2)
    if context.mean(known * is_first_trained) or not context.mean(known):
        return
    skip = torch.ones_like(is_first_trained)
    if len(skip):
        skip[known.sum(1).argmax()] = False
    is_compared = ~expected.isnan() & ~skip[..., None]
    _check_mean_gap(context.config, context.mean((infer(skip) - expected).abs()[is_compared]))


def _check_mean_gap(config: Config, gap: float) -> None:
    limit = config.runtime.logprob_gap_limit
    if limit is None:
        limit = FP8_LIMIT if config.generation.uses_fp8 else DEFAULT_LIMITS[str(config.dtype)]
        # A low temperature magnifies the logits' rounding.
        limit /= min(1.0, config.generation.temperature or 1.0)
    # A NaN from the trainer passes this check, because the optimizer then skips the update.
    if limit and limit < gap:
        fp8 = ". FP8 may also be too coarse for this model" if config.generation.uses_fp8 else ""
        raise UserError(
            f"the sampler and the trainer disagree: with the same weights, their log-probabilities differ by "
            f"{gap:.3g} per token, and runtime.logprob_gap_limit is {limit:.3g}. So the "
            f"{config.generation.engine} engine sampled with stale or wrong weights, a stale prefix cache, "
            f"or a faulty kernel{fp8}. This update was not applied. `real-hpc doctor` tests the kernels, and "
            "`real-hpc resume` with the other generation.engine goes on from the last iteration"
        )
