"""Collects small JSON values from the replicas of a call."""

import json
from typing import Any

import torch
import torch.distributed as dist

from real_hpc.engine.groups import Groups


def gather_json(value: Any, groups: Groups, device: torch.device) -> list[Any]:
    """Every replica's value, as its leading rank gave it. All ranks of the mesh call this together."""
    if groups.layout.size == 1:
        return [value]
    text = json.dumps(value).encode() if groups.place.leads_replica else b""
    longest = torch.tensor(len(text), device=device)
    groups.reduce_over_mesh(longest, dist.ReduceOp.MAX)
    table = torch.zeros(groups.layout.dp, int(longest), dtype=torch.int32)
    table[groups.place.dp, : len(text)] = torch.tensor(list(text))
    table = table.to(device)
    groups.reduce_over_mesh(table)
    return [json.loads(bytes(row).rstrip(b"\0")) for row in table.tolist()]
