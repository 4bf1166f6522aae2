"""Compiles the planner's plain array functions with Numba. Their own modules know nothing of Numba."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba.extending import overload_attribute, register_jitable

from real_hpc.core.numba_cache import cached_njit
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate import connections, simulation
from real_hpc.planning.plans import compiler, ledger, residency, tables, transfers

_PACKAGE = Path(__file__).parents[2]
_FOLDERS = ("core", "parallel", "planning/plans", "planning/estimate", "planning/search")
_SOURCES = [path for folder in _FOLDERS for path in (_PACKAGE / folder).glob("*.py")]
# None of this code allocates, and without reference counts on its arrays it runs several times faster.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}

helper = register_jitable(**_OPTIONS)
"""Lets compiled code call a function. Python still calls the uncompiled function."""


def compiled(function: Callable[..., Any]) -> Any:
    """Compiles a function that Python calls, and caches the result on disk."""
    return cached_njit(function, {*_SOURCES, Path(inspect.getfile(function))}, **_OPTIONS)


def _register_functions(module: ModuleType) -> None:
    for _, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__ == module.__name__:
            helper(function)


def _register_property(name: str) -> None:
    @overload_attribute(numba.types.NamedTuple, name, jit_options=_OPTIONS, strict=False)
    def getter(self: Any) -> Any:
        function = getattr(Layout, name).fget
        return function if self.instance_class is Layout else None


for _module in (tables, transfers, residency, compiler, ledger, connections, simulation):
    _register_functions(_module)
for _name in ("size", "stage_size", "stop_rank"):
    _register_property(_name)
