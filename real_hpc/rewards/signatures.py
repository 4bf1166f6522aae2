"""Calls a reward function as TRL, verl or OpenRLHF would, and checks its result. This runs in a worker."""

import contextlib
import copy
import dis
import functools
import inspect
import math
from array import array
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any, NotRequired, TypedDict

from real_hpc.core.errors import UserError, suggestion
from real_hpc.data.columns import column_key
from real_hpc.user_code.loading import is_async, load_module, load_name, split_reference

BUILT_IN = {
    "gsm8k": "real_hpc.rewards.gsm8k:gsm8k",
    "gsm8k_format": "real_hpc.rewards.gsm8k:gsm8k_format",
    "math": "real_hpc.rewards.latex:same_answer",
}
MODEL_SCORE = "model"
"""The name of a reward model's score beside those of functions."""
_TRL_NAMES = {"prompts", "completions", "completion_ids"}


class DecodedGroup(TypedDict):
    """All or some of one prompt's responses."""

    prompt: Any
    texts: list[str]
    """What the model sampled, without the tools' outputs."""
    ids: list[list[int]]
    cells: dict[str, Any]
    messages: NotRequired[list[list[dict[str, Any]]]]
    """Each response's parsed turns, with the tools' outputs."""
    environments: NotRequired[list[dict[str, Any]]]
    """The attributes that each response's environment ended with."""
    rendered_prompt: NotRequired[str]
    queries: NotRequired[list[str]]
    """The rendered prompt with each response, including special tokens, for OpenRLHF's signature."""


def request_for(group: DecodedGroup, members: slice) -> dict[str, Any]:
    """Some of a group's responses, for a worker. Their ids go as hex, since JSON is slow at numbers."""
    part: dict[str, Any] = dict(group)
    for key in {"texts", "ids", "messages", "environments", "queries"} & set(group):
        part[key] = part[key][members]
    return part | {"ids": [array("i", ids).tobytes().hex() for ids in part["ids"]]}


class Scored(TypedDict):
    scores: list[float | str | None]
    """Per response: a number, None if the function does not apply, or why its value is invalid."""
    metrics: list[tuple[str, float]]
    extras: dict[str, list[Any]]
    details: list[tuple[str, float]]
    """The other numbers in the dicts that the function returned."""


def _constants(function: Callable[..., Any]) -> tuple[Any, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_consts if code else ()


def _convention(function: Callable[..., Any], name: str) -> str:
    """Returns `trl`, `verl`, `verl_batch` or `openrlhf`. With only `**kwargs`, the code's keys decide."""
    parameters = list(inspect.signature(function).parameters)
    if parameters[:1] == ["queries"] and not {"completions", "completion_ids"} & set(parameters):
        return "openrlhf"
    for words in (set(parameters), set(_constants(function))):
        if "solution_str" in words:
            return "verl"
        if "solution_strs" in words:
            return "verl_batch"
        if words & _TRL_NAMES:
            return "trl"
    return "verl" if name == "compute_score" else "trl"


def _reads_parameter(function: Callable[..., Any], name: str) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return False
    loaded = (each.argval for each in dis.get_instructions(code) if each.opname.startswith("LOAD"))
    return any(name in (each if isinstance(each, tuple) else (each,)) for each in loaded)


class MissingArgument(UserError):
    """A function needs an argument that it is not offered. That is so for every response to the row."""


def with_lowered_names(cells: dict[str, Any]) -> dict[str, Any]:
    """Column names also match in lower case, with underscores for spaces."""
    return {column_key(name): value for name, value in cells.items()} | cells


def label_of(cells: dict[str, Any], label_key: str | None) -> Any:
    """The row's value for OpenRLHF's `labels`, or None if the row has no label."""
    cells = with_lowered_names(cells)
    if label_key:
        return cells.get(column_key(label_key))
    truth = verl_arguments("", cells)["ground_truth"]
    values = (cells.get("label"), cells.get("labels"), truth, cells.get("solution"))
    return next((value for value in values if value is not None), None)


def verl_arguments(text: str, cells: dict[str, Any]) -> dict[str, Any]:
    cells = copy.deepcopy(cells)
    reward_model = cells.get("reward_model")
    truth = reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
    lowered = with_lowered_names(cells)
    return {
        "data_source": cells.get("data_source"),
        "solution_str": text,
        "ground_truth": lowered.get("ground_truth", lowered.get("answer")) if truth is None else truth,
        "extra_info": cells.get("extra_info") or {},
    }


def _trl_arguments(group: dict[str, Any], state: dict[str, Any], logged: Scored) -> dict[str, Any]:
    texts = group["texts"]
    chat = isinstance(group["prompt"], list)
    # Each response gets its own copy, because a function may change the values.
    columns = {name: [copy.deepcopy(value) for _ in texts] for name, value in group["cells"].items()}
    columns = with_lowered_names(columns)
    if "environments" in group:
        columns["environments"] = [SimpleNamespace(**each) for each in group["environments"]]
    replies = [[{"role": "assistant", "content": text}] if chat else text for text in texts]
    return columns | {
        "prompts": [copy.deepcopy(group["prompt"]) for _ in texts],
        "completions": group.get("messages", replies),
        "completion_ids": [array("i", bytes.fromhex(ids)).tolist() for ids in group["ids"]],
        "trainer_state": SimpleNamespace(**state),
        "log_metric": lambda name, value: logged["metrics"].append((str(name), float(value))),
        "log_extra": lambda column, values: logged["extras"].setdefault(str(column), []).extend(values),
    }


def checked_score(value: Any) -> float | str | None:
    value = value["score"] if isinstance(value, dict) and "score" in value else value
    if value is None:
        return None
    if not hasattr(value, "__float__") or not math.isfinite(float(value)) or abs(float(value)) > 1e18:
        return f"it returned {value!r:.80}, which is not a finite number of at most 1e18 in size"
    return float(value)


def details_of(value: Any) -> list[tuple[str, float]]:
    """The other numbers in a dict that has a score."""
    details = []
    for name, number in value.items() if isinstance(value, dict) else ():
        if name != "score" and not isinstance(number, str | bytes) and getattr(number, "ndim", 0) == 0:
            # A parsed answer may be symbolic, or too large for a float.
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                details.append((str(name), float(number)))
    return details


def _from_openrlhf(result: Any) -> Any:
    """Converts one response's result to verl's form. Any value may be a tensor or a list of one number."""

    def number(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        return number(value[0]) if isinstance(value, list | tuple) and len(value) == 1 else value

    if not (isinstance(result, dict) and "rewards" in result):
        return number(result)
    logs = {"scores": result.get("scores")} | (result.get("extra_logs") or {})
    return {name: number(value) for name, value in logs.items()} | {"score": number(result["rewards"])}


def _default_name(source: str) -> str:
    """verl's name for the function of a file, or else OpenRLHF's name."""
    names = vars(load_module(source))
    return "reward_func" if "reward_func" in names and "compute_score" not in names else "compute_score"


def name_of(reference: str) -> str:
    """A function's name in the metrics, the samples and an advantage's `scores`."""
    source, name = split_reference(reference)
    return reference if reference in BUILT_IN else name or _default_name(source)


class RewardFunction:
    def __init__(self, reference: str, reward_kwargs: dict[str, Any], label_key: str | None) -> None:
        source, name = split_reference(BUILT_IN.get(reference, reference))
        name = name or _default_name(source)
        self._function = load_name(source, name)
        self._reward_kwargs = reward_kwargs
        self._label_key = label_key
        if not callable(self._function):
            raise UserError(f"{reference} is not a function")
        parameters = inspect.signature(self._function).parameters.values()
        self._named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._convention = _convention(self._function, name)
        is_openrlhf = self._convention == "openrlhf"
        self.description = {
            "name": name_of(reference),
            "takes_queries": is_openrlhf,
            "reads_labels": is_openrlhf
            and any(_reads_parameter(self._function, each) for each in list(self._named)[2:3]),
            "concurrent": is_async(self._function),
            "per_response": self._convention in ("verl", "openrlhf") or reference == "math",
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
                # A column is offered under its own name and in lower case, and one spelling is enough here.
                names = [each for each in offered if each == column_key(each) or each in self._reward_kwargs]
                hint = suggestion(name, names)
                raise MissingArgument(f"it takes {name!r}, which is not one of {', '.join(names)}.{hint}")
        result = self._function(**{name: value for name, value in offered.items() if self.takes(name)})
        check = functools.partial(self._checked, count=len(group["texts"]), scored=scored)

        async def checked_later() -> Scored:
            return check(await result)

        return checked_later() if inspect.isawaitable(result) else check(result)

    def _arguments(self, group: dict[str, Any], state: dict[str, Any], logged: Scored) -> dict[str, Any]:
        if self._convention == "trl":
            return _trl_arguments(group, state, logged)
        if self._convention == "openrlhf":  # OpenRLHF passes by position, so any names work.
            label = copy.deepcopy(label_of(group["cells"], self._label_key))
            values = group["queries"], [group["rendered_prompt"]], ["" if label is None else label]
            return dict(zip([*self._named, *("queries", "prompts", "labels")[len(self._named) :]], values))
        by_response = [verl_arguments(text, group["cells"]) for text in group["texts"]]
        for arguments, messages in zip(by_response, group.get("messages", [])):
            if isinstance(arguments["extra_info"], dict):
                arguments["extra_info"].setdefault("messages", messages)
        if self._convention == "verl":
            return by_response[0]
        return {f"{name}s": [arguments[name] for arguments in by_response] for name in by_response[0]}

    def _checked(self, result: Any, count: int, scored: Scored) -> Scored:
        if self._convention == "openrlhf":
            result = _from_openrlhf(result)
        if self._convention in ("verl", "openrlhf"):
            if result is None:  # verl has no "does not apply", so this is a missing return.
                return scored | {"scores": ["it returned None, which is not a finite number"]}
            result = [result]
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != count:
            raise UserError(
                f"it returned {result!r:.80} for {count} completions, and must return a number for each"
            )
        scored["scores"] = [checked_score(value) for value in result]
        scored["details"] = [detail for value in result for detail in details_of(value)]
        return scored


def distinct_names(names: list[str]) -> list[str]:
    """A repeated name gets a number."""
    return [
        name if name not in names[:at] else f"{name}_{names[:at].count(name) + 1}"
        for at, name in enumerate(names)
    ]


def load_functions(settings: Any) -> list[RewardFunction]:
    references, reward_kwargs, label_key = settings
    functions = [RewardFunction(reference, reward_kwargs, label_key) for reference in references]
    for name in reward_kwargs:
        if not any(function.takes(name) for function in functions):
            raise UserError(f"no function takes {name!r}, which reward.reward_kwargs sets")
    return functions
