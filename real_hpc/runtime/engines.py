"""A rank's generation engines: one for each model and layout on which it generates."""

import sys
from dataclasses import dataclass, field

import torch

from real_hpc.backend.device import DTYPES
from real_hpc.core.identity import RankIdentity
from real_hpc.experiment import Experiment
from real_hpc.generation.builtin.engine import BuiltinEngine
from real_hpc.generation.interface import Capacity, Engine
from real_hpc.generation.vllm.drafters import naming_drafter, with_checked_weights
from real_hpc.generation.vllm.engine import Placement, Speedups, VllmEngine
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.plan import Plan, cache_tokens, kept_tokens
from real_hpc.runtime.control import own_host, store_address
from real_hpc.runtime.hosted import ShardedModel


def vllm_python(experiment: Experiment) -> str:
    return experiment.config.generation.python or sys.executable


def _speedups(experiment: Experiment) -> Speedups:
    """The drafter's files are checked again, because they may have changed since the launch."""
    generation = experiment.config.generation
    with naming_drafter(generation.drafter):
        drafter = experiment.inputs.drafter and with_checked_weights(experiment.inputs.drafter)
    return Speedups(drafter, generation.draft_tokens, generation.quantization, generation.cache_dtype)


@dataclass
class Engines:
    experiment: Experiment
    plan: Plan
    identity: RankIdentity
    models: dict[str, ShardedModel]
    device: torch.device
    _engines: dict[tuple[str, Layout], Engine] = field(default_factory=dict, init=False)

    def of(self, call: str) -> Engine:
        """The plan's steps start vLLM. The built-in engine needs no start, and reads our own weights."""
        model, layout = self._key(call)
        if (model, layout) not in self._engines:
            hosted = self.models[model]
            stage = hosted.pipelines[layout].stage
            self._engines[model, layout] = BuiltinEngine(stage, hosted.groups[layout], self._capacity(call))
        return self._engines[model, layout]

    def start_vllm(self, call: str) -> None:
        model, layout = self._key(call)
        experiment = self.experiment
        groups = self.models[model].groups[layout]
        capacity = self._capacity(call)
        # A custom algorithm may lengthen its prompts, and vLLM cannot make room later.
        room = min(experiment.config.context_length, capacity.cache_tokens)
        capacity = capacity._replace(sequence_tokens=max(capacity.sequence_tokens, room))
        dtype = DTYPES[str(experiment.config.dtype)]
        placement = self._placement(call, layout.replica(groups.place.dp))
        shape = experiment.workload.shape_of(call)
        engine = VllmEngine(shape, groups, self.device, dtype, capacity, placement, _speedups(experiment))
        engine.sleep()
        self._engines[model, layout] = engine

    def update(self, call: str) -> None:
        model, layout = self._key(call)
        self.of(call).update_weights(self.models[model].pipelines[layout].stage)

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()

    def _key(self, call: str) -> tuple[str, Layout]:
        return self.experiment.graph.calls[call].model, self.plan[call].layout

    def _capacity(self, call: str) -> Capacity:
        """The capacity suffices for every call that shares the engine."""
        workload = self.experiment.workload
        config = self.experiment.config
        lengths = workload.lengths
        calls = workload.graph.calls
        generating = [name for name in calls if calls[name].kind == "generate"]
        plans = {name: self.plan[name] for name in generating if self._key(name) == self._key(call)}
        dp = self.plan[call].layout.dp
        return Capacity(
            max(cache_tokens(workload, name, plan) for name, plan in plans.items()),
            max(workload.decoding_responses(name, dp, plan.keep_groups) for name, plan in plans.items()),
            config.context_length if config.agent.function else lengths.max_prompt + lengths.max_response,
            max(kept_tokens(workload, name, plan) for name, plan in plans.items()),
            any(map(workload.graph.route_readers, plans)),
        )

    def _placement(self, call: str, replica: list[int]) -> Placement:
        identity = self.identity
        cluster = self.experiment.config.cluster
        store = store_address(identity).for_group(f"vLLM for {call} from rank {replica[0]}")
        address = None
        if not identity.on_one_host and replica[0] // cluster.node_size != replica[-1] // cluster.node_size:
            address = own_host(identity)
        return Placement(vllm_python(self.experiment), store, address)
