"""Tries `algorithm.advantage` and `algorithm.loss` on a made-up batch before queueing."""

import itertools

import torch
from torch import Tensor

from real_hpc.algorithms import PRESETS
from real_hpc.algorithms.own_functions import NamedScores, OwnLoss, own_advantages
from real_hpc.core.errors import UserError
from real_hpc.core.graph import ADVANTAGES_KEY
from real_hpc.data.store import Row, RowStore
from real_hpc.experiment import Experiment
from real_hpc.user_code.loading import describe_exception

_POLICY_GRADIENTS = ("ppo", "grpo", "rloo", "remax", "distill")
_TRIAL_SHAPE = (4, 1, 6)


def try_own_functions(experiment: Experiment) -> None:
    settings = experiment.config.algorithm
    is_policy_gradient = PRESETS.get(settings.name, settings.name) in _POLICY_GRADIENTS
    for name in ("advantage", "loss"):
        if getattr(settings, name) and not (is_policy_gradient or settings.file):
            raise UserError(
                f"algorithm.{name} changes a policy gradient, and algorithm={settings.name} has none"
            )
    if settings.advantage:
        if ADVANTAGES_KEY not in experiment.graph.producers:
            remedy = "algorithm.file computes its own advantages" if settings.file else "name a reward"
            raise UserError(f"algorithm.advantage has no rewards to turn into advantages: {remedy}")
        _try_advantage(experiment)
    if settings.loss:
        _try_loss(OwnLoss(settings, iteration=1))


def _trial_rows(experiment: Experiment) -> list[Row]:
    """The files that are trained on take turns, because a column may be missing from one of them."""
    config = experiment.config
    store = RowStore(experiment.rows_file("train"), None)
    files = store.rows_by_file(len(experiment.inputs.data["train"].files))
    weights = config.data.weights or [1] * len(files)
    used = [rows for rows, weight in zip(files, weights) if rows and weight]
    turns = itertools.chain.from_iterable(zip(*map(itertools.cycle, used)))
    return store.take(list(itertools.islice(turns, config.batch_size)))


def _try_advantage(experiment: Experiment) -> None:
    """The batch has the run's shape. In its last groups all fail, and all pass."""
    config = experiment.config
    summary = experiment.inputs.data["train"]
    rows = _trial_rows(experiment)
    shape = config.batch_size, config.algorithm.group_size
    random = torch.Generator().manual_seed(0)
    rewards = torch.rand(shape, generator=random)
    if len(rows) > 1:
        rewards[-1] = 1.0
    if len(rows) > 2:
        rewards[-2] = 0.0
    weights = experiment.score_weights
    scores: list[NamedScores] = [[dict.fromkeys(weights, each) for each in row] for row in rewards.tolist()]
    lengths = torch.randint(1, experiment.new_tokens + 1, shape, generator=random)
    places = [f"a trial group of {summary.place(row)}" for row in rows]
    own_advantages(config.algorithm, 1, rewards, scores, weights, lengths, summary.columns_of(rows), places)


def _try_loss(loss: OwnLoss) -> None:
    random = torch.Generator().manual_seed(0)
    logprobs = (-torch.rand(_TRIAL_SHAPE, generator=random)).requires_grad_()
    old_logprobs = logprobs.detach() + 0.1 * torch.randn(_TRIAL_SHAPE, generator=random)
    advantages = torch.tensor([1.0, -0.5, 0.0, 0.2])[:, None, None]
    mask = torch.arange(_TRIAL_SHAPE[2]) < torch.tensor([6, 3, 4, 1])[:, None, None]
    entropy = torch.rand(_TRIAL_SHAPE, generator=random).requires_grad_()
    tensors = logprobs, old_logprobs, advantages, mask, entropy
    try:
        together = loss(*tensors)
        alone = torch.cat([loss(*row) for row in zip(*(each.split(1) for each in tensors))])
        gradient = _gradient(together, logprobs)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"algorithm.loss raised {describe_exception(error)}") from error
    if not (together.isfinite().all() and gradient.isfinite().all()):
        raise UserError("algorithm.loss or its gradient is not finite on a trial batch")
    if not gradient.any():
        raise UserError("algorithm.loss has no gradient on a trial batch; compute it from `logprobs`")
    if not torch.allclose(together, alone, rtol=1e-4, atol=1e-6):
        raise UserError(
            "algorithm.loss gives a response another loss alone than among others. The plan decides which "
            "responses meet in a micro-batch, so results would depend on it. Reduce only over the last "
            "dimension, draw no random numbers, and take the batch's statistics in algorithm.advantage"
        )


def _gradient(losses: Tensor, logprobs: Tensor) -> Tensor:
    if losses.requires_grad:
        losses.sum().backward()
    return torch.zeros(1) if logprobs.grad is None else logprobs.grad
