"""A run as every stage sees it: its config, and what the login node found out about its inputs."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from typing import Any

from real_hpc.algorithms import build_graph
from real_hpc.config import Config
from real_hpc.data.prepare import Summary
from real_hpc.estimate.profile import Profile
from real_hpc.graph import HEADS, DataflowGraph
from real_hpc.models.families import shape_from_config
from real_hpc.plans.workload import Lengths, Workload
from real_hpc.run_folder import RunFolder
from real_hpc.shapes import ExternalModel, ModelShape


@dataclass
class ModelSource:
    folder: str | None = None
    """None for random weights, and for a reward that is functions alone."""
    config: dict[str, Any] = field(default_factory=dict)
    external: dict[str, int] | None = None
    """The fields of an ExternalModel, for a reward that is not one of our sharded models."""
    label: int | None = None
    own_tokenizer: bool = False
    fingerprint: str | None = None
    """Of the weight files, so that `resume` can tell if they were replaced."""


@dataclass
class Inputs:
    """The contents of inputs/run.json."""

    models: dict[str, ModelSource]
    data: dict[str, Summary] = field(default_factory=dict)
    """By split, `train` and perhaps `eval`. Empty for a run that is only planned."""
    stop_tokens: list[int] = field(default_factory=list)
    hardware: str = ""
    """Tells this cluster's profiles from others' in the cache."""
    device_memory_bytes: int | None = None
    work_dir: str = "."
    measured_response: float | None = None
    """The mean response length so far, when a run is planned again."""
    node_memory_bytes: int | None = None


@dataclass
class Experiment:
    folder: RunFolder
    config: Config
    inputs: Inputs

    @classmethod
    def load(cls, folder: RunFolder) -> "Experiment":
        config, stored = folder.read_config(), folder.read_manifest()
        del stored["format"], stored["iterations"]
        stored["models"] = {name: ModelSource(**source) for name, source in stored["models"].items()}
        stored["data"] = {split: Summary(**summary) for split, summary in stored["data"].items()}
        return cls(folder, config, Inputs(**stored))

    def save(self) -> None:
        # `status` shows the number of iterations, and must not import an algorithm to work it out.
        iterations = self.iterations if self.inputs.data else None
        self.folder.write_manifest(dataclasses.asdict(self.inputs) | {"iterations": iterations})
        self.folder.write_config(self.config)

    @functools.cached_property
    def graph(self) -> DataflowGraph:
        return build_graph(self.config)

    @functools.cached_property
    def shapes(self) -> dict[str, ModelShape | ExternalModel]:
        return {
            name: shape_from_config(source.config, HEADS[name])
            if source.external is None
            else ExternalModel(**source.external)
            for name, source in self.inputs.models.items()
        }

    @functools.cached_property
    def workload(self) -> Workload:
        config, cluster, shapes = self.config, self.config.cluster, self.shapes
        dtype_bytes = 4 if config.dtype == "float32" else 2
        return Workload(
            self.graph,
            shapes,
            config.batch_size,
            self._lengths(),
            dtype_bytes,
            cluster.nodes,
            cluster.node_size,
            cluster.device == "cpu",
            self.inputs.node_memory_bytes or math.inf,
        )

    def _lengths(self) -> Lengths:
        config, summaries = self.config, self.inputs.data.values()
        if not summaries:
            prompt = config.max_prompt_length or config.context_length // 2
            response = config.generation.max_new_tokens or config.context_length - prompt
            return Lengths(prompt, response, prompt, response)
        train = self.inputs.data["train"]
        mean_prompt, max_prompt = (
            train.prompt_tokens / train.rows,
            max(summary.max_prompt for summary in summaries),
        )
        if self.graph.generates:
            longest = max(self.new_tokens, *(summary.max_response for summary in summaries))
            return Lengths(mean_prompt, self.inputs.measured_response or self.new_tokens, max_prompt, longest)
        # The longest prompt and the longest response are not in one row.
        longest = max(1, *(summary.max_response for summary in summaries))
        max_prompt = min(max_prompt, config.context_length - longest)
        return Lengths(mean_prompt, max(1.0, train.response_tokens / train.rows), max_prompt, longest)

    @property
    def new_tokens(self) -> int:
        return self.config.generation.max_new_tokens or 0

    @property
    def iterations(self) -> int:
        return self.config.iterations or -(-self.inputs.data["train"].rows // self.config.batch_size)

    def batch_positions(self, iteration: int) -> range:
        """Batches run on into the next epoch, except in a single pass that trains nothing."""
        size = self.config.batch_size
        stop = iteration * size
        if self.config.iterations is None and not self.graph.trainers:
            stop = min(stop, self.inputs.data["train"].rows)
        return range((iteration - 1) * size, stop)

    def batch_sizes(self) -> list[int]:
        """The sizes of this run's batches. The last of a single pass or of an evaluation may be short."""
        size = self.config.batch_size
        sizes = {size, len(self.batch_positions(self.iterations))}
        if "eval" in self.inputs.data:
            sizes.add(self.inputs.data["eval"].rows % size or size)
        return sorted(sizes)

    def memory_limit_bytes(self, profile: Profile | None = None) -> float | None:
        """What a plan may use of a device, if the config, the login node or the profile can tell."""
        cluster = self.config.cluster
        if cluster.device_memory_gb:
            return cluster.device_memory_gb * 2**30 * cluster.usable_share
        total = self.inputs.device_memory_bytes or (profile.device_memory_bytes if profile else None)
        return total and total * cluster.usable_share
