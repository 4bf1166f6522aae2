"""Replays the experts that the sampler chose, and counts the experts' load.

An array of routes is [positions, layers with experts, experts per token].
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from real_hpc.backend.device import upload
from real_hpc.core.trajectory import words_of
from real_hpc.models.stage import Stage
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.planning.plans.workload import divisors
from real_hpc.training.packing import Packed


def routed_layers(stage: Stage) -> list[int]:
    """The numbers of the stage's layers with experts."""
    return [number for number in stage.shape.expert_layers if str(number) in stage.layers]


def blank_routes(stage: Stage, positions: int = 0) -> np.ndarray:
    """Zeros in the form of the stage's routes."""
    experts = next(iter(stage.shape.expert_layers.values()))
    return np.zeros((positions, len(routed_layers(stage)), experts.top), experts.route_dtype)


def stage_routes(routes: np.ndarray | None, stage: Stage) -> np.ndarray:
    """A view of the stage's layers in the whole model's routes."""
    if routes is None:
        return blank_routes(stage)
    first_layer = min(map(int, stage.layers))
    earlier = sum(number < first_layer for number in stage.shape.expert_layers)
    return routes[:, earlier : earlier + len(routed_layers(stage))]


def routes_tensor(routes: np.ndarray) -> Tensor:
    """Few of torch's kernels take uint16, and no model has so many experts that int16 would not do."""
    return torch.from_numpy(routes.view(np.int16) if routes.itemsize == 2 else routes)


class RowRoutes(NamedTuple):
    """A stage's routes of a row's prompt and of each of its responses. They are too large to be padded.

    Each array covers its sequence's first tokens, or none of them. The router chooses for the rest.
    """

    prompt: np.ndarray
    responses: list[np.ndarray]

    def split(self) -> list["RowRoutes"]:
        """One row per response."""
        return [RowRoutes(self.prompt, [each]) for each in self.responses]

    def to_words(self) -> list[np.ndarray]:
        """The row as int32 arrays, which `read_routes` reads once they are joined."""
        arrays = [self.prompt, *self.responses]
        lengths = np.array([len(each) for each in arrays], np.int32)
        return [lengths, *(words for each in arrays for words in words_of(np.ascontiguousarray(each)))]


def read_routes(words: np.ndarray, responses: int, stage: Stage) -> Iterator[RowRoutes]:
    form = blank_routes(stage, 1)
    while len(words):
        lengths, words = np.split(words, [1 + responses])
        arrays = []
        for length in lengths.tolist():
            own, words = np.split(words, [-(-length * form.nbytes // 4)])
            arrays.append(own.view(form.dtype)[: length * form.size].reshape(length, *form.shape[1:]))
        yield RowRoutes(arrays[0], arrays[1:])


class ExpertLoad:
    """How many trained tokens each expert has had. The counts stay on the device until they are taken."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._counts: Tensor | None = None

    def add(self, layer: int, choices: Tensor, weights: Tensor) -> None:
        """Each token counts as often as its weight says."""
        counts = self._all_counts()[list(self._stage.shape.expert_layers).index(layer)]
        counts.index_add_(0, choices.flatten(), weights.repeat_interleave(choices.shape[1]))

    def take_metrics(self, groups: ProcessGroups) -> dict[str, float]:
        """For each possible ep, the busiest rank's load over the mean. All ranks call this together."""
        counts = self._all_counts()
        self._counts = None
        groups.reduce_over_mesh(counts)
        by_layer = counts.cpu().double()
        if not by_layer.any():
            return {}
        metrics = {}
        for ep in divisors(by_layer.shape[1])[1:]:
            by_rank = by_layer.unflatten(1, (ep, -1)).sum(2)
            metrics[f"expert_load/ep{ep}"] = float((by_rank.amax(1) / by_rank.mean(1)).mean())
        return metrics

    def _all_counts(self) -> Tensor:
        """[the whole model's layers with experts, experts]"""
        if self._counts is None:
            layers = self._stage.shape.expert_layers
            size = len(layers), next(iter(layers.values())).count
            self._counts = torch.zeros(size, dtype=torch.long, device=self._stage.device)
        return self._counts


class PackedRouting:
    """The `Routing` of one micro-batch on one rank. Only a training pass has a `load`."""

    def __init__(
        self,
        packed: Packed,
        routes: list[RowRoutes] | None,
        stage: Stage,
        groups: ProcessGroups,
        load: ExpertLoad | None,
    ) -> None:
        self._layers = routed_layers(stage)
        self._load = load
        self._uncounted = set(self._layers if load else ())
        layout = groups.layout
        tokens = len(packed.tokens) * layout.cp

        def own_share(values: np.ndarray) -> Tensor:
            values = values[groups.place.cp :: layout.cp]
            if torch.is_grad_enabled():
                values = np.split(values, layout.tp)[groups.place.tp]
            return upload(routes_tensor(np.ascontiguousarray(values)), stage.device)

        self._replayed = None
        if routes is not None:
            given = blank_routes(stage, tokens)
            is_given = np.zeros((tokens, 1), bool)
            for spans, row in zip(packed.spans, routes):
                for span, own in zip(spans, [row.prompt, *row.responses]):
                    own = own[: len(span)]
                    given[span[: len(own)]] = own
                    is_given[span[: len(own)]] = True
            self._replayed = own_share(is_given), own_share(given)
        if load:
            self._weights = own_share(_responses_per_token(packed.spans, tokens))

    def __call__(self, layer: int, choices: Tensor) -> Tensor:
        if self._replayed:
            is_given, given = self._replayed
            choices = torch.where(is_given, given[:, self._layers.index(layer)], choices)
        if self._load and layer in self._uncounted:  # a layer that is recomputed asks again
            self._uncounted.remove(layer)
            self._load.add(layer, choices, self._weights)
        return choices


def _responses_per_token(spans: list[list[np.ndarray]], tokens: int) -> np.ndarray:
    """A prompt counts once for each of its responses, so it does not matter how a plan splits a group."""
    counts = np.zeros(tokens, np.int64)
    for prompt, *responses in spans:
        for response in filter(len, responses):
            counts[prompt] += 1
            counts[response] = 1
    return counts
