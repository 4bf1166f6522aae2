"""A run's copy of the user's Python files, and the watch over the data files that they read in place."""

import functools
import hashlib
import importlib.util
import json
import os
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from real_hpc.core.errors import UserError
from real_hpc.core.files import PRIVATE, file_digest, write_atomically
from real_hpc.core.run_folder import sweep_file

MOST_HASHED_BYTES = 2**26
"""A larger data file is known only by its stamp, so that a launch need not read whole data sets."""
_write_privately = functools.partial(write_atomically, mode=PRIVATE)


def digest_of(path: Path) -> str | None:
    digest = file_digest(path)
    return digest and digest[:12]


def stamp_of(path: Path) -> str | None:
    """Every write changes a file's ctime."""
    if not path.is_file():
        return None
    facts = path.stat()
    return f"{facts.st_size}-{facts.st_mtime_ns}-{facts.st_ctime_ns}"


class DataFile(NamedTuple):
    """A file that the user's code reads where it lies. It is hashed again only if its stamp changes."""

    stamp: str | None
    digest: str | None
    is_certain: bool
    """Whether the code names the file exactly, or the file is binary. A pattern may match a growing log."""

    @classmethod
    def of(cls, path: Path, *, is_named: bool) -> "DataFile":
        with path.open("rb") as file:
            is_binary = b"\0" in file.read(4096)
        digest = digest_of(path) if path.stat().st_size <= MOST_HASHED_BYTES else None
        return cls(stamp_of(path), digest, is_named or is_binary)

    def has_changed(self, path: Path) -> bool:
        return stamp_of(path) != self.stamp and (self.digest is None or digest_of(path) != self.digest)


class CodeCopy:
    """A folder with the user's Python files, each below `files/` at its whole original path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files = path / "files"
        self._index = path / "index.json"
        self._refusals = path / "refused"
        self.roots: list[Path] = []
        """The folders from which the user's modules are imported."""
        self.data: dict[Path, DataFile] = {}
        """The data files that the modules name. Data files are not copied."""
        if self._index.exists():
            try:
                index = json.loads(self._index.read_bytes())
                self.roots = [Path(root) for root in index["roots"]]
                self.data = {Path(file): DataFile(*facts) for file, facts in index["data"].items()}
            except (ValueError, KeyError, TypeError, AttributeError):
                raise UserError(f"{self._index} is damaged; delete it, and resume with --new-code") from None

    def write_index(self, roots: list[Path], data: dict[Path, DataFile]) -> None:
        self.roots = list(dict.fromkeys(Path(os.path.abspath(root)) for root in roots))
        self.data = data
        index = {"roots": list(map(str, self.roots)), "data": {str(file): data[file] for file in data}}
        _write_privately(self._index, json.dumps(index, indent=1))

    @property
    def exists(self) -> bool:
        return self._index.exists()

    def place_of(self, original: Path | str) -> Path:
        return self._files / os.path.abspath(original).lstrip("/")

    def holds(self, original: Path | str) -> bool:
        return self.place_of(original).is_file()

    def root_of(self, package: str) -> Path | None:
        for root in self.roots:
            if self.holds(root / f"{package}.py") or self.place_of(root / package).is_dir():
                return root
        return None

    def keep(self, original: Path | str) -> None:
        if not self.holds(original):
            _write_privately(self.place_of(original), Path(original).read_bytes())

    def digests(self) -> dict[Path, str | None]:
        """Each file's digest as the run knows it, keyed by the file's original path."""
        kept = {"/" / file.relative_to(self._files): digest_of(file) for file in self._files.rglob("*.py")}
        data = {file: known.digest or known.stamp for file, known in self.data.items()}
        return {file: digest for file, digest in data.items() if not self.is_output(file)} | kept

    def changed_files(self) -> list[Path]:
        """The originals that are no longer as the run knows them."""
        return [
            file
            for file, digest in sorted(self.digests().items())
            if (self.data[file].has_changed(file) if file in self.data else digest_of(file) != digest)
        ]

    def is_output(self, original: Path) -> bool:
        """Whether the user's code has written the file itself, as it would a cache or a log."""
        return self._mark_of("outputs", original).exists()

    def mark(self, original: Path, kind: Literal["outputs", "reads"]) -> None:
        if not self._mark_of(kind, original).exists():
            _write_privately(self._mark_of(kind, original), b"")

    def _mark_of(self, kind: str, original: Path) -> Path:
        return self.path / kind / hashlib.sha256(bytes(original)).hexdigest()

    def refuse_change(self, original: Path) -> None:
        """Raises unless another point of the run's sweep has written the file.

        The refusal is recorded too, because the user's code or `reward.error_score` may hide the error.
        """
        sweep = self.path.parents[2]
        marks = f"*/code/*/outputs/{self._mark_of('outputs', original).name}"
        if sweep_file(sweep).exists() and any(sweep.glob(marks)):
            self.mark(original, "outputs")
            return
        message = (
            f"{original} has changed since the run began. "
            "Restore it and resume, or take it as it is with `real-hpc resume --new-code`"
        )
        _write_privately(self._refusals / hashlib.sha256(bytes(original)).hexdigest(), os.fsencode(message))
        raise UserError(message)

    def check_data_files(self) -> None:
        """The audit hook misses a compiled library's reads, and a listing just skips a file that is gone."""
        for file, known in self.data.items():
            if known.has_changed(file) and not self.is_output(file):
                is_watched = self._mark_of("reads", file).exists()
                may_be_missed = not file.exists() if is_watched else known.is_certain
                if may_be_missed:
                    self.refuse_change(file)
        if self.data and self._refusals.name in os.listdir(self.path):  # A listing gets past NFS's cache.
            for record in self._refusals.glob("[0-9a-f]" * 64):
                raise UserError(os.fsdecode(record.read_bytes()))

    def forget_refusals(self) -> None:
        shutil.rmtree(self._refusals, ignore_errors=True)


class DataWatch:
    """An audit hook, which Python tells of every file that is opened and every program that is started."""

    def __init__(self, copy: CodeCopy) -> None:
        self._copy = copy
        self._watched = {os.path.realpath(file): file for file in copy.data}
        # Python opens only a module's bytecode, if that is up to date.
        sources = [file for file in copy.data if file.suffix == ".py"]
        self._bytecode = {importlib.util.cache_from_source(str(file)): file for file in sources}
        self._names = {os.path.basename(each) for pair in self._watched.items() for each in pair}
        self._checked: set[tuple[Path, str | None]] = set()
        self._hashing = threading.local()

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (file := self._watched_file(arguments[0])):
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._copy.mark(file, "outputs")
            else:
                self._check(file)
        elif event == "open" and self._bytecode and isinstance(arguments[0], str):
            if file := self._bytecode.get(os.path.abspath(arguments[0])):
                self._check(file)
        elif event == "os.rename" and (file := self._watched_file(arguments[1])):
            self._copy.mark(file, "outputs")
        elif event == "subprocess.Popen":
            self._check_scripts(arguments[1])
        elif event == "os.system":
            self._check_scripts(arguments)

    def _watched_file(self, given: Any) -> Path | None:
        if isinstance(given, int) or os.path.basename(os.fsdecode(given)) not in self._names:
            return None
        return self._watched.get(os.path.realpath(os.fsdecode(given)))

    def _check_scripts(self, command: Iterable[Any]) -> None:
        """Checks only scripts, because the program may write any other file that its command names."""
        for part in map(os.fsdecode, command):
            for file in filter(None, map(self._watched_file, {part, *part.split()})):
                if file.suffix in (".py", ".sh") or os.access(file, os.X_OK):
                    self._check(file)

    def _check(self, file: Path) -> None:
        version = file, stamp_of(file)
        if version in self._checked or getattr(self._hashing, "is_on", False) or self._copy.is_output(file):
            return
        self._hashing.is_on = True  # Hashing opens the file too.
        try:
            if self._copy.data[file].has_changed(file):
                self._copy.refuse_change(file)
        finally:
            self._hashing.is_on = False
        self._copy.mark(file, "reads")
        self._checked.add(version)
