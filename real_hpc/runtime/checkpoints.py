"""Checkpoints: each rank writes its own part, and any layout can read them.

A checkpoint is written under a hidden name and renamed once its manifest is written, so it is either
complete or absent. A tensor's key is `kind:parameter:first element`, where the element is an offset into
the saving rank's slice.
"""

import functools
import json
import shutil
import time
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor

from real_hpc.backend.collectives import all_reduce, world_group
from real_hpc.engine.groups import Groups
from real_hpc.engine.optimizer import ShardedAdam
from real_hpc.errors import UserError, warn
from real_hpc.files import check_format, flush_to_disk, read_json, write_json
from real_hpc.models.stage import Reader
from real_hpc.models.tensor_files import Streamed, write_tensors
from real_hpc.plans.layout import Layout
from real_hpc.run_folder import RunFolder
from real_hpc.sharding import Parameter, overlap, stage_layers

FORMAT = 1
MANIFEST = "manifest.json"


def draft_path(folder: RunFolder, iteration: int, attempt: str) -> Path:
    return folder.checkpoints / f".{iteration}-{attempt}"


def _part_name(model: str, index: int) -> str:
    return f"{model}-{index:05}.safetensors"


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def save_part(
    draft: Path, model: str, optimizer: ShardedAdam, groups: Groups, device: torch.device
) -> dict[str, Any]:
    """Write this rank's shard. Returns the model's manifest entry once all its ranks have written theirs."""
    draft.mkdir(parents=True, exist_ok=True)
    index = dist.get_rank() - groups.layout.first_rank
    path = draft / _part_name(model, index)
    tensors = {
        f"{kind}:{piece.slice.parameter.name}:{piece.elements.start}": Streamed(tensor.shape, [tensor])
        for piece in optimizer.pieces
        if piece.counted
        for kind, tensor in piece.tensors.items()
    }
    checksum = write_tensors(path, tensors, torch.float32)
    facts = torch.zeros(groups.layout.size, 2, dtype=torch.long)
    facts[index] = torch.tensor([path.stat().st_size, checksum])
    facts = facts.to(device)
    groups.reduce_over_mesh(facts)
    files = {
        _part_name(model, number): {"bytes": size, "crc32": crc}
        for number, (size, crc) in enumerate(facts.tolist())
    }
    layout = {"first_rank": 0, "dp": groups.layout.dp, "tp": groups.layout.tp, "pp": groups.layout.pp}
    stages = [len(layers) for layers in stage_layers(optimizer.shape, groups.layout.pp)]
    return {"layout": layout, "stage_layers": stages, "adam_steps": optimizer.steps, "files": files}


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(
        json.dumps({key: value for key, value in manifest.items() if key != "crc32"}, sort_keys=True).encode()
    )


def commit(folder: RunFolder, draft: Path, manifest: dict[str, Any], keep: int) -> Path:
    # Round-trip through JSON, so that the checksum covers exactly what a reader will see.
    manifest = json.loads(json.dumps({"format": FORMAT, **manifest}))
    write_json(draft / MANIFEST, manifest | {"crc32": _manifest_checksum(manifest)})
    flush_to_disk(draft)
    path = draft.rename(folder.checkpoints / f"iteration-{manifest['iteration']:08}")
    flush_to_disk(folder.checkpoints)
    for old in folder.saved_checkpoints()[:-keep]:
        shutil.rmtree(old.rename(old.with_name(f".{old.name}")))
    return path


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, read_json(path / MANIFEST)
        self._open = functools.cache(self._open_part)

    def _open_part(self, name: str) -> tuple[Any, dict[str, int]]:
        """A file, and the first element that it holds of each `kind:parameter`."""
        file = safe_open(self.path / name, "pt")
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
                file, starts = self._open(_part_name(model, layout.rank(dp, tp, stage)))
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


def _find_damage(path: Path, rank: int, world_size: int) -> str | None:
    """Check this rank's share of a checkpoint's files."""
    try:
        manifest = read_json(path / MANIFEST)
    except UserError as error:
        return str(error)
    if manifest.get("crc32") != _manifest_checksum(manifest):
        return f"{path / MANIFEST} does not match its checksum"
    check_format(path / MANIFEST, manifest.get("format"), FORMAT)
    files = [item for model in manifest["models"].values() for item in model["files"].items()]
    for name, facts in files[rank::world_size]:
        part = path / name
        if not part.is_file() or part.stat().st_size != facts["bytes"] or _checksum(part) != facts["crc32"]:
            return f"{part} is missing, truncated or changed"
    return None


def newest_sound_checkpoint(folder: RunFolder, device: torch.device) -> Checkpoint | None:
    """All ranks call this together. Damaged checkpoints are renamed, not deleted."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    paths, damaged, found = folder.saved_checkpoints(), [], None
    while paths and found is None:
        path = paths.pop()
        problem = _find_damage(path, rank, world_size)
        if problem:
            warn(f"checkpoint {path.name} is damaged: {problem}")
        verdict = torch.tensor(int(problem is not None), device=device)
        all_reduce(verdict, world_group())
        if verdict.item():
            damaged.append(path)
        else:
            found = Checkpoint(path)
    if rank == 0:
        for path in damaged:
            aside = path.rename(path.with_name(f"damaged-{path.name}-{int(time.time())}"))
            warn(
                f"checkpoint {path.name} is damaged and was moved to {aside.name}; "
                f"continuing from {found.path.name if found else 'the start'}"
            )
        for draft in folder.checkpoints.glob(".*"):
            shutil.rmtree(draft, ignore_errors=True)
    return found
