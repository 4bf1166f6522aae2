"""Small file operations that must survive a crash at any moment."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from real_hpc.core.errors import UserError

PRIVATE = 0o600
"""The mode of a file that holds settings, because any setting may be a secret."""
_LOGS_OF_NUMBERS = ("metrics.jsonl", "evaluations.jsonl")


def write_atomically(path: Path, content: str | bytes, *, durable: bool = True, mode: int = 0o666) -> None:
    """Readers see the old file or the new file, and never a partial write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        temporary.touch(mode)
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
        if durable:
            flush_to_disk(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def file_digest(path: str | Path) -> str | None:
    if not Path(path).is_file():
        return None
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def refresh_listing(*folders: Path) -> None:
    """Until a folder is listed, NFS may hide a file that another node has just written or replaced."""
    for folder in filter(Path.is_dir, folders):
        os.listdir(folder)


def write_json(path: Path, value: Any, *, durable: bool = True, mode: int = 0o666) -> None:
    write_atomically(path, json.dumps(value, indent=1) + "\n", durable=durable, mode=mode)


def without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. json would silently keep the last value of a repeated key."""
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return result


def read_json(path: Path, *, newest_format: int | None = None) -> dict[str, Any]:
    """Reads a JSON object. With `newest_format`, checks its version number too."""
    try:
        value = json.loads(path.read_bytes(), object_pairs_hook=without_repeated_keys)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object")
    if newest_format is not None:
        check_format(path, value.get("format"), newest_format)
    return value


def check_format(path: Path, found: Any, newest: int) -> None:
    if type(found) not in (int, float) or not found >= 1:
        raise UserError(f'{path} needs "format": {newest}, and has {json.dumps(found)}')
    if found > newest:
        raise UserError(f"{path} has format {found}, and this release reads up to {newest}; upgrade real-hpc")


def append_lines(path: Path, records: list[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(record) + "\n" for record in records))


def _has_sound_types(record: dict[str, Any], path: Path) -> bool:
    if path.name in _LOGS_OF_NUMBERS:
        are_numbers = all(value is None or type(value) in (int, float) for value in record.values())
        return are_numbers and type(record.get("iteration")) is int
    return type(record.get("iteration", 0)) is int


def _record_of(line: str | bytes, path: Path) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except ValueError:
        record = None
    if not isinstance(record, dict) or not _has_sound_types(record, path):
        raise UserError(f"{path} has a line that real-hpc did not write; correct or delete it: {line!r:.80}")
    return record


def read_lines(path: Path, offset: int = 0) -> Iterator[dict[str, Any]]:
    """A JSON Lines log's records that begin at `offset` or later. An unfinished last line is left out."""
    if path.exists():
        with path.open("rb") as file:
            if offset:
                file.seek(offset - 1)
                file.readline()
            yield from (_record_of(line, path) for line in file if line.endswith(b"\n"))


def last_records(path: Path) -> list[dict[str, Any]]:
    return [_record_of(line, path) for line in last_lines(path)]


def last_lines(path: Path, size_bytes: int = 65536) -> list[str]:
    """The whole lines within the last `size_bytes` of a file, or earlier lines if none ends there."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        start = file.seek(max(0, path.stat().st_size - size_bytes))
        lines = file.read().decode(errors="replace").split("\n")
    if start == 0:
        return lines[:-1]
    return lines[1:-1] or last_lines(path, 2 * size_bytes)


def drop_lines_after(path: Path, iteration: int) -> int:
    """Truncates a log, which is in iteration order, and returns the last iteration that is left in it."""
    if not path.exists():
        return 0
    kept_bytes = 0
    last = 0
    with path.open("rb") as file:
        for line in file:
            if not line.endswith(b"\n"):
                break
            number = _record_of(line, path)["iteration"]
            if number > iteration:
                break
            kept_bytes += len(line)
            last = number
    os.truncate(path, kept_bytes)
    return last
