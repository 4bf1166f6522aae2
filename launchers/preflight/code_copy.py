"""Finds the user's Python files and what they import, and puts them in the run's copy."""

import ast
import glob
import importlib.util
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError, warn
from real_hpc.core.periods import CODE_PREFIX, Changes
from real_hpc.core.run_folder import RunFolder
from real_hpc.inputs import Inputs, changed_uncopied_files, check_code_is_kept, code_of
from real_hpc.rewards.signatures import BUILT_IN
from real_hpc.user_code.copies import CodeCopy, DataFile, digest_of
from real_hpc.user_code.loading import is_installed, split_reference

MOST_BYTES = 32 * 2**20
DATA_DEPTH = 3
"""How many levels of folders below a module are searched for its data files."""
_IMPORTS_BY_NAME = {"import_module", "__import__"}
_SQL_WRITE = re.compile(r"\b(insert|replace)\b.*\binto\b|\bupdate\b.*\bset\b", re.IGNORECASE | re.DOTALL)
_LISTINGS = {"iterdir", "listdir", "scandir"}


def code_sources(config: Config) -> list[str]:
    """The files and modules that the settings name."""
    references = [*(config.reward.function or []), config.algorithm.file]
    references += [config.algorithm.advantage, config.algorithm.loss]
    references += [*(config.tools.functions or []), config.tools.environment, config.agent.function]
    return [split_reference(each)[0] for each in references if each and each not in BUILT_IN]


def fill_copy(copy: CodeCopy, config: Config, work_dir: Path) -> None:
    """Copies the files that the settings need. Files that the copy already has stay as they are."""
    roots = list(copy.roots)
    job_path = [str(work_dir), *config.cluster.environment.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
    waiting = []
    for source in code_sources(config):
        if source.endswith(".py"):
            roots.append(Path(source).parent)
            waiting.append(Path(source))
        elif root := _root_of_module(source, job_path, copy):
            roots.append(root)
            waiting += _module_files(root, source)
    if not waiting:
        return
    searched = [*roots, work_dir]  # Jobs start with the working folder on their import path.
    sizes: dict[Path, int] = {}
    modules: dict[Path, list[ast.AST]] = {}
    while waiting:
        path = Path(os.path.abspath(waiting.pop()))
        if path in sizes or not (copy.holds(path) or path.is_file()):
            continue
        sizes[path] = (copy.place_of(path) if copy.holds(path) else path).stat().st_size
        _check_size(sizes)
        copy.keep(path)
        modules[path] = _syntax_nodes(copy.place_of(path))
        waiting += _imported_files(path, modules[path], searched)
    data = dict(copy.data)
    for file, is_named in _data_files(modules, work_dir).items():
        is_runs_own = config.run_dir and file.is_relative_to(config.run_dir)
        if not (file in data or copy.holds(file) or is_runs_own):
            data[file] = DataFile.of(file, is_named=is_named)
    copy.write_index(searched, data)


def renew_copy(folder: RunFolder, config: Config, inputs: Inputs, *, new_code: bool) -> Changes:
    """Makes the code's next copy for `resume`, and records it in `inputs`. Returns the replaced files."""
    if not new_code:
        check_code_is_kept(folder, inputs)
    old = code_of(folder, inputs)
    if old:
        old.forget_refusals()
        known = old.digests()
        differing = old.changed_files()
    else:
        differing = changed_uncopied_files(inputs)
        known = {file: inputs.code_digests[str(file)][:12] for file in differing}
    if old and not new_code:
        for file in differing:
            outcome = (
                "The run goes on with its own copy" if old.holds(file) else "The run stops if it may read it"
            )
            warn(f"{file} has changed since the run took it. {outcome}; --new-code takes the file as it is")
    number = (inputs.code_number or 0) + 1
    shutil.rmtree(folder.code(number), ignore_errors=True)  # A refused `resume` may have left this folder.
    if old and not new_code:
        shutil.copytree(old.path, folder.code(number))
    copy = CodeCopy(folder.code(number))
    fill_copy(copy, config, Path(inputs.work_dir))
    inputs.code_digests = {}
    if old and old.exists and (copy.roots, copy.digests()) == (old.roots, known):
        shutil.rmtree(copy.path)
    else:
        inputs.code_number = number if copy.exists else None
    return {f"{CODE_PREFIX}{file}": [known[file], digest_of(file)] for file in differing if new_code}


def _check_size(sizes: dict[Path, int]) -> None:
    if sum(sizes.values()) > MOST_BYTES:
        raise UserError(
            f"a run keeps a copy of your Python files, of at most {MOST_BYTES // 2**20} MiB, and these are "
            f"larger. The largest is {max(sizes, key=sizes.__getitem__)}; move its data to a file of its own"
        )


def _root_of_module(name: str, job_path: list[str], copy: CodeCopy) -> Path | None:
    """Returns the folder from which a user's module is imported, or None for an installed module."""
    package = name.partition(".")[0]
    if package == "real_hpc" or not package.isidentifier():
        return None
    if kept := copy.root_of(package):
        return kept
    importlib.invalidate_caches()
    spec = PathFinder.find_spec(package, job_path) or importlib.util.find_spec(package)
    if spec is None or not (spec.submodule_search_locations or spec.has_location):
        return None
    places = list(spec.submodule_search_locations or [str(spec.origin)])
    root = Path(places[0]).absolute().parent
    return None if is_installed(root) else root


def _module_files(root: Path, name: str) -> Iterator[Path]:
    """The files that importing a dotted name from `root` may run."""
    words = name.split(".")
    if words[0] == "real_hpc" or not all(map(str.isidentifier, words)):
        return
    for count in range(1, len(words) + 1):
        yield root.joinpath(*words[:count], "__init__.py")
        yield root.joinpath(*words[: count - 1], f"{words[count - 1]}.py")


def _syntax_nodes(path: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):  # Importing the file reports this error, with its line.
        return []


def _short_texts(nodes: list[ast.AST]) -> set[str]:
    """The literals that could name a module, a file or a folder."""
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return {text for text in texts if text.isprintable() and 0 < len(text.encode()) < 200}


def _names_used(nodes: list[ast.AST]) -> set[str]:
    variables = {node.id for node in nodes if isinstance(node, ast.Name)}
    return variables | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def _imported_files(path: Path, nodes: list[ast.AST], roots: list[Path]) -> Iterator[Path]:
    """Yields the files that a module or its functions may import. Most of these paths do not exist."""
    texts = _short_texts(nodes)
    names = _names_used(nodes)
    if {"__file__", "path"} <= names:  # The module may extend sys.path.
        near = _named_folders(_folders_around(path), texts)
        roots = [*roots, *(folder for folder in near if not is_installed(folder))]
    for node in nodes:
        if isinstance(node, ast.Import):
            for root, alias in itertools.product(roots, node.names):
                yield from _module_files(root, alias.name)
        elif isinstance(node, ast.ImportFrom):
            import_roots = path.parents[node.level - 1 : node.level] if node.level else roots
            for root in import_roots:
                for alias in node.names:
                    yield from _module_files(root, ".".join(filter(None, [node.module, alias.name])))
                yield from _module_files(root, node.module or "")
    if names & _IMPORTS_BY_NAME:
        yield from path.parent.glob("*.py")
        for root, text in itertools.product([path.parent, *roots], texts):
            for file in _module_files(root, text.strip(".")):
                yield file
                if file.name == "__init__.py":
                    yield from file.parent.glob("*.py")


def _folders_around(path: Path) -> set[Path]:
    """A module's folder and that folder's parent. For a link, its target's two folders are added."""
    return {folder for file in (path, path.resolve()) for folder in file.parents[:2]}


def _named_folders(starts: set[Path], texts: set[str]) -> set[Path]:
    """The folders in `starts`, and the folders below them that the texts name."""
    found = set(starts)
    relative = [text for text in texts if not text.startswith("/") and text != ".."]
    for _ in range(DATA_DEPTH):
        named = (os.path.abspath(folder / text) for folder in starts for text in relative)
        starts = {Path(each) for each in named if os.path.isdir(each)} - found
        found |= starts
    return found


def _name_patterns(nodes: list[ast.AST]) -> set[str]:
    """Glob patterns for the file names that a module computes, as in f"{task}.json" or "*.txt"."""
    texts = {re.sub(r"\{\w*\}|%[sd]", "*", text) for text in _short_texts(nodes)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            texts.add(
                "".join(str(part.value) if isinstance(part, ast.Constant) else "*" for part in node.values)
            )
    return {text.lstrip("/") for text in texts if "*" in text and re.fullmatch(r"[\w*/.-]+\.\w+", text)}


def _data_files(modules: dict[Path, list[ast.AST]], work_dir: Path) -> dict[Path, bool]:
    """The files that the modules name, and can reach through a `__file__` or from the working folder.

    A file maps to False if only a pattern matches it. The modules are read together, because one module may
    find a folder while another names a file in that folder.
    """
    nodes = list(itertools.chain.from_iterable(modules.values()))
    texts = _short_texts(nodes)
    anchors = [path for path in modules if "__file__" in _names_used(modules[path])]
    beside = _named_folders({folder for path in anchors for folder in _folders_around(path)}, texts)
    names = {text.lstrip("/") for text in texts}
    names |= {path.stem + text for path in anchors for text in texts if text[0] == "."}
    files = {folder / name for folder in beside for name in names}
    files |= {work_dir / text for text in texts if not text.startswith("/")}
    named = set(map(os.path.abspath, files))
    for folder, pattern in itertools.product(beside, _name_patterns(nodes)):
        files |= {folder / name for name in glob.glob(pattern, root_dir=folder)}
    if _names_used(nodes) & _LISTINGS:
        below = beside - {folder for path in anchors for folder in _folders_around(path)}
        files |= {folder / name for folder in below for name in glob.glob("*", root_dir=folder)}
    found = sorted(set(map(os.path.abspath, files)))
    found = [file for file in found if os.path.isfile(file) and os.access(file, os.R_OK)]
    if any(isinstance(node, ast.Constant) and _SQL_WRITE.search(str(node.value)) for node in nodes):
        # Such a database is the code's cache or log.
        found = [file for file in found if not _is_database(file)]
    return {Path(file): file in named for file in found}


def _is_database(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(6) == b"SQLite"
