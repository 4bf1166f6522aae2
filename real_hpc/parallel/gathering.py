"""ZeRO-3 (Rajbhandari et al., 2020): a stage's weights and gradients are whole only while they are in use.

A stage is a row of sections: its embedding, each layer, and its head. While one section computes, the next
one's weights are gathered, and the previous one's gradients are summed into the parts that the ranks keep.

The sections take turns in one workspace, since allocating each anew would fragment the memory. A parameter
is a fixed view of that workspace, so what autograd has saved is valid again once its section is gathered.
"""

import itertools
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
    """A bundle's weights or its gradients: the part that this rank keeps, and the place of the whole."""

    def __init__(self, bundle: Bundle, kept: Tensor, whole: Tensor, group: dist.ProcessGroup) -> None:
        self._bundle = bundle
        self._kept = kept
        self._whole = whole
        self._group = group
        self._own = whole.narrow(0, group.rank() * len(kept), len(kept))
        self._transfer: Any = None

    def view(self, first: Parameter, shape: torch.Size) -> Tensor:
        return self._whole.narrow(0, self._bundle.offsets[first], shape.numel()).view(shape).data

    def part(self, parameter: Parameter, span: range) -> Part:
        copy = self._group.rank()
        elements = self._bundle.kept(parameter, span, copy)
        start = self._bundle.offsets[parameter] + elements.start - copy * len(self._kept)
        return Part(parameter, span, elements, self._kept[start : start + len(elements)])

    def start_gathering(self) -> None:
        self._transfer = all_gather(self._whole, self._kept, self._group, async_op=True)

    def start_at_zero(self) -> None:
        self._whole.zero_()

    def start_summing(self) -> None:
        self._transfer = reduce_scatter(self._own, self._whole, self._group, async_op=True)

    def keep_sum(self) -> None:
        self.wait()
        self._kept.add_(self._own)

    def wait(self) -> None:
        """On a GPU, only the stream waits."""
        if self._transfer is not None:
            self._transfer.wait()
            self._transfer = None


def _workspace_offsets(sections: list[list[Bundle]]) -> dict[Bundle, int]:
    """Neighbours lie at opposite ends. A tied embedding is in two sections, so it has a place of its own."""
    offsets = {bundle: 0 for bundle in sections[0] if len(sections) > 1 and bundle in sections[-1]}
    tied_elements = sum(bundle.elements for bundle in offsets)
    others = [[bundle for bundle in section if bundle not in offsets] for section in sections]
    sizes = [sum(bundle.elements for bundle in section) for section in others]
    room = max(map(sum, itertools.pairwise([0, *sizes])))
    for position, (section, size) in enumerate(zip(others, sizes)):
        offset = tied_elements + (room - size if position % 2 else 0)
        for bundle in section:
            offsets[bundle] = offset
            offset += bundle.elements
    return offsets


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
        self._bundles = bundles
        self._bundle_of = bundle_of_each(bundles)
        self._groups = groups
        self._device = device
        self._positions = {section: position for position, section in enumerate(sections)}
        # A rank that alone holds its experts computes with what it keeps.
        divided = [bundle for bundle in bundles if bundle.copies > 1]
        self._sections = [[each for each in divided if each.name in names] for names in sections.values()]
        self._is_idle = not divided
        self._tensors: dict[Parameter, Any] = {}
        self._weights: dict[Bundle, _Buffer] = {}
        self._gradients: dict[Bundle, _Buffer] = {}
        self._weight_workspace = Releasable([])
        self._gradient_workspace = Releasable([])
        self._position = 0
        self._gathered: list[Bundle] = []
        self._filling: list[Bundle] = []
        self._summing: list[Bundle] = []

    def _allocate(
        self, bundles: list[Bundle], dtype: torch.dtype
    ) -> tuple[dict[Bundle, _Buffer], Tensor, Releasable]:
        """Each bundle's buffer, the tensor of all kept parts, and the workspace."""
        sizes = [bundle.part_elements for bundle in bundles]
        kept = torch.zeros(sum(sizes), device=self._device, dtype=dtype)
        offsets = _workspace_offsets([[each for each in own if each in bundles] for own in self._sections])
        workspace = kept.new_empty(max((at + bundle.elements for bundle, at in offsets.items()), default=0))
        buffers = {}
        for bundle, part in zip(bundles, kept.split(sizes)):
            whole = workspace.narrow(0, offsets[bundle], bundle.elements) if bundle in offsets else part
            group = self._groups.expert_copies if bundle.has_experts else self._groups.copies
            buffers[bundle] = _Buffer(bundle, part, whole, group)
        return buffers, kept, Releasable([workspace])

    def allocate_weights(
        self, shapes: dict[Parameter, torch.Size], dtype: torch.dtype
    ) -> dict[Parameter, nn.Parameter]:
        """The stage's tensors. Each is keyed by the first of the parameters that it stores."""
        self._weights, _, self._weight_workspace = self._allocate(self._bundles, dtype)
        for bundle, buffer in self._weights.items():
            end = 0
            for first in (each for each in bundle.offsets if each in shapes):
                assert bundle.offsets[first] == end, f"{first.name} lies between parameters that are fused"
                end += shapes[first].numel()
                self._tensors[first] = nn.Parameter(buffer.view(first, shapes[first]), bundle.is_trained)
        self._weight_workspace.release()
        return self._tensors

    def allocate_gradients(self) -> Tensor:
        """Returns the gradients that this rank keeps."""
        trained = [bundle for bundle in self._bundles if bundle.is_trained]
        self._gradients, kept, self._gradient_workspace = self._allocate(trained, torch.float32)
        for first, tensor in self._tensors.items():
            if tensor.requires_grad:
                tensor.main_grad = self._gradients[self._bundle_of[first]].view(first, tensor.shape)
                tensor.register_post_accumulate_grad_hook(_add_to_total)
        self._gradient_workspace.release()
        return kept

    def divides(self, parameter: Parameter) -> bool:
        return parameter in self._bundle_of

    def weight_part(self, parameter: Parameter, span: range) -> Part:
        return self._weights[self._bundle_of[parameter]].part(parameter, span)

    def gradient_part(self, parameter: Parameter, span: range) -> Part:
        return self._gradients[self._bundle_of[parameter]].part(parameter, span)

    def enter(self, section: str, *, backward_follows: bool = False) -> None:
        """Call this before a section's forward pass. With `backward_follows`, `leave` is not needed."""
        if self._is_idle:
            return
        self._weight_workspace.restore()
        if torch.is_grad_enabled():
            self._gradient_workspace.restore()
        self._move_to(self._positions[section], backward=backward_follows and torch.is_grad_enabled())

    def leave(self, section: str, output: Tensor) -> None:
        """Autograd runs a graph's operations in the reverse of their order, so it enters at the output."""
        if not self._is_idle and output.requires_grad:
            position = self._positions[section]
            output.register_hook(lambda _: self._move_to(position, backward=True))

    def finish(self) -> None:
        """Call this after the last micro-batch. It completes the kept gradients, and frees the workspaces."""
        self._gather([])
        self._fill([])
        self._keep_sums()
        self._weight_workspace.release()
        self._gradient_workspace.release()

    def _move_to(self, position: int, *, backward: bool) -> None:
        positions = range(len(self._sections))
        step = -1 if backward else 1
        ahead = position + step
        if ahead not in positions and (backward or torch.is_grad_enabled()):
            ahead = position - step  # At either end of the stage, training turns round.
        needed = self._sections[position]
        self._gather(needed + (self._sections[ahead] if ahead in positions else []))
        if abs(position - self._position) > 1:
            self._fill([])  # Only neighbours are sure not to overlap, so this sum must end first.
        self._fill([bundle for bundle in needed if backward and bundle.is_trained])
        self._position = position
        for bundle in needed:
            self._weights[bundle].wait()

    def _gather(self, bundles: list[Bundle]) -> None:
        for bundle in self._gathered:
            if bundle not in bundles:
                self._weights[bundle].wait()
        for bundle in bundles:
            if bundle not in self._gathered:
                self._weights[bundle].start_gathering()
        self._gathered = bundles

    def _fill(self, bundles: list[Bundle]) -> None:
        """Starts to sum the gradients that were being filled, and makes room for those of these bundles."""
        self._keep_sums()
        self._summing = [bundle for bundle in self._filling if bundle not in bundles]
        for bundle in self._summing:
            self._gradients[bundle].start_summing()
        for bundle in bundles:
            if bundle not in self._filling:
                self._gradients[bundle].start_at_zero()
        self._filling = bundles

    def _keep_sums(self) -> None:
        for bundle in self._summing:
            self._gradients[bundle].keep_sum()
        self._summing = []
