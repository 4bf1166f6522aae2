"""Loads `file.py:name` and `package.module:name`."""

import functools
import importlib
import importlib.util
import sys
import traceback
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
        return _run_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot import {source}: {describe_exception(error)}") from error


def _run_file(path: Path) -> ModuleType:
    # As with `python file.py`, the file may import other modules in its folder.
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_name(source: str, name: str) -> Any:
    module = load_module(source)
    if not hasattr(module, name):
        raise UserError(f"{source} defines no {name!r}.{suggestion(name, vars(module))}")
    return getattr(module, name)


def describe_exception(error: BaseException) -> str:
    """One line: the exception and the innermost place that raised it."""
    text = f"{type(error).__name__}: {error}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename[0] != "<"]
    if not frames or frames[-1].filename == __file__:
        return text
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno})"
