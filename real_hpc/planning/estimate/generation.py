"""The time of a generate call under a plan, from a profile.

A profile has neither drafts nor FP8, so their times are derived here from its plain curves.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from real_hpc.core.limits import BUCKET_BYTES, KEPT_CHUNK_TOKENS, MOST_ROWS
from real_hpc.models.blocks.block import Numbers, PassKind
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.parallel.layout import ONE_RANK
from real_hpc.planning.estimate.cost import ModelCost, core_work, profiled_length
from real_hpc.planning.estimate.decoding import DecodeLoad, decode_load
from real_hpc.planning.estimate.experts import routed_part, tp_branches
from real_hpc.planning.estimate.kernels import CAPTURE_LAYER_SECONDS, TOP_K_COPY_BYTES, TOP_P_COPY_BYTES
from real_hpc.planning.estimate.profile import Curve, Curves, Profile
from real_hpc.planning.estimate.roofline import CONSTANTS
from real_hpc.planning.plans.expert_load import busiest_load, touched_elements
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.rollout import QUEUED_TOKEN_BYTES
from real_hpc.planning.plans.tool_load import ToolLoad
from real_hpc.planning.plans.workload import Workload

STALLED_BURSTS = 1.5
"""The bursts that a turn loses: it ends within one burst, and its reply is taken after a later burst."""
LONG_SEQUENCE = 8192
"""At this length, attention's fixed cost no longer shows in its time."""
NORMAL_POINTS = ((-(3**0.5), 1 / 6), (0.0, 2 / 3), (3**0.5, 1 / 6))
"""Gauss-Hermite's three scores and their weights, over which a mean stands for that of a normal variable."""


def _step_sizes(rows: Numbers, busy_rows: Numbers) -> list[tuple[Numbers, float]]:
    """A log-normal spread of the steps' rows, each size with its share of the steps.

    The last steps have few rows, which hit few experts. So the mean step is faster than a step of mean size.
    """
    variance = np.log(busy_rows / rows)
    return [(rows * np.exp(score * variance**0.5 - variance / 2), share) for score, share in NORMAL_POINTS]


@dataclass(frozen=True)
class GenerationCost(ModelCost):
    """`responses` is how many of a group's responses one replica decodes."""

    sharers: Numbers = 1
    """The replicas among which a group is divided."""
    kept_tokens: Numbers = 0
    token_bytes: int = 0
    """The host's room for kept caches, and what one of their tokens takes on a rank."""
    multiplies_fp8: bool = True
    state_tokens: int = 0

    @classmethod
    def of_call(cls, workload: Workload, profile: Profile, name: str, plan: CallPlan) -> Numbers:
        """The seconds of a whole call."""
        call = workload.graph.calls[name]
        layout = plan.layout
        own = workload.assignment(name, layout.dp, plan.keep_groups)
        cost = cls(
            workload.shape_of(name),
            profile.models[call.model, layout.tp],
            profile.device,
            workload,
            own.responses / own.prompts,
            layout,
            sharers=own.sharers,
            kept_tokens=plan.kept_tokens if name == workload.kept_cache_call else 0,
            token_bytes=workload.cache_token_bytes(name, layout),
            multiplies_fp8=profile.multiplies_fp8,
            state_tokens=workload.state_pages(name, layout) * workload.paging.page_tokens,
        )
        seconds = cost.generate(own.prompts, plan.cache_tokens, workload.round_tokens(name))
        seconds = seconds + cost.preparation()
        exchange = cost.exchange(call.responses, workload.route_bytes(name))
        return seconds + workload.exchanges_responses(name, plan.keep_groups) * exchange

    def _host_copies(self, tokens: Numbers) -> Numbers:
        """The seconds to copy caches to the host and back. Decoding waits, and all ranks copy at once."""
        if not np.any(tokens):
            return 0.0
        token_bytes = self.token_bytes
        over_link = 2 * self.device["host_copy"](KEPT_CHUNK_TOKENS * token_bytes) / KEPT_CHUNK_TOKENS
        # On the device, a cache is gathered and joined on its way out, and scattered on its way in.
        on_device = 3 * self.device["copy"](BUCKET_BYTES) * token_bytes / BUCKET_BYTES
        return tokens * (over_link + on_device)

    def exchange(self, group_size: int, route_bytes: int) -> Numbers:
        """The seconds in which the replicas share a batch's prompts, and then its finished responses."""
        lengths = self.workload.lengths
        seconds = 0.0
        for tokens, routes in ((lengths.mean_prompt, 0), (group_size * lengths.mean_response, route_bytes)):
            size_bytes = self.workload.batch_size * tokens * QUEUED_TOKEN_BYTES + routes
            buckets = max(1, math.ceil(size_bytes / BUCKET_BYTES))
            seconds += buckets * self._all_reduce_over_dp(size_bytes / buckets)
        return seconds

    def load(self, prompts: Numbers, cache_tokens: Numbers, round_tokens: int) -> DecodeLoad:
        return decode_load(
            self.workload.lengths,
            prompts,
            self.responses,
            self._lanes(prompts),
            self.workload.paging,
            cache_tokens,
            self.layout.dp,
            round_tokens,
            self._cached_window,
            self.sharers,
            self.kept_tokens,
            self.state_tokens,
        )

    def _lanes(self, prompts: Numbers) -> Numbers:
        """One batch (a lane) per stage is in flight."""
        return np.minimum(self.layout.pp, prompts * self.responses)

    def generate(self, prompts: Numbers, cache_tokens: Numbers, round_tokens: int) -> Numbers:
        """The seconds to prefill and decode all of a replica's prompts."""
        curves = self._engine_curves
        lengths = self.workload.lengths
        paging = self.workload.paging
        lanes = self._lanes(prompts)
        load = self.load(prompts, cache_tokens, round_tokens)

        tools = self.workload.tools or ToolLoad()
        responses = prompts * self.responses
        inserted = min(tools.tokens, lengths.mean_response - 1)
        own_steps = lengths.mean_response - inserted + tools.turns * STALLED_BURSTS * paging.burst_steps
        steps = load.steps * own_steps / lengths.mean_response

        tokens = prompts * lengths.mean_prompt + load.prefilled_again + responses * inserted
        chunks = np.maximum(np.minimum(lanes, prompts), np.ceil(tokens / paging.prefill_tokens))
        # Replies are prefilled as they come, in at most one pass per burst.
        bursts = lanes * steps / paging.burst_steps
        reply_passes = bursts * -np.expm1(-responses * tools.turns / bursts)
        chunks = chunks + reply_passes
        repeated_contexts = (load.prefilled_again + responses * inserted) / load.context
        reduce = self._over_tp("all_reduce", tokens / chunks)

        def prefill_layer(layer: LayerSpec) -> Numbers:
            own = self._curves_of(layer, curves)
            mixer = self._computed_mixer(layer)
            prompt_seconds, context_seconds = (
                own["attention_forward"](profiled_length(mixer, core_work(mixer, length)))
                for length in (lengths.mean_prompt, load.context)
            )
            attention = prompts * prompt_seconds + repeated_contexts * context_seconds
            matmuls = self._matmuls(layer, "forward", tokens / chunks)
            sums = self._tp_sums(layer) * reduce + self._engine_pooling(layer, tokens / chunks)
            return matmuls + attention / chunks + sums

        prefill = self._to_next_stage(tokens / chunks) + self._stage_seconds(
            prefill_layer,
            curves["embed_forward"](tokens / chunks) + reduce,
            self._drafter_pass("forward", tokens / chunks),
        )

        rows = load.rows
        decode = self._decode_stages(rows, busy_rows=load.busy_rows)
        step = np.maximum(decode.sum(0), lanes * decode.max(0)) + self._drafting(load)
        if "host" in curves:
            step = np.maximum(step, curves["host"](rows))
        if drafts := self.workload.drafts:
            step = step / drafts.accepted
        # A pass with replies is also a decode step, so the weights are read once for both.
        reading_weights = self._stage_contents.total(
            lambda layer: self._curves_of(layer, curves)["layer_decode"](np.ones_like(rows))
        )
        shared = reply_passes * np.minimum(reading_weights, prefill).max(0)

        # Decoding goes on while a response waits. The last response is the longest, or waits longest.
        decoding = np.maximum(
            steps * step + tools.seconds, tools.longest_seconds + np.minimum(steps, own_steps) * step
        )
        # With kept caches, vLLM also leaves a response's cache on the host during each wait for tools.
        waits = responses * tools.turns * (self.kept_tokens > 0) * self._is_vllm
        copies = self._host_copies(load.restored + waits * load.context)
        return self.pipelined(prefill, chunks) + decoding - shared + copies

    def _decode_stages(self, rows: Numbers, row_tokens: int = 1, busy_rows: Numbers = None) -> np.ndarray:
        """Each stage's seconds in a decode step that computes `row_tokens` tokens for each row.

        With `busy_rows`, as in `DecodeLoad`, this is the mean over steps of different sizes.
        """
        curves = self._engine_curves
        tokens = rows * row_tokens
        reduce = self._decode_reduce(tokens)

        def decode_layer(layer: LayerSpec) -> Numbers:
            sizes = [(rows, 1.0)]
            if busy_rows is not None and routed_part(layer):
                sizes = _step_sizes(rows, busy_rows)
            matmuls = sum(share * self._matmuls(layer, "decode", size * row_tokens) for size, share in sizes)
            attention = self._attend_to_cache(layer, rows, row_tokens)
            return matmuls + attention + self._tp_sums(layer) * reduce + self._engine_pooling(layer, tokens)

        gather = self._over_tp("all_gather", tokens * self.shape.vocab / self.shape.hidden)
        head = curves["head_decode"](tokens) + self._truncation(tokens) + gather
        return self._to_next_stage(tokens) + self._stage_seconds(decode_layer, reduce, head)

    def _layer_curve(self, layer: LayerSpec, kind: PassKind) -> Curve:
        """The engine's curve for a decode step, or for a prefill, which is a forward pass."""
        name = "prefill" if self._is_vllm and kind == "forward" else kind
        return self._curves_of(layer, self._engine_curves)[f"layer_{name}"]

    def _matmuls(self, layer: LayerSpec, kind: PassKind, tokens: Numbers) -> Numbers:
        """A layer's seconds without its attention, on the rank whose experts are the busiest."""
        curve = self._layer_curve(layer, kind)
        if (cost := self._experts_of(layer)) is None:
            return self._with_fp8(layer, curve, tokens)
        if not self._is_vllm:
            return curve(tokens) + cost.inference(kind, tokens)
        load = busiest_load(cost.experts, self.layout.tp, cost.skew, tokens)
        return self._with_fp8(layer, curve, tokens * load)

    def _tp_sums(self, layer: LayerSpec) -> int:
        """vLLM sums all experts with one all-reduce. Our routed experts' own is part of their time."""
        return 2 if self._is_vllm else tp_branches(layer)

    def _engine_pooling(self, layer: LayerSpec, tokens: Numbers) -> Numbers:
        """For that norm, vLLM gathers all the queries, and then all the keys."""
        if not (self._is_vllm and layer.mixer.pooled_bytes(self.layout)):
            return self._pooling(layer, tokens)
        mixer = layer.attention
        widths = (heads * mixer.head_dim for heads in (mixer.heads, mixer.kv_heads))
        return sum(self._over_tp("all_gather", tokens * width / self.shape.hidden) for width in widths)

    def _decode_reduce(self, tokens: Numbers) -> Numbers:
        has_own_kernel = self._is_vllm and f"vllm_all_reduce/{self.layout.tp}" in self.device
        return self._over_tp("vllm_all_reduce" if has_own_kernel else "all_reduce", tokens)

    def _attend_to_cache(self, layer: LayerSpec, rows: Numbers, row_tokens: int) -> Numbers:
        """A row's tokens read its cache once between them, and each does its own arithmetic."""
        workload = self.workload
        lengths = workload.lengths
        curves = self._curves_of(layer, self._engine_curves)
        if "attention_decode" not in curves:
            return curves["attention_decode_padded"](rows * (lengths.max_prompt + lengths.max_response))
        # A long response takes part in more steps, so it weighs more in the mean.
        per_response = lengths.responses.expected(
            lambda length: length * layer.mixer.mean_keys(lengths.mean_prompt, length)
        )
        keys = rows * per_response / lengths.mean_response
        # A cache in FP8 has smaller keys and values, and the same states.
        narrowing = workload.cache_value_bytes / workload.dtype_bytes
        reading = curves["attention_decode"](keys * (narrowing if layer.mixer.cache_width(ONE_RANK) else 1))
        if row_tokens == 1:
            return reading
        per_key = curves["attention_forward"](LONG_SEQUENCE) / (LONG_SEQUENCE**2 / 2)
        return np.maximum(reading, keys * row_tokens * per_key)

    def _with_fp8(self, layer: LayerSpec, plain: Curve, tokens: Numbers) -> Numbers:
        """A layer's curve, if need be for FP8 weights, which shorten only its matmuls."""
        if not self.workload.fp8_weights:
            return plain(tokens)
        value_bytes = self.workload.dtype_bytes
        work = layer.work("vllm_decode", self.layout, value_bytes)

        def plain_matmuls(count: Numbers) -> Numbers:
            return np.maximum(0.0, plain(count) - self._small_kernels(work.kernels, count * work.row_bytes))

        matmuls = plain_matmuls(tokens)
        if not self.multiplies_fp8:
            # The weights are widened as they are read, so the arithmetic takes as long as before.
            arithmetic = np.minimum(matmuls, plain_matmuls(MOST_ROWS) * tokens / MOST_ROWS)
            return plain(tokens) - matmuls + np.maximum(matmuls / value_bytes, arithmetic)
        firsts = [matmul[0] for matmul in layer.matmuls.values()]
        inputs = sum(each.inputs / (1 if each.splits_outputs else self.layout.tp) for each in firsts)
        quantizing = self._small_kernels(len(firsts), tokens * inputs * (value_bytes + 1))
        return plain(tokens) - matmuls + matmuls / value_bytes + quantizing

    def _small_kernels(self, count: int, moved_bytes: Numbers) -> Numbers:
        return count * CONSTANTS.kernel_seconds + self.device["copy"](moved_bytes / 2)

    def _drafting(self, load: DecodeLoad) -> Numbers:
        """What drafts add to the mean decode step: the drafter's passes, and the actor's wider check."""
        drafts = self.workload.drafts
        if drafts is None:
            return 0.0
        checked = drafts.tokens + 1
        # A check is nearly free in a step with few rows, so it is priced in the steps that are busy.
        busy = load.busy_rows
        widening = (self._decode_stages(busy, checked) - self._decode_stages(busy)).sum(0) * load.rows / busy
        if self.shape.has_experts:  # A wider step with few rows reads more experts.
            wide, plain = (self._decode_stages(load.rows, tokens, busy) for tokens in (checked, 1))
            widening = np.maximum(widening, (wide - plain).sum(0))
        # The drafter's first pass catches up with the checked tokens. Each later pass takes one token.
        passes = self._drafter_pass("decode", load.rows * checked)
        passes = passes + (drafts.tokens - 1) * self._drafter_pass("decode", load.rows)
        layer = self.shape.layers[-1]
        cache_share = drafts.cache_width / layer.mixer.cache_width(ONE_RANK)
        return widening + passes + drafts.tokens * cache_share * self._attend_to_cache(layer, load.rows, 1)

    def _drafter_pass(self, kind: PassKind, tokens: Numbers) -> Numbers:
        """The drafter's pass without attention. Its weights take as long as that many in an actor's layer."""
        drafts = self.workload.drafts
        if drafts is None or not drafts.parameters:
            return 0.0
        layer = self.shape.layers[-1]
        # A decode step's time goes to reading all the experts that are hit, and a prefill's to arithmetic.
        share = drafts.parameters / touched_elements(layer, tokens if kind == "decode" else 1)
        kernels = layer.work("vllm_decode", self.layout, self.workload.dtype_bytes).kernels
        per_layer = kernels * CONSTANTS.kernel_seconds + 2 * self._decode_reduce(tokens)
        return share * self._layer_curve(layer, kind)(tokens) + drafts.layers * per_layer

    @property
    def _cached_window(self) -> int | None:
        """vLLM frees the pages before a window that all layers have. The built-in engine keeps them."""
        windows = {attention.window for attention in self.shape.attentions}
        return windows.pop() if self._is_vllm and len(windows) == 1 else None

    @property
    def _is_vllm(self) -> bool:
        return self.workload.engine == "vllm"

    @functools.cached_property
    def _engine_curves(self) -> Curves:
        """With vLLM, its curves take the places of the built-in engine's."""
        if not self._is_vllm:
            return self.curves
        own = {
            name.removeprefix("vllm_"): each for name, each in self.curves.items() if name.startswith("vllm_")
        }
        return self.curves | own

    def _truncation(self, rows: Numbers) -> Numbers:
        """What top-k and top-p add to a step. vLLM's kernel finds either threshold without a sort."""
        workload = self.workload
        if not workload.top_k and workload.top_p >= 1:
            return 0.0
        sorts = not workload.top_k and not self._is_vllm
        logit_bytes = TOP_P_COPY_BYTES if sorts else TOP_K_COPY_BYTES
        return self.device["copy"](rows * self.shape.vocab * logit_bytes)

    def preparation(self) -> Numbers:
        """The built-in engine packs its weights on a CPU, and captures its graphs on a GPU, in every call."""
        if self._is_vllm:
            return 0.0
        if self.workload.device.replays_graphs:
            return CAPTURE_LAYER_SECONDS * max(map(len, self.shape.stage_layers(self.layout.pp)))
        weight_bytes = self.workload.dtype_bytes * max(self._stage_contents.elements)
        return self.device["pack"](weight_bytes) if "pack" in self.device else 0.0
