"""A profile from a data sheet: a roofline over our counted kernels and bytes.

A few constants say how close a GPU comes to its data sheet. `python -m benchmarks.calibrate` fits
them to other engines' published runs. docs/benchmarks.md gives the sources and the errors.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from real_hpc.core.config import HardwareConfig
from real_hpc.core.limits import MOST_ROWS
from real_hpc.models.blocks.block import Numbers, PassKind, Work
from real_hpc.models.blocks.experts import Experts
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.spec import ModelShape, UnshardedModel
from real_hpc.parallel.layout import ONE_RANK, Layout
from real_hpc.parallel.placement import count_elements
from real_hpc.planning.estimate import vllm
from real_hpc.planning.estimate.experts import dense_part, routed_part
from real_hpc.planning.estimate.kernels import OUR_KERNELS, Kernels, logit_width
from real_hpc.planning.estimate.profile import Curve, Curves, is_before_hopper
from real_hpc.planning.plans.expert_load import experts_hit
from real_hpc.planning.plans.workload import divisors

SIZES = 2.0 ** np.arange(41)
EXPERT_GRADIENT_BYTES = 16
"""Each element of the experts' gradient is written, masked, and added to its float32 total."""


@dataclass(frozen=True)
class Constants:
    matmul_efficiency: float = 0.745
    attention_efficiency: float = 0.418
    memory_efficiency: float = 0.942
    kernel_seconds: float = 2.57e-6
    link_efficiency: float = 0.787
    network_efficiency: float = 0.694
    collective_seconds: float = 2.78e-5
    send_seconds: float = 7.77e-6


CONSTANTS = Constants()


def _curve(seconds: Callable[[Numbers], Numbers], power: int = 1) -> Curve:
    return Curve(SIZES.tolist(), seconds(SIZES).tolist(), power)


@dataclass(frozen=True)
class Roofline:
    hardware: HardwareConfig
    dtype_bytes: int = 2
    constants: Constants = CONSTANTS
    kernels: Kernels = OUR_KERNELS

    @property
    def peak_flops(self) -> float:
        # Plain float32 runs outside the tensor cores, at about a sixteenth of the 16-bit rate.
        return self.hardware.tflops * 1e12 / (1 if self.dtype_bytes == 2 else 16)

    @property
    def attention_flops(self) -> float:
        if self.kernels.attention_share is None:
            return self.peak_flops * self.constants.attention_efficiency
        return min(self.peak_flops * self.kernels.attention_share, self.kernels.most_attention_flops)

    def stream(self, size_bytes: Numbers) -> Numbers:
        return size_bytes / (self.hardware.memory_gb_per_s * 1e9 * self.constants.memory_efficiency)

    def matmul(self, rows: Numbers, weights: float) -> Numbers:
        compute = 2 * rows * weights / (self.peak_flops * self.constants.matmul_efficiency)
        return np.maximum(compute, self.stream(weights * self.dtype_bytes))

    def _other_kernels(self, work: Work, rows: Numbers) -> Numbers:
        return self.stream(rows * work.row_bytes) + work.kernels * self.constants.kernel_seconds

    def _eager(self, work: Work, matmuls: Callable[[Numbers], Numbers]) -> Curve:
        """Outside a CUDA graph, a small pass is limited by how fast the host launches kernels."""
        launching = work.kernels * self.kernels.launch_seconds
        return _curve(lambda rows: np.maximum(launching, matmuls(rows) + self._other_kernels(work, rows)))

    def model_curves(self, shape: ModelShape, layout: Layout) -> Curves:
        for_vllm = dataclasses.replace(self, kernels=vllm.VllmKernels())
        curves = self._end_curves(shape, layout) | for_vllm._vllm_curves(shape, layout)
        for layer, suffix in shape.curve_suffixes.items():
            in_vllm = for_vllm._vllm_layer(layer, layout)
            own = self._layer_curves(shape, dense_part(layer), layout)
            own |= {
                "vllm_layer_decode": in_vllm,
                "vllm_layer_prefill": in_vllm,
                "vllm_attention_decode": own["attention_decode"],
            }
            if experts := routed_part(layer):
                own |= self._expert_curves(experts, are_trained=not shape.lora)
            curves |= {name + suffix: curve for name, curve in own.items()}
        return curves

    def _vllm_curves(self, shape: ModelShape, layout: Layout) -> Curves:
        """vLLM's curves for the work outside the layers."""
        launching = self.kernels.launch_seconds * sum(
            count * self.kernels.layer(layer, "decode", layout, self.dtype_bytes).kernels
            for layer, count in shape.distinct_layers.items()
        )
        rows = [1, vllm.GRAPH_ROWS, vllm.GRAPH_ROWS + 1, MOST_ROWS]
        host = [
            vllm.HOST_STEP_SECONDS + count * vllm.HOST_ROW_SECONDS + launching * (count > vllm.GRAPH_ROWS)
            for count in rows
        ]
        host_rate = self.hardware.host_gb_per_s * 1e9
        return {
            "vllm_head_decode": self._end_curves(shape, layout)["head_decode"],
            "vllm_host": Curve([float(count) for count in rows], host),
            # On the device, whole tensors and vLLM's slices are filled with NaN, copied and checked.
            "vllm_update": _curve(
                lambda sent: vllm.UPDATE_PASSES * sent / host_rate + self.stream((layout.tp + 4) * sent)
            ),
            "vllm_sleep": Curve([1], [vllm.SLEEP_SECONDS]),
        }

    def _vllm_layer(self, layer: LayerSpec, layout: Layout) -> Curve:
        """vLLM's layer includes the rank's share of the experts, under even routing."""
        weights = count_elements(dense_part(layer).parameters(), layout)
        work = self.kernels.layer(layer, "decode", layout._replace(ep=layout.tp), self.dtype_bytes)
        experts = routed_part(layer)

        def seconds(rows: Numbers) -> Numbers:
            routed = self._expert_matmuls(experts, rows) / layout.tp if experts else 0.0
            return self.matmul(rows, weights) + routed + self._other_kernels(work, rows)

        return _curve(seconds)

    def _expert_matmuls(self, experts: Experts, tokens: Numbers) -> Numbers:
        hit = experts_hit(experts, tokens)
        return hit * self.matmul(tokens * experts.top / hit, experts.expert_elements)

    def _expert_curves(self, experts: Experts, *, are_trained: bool) -> Curves:
        matmuls = functools.partial(self._expert_matmuls, experts)
        elements = experts.count * experts.expert_elements

        def work(kind: PassKind) -> Work:
            return experts.work(kind, ONE_RANK, self.dtype_bytes)

        def backward(tokens: Numbers) -> Numbers:
            return matmuls(tokens) + are_trained * (
                matmuls(tokens) + self.stream(EXPERT_GRADIENT_BYTES * elements)
            )

        def decode(rows: Numbers) -> Numbers:
            # Without a grouped kernel, a graph runs every expert on every row.
            can_group = self.dtype_bytes == 2 and not is_before_hopper(self.hardware.name)
            multiplying = matmuls(rows) if can_group else self.matmul(rows, elements)
            return multiplying + self._other_kernels(work("decode"), rows)

        return {
            "experts_forward": self._eager(work("forward"), matmuls),
            "experts_backward": self._eager(work("backward"), backward),
            "experts_decode": _curve(decode),
        }

    def _layer_curves(self, shape: ModelShape, layer: LayerSpec, layout: Layout) -> Curves:
        parameters = layer.parameters()
        matmuls = functools.partial(self.matmul, weights=count_elements(parameters, layout))
        trained = count_elements(filter(shape.is_trained, parameters), layout)
        mixer = layer.mixer
        power = mixer.length_power
        # A decode step reads each cached token. It reads a state, and writes it again.
        cached_bytes = mixer.cache_width(layout) * self.dtype_bytes
        cached_bytes += 2 * mixer.state_bytes(layout, self.dtype_bytes)

        def work(kind: PassKind) -> Work:
            return self.kernels.layer(layer, kind, layout, self.dtype_bytes)

        def attention(length: Numbers) -> Numbers:
            return length**power / power * mixer.key_flops(layout) / self.attention_flops

        return {
            "layer_forward": self._eager(work("forward"), matmuls),
            # This computes the gradients of the inputs and trained weights, and adds to their float32 totals.
            "layer_backward": self._eager(
                work("backward"),
                lambda rows: matmuls(rows) + self.matmul(rows, trained) + self.stream(8 * trained),
            ),
            "attention_forward": _curve(attention, power),
            "attention_backward": _curve(lambda length: 2.5 * attention(length), power),
            "layer_decode": _curve(lambda rows: matmuls(rows) + self._other_kernels(work("decode"), rows)),
            "attention_decode": _curve(lambda tokens: self.stream(tokens * cached_bytes)),
        }

    def _end_curves(self, shape: ModelShape, layout: Layout) -> Curves:
        size = self.dtype_bytes
        one_kernel = self.constants.kernel_seconds
        kernels = self.kernels
        head = functools.partial(self.matmul, weights=logit_width(shape, layout) * shape.hidden)

        def decode_ends(rows: Numbers) -> Numbers:
            parts = np.maximum(1, rows / kernels.sampled_rows)
            sampling = self._other_kernels(kernels.head_decode(shape, layout, size), rows / parts)
            return parts * (head(rows / parts) + sampling) + kernels.step_seconds + rows * kernels.row_seconds

        return {
            "embed_forward": _curve(lambda rows: one_kernel + self.stream(rows * shape.hidden * 2 * size)),
            "embed_backward": _curve(lambda rows: one_kernel + self.stream(rows * shape.hidden * 12)),
            "head_forward": self._eager(kernels.head_forward(shape, layout, size), head),
            "head_backward": self._eager(
                kernels.head_backward(shape, layout, size),
                lambda rows: kernels.head_backward_matmuls * head(rows),
            ),
            "head_decode": _curve(decode_ends),
        }

    def classifier_curves(self, model: UnshardedModel) -> Curves:
        return {"classify": _curve(lambda tokens: self.matmul(tokens, model.parameters))}

    def device_curves(self, node_size: int) -> Curves:
        hardware = self.hardware
        constants = self.constants
        link = hardware.link_gb_per_s * 1e9 * constants.link_efficiency
        network = hardware.network_gb_per_s * 1e9 * constants.network_efficiency

        def wire(latency: float, rate: float) -> Curve:
            return _curve(lambda size_bytes: latency + size_bytes / rate)

        curves = {
            # Adam reads four float32 values and writes three; the norm and the copy back add ten bytes.
            "optimizer": _curve(lambda elements: self.stream(38 * elements)),
            "zero": _curve(self.stream),
            "copy": _curve(lambda size_bytes: self.stream(2 * size_bytes)),
            "host_copy": wire(constants.send_seconds, hardware.host_gb_per_s * 1e9),
            "send": wire(constants.send_seconds, link),
            "send_between_nodes": wire(2 * constants.send_seconds, network),
        }
        for ranks in divisors(node_size)[1:]:
            ring = link * ranks / (ranks - 1)
            curves[f"all_reduce/{ranks}"] = wire(constants.collective_seconds, ring / 2)
            curves[f"vllm_all_reduce/{ranks}"] = wire(vllm.ALL_REDUCE_SECONDS, ring / 2)
            for name in ("reduce_scatter", "all_gather"):
                curves[f"{name}/{ranks}"] = wire(constants.collective_seconds / 2, ring)
        return curves
