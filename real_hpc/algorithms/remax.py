"""ReMax (Li et al., 2023): the greedy response's reward is the baseline."""

from torch import Tensor

from real_hpc.algorithms.common import (
    RewardAdvantages,
    clipped_reward,
    infer_call,
    keys_of,
    penalised_reward,
    rollout_calls,
    skips_zero_advantages,
    train_call,
)
from real_hpc.algorithms.policy import train_policy
from real_hpc.core.config import Config
from real_hpc.core.graph import ModelFunctionCallDef, auto
from real_hpc.core.interface import Batch, Context, Model


def generate_greedy(model: Model, batch: Batch, context: Context) -> Batch:
    return {"greedy_response": model.generate(batch["prompt"], greedy=True)[0]}


def advantages_of(batch: Batch, context: Context) -> Tensor:
    greedy = batch["greedy_reward"]
    advantages = penalised_reward(batch, context) - clipped_reward(greedy, context.config.algorithm)
    return advantages.masked_fill(batch["reward"].isnan() | greedy.isnan(), 0)


def actor_train(model: Model, batch: Batch, context: Context) -> None:
    greedy = batch["greedy_reward"]
    context.log(greedy_reward=context.mean(greedy[~greedy.isnan()]))
    train_policy(model, batch, context, advantages_of(batch, context)[..., None])


@auto
def remax(config: Config) -> list[ModelFunctionCallDef]:
    responses = config.algorithm.group_size
    advantages = RewardAdvantages(advantages_of, ("reward", "greedy_reward"))
    calls = rollout_calls(config, responses, reference=config.algorithm.kl_coef > 0, advantages=advantages)
    inputs = [*keys_of(calls), "greedy_reward"]
    skips = skips_zero_advantages(config)
    return [
        *calls,
        ModelFunctionCallDef(
            "actor_generate_greedy", "actor", "generate", generate_greedy, ["prompt"], ["greedy_response"]
        ),
        infer_call("reward_infer_greedy", "reward", "greedy_response", "greedy_reward", 1),
        train_call("actor", actor_train, config, inputs, responses, splits_groups=True, skips=skips),
    ]
