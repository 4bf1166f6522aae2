"""Streams rows from JSON Lines, a JSON array, or an object that wraps rows or columns."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from real_hpc.data.readers.text import MAX_ROW_CHARACTERS, row_too_long
from real_hpc.errors import UserError
from real_hpc.files import without_repeated_keys

_DECODER = json.JSONDecoder(object_pairs_hook=without_repeated_keys)
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a\x1e]+|(?:#|//)[^\n]*\n)*")
_WRAPPED_ROWS = re.compile(r'\{\s*"(?:data|rows|train|items|examples|records)"\s*:\s*\[')


class _Values:
    """Reads one JSON value at a time from a bounded buffer, and counts lines."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._buffer, self._at, self.line = "", 0, 1

    def _skip_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _fill(self) -> None:
        if len(self._buffer) - self._at <= MAX_ROW_CHARACTERS and (
            more := self._file.read(2 * MAX_ROW_CHARACTERS)
        ):
            self._buffer, self._at = self._buffer[self._at :] + more, 0

    def peek(self) -> str:
        self._fill()
        self.take(_BETWEEN_VALUES)
        return self._buffer[self._at : self._at + 1]

    def take(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self._buffer, self._at):
            self._skip_to(match.end())
        return match is not None

    def next_row(self) -> tuple[int, Any]:
        line, start = self.line, self._at
        try:
            value, end = _DECODER.raw_decode(self._buffer, start)
        except json.JSONDecodeError as error:
            cut_off = error.msg.startswith("Unterminated") or error.pos - start > MAX_ROW_CHARACTERS
            if cut_off and len(self._buffer) - start > MAX_ROW_CHARACTERS:
                raise row_too_long(self._path, line) from None
            raise UserError(
                f"{self._path}, line {line}: the row is not valid JSON ({error.msg}, column {error.colno})"
            ) from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self._path}, line {line}: {error}") from None
        if end - start > MAX_ROW_CHARACTERS:
            raise row_too_long(self._path, line)
        self._skip_to(end)
        return line, value


def json_rows(file: TextIO, path: Path, *, one_per_line: bool) -> Iterator[tuple[int, Any]]:
    values = _Values(file, path)
    values.peek()
    wrapped = not one_per_line and values.take(_WRAPPED_ROWS)
    if wrapped or values.take(re.compile(r'\[(?!\s*\{\s*"(?:role|content)")')):
        while values.peek() not in ("]", ""):
            yield values.next_row()
        closed = values.take(re.compile(r"\]\s*\}" if wrapped else r"\]"))
        if not closed or values.peek():
            raise UserError(
                f"{path}, line {values.line}: the file must end with its one list of rows, and does not"
            )
        return
    first = True
    while values.peek():
        line, row = values.next_row()
        if first and not one_per_line and not values.peek():
            yield from ((line, inner) for inner in _unwrap(row))
        else:
            yield line, row
        first = False


def _unwrap(document: Any) -> list[Any]:
    """The rows of a file that is one object: columns as lists, a list of rows with metadata, or one row."""
    if not isinstance(document, dict) or not document:
        return [document]
    columns = list(document.values())
    lists = [column for column in columns if isinstance(column, list) and column]
    if any(isinstance(column[0], dict) and "role" in column[0] for column in lists):
        return [document]
    if len(lists) == 1 and isinstance(lists[0][0], dict):
        return lists[0]
    if len(lists) == len(columns) and len({len(column) for column in lists}) == 1:
        return [dict(zip(document, row)) for row in zip(*columns)]
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return [{name: column[index] for name, column in document.items()} for index in columns[0]]
    return [document]
