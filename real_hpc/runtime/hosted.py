"""A model as one rank hosts it. The plan's steps say when it is loaded, moved and freed."""

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from real_hpc.backend.device import DTYPES, synchronize, upload
from real_hpc.checkpoints.model_readers import model_reader
from real_hpc.checkpoints.reading import Checkpoint
from real_hpc.data.store import padded
from real_hpc.experiment import Experiment
from real_hpc.models.stage import Stage
from real_hpc.parallel.groups import GroupFactory, ProcessGroups
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.offload import Offloadable, Releasable
from real_hpc.parallel.reallocation import Piece, Reallocation, parameter_routes
from real_hpc.parallel.routing import Routes
from real_hpc.planning.plans.batching import Batching
from real_hpc.planning.plans.plan import Plan
from real_hpc.rewards.classifier import Classifier
from real_hpc.rollout.driver import sampling_temperature
from real_hpc.rollout.scoring import Responses
from real_hpc.training.optimizer import STATE_KINDS, ShardedAdam
from real_hpc.training.pipeline import Pipeline
from real_hpc.training.rows import Rows


def _equal_for_equal_texts(scores: Tensor, texts: Iterable[Hashable]) -> Tensor:
    """Gives a group's identical responses the first one's score. `texts` has an entry for each response.

    Their scores may differ by rounding, so the plan would decide whether a group's rewards count as equal.
    """
    group_size = scores.shape[1]
    first: dict[Hashable, int] = {}
    sources = [first.setdefault((at // group_size, text), at) for at, text in enumerate(texts)]
    return scores.flatten()[upload(torch.tensor(sources, dtype=torch.long), scores.device)].view_as(scores)


@dataclass
class HostedModel:
    """The base class of all models. A reward that consists only of functions uses it directly."""

    name: str
    experiment: Experiment
    plan: Plan
    factory: GroupFactory
    device: torch.device

    def __post_init__(self) -> None:
        """All ranks build every model, in the same order, because they create its process groups together."""
        graph = self.experiment.graph
        self._source = self.experiment.inputs.models[self.name]
        self._dtype = DTYPES[str(self.experiment.config.dtype)]
        self.home = self.plan[graph.homes[self.name]].layout
        layouts = {self.plan[call.name].layout for call in graph.calls.values() if call.model == self.name}
        self.groups: dict[Layout, ProcessGroups] = {
            layout: own for layout in sorted(layouts) if (own := self.factory.groups(layout))
        }

    def load(self, layout: Layout, checkpoint: Checkpoint | None) -> None:
        pass

    def score(self, layout: Layout, responses: Responses) -> Tensor:
        """A reward model's scores [prompts, responses]."""
        return torch.zeros(responses.response.shape[:2], device=self.device)

    @functools.cached_property
    def _idle_memory(self) -> list[Releasable]:
        """What an offload frees. Its host buffers are allocated at the first offload."""
        return []

    def onload(self) -> None:
        for memory in self._idle_memory:
            memory.restore()

    def offload(self) -> None:
        for memory in self._idle_memory:
            memory.release()


class HostedClassifier(HostedModel):
    @functools.cached_property
    def _copies(self) -> dict[Layout, Classifier]:
        return {}

    def load(self, layout: Layout, checkpoint: Checkpoint | None) -> None:
        source = self._source
        self._copies[layout] = Classifier(str(source.folder), source.label, self.device, self._dtype)

    def score(self, layout: Layout, responses: Responses) -> Tensor:
        assert responses.retokenized is not None and self._source.unsharded is not None
        sequences = responses.retokenized(self._source.unsharded.max_tokens, False)
        scores = self._copies[layout].score(sequences).view(responses.response.shape[:2])
        return _equal_for_equal_texts(scores, map(tuple, sequences))

    @functools.cached_property
    def _idle_memory(self) -> list[Releasable]:
        return [Offloadable(self._copies[self.home].model.parameters(), self.device, changes=False)]


class ShardedModel(HostedModel):
    """A transformer's home shard with its optimizer, and its copies on other layouts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._shape = self.experiment.workload.shape_of(self.experiment.graph.homes[self.name])
        self.pipelines: dict[Layout, Pipeline] = {}
        self.optimizer: ShardedAdam | None = None
        self._copies: dict[Layout, Releasable] = {}
        self._reallocations: dict[Layout, Reallocation] = {}
        self._trained_iteration = 0
        """The last iteration that trained the model."""
        self._trained_steps = -1
        """Adam's step count at the end of that iteration."""
        self._offloaded_steps = -1
        """Adam's step count at the last offload."""

    @property
    def adam(self) -> ShardedAdam:
        assert self.optimizer is not None
        return self.optimizer

    def _build(self, layout: Layout) -> Stage:
        groups = self.groups[layout]
        stage = Stage(self._shape, groups, self.device, self._dtype)
        self.pipelines[layout] = Pipeline(stage, groups, sampling_temperature(self.experiment))
        return stage

    def load(self, layout: Layout, checkpoint: Checkpoint | None) -> None:
        read = model_reader(self.experiment, self.name, checkpoint)
        if layout != self.home:  # This loads the frozen base of a model whose adapters alone are reallocated.
            self._build(layout).load(read)
            return
        stage = self._build(layout)
        if self.name in self.experiment.graph.trainers:
            self.optimizer = ShardedAdam(self.pipelines[layout], self.experiment.config.optimizer)
        stage.load(read)
        if self.optimizer and self._dtype != torch.float32:
            self.optimizer.load("weight", read)
        if self.optimizer and checkpoint:
            for kind in STATE_KINDS[1:]:
                self.optimizer.load(kind, checkpoint.reader(self.name, kind))
            self.optimizer.set_steps(checkpoint.manifest.models[self.name].adam_steps)

    def score(self, layout: Layout, responses: Responses) -> Tensor:
        if responses.retokenized is None:
            texts = (ids[ids >= 0].tobytes() for ids in responses.response.flatten(0, 1).cpu().numpy())
            return _equal_for_equal_texts(responses.score_tokens(), texts)
        sequences = responses.retokenized(self._shape.max_positions, True)
        whole = padded(sequences, max(map(len, sequences), default=1))
        size = responses.response.shape[:2]
        count, budget = responses.batching
        # Each text is a row of its own, so without a budget more micro-batches keep each one's size.
        batching = Batching(count if budget else count * size[1], budget)
        rows = Rows.of_groups(whole[:, :1], whole[:, None, 1:])
        scores = self.pipelines[layout].infer(rows, batching).view(size)
        return _equal_for_equal_texts(scores, map(tuple, sequences))

    @functools.cached_property
    def _idle_memory(self) -> list[Releasable]:
        if self.optimizer is None:
            return [Offloadable(self.pipelines[self.home].stage.kept_weights(), self.device, changes=False)]
        state = Offloadable(self.optimizer.state_tensors(), self.device, changes=True)
        return [state, Releasable(self.optimizer.gradient_buffers())]

    def offload(self) -> None:
        if self.optimizer is None:
            super().offload()
            return
        with self.optimizer.lock:
            super().offload()
            synchronize(self.device)
            self._offloaded_steps = self.optimizer.steps

    def mark_trained(self, iteration: int) -> None:
        synchronize(self.device)
        with self.adam.lock:
            self._trained_iteration = iteration
            self._trained_steps = self.adam.steps

    def holds_result_of(self, iteration: int) -> bool:
        return (self._trained_iteration, self._trained_steps) == (iteration, self.adam.steps)

    @property
    def saved_bytes(self) -> int:
        counted = (piece for piece in self.adam.pieces if piece.counted)
        return sum(tensor.nbytes for piece in counted for tensor in piece.tensors.values())

    def state_to_save(self) -> dict[str, list[Tensor]]:
        """The tensors to save, by checkpoint key. They come from the host if its copy is current."""
        offloaded = self._idle_memory[0] if self._offloaded_steps == self.adam.steps else None
        state = {}
        for piece in self.adam.pieces:
            if not piece.counted:
                continue
            for kind, tensor in piece.tensors.items():
                key = f"{kind}:{piece.slice.parameter.name}:{piece.elements.start}"
                state[key] = offloaded.host_pieces(tensor) if isinstance(offloaded, Offloadable) else [tensor]
        return state

    def parameter_routes(self, target: Layout) -> Routes[Piece]:
        workload = self.experiment.workload
        return parameter_routes(
            self._shape, self.home, target, workload.node_size, workload.keeps_copies(self.name)
        )

    def reallocate(self, target: Layout) -> None:
        """Fills the copy on `target` from the home layout. The home copy stays where it is."""
        if target in self._copies:
            self._copies[target].restore()
        elif target in self.groups and target not in self.pipelines:
            self._copies[target] = Releasable(self._build(target).kept_weights())
        if target not in self._reallocations:
            source = self.pipelines[self.home].stage if self.home in self.groups else None
            copy = self.pipelines[target].stage if target in self.groups else None
            self._reallocations[target] = Reallocation(self.parameter_routes(target), source, copy)
        self._reallocations[target].run()

    def release(self, layout: Layout) -> None:
        self._copies[layout].release()


def host_model(
    name: str, experiment: Experiment, plan: Plan, factory: GroupFactory, device: torch.device
) -> HostedModel:
    model = experiment.models[name]
    unsharded_kind = HostedClassifier if model.parameters else HostedModel
    kind = ShardedModel if model.sharded else unsharded_kind
    return kind(name, experiment, plan, factory, device)
