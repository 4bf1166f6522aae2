"""A profile from a data sheet: a roofline with a few constants fitted to other engines' published runs.

`python -m benchmarks.calibrate` fits them; docs/planning.md gives the sources and the errors.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from real_hpc.config import HardwareConfig
from real_hpc.estimate.profile import Curve, Curves, Numbers, Profile
from real_hpc.plans.workload import Workload, divisors
from real_hpc.shapes import ExternalModel, ModelShape
from real_hpc.sharding import count_elements, layer_parameters

KERNELS_PER_LAYER = 12
SIZES = 2.0 ** np.arange(41)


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


@dataclass(frozen=True)
class HostOverhead:
    """What an engine's host code adds to each decode step."""

    step_seconds: float = 0.0
    row_seconds: float = 0.0


CONSTANTS = Constants()
ENGINES = {"vLLM": HostOverhead(1.82e-3, 7.9e-5), "TensorRT-LLM": HostOverhead(2.19e-4, 5.07e-6)}
# Ours replays a captured step with no host work for each row, which is closer to TensorRT-LLM.
OUR_OVERHEAD = ENGINES["TensorRT-LLM"]


def _curve(seconds: Callable[[Numbers], Numbers], power: int = 1) -> Curve:
    return Curve(SIZES.tolist(), seconds(SIZES).tolist(), power)


@dataclass(frozen=True)
class Roofline:
    hardware: HardwareConfig
    dtype_bytes: int = 2
    constants: Constants = CONSTANTS
    overhead: HostOverhead = OUR_OVERHEAD

    @property
    def peak_flops(self) -> float:
        # Plain float32 runs outside the tensor cores, at about a sixteenth of the 16-bit rate.
        return self.hardware.tflops * 1e12 / (1 if self.dtype_bytes == 2 else 16)

    def stream(self, size_bytes: Numbers) -> Numbers:
        return size_bytes / (self.hardware.memory_gb_per_s * 1e9 * self.constants.memory_efficiency)

    def matmul(self, rows: Numbers, weights: float) -> Numbers:
        compute = 2 * rows * weights / (self.peak_flops * self.constants.matmul_efficiency)
        return np.maximum(compute, self.stream(weights * self.dtype_bytes))

    def model_curves(self, shape: ModelShape, tp: int) -> Curves:
        size, kernel = self.dtype_bytes, self.constants.kernel_seconds
        weights = count_elements(layer_parameters(shape, 0), tp)
        queries, keys = shape.heads * shape.head_dim / tp, shape.kv_heads * shape.head_dim / tp
        vocab = shape.vocab / tp if shape.head == "lm" else 1
        # Norms, residuals, rotary and the activation, each read and written once.
        elementwise_bytes = (10 * shape.hidden / tp + 2 * (queries + keys) + 3 * shape.ffn / tp) * size

        def layer(rows: Numbers) -> Numbers:
            return (
                self.matmul(rows, weights)
                + self.stream(rows * elementwise_bytes)
                + KERNELS_PER_LAYER * kernel
            )

        def attention(length: Numbers) -> Numbers:
            return 2 * length**2 * queries / (self.peak_flops * self.constants.attention_efficiency)

        def head(rows: Numbers) -> Numbers:
            return self.matmul(rows, vocab * shape.hidden) + self.stream(rows * vocab * 16) + 4 * kernel

        def decode_ends(rows: Numbers) -> Numbers:
            return head(rows) + self.overhead.step_seconds + rows * self.overhead.row_seconds

        return {
            "layer_forward": _curve(layer),
            # Two matmuls for each forward one, and a pass over the float32 gradient total.
            "layer_backward": _curve(lambda rows: 2 * layer(rows) + self.stream(8 * weights)),
            "attention_forward": _curve(attention, power=2),
            "attention_backward": _curve(lambda length: 2.5 * attention(length), power=2),
            "layer_decode": _curve(layer),
            "attention_decode": _curve(lambda tokens: self.stream(tokens * 2 * keys * size)),
            "embed_forward": _curve(lambda rows: kernel + self.stream(rows * shape.hidden * 2 * size)),
            "embed_backward": _curve(lambda rows: kernel + self.stream(rows * shape.hidden * 12)),
            "head_forward": _curve(head),
            "head_backward": _curve(lambda rows: 2 * head(rows)),
            "head_decode": _curve(decode_ends),
        }

    def external_curves(self, model: ExternalModel) -> Curves:
        return {"classify": _curve(lambda tokens: self.matmul(tokens, model.parameters))}

    def device_curves(self, node_size: int) -> Curves:
        hardware, constants = self.hardware, self.constants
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
            for name in ("reduce_scatter", "all_gather"):
                curves[f"{name}/{ranks}"] = wire(constants.collective_seconds / 2, ring)
        return curves


def analytic_profile(workload: Workload, hardware: HardwareConfig, device_memory_bytes: int) -> Profile:
    roofline = Roofline(hardware, workload.dtype_bytes)
    models = {
        (name, tp): roofline.model_curves(shape, tp)
        if isinstance(shape, ModelShape)
        else roofline.external_curves(shape)
        for name, shape in workload.shapes.items()
        for tp in workload.tensor_degrees(name)
    }
    return Profile(
        "analytic",
        hardware.name,
        device_memory_bytes,
        True,
        roofline.device_curves(workload.node_size),
        models,
    )
