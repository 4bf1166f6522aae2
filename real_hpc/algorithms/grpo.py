"""GRPO (Shao et al., 2024): the group's mean reward is the baseline, and the KL penalty is in the loss."""

from torch import Tensor

from real_hpc.algorithms.common import (
    RewardAdvantages,
    centred,
    clipped_reward,
    group_size_of,
    keys_of,
    log_ratio_to_reference,
    rollout_calls,
    scored_peers,
    skips_zero_advantages,
    train_call,
)
from real_hpc.algorithms.policy import train_policy
from real_hpc.core.config import Config
from real_hpc.core.graph import ModelFunctionCallDef, auto
from real_hpc.core.interface import Batch, Context, Model


def advantages_of(batch: Batch, context: Context) -> Tensor:
    settings = context.config.algorithm
    advantages = centred(clipped_reward(batch["reward"], settings))
    if settings.divide_by_deviation:
        variance = advantages.square().sum(1, keepdim=True) / scored_peers(batch["reward"])
        advantages = advantages / (variance.sqrt() + 1e-4)
    return advantages


def actor_train(model: Model, batch: Batch, context: Context) -> None:
    kl_coef = context.config.algorithm.kl_coef
    if kl_coef:
        log_ratio_to_reference(batch, context)
    train_policy(model, batch, context, advantages_of(batch, context)[..., None], kl_in_loss=kl_coef)


@auto
def grpo(config: Config) -> list[ModelFunctionCallDef]:
    responses = group_size_of(config)
    advantages = RewardAdvantages(advantages_of)
    calls = rollout_calls(config, responses, reference=config.algorithm.kl_coef > 0, advantages=advantages)
    skips = skips_zero_advantages(config)
    train = train_call(
        "actor", actor_train, config, keys_of(calls), responses, splits_groups=True, skips=skips
    )
    return [*calls, train]
