"""PPO (Schulman et al., 2017) as six calls on four models."""

import torch
from torch import Tensor

from real_hpc.algorithms.common import (
    clipped_reward,
    infer_call,
    keys_of,
    log_ratio_to_reference,
    rollout_calls,
    sampled_tokens,
    train_call,
    trained_tokens,
)
from real_hpc.algorithms.policy import train_policy
from real_hpc.core.config import Config
from real_hpc.core.graph import ADVANTAGES_KEY, ModelFunctionCallDef, auto
from real_hpc.core.interface import Batch, Context, Model


def generalised_advantages(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """GAE along the last dimension. Rewards and values are 0 past a response's end."""
    following = torch.nn.functional.pad(values[..., 1:], (0, 1))
    advantages = rewards + gamma * following - values
    # Recursive doubling computes the discounted sum in a dozen steps for thousands of tokens.
    reach = 1
    discount = gamma * gae_lambda
    while reach < advantages.shape[-1]:
        advantages[..., :-reach] += discount * advantages[..., reach:]
        reach = 2 * reach
        discount = discount**2
    return advantages


def advantages_of(batch: Batch, context: Context) -> Tensor:
    """Each train call computes the advantages with its own KL controller, so neither waits for the other."""
    settings = context.config.algorithm
    kl_coef = context.state.get("kl_coef", settings.kl_coef) if settings.kl_target else settings.kl_coef
    log_ratio = log_ratio_to_reference(batch, context)
    # GAE's steps are the sampled tokens, so these move in front of any tool's output.
    mask = sampled_tokens(batch)
    steps = (~mask).byte().argsort(dim=2, stable=True)
    last = (mask.sum(2, keepdim=True) - 1).clamp(min=0)  # An episode may have sampled nothing.
    score = batch[ADVANTAGES_KEY] if settings.advantage else clipped_reward(batch["reward"], settings)
    rewards = (-kl_coef * log_ratio.gather(2, steps)).scatter_add(2, last, score[..., None])
    context.log(kl_coef=kl_coef)
    if settings.kl_target is not None:
        # This is the proportional controller of Ziegler et al., 2019.
        error = min(max(context.mean(log_ratio.sum(2)) / settings.kl_target - 1, -0.2), 0.2)
        responses = context.config.batch_size * settings.group_size
        context.state["kl_coef"] = kl_coef * (1 + error * min(1.0, responses / settings.kl_horizon))
    values = batch["values"].gather(2, steps)
    advantages = generalised_advantages(rewards, values, settings.gamma, settings.gae_lambda)
    advantages = torch.zeros_like(advantages).scatter(2, steps, advantages)
    return advantages.masked_fill(batch["reward"].isnan()[..., None], 0)


def scored_tokens(batch: Batch) -> Tensor:
    """The trained tokens of responses that have a reward."""
    return trained_tokens(batch) & ~batch["reward"].isnan()[..., None]


def actor_train(model: Model, batch: Batch, context: Context) -> None:
    advantages = advantages_of(batch, context)
    if context.config.algorithm.whiten_advantages:
        mask = scored_tokens(batch)
        advantages = advantages - context.mean(advantages[mask])
        advantages = advantages / (context.mean(advantages[mask] ** 2) + 1e-8) ** 0.5
        advantages = advantages.masked_fill(~mask, 0)
    train_policy(model, batch, context, advantages)


def critic_train(model: Model, batch: Batch, context: Context) -> None:
    clip = context.config.algorithm.value_clip

    def loss(values: Tensor, data: Batch) -> Batch:
        clipped = values.clamp(data["values"] - clip, data["values"] + clip)
        errors = torch.maximum((values - data["returns"]) ** 2, (clipped - data["returns"]) ** 2)
        return {"loss": (errors * data["mask"]).sum() / 2}

    mask = scored_tokens(batch)
    data = {
        "values": batch["values"],
        "returns": advantages_of(batch, context) + batch["values"],
        "mask": mask,
    }
    metrics = model.train(batch["prompt"], batch["response"], loss, data, mask.sum((1, 2)))
    context.log(**{f"critic_{name}": value for name, value in metrics.items()})


@auto
def ppo(config: Config) -> list[ModelFunctionCallDef]:
    responses = config.algorithm.group_size
    calls = rollout_calls(config, responses, reference=True)
    calls.append(infer_call("critic_infer", "critic", "response", "values", responses))
    return [
        *calls,
        train_call("actor", actor_train, config, keys_of(calls), responses, splits_groups=True),
        train_call("critic", critic_train, config, keys_of(calls), responses, splits_groups=True),
    ]
