"""A call's memory on its fullest rank, at the longest lengths.

The terms follow the tensors that the engine keeps. `benchmarks.memory` checks them against traces.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from real_hpc.estimate.cost import Strategy
from real_hpc.estimate.host import passing_host_bytes
from real_hpc.estimate.profile import Numbers
from real_hpc.paging import GATHERED_TOKENS, MOST_ROWS, SAMPLED_ROWS, paging_for
from real_hpc.plans.workload import Lengths, Workload
from real_hpc.shapes import (
    CLASSIFIER_TOKENS,
    ExternalModel,
    ModelShape,
    block_rows,
    flash_takes,
    logit_rows,
)
from real_hpc.sharding import stage_elements, stage_layers

# Covers alignment, index tensors and other small things that have no term of their own.
MARGIN = 1.02
GAP_FACTOR = 1.35
"""A pass's temporaries leave gaps as they come and go, so CUDA's allocator reserves this much more."""
WORKSPACE_BYTES = 2**27
"""cuBLAS's workspaces, one per stream and thread."""


class CallMemory(NamedTuple):
    """In bytes."""

    weights: Numbers
    state: Numbers
    """Gradients and optimizer state."""
    saved_state: Numbers
    """The part of `state` that an offload must copy."""
    active: Numbers
    """What the call adds to the other two while it runs."""
    host: Numbers
    """What it adds to a rank's host memory for a while."""


def call_memory(workload: Workload, name: str, strategy: Strategy) -> CallMemory:
    call, shape, size = workload.graph.calls[name], workload.shape_of(name), workload.dtype_bytes
    lengths = workload.lengths
    prompts, count = strategy.split(call, workload.batch_size)
    # Inputs, outputs and the algorithm's own temporaries: a dozen values per token.
    rows = -(-workload.batch_size // strategy.dp)
    data = rows * (16 * lengths.max_prompt + 64 * call.responses * lengths.max_response)
    host = passing_host_bytes(workload, name, strategy.dp)
    if isinstance(shape, ExternalModel):
        tokens = min(
            max(CLASSIFIER_TOKENS, shape.max_tokens), workload.batch_size * call.responses * shape.max_tokens
        )
        return CallMemory(shape.parameters * size, 0.0, 0.0, data + 24 * shape.hidden * size * tokens, host)

    model = _ModelMemory(shape, lengths, call.responses, strategy.tp, strategy.pp, size, workload.on_cpu)
    elements = np.array(stage_elements(shape, strategy.tp, strategy.pp), dtype=float)
    largest, saved, state = -(-prompts // count), 0.0, 0.0
    if call.kind == "generate":
        # A CPU decodes from a packed copy of the weights.
        stages = model.generate(prompts, strategy.cache_tokens)
        active = [stage + workload.on_cpu * held * size for stage, held in zip(stages, elements)]
    elif call.kind == "infer":
        active = model.infer(largest)
    else:
        active = model.train(largest, count, strategy.recompute)
        saved = (8 if size == 4 else 12) / strategy.dp
        state = 4 + saved
    # The stage with the most weights need not be the one with the most activations.
    data = data + WORKSPACE_BYTES * (not workload.on_cpu)
    total = np.max([held * (size + state) + stage for held, stage in zip(elements, active)], axis=0)
    most = elements.max() * MARGIN
    return CallMemory(
        most * size, most * state, most * saved, (total + data) * MARGIN - most * (size + state), host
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
    def _flash(self) -> bool:
        return not self.on_cpu and flash_takes(self.shape.head_dim, self.size)

    @property
    def _gaps(self) -> float:
        return 1.0 if self.on_cpu else GAP_FACTOR

    @property
    def _attended_keys(self) -> float:
        """Values per key as the kernel gets it. Without flash, CUDA repeats it for every query head."""
        return self._keys if self._flash or self.on_cpu else self._queries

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
        """Values per token from the first matmul to the last one's input. SwiGLU keeps no activated gate."""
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
            (masked and not self._flash)
            * prompts
            * self.responses
            * (response if shared else prompt + response)
            * (prompt + response)
        )
        # On CUDA, what a mask is made from stays reserved.
        masks = masks * (1 if self.on_cpu else 3)
        return tokens, keys, (masks + 2 * tokens * self.shape.head_dim) * self.size + 64 * keys

    def _forward(self, tokens: Numbers, keys: Numbers) -> Numbers:
        """A layer's peak without gradients."""
        hidden = self.shape.hidden
        copies = 3 + 2 * self.shape.qk_norm if self._flash else 6
        attention = (
            tokens * (3 * hidden + copies * self._queries + 4 * self._keys) + keys * 2 * self._attended_keys
        )
        norm = tokens * hidden * (4 + 4 / self.size) * self.on_cpu
        return np.maximum(np.maximum(attention, norm), tokens * (3 * hidden + self._mlp)) * self.size

    def _logits(self, prompts: Numbers) -> Numbers:
        """Bytes of the largest chunk of logits, and of three float32 blocks of it."""
        rows = np.minimum(
            prompts * self.responses * self.lengths.max_response, logit_rows(self._vocab, on_cpu=self.on_cpu)
        )
        widened = np.minimum(rows, block_rows(self._vocab, on_cpu=self.on_cpu))
        return (rows * self.size + widened * 12) * self._vocab * (self.shape.head == "lm")

    def infer(self, prompts: Numbers) -> list[Numbers]:
        tokens, keys, shared = self._packed(prompts)
        hidden = tokens * self.shape.hidden * self.size
        layer = self._forward(tokens, keys)
        head = 3 * hidden + self._logits(prompts)
        # Megatron keeps the previous micro-batch's output until the next is done.
        return [shared + self._gaps * (layer + hidden)] * (self.pp - 1) + [
            shared + self._gaps * np.maximum(layer, head + hidden * (self.pp > 1))
        ]

    def train(self, prompts: Numbers, count: Numbers, recompute: Numbers) -> list[Numbers]:
        shape, size, tp = self.shape, self.size, self.tp
        tokens, keys, shared = self._packed(prompts)
        whole = tokens * shape.hidden * size
        own = whole / tp
        # Flash keeps the rotated queries and keys and its output. Padded blocks are copies on both sides.
        if self._flash:
            attention = (
                tokens * 2 * (self._queries + self._keys)
                + (self.responses > 1) * (2 * keys - tokens) * self._keys
            )
        else:
            attention = tokens * 3 * self._queries + keys * 2 * self._attended_keys
        attention = attention + tokens * shape.qk_norm * (self._queries + 2 * self._keys)
        layer = 4 * own + (attention + tokens * self._mlp) * size + tokens * 4 * (2 + shape.heads / tp)
        kept = np.where(recompute, own, layer)

        # The placeholder that Megatron returns for a weight's gradient.
        matrix = max(self._gate_up, self._queries + 2 * self._keys) * shape.hidden * size
        gathered = 2 * whole * (tp > 1)
        # Flash's backward pass has a float32 sum for each query, and key gradients for every query head.
        # By then the MLP's values are gone.
        flash = self._flash * (
            tokens * (4 * self._queries - self._mlp) + keys * 2 * (self._queries + self._keys)
        )
        temporary = np.maximum(np.maximum(tokens * self._gate_up, flash) * size, matrix)
        backward = recompute * layer + temporary + 2 * own + gathered
        head = 2 * own + 2 * whole + gathered / 2 + self._logits(prompts)
        # A CPU multiplies in the compute dtype before it adds to the float32 gradient.
        head = head + (self.on_cpu and size != 4 and shape.head == "lm") * self._vocab * shape.hidden * size
        stages = []
        for number, layers in enumerate(stage_layers(shape, self.pp)):
            alive = np.minimum(count, self.pp - number)
            passing = np.maximum(backward, head) if number == self.pp - 1 else backward
            stages.append(
                alive * (len(layers) * kept + shared + own * (self.pp > 1))
                + self._gaps * passing
                + 2 * own * (self.pp > 1)
            )
        return stages

    def generate(self, prompts: Numbers, cache_tokens: Numbers) -> list[Numbers]:
        """`prompts` is all of a replica's."""
        shape, size, lengths, paging = self.shape, self.size, self.lengths, paging_for(on_cpu=self.on_cpu)
        longest, responses = lengths.max_prompt + lengths.max_response, prompts * self.responses
        layer_cache = (cache_tokens + paging.page_tokens) * 2 * self._keys * size

        # Only a cache that can run dry has responses to prefill again.
        roomy = prompts * paging.pages_for_group(lengths.max_prompt, self.responses, lengths.max_response)
        pauses = cache_tokens < roomy * paging.page_tokens
        span = np.where(pauses, longest, lengths.max_prompt)
        tokens = np.minimum(np.where(pauses, cache_tokens, prompts * span), paging.prefill_tokens)
        cut = pauses | (prompts * span > paging.prefill_tokens)
        earlier = np.where(
            pauses, np.minimum(responses * longest, np.maximum(GATHERED_TOKENS, longest)), cut * span
        )
        prefill = self._forward(tokens, tokens + 2 * earlier) + tokens * (2 * shape.head_dim * size + 64)
        prefill = prefill + tokens * span * (size + 10) * (cut | bool(shape.windows)) * (not self._flash)

        rows = np.minimum(np.minimum(-(-responses // self.pp), cache_tokens // paging.page_tokens), MOST_ROWS)
        rows = np.vectorize(lambda count: paging.bucket(int(count)))(rows)
        # Where the paged kernel is missing, attention has a mask and copies some rows' pages.
        gathered = np.minimum(rows * longest, max(GATHERED_TOKENS, longest)) * 2 * self._keys
        decode = self._forward(rows, 0) + (not self.on_cpu) * (gathered + rows * longest) * size
        sampling = np.minimum(rows, SAMPLED_ROWS) * shape.vocab * 28
        stages = []
        for number, layers in enumerate(stage_layers(shape, self.pp)):
            step = np.maximum(decode, sampling) if number == self.pp - 1 else decode
            # The graphs keep a step's memory to themselves, while prefills and first steps run beside them.
            passing = np.maximum(prefill, step) + step * (not self.on_cpu)
            stages.append(len(layers) * layer_cache + self._gaps * passing)
        return stages
