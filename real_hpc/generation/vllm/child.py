"""The child's program: `python -P child.py SOCKET MEMORY`, with two open descriptors. It serves one rank."""

import sys
import types
from pathlib import Path

if __name__ == "__main__":
    # vLLM's Python need not have real-hpc installed, and must see none of the rank's other packages.
    sys.modules["real_hpc"] = types.ModuleType("real_hpc")
    sys.modules["real_hpc"].__path__ = [str(Path(__file__).parents[2])]

import itertools
import math
import os
import traceback
from collections.abc import Iterator

import torch
from torch import Tensor

from real_hpc.backend.shared_memory import map_shared
from real_hpc.generation.vllm.messages import (
    Bucket,
    Done,
    Failed,
    Link,
    Order,
    Piece,
    Sleep,
    Start,
    Step,
    Update,
)


def _pieces(link: Link[Order], memory: Tensor) -> Iterator[tuple[Piece, Tensor]]:
    """A piece's values are valid until the next piece is asked for."""
    while isinstance(bucket := link.receive(), Bucket) and bucket.pieces:
        for piece, start in zip(bucket.pieces, bucket.starts):
            dtype = getattr(torch, piece.dtype)
            stop = start + math.prod(piece.size) * dtype.itemsize
            yield piece, memory[start:stop].view(dtype).view(piece.size)
        link.send(Done())


def _tensors(pieces: Iterator[tuple[Piece, Tensor]], device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """vLLM takes whole tensors, and keeps its own slice. Only that slice is sent, and the rest is NaN."""
    for name, parts in itertools.groupby(pieces, lambda part: part[0].name):
        whole = None
        for piece, values in parts:
            if whole is None:
                whole = torch.full(piece.shape, torch.nan, dtype=values.dtype, device=device)
            place = tuple(slice(start, start + size) for start, size in zip(piece.corner, piece.size))
            whole[place].copy_(values)
        assert whole is not None
        yield name, whole.T if piece.transposed else whole


def serve(link: Link[Order], memory_descriptor: int) -> None:
    start = link.receive()
    assert isinstance(start, Start)
    from real_hpc.generation.vllm.internals import Vllm

    vllm = Vllm(start)
    memory = map_shared(memory_descriptor, vllm.device, torch.uint8)
    link.send(Done())
    while True:
        answer = Done()
        match order := link.receive():
            case Step():
                answer = vllm.step(order)
            case Update():
                link.send(Done())
                load = vllm.load_adapter if order.is_adapter else vllm.load_weights
                load(_tensors(_pieces(link, memory), vllm.device))
            case Sleep():
                vllm.sleep()
        link.send(answer)


def main(socket_descriptor: int, memory_descriptor: int) -> None:
    # A compiler's subprocess that kept the socket open would hide this process's death from the rank.
    os.set_inheritable(socket_descriptor, False)
    os.register_at_fork(after_in_child=lambda: link.close())
    link: Link[Order] = Link(socket_descriptor, Order)
    try:
        with torch.no_grad():
            serve(link, memory_descriptor)
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc()
        link.send(Failed(f"{type(error).__name__}: {error}", isinstance(error, torch.OutOfMemoryError)))
    finally:
        sys.stderr.flush()
        os._exit(0)  # an orderly end would wait for peers that may be gone


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
