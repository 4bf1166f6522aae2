"""Writes safetensors files in bounded pieces. The library would first copy all tensors to the host."""

import json
import math
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from real_hpc.core.limits import BUCKET_BYTES
from real_hpc.core.retries import retried

STORED_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in STORED_DTYPES.items()}


class Streamed(NamedTuple):
    shape: tuple[int, ...]
    parts: Iterable[Tensor]
    """The tensor's elements in order, on any device. Each part is read only when it is written."""
    dtype: torch.dtype | None = None
    """This replaces the file's dtype for this tensor."""


def open_tensors(path: Path) -> Any:
    """safetensors reports any failure to open as a missing file, so Python opens the file first."""
    retried(lambda: path.open("rb").close())
    return safe_open(path, "pt")


def write_tensors(path: Path, tensors: dict[str, Streamed], dtype: torch.dtype, mode: int = 0o666) -> int:
    """Returns the file's CRC-32. The file is synced, and gets those of `mode`'s bits that its folder has."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    dtypes = {name: tensor.dtype or dtype for name, tensor in tensors.items()}
    # Wider types come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: -dtypes[name].itemsize)
    end = 0
    for name in names:
        shape = tensors[name].shape
        start = end
        end += math.prod(shape) * dtypes[name].itemsize
        header[name] = {"dtype": _DTYPE_NAMES[dtypes[name]], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # so that readers can map the data aligned
    opening = len(text).to_bytes(8, "little") + text
    checksum = zlib.crc32(opening)
    path.touch(mode)
    with path.open("wb") as file:
        file.write(opening)
        for name in names:
            step = BUCKET_BYTES // dtypes[name].itemsize
            for piece in (piece for part in tensors[name].parts for piece in part.flatten().split(step)):
                # The piece is copied, because memory that was shared with NumPy cannot be offloaded.
                data = piece.to("cpu", dtypes[name], copy=True).view(torch.uint8).numpy().data
                file.write(data)
                checksum = zlib.crc32(data, checksum)
        file.flush()
        os.fsync(file.fileno())
    path.chmod(path.parent.stat().st_mode & mode)
    return checksum
