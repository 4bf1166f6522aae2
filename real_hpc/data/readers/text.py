"""Opens a text file as it was saved: gzipped or not, in any common encoding, with any line ends."""

import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer

from real_hpc.errors import UserError, warn

MAX_ROW_CHARACTERS = 2**22
SAMPLE_BYTES = 2**25
"""The encoding is detected from this much of a file's start."""
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp932", "gb18030", "cp949", "cp950"]
_ENCODINGS += [f"cp{page}" for page in range(1250, 1257)]


def row_too_long(path: Path | str, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: a row may have {MAX_ROW_CHARACTERS:,} characters at most; shorten it"
    )


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PK\x03\x04":
        raise UserError(f"{path} is a zip archive or a spreadsheet; unpack it, or save it as CSV")
    return gzip.open(path) if start[:2] == b"\x1f\x8b" else path.open("rb")


def _encoding_of(path: Path) -> str:
    with _open_bytes(path) as file:
        sample = file.read(SAMPLE_BYTES) + file.readline()
    if len(sample) > SAMPLE_BYTES:
        sample += bytes(-len(sample) % 4)  # completes a UTF-16 or UTF-32 line end
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    plausible = [name for match in matches for name in match.could_be_from_charset]
    if not plausible:
        raise UserError(f"cannot tell the encoding of {path}; set data.encoding, for example to cp1252")
    # Several code pages often fit equally well, and the library then ranks them by name.
    encoding = min(plausible, key=lambda name: (name != "utf_8", name != "cp1252"))
    if not encoding.startswith("utf"):
        warn(f"{path} is not valid UTF-8 and is read as {encoding}; set data.encoding if that is wrong")
    return encoding


def open_text(path: Path, encoding: str | None) -> TextIO:
    try:
        return io.TextIOWrapper(_open_bytes(path), encoding=encoding or _encoding_of(path))
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not an encoding; try utf-8 or cp1252") from None


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    """Yields lines with their line ends. A line that is too long is rejected before all of it is read."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise row_too_long(path, number)
        # Concatenated files have a byte-order mark where each part starts, and DOS adds an end-of-file mark.
        yield line.removeprefix("\ufeff").removesuffix("\x1a")
