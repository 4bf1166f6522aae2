"""The time of one call under a plan, from a profile."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from real_hpc.models.blocks.attention import Attention
from real_hpc.models.blocks.block import Numbers
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.spec import ModelShape, Stages, UnshardedModel
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.decoding import decode_load
from real_hpc.planning.estimate.kernels import (
    CAPTURE_LAYER_SECONDS,
    ENTROPY_COPY_BYTES,
    TOP_K_COPY_BYTES,
    TOP_P_COPY_BYTES,
)
from real_hpc.planning.estimate.profile import Curves, Profile
from real_hpc.planning.estimate.shares import expected_share
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.rollout import QUEUED_TOKEN_BYTES
from real_hpc.planning.plans.tool_load import ToolLoad
from real_hpc.planning.plans.workload import Workload, divisors

FUNCTION_SECONDS = 1e-4
"""A reward function's assumed time per response. This small cost only spreads the work over idle ranks."""
MOVED_SHARE = 0.25
"""Balancing moves about this share of uneven responses."""
MOVED_TOKEN_BYTES = 24
MOVED_TENSORS = 6
"""A moved response's ids and the loss's data travel in this many tensors."""
STALLED_BURSTS = 1.5
"""The bursts that a turn loses: it ends within one burst, and its reply is taken after a later burst."""
FROZEN_HEAD_SHARE = 2 / 3
"""A frozen head's backward pass leaves out the weight's gradient, which is one of its three matmuls."""


def unsharded_seconds(
    model: UnshardedModel, workload: Workload, profile: Profile, name: str, plan: CallPlan
) -> Numbers:
    call = workload.graph.calls[name]
    lengths = workload.lengths
    responses = workload.replica_prompts(name, plan.layout.dp) * call.responses
    tokens = responses * min(lengths.mean_prompt + lengths.mean_response, model.max_tokens)
    classifying = profile.models[call.model, 1]["classify"](tokens) if model.parameters else 0.0
    per_response = FUNCTION_SECONDS if workload.function_seconds is None else workload.function_seconds
    return max(per_response, 1e-9) * responses + classifying


def sharded_seconds(
    shape: ModelShape, workload: Workload, profile: Profile, name: str, plan: CallPlan
) -> Numbers:
    call = workload.graph.calls[name]
    prompts = workload.replica_prompts(name, plan.layout.dp)
    curves = profile.models[call.model, plan.layout.tp]
    if call.kind == "generate":
        cost = ModelCost(shape, curves, profile.device, workload, call.responses, plan.layout)
        seconds = cost.preparation() + cost.generate(prompts, plan.cache_tokens, workload.round_tokens(name))
        return seconds + cost.lend_groups() if name in workload.queued_calls else seconds
    share = expected_share(workload, name, plan)
    cost = ModelCost(shape, curves, profile.device, workload, share.responses, plan.layout, share.largest)
    balancing = 0.0
    if plan.micro_batch_tokens is not None:
        balancing = cost.balance(workload.replica_prompts(name, 1) * call.responses)
    if call.kind == "train":
        with_entropy = name == workload.graph.checked_call  # every policy loss logs the entropy
        update = cost.update(share.prompts, share.micro_batches, plan.recompute, with_entropy)
        return call.minibatches * (balancing + update)
    functions = (workload.function_seconds or 0.0) if call.model == "reward" else 0.0
    return balancing + cost.infer(share.prompts, share.micro_batches) + functions * prompts * call.responses


def _squared_length(mixer: Attention, length: Numbers) -> Numbers:
    """The squared length at which attention without a window works as much as `mixer` on `length` tokens.

    Attention is profiled without a window, where its work grows with the square of the length.
    """
    return 2 * length * mixer.mean_keys(0, length)


@dataclass(frozen=True)
class ModelCost:
    """Estimates the seconds for `count` micro-batches of `prompts` prompts each, on one replica."""

    shape: ModelShape
    curves: Curves
    device: Curves
    workload: Workload
    responses: Numbers
    layout: Layout
    largest: Numbers = 1.0
    """The largest micro-batch's work over the mean one's. It sets the time to fill and drain a pipeline."""

    def balance(self, responses: int) -> Numbers:
        """The seconds to share the lengths of all replicas' responses, and to move some responses."""
        lengths = self.workload.lengths
        moved_bytes = MOVED_SHARE * responses * lengths.max_response * MOVED_TOKEN_BYTES
        moving = MOVED_TENSORS * self._over_dp("all_reduce", moved_bytes / MOVED_TENSORS)
        return self._over_dp("all_reduce", 1) + (0.0 if lengths.even else moving)

    def infer(self, prompts: Numbers, count: Numbers) -> Numbers:
        tokens = self._tokens(prompts)
        head_rows = self._head_rows(prompts)
        reduce = self._over_tp("all_reduce", tokens)
        stages = self._stage_seconds(
            lambda layer: self._layer(layer, "forward", prompts) + 2 * reduce,
            self.curves["embed_forward"](tokens) + reduce,
            self.curves["head_forward"](head_rows),
        )
        return self.pipelined(stages + self._to_next_stage(tokens), count)

    def update(
        self, prompts: Numbers, count: Numbers, recompute: Numbers, with_entropy: bool = False
    ) -> Numbers:
        """The seconds for one minibatch, including the optimizer step."""
        layout = self.layout
        overlaps = not self.workload.device.shares_cores
        curves = self.curves
        tokens = self._tokens(prompts)
        head_rows = self._head_rows(prompts)
        gather = self._over_tp("all_gather", tokens)
        exchange = gather + self._over_tp("reduce_scatter", tokens)
        # The backward pass gathers each input again, overlapped with a matmul if the device can.
        backward_traffic = 2 * exchange + (0.0 if overlaps else 2 * gather)
        layers = self.shape.distinct_layers
        forward = {layer: self._layer(layer, "forward", prompts) + 2 * exchange for layer in layers}
        backward = {layer: self._layer(layer, "backward", prompts) + backward_traffic for layer in layers}
        embed_share = 0.0 if self.shape.lora else 1.0
        head_share = FROZEN_HEAD_SHARE if self.shape.lora else 1.0
        head = curves["head_forward"](head_rows) + head_share * curves["head_backward"](head_rows)
        if with_entropy:
            logits = head_rows * self.shape.vocab / layout.tp
            head = head + 2 * self.device["copy"](logits * ENTROPY_COPY_BYTES)
        stages = self._stage_seconds(
            lambda layer: forward[layer] * (1 + recompute) + backward[layer],
            curves["embed_forward"](tokens) + embed_share * curves["embed_backward"](tokens) + exchange,
            head + exchange,
        )
        passes = self.pipelined(stages + 2 * self._to_next_stage(tokens / layout.tp), count)

        elements = max(self._stage_contents.trained_elements)
        reduce = self._over_dp("reduce_scatter", 4 * elements)
        if overlaps:
            reduce = np.maximum(reduce - self._stage_contents.total(backward.__getitem__)[0], reduce / 10)
        if self.shape.tied and layout.pp > 1 and not self.shape.lora:
            reduce = reduce + 2 * self._send(4 * self.shape.vocab * self.shape.hidden / layout.tp)
        step = self.device["zero"](4 * elements) + self.device["optimizer"](elements / layout.dp)
        return passes + reduce + step + self._over_dp("all_gather", self.workload.dtype_bytes * elements)

    def lend_groups(self) -> Numbers:
        """The seconds in which replicas lend each other a batch's groups from the rollout queue."""
        tokens = self.workload.batch_size * self.responses * self.workload.lengths.mean_response
        return self._over_dp("all_reduce", tokens * QUEUED_TOKEN_BYTES)

    def generate(self, prompts: Numbers, cache_tokens: Numbers, round_tokens: int) -> Numbers:
        """The seconds for all of a replica's prompts. One batch (a lane) per stage is in flight."""
        curves = self._engine_curves
        lengths = self.workload.lengths
        paging = self.workload.paging
        lanes = np.minimum(self.layout.pp, prompts * self.responses)
        load = decode_load(
            lengths,
            prompts,
            self.responses,
            lanes,
            paging,
            cache_tokens,
            self.layout.dp,
            round_tokens,
            self._kept_tokens,
        )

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
            prompt_seconds = own["attention_forward"](_squared_length(mixer, lengths.mean_prompt) ** 0.5)
            context_seconds = own["attention_forward"](_squared_length(mixer, load.context) ** 0.5)
            attention = prompts * prompt_seconds + repeated_contexts * context_seconds
            matmuls = own["layer_prefill" if self._is_vllm else "layer_forward"](tokens / chunks)
            return matmuls + attention / chunks + 2 * reduce + self._engine_pooling(layer, tokens / chunks)

        prefill = self._to_next_stage(tokens / chunks) + self._stage_seconds(
            prefill_layer,
            curves["embed_forward"](tokens / chunks) + reduce,
            0.0,
        )

        rows = load.rows
        has_own_kernel = self._is_vllm and f"vllm_all_reduce/{self.layout.tp}" in self.device
        reduce = self._over_tp("vllm_all_reduce" if has_own_kernel else "all_reduce", rows)
        decode = self._to_next_stage(rows) + self._stage_seconds(
            lambda layer: self._decode_layer(layer, self._curves_of(layer, curves), rows) + 2 * reduce,
            reduce,
            curves["head_decode"](rows)
            + self._truncation(rows)
            + self._over_tp("all_gather", rows * self.shape.vocab / self.shape.hidden),
        )
        step = np.maximum(decode.sum(0), lanes * decode.max(0))
        if "host" in curves:
            step = np.maximum(step, curves["host"](rows))
        # A pass with replies is also a decode step, so the weights are read once for both.
        reading_weights = self._stage_contents.total(
            lambda layer: self._curves_of(layer, curves)["layer_decode"](np.ones_like(rows))
        )
        shared = reply_passes * np.minimum(reading_weights, prefill).max(0)

        # Decoding goes on while a response waits. The last response is the longest, or waits longest.
        decoding = np.maximum(
            steps * step + tools.seconds, tools.longest_seconds + np.minimum(steps, own_steps) * step
        )
        return self.pipelined(prefill, chunks) + decoding - shared

    def _decode_layer(self, layer: LayerSpec, curves: Curves, rows: Numbers) -> Numbers:
        lengths = self.workload.lengths
        if "attention_decode" in curves:
            # A long response takes part in more steps, so it weighs more in the mean.
            per_response = lengths.responses.expected(
                lambda length: length * layer.mixer.mean_keys(lengths.mean_prompt, length)
            )
            reading = curves["attention_decode"](rows * per_response / lengths.mean_response)
        else:
            reading = curves["attention_decode_padded"](rows * (lengths.max_prompt + lengths.max_response))
        return curves["layer_decode"](rows) + reading + self._engine_pooling(layer, rows)

    @property
    def _kept_tokens(self) -> int | None:
        """vLLM frees the pages before a window that all layers have. The built-in engine keeps them."""
        windows = {layer.mixer.window for layer in self.shape.distinct_layers}
        return windows.pop() if self._is_vllm and len(windows) == 1 else None

    @property
    def _is_vllm(self) -> bool:
        return self.workload.engine == "vllm"

    @property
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

    @property
    def _stage_contents(self) -> Stages:
        return self.shape.stages(self.layout)

    def _curves_of(self, layer: LayerSpec, curves: Curves) -> Curves:
        """One layer's curves, under their plain names."""
        suffix = self.shape.curve_suffixes[layer]
        return {name.removesuffix(suffix): curve for name, curve in curves.items() if name.endswith(suffix)}

    def _computed_mixer(self, layer: LayerSpec) -> Attention:
        return layer.mixer.as_computed(self.workload.device, self.workload.dtype_bytes)

    def _tokens(self, prompts: Numbers) -> Numbers:
        lengths = self.workload.lengths
        return prompts * (lengths.mean_prompt + self.responses * lengths.mean_response)

    def _head_rows(self, prompts: Numbers) -> Numbers:
        per_response = 1 if self.shape.head == "score" else self.workload.lengths.mean_response
        return prompts * self.responses * per_response

    def _layer(self, layer: LayerSpec, direction: str, prompts: Numbers) -> Numbers:
        curves = self._curves_of(layer, self.curves)
        mixer = self._computed_mixer(layer)
        lengths = self.workload.lengths
        prompt = _squared_length(mixer, lengths.mean_prompt)
        whole = lengths.responses.expected(
            lambda length: _squared_length(mixer, lengths.mean_prompt + length)
        )
        # Each response costs a whole sequence's attention, minus the prompt's part, which is computed once.
        sequences = self.responses - (self.responses - 1) * prompt / whole
        attention = prompts * sequences * curves[f"attention_{direction}"](whole**0.5)
        tokens = self._tokens(prompts)
        return curves[f"layer_{direction}"](tokens) + attention + self._pooling(layer, tokens)

    def _pooling(self, layer: LayerSpec, tokens: Numbers) -> Numbers:
        """The sum over tp that a norm over all heads needs."""
        if self.layout.tp == 1 or not layer.mixer.pools_heads:
            return 0.0
        return self.device[f"all_reduce/{self.layout.tp}"](tokens * layer.mixer.pooled_bytes(self.layout))

    def _engine_pooling(self, layer: LayerSpec, tokens: Numbers) -> Numbers:
        """For that norm, vLLM gathers all the queries, and then all the keys."""
        mixer = layer.mixer
        if not (self._is_vllm and mixer.pools_heads):
            return self._pooling(layer, tokens)
        widths = (heads * mixer.head_dim for heads in (mixer.heads, mixer.kv_heads))
        return sum(self._over_tp("all_gather", tokens * width / self.shape.hidden) for width in widths)

    def _stage_seconds(
        self, per_layer: Callable[[LayerSpec], Numbers], first: Numbers, last: Numbers
    ) -> np.ndarray:
        """Each stage's seconds for its layers, the embedding (`first`) and the head (`last`)."""
        seconds = self._stage_contents.total(per_layer)
        seconds[0] += first
        seconds[-1] += last
        return seconds

    def _over_tp(self, collective: str, tokens: Numbers) -> Numbers:
        if self.layout.tp == 1:
            return 0.0
        size_bytes = tokens * self.shape.hidden * self.workload.dtype_bytes
        return self.device[f"{collective}/{self.layout.tp}"](size_bytes)

    def _over_dp(self, collective: str, size_bytes: float) -> Numbers:
        dp = self.layout.dp
        node_size = self.workload.node_size
        in_node = np.minimum(dp, node_size // self.layout.tp)
        sizes = divisors(node_size)
        measured = [0.0] + [float(self.device[f"{collective}/{ranks}"](size_bytes)) for ranks in sizes[1:]]
        seconds = np.interp(in_node, sizes, measured)
        if "send_between_nodes" not in self.device:
            return seconds
        # A ring leaves each node through as many network links as it has members there.
        between = self.device["send_between_nodes"](size_bytes * (dp - 1) / dp / in_node)
        return np.maximum(seconds, between * (dp > in_node))

    def _to_next_stage(self, tokens: Numbers) -> Numbers:
        if self.layout.pp == 1:
            return 0.0
        return self._send(tokens * self.shape.hidden * self.workload.dtype_bytes)

    def _send(self, size_bytes: Numbers) -> Numbers:
        near = self.device.get("send") or self.device["send_between_nodes"]
        far = self.device.get("send_between_nodes", near)
        return np.where(self.layout.size > self.workload.node_size, far(size_bytes), near(size_bytes))

    def pipelined(self, stages: np.ndarray, count: Numbers) -> Numbers:
        """The slowest stage runs every micro-batch, and the others fill and drain the pipeline."""
        return count * stages.max(0) + self.largest * (stages.sum(0) - stages.max(0))
