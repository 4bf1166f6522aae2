"""Finds the settings that an algorithm's code mentions, without running it."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from real_hpc.core.graph import Algorithm, DataflowGraph

_LIBRARIES = {"torch", "numpy", "transformers", "real_hpc", *sys.stdlib_module_names}
_OUR_ALGORITHMS = ("real_hpc.algorithms", "real_hpc.examples", "real_hpc.user_code.loading")
_READS_BY_NAME = {"getattr", "attrgetter", "asdict", "vars", "__dict__"}


@dataclass
class Mentions:
    attributes: set[str] = field(default_factory=set)
    """The attributes that are read as values. A call such as `ratio.clip(...)` reads no setting."""
    words: set[str] = field(default_factory=set)
    """All names, parameters and string literals."""

    @property
    def read_attributes(self) -> set[str]:
        return self.words if self.words & _READS_BY_NAME else self.attributes


def find_mentions(algorithm: Algorithm, graph: DataflowGraph, own_functions: Sequence[Any] = ()) -> Mentions:
    """Goes through the algorithm's functions, and through every function that they use."""
    mentions = Mentions()
    seen: dict[int, Any] = {}  # The values keep the objects alive, so that no id is used twice.
    waiting: list[Any] = [algorithm.calls, *own_functions, *(call.interface for call in graph.calls.values())]
    while waiting:
        if id(current := waiting.pop()) in seen:
            continue
        seen[id(current)] = current
        if isinstance(current, str):
            mentions.words.add(current)
        elif inspect.isfunction(current) and _may_read_settings(current.__globals__.get("__name__", "")):
            own_names = set(_names_in(current.__code__))
            mentions.words |= own_names
            mentions.attributes.update(_attributes_in(current.__code__))
            waiting += _used_by(current, own_names)
        else:
            waiting += _parts_of(current)
    return mentions


def _may_read_settings(module: str) -> bool:
    return module.startswith(_OUR_ALGORITHMS) or module.partition(".")[0] not in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        for text in constant if isinstance(constant, tuple) else [constant]:
            if isinstance(text, str):
                yield text


def _attributes_in(code: CodeType) -> Iterator[str]:
    for owner, step in itertools.pairwise(dis.get_instructions(code)):
        is_method = "NULL" in step.argrepr  # Before Python 3.12, a method has an opcode of its own.
        if step.opname == "LOAD_ATTR" and not is_method and owner.argval not in ("torch", "np", "numpy"):
            yield step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _attributes_in(constant)


def _used_by(function: Any, names: set[str]) -> list[Any]:
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for module in [each for each in used if inspect.ismodule(each) and _may_read_settings(each.__name__)]:
        used += [vars(module)[name] for name in names if name in vars(module)]
    return used + list(inspect.getclosurevars(function).nonlocals.values())


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, Algorithm):
        return [value.calls]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isclass(value):
        return [*vars(value).values(), *value.__bases__] if _may_read_settings(value.__module__) else []
    return [type(value), inspect.unwrap(value)] if callable(value) else [type(value)]
