"""Which elements of its slices a rank keeps: all of them, or under ZeRO-3 its part of each bundle.

A bundle lays the slices of one layer, or of one table, end to end. The ranks that use these slices each keep
an equal part of it, so one collective gathers a layer or sums its gradients, with no copy.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import Parameter, overlap

ALIGNMENT = 64
"""A rank's part of a bundle has a multiple of this many elements, because kernels need aligned operands."""


class PlacedModel(Protocol):
    """A model that says which parameters each pipeline stage holds."""

    def stage_parameters(self, pp: int, stage: int) -> list[Parameter]: ...

    def is_trained(self, parameter: Parameter) -> bool: ...


@dataclass(frozen=True, eq=False)
class Bundle:
    name: str
    """The name with which its parameters' names begin, such as `layers.3` or `embedding`."""
    has_experts: bool
    is_trained: bool
    copies: int
    """The number of ranks that divide it."""
    part_elements: int
    offsets: dict[Parameter, int]

    @property
    def elements(self) -> int:
        return self.copies * self.part_elements

    def kept(self, parameter: Parameter, span: range, copy: int) -> range:
        """The elements of a flattened slice that lie in one part."""
        start = copy * self.part_elements - self.offsets[parameter]
        return overlap(range(start, start + self.part_elements), range(parameter.elements(span)))

    def parts(self, parameter: Parameter, span: range) -> dict[int, range]:
        """The elements of a flattened slice in each part that has any."""
        start = self.offsets[parameter]
        stop = start + parameter.elements(span)
        copies = range(start // self.part_elements, -(-stop // self.part_elements))
        return {copy: self.kept(parameter, span, copy) for copy in copies}


def copy_at(layout: Layout, rank: int, copies: int) -> int:
    """Which part a rank keeps of a bundle that so many ranks divide. It is also its index in their group."""
    return (rank - layout.first_rank) % layout.stage_size * copies // layout.stage_size


def bundle_of_each(bundles: list[Bundle]) -> dict[Parameter, Bundle]:
    return {parameter: bundle for bundle in bundles for parameter in bundle.offsets}


def stage_bundles(model: PlacedModel, layout: Layout, stage: int) -> list[Bundle]:
    """There are none without ZeRO-3. Buffers are in none either, because they are small and in float32."""
    members: dict[tuple[str, bool, bool], list[Parameter]] = {}
    for parameter in model.stage_parameters(layout.pp, stage):
        if layout.zero3 and not parameter.is_buffer:
            words = parameter.name.split(".")
            name = ".".join(words[:2]) if words[0] == "layers" else words[0]
            key = (name, parameter.axis == "ep", model.is_trained(parameter))
            members.setdefault(key, []).append(parameter)
    return [_bundle(*key, parameters, layout) for key, parameters in members.items()]


def _bundle(
    name: str, has_experts: bool, is_trained: bool, parameters: list[Parameter], layout: Layout
) -> Bundle:
    # This order joins the weights, biases or adapters that a matmul fuses, and keeps the matrices aligned.
    parameters = sorted(parameters, key=lambda each: (len(each.shape) == 1, each.name.rpartition(".")[2]))
    # Every tp rank takes the first rank's sizes, so that they all keep the same elements of a norm.
    edges = [0, *itertools.accumulate(each.elements(each.span(layout)) for each in parameters)]
    copies = layout.stage_size // (layout.ep if has_experts else layout.tp)
    part_elements = -(-edges[-1] // (copies * ALIGNMENT)) * ALIGNMENT
    return Bundle(name, has_experts, is_trained, copies, part_elements, dict(zip(parameters, edges)))


def _row_elements(parameter: Parameter, span: range) -> int:
    """A slice is seen as a matrix whose rows begin at the split dimension, so it often has only one."""
    return len(span) * math.prod(parameter.shape[parameter.dim + 1 :])


def elements_within(parameter: Parameter, span: range, elements: range, inner: range) -> range:
    """Those elements of a flattened span that lie in an inner span, as indices into the flattened latter."""
    skipped = _row_elements(parameter, range(span.start, inner.start))
    width = _row_elements(parameter, inner)

    def count_before(element: int) -> int:
        row, column = divmod(element, _row_elements(parameter, span))
        return row * width + min(max(0, column - skipped), width)

    return range(count_before(elements.start), count_before(elements.stop))


class Part(NamedTuple):
    """Consecutive elements of a flattened slice, and a flat tensor with a value for each."""

    parameter: Parameter
    span: range
    elements: range
    values: Tensor

    def load(self, read: Callable[[Parameter, range], Tensor]) -> None:
        for piece in self.parameter.pieces(self.span):
            if wanted := elements_within(self.parameter, self.span, self.elements, piece):
                stored = read(self.parameter, piece).flatten()[wanted.start : wanted.stop]
                start = self.parameter.elements(range(self.span.start, piece.start)) + wanted.start
                self.values.narrow(0, start - self.elements.start, len(wanted)).copy_(stored)

    def views(self, inner: range, elements: range) -> Iterator[Tensor]:
        """Elements of a flattened inner span: the end of a row, then whole rows, then the start of a row."""
        skipped = _row_elements(self.parameter, range(self.span.start, inner.start))
        stride = _row_elements(self.parameter, self.span)
        width = _row_elements(self.parameter, inner)
        while elements:
            row, column = divmod(elements.start, width)
            first = row * stride + skipped + column - self.elements.start
            if column == 0 and len(elements) >= 2 * width:
                view = self.values[first:].as_strided((len(elements) // width, width), (stride, 1))
            else:
                view = self.values.narrow(0, first, min(width - column, len(elements)))
            yield view
            elements = elements[view.numel() :]
