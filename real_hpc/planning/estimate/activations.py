"""The memory that a transformer's activations take: in its layers, in its head, and between stages."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from real_hpc.backend.traits import DeviceTraits
from real_hpc.core.lengths import Lengths
from real_hpc.core.limits import GATHERED_TOKENS, MOST_ROWS, SAMPLED_ROWS, most_copied_keys
from real_hpc.models.blocks.block import FLOAT32, Load, Memory, Numbers
from real_hpc.models.blocks.experts import Experts
from real_hpc.models.blocks.layer import FORWARD_HIDDEN, LayerSpec
from real_hpc.models.spec import ModelShape
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.shares import LargestMicroBatch
from real_hpc.planning.plans.expert_load import WORST_LAYER_EXCESS, busiest_load

INDEX_BYTES = 64
"""The bytes per key for its token id, its position and the indices that gather it."""
WIDENED_LOGIT_BYTES = 3 * FLOAT32
"""A block of logits, its temperature-scaled copy and its softmax."""
SAMPLED_LOGIT_BYTES = 7 * FLOAT32
"""Logits, probabilities, and what top-p sorts and sums."""


@dataclass(frozen=True)
class Activations:
    """`infer`, `train` and `generate` give each stage's bytes on one of its ranks."""

    shape: ModelShape
    lengths: Lengths
    responses: int
    layout: Layout
    value_bytes: int
    device: DeviceTraits
    expert_skew: float = 0.0

    @property
    def _vocab(self) -> int:
        return len(self.shape.embedding.span(self.layout))

    @property
    def _longest(self) -> int:
        return self.lengths.max_prompt + self.lengths.max_response

    def _load(self, tokens: Numbers, keys: Numbers) -> Load:
        return Load(self.layout, self.device, self.value_bytes, tokens, keys)

    def _memory(self, layer: LayerSpec, load: Load, excess: float) -> Memory:
        """A layer's memory on the rank whose experts are the busiest."""
        if isinstance(layer.mlp, Experts):
            layout = self.layout
            tokens = load.tokens / layout.tp * layout.ep
            load = load._replace(
                expert_load=busiest_load(layer.mlp, layout.ep, self.expert_skew, tokens, excess)
            )
        return layer.memory(load)

    def _peak(self, per_layer: Callable[[LayerSpec], Numbers]) -> Numbers:
        """The most that any layer takes for a moment. Every stage is given room for it."""
        return functools.reduce(np.maximum, map(per_layer, self.shape.distinct_layers))

    def _micro_batch(self, largest: LargestMicroBatch) -> tuple[Load, Numbers]:
        """A rank's load from the micro-batch, and the bytes that its layers share: masks, angles, indices."""
        shares_prompts = self.responses > 1
        # Shorter prompts than the longest may be copied, even if the longest are not.
        copied = shares_prompts * np.minimum(largest.prompt_keys, most_copied_keys(largest.tokens))
        keys = largest.tokens + copied
        responses = largest.prompt_keys / self.lengths.max_prompt
        load = Load(
            self.layout,
            self.device,
            self.value_bytes,
            largest.tokens / self.layout.cp,
            keys / self.layout.cp,
            shares_prompts,
            largest.block_padding,
            merges_prompts=shares_prompts & (largest.prompt_keys > most_copied_keys(largest.tokens)),
            sequences=responses + shares_prompts * np.ceil(responses / self.responses),
        )
        shared: dict[Hashable, Numbers] = {}
        for layer in self.shape.distinct_layers:
            shared |= layer.mixer.shared_bytes(load, largest.response_tokens, self._longest)
        return load, sum(shared.values()) + keys * INDEX_BYTES

    def forward(self, tokens: Numbers, keys: Numbers) -> Numbers:
        """A layer's peak without gradients."""
        return self._peak(lambda layer: layer.memory(self._load(tokens, keys)).forward)

    def _logits(self, largest: LargestMicroBatch) -> Numbers:
        """The largest chunk of logits, and one block of it in float32."""
        if self.shape.head != "lm":
            return 0
        rows = np.minimum(largest.response_tokens / self.layout.cp, self.device.logit_rows(self._vocab))
        widened_rows = np.minimum(rows, self.device.widened_rows(self._vocab))
        return (rows * self.value_bytes + widened_rows * WIDENED_LOGIT_BYTES) * self._vocab

    def infer(self, largest: LargestMicroBatch) -> list[Numbers]:
        pp = self.layout.pp
        load, shared = self._micro_batch(largest)
        hidden = load.tokens * self.shape.hidden * self.value_bytes
        in_layer = self._peak(lambda layer: self._memory(layer, load, WORST_LAYER_EXCESS).forward)
        # Megatron keeps a stage's previous output until the next is done.
        previous_output = hidden if pp > 1 else 0
        head = FORWARD_HIDDEN * hidden + self._logits(largest) + previous_output
        temporary = [in_layer + previous_output] * (pp - 1) + [np.maximum(in_layer, head)]
        return [shared + self.device.allocator_gaps * own for own in temporary]

    def train(self, largest: LargestMicroBatch, recompute: Numbers) -> list[Numbers]:
        shape = self.shape
        layout = self.layout
        load, shared = self._micro_batch(largest)
        # Sequence parallelism gives a rank its own share of the hidden states, and gathers all for a matmul.
        hidden = load.tokens * shape.hidden * self.value_bytes
        own_hidden = hidden / layout.tp
        gathered = hidden if layout.tp > 1 else 0
        with_gradient = 2
        # What all layers keep adds up over mean layers, but a moment's peak is that of the worst one.
        memory = {layer: self._memory(layer, load, 1.0) for layer in shape.distinct_layers}
        worst = (
            {layer: self._memory(layer, load, WORST_LAYER_EXCESS) for layer in shape.distinct_layers}
            if layout.ep > 1
            else memory
        )
        kept = shape.stages(layout).total(lambda layer: np.where(recompute, own_hidden, memory[layer].saved))
        backward = self._peak(
            lambda layer: np.where(recompute, worst[layer].saved, 0) + worst[layer].backward
        )
        backward = backward + with_gradient * (own_hidden + gathered)
        head = with_gradient * (own_hidden + hidden) + gathered + self._logits(largest)
        if shape.head == "lm" and self.value_bytes != FLOAT32 and not self.device.fused_weight_gradient:
            head = head + self._vocab * shape.hidden * self.value_bytes
        between_stages = own_hidden if layout.pp > 1 else 0
        stages = []
        for number, kept_by_layers in enumerate(kept):
            in_flight = np.minimum(largest.count, layout.pp - number)
            saved = in_flight * (kept_by_layers + shared + between_stages)
            temporary = np.maximum(backward, head) if number == layout.pp - 1 else backward
            stages.append(saved + self.device.allocator_gaps * temporary + with_gradient * between_stages)
        return stages

    def _prefill(
        self, prompts: Numbers, responses: Numbers, cache_tokens: Numbers, continues: bool
    ) -> Numbers:
        lengths = self.lengths
        paging = self.device.paging
        longest = self._longest
        # A cache that can run out of pages has responses to prefill again.
        shared_pages = lengths.max_prompt // paging.page_tokens
        own_pages = paging.pages_for_group(lengths.max_prompt, 1, lengths.max_response) - shared_pages
        all_pages = prompts * shared_pages + responses * own_pages
        pauses = continues | (cache_tokens < all_pages * paging.page_tokens)
        span = np.where(pauses, longest, lengths.max_prompt)
        tokens = np.minimum(np.where(pauses, cache_tokens, prompts * span), paging.prefill_tokens)
        chunked = pauses | (prompts * span > paging.prefill_tokens)
        most_gathered = np.minimum(responses * longest, max(GATHERED_TOKENS, longest))
        cached = np.where(pauses, most_gathered, np.where(chunked, span, 0))
        # Cached keys are gathered, and then copied again to join the new ones.
        load = self._load(tokens, tokens + 2 * cached)
        peak = self._peak(
            lambda layer: layer.memory(load).forward + layer.attention.prefill_bytes(load, span, chunked)
        )
        return peak + tokens * INDEX_BYTES

    def prefill_only(self) -> Numbers:
        """The bytes of one full prefill pass. Inference inside a generate call takes no more."""
        tokens = max(self.device.paging.prefill_tokens, self._longest)
        return self.device.allocator_gaps * (
            self.forward(tokens, tokens) + self.device.logit_elements * self.value_bytes
        )

    def generate(
        self, prompts: Numbers, responses: Numbers, cache_tokens: Numbers, continues: bool
    ) -> list[Numbers]:
        """The counts are per replica. With `continues`, responses go on after a round or after a tool."""
        layout = self.layout
        paging = self.device.paging
        cache_widths = self.shape.stages(layout).total(lambda layer: layer.mixer.cache_width(layout))
        rows = np.minimum(-(-responses // layout.pp), cache_tokens // paging.page_tokens)
        rows = np.vectorize(lambda count: paging.bucket(int(count)))(np.minimum(rows, MOST_ROWS))
        load = self._load(rows, 0)
        decode = self._peak(
            lambda layer: layer.memory(load).forward + layer.attention.decode_bytes(load, self._longest)
        )
        prefill = self._prefill(prompts, responses, cache_tokens, continues)
        sampling = np.minimum(rows, SAMPLED_ROWS) * self.shape.vocab * SAMPLED_LOGIT_BYTES
        stages = []
        for number, cache_width in enumerate(cache_widths):
            cache = (cache_tokens + paging.page_tokens) * cache_width * self.value_bytes
            step = np.maximum(decode, sampling) if number == layout.pp - 1 else decode
            # CUDA graphs reserve one step's memory in their own pool. Prefills and first steps need more.
            temporary = np.maximum(prefill, step) + (step if self.device.replays_graphs else 0)
            stages.append(cache + self.device.allocator_gaps * temporary)
        return stages
