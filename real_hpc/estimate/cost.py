"""The time of one call under a strategy. All but tp and pp may be arrays."""

from dataclasses import dataclass

import numpy as np

from real_hpc.estimate.decoding import decode_load
from real_hpc.estimate.profile import Curves, Numbers, Profile
from real_hpc.graph import ModelFunctionCallDef
from real_hpc.paging import Paging
from real_hpc.plans.workload import Lengths, Workload, divisors
from real_hpc.shapes import ExternalModel, ModelShape
from real_hpc.sharding import stage_elements, stage_layers


@dataclass(frozen=True)
class Strategy:
    dp: Numbers
    tp: int
    pp: int
    micro_batches: Numbers
    recompute: Numbers
    cache_tokens: Numbers = 0
    """For generation."""

    def split(self, call: ModelFunctionCallDef, batch_size: int) -> tuple[Numbers, Numbers]:
        """The busiest replica's prompts in a call or a minibatch, and its number of micro-batches."""
        prompts = -(-batch_size // self.dp)
        if call.kind == "train":
            prompts = -(-prompts // call.minibatches)
        return prompts, np.minimum(self.micro_batches, prompts)


def call_seconds(workload: Workload, profile: Profile, name: str, strategy: Strategy) -> Numbers:
    call, shape, lengths = workload.graph.calls[name], workload.shape_of(name), workload.lengths
    prompts, count = strategy.split(call, workload.batch_size)
    curves = profile.models[call.model, strategy.tp]
    if isinstance(shape, ExternalModel):
        tokens = min(lengths.mean_prompt + lengths.mean_response, shape.max_tokens)
        # A function's time is unknown. This much spreads it over idle ranks and decides nothing else.
        seconds = 1e-4 * prompts * call.responses
        return (
            seconds + curves["classify"](prompts * call.responses * tokens) if shape.parameters else seconds
        )
    cost = ModelCost(
        shape,
        curves,
        profile.device,
        lengths,
        call.responses,
        strategy.tp,
        strategy.pp,
        workload.node_size,
        workload.dtype_bytes,
        profile.accelerator,
    )
    if call.kind == "generate":
        return cost.generate(prompts, strategy.dp, workload.paging, strategy.cache_tokens)
    if call.kind == "infer":
        return cost.infer(prompts / count, count, strategy.dp)
    return call.minibatches * cost.update(prompts / count, count, strategy.dp, strategy.recompute)


@dataclass(frozen=True)
class ModelCost:
    """Prices `count` micro-batches of `prompts` prompts each, on one of `dp` replicas."""

    shape: ModelShape
    curves: Curves
    device: Curves
    lengths: Lengths
    responses: int
    tp: int
    pp: int
    node_size: int
    dtype_bytes: int
    overlaps_communication: bool

    def infer(self, prompts: Numbers, count: Numbers, dp: Numbers) -> Numbers:
        tokens, reads = self._tokens(prompts), self._reads(prompts)
        reduce = self._over_tp("all_reduce", tokens)
        stages = self._stages(
            self._layer("forward", prompts) + 2 * reduce,
            self.curves["embed_forward"](tokens) + reduce,
            self.curves["head_forward"](reads),
        )
        return _pipelined(stages + self._hop(tokens, dp), count)

    def update(
        self, prompts: Numbers, count: Numbers, dp: Numbers, recompute: Numbers, chunks: int = 1
    ) -> Numbers:
        """One minibatch. `chunks` prices other engines' interleaved stages, which we do not run."""
        curves, tokens, reads = self.curves, self._tokens(prompts), self._reads(prompts)
        gather = self._over_tp("all_gather", tokens)
        exchange = gather + self._over_tp("reduce_scatter", tokens)
        forward = self._layer("forward", prompts) + 2 * exchange
        # The backward pass gathers each input again, behind a matmul where the device allows.
        backward = (
            self._layer("backward", prompts) + 2 * exchange + 2 * gather * (not self.overlaps_communication)
        )
        stages = self._stages(
            forward * (1 + recompute) + backward,
            curves["embed_forward"](tokens) + curves["embed_backward"](tokens) + exchange,
            curves["head_forward"](reads) + curves["head_backward"](reads) + exchange,
        )
        passes = _pipelined(stages + 2 * self._hop(tokens / self.tp, dp), count, chunks)

        elements = max(stage_elements(self.shape, self.tp, self.pp))
        reduce = self._over_dp("reduce_scatter", 4 * elements, dp)
        if self.overlaps_communication:
            reduce = np.maximum(reduce - backward * len(stage_layers(self.shape, self.pp)[0]), reduce / 10)
        if self.shape.tied and self.pp > 1:
            reduce = reduce + 2 * self._send(4 * self.shape.vocab * self.shape.hidden / self.tp, dp)
        step = self.device["zero"](4 * elements) + self.device["optimizer"](elements / dp)
        return passes + reduce + step + self._over_dp("all_gather", self.dtype_bytes * elements, dp)

    def generate(self, prompts: Numbers, dp: Numbers, paging: Paging, cache_tokens: Numbers) -> Numbers:
        """All of a replica's prompts. Each stage has one lane of them in flight."""
        curves, lengths = self.curves, self.lengths
        lanes = np.minimum(self.pp, prompts * self.responses)
        load = decode_load(lengths, prompts, self.responses, lanes, paging, cache_tokens)

        tokens = prompts * lengths.mean_prompt + load.prefilled_again
        chunks = np.maximum(np.minimum(lanes, prompts), np.ceil(tokens / paging.prefill_tokens))
        attention = prompts * curves["attention_forward"](lengths.mean_prompt)
        attention = attention + load.prefilled_again / load.context * curves["attention_forward"](
            load.context
        )
        reduce = self._over_tp("all_reduce", tokens / chunks)
        prefill = self._hop(tokens / chunks, dp) + self._stages(
            curves["layer_forward"](tokens / chunks) + attention / chunks + 2 * reduce,
            curves["embed_forward"](tokens / chunks) + reduce,
            0.0,
        )

        rows = load.rows
        if "attention_decode" in curves:
            reading = curves["attention_decode"](rows * load.context)
        else:
            reading = curves["attention_decode_padded"](rows * (lengths.max_prompt + lengths.max_response))
        reduce = self._over_tp("all_reduce", rows)
        decode = self._hop(rows, dp) + self._stages(
            curves["layer_decode"](rows) + reading + 2 * reduce,
            reduce,
            curves["head_decode"](rows)
            + self._over_tp("all_gather", rows * self.shape.vocab / self.shape.hidden),
        )
        lap = np.maximum(decode.sum(0), lanes * decode.max(0))

        weight_bytes = self.dtype_bytes * max(stage_elements(self.shape, self.tp, self.pp))
        pack = self.device["pack"](weight_bytes) if "pack" in self.device else 0.0
        return pack + _pipelined(prefill, chunks) + load.steps * lap

    def _tokens(self, prompts: Numbers) -> Numbers:
        return prompts * (self.lengths.mean_prompt + self.responses * self.lengths.mean_response)

    def _reads(self, prompts: Numbers) -> Numbers:
        return prompts * self.responses * (1 if self.shape.head == "score" else self.lengths.mean_response)

    def _layer(self, direction: str, prompts: Numbers) -> Numbers:
        attention, prompt = self.curves[f"attention_{direction}"], self.lengths.mean_prompt
        whole = prompt + self.lengths.mean_response
        # Each response pays for a whole sequence, less the prompt's part, which is paid once.
        per_prompt = attention(whole) * (self.responses - (self.responses - 1) * (prompt / whole) ** 2)
        return self.curves[f"layer_{direction}"](self._tokens(prompts)) + prompts * per_prompt

    def _stages(self, layer: Numbers, first: Numbers, last: Numbers) -> np.ndarray:
        """Seconds [stages, ...] from a layer's and the two ends'."""
        seconds = np.multiply.outer([len(layers) for layers in stage_layers(self.shape, self.pp)], layer)
        seconds[0] += first
        seconds[-1] += last
        return seconds

    def _over_tp(self, collective: str, tokens: Numbers) -> Numbers:
        if self.tp == 1:
            return 0.0
        return self.device[f"{collective}/{self.tp}"](tokens * self.shape.hidden * self.dtype_bytes)

    def _over_dp(self, collective: str, size_bytes: float, dp: Numbers) -> Numbers:
        in_node = np.minimum(dp, self.node_size // self.tp)
        sizes = divisors(self.node_size)
        measured = [0.0] + [float(self.device[f"{collective}/{ranks}"](size_bytes)) for ranks in sizes[1:]]
        seconds = np.interp(in_node, sizes, measured)
        if "send_between_nodes" not in self.device:
            return seconds
        # A ring leaves each node through as many network links as it has members there.
        between = self.device["send_between_nodes"](size_bytes * (dp - 1) / dp / in_node)
        return np.maximum(seconds, between * (dp > in_node))

    def _hop(self, tokens: Numbers, dp: Numbers) -> Numbers:
        return self._send(tokens * self.shape.hidden * self.dtype_bytes, dp) if self.pp > 1 else 0.0

    def _send(self, size_bytes: Numbers, dp: Numbers) -> Numbers:
        near = self.device.get("send") or self.device["send_between_nodes"]
        far = self.device.get("send_between_nodes", near)
        return np.where(dp * self.tp * self.pp > self.node_size, far(size_bytes), near(size_bytes))


def _pipelined(stages: np.ndarray, count: Numbers, chunks: int = 1) -> Numbers:
    """The slowest stage runs every micro-batch, and the others fill and drain the pipeline."""
    return count * stages.max(0) + (stages.sum(0) - stages.max(0)) / chunks
