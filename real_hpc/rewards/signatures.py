"""Calls a reward function as TRL or verl would, and checks what it returns. This runs in a worker process."""

import copy
import functools
import inspect
import math
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any, NotRequired, TypedDict

from real_hpc.errors import UserError
from real_hpc.user_code import is_async, load_name, split_reference

BUILT_IN = {
    "gsm8k": "real_hpc.rewards.gsm8k:gsm8k",
    "gsm8k_format": "real_hpc.rewards.gsm8k:gsm8k_format",
    "math": "real_hpc.rewards.latex:same_answer",
}
_TRL_NAMES = {"prompts", "completions", "completion_ids"}


class Group(TypedDict):
    """One prompt's responses, or one of them."""

    prompt: Any
    texts: list[str]
    ids: list[list[int]]
    cells: dict[str, Any]
    messages: NotRequired[list[list[dict[str, Any]]]]
    """With tools, each response's turns and the tools' outputs."""
    environments: NotRequired[list[dict[str, Any]]]
    """The attributes that each response's environment ended with."""


def part_of(group: Group, members: slice) -> Group:
    per_response = {"texts", "ids", "messages", "environments"}
    part: Any = {key: value[members] if key in per_response else value for key, value in group.items()}  # type: ignore[index]
    return part


class Scored(TypedDict):
    scores: list[float | str | None]
    """Per response: a number, None if the function does not apply, or why its value is invalid."""
    metrics: list[tuple[str, float]]
    extras: dict[str, list[Any]]
    details: list[tuple[str, float]]
    """The other numbers in the dicts that it returned."""


def _constants(function: Callable[..., Any]) -> tuple[Any, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_consts if code else ()


def _convention(function: Callable[..., Any], name: str) -> str:
    """`trl`, `verl` or `verl_batch`. A function of only `**kwargs` shows it by the keys that it reads."""
    for words in (set(inspect.signature(function).parameters), set(_constants(function))):
        if "solution_str" in words:
            return "verl"
        if "solution_strs" in words:
            return "verl_batch"
        if words & _TRL_NAMES:
            return "trl"
    return "verl" if name == "compute_score" else "trl"


def verl_arguments(text: str, cells: dict[str, Any]) -> dict[str, Any]:
    cells = copy.deepcopy(cells)
    reward_model = cells.get("reward_model")
    truth = reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
    lowered = {name.lower(): value for name, value in cells.items()}
    return {
        "data_source": cells.get("data_source"),
        "solution_str": text,
        "ground_truth": lowered.get("ground_truth", lowered.get("answer")) if truth is None else truth,
        "extra_info": cells.get("extra_info") or {},
    }


def _trl_arguments(group: Group, state: dict[str, Any], logged: Scored) -> dict[str, Any]:
    texts, chat = group["texts"], isinstance(group["prompt"], list)
    # Each response gets its own copy, because a function may change it.
    columns = {name: [copy.deepcopy(value) for _ in texts] for name, value in group["cells"].items()}
    # Column names also match in lower case, with underscores for spaces.
    columns = {name.strip().lower().replace(" ", "_"): value for name, value in columns.items()} | columns
    if "environments" in group:
        columns["environments"] = [SimpleNamespace(**each) for each in group["environments"]]
    replies = [[{"role": "assistant", "content": text}] if chat else text for text in texts]
    return columns | {
        "prompts": [copy.deepcopy(group["prompt"]) for _ in texts],
        "completions": group.get("messages", replies),
        "completion_ids": group["ids"],
        "trainer_state": SimpleNamespace(**state),
        "log_metric": lambda name, value: logged["metrics"].append((str(name), float(value))),
        "log_extra": lambda column, values: logged["extras"].setdefault(str(column), []).extend(values),
    }


def _score(value: Any) -> float | str | None:
    value = value["score"] if isinstance(value, dict) and "score" in value else value
    if value is None:
        return None
    if not hasattr(value, "__float__") or not math.isfinite(float(value)) or abs(float(value)) > 1e18:
        return f"it returned {value!r:.80}, which is not a finite number of at most 1e18 in size"
    return float(value)


class RewardFunction:
    def __init__(self, reference: str, reward_kwargs: dict[str, Any]) -> None:
        source, name = split_reference(BUILT_IN.get(reference, reference))
        self._function, self._reward_kwargs = load_name(source, name or "compute_score"), reward_kwargs
        if not callable(self._function):
            raise UserError(f"{reference} is not a function")
        parameters = inspect.signature(self._function).parameters.values()
        self._named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._convention = _convention(self._function, name or "compute_score")
        self.description = {
            "concurrent": is_async(self._function),
            "per_response": self._convention == "verl" or reference == "math",
            "keys": [
                word for word in _constants(self._function) if isinstance(word, str) and word.isidentifier()
            ],
            "takes_truth": bool({"ground_truth", "ground_truths"} & self._named.keys()),
        }

    def takes(self, name: str) -> bool:
        return self._takes_any or name in self._named

    def __call__(self, request: Any) -> Scored | Awaitable[Scored]:
        group, state = request
        scored = Scored(scores=[], metrics=[], extras={}, details=[])
        offered = self._arguments(group, state, scored) | self._reward_kwargs
        for name, parameter in self._named.items():
            if parameter.default is parameter.empty and name not in offered:
                raise UserError(f"it takes {name!r}, which is not one of {', '.join(offered)}")
        result = self._function(**{name: value for name, value in offered.items() if self.takes(name)})
        check = functools.partial(self._checked, count=len(group["texts"]), scored=scored)

        async def checked_later() -> Scored:
            return check(await result)

        return checked_later() if inspect.isawaitable(result) else check(result)

    def _arguments(self, group: Group, state: dict[str, Any], logged: Scored) -> dict[str, Any]:
        if self._convention == "trl":
            return _trl_arguments(group, state, logged)
        each = [verl_arguments(text, group["cells"]) for text in group["texts"]]
        if self._convention == "verl":
            return each[0]
        return {f"{name}s": [arguments[name] for arguments in each] for name in each[0]}

    def _checked(self, result: Any, count: int, scored: Scored) -> Scored:
        if self._convention == "verl":
            if result is None:  # verl has no "does not apply", so this is a missing return
                return scored | {"scores": ["it returned None, which is not a finite number"]}
            result = [result]
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != count:
            raise UserError(
                f"it returned {result!r:.80} for {count} completions, and must return a number for each"
            )
        scored["scores"] = [_score(value) for value in result]
        scored["details"] = [
            (str(name), float(number))
            for value in result
            if isinstance(value, dict)
            for name, number in value.items()
            if name != "score" and hasattr(number, "__float__") and getattr(number, "ndim", 0) == 0
            if not isinstance(number, str)  # NumPy's strings have __float__ too
        ]
        return scored


def function_names(references: list[str]) -> list[str]:
    """Their names in the metrics. Where two have the same, the later ones are numbered."""
    names = [
        reference if reference in BUILT_IN else split_reference(reference)[1] or "compute_score"
        for reference in references
    ]
    return [
        name if name not in names[:at] else f"{name}_{names[:at].count(name) + 1}"
        for at, name in enumerate(names)
    ]


def load_functions(settings: Any) -> list[RewardFunction]:
    references, reward_kwargs = settings
    functions = [RewardFunction(reference, reward_kwargs) for reference in references]
    for name in reward_kwargs:
        if not any(function.takes(name) for function in functions):
            raise UserError(f"no function takes {name!r}, which reward.reward_kwargs sets")
    return functions
