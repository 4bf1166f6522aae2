"""A replica's rows in one pass through a model."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from real_hpc.backend.device import upload
from real_hpc.backend.traits import TRAITS
from real_hpc.core.errors import UserError
from real_hpc.core.interface import Batch
from real_hpc.models.spec import ModelShape
from real_hpc.models.stage import Stage
from real_hpc.training.assignment import RowSize
from real_hpc.training.packing import packed_lengths
from real_hpc.training.routes import RowRoutes


@dataclass
class Rows:
    """There may be no rows. The first three tensors stay on the host, where they are packed."""

    prompt: Tensor
    response: Tensor
    """[rows, responses, tokens]"""
    group: Tensor
    """[rows]: the same number for rows with one prompt."""
    data: Batch = field(default_factory=dict)
    """The tensors that the loss reads."""
    may_skip: bool = False
    """Whether a row whose responses are all empty needs no pass."""
    routes: list[RowRoutes] | None = None
    """For each row, the experts that this rank's layers replay."""

    @staticmethod
    def of_groups(
        prompt: Tensor,
        response: Tensor,
        data: Batch | None = None,
        first: int = 0,
        skip: Tensor | None = None,
        routes: list[RowRoutes] | None = None,
    ) -> "Rows":
        """One row per prompt. `first` is the first prompt's index in the whole batch."""
        if skip is not None:
            response = response.cpu().masked_fill(skip.cpu()[..., None], -1)
        group = torch.arange(first, first + len(prompt))
        return Rows(prompt.cpu(), response.cpu(), group, data or {}, may_skip=skip is not None, routes=routes)

    @property
    def needed(self) -> list[int]:
        if not self.may_skip:
            return list(range(len(self.prompt)))
        return (self.response[:, :, 0] >= 0).any(1).nonzero().flatten().tolist()

    def with_zeros_for_skipped(self, values: Tensor) -> Tensor:
        """Takes a value for each needed row, and returns one for each row."""
        if len(values) == len(self.prompt):
            return values
        index = upload(torch.tensor(self.needed, dtype=torch.long), values.device)
        return values.new_zeros(len(self.prompt), *values.shape[1:]).index_copy_(0, index, values)

    def select(self, rows: list[int]) -> "Rows":
        if rows == list(range(len(self.prompt))):
            return self
        index = torch.tensor(rows, dtype=torch.long)
        devices = {value.device for value in self.data.values()}
        on_devices = {device: upload(index, device) for device in devices}
        data = {key: value[on_devices[value.device]] for key, value in self.data.items()}
        routes = self.routes and [self.routes[row] for row in rows]
        return Rows(self.prompt[index], self.response[index], self.group[index], data, self.may_skip, routes)

    def split_groups(self) -> "Rows":
        """One row per response."""
        count = self.response.shape[1]

        def per_response(key: str, value: Tensor) -> Tensor:
            if value.dim() < 2 or value.shape[1] not in (1, count):
                raise UserError(
                    f"with splits_groups=True, the loss's data[{key!r}] must have the shape [prompts, "
                    f"{count} or 1, ...], not {list(value.shape)}"
                )
            return value.expand(-1, count, *value.shape[2:]).flatten(0, 1).unsqueeze(1)

        prompt = self.prompt.repeat_interleave(count, 0)
        group = self.group.repeat_interleave(count, 0)
        data = {key: per_response(key, value) for key, value in self.data.items()}
        routes = self.routes and [each for row in self.routes for each in row.split()]
        return Rows(prompt, self.response.flatten(0, 1).unsqueeze(1), group, data, self.may_skip, routes)

    def lengths(self, shape: ModelShape) -> Tensor:
        """A table with each row's group, its prompt's length, and each response's packed length."""
        prompt_lengths = (self.prompt >= 0).sum(1)
        return torch.column_stack([self.group, prompt_lengths, packed_lengths(self.response, shape)])


def row_sizes(lengths: Tensor, stage: Stage) -> list[RowSize]:
    """`lengths` is a table from `Rows.lengths`."""
    work = stage.shape.sequence_work(TRAITS[stage.device.type], stage.dtype.itemsize)
    return [RowSize.of(group, prompt, rest, work) for group, prompt, *rest in lengths.tolist()]
