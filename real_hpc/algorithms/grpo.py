"""GRPO (Shao et al., 2024): the group's mean reward is the baseline, and the KL penalty is in the loss."""

from torch import Tensor

from real_hpc.algorithms.common import (
    centred,
    clipped_reward,
    group_baseline_calls,
    group_size_of,
    log_ratio_to_reference,
    scored_peers,
)
from real_hpc.algorithms.policy import train_policy
from real_hpc.core.config import Config
from real_hpc.core.graph import ADVANTAGES_KEY, ModelFunctionCallDef, auto
from real_hpc.core.interface import Batch, Context, Model


def advantages_of(batch: Batch, context: Context) -> Tensor:
    settings = context.config.algorithm
    if settings.advantage:
        return batch[ADVANTAGES_KEY]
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
    settings = config.algorithm
    responses = settings.group_size if settings.advantage else group_size_of(config)
    return group_baseline_calls(config, responses, advantages_of, actor_train)
