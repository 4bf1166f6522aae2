"""One model as one rank hosts it: its home shard, its replicas on other layouts, and its optimizer."""

from pathlib import Path

import torch
import torch.distributed as dist

from real_hpc.backend.device import DTYPES
from real_hpc.engine.groups import GroupFactory, Groups
from real_hpc.engine.optimizer import STATE_KINDS, ShardedAdam
from real_hpc.engine.pipeline import Pipeline
from real_hpc.experiment import Experiment
from real_hpc.models.stage import Reader, Stage
from real_hpc.models.weights import RandomWeights, StoredWeights
from real_hpc.plans.plan import Plan
from real_hpc.plans.steps import offloaded_models
from real_hpc.rewards.classifier import Classifier
from real_hpc.runtime.checkpoints import Checkpoint
from real_hpc.shapes import ModelShape
from real_hpc.sharding import Layout
from real_hpc.transfer.offload import Offloadable, Releasable
from real_hpc.transfer.parameters import Reallocation, parameter_routes
from real_hpc.transfer.routing import Routes


def sampling_temperature(experiment: Experiment) -> float:
    """Log-probabilities of sampled tokens are always taken at the temperature that sampled them."""
    return (experiment.config.generation.temperature or 1.0) if experiment.graph.generates else 1.0


class HostedModel:
    def __init__(
        self, name: str, experiment: Experiment, plan: Plan, factory: GroupFactory, device: torch.device
    ) -> None:
        """All ranks build every model, in one order, because they create its process groups together."""
        self.name, self._experiment, self._device = name, experiment, device
        graph = experiment.graph
        self._shape, self._source = experiment.workload.shapes[name], experiment.inputs.models[name]
        self._dtype = DTYPES[str(experiment.config.dtype)]
        self._home = plan[graph.homes[name]].layout
        self._offloads = name in offloaded_models(experiment.workload, plan)
        layouts = sorted({plan[call.name].layout for call in graph.calls.values() if call.model == name})
        self.groups: dict[Layout, Groups] = {
            layout: own for layout in layouts if (own := factory.groups(layout))
        }
        self.pipelines: dict[Layout, Pipeline] = {}
        self.optimizer: ShardedAdam | None = None
        self.classifier: Classifier | None = None
        self._other_layouts = [layout for layout in layouts if layout != self._home]
        self._replicas: dict[Layout, Releasable] = {}
        self._pending_calls = dict.fromkeys(layouts, 0)
        self._reallocations: dict[Layout, Reallocation] = {}
        self._idle_memory: list[Releasable] = []

    def load(self, checkpoint: Checkpoint | None) -> None:
        shape = self._shape
        if not isinstance(shape, ModelShape):
            self._load_classifier()
        else:
            # Replicas are built and freed first, so that they never lie beside the optimizer's state.
            for layout in self._other_layouts:
                if layout in self.groups:
                    self._replicas[layout] = Releasable(self._build(shape, layout).parameters())
                    self._replicas[layout].release()
            if self._home in self.groups:
                self._load_home(shape, checkpoint)
        self.offload()

    def _build(self, shape: ModelShape, layout: Layout) -> Stage:
        groups = self.groups[layout]
        stage = Stage(shape, groups.tp, layout.pp, groups.place.pp, self._device, self._dtype)
        self.pipelines[layout] = Pipeline(stage, groups, sampling_temperature(self._experiment))
        return stage

    def _load_home(self, shape: ModelShape, checkpoint: Checkpoint | None) -> None:
        config, trained = self._experiment.config, self.name in self._experiment.graph.trainers
        read: Reader
        if trained and checkpoint:
            read = checkpoint.reader(self.name)
        elif self._source.folder:
            read = StoredWeights(Path(self._source.folder), shape)
        else:
            read = RandomWeights(config.seed)
        stage = self._build(shape, self._home)
        if not trained:
            stage.load(read)
            if self._offloads:
                self._idle_memory = [Offloadable(stage.parameters(), self._device, changes=False)]
            return
        optimizer = self.optimizer = ShardedAdam(self.pipelines[self._home], config.optimizer)
        stage.load(read)
        if self._dtype != torch.float32:
            optimizer.load("weight", read)
        if checkpoint:
            for kind in STATE_KINDS[1:]:
                optimizer.load(kind, checkpoint.reader(self.name, kind))
            optimizer.set_steps(checkpoint.manifest["models"][self.name]["adam_steps"])
        if self._offloads:
            state = Offloadable(optimizer.state_tensors(), self._device, changes=True)
            self._idle_memory = [state, Releasable(optimizer.gradient_buffers())]

    def _load_classifier(self) -> None:
        if self.groups and self._source.folder:
            self.classifier = Classifier(self._source.folder, self._source.label, self._device, self._dtype)
            # A rank that also runs it on another layout needs it outside the onload steps.
            if self._offloads and list(self.groups) == [self._home]:
                self._idle_memory = [
                    Offloadable(self.classifier.model.parameters(), self._device, changes=False)
                ]

    def onload(self) -> None:
        for memory in self._idle_memory:
            memory.restore()

    def offload(self) -> None:
        for memory in self._idle_memory:
            memory.release()

    def parameter_routes(self, target: Layout) -> Routes:
        assert isinstance(self._shape, ModelShape)
        return parameter_routes(self._shape, self._home, target, self._experiment.workload.node_size)

    def reallocate(self, target: Layout) -> None:
        """Fill the replica on `target` from the home layout. The home copy stays where it is."""
        if target in self._replicas:
            self._replicas[target].restore()
            self._pending_calls[target] += 1
        if target not in self._reallocations:
            source, replica = (
                self.pipelines[layout].stage if dist.get_rank() in layout.ranks else None
                for layout in (self._home, target)
            )
            self._reallocations[target] = Reallocation(self.parameter_routes(target), source, replica)
        self._reallocations[target].run()

    def finish_call(self, layout: Layout) -> None:
        """Free a replica once the last call that it was filled for has run."""
        if layout in self._replicas:
            self._pending_calls[layout] -= 1
            if not self._pending_calls[layout]:
                self._replicas[layout].release()
