"""Calls and maths that several algorithms share."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from real_hpc.core.config import AlgorithmConfig, Config
from real_hpc.core.errors import UserError
from real_hpc.core.graph import ADVANTAGES_KEY, LOSS_MASK_KEY, TRUNCATED_KEY, ModelFunctionCallDef
from real_hpc.core.interface import Batch, Context, Model


class RewardAdvantages(NamedTuple):
    """An algorithm's advantages [prompts, responses]. Without a KL penalty they follow from the rewards."""

    compute: Callable[[Batch, Context], Tensor]
    inputs: tuple[str, ...] = ("reward",)


def generate_call(responses: int) -> ModelFunctionCallDef:
    def generate(model: Model, batch: Batch, context: Context) -> Batch:
        response, logprobs = model.generate(batch["prompt"])
        return {"response": response, "old_logprobs": logprobs}

    outputs = ["response", "old_logprobs"]
    return ModelFunctionCallDef(
        "actor_generate", "actor", "generate", generate, ["prompt"], outputs, responses
    )


def infer_call(name: str, model_name: str, reads: str, writes: str, responses: int) -> ModelFunctionCallDef:
    """A call that runs a model on the responses in `batch[reads]`, and stores its output as `writes`."""

    def infer(model: Model, batch: Batch, context: Context) -> Batch:
        return {writes: model.infer(batch["prompt"], batch[reads], mark_unscored=True)}

    return ModelFunctionCallDef(name, model_name, "infer", infer, ["prompt", reads], [writes], responses)


def rollout_calls(
    config: Config,
    responses: int,
    *,
    reference: bool,
    reward: bool = True,
    advantages: RewardAdvantages | None = None,
) -> list[ModelFunctionCallDef]:
    calls = [generate_call(responses)]
    if reward:
        calls.append(infer_call("reward_infer", "reward", "response", "reward", responses))
    if reference:
        calls.append(infer_call("reference_infer", "reference", "response", "reference_logprobs", responses))
    # The first minibatch's own forward pass gives its old log-probabilities.
    if config.recomputes_logprobs and config.algorithm.minibatches > 1:
        call = infer_call("actor_infer", "actor", "response", "recomputed_logprobs", responses)
        if advantages and skips_zero_advantages(config):
            call = _skipping(call, advantages, config)
        calls.append(call)
    return calls


def _skipping(
    call: ModelFunctionCallDef, advantages: RewardAdvantages, config: Config
) -> ModelFunctionCallDef:
    """The call without the responses that training will skip. It then has to wait for the rewards."""

    def infer(model: Model, batch: Batch, context: Context) -> Batch:
        skip = advantages.compute(batch, context) == 0
        return {"recomputed_logprobs": model.infer(batch["prompt"], batch["response"], skip=skip)}

    inputs = _with_own_advantages([*call.inputs, *advantages.inputs], config)
    return replace(call, interface=infer, inputs=inputs, skips_equal_groups=True)


def _with_own_advantages(inputs: list[str], config: Config) -> list[str]:
    return [*inputs, ADVANTAGES_KEY] if config.algorithm.advantage and "reward" in inputs else inputs


def skips_zero_advantages(config: Config) -> bool:
    """A KL or entropy term has a gradient whatever the reward is, and the user's own loss may have one."""
    settings = config.algorithm
    return settings.skip_zero_advantages and not (settings.kl_coef or settings.entropy_coef or settings.loss)


def train_call(
    model_name: str,
    interface: Callable[..., None],
    config: Config,
    inputs: list[str],
    responses: int,
    *,
    splits_groups: bool = False,
    skips: bool = False,
) -> ModelFunctionCallDef:
    name = f"{model_name}_train"
    minibatches = config.algorithm.minibatches
    if config.has_episodes and "response" in inputs:
        inputs = [*inputs, LOSS_MASK_KEY]
    if config.algorithm.mask_truncated and "response" in inputs:
        inputs = [*inputs, TRUNCATED_KEY]
    inputs = _with_own_advantages(inputs, config)
    return ModelFunctionCallDef(
        name, model_name, "train", interface, inputs, [], responses, minibatches, splits_groups, skips
    )


def keys_of(calls: list[ModelFunctionCallDef]) -> list[str]:
    """The batch keys of the prompt and of everything that the calls produce."""
    return ["prompt", *(key for call in calls for key in call.outputs)]


def sampled_tokens(batch: Batch) -> Tensor:
    """The mask of the sampled tokens. Without tools, these are all of a response's tokens."""
    return batch[LOSS_MASK_KEY] if LOSS_MASK_KEY in batch else batch["response"] >= 0


def trained_tokens(batch: Batch) -> Tensor:
    """The sampled tokens. With `algorithm.mask_truncated`, a response that was cut has none."""
    mask = sampled_tokens(batch)
    return mask & ~batch[TRUNCATED_KEY][..., None] if TRUNCATED_KEY in batch else mask


def group_size_of(config: Config) -> int:
    """The group size, for an algorithm whose baseline is the rest of the group."""
    settings = config.algorithm
    if settings.group_size < 2:
        raise UserError(
            f"{settings.name} compares a prompt's responses, so algorithm.group_size must be at least 2"
        )
    return settings.group_size


def group_baseline_calls(
    config: Config,
    responses: int,
    advantages_of: Callable[[Batch, Context], Tensor],
    actor_train: Callable[..., None],
) -> list[ModelFunctionCallDef]:
    """The graph of an algorithm whose baseline is the rest of the group."""
    advantages = RewardAdvantages(advantages_of)
    calls = rollout_calls(config, responses, reference=config.algorithm.kl_coef > 0, advantages=advantages)
    inputs = keys_of(calls)
    skips = skips_zero_advantages(config)
    return [
        *calls,
        train_call("actor", actor_train, config, inputs, responses, splits_groups=True, skips=skips),
    ]


def clipped_reward(reward: Tensor, settings: AlgorithmConfig) -> Tensor:
    if settings.reward_clip is None:
        return reward
    return reward.clamp(-settings.reward_clip, settings.reward_clip)


def centred(reward: Tensor) -> Tensor:
    """Rewards minus the mean of their group's scored responses. An unscored response (NaN) gives 0."""
    # Subtracting one member first makes equal rewards give exactly 0.
    shifted = reward - reward.nan_to_num(-math.inf).amax(1, keepdim=True)
    return (shifted - shifted.nanmean(1, keepdim=True)).masked_fill(reward.isnan(), 0)


def scored_peers(reward: Tensor) -> Tensor:
    """Each group's number of scored responses minus one, and at least 1. The shape is [prompts, 1]."""
    return ((~reward.isnan()).sum(1, keepdim=True) - 1).clamp(min=1)


def kl_penalty(batch: Batch, context: Context) -> Tensor:
    """What each whole response loses, [prompts, responses]. It is NaN for an unscored response."""
    kl_coef = context.config.algorithm.kl_coef
    reward = batch["reward"]
    penalty = kl_coef * log_ratio_to_reference(batch, context).sum(2) if kl_coef else torch.zeros_like(reward)
    return penalty.masked_fill(reward.isnan(), math.nan)


def penalised_reward(batch: Batch, context: Context) -> Tensor:
    return clipped_reward(batch["reward"], context.config.algorithm) - kl_penalty(batch, context)


def log_ratio_to_reference(batch: Batch, context: Context) -> Tensor:
    """The sampled estimate of the KL divergence per token. Logs the mean KL per response."""
    log_ratio = batch["old_logprobs"] - batch["reference_logprobs"]
    context.log(kl=context.mean(log_ratio.sum(2)))
    return log_ratio


def train_on_pairs(
    model: Model, batch: Batch, context: Context, rewards: Callable[[Tensor, Batch], Tensor]
) -> None:
    """The Bradley-Terry update. `rewards` turns the model's output into [prompts, (chosen, rejected)]."""

    def loss(output: Tensor, data: Batch) -> Batch:
        chosen, rejected = rewards(output, data).unbind(1)
        margin = chosen - rejected
        correct = (margin.sign() + 1) / 2  # A tie counts half.
        return {
            "loss": -torch.nn.functional.logsigmoid(margin).sum(),
            "accuracy": correct.sum(),
            "margin": margin.sum(),
        }

    count = torch.ones(len(batch["pair"]), device=batch["pair"].device)
    context.log(**model.train(batch["prompt"], batch["pair"], loss, batch, count))
