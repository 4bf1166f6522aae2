"""Loads `file.py:name` and `package.module:name`."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from real_hpc.errors import UserError, suggestion


def split_reference(reference: str) -> tuple[str, str]:
    """Return the file or module, and the name, which may be empty."""
    source, colon, name = reference.rpartition(":")
    return (source, name) if colon and name.isidentifier() else (reference, "")


def absolute_reference(reference: str) -> str:
    source, name = split_reference(reference)
    if source.endswith(".py"):
        source = str(Path(source).expanduser().absolute())
    return f"{source}:{name}" if name else source


@functools.cache
def load_module(source: str) -> ModuleType:
    if source.endswith(".py") and not Path(source).is_file():
        raise UserError(f"{source} does not exist")
    try:
        return importlib.import_module(_module_name(Path(source)) if source.endswith(".py") else source)
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot import {source}: {describe_exception(error)}") from error


def _module_name(path: Path) -> str:
    """A name under which a spawned child can import the file too: its own, unless that is taken."""
    # The file may import other modules in its folder. Those come before the working folder's, but after
    # installed ones, because reward files often have a library's name, such as math_verify.py.
    folders = [str(path.parent), *(each for each in sys.path if each in ("", os.getcwd()))]
    sys.path[:] = dict.fromkeys([*(each for each in sys.path if each not in folders[1:]), *folders])
    importlib.invalidate_caches()
    with contextlib.suppress(ValueError):
        spec = None if "." in path.stem else importlib.util.find_spec(path.stem)
        if spec and spec.origin == str(path):
            return path.stem
    return f"{__name__}.{bytes(path).hex()}"


class _FilesByPath:
    """Imports `real_hpc.user_code.HEX`, where HEX spells a file's path."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, spelling = name.rpartition(".")
        if package != __name__:
            return None
        return importlib.util.spec_from_file_location(name, os.fsdecode(bytes.fromhex(spelling)))


__path__: list[str] = []
sys.meta_path.append(_FilesByPath)


def load_name(source: str, name: str) -> Any:
    module = load_module(source)
    if not hasattr(module, name):
        raise UserError(f"{source} defines no {name!r}.{suggestion(name, vars(module))}")
    return getattr(module, name)


def is_async(function: Any) -> bool:
    candidates = function, inspect.unwrap(function), type(function).__call__
    return any(map(inspect.iscoroutinefunction, candidates))


def describe_exception(error: BaseException) -> str:
    """One line: the exception and the innermost place that raised it."""
    text = f"{type(error).__name__}: {error}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename[0] != "<"]
    if not frames or frames[-1].filename in (__file__, importlib.__file__):
        return text
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno})"
