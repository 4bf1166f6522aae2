"""Streams rows from CSV and TSV. The header is the first row that names a column we read."""

import ast
import csv
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from real_hpc.data.examples import column_key
from real_hpc.data.readers.text import MAX_ROW_CHARACTERS, row_too_long
from real_hpc.errors import UserError

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 50
# In a file of one column, commas and semicolons are just text.
_NO_DELIMITER = "\x1f"


def _find_header(lines: list[str], path: Path, wanted: list[str], delimiters: str) -> tuple[int, str]:
    """The header's index and delimiter. A wider header is preferred to a one-word title above it."""
    found = []
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            cells = [
                column_key(cell)
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if any(cell in wanted for cell in cells):
                found.append((sum(map(bool, cells)), len(cells), index, delimiter))
    if not found:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise UserError(
            f"{path} has no header with a column named {', '.join(wanted)}. It starts with {first[:80]!r}; "
            "set data.prompt_key to the column, or add a header"
        )
    above_data = [entry for entry in found if entry[2] <= found[0][2] + 2 * (found[0][0] == 1)]
    _, cells_count, index, delimiter = max(above_data, key=lambda entry: (entry[0], entry[1], -entry[2]))
    return index, delimiter if cells_count > 1 else _NO_DELIMITER


def _cell(text: str) -> Any:
    """pandas and datasets write message lists into cells as Python or JSON text."""
    if text.startswith("[{") and text.endswith("}]") and "role" in text:
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(text)
            except (ValueError, SyntaxError):
                continue
    return text


def csv_rows(
    lines: Iterator[str], path: Path, wanted: list[str], delimiter: str | None
) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    start = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    skipped, delimiter = _find_header(start, path, wanted, delimiter or DELIMITERS)
    spaced = f"{delimiter} " in start[skipped]
    reader = csv.reader(
        itertools.chain(start[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    line = skipped + 1
    try:
        header = [name.strip() for name in next(reader)]
        keys = [column_key(name) for name in header if name]
        if len(set(keys)) < len(keys):
            raise UserError(
                f"{path}, line {line}: two columns are named {max(keys, key=keys.count)!r}; rename one"
            )
        line = skipped + reader.line_num + 1
        needed = max(number for number, name in enumerate(header, 1) if name)
        for cells in reader:
            blank = not any(cell.strip() for cell in cells)
            if not blank and [cell.strip() for cell in cells] != header:
                if len(cells) < needed or any(cell.strip() for cell in cells[len(header) :]):
                    raise UserError(
                        f"{path}, line {line}: the row has {len(cells)} cells and the header {len(header)}; "
                        f"put quotes around text with {delimiter!r} or a line break, or remove the row"
                    )
                yield line, {name: _cell(cell) for name, cell in zip(header, cells) if name}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise row_too_long(path, line) from None
        raise UserError(f"{path}, line {line}: a quote is not closed or not doubled ({error})") from None
