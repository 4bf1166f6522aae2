"""Calls a user's tools and environment as TRL would. This runs in a worker process."""

import asyncio
import contextlib
import functools
import inspect
import json
import math
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import psutil

from real_hpc.core.errors import UserError
from real_hpc.core.secrets import without_exported_secrets
from real_hpc.user_code.draws import WithOwnDraws, seed_modules
from real_hpc.user_code.loading import is_async, load_name, split_reference

DESCRIBE, RESET, FINISH = range(3)
"""The numbers of a worker's first functions. The tools have the following numbers."""
LONGEST_ATTRIBUTE = 100_000
"""The most characters of JSON in an environment's attribute that reward functions see."""
LONGEST_OUTPUT = 2**20
"""The most characters of an output that leave the worker, unless `tools.max_output` is set."""


def shortened(text: str, most: int, length: int) -> str:
    """Leaves out the middle, since a traceback's last lines matter as much as a listing's first.

    `length` is the length of the whole output, of which `text` may already be a shortened form.
    """
    if length <= most:
        return text
    tail = text[len(text) - (most - most // 2) :]
    return f"{text[: most // 2]}[{length - most} characters left out]{tail}"


def _encodable(text: str) -> str:
    """No tokenizer takes half a surrogate pair."""
    return text.encode(errors="replace").decode()


class _Function(NamedTuple):
    description: dict[str, Any]
    call: Callable[..., Any]

    def __call__(self, request: Any) -> Any:
        return self.call(**request)


def _then(result: Any, finish: Callable[[Any], Any]) -> Any:
    async def finish_later(call: Awaitable[Any]) -> Any:
        return finish(await call)

    return finish_later(WithOwnDraws(result)) if inspect.isawaitable(result) else finish(result)


def _attributes(environment: Any) -> dict[str, Any]:
    """The environment's attributes and public properties that JSON can hold."""
    kind = type(environment)
    found = {}
    computed = (name for name, _ in inspect.getmembers(kind, _is_not_a_method) if not name.startswith("_"))
    for name in dict.fromkeys([*getattr(environment, "__dict__", ()), *computed]):
        with contextlib.suppress(Exception):  # A property may raise anything.
            text = json.dumps(getattr(environment, name), default=_as_list_or_number)
            if len(text) <= LONGEST_ATTRIBUTE:
                found[name] = json.loads(text)
    return found


def _is_not_a_method(member: Any) -> bool:
    return not inspect.isroutine(member) or isinstance(member, functools.cached_property)


def _as_list_or_number(value: Any) -> Any:
    return sorted(value) if isinstance(value, set | frozenset) else value.tolist()


def _as_json(value: Any) -> Any:
    """A value that JSON cannot hold is replaced by its `str`."""
    if isinstance(value, dict):
        return {_encodable(str(name)): _as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    return value if isinstance(value, int | float | None) else _encodable(str(value))


def _checked_reward(value: Any) -> float | None:
    if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
        raise UserError(f"it returned {value!r:.80}, which is not a finite number")
    return None if value is None else float(value)


class _UserTools:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._timeout_seconds = settings["timeout_seconds"]
        self._most_characters = settings["max_output"] or LONGEST_OUTPUT
        self._functions = [tool for reference in settings["functions"] or [] for tool in _tools_of(reference)]
        self._factory = settings["environment"] and _factory_of(settings["environment"])
        kind: Any = getattr(self._factory, "func", self._factory)  # A `partial` has its class in `func`.
        if kind and not inspect.isclass(kind):
            kind = type(self._factory())
        methods = dict(inspect.getmembers(kind, inspect.isfunction)) if kind else {}
        if kind and "reset" not in methods:
            raise UserError(f"the environment {kind.__name__} needs a method reset(self, **row)")
        self._reset = methods.pop("reset", None)
        self._get_reward = methods.pop("get_reward", None)
        self._methods = {name: method for name, method in methods.items() if not name.startswith("_")}
        self._instances: dict[int, Any] = {}

    def functions(self) -> list[_Function]:
        tools = [(tool.__name__, tool, False) for tool in self._functions]
        tools += [(name, method, True) for name, method in self._methods.items()]
        names = [name for name, _, _ in tools]
        repeated = [name for name in names if names.count(name) > 1]
        if repeated:
            raise UserError(f"two tools are named {repeated[0]}; rename one")
        # If `_finish` ran alone beside async methods, it would wait for all the calls in its process.
        are_async = [is_async(each) for each in (self._get_reward, *self._methods.values()) if each]
        finish_is_concurrent = not self._get_reward or any(are_async)
        blocks = not all([is_async(self._reset), *are_async])
        return [
            _Function({"concurrent": False}, self._describe),
            _Function({"concurrent": is_async(self._reset), "blocks": blocks}, self._start),
            _Function({"concurrent": finish_is_concurrent}, self._finish),
            *(
                _Function(
                    {"concurrent": is_async(tool), "name": name, "is_method": is_method},
                    functools.partial(self._use, name if is_method else tool),
                )
                for name, tool, is_method in tools
            ),
        ]

    def _describe(self) -> dict[str, Any]:
        resident_bytes = psutil.Process(os.getpid()).memory_info().rss  # The import below would add to it.
        from transformers.utils import chat_template_utils, get_json_schema

        # Transformers would spend seconds importing torch, only to recognise a hint that names a tensor.
        chat_template_utils.is_torch_available = lambda: "torch" in sys.modules
        schemas = []
        for tool in [*self._functions, *self._methods.values()]:
            try:
                schemas.append(get_json_schema(tool))
            except Exception as error:  # Transformers raises several types of its own.
                raise UserError(
                    f"{error}. A tool needs type hints, and a docstring with an Args: section"
                ) from None
        return {"schemas": schemas, "has_reward": bool(self._get_reward), "resident_bytes": resident_bytes}

    def _start(self, instance: int, seed: int, row: dict[str, Any]) -> Any:
        seed_modules(seed)
        environment = self._factory()
        self._instances[instance] = environment
        parameters = inspect.signature(environment.reset).parameters
        offered = ({"seed": seed} if "seed" in parameters else {}) | row
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        arguments = {name: value for name, value in offered.items() if takes_any or name in parameters}

        def observed(observation: Any) -> dict[str, Any]:
            if not isinstance(observation, str | None):
                raise UserError(f"it must return a text or None, not {observation!r:.80}")
            return {"observation": observation and _encodable(observation)}

        return _then(environment.reset(**arguments), observed)

    def _finish(self, instance: int, seed: int, scores: bool) -> Any:
        """Returns None if this worker does not have the instance. The instance stays if its reward fails."""
        environment = self._instances.get(instance)
        if environment is None:
            return None
        seed_modules(seed)

        def finished(reward: Any) -> dict[str, Any]:
            result = {"reward": _checked_reward(reward), "attributes": _attributes(environment)}
            del self._instances[instance]
            return result

        return _then(environment.get_reward() if scores else None, finished)

    def _use(self, tool: Any, arguments: dict[str, Any], seed: int, instance: int | None = None) -> Any:
        """`tool` is a function, or a method's name. Returns None if this worker lacks the instance."""
        if instance is not None:
            if instance not in self._instances:
                return None
            tool = getattr(self._instances[instance], tool)
        seed_modules(seed)
        try:
            result = tool(**arguments)
            return self._await(WithOwnDraws(result)) if inspect.isawaitable(result) else self._output(result)
        except (Exception, SystemExit) as error:
            return self._failure(error)

    async def _await(self, call: Awaitable[Any]) -> dict[str, Any]:
        try:
            async with asyncio.timeout(self._timeout_seconds) as limit:
                return self._output(await call)
        except (Exception, SystemExit) as error:
            if limit.expired():
                raise asyncio.CancelledError from None  # The worker reports this as a time-out.
            return self._failure(error)

    def _failure(self, error: BaseException) -> dict[str, Any]:
        return self._output({"error": without_exported_secrets(str(error))}, "failed")

    def _output(self, result: Any, problem: str | None = None) -> dict[str, Any]:
        text = _encodable(str(result))
        output: dict[str, Any] = {
            "text": shortened(text, self._most_characters, len(text)),
            "problem": problem,
        }
        if len(text) > self._most_characters:
            output["length"] = len(text)
        if isinstance(result, list):
            output["items"] = _as_json(result)
        return output


def _load(key: str, reference: str) -> Any:
    source, name = split_reference(reference)
    if not name:
        raise UserError(f"{key} takes file.py:name or module:name, not {reference}")
    return load_name(source, name)


def _tools_of(reference: str) -> list[Any]:
    """A reference names a function, or a list of them."""
    found = _load("tools.functions", reference)
    tools = list(found) if isinstance(found, list | tuple) else [found]
    if any(inspect.isclass(tool) or not (callable(tool) and hasattr(tool, "__name__")) for tool in tools):
        raise UserError(f"{reference} is not a function; a class goes in tools.environment")
    return tools


def _factory_of(reference: str) -> Any:
    factory = _load("tools.environment", reference)
    if not callable(factory):
        raise UserError(f"{reference} must be one class, or a function that returns an environment")
    return factory


def load_functions(settings: dict[str, Any]) -> list[_Function]:
    return _UserTools(settings).functions()
