"""ReMax (Li et al., 2023): the greedy response's reward is the baseline."""

from torch import Tensor

from real_hpc.algorithms.common import (
    RewardAdvantages,
    clipped_reward,
    infer_call,
    keys_of,
    kl_penalty,
    penalised_reward,
    rollout_calls,
    skips_zero_advantages,
    train_call,
)
from real_hpc.algorithms.policy import train_policy
from real_hpc.core.config import Config
from real_hpc.core.graph import ADVANTAGES_KEY, ModelFunctionCallDef, auto
from real_hpc.core.interface import Batch, Context, Model


def generate_greedy(model: Model, batch: Batch, context: Context) -> Batch:
    return {"greedy_response": model.generate(batch["prompt"], greedy=True)[0]}


def advantages_of(batch: Batch, context: Context) -> Tensor:
    if context.config.algorithm.advantage:
        return batch[ADVANTAGES_KEY] - kl_penalty(batch, context).nan_to_num()
    greedy = batch["greedy_reward"]
    advantages = penalised_reward(batch, context) - clipped_reward(greedy, context.config.algorithm)
    return advantages.masked_fill(batch["reward"].isnan() | greedy.isnan(), 0)


def actor_train(model: Model, batch: Batch, context: Context) -> None:
    if "greedy_reward" in batch:
        greedy = batch["greedy_reward"]
        context.log(greedy_reward=context.mean(greedy[~greedy.isnan()]))
    train_policy(model, batch, context, advantages_of(batch, context)[..., None])


def _baseline_calls() -> list[ModelFunctionCallDef]:
    return [
        ModelFunctionCallDef(
            "actor_generate_greedy", "actor", "generate", generate_greedy, ["prompt"], ["greedy_response"]
        ),
        infer_call("reward_infer_greedy", "reward", "greedy_response", "greedy_reward", 1),
    ]


@auto
def remax(config: Config) -> list[ModelFunctionCallDef]:
    """The user's own advantage replaces the baseline, so no greedy response is then generated."""
    settings = config.algorithm
    responses = settings.group_size
    baseline_calls = [] if settings.advantage else _baseline_calls()
    baseline_keys = ["greedy_reward"] if baseline_calls else []
    advantages = RewardAdvantages(advantages_of, ("reward", *baseline_keys))
    calls = rollout_calls(config, responses, reference=settings.kl_coef > 0, advantages=advantages)
    inputs = [*keys_of(calls), *baseline_keys]
    skips = skips_zero_advantages(config)
    return [
        *calls,
        *baseline_calls,
        train_call("actor", actor_train, config, inputs, responses, splits_groups=True, skips=skips),
    ]
