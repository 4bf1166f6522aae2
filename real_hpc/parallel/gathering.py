"""ZeRO-3 (Rajbhandari et al., 2020): a stage's weights and gradients are whole only while they are in use.

A stage is a row of sections: its embedding, each layer, and its head. While one section computes, the next
one's weights are gathered, and the previous one's gradients are summed into the parts that the ranks keep.
The parameters are views of buffers whose storage is freed and restored, so what autograd saves stays valid.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from real_hpc.backend.collectives import all_gather, reduce_scatter
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.offload import Releasable
from real_hpc.parallel.parts import Bundle, Part, bundle_of_each
from real_hpc.parallel.placement import Parameter


class _Buffer:
    """A bundle's weights or its gradients: the part that this rank keeps, and the whole when it is needed."""

    def __init__(self, bundle: Bundle, kept: Tensor, group: dist.ProcessGroup) -> None:
        self.bundle = bundle
        self.kept = kept
        self.group = group
        # A rank that alone holds its experts computes with what it keeps.
        self.whole = kept if group.size() == 1 else kept.new_empty(group.size() * len(kept))
        self._memory = Releasable([] if group.size() == 1 else [self.whole])
        self._own = self.whole.narrow(0, group.rank() * len(kept), len(kept))
        self._transfer: Any = None

    def view(self, first: Parameter, shape: torch.Size) -> Tensor:
        return self.whole.narrow(0, self.bundle.offsets[first], shape.numel()).view(shape).data

    def part(self, parameter: Parameter, span: range) -> Part:
        elements = self.bundle.kept(parameter, span, self.group.rank())
        start = self.bundle.offsets[parameter] + elements.start - self.group.rank() * len(self.kept)
        values = self.kept[start : start + len(elements)]
        return Part(parameter, span, elements, values)

    def start_gathering(self) -> None:
        self._memory.restore()
        self._transfer = all_gather(self.whole, self.kept, self.group, async_op=True)

    def start_at_zero(self) -> None:
        self._memory.restore()
        self.whole.zero_()

    def start_summing(self) -> None:
        self._transfer = reduce_scatter(self._own, self.whole, self.group, async_op=True)

    def keep_sum(self) -> None:
        self.wait()
        self.kept.add_(self._own)
        self.release()

    def wait(self) -> None:
        """On a GPU, only the stream waits."""
        if self._transfer is not None:
            self._transfer.wait()
            self._transfer = None

    def release(self) -> None:
        self.wait()
        self._memory.release()


def _add_to_total(parameter: Any) -> None:
    """A matmul adds its weight's gradient to `main_grad` itself, and autograd gives us all others."""
    if parameter.grad is not None:
        parameter.main_grad.add_(parameter.grad)
        parameter.grad = None


class Gatherer:
    """All ranks that divide a bundle must enter the same sections in the same order.

    Without bundles there is nothing to gather, and entering a section does nothing.
    """

    def __init__(
        self,
        bundles: list[Bundle],
        sections: dict[str, list[str]],
        groups: ProcessGroups,
        device: torch.device,
    ) -> None:
        """`sections` has the names of each section's bundles, in the order of the forward pass."""
        self._groups = groups
        self._device = device
        self._positions = {section: position for position, section in enumerate(sections)}
        divided = [bundle for bundle in bundles if bundle.copies > 1]
        self._sections = [[each for each in divided if each.name in names] for names in sections.values()]
        self._is_idle = not divided
        self._bundles = bundles
        self._bundle_of = bundle_of_each(bundles)
        self._weights: dict[Bundle, _Buffer] = {}
        self._gradients: dict[Bundle, _Buffer] = {}
        self._tensors: dict[Parameter, Any] = {}
        self._gathered: list[Bundle] = []
        self._filling: list[Bundle] = []
        self._summing: list[Bundle] = []

    def _new_kept(self, bundles: list[Bundle], dtype: torch.dtype) -> Tensor:
        return torch.zeros(sum(bundle.part_elements for bundle in bundles), device=self._device, dtype=dtype)

    def _new_buffers(self, bundles: list[Bundle], kept: Tensor) -> Iterator[_Buffer]:
        """Each is whole until the next is made, because a view cannot be taken of freed memory."""
        for bundle, part in zip(bundles, kept.split([bundle.part_elements for bundle in bundles])):
            group = self._groups.expert_copies if bundle.has_experts else self._groups.copies
            buffer = _Buffer(bundle, part, group)
            yield buffer
            buffer.release()

    def allocate_weights(
        self, shapes: dict[Parameter, torch.Size], dtype: torch.dtype
    ) -> dict[Parameter, nn.Parameter]:
        """The stage's tensors. Each is keyed by the first of the parameters that it stores."""
        for buffer in self._new_buffers(self._bundles, self._new_kept(self._bundles, dtype)):
            bundle = buffer.bundle
            self._weights[bundle] = buffer
            end = 0
            for first in filter(shapes.__contains__, bundle.offsets):
                assert bundle.offsets[first] == end, f"{first.name} lies between parameters that are fused"
                end += shapes[first].numel()
                self._tensors[first] = nn.Parameter(buffer.view(first, shapes[first]), bundle.is_trained)
        return self._tensors

    def allocate_gradients(self) -> Tensor:
        """Returns the buffer of the gradients that this rank keeps."""
        trained = [bundle for bundle in self._bundles if bundle.is_trained]
        kept = self._new_kept(trained, torch.float32)
        for buffer in self._new_buffers(trained, kept):
            self._gradients[buffer.bundle] = buffer
            for first in filter(self._tensors.__contains__, buffer.bundle.offsets):
                tensor = self._tensors[first]
                tensor.main_grad = buffer.view(first, tensor.shape)
                tensor.register_post_accumulate_grad_hook(_add_to_total)
        return kept

    def divides(self, parameter: Parameter) -> bool:
        return parameter in self._bundle_of

    def weight_part(self, parameter: Parameter, span: range) -> Part:
        return self._weights[self._bundle_of[parameter]].part(parameter, span)

    def gradient_part(self, parameter: Parameter, span: range) -> Part:
        return self._gradients[self._bundle_of[parameter]].part(parameter, span)

    def enter(self, section: str, *, backward_follows: bool = False) -> None:
        """Call this before a section's forward pass. With `backward_follows`, `leave` is not needed."""
        if not self._is_idle:
            self._move_to(self._positions[section], backward=backward_follows and torch.is_grad_enabled())

    def leave(self, section: str, output: Tensor) -> None:
        """Autograd runs a graph's operations in the reverse of their order, so it enters at the output."""
        if not self._is_idle and output.requires_grad:
            position = self._positions[section]
            output.register_hook(lambda _: self._move_to(position, backward=True))

    def finish(self) -> None:
        """Call this after the last micro-batch. It completes the kept gradients, and frees all else."""
        self._hold([], [], [])
        self._hold([], [], [])  # This keeps the sums that the first call has started.

    def _move_to(self, position: int, *, backward: bool) -> None:
        step = -1 if backward else 1
        ahead = position + step
        if ahead not in range(len(self._sections)) and (backward or torch.is_grad_enabled()):
            ahead = position - step  # At either end of the stage, training turns round.
        needed = self._sections[position]
        coming = self._sections[ahead] if ahead in range(len(self._sections)) else []
        self._hold(needed, coming, [bundle for bundle in needed if backward and bundle.is_trained])

    def _hold(self, needed: list[Bundle], coming: list[Bundle], filling: list[Bundle]) -> None:
        """Memory is freed before any is taken, so at most two sections' weights and gradients are whole."""
        gathered = needed + [bundle for bundle in coming if bundle not in needed]
        for bundle in self._summing:
            self._gradients[bundle].keep_sum()
        for bundle in self._gathered:
            if bundle not in gathered:
                self._weights[bundle].release()
        for bundle in gathered:
            if bundle not in self._gathered:
                self._weights[bundle].start_gathering()
        self._summing = [bundle for bundle in self._filling if bundle not in filling]
        for bundle in self._summing:
            self._gradients[bundle].start_summing()
        for bundle in filling:
            if bundle not in self._filling:
                self._gradients[bundle].start_at_zero()
        for bundle in needed:
            self._weights[bundle].wait()
        self._gathered = gathered
        self._filling = filling
