"""Opens a text file as it was saved: gzipped or not, in any common encoding, with any line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer

from real_hpc.errors import UserError, warn
from real_hpc.files import encoding_from_start

MAX_ROW_CHARACTERS = 2**22

_WINDOWS_ENCODINGS = [
    "cp1250",
    "cp1251",
    "cp1252",
    "cp1253",
    "cp1254",
    "cp1255",
    "cp1256",
    "cp932",
    "gb18030",
    "cp949",
    "cp950",
]
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
# What other scripts look like when they are read as Western European.
_NOT_WESTERN = re.compile(r"[À-ÿ]{4}|[^\x00-\x7f]{6}|[a-z][£¥³¹¼¾¿][a-z]|\ufffd")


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


def _detect_encoding(path: Path) -> str:
    with _open_bytes(path) as file:
        if encoding := encoding_from_start(file.read(4096)):
            return encoding
        file.seek(0)
        decoder, line, valid_characters, block = codecs.getincrementaldecoder("utf-8")(), 1, 0, b""
        try:
            while block := file.read(2**20):
                valid_characters += len(block) - len(decoder.decode(block))
                line += block.count(b"\n")
            decoder.decode(b"", final=True)
            return "utf-8"
        except UnicodeDecodeError as error:
            line += block[: error.start].count(b"\n")
    sample = b"\n".join(row for row in block.split(b"\n") if not row.isascii())
    in_utf8 = sum(map(len, _UTF8_CHARACTER.findall(sample)))
    if valid_characters > 4 or not sample or in_utf8 > 0.6 * sum(byte > 127 for byte in sample):
        raise UserError(
            f"{path}, line {line}: the file is UTF-8 but for some bytes here; fix them, or set data.encoding"
        )
    encoding = "cp1252"
    if _NOT_WESTERN.search(sample.decode(encoding, errors="replace")):
        guess = charset_normalizer.from_bytes(sample, cp_isolation=_WINDOWS_ENCODINGS).best()
        if guess is None or guess.coherence < 0.2:
            hint = f"={guess.encoding}, if that is right" if guess else ""
            raise UserError(
                f"{path}, line {line}: not UTF-8, and the encoding cannot be told; set data.encoding{hint}"
            )
        encoding = guess.encoding
    warn(f"{path} is not UTF-8 and is read as {encoding}; set data.encoding if that is wrong")
    return encoding


def open_text(path: Path, encoding: str | None) -> TextIO:
    try:
        return io.TextIOWrapper(_open_bytes(path), encoding=encoding or _detect_encoding(path))
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not an encoding; try utf-8 or cp1252") from None


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    """Lines with their ends. One that is too long is refused before it is read whole."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise row_too_long(path, number)
        # Joined files carry a byte-order mark at each seam, and DOS tools an end-of-file mark.
        yield line.removeprefix("\ufeff").removesuffix("\x1a")
