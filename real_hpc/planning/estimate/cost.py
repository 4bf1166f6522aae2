"""The time of an infer or train call under a plan, from a profile."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from real_hpc.models.blocks.block import Numbers
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.blocks.mixer import Mixer
from real_hpc.models.spec import ModelShape, Stages, UnshardedModel
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.kernels import ENTROPY_COPY_BYTES
from real_hpc.planning.estimate.profile import Curves, Profile
from real_hpc.planning.estimate.shares import expected_share
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.workload import Workload, divisors

FUNCTION_SECONDS = 1e-4
"""A reward function's assumed time per response. This small cost only spreads the work over idle ranks."""
MOVED_SHARE = 0.25
"""Balancing moves about this share of uneven responses."""
MOVED_TOKEN_BYTES = 24
MOVED_TENSORS = 6
"""A moved response's ids and the loss's data travel in this many tensors."""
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
    share = expected_share(workload, name, plan)
    cost = ModelCost(shape, curves, profile.device, workload, share.responses, plan.layout, share.largest)
    balancing = 0.0
    if plan.micro_batch_tokens is not None:
        computed = workload.replica_prompts(name, 1) * workload.computed_share(name)
        balancing = cost.balance(computed * call.responses)
    if call.kind == "train":
        with_entropy = name == workload.graph.checked_call  # every policy loss logs the entropy
        update = cost.update(share.prompts, share.micro_batches, plan.recompute, with_entropy)
        return call.minibatches * (balancing + update)
    functions = (workload.function_seconds or 0.0) if call.model == "reward" else 0.0
    return balancing + cost.infer(share.prompts, share.micro_batches) + functions * prompts * call.responses


def core_work(mixer: Mixer, length: Numbers) -> Numbers:
    """The work of a mixer's core on one sequence. Without a window, it is `length ** mixer.length_power`."""
    return mixer.length_power * length * mixer.mean_keys(0, length)


def profiled_length(mixer: Mixer, work: Numbers) -> Numbers:
    """The length at which the core's curves do this much work. They are profiled without a window."""
    return work ** (1 / mixer.length_power)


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

    def balance(self, responses: float) -> Numbers:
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

    @property
    def _stage_contents(self) -> Stages:
        return self.shape.stages(self.layout)

    def _curves_of(self, layer: LayerSpec, curves: Curves) -> Curves:
        """One layer's curves, under their plain names."""
        suffix = self.shape.curve_suffixes[layer]
        return {name.removesuffix(suffix): curve for name, curve in curves.items() if name.endswith(suffix)}

    def _computed_mixer(self, layer: LayerSpec) -> Mixer:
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
        prompt = core_work(mixer, lengths.mean_prompt)
        whole = lengths.responses.expected(lambda length: core_work(mixer, lengths.mean_prompt + length))
        # Each response costs a whole sequence's attention, minus the prompt's part, which is computed once.
        sequences = self.responses - (self.responses - 1) * prompt / whole
        attention = prompts * sequences * curves[f"attention_{direction}"](profiled_length(mixer, whole))
        tokens = self._tokens(prompts)
        return curves[f"layer_{direction}"](tokens) + attention + self._pooling(layer, tokens)

    def _pooling(self, layer: LayerSpec, tokens: Numbers) -> Numbers:
        """The sum over tp that a norm over all heads needs."""
        if self.layout.tp == 1 or not layer.mixer.pooled_bytes(self.layout):
            return 0.0
        return self.device[f"all_reduce/{self.layout.tp}"](tokens * layer.mixer.pooled_bytes(self.layout))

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
