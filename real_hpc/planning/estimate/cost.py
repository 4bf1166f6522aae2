"""The time of an infer or train call under a plan, from a profile."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from real_hpc.models.blocks.block import FLOAT32, Numbers, PassKind
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.blocks.mixer import Mixer
from real_hpc.models.spec import ModelShape, Stages, UnshardedModel
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import Parameter, count_elements
from real_hpc.planning.estimate.experts import ExpertCost, routed_part, tp_branches
from real_hpc.planning.estimate.kernels import ENTROPY_COPY_BYTES
from real_hpc.planning.estimate.network import Network
from real_hpc.planning.estimate.profile import Curves, Profile
from real_hpc.planning.estimate.roofline import CONSTANTS
from real_hpc.planning.estimate.shares import expected_share
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.workload import Workload

FUNCTION_SECONDS = 1e-4
"""A reward function's assumed time per response. This small cost only spreads the work over idle ranks."""
MOVED_SHARE = 0.25
"""Balancing moves about this share of uneven responses."""
MOVED_TOKEN_BYTES = 24
MOVED_TENSORS = 6
"""A moved response's ids and the loss's data travel in this many tensors."""
FROZEN_HEAD_SHARE = 2 / 3
"""A frozen head's backward pass leaves out the weight's gradient, which is one of its three matmuls."""
CP_EXCHANGES = 4
"""Under cp, the queries, the keys, the values and the output each have an all-to-all."""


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
        moving = MOVED_TENSORS * self._all_reduce_over_dp(moved_bytes / MOVED_TENSORS)
        return self._all_reduce_over_dp(1) + (0.0 if lengths.even else moving)

    def infer(self, prompts: Numbers, count: Numbers) -> Numbers:
        shape = self.shape
        tokens = self._tokens(prompts)
        reduce = self._over_tp("all_reduce", tokens)

        def forward(layer: LayerSpec) -> Numbers:
            seconds = self._layer(layer, "forward", prompts) + tp_branches(layer) * reduce
            if experts := self._experts_of(layer):
                seconds = seconds + experts.inference("forward", tokens)
            return self._beside(seconds, self._gathering(shape.layer_parameters[layer]))

        first, last = self._end_parameters
        stages = self._stage_seconds(
            forward,
            self.curves["embed_forward"](tokens) + reduce + self._gathering(first),
            self._beside(self.curves["head_forward"](self._head_rows(prompts)), self._gathering(last)),
        )
        return self._micro_batches(stages + self._to_next_stage(tokens), count)

    def update(
        self, prompts: Numbers, count: Numbers, recompute: Numbers, with_entropy: bool = False
    ) -> Numbers:
        """The seconds for one minibatch, including the optimizer step."""
        shape = self.shape
        layout = self.layout
        curves = self.curves
        tokens = self._tokens(prompts)
        head_rows = self._head_rows(prompts)
        gather = self._over_tp("all_gather", tokens)
        exchange = gather + self._over_tp("reduce_scatter", tokens)
        # The backward pass gathers each input again, overlapped with a matmul if the device can.
        backward_traffic = exchange + (gather if self.workload.device.shares_cores else 0.0)

        def one_pass(layer: LayerSpec, direction: PassKind, traffic: Numbers) -> Numbers:
            seconds = self._layer(layer, direction, prompts) + tp_branches(layer) * traffic
            experts = self._experts_of(layer)
            return seconds + experts.training(direction, tokens) if experts else seconds

        forward = {layer: one_pass(layer, "forward", exchange) for layer in shape.distinct_layers}
        backward = {layer: one_pass(layer, "backward", backward_traffic) for layer in shape.distinct_layers}

        def both_passes(layer: LayerSpec) -> Numbers:
            parameters = shape.layer_parameters[layer]
            gathering = self._gathering(parameters)
            way_back = recompute * forward[layer] + backward[layer]
            if layout.zero3:  # the layer's whole gradient starts at zero in every micro-batch
                trained = count_elements(filter(shape.is_trained, parameters), layout)
                way_back = way_back + self.device["zero"](FLOAT32 * trained)
            way_back = self._beside(way_back, gathering + self._scattering(parameters))
            return self._beside(forward[layer], gathering) + way_back

        embed_share = 0.0 if shape.lora else 1.0
        embed = curves["embed_forward"](tokens) + embed_share * curves["embed_backward"](tokens)
        head_share = FROZEN_HEAD_SHARE if shape.lora else 1.0
        head = curves["head_forward"](head_rows) + head_share * curves["head_backward"](head_rows)
        if with_entropy:
            logits = head_rows * shape.vocab / layout.tp
            head = head + 2 * self.device["copy"](logits * ENTROPY_COPY_BYTES)
        first, last = self._end_parameters
        stages = self._stage_seconds(
            both_passes,
            embed + exchange + self._gathering(first) + self._scattering(first),
            self._beside(head + exchange, self._gathering(last) + self._scattering(last)),
        )
        passes = self._micro_batches(stages + 2 * self._to_next_stage(tokens / layout.tp), count)
        return passes + self._optimizer_step(self._stage_contents.total(backward.__getitem__)[0])

    def _optimizer_step(self, last_backward: Numbers) -> Numbers:
        """Sums the gradients, in part during the last backward pass, and updates and gathers the weights."""
        shape = self.shape
        layout = self.layout
        contents = self._stage_contents
        fullest = int(np.argmax(contents.trained_elements))
        experts = contents.trained_expert_elements[fullest]
        dense = contents.trained_elements[fullest] - experts
        updated = dense * layout.tp / layout.stage_size + experts * layout.ep / layout.stage_size
        seconds = self.device["optimizer"](updated)
        if shape.tied and layout.pp > 1 and not shape.lora:
            seconds = seconds + 2 * self._send(FLOAT32 * shape.vocab * shape.hidden / layout.tp)
        if layout.zero3:
            return seconds + self.device["zero"](FLOAT32 * updated)
        reduce = self._over_copies("reduce_scatter", FLOAT32, dense, experts)
        if not self.workload.device.shares_cores:
            reduce = np.maximum(reduce - last_backward, reduce / 10)
        gather = self._over_copies("all_gather", self.workload.dtype_bytes, dense, experts)
        return seconds + self.device["zero"](FLOAT32 * (dense + experts)) + reduce + gather

    def _micro_batches(self, stages: np.ndarray, count: Numbers) -> Numbers:
        """In lockstep, all replicas wait for the one that has the largest micro-batch."""
        return self.pipelined(stages, count + self.layout.in_lockstep * (self.largest - 1))

    @property
    def _end_parameters(self) -> tuple[list[Parameter], list[Parameter]]:
        """The parameters before the layers, and those after them."""
        shape = self.shape
        return shape.end_parameters(first=True, last=False), shape.end_parameters(first=False, last=True)

    def _gathering(self, parameters: list[Parameter]) -> Numbers:
        """The seconds in which ZeRO-3 gathers these weights for one pass."""
        return self._sharded_traffic("all_gather", self.workload.dtype_bytes, parameters)

    def _scattering(self, parameters: list[Parameter]) -> Numbers:
        """The seconds in which ZeRO-3 sums and scatters their gradients after one backward pass."""
        return self._sharded_traffic("reduce_scatter", FLOAT32, filter(self.shape.is_trained, parameters))

    def _sharded_traffic(self, collective: str, value_bytes: int, parameters: Iterable[Parameter]) -> Numbers:
        layout = self.layout
        if not layout.zero3:
            return 0.0
        held = list(parameters)
        experts = count_elements((each for each in held if each.axis == "ep"), layout)
        dense = count_elements(held, layout) - experts
        if not dense + experts:
            return 0.0
        # This runs for every layer, so on many nodes the ring's latency counts too.
        latency = self._network.ring_latency(layout.dp * layout.cp, layout.tp)
        return self._over_copies(collective, value_bytes, dense, experts) + latency

    def _beside(self, computing: Numbers, traffic: Numbers) -> Numbers:
        """A GPU computes while the next layer's weights travel. A CPU does one after the other."""
        return computing + traffic if self.workload.device.shares_cores else np.maximum(computing, traffic)

    @functools.cached_property
    def _network(self) -> Network:
        return Network(self.device, self.workload.node_size)

    def _experts_of(self, layer: LayerSpec) -> ExpertCost | None:
        if (experts := routed_part(layer)) is None:
            return None
        workload = self.workload
        return ExpertCost(
            experts,
            self._curves_of(layer, self.curves),
            self._network,
            self.layout,
            workload.dtype_bytes,
            workload.expert_skew,
            CONSTANTS.kernel_seconds,
        )

    @property
    def _stage_contents(self) -> Stages:
        return self.shape.stages(self.layout)

    def _curves_of(self, layer: LayerSpec, curves: Curves) -> Curves:
        """One layer's curves, under their plain names."""
        if not (suffix := self.shape.curve_suffixes[layer]):
            return curves
        return {name.removesuffix(suffix): curve for name, curve in curves.items() if name.endswith(suffix)}

    def _computed_mixer(self, layer: LayerSpec) -> Mixer:
        return layer.mixer.as_computed(self.workload.device, self.workload.dtype_bytes)

    def _tokens(self, prompts: Numbers) -> Numbers:
        """The tokens of one rank along cp."""
        lengths = self.workload.lengths
        return prompts * (lengths.mean_prompt + self.responses * lengths.mean_response) / self.layout.cp

    def _head_rows(self, prompts: Numbers) -> Numbers:
        per_response = 1 if self.shape.head == "score" else self.workload.lengths.mean_response
        return prompts * self.responses * per_response / self.layout.cp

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
        traffic = self._pooling(layer, tokens) + self._over_cp(layer, tokens)
        return curves[f"layer_{direction}"](tokens) + attention / self.layout.cp + traffic

    def _over_cp(self, layer: LayerSpec, tokens: Numbers) -> Numbers:
        """The all-to-alls that trade a part of the tokens for a part of the heads, and back."""
        layout = self.layout
        if layout.cp == 1:
            return 0.0
        size_bytes = tokens * layer.mixer.exchanged_width(layout) * self.workload.dtype_bytes / CP_EXCHANGES
        sending = self._network.all_to_all(size_bytes, layout.cp, layout.tp)
        # Each tensor is reordered before it is sent, and again when it has arrived.
        reordering = 2 * (CONSTANTS.kernel_seconds + self.device["copy"](size_bytes))
        return CP_EXCHANGES * (sending + reordering)

    def _pooling(self, layer: LayerSpec, tokens: Numbers) -> Numbers:
        """The sum over tp that a norm over all heads needs."""
        if not layer.mixer.pooled_bytes(self.layout):
            return 0.0
        size_bytes = tokens * layer.mixer.pooled_bytes(self.layout)
        return self._network.among_neighbours("all_reduce", size_bytes, self.layout.tp)

    def _stage_seconds(
        self, per_layer: Callable[[LayerSpec], Numbers], first: Numbers, last: Numbers
    ) -> np.ndarray:
        """Each stage's seconds for its layers, the embedding (`first`) and the head (`last`)."""
        seconds = self._stage_contents.total(per_layer)
        seconds[0] += first
        seconds[-1] += last
        return seconds

    def _over_tp(self, collective: str, tokens: Numbers) -> Numbers:
        size_bytes = tokens * self.shape.hidden * self.workload.dtype_bytes
        return self._network.among_neighbours(collective, size_bytes, self.layout.tp)

    def _all_reduce_over_dp(self, size_bytes: float) -> Numbers:
        layout = self.layout
        return self._network.ring("all_reduce", size_bytes, layout.dp, layout.cp * layout.tp)

    def _over_copies(self, collective: str, value_bytes: int, dense: int, experts: int) -> Numbers:
        """A collective on this many dense and expert elements, each among the ranks that hold them."""
        layout = self.layout
        return sum(
            self._network.ring(collective, value_bytes * elements, layout.stage_size // stride, stride)
            for elements, stride in ((dense, layout.tp), (experts, layout.ep))
            if elements
        )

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
