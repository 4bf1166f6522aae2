"""Calls a reward function with TRL's or verl's signature, and checks what it returns."""

import asyncio
import inspect
import math
from collections.abc import Callable
from typing import Any, TypedDict

from real_hpc.errors import UserError
from real_hpc.user_code import load_name, split_reference

BUILT_IN = {name: f"real_hpc.rewards.gsm8k:{name}" for name in ("gsm8k", "gsm8k_format")}


class Group(TypedDict):
    """One prompt's responses."""

    prompt: Any
    texts: list[str]
    ids: list[list[int]]
    cells: dict[str, Any]


def load_function(reference: str) -> Callable[..., Any]:
    source, name = split_reference(BUILT_IN.get(reference, reference))
    function = load_name(source, name or "compute_score")
    if not callable(function):
        raise UserError(f"reward.function={reference} is not a function")
    return function


def _call(function: Callable[..., Any], offered: dict[str, Any]) -> Any:
    """Pass the keyword arguments that the function accepts. Column names match in any letter case."""
    parameters = inspect.signature(function).parameters.values()
    offered = {name.strip().lower().replace(" ", "_"): value for name, value in offered.items()} | offered
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if missing := [p.name for p in named if p.default is p.empty and p.name not in offered]:
        raise UserError(f"it takes {missing[0]!r}, which is not one of {', '.join(offered)}")
    if not any(p.kind == p.VAR_KEYWORD for p in parameters):
        offered = {p.name: offered[p.name] for p in named if p.name in offered}
    result = function(**offered)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _number(value: Any) -> float:
    value = value["score"] if isinstance(value, dict) and "score" in value else value
    if not hasattr(value, "__float__") or not math.isfinite(float(value)) or abs(float(value)) > 1e18:
        raise UserError(f"it returned {value!r:.80}, which is not a finite number of at most 1e18 in size")
    return float(value)


def score_group(function: Callable[..., Any], group: Group) -> list[float]:
    cells, texts = group["cells"], group["texts"]
    if "solution_str" in inspect.signature(function).parameters:
        reward_model = cells.get("reward_model")
        truth = reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
        lowered = {name.lower(): value for name, value in cells.items()}
        shared = {
            "data_source": cells.get("data_source"),
            "ground_truth": lowered.get("ground_truth", lowered.get("answer")) if truth is None else truth,
            "extra_info": cells.get("extra_info") or {},
        }
        return [_number(_call(function, {"solution_str": text, **shared})) for text in texts]

    chat = isinstance(group["prompt"], list)
    offered = {name: [value] * len(texts) for name, value in cells.items()} | {
        "prompts": [group["prompt"]] * len(texts),
        "completions": [[{"role": "assistant", "content": text}] if chat else text for text in texts],
        "completion_ids": group["ids"],
    }
    result = _call(function, offered)
    result = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(result, list | tuple) or len(result) != len(texts):
        raise UserError(
            f"it returned {result!r:.80} for {len(texts)} completions, and must return a number for each"
        )
    # In TRL, None means that the function does not apply to the row.
    return [0.0 if value is None else _number(value) for value in result]
