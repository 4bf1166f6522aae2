"""A call's memory on its fullest rank, at the longest lengths.

The terms follow the tensors that the engine keeps. `benchmarks.memory` checks them against traces.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from real_hpc.estimate.cost import Strategy
from real_hpc.estimate.profile import Numbers
from real_hpc.plans.workload import Lengths, Workload
from real_hpc.shapes import (
    CLASSIFIER_TOKENS,
    PREFILL_TOKENS,
    SAMPLED_ROWS,
    ExternalModel,
    ModelShape,
    block_rows,
    logit_rows,
)
from real_hpc.sharding import stage_elements, stage_layers

# Covers alignment, index tensors and other small things that have no term of their own.
MARGIN = 1.02


class CallMemory(NamedTuple):
    """In bytes."""

    weights: Numbers
    state: Numbers
    """Gradients and optimizer state."""
    saved_state: Numbers
    """The part of `state` that an offload must copy."""
    active: Numbers
    """What the call adds to the other two while it runs."""


def call_memory(workload: Workload, name: str, strategy: Strategy) -> CallMemory:
    call, shape, size = workload.graph.calls[name], workload.shape_of(name), workload.dtype_bytes
    lengths = workload.lengths
    prompts, count = strategy.split(call, workload.batch_size)
    # Inputs, outputs and the algorithm's own temporaries: a dozen values a token.
    rows = -(-workload.batch_size // strategy.dp)
    data = rows * (16 * lengths.max_prompt + 64 * call.responses * lengths.max_response)
    if isinstance(shape, ExternalModel):
        tokens = min(
            max(CLASSIFIER_TOKENS, shape.max_tokens), workload.batch_size * call.responses * shape.max_tokens
        )
        return CallMemory(shape.parameters * size, 0.0, 0.0, data + 24 * shape.hidden * size * tokens)

    model = _ModelMemory(shape, lengths, call.responses, strategy.tp, strategy.pp, size, workload.on_cpu)
    elements = np.array(stage_elements(shape, strategy.tp, strategy.pp), dtype=float)
    largest, saved, state = -(-prompts // count), 0.0, 0.0
    if call.kind == "generate":
        # A CPU decodes from a packed copy of the weights.
        stages = model.generate(largest, np.minimum(count, strategy.pp))
        active = [stage + workload.on_cpu * held * size for stage, held in zip(stages, elements)]
    elif call.kind == "infer":
        active = model.infer(largest)
    else:
        active = model.train(largest, count, strategy.recompute)
        saved = (8 if size == 4 else 12) / strategy.dp
        state = 4 + saved
    # The stage with the most weights need not be the one with the most activations.
    total = np.max([held * (size + state) + stage for held, stage in zip(elements, active)], axis=0)
    most = elements.max() * MARGIN
    return CallMemory(
        most * size, most * state, most * saved, (total + data) * MARGIN - most * (size + state)
    )


@dataclass(frozen=True)
class _ModelMemory:
    """Activation bytes for each stage, with micro-batches of `prompts` prompts."""

    shape: ModelShape
    lengths: Lengths
    responses: int
    tp: int
    pp: int
    size: int
    on_cpu: bool

    @property
    def _queries(self) -> float:
        return self.shape.heads * self.shape.head_dim / self.tp

    @property
    def _keys(self) -> float:
        return self.shape.kv_heads * self.shape.head_dim / self.tp

    @property
    def _gate_up(self) -> float:
        return (1 + self.shape.gated) * self.shape.ffn / self.tp

    @property
    def _mlp(self) -> float:
        """Values a token from the first matmul to the last one's input. SwiGLU keeps no activated gate."""
        unfused = self.shape.gated and self.shape.activation != "silu"
        return self._gate_up + (1 + unfused) * self.shape.ffn / self.tp

    @property
    def _vocab(self) -> int:
        return -(-self.shape.vocab // self.tp)

    def _packed(self, prompts: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """Tokens, keys as attention gathers them, and bytes of masks and rotary angles."""
        prompt, response = self.lengths.max_prompt, self.lengths.max_response
        tokens = prompts * (prompt + self.responses * response)
        shared = self.responses > 1
        keys = tokens + shared * prompts * self.responses * prompt
        masked = shared or any(window and window < prompt + response for window in self.shape.windows)
        masks = (
            masked
            * prompts
            * self.responses
            * (response if shared else prompt + response)
            * (prompt + response)
        )
        return tokens, keys, (masks + 2 * tokens * self.shape.head_dim) * self.size + 64 * keys

    def _forward(self, tokens: Numbers, keys: Numbers) -> Numbers:
        """A layer's peak without gradients."""
        hidden = self.shape.hidden
        attention = tokens * (3 * hidden + 6 * self._queries + 4 * self._keys) + keys * 2 * self._keys
        norm = tokens * hidden * (4 + 4 / self.size)
        return np.maximum(np.maximum(attention, norm), tokens * (3 * hidden + self._mlp)) * self.size

    def _logits(self, prompts: Numbers) -> Numbers:
        """Bytes of the largest chunk of logits, and of three float32 blocks of it."""
        rows = np.minimum(prompts * self.responses * self.lengths.max_response, logit_rows(self._vocab))
        widened = np.minimum(rows, block_rows(self._vocab, on_cpu=self.on_cpu))
        return (rows * self.size + widened * 12) * self._vocab * (self.shape.head == "lm")

    def infer(self, prompts: Numbers) -> list[Numbers]:
        tokens, keys, shared = self._packed(prompts)
        hidden = tokens * self.shape.hidden * self.size
        layer = self._forward(tokens, keys)
        head = 3 * hidden + self._logits(prompts)
        # Megatron keeps the previous micro-batch's output until the next is done.
        return [shared + layer + hidden] * (self.pp - 1) + [
            shared + np.maximum(layer, head + hidden * (self.pp > 1))
        ]

    def train(self, prompts: Numbers, count: Numbers, recompute: Numbers) -> list[Numbers]:
        shape, size, tp = self.shape, self.size, self.tp
        tokens, keys, shared = self._packed(prompts)
        whole = tokens * shape.hidden * size
        own = whole / tp
        attention = (
            tokens * (3 * self._queries + shape.qk_norm * (self._queries + 2 * self._keys))
            + keys * 2 * self._keys
        )
        layer = 4 * own + (attention + tokens * self._mlp) * size + tokens * 4 * (2 + shape.heads / tp)
        kept = np.where(recompute, own, layer)

        # A weight's gradient in the compute dtype, and the placeholder that Megatron returns for it.
        matrix = max(self._gate_up, self._queries + 2 * self._keys) * shape.hidden * size
        gathered = 2 * whole * (tp > 1)
        backward = recompute * layer + np.maximum(tokens * self._gate_up * size, matrix) + 2 * own + gathered
        head = 2 * own + 2 * whole + gathered / 2 + self._logits(prompts)
        head = head + (size != 4 and shape.head == "lm") * self._vocab * shape.hidden * size
        stages = []
        for number, layers in enumerate(stage_layers(shape, self.pp)):
            alive = np.minimum(count, self.pp - number)
            passing = np.maximum(backward, head) if number == self.pp - 1 else backward
            stages.append(
                alive * (len(layers) * kept + shared + own * (self.pp > 1))
                + passing
                + 2 * own * (self.pp > 1)
            )
        return stages

    def generate(self, prompts: Numbers, in_flight: Numbers) -> list[Numbers]:
        shape, size, lengths = self.shape, self.size, self.lengths
        rows, columns = prompts * self.responses, lengths.max_prompt + lengths.max_response + 15
        layer_cache = rows * columns * 2 * self._keys * size
        tokens = np.minimum(prompts, max(1, PREFILL_TOKENS // lengths.max_prompt)) * lengths.max_prompt
        if lengths.max_prompt > lengths.mean_prompt:
            tokens = np.minimum(prompts * lengths.max_prompt, max(PREFILL_TOKENS, lengths.max_prompt))
        # Between stages a whole micro-batch's prompts are received, computed and joined.
        handed_over = prompts * lengths.max_prompt * shape.hidden * size * 2 * (self.pp > 1)
        prefill = self._forward(tokens, tokens) + tokens * (2 * shape.head_dim * size + 64) + handed_over
        # Dropping finished rows moves up to half of one layer's cache.
        passing = np.maximum(prefill, layer_cache / 2)
        sampling = np.minimum(rows, SAMPLED_ROWS) * shape.vocab * 28
        return [
            in_flight * len(layers) * layer_cache
            + (np.maximum(passing, sampling) if number == self.pp - 1 else passing)
            for number, layers in enumerate(stage_layers(shape, self.pp))
        ]
