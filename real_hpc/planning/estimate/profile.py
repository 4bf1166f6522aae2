"""A profile: seconds against size for each operation. Measured and analytic profiles have one form.

Curves of a model, for one rank at a given tp and without communication:

    layer_forward, layer_backward          packed tokens, without the attention itself or routed experts
    experts_forward, experts_backward      tokens, for a router and all its experts on one rank
    experts_decode                         rows, for the same
    attention_forward, attention_backward  the length of one causal sequence
    layer_decode                           rows, with an empty cache
    attention_decode                       cached tokens over all rows
                                           (for a delta net, these three are its convolution and its rule,
                                           and a row's state counts as one cached token)
    attention_decode_padded                replaces it without paged flash: all rows at the longest length
    embed_forward, embed_backward          tokens
    head_forward, head_backward            positions at which the head is computed
    head_decode                            rows: embedding, logits, sampling and the step's own overhead
    vllm_layer_decode, vllm_attention_decode, vllm_head_decode    the same for vLLM, with its share of experts
    vllm_layer_prefill                     tokens, without the attention itself
    vllm_host                              rows: the host's work beside a step, unless the head's has it
    vllm_update, vllm_sleep                bytes of weights sent; and a constant
    classify                               tokens, for a classifier reward

Curves of the devices:

    optimizer                              elements updated
    zero, copy, host_copy                  bytes
    pack                                   bytes of weights that a CPU packs before it decodes
    all_reduce/N, reduce_scatter/N, all_gather/N    bytes of the whole tensor, on N ranks of a node
    vllm_all_reduce/N                      the same for vLLM's own kernel; without it, NCCL's time stands in
    send, send_between_nodes               bytes
"""

import functools
import math
import re
from dataclasses import dataclass

import numpy as np

from real_hpc.core.limits import BUCKET_BYTES
from real_hpc.models.blocks.block import Numbers
from real_hpc.planning.plans.transfers import Links


@dataclass(frozen=True)
class Curve:
    sizes: list[float]
    seconds: list[float]
    power: int = 1
    """Time grows with this power of the size, between the points and past the last."""

    @property
    def is_sound(self) -> bool:
        """Whether a measurement could have given this curve. A plain rate starts at the origin."""
        first = 1 if self.sizes[:1] == self.seconds[:1] == [0] else 0
        sizes = self.sizes[first:]
        seconds = self.seconds[first:]
        are_positive = all(0 < value < math.inf for value in (*sizes, *seconds, self.power))
        return are_positive and 0 < len(sizes) == len(seconds) and sizes == sorted(sizes)

    @functools.cached_property
    def _points(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The work and the seconds at each point, and the seconds per work past the last."""
        known = np.asarray(self.sizes, dtype=float) ** self.power
        # The first point gives the fixed cost, which must not grow when we extrapolate past the last point.
        fixed = self.seconds[0] - self.seconds[-1] * known[0] / known[-1]
        rate = (self.seconds[-1] - np.clip(fixed, 0, self.seconds[-1] / 2)) / known[-1]
        return known, np.asarray(self.seconds, dtype=float), rate

    def __call__(self, size: Numbers) -> Numbers:
        known, seconds, rate = self._points
        work = np.asarray(size, dtype=float) ** self.power
        return np.interp(work, known, seconds) + rate * np.maximum(0.0, work - known[-1])


def is_before_hopper(device_name: str) -> bool:
    """GPUs up to Ampere have neither FP8 tensor cores nor torch's grouped matmul. Their names show it."""
    return bool(re.search(r"\b(A\d+G?|V100|T4|RTX [23]0\d0)\b", device_name, re.IGNORECASE))


Curves = dict[str, Curve]


@dataclass(frozen=True)
class Profile:
    basis: str
    """Where the curves come from: `measured` or `analytic`."""
    device_name: str
    device_memory_bytes: int
    device: Curves
    models: dict[tuple[str, int], Curves]
    """The curves for each model name and tp."""

    @property
    def multiplies_fp8(self) -> bool:
        return not is_before_hopper(self.device_name)

    def links(self, node_size: int) -> Links:
        curves = self.device
        near = curves.get("send") or curves.get("send_between_nodes") or curves["copy"]
        far = curves.get("send_between_nodes", near)
        measured = near, far, curves["copy"], curves["host_copy"]
        rates = [float(curve(BUCKET_BYTES)) / BUCKET_BYTES for curve in measured]
        return Links(node_size, float(far(1)), *rates)
