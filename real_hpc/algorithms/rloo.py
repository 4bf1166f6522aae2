"""RLOO (Ahmadian et al., 2024): a response's baseline is the mean of the others in its group."""

from torch import Tensor

from real_hpc.algorithms.common import (
    centred,
    group_baseline_calls,
    group_size_of,
    kl_penalty,
    penalised_reward,
    scored_peers,
)
from real_hpc.algorithms.policy import train_policy
from real_hpc.core.config import Config
from real_hpc.core.graph import ADVANTAGES_KEY, ModelFunctionCallDef, auto
from real_hpc.core.interface import Batch, Context, Model


def advantages_of(batch: Batch, context: Context) -> Tensor:
    peers = scored_peers(batch["reward"])
    if context.config.algorithm.advantage:
        return batch[ADVANTAGES_KEY] - centred(kl_penalty(batch, context)) * (peers + 1) / peers
    return centred(penalised_reward(batch, context)) * (peers + 1) / peers


def actor_train(model: Model, batch: Batch, context: Context) -> None:
    train_policy(model, batch, context, advantages_of(batch, context)[..., None])


@auto
def rloo(config: Config) -> list[ModelFunctionCallDef]:
    return group_baseline_calls(config, group_size_of(config), advantages_of, actor_train)
