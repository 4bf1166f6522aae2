"""Rotary position embeddings, with the linear, Llama 3 and YaRN scalings."""

import math

import torch
from torch import Tensor

from real_hpc.models.blocks.attention import Rotary

Angles = tuple[Tensor, Tensor]
"""Cosines and signed sines, [tokens, 1, the rotated part of head_dim]."""


class RotaryTable:
    def __init__(self, rotary: Rotary, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
        frequencies, self._amplitude = _frequencies(rotary, int(head_dim * rotary.share))
        self._frequencies = frequencies.to(device)
        self._dtype = dtype

    def angles(self, positions: Tensor) -> Angles:
        phase = positions[:, None, None] * self._frequencies
        cos, sin = ((part * self._amplitude).to(self._dtype) for part in (phase.cos(), phase.sin()))
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def _frequencies(rotary: Rotary, head_dim: int) -> tuple[Tensor, float]:
    plain = 1.0 / rotary.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rotary.kind == "default":
        return plain, 1.0
    settings = dict(rotary.settings)
    factor = settings["factor"]
    if rotary.kind == "linear":
        return plain / factor, 1.0

    # Llama 3 and YaRN blend each frequency with its scaled value, by its rotations in the original context.
    context = settings["original_max_position_embeddings"]
    if rotary.kind == "llama3":
        few = settings["low_freq_factor"]
        many = settings["high_freq_factor"]
        kept = ((context * plain / (2 * math.pi) - few) / (many - few)).clamp(0, 1)
        return torch.lerp(plain / factor, plain, kept), 1.0

    def index_for_rotations(rotations: float) -> float:
        return head_dim / 2 * math.log(context / (2 * math.pi * rotations), rotary.theta)

    first = max(math.floor(index_for_rotations(settings.get("beta_fast", 32))), 0)
    last = min(math.ceil(index_for_rotations(settings.get("beta_slow", 1))), head_dim - 1)
    scaled = ((torch.arange(head_dim // 2) - first) / max(last - first, 1e-3)).clamp(0, 1)
    amplitude = settings.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return torch.lerp(plain, plain / factor, scaled), amplitude
