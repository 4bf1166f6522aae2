"""Opens a text file as it was saved: gzipped or not, in any common encoding, with any line ends."""

import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from charset_normalizer import from_bytes

from real_hpc.errors import UserError, warn

MAX_ROW_CHARACTERS = 2**22
SAMPLE_BYTES = 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp932", "gb18030", "cp949", "cp950"]
_ENCODINGS += [f"cp{page}" for page in range(1250, 1257)]
# The library rates each reading by its share of odd characters. It does not know which encodings are common.
_ALLOWANCES, _MOST_ODD = {"utf_8": 2.0, "cp1252": 0.06}, 0.2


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


def _sample(path: Path) -> bytes:
    """The file without the middles of its long ASCII runs, up to a size. The library would hold it whole."""
    sample = b""
    with _open_bytes(path) as file:
        while len(sample) < SAMPLE_BYTES and (block := file.read(SAMPLE_BYTES)):
            sample += re.sub(
                rb"[\t-~]{68,}", lambda run: run[0][: 32 + len(run[0]) % 4] + run[0][-32:], block
            )
        if file.read(1):  # end after a space or a line, and on a whole UTF-16 or UTF-32 unit
            sample = sample[: max(map(sample.rfind, b' \r\n"')) + 1]
            sample += bytes(-len(sample) % 4)
    return sample


def _encoding_of(path: Path) -> str:
    matches = from_bytes(_sample(path), threshold=2.2, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    odd = {
        name: each.chaos - _ALLOWANCES.get(name, 0) for each in matches for name in each.could_be_from_charset
    }
    if min(odd.values(), default=1) > _MOST_ODD:
        raise UserError(f"cannot tell the encoding of {path}; set data.encoding, for example to cp1252")
    encoding = min(odd, key=lambda name: round(odd[name], 2))
    if encoding not in ("utf_8", "utf_16", "utf_32"):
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
