"""Loads `file.py:name` and `package.module:name`, from the run's copy of the code if it has one.

A module from the copy keeps its original `__file__`, so it finds the data beside it.
"""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from importlib import machinery
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from real_hpc.core.errors import UserError, suggestion
from real_hpc.user_code.copies import CodeCopy, DataWatch

COPY_VARIABLE = "REAL_HPC_CODE"
"""The environment variable that names the copy in use. Child processes inherit it."""
_STARTING_PATH = frozenset(map(os.path.abspath, sys.path))


def is_installed(folder: Path) -> bool:
    is_library = {"site-packages", "dist-packages"} & set(folder.parts)
    return bool(is_library) or folder.is_relative_to(Path(os.__file__).parent)


@functools.cache
def _copy_at(path: str) -> CodeCopy:
    return CodeCopy(Path(path))


def _copy_in_use() -> CodeCopy | None:
    return _copy_at(path) if (path := os.environ.get(COPY_VARIABLE)) else None


def use_copy(copy: CodeCopy | None) -> None:
    """From now on, this process and its children import the user's code from `copy`."""
    os.environ[COPY_VARIABLE] = str(copy.path) if copy else ""
    _copy_at.cache_clear()
    sys.path_importer_cache.clear()
    if not _CopyLoader.was_used:  # looking through thousands of modules takes a tenth of a second
        return
    for name, module in list(sys.modules.items()):
        # Plain attribute access would wake the lazy modules of some libraries.
        if isinstance(inspect.getattr_static(module, "__loader__", None), _CopyLoader):
            del sys.modules[name]


@contextlib.contextmanager
def using_copy(copy: CodeCopy | None) -> Iterator[None]:
    before = _copy_in_use()
    if copy is None or (before and before.path == copy.path):
        yield
        return
    use_copy(copy)
    import_path = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = import_path  # The next point of a sweep may have other modules of the same names.
        use_copy(before)


class _CopyLoader(machinery.SourceFileLoader):
    was_used = False

    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, path)
        _CopyLoader.was_used = True

    def path_stats(self, path: str) -> Any:
        raise OSError  # This turns off the bytecode cache beside the original.

    def get_data(self, path: str) -> bytes:
        copy = _copy_in_use()
        if path != self.path or copy is None:
            return super().get_data(path)
        source = copy.place_of(path).read_bytes()
        # Tracebacks and `inspect` must show the lines that run.
        lines = importlib.util.decode_source(source).splitlines(keepends=True)
        linecache.cache[path] = len(source), None, lines, path
        return source


def _spec_of(name: str, original: str) -> ModuleSpec | None:
    copy = _copy_in_use()
    loader = _CopyLoader(name, original) if copy and copy.holds(original) else None
    return importlib.util.spec_from_file_location(name, original, loader=loader)


class _CopyFinder(machinery.FileFinder):
    """Looks in the copy first. A module of the user's that the launch did not foresee joins the copy."""

    def __init__(self, folder: str) -> None:
        self._copy = _copy_in_use()
        if self._copy is None or is_installed(Path(folder).absolute()) or os.path.isfile(folder):
            raise ImportError  # Python then tries its own finders.
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    def find_spec(self, name: str, target: Any = None) -> ModuleSpec | None:
        copy = self._copy
        if copy is None or name.partition(".")[0] == "real_hpc":
            return super().find_spec(name, target)
        stem = os.path.join(self.path, name.rpartition(".")[2])
        for original in (f"{stem}/__init__.py", f"{stem}.py"):
            if copy.holds(original):
                return _spec_of(name, original)
        spec = super().find_spec(name, target)
        if spec and isinstance(spec.loader, machinery.SourceFileLoader) and self._is_users(name, copy):
            copy.keep(spec.loader.path)
            return _spec_of(name, spec.loader.path)
        if spec is None and copy.place_of(stem).is_dir():  # It is a deleted package without __init__.py.
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = [stem]
        return spec

    def _is_users(self, name: str, copy: CodeCopy) -> bool:
        """Whether the module's package lies in a root of the copy, or in a folder added to `sys.path`."""
        root = os.path.abspath(os.path.join(self.path, *[".."] * name.count(".")))
        return Path(root) in copy.roots or root in set(map(os.path.abspath, sys.path)) - _STARTING_PATH


def watch_data_files() -> None:
    """From now on, this process cannot read a data file that has changed since the copy was made."""
    if (copy := _copy_in_use()) and copy.data:
        sys.addaudithook(DataWatch(copy).on_event)


def split_reference(reference: str) -> tuple[str, str]:
    """Returns the file or module, and the name, which may be empty."""
    source, colon, name = reference.rpartition(":")
    return (source, name) if colon and name.isidentifier() else (reference, "")


def absolute_reference(reference: str) -> str:
    source, name = split_reference(reference)
    if source.endswith(".py"):
        source = str(Path(source).expanduser().absolute())
    return f"{source}:{name}" if name else source


def load_module(source: str) -> ModuleType:
    copy = _copy_in_use()
    if source.endswith(".py"):
        if not (Path(source).is_file() or (copy and copy.holds(source))):
            raise UserError(f"{source} does not exist")
    elif copy and (root := copy.root_of(source.partition(".")[0])) and str(root) not in sys.path:
        sys.path.append(str(root))  # This process may have started with another path than the launch.
    if copy and Path.cwd() in copy.roots and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # A job has this folder on its path, and the `real-hpc` command has not.
    try:
        return importlib.import_module(_module_name(Path(source)) if source.endswith(".py") else source)
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot import {source}: {describe_exception(error)}") from error


def _module_name(path: Path) -> str:
    """A name under which a spawned child can import the file too: the file's own name, if it is free."""
    # The file may import other modules in its folder. They come before the working folder's modules, but
    # after installed modules, because reward files often have a library's name, such as math_verify.py.
    folders = [str(path.parent), *(each for each in sys.path if each in ("", os.getcwd()))]
    sys.path[:] = dict.fromkeys([*(each for each in sys.path if each not in folders[1:]), *folders])
    importlib.invalidate_caches()
    with contextlib.suppress(ValueError):
        spec = None if "." in path.stem else importlib.util.find_spec(path.stem)
        if spec and spec.origin == str(path):
            return path.stem
    return f"{__name__}.{bytes(path).hex()}"


class _FilesByPath:
    """Imports `real_hpc.user_code.loading.HEX`, where HEX spells a file's path."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, spelling = name.rpartition(".")
        if package != __name__:
            return None
        return _spec_of(name, os.fsdecode(bytes.fromhex(spelling)))


__path__: list[str] = []
sys.meta_path.append(_FilesByPath)
sys.path_hooks.insert(0, _CopyFinder)
if _copy_in_use():  # This holds in a process that a job has started for the user's functions.
    sys.path_importer_cache.clear()
    watch_data_files()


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
