"""Calls the user's `algorithm.advantage` and `algorithm.loss`, and checks what they return."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from real_hpc.core.config import AlgorithmConfig
from real_hpc.core.errors import UserError
from real_hpc.user_code.loading import describe_exception, load_name, split_reference

NamedScores = list[dict[str, float | None]]
"""For each response of a group, each scorer's own score. It is None where the scorer does not apply."""


def load_function(key: str, reference: str) -> Callable[..., Any]:
    source, name = split_reference(reference)
    if not name:
        raise UserError(f"{key} must name a function, as in {source}:name")
    function = load_name(source, name)
    if not callable(function):
        raise UserError(f"{key}: {reference} is not a function")
    return function


def _call(key: str, function: Callable[..., Any], offered: dict[str, Any]) -> Any:
    """Passes the arguments that the function takes, by name."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    for each in named:
        if each.default is each.empty and each.name not in offered:
            raise UserError(f"{key} takes {each.name!r}, which is not one of {', '.join(offered)}")
    if any(each.kind == each.VAR_KEYWORD for each in parameters):
        return function(**offered)
    return function(**{each.name: offered[each.name] for each in named if each.name in offered})


def _described(result: Any) -> str:
    return f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"{result!r:.40}"


def own_advantages(
    settings: AlgorithmConfig,
    iteration: int,
    rewards: Tensor,
    scores: Sequence[NamedScores],
    weights: dict[str, float],
    lengths: Tensor,
    columns: dict[str, list[Any]],
    places: Sequence[str],
) -> Tensor:
    """The advantages [prompts, responses] of a whole batch. `rewards` is NaN for an unscored response."""
    key = "algorithm.advantage"
    function = load_function(key, str(settings.advantage))
    is_unscored = rewards.isnan()
    by_name = {name: each.masked_fill(is_unscored, math.nan) for name, each in _score_tensors(scores).items()}
    offered = columns | settings.options
    offered |= {
        "rewards": rewards.where(~is_unscored, rewards.nanmean(1, keepdim=True).nan_to_num()),
        "scores": dict(by_name),
        "reward_weights": dict(weights),
        "lengths": lengths.float(),
        "iteration": iteration,
    }
    try:
        result = _call(key, function, offered)
    except UserError:
        raise
    except Exception as error:
        known = f". `scores` has {list(by_name)}" if isinstance(error, KeyError) else ""
        if not by_name and "scores" in inspect.signature(function).parameters:
            known = ". `scores` is empty, because the run has no reward function"
        raise UserError(f"{key} raised {describe_exception(error)}{known}") from error
    if not isinstance(result, Tensor) or result.shape != rewards.shape:
        raise UserError(
            f"{key} must return a tensor of the shape [prompts, responses], here {list(rewards.shape)}, "
            f"and returned {_described(result)}"
        )
    advantages = result.detach().float().masked_fill(is_unscored, 0)
    for row in (~advantages.isfinite()).any(1).nonzero().flatten().tolist():
        raise UserError(
            f"{key} gave {advantages[row].tolist()} for {places[row]}, whose rewards are "
            f"{rewards[row].tolist()}. Advantages must be finite: add a small number to a divisor, and "
            "mind that a score is NaN where its function returned None"
        )
    return advantages


def _score_tensors(scores: Sequence[NamedScores]) -> dict[str, Tensor]:
    def score(named: dict[str, float | None], name: str) -> float:
        value = named.get(name)
        return math.nan if value is None else value

    names = dict.fromkeys(name for group in scores for named in group for name in named)
    return {
        name: torch.tensor([[score(named, name) for named in group] for group in scores], dtype=torch.float32)
        for name in names
    }


class OwnLoss:
    """The user's loss. It sees one response in each row, as the losses of TRL and verl do."""

    def __init__(self, settings: AlgorithmConfig, iteration: int) -> None:
        self._function = load_function("algorithm.loss", str(settings.loss))
        self._constants = settings.options | {"iteration": iteration}

    def __call__(
        self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, entropy: Tensor
    ) -> Tensor:
        """Takes and returns tensors [prompts, responses, tokens]. The loss is 0 outside the mask."""
        if not mask.numel():
            return logprobs
        tensors = {
            "logprobs": logprobs,
            "old_logprobs": old_logprobs,
            "advantages": advantages,
            "entropy": entropy,
        }
        # A division by an empty mask gives NaN. These `where`s and the last keep it out of the gradient.
        offered = {name: value.where(mask, 0).flatten(0, 1) for name, value in tensors.items()}
        offered["mask"] = mask.flatten(0, 1)
        losses = _call("algorithm.loss", self._function, self._constants | offered)
        responses, tokens = offered["mask"].shape
        if not isinstance(losses, Tensor) or losses.shape not in ((responses, tokens), (responses, 1)):
            raise UserError(
                "algorithm.loss must return each token's loss, in the shape [responses, tokens], here "
                f"{[responses, tokens]}, and returned {_described(losses)}. algorithm.loss_mean averages it"
            )
        return losses.unflatten(0, mask.shape[:2]).where(mask, 0)
