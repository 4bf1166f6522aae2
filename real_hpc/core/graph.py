"""An algorithm as a dataflow graph of model function calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal

from real_hpc.core.errors import UserError, suggestion

Head = Literal["lm", "value", "score"]
"""The output: a log-probability per response token, a value per response token, or a score per response."""
HEADS: dict[str, Head] = {"actor": "lm", "reference": "lm", "critic": "value", "reward": "score"}
"""The models that a call can name, and the output head of each."""

DATA_KEYS = ("prompt", "completion", "pair")
"""Keys that come from the data set and need no producer."""
MASK_KEY = "completion_mask"
"""This key comes from the data set with `completion`, unless a call produces it."""
LOSS_MASK_KEY = "loss_mask"
"""This key marks the sampled tokens of `response`. The runtime adds it, unless a call produces it."""
TRUNCATED_KEY = "truncated responses"
"""This key marks the responses in `response` that were cut at their limit. The runtime adds it."""
ADVANTAGES_KEY = "algorithm.advantage"
"""This key has what the user's function gave. The runtime adds it to the outputs of the reward's call."""
_COMPANIONS = {MASK_KEY: "completion", LOSS_MASK_KEY: "response", TRUNCATED_KEY: "response"}


def trajectories_key(call: str) -> str:
    """The name under which a generate call's trajectories travel beside its outputs."""
    return f"{call}'s trajectories"


@dataclass(frozen=True)
class ModelFunctionCallDef:
    """One call of one model in an iteration. See docs/algorithms.md."""

    name: str
    model: str
    """The model's name: actor, reference, critic or reward."""
    kind: Literal["generate", "infer", "train"]
    interface: Callable[..., Any]
    """`interface(model, batch, context)` returns a dict with the keys in `outputs`."""
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    responses: int = 1
    """Responses per prompt that the call generates or reads. The planner prices the call by this."""
    minibatches: int = 1
    """Optimizer updates that a train call makes per iteration."""
    splits_groups: bool = False
    """Whether a train call's loss treats each response alone, so that a group may be split."""
    skips_equal_groups: bool = False
    """Whether the call computes nothing for a group with equal rewards. It changes only the estimate."""


class DataflowGraph:
    """The calls of one iteration, with data edges inferred from their keys."""

    def __init__(
        self,
        calls: Sequence[ModelFunctionCallDef],
        *,
        reference_is_base: bool = False,
        has_episodes: bool = False,
        replays_routing: bool = False,
    ) -> None:
        """With `reference_is_base`, the actor runs a frozen reference's calls with its adapters off."""
        if not calls:
            raise UserError("the algorithm has no calls")
        for call in calls:
            _check_call(call)
        trained = {call.model for call in calls if call.kind == "train"}
        shares = reference_is_base and "actor" in trained and "reference" not in trained
        self.base_calls = {call.name for call in calls if shares and call.model == "reference"}
        calls = [replace(call, model="actor") if call.name in self.base_calls else call for call in calls]
        self.calls: dict[str, ModelFunctionCallDef] = {}
        self.producers: dict[str, str] = {}
        self.trainers: dict[str, str] = {}
        """The train call of each model that is trained."""
        for call in calls:
            self._add(call)
        if any(ADVANTAGES_KEY in call.inputs for call in calls):
            self.producers[ADVANTAGES_KEY] = self.producers["reward"]
        self.parents = {call.name: self._find_parents(call) for call in calls}
        """For each call, the keys that it takes from each other call."""
        self.levels = self._find_levels()
        """Groups of calls that do not depend on each other, in dependency order."""
        self.order = [name for level in self.levels for name in level]
        self.trajectory_sources = {
            name: self._generators_before(name) if has_episodes else [] for name in self.calls
        }
        """For each call, the generate calls whose trajectories it receives."""
        if self.checked_call and not has_episodes:
            self.trajectory_sources[self.checked_call] = [str(self.sampling_call)]
        self.route_sources = {
            name: self._route_sources(name) if replays_routing else [] for name in self.calls
        }
        """For each call, the generate calls whose routes it receives with their trajectories, and replays."""
        for name, sources in self.trajectory_sources.items():
            sources += [source for source in self.route_sources[name] if source not in sources]
            for source in sources:
                self.parents[name].setdefault(source, []).append(trajectories_key(source))
        self.models = list(dict.fromkeys(call.model for call in calls))
        self.homes = {self.calls[name].model: name for name in reversed(self.order)} | self.trainers
        """For each model, the call whose layout is its home: its train call, or else its first call."""
        self.data_keys = [key for key in DATA_KEYS if any(key in call.inputs for call in calls)]
        if {"completion", "pair"} <= set(self.data_keys):
            raise UserError("an algorithm reads either `completion` or `pair` from the data, not both")

    def _add(self, call: ModelFunctionCallDef) -> None:
        if call.name in self.calls:
            raise UserError(f"two calls are named {call.name}; rename one")
        self.calls[call.name] = call
        for key in call.outputs:
            if key in self.producers or key in DATA_KEYS:
                other = self.producers.get(key, "the data set")
                raise UserError(f"both {other} and {call.name} produce {key!r}; rename one output")
            self.producers[key] = call.name
        if call.kind == "train":
            if call.model in self.trainers:
                other = self.trainers[call.model]
                raise UserError(f"both {other} and {call.name} train {call.model}; merge them into one call")
            self.trainers[call.model] = call.name

    def _find_parents(self, call: ModelFunctionCallDef) -> dict[str, list[str]]:
        parents: dict[str, list[str]] = {}
        for key in call.inputs:
            if key in self.producers:
                parents.setdefault(self.producers[key], []).append(key)
            elif key not in DATA_KEYS and _COMPANIONS.get(key) not in call.inputs:
                hint = suggestion(key, [*self.producers, *DATA_KEYS])
                hint = f" It comes with {_COMPANIONS[key]!r}." if key in _COMPANIONS else hint
                raise UserError(f"{call.name} needs {key!r}, which no call produces.{hint}")
        return parents

    def _generators_before(self, name: str) -> list[str]:
        before = self.upstream(name) - {name}
        return [other for other in self.order if other in before and self.calls[other].kind == "generate"]

    def _route_sources(self, name: str) -> list[str]:
        """Other weights would choose other experts, so only the actor replays, and only its own choices."""
        actors = [each for each, call in self.calls.items() if call.model == "actor"]
        actors = [each for each in actors if each not in self.base_calls]
        if name not in actors or self.calls[name].kind == "generate":
            return []
        return [source for source in self._generators_before(name) if source in actors]

    def route_readers(self, source: str) -> set[str]:
        """The calls that replay a generate call's routes."""
        return {name for name, sources in self.route_sources.items() if source in sources}

    def readers(self, model: str) -> list[str]:
        return [name for name, call in self.calls.items() if call.model == model and call.kind != "train"]

    def waits_for(self, name: str) -> list[str]:
        """The calls of the same iteration that must finish first. A model trains after all its readers."""
        call = self.calls[name]
        readers = self.readers(call.model) if call.kind == "train" else []
        return list(dict.fromkeys([*self.parents[name], *readers]))

    def version_edges(self) -> list[list[str]]:
        """Pairs of a train call and a call of the next iteration that needs its weights."""
        calls = self.calls.values()
        return [[self.trainers[call.model], call.name] for call in calls if call.model in self.trainers]

    def _find_levels(self) -> list[list[str]]:
        sorter = TopologicalSorter({name: self.waits_for(name) for name in self.calls})
        try:
            sorter.prepare()
        except CycleError as error:
            raise UserError(f"the calls form a cycle: {' -> '.join(error.args[1])}") from None
        levels = []
        while ready := sorter.get_ready():
            levels.append([name for name in self.calls if name in ready])
            sorter.done(*ready)
        return levels

    def upstream(self, name: str) -> set[str]:
        """A call and all calls whose data reaches it."""
        return {name}.union(*(self.upstream(parent) for parent in self.parents[name]))

    @property
    def row_kind(self) -> str:
        """What a row of the data must hold: a prompt, a completion or a pair."""
        return next((key for key in self.data_keys if key != "prompt"), "prompt")

    @property
    def generates(self) -> bool:
        return any(call.kind == "generate" for call in self.calls.values())

    @property
    def sampling_call(self) -> str | None:
        """The call that generates `response`."""
        name = self.producers.get("response")
        return name if name and self.calls[name].kind == "generate" else None

    @property
    def checked_call(self) -> str | None:
        """The call that trains a model on the responses that this model has sampled."""
        sampler = self.sampling_call
        if sampler is None or sampler in self.base_calls:
            return None
        trainer = self.trainers.get(self.calls[sampler].model)
        return trainer if trainer and {"prompt", "response"} <= set(self.calls[trainer].inputs) else None

    @property
    def exported_model(self) -> str | None:
        return "actor" if "actor" in self.trainers else next(iter(self.trainers), None)


def _check_call(call: ModelFunctionCallDef) -> None:
    if not isinstance(call, ModelFunctionCallDef):
        raise UserError(
            f"an algorithm must return a list of ModelFunctionCallDef, not of {type(call).__name__}"
        )
    if call.model not in HEADS:
        raise UserError(f"{call.name}: model must be one of {', '.join(HEADS)}, not {call.model!r}")
    if call.kind not in ("generate", "infer", "train"):
        raise UserError(f"{call.name}: kind must be generate, infer or train, not {call.kind!r}")
    if call.kind == "generate" and HEADS[call.model] != "lm":
        raise UserError(f"{call.name}: only the actor and the reference can generate")
    if isinstance(call.inputs, str) or isinstance(call.outputs, str):
        raise UserError(f"{call.name}: inputs and outputs are lists of keys, not one string")
    if call.responses < 1 or call.minibatches < 1:
        raise UserError(f"{call.name}: responses and minibatches must be at least 1")


@dataclass(frozen=True)
class Algorithm:
    calls: Callable[[Any], Sequence[ModelFunctionCallDef]]


def auto(calls: Callable[[Any], Sequence[ModelFunctionCallDef]]) -> Algorithm:
    """Marks a function that maps the config to a list of calls as an algorithm to profile, plan and run."""
    return Algorithm(calls)
