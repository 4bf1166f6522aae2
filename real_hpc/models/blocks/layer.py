"""A layer's spec: a mixer and an MLP, the norms around them, and any LoRA adapters on their projections."""

import functools
from dataclasses import dataclass

import numpy as np

from real_hpc.models.blocks.attention import Attention
from real_hpc.models.blocks.block import Block, Load, Matmul, Memory, Numbers, PassKind, ProfileKey, Work
from real_hpc.models.blocks.delta_net import DeltaNet
from real_hpc.models.blocks.experts import Experts
from real_hpc.models.blocks.mixer import Mixer
from real_hpc.models.blocks.mlp import Mlp
from real_hpc.models.blocks.norm import Norm
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import Parameter

FORWARD_HIDDEN = 3
"""The hidden states that are alive at once: the layer's input, the residual and a norm's output."""
BRANCHES = 2
"""The mixer and the MLP each read the residual, and add their output to it."""


@dataclass(frozen=True)
class Lora:
    rank: int
    scale: float
    targets: tuple[tuple[str, ...], ...]
    """The adapted projections. Projections that Transformers stores in one tensor share their A matrix."""

    def targets_in(self, matmul: Matmul) -> list[tuple[str, ...]]:
        return [names for names in self.targets if any(each.name in names for each in matmul)]


@dataclass(frozen=True)
class LayerSpec(Block):
    mixer_norm: Norm | None
    mixer: Mixer
    mlp_norm: Norm | None
    mlp: Mlp | Experts
    lora: Lora | None = None
    post_norm: Norm | None = None
    """Each branch has one of these on its output, before the residual sum."""
    branch_scale: float = 1.0
    """A factor on each branch's output."""

    @property
    def attention(self) -> Attention:
        """The mixer, for code that serves only models whose layers all attend."""
        assert isinstance(self.mixer, Attention)
        return self.mixer

    @property
    def _norms(self) -> dict[str, Norm]:
        norms = {
            "attention_norm": self.mixer_norm,
            "mlp_norm": self.mlp_norm,
            "attention_post_norm": self.post_norm,
            "mlp_post_norm": self.post_norm,
        }
        return {name: norm for name, norm in norms.items() if norm}

    @property
    def _blocks(self) -> tuple[Block, ...]:
        return *self._norms.values(), self.mixer, self.mlp

    @functools.cached_property
    def matmuls(self) -> dict[str, Matmul]:
        return self.mixer.matmuls | self.mlp.matmuls

    def parameters(self) -> list[Parameter]:
        """Checkpoints store each parameter under its name here, prefixed with the layer's number."""
        norms = [parameter for name, norm in self._norms.items() for parameter in norm.parameters_of(name)]
        return norms + self.mixer.parameters() + self.mlp.parameters() + self._adapter_parameters()

    @property
    def _lora_targets(self) -> list[tuple[str, ...]]:
        """The model's targets that this layer has."""
        own = {each.name for matmul in self.matmuls.values() for each in matmul}
        return [names for names in self.lora.targets if names[0] in own] if self.lora else []

    def _adapter_parameters(self) -> list[Parameter]:
        """A weight's update is B @ A. The factor with the weight's split dimension is split the same way."""
        if self.lora is None:
            return []
        projections = {each.name: each for matmul in self.matmuls.values() for each in matmul}
        parameters = []
        for names in self._lora_targets:
            first = projections[names[0]]
            a_sharding = None if first.splits_outputs else first.sharding
            parameters.append(Parameter(f"{first.name}.lora_a", (self.lora.rank, first.inputs), a_sharding))
            for each in (projections[name] for name in names):
                b_sharding = each.sharding if each.splits_outputs else None
                parameters.append(
                    Parameter(f"{each.name}.lora_b", (each.outputs, self.lora.rank), b_sharding)
                )
        return parameters

    def work(self, kind: PassKind, layout: Layout, value_bytes: int) -> Work:
        parts = [block.work(kind, layout, value_bytes) for block in self._blocks]
        parts += [self._residual_work(kind, layout, value_bytes)] * BRANCHES
        # LoRA's thin matmuls are limited by memory: A reads a layer's input, and B adds to its output.
        # Their bytes are worked out from the code, and no benchmark checks them.
        for parameter in self._adapter_parameters() * (2 if kind == "backward" else 1):
            outputs, inputs = parameter.shape_of(parameter.span(layout))
            parts.append(Work(1, (inputs if parameter.name.endswith("a") else 2 * outputs) * value_bytes))
        return Work(sum(part.kernels for part in parts), sum(part.row_bytes for part in parts))

    def _residual_work(self, kind: PassKind, layout: Layout, value_bytes: int) -> Work:
        row_bytes = self.mixer.hidden * value_bytes
        if kind == "vllm_decode":  # vLLM's compiler fuses the sum with a norm
            return Work(0, 2 * row_bytes)
        return Work(1, 3 * row_bytes if kind == "decode" else 3 * row_bytes / layout.tp)

    def memory(self, load: Load) -> Memory:
        mixer = self.mixer.memory(load)
        mlp = self.mlp.memory(load)
        norms = [norm.memory(load) for norm in self._norms.values()]
        parts = (*norms, mixer, mlp)
        hidden_state = load.tokens * self.mixer.hidden * load.value_bytes
        residuals = BRANCHES * hidden_state / load.layout.tp
        # Megatron makes a placeholder for the gradient of a weight whose outputs are split.
        placeholder = load.value_bytes * max(
            width * matmul[0].inputs for matmul, width in self._split_outputs(load.layout).items()
        )
        # By the time of the mixer's backward pass, what the MLP saved is gone.
        backward = [placeholder, mlp.backward, mixer.backward - mlp.saved, *(norm.backward for norm in norms)]
        forward = functools.reduce(np.maximum, (part.forward for part in parts))
        return Memory(
            forward=FORWARD_HIDDEN * hidden_state + forward,
            saved=residuals + sum(part.saved for part in parts) + self._saved_by_adapters(load),
            backward=functools.reduce(np.maximum, backward),
        )

    def _split_outputs(self, layout: Layout) -> dict[Matmul, int]:
        """One rank's outputs of each matmul whose outputs are split."""
        return {
            matmul: sum(each.outputs_per_rank(layout) for each in matmul)
            for matmul in self.matmuls.values()
            if matmul[0].splits_outputs
        }

    def _saved_by_adapters(self, load: Load) -> Numbers:
        """Adapters save each A's output, and each fused matmul's B matrices as one block matrix."""
        lora = self.lora
        if lora is None:
            return 0
        widths = self._split_outputs(load.layout)
        blocks = sum(len(lora.targets_in(matmul)) * width for matmul, width in widths.items())
        return lora.rank * (load.tokens * len(self._lora_targets) + blocks) * load.value_bytes

    def profile_key(self, layout: Layout) -> ProfileKey:
        key: ProfileKey = {}
        for block in self._blocks:
            key |= block.profile_key(layout)
        if self.post_norm:
            key["norms"] = "around" if self.mixer_norm else "after"
        if self.lora:
            key["lora"] = {"rank": self.lora.rank, "targets": self.lora.targets}
        return key

    @staticmethod
    def from_profile_key(key: ProfileKey) -> "LayerSpec":
        """A whole layer that takes as long as one rank's share of the layer with this key."""
        norm = Norm.from_profile_key(key)
        lora = None
        if stored := key.get("lora"):
            lora = Lora(stored["rank"], 1.0, tuple(map(tuple, stored["targets"])))
        before = None if key.get("norms") == "after" else norm
        after = norm if "norms" in key else None
        mixer = (DeltaNet if "delta_net" in key else Attention).from_profile_key(key)
        mlp = Experts.from_profile_key(key) if "experts" in key else Mlp.from_profile_key(key)
        return LayerSpec(before, mixer, before, mlp, lora, after)
