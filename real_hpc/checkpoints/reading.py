"""Finds the newest sound checkpoint, and reads it under any layout.

A tensor's key is `kind:parameter:first element`, where the element is an offset into the saving rank's slice.
"""

import functools
import time
import zlib
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import all_reduce, world_group
from real_hpc.core.errors import UserError, warn
from real_hpc.core.manifest import Damaged, read_manifest
from real_hpc.core.retries import retried
from real_hpc.core.run_folder import RunFolder
from real_hpc.models.tensor_files import open_tensors
from real_hpc.models.weights import Reader
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import Parameter, holders, overlap

QUEUE = "queue"


def part_name(model: str, index: int) -> str:
    return f"{model}-{index:05}.safetensors"


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = retried(lambda: read_manifest(path))
        self._open = functools.cache(self._open_part)

    def _open_part(self, name: str) -> tuple[Any, dict[str, int]]:
        """A file, and the first element that it holds of each `kind:parameter`."""
        file = open_tensors(self.path / name)
        split_keys = (each.rpartition(":") for each in file.keys())  # noqa: SIM118
        return file, {key: int(start) for key, _, start in split_keys}

    def reader(self, model: str, kind: str = "weight") -> Reader:
        entry = self.manifest.models[model]
        layout = Layout(**cast(dict[str, Any], entry.layout))
        stage_of_layer = [stage for stage, layers in enumerate(entry.stage_layers) for _ in range(layers)]

        def saved_elements(parameter: Parameter, shard: int, wanted: range) -> Tensor:
            """Reads elements of one flattened slice, which is split across its holders' files."""
            words = parameter.name.split(".")
            stage = 0 if words[0] in ("embedding", "positions") else layout.pp - 1
            stage = stage_of_layer[int(words[1])] if words[0] == "layers" else stage
            key = f"{kind}:{parameter.name}"
            parts = {}
            for rank in holders(parameter.sharding, layout, stage, shard):
                file, starts = self._open(part_name(model, rank))
                if key not in starts:
                    continue
                start = starts[key]
                stored = file.get_slice(f"{key}:{start}")
                if common := overlap(wanted, range(start, start + stored.get_shape()[0])):
                    parts[start] = stored[common.start - start : common.stop - start]
            return torch.cat([parts[start] for start in sorted(parts)])

        def saved_span(parameter: Parameter, shard: int, held: range, span: range) -> Tensor:
            if parameter.dim:
                whole = saved_elements(parameter, shard, range(parameter.elements(held)))
                return whole.view(parameter.shape_of(held)).narrow(1, span.start - held.start, len(span))
            first = parameter.elements(range(held.start, span.start))
            stop = parameter.elements(range(held.start, span.stop))
            return saved_elements(parameter, shard, range(first, stop)).view(parameter.shape_of(span))

        def read(parameter: Parameter, span: range) -> Tensor:
            parts = [
                saved_span(parameter, shard, held, common)
                for shard, held in enumerate(parameter.shards(layout))
                if (common := overlap(span, held))
            ]
            return parts[0] if len(parts) == 1 else torch.cat(parts, parameter.dim)

        return read


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def find_damage(path: Path, rank: int, world_size: int) -> str | None:
    """Checks this rank's share of a checkpoint's files. A passing read error does not count as damage."""
    try:
        files = list(read_manifest(path).files.items())
    except Damaged as error:
        return str(error)
    for name, saved in files[rank::world_size]:
        part = path / name
        if not part.is_file() or part.stat().st_size != saved.size_bytes or _checksum(part) != saved.crc32:
            return f"{part} is missing, truncated or changed"
    return None


def lost_checkpoints_message(folder: RunFolder) -> str:
    return (
        f"{folder.path} has finished before, and has no intact checkpoint, so going on would start over and "
        f"replace its results. Start a new run, with actor.path={folder.model} to train its model further"
    )


def newest_sound_checkpoint(folder: RunFolder, device: torch.device) -> Checkpoint | None:
    """All ranks call this together. Damaged checkpoints are renamed, not deleted."""
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    paths = folder.saved_checkpoints()
    damaged = []
    found = None
    while paths and found is None:
        path = paths.pop()
        problem = retried(functools.partial(find_damage, path, rank, world_size))
        if problem:
            warn(f"checkpoint {path.name} is damaged: {problem}")
        verdict = torch.tensor(int(problem is not None), device=device)
        all_reduce(verdict, world_group())
        if verdict.item():
            damaged.append(path)
        else:
            found = Checkpoint(path)
    if found is None and folder.model.exists():
        raise UserError(lost_checkpoints_message(folder))
    if rank == 0:
        for path in damaged:
            aside = path.rename(path.with_name(f"damaged-{path.name}-{int(time.time())}"))
            warn(
                f"checkpoint {path.name} is damaged and was moved to {aside.name}; "
                f"continuing from {found.path.name if found else 'the start'}"
            )
        folder.remove_drafts()
    return found
