"""The checkpoint format, and reading it under any layout. `saving.py` and `commits.py` write it.

A tensor's key is `kind:parameter:first element`, where the element is an offset into the saving rank's slice.
"""

import functools
import json
import time
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import all_reduce, world_group
from real_hpc.errors import UserError, warn
from real_hpc.files import check_format, read_json
from real_hpc.models.stage import Reader
from real_hpc.models.tensor_files import open_tensors
from real_hpc.plans.layout import Layout
from real_hpc.retries import may_pass, retried
from real_hpc.run_folder import RunFolder
from real_hpc.sharding import Parameter, overlap

FORMAT = 1
MANIFEST = "manifest.json"
QUEUE_FILE = "queue.safetensors"


def part_name(model: str, index: int) -> str:
    return f"{model}-{index:05}.safetensors"


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(
        json.dumps({key: value for key, value in manifest.items() if key != "crc32"}, sort_keys=True).encode()
    )


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, retried(lambda: read_json(path / MANIFEST))
        self._open = functools.cache(self._open_part)

    def _open_part(self, name: str) -> tuple[Any, dict[str, int]]:
        """A file, and the first element that it holds of each `kind:parameter`."""
        file = open_tensors(self.path / name)
        return file, {key: int(start) for key, _, start in (each.rpartition(":") for each in file.keys())}  # noqa: SIM118

    def reader(self, model: str, kind: str = "weight") -> Reader:
        entry = self.manifest["models"][model]
        layout = Layout(0, *(entry["layout"][axis] for axis in ("dp", "tp", "pp")))
        stage_of_layer = [stage for stage, layers in enumerate(entry["stage_layers"]) for _ in range(layers)]

        def saved_elements(parameter: Parameter, tp: int, wanted: range) -> Tensor:
            """Elements of one tp rank's flattened slice, which is split across the replicas' files."""
            words = parameter.name.split(".")
            stage = 0 if words[0] in ("embedding", "positions") else layout.pp - 1
            stage = stage_of_layer[int(words[1])] if words[0] == "layers" else stage
            key, parts = f"{kind}:{parameter.name}", {}
            for dp in range(layout.dp):
                file, starts = self._open(part_name(model, layout.rank(dp, tp, stage)))
                if (start := starts.get(key)) is not None:
                    stored = file.get_slice(f"{key}:{start}")
                    if common := overlap(wanted, range(start, start + stored.get_shape()[0])):
                        parts[start] = stored[common.start - start : common.stop - start]
            return torch.cat([parts[start] for start in sorted(parts)])

        def saved_span(parameter: Parameter, tp: int, span: range) -> Tensor:
            held = parameter.span(tp, layout.tp)
            if parameter.dim:
                whole = saved_elements(parameter, tp, range(parameter.elements(held)))
                return whole.view(parameter.shape_of(held)).narrow(1, span.start - held.start, len(span))
            first, stop = (parameter.elements(range(held.start, row)) for row in (span.start, span.stop))
            return saved_elements(parameter, tp, range(first, stop)).view(parameter.shape_of(span))

        def read(parameter: Parameter, span: range) -> Tensor:
            parts = [
                saved_span(parameter, tp, common)
                for tp in range(1 if parameter.split_dim is None else layout.tp)
                if (common := overlap(span, parameter.span(tp, layout.tp)))
            ]
            return parts[0] if len(parts) == 1 else torch.cat(parts, parameter.dim)

        return read


def find_damage(path: Path, rank: int, world_size: int) -> str | None:
    """Check this rank's share of a checkpoint's files. A file that cannot be read just now is no damage."""
    try:
        manifest = read_json(path / MANIFEST)
    except UserError as error:
        if may_pass(error) or isinstance(error.__context__, PermissionError):
            raise
        return str(error)
    if manifest.get("crc32") != manifest_checksum(manifest):
        return f"{path / MANIFEST} does not match its checksum"
    check_format(path / MANIFEST, manifest.get("format"), FORMAT)
    owners = [*manifest["models"].values(), manifest.get("queue", {"files": {}})]
    files = [item for owner in owners for item in owner["files"].items()]
    for name, facts in files[rank::world_size]:
        part = path / name
        if not part.is_file() or part.stat().st_size != facts["bytes"] or _checksum(part) != facts["crc32"]:
            return f"{part} is missing, truncated or changed"
    return None


def lost_checkpoints_message(folder: RunFolder) -> str:
    return (
        f"{folder.path} has finished before, and has no intact checkpoint, so going on would start over and "
        f"replace its results. Start a new run, with actor.path={folder.model} to train its model further"
    )


def newest_sound_checkpoint(folder: RunFolder, device: torch.device) -> Checkpoint | None:
    """All ranks call this together. Damaged checkpoints are renamed, not deleted."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    paths, damaged, found = folder.saved_checkpoints(), [], None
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
