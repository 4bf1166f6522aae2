"""RLOO (Ahmadian et al., 2024): a response's baseline is the mean of the others in its group."""

from torch import Tensor

from real_hpc.algorithms.common import (
    RewardAdvantages,
    centred,
    group_size_of,
    keys_of,
    penalised_reward,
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
    peers = scored_peers(batch["reward"])
    return centred(penalised_reward(batch, context)) * (peers + 1) / peers


def actor_train(model: Model, batch: Batch, context: Context) -> None:
    train_policy(model, batch, context, advantages_of(batch, context)[..., None])


@auto
def rloo(config: Config) -> list[ModelFunctionCallDef]:
    responses = group_size_of(config)
    advantages = RewardAdvantages(advantages_of)
    calls = rollout_calls(config, responses, reference=config.algorithm.kl_coef > 0, advantages=advantages)
    skips = skips_zero_advantages(config)
    train = train_call(
        "actor", actor_train, config, keys_of(calls), responses, splits_groups=True, skips=skips
    )
    return [*calls, train]
