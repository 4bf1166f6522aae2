"""One minibatch of training: gradients over micro-batches, then an update."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.core.interface import Loss
from real_hpc.planning.plans.batching import Batching
from real_hpc.training.optimizer import ShardedAdam
from real_hpc.training.pipeline import Pipeline
from real_hpc.training.rows import Rows


class Minibatch(NamedTuple):
    """This replica's share of a minibatch, which may be empty."""

    rows: Rows
    terms: Tensor
    """Summed over all replicas, this is the number of terms in the loss."""
    with_entropy: bool = False
    """Whether the loss reads the model's entropies as `data["entropy"]`."""


def measure_loss(
    pipeline: Pipeline,
    batch: Minibatch,
    loss: Loss,
    batching: Batching,
    optimizer: ShardedAdam | None = None,
    recompute: bool = False,
) -> dict[str, float]:
    """The loss's sums over all replicas, divided by the number of terms.

    This waits for the device only once. With an optimizer it fills the gradients, and reports `grad_norm`.
    """
    groups = pipeline.groups
    device = pipeline.stage.device
    count = batch.terms.sum(dtype=torch.float64)
    all_reduce(count, groups.dp)
    scale = 1 / count.clamp(min=1e-30)

    # Only the last stage calls the loss on real rows. An empty batch gives every rank the loss's keys.
    empty = batch.rows.select([])
    scored = pipeline.stage.shape.head == "score"
    nothing = torch.zeros(empty.response.shape[: 2 if scored else 3], device=device)
    keys = list(loss(nothing, empty.data | ({"entropy": nothing} if batch.with_entropy else {})))
    if "loss" not in keys:
        raise ValueError(f'a loss function must return a dict with the key "loss", not only {keys}')
    totals = torch.zeros(len(keys), dtype=torch.float64, device=device)

    def finish(rows: Tensor, output: Tensor, entropy: Tensor | None) -> Tensor:
        data = {key: value[rows] for key, value in batch.rows.data.items()}
        sums = loss(output, data if entropy is None else data | {"entropy": entropy})
        totals.add_(torch.stack([sums[key].detach().sum(dtype=torch.float64) for key in keys]))
        total = sums["loss"].sum() * scale.float()
        if output.requires_grad and not total.requires_grad:
            # A loss may be a constant for no rows, but other ranks wait for this one's backward pass.
            total = total + output[:0].sum()
        return total

    module = optimizer.module if optimizer else None
    pipeline.run(
        batch.rows,
        batching,
        finish,
        with_gradients=module,
        recompute=recompute,
        with_entropy=batch.with_entropy,
    )
    # Each of a replica's ranks in the last stage has computed the same loss.
    metrics = totals * scale / (groups.layout.tp * groups.layout.cp)
    if optimizer:
        metrics = torch.cat([metrics, optimizer.squared_gradient_norm()[None]])
    groups.reduce_over_mesh(metrics)
    values = metrics.tolist()
    means = dict(zip(keys, values))
    if optimizer:
        means["grad_norm"] = math.sqrt(values[-1])
    return means


def update(
    pipeline: Pipeline,
    optimizer: ShardedAdam,
    batch: Minibatch,
    loss: Loss,
    lr: float,
    batching: Batching,
    recompute: bool,
    check: Callable[[dict[str, float]], None] | None = None,
) -> dict[str, float]:
    """Makes one update, unless a gradient is not finite. `check` sees the metrics before the update."""
    optimizer.zero_gradients()
    metrics = measure_loss(pipeline, batch, loss, batching, optimizer, recompute)
    if check:
        check(metrics)
    norm = metrics["grad_norm"]
    if math.isfinite(norm):
        optimizer.step(lr, norm)
    return metrics | {"lr": lr, "skipped_updates": float(not math.isfinite(norm))}
