"""What each setting that the search may not choose would gain. `real-hpc plan` ends with this."""

import contextlib
import copy
import dataclasses
import io
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from real_hpc.core.errors import UserError
from real_hpc.core.graph import DataflowGraph
from real_hpc.experiment import Experiment
from real_hpc.launchers.preflight.engine import choose_engine
from real_hpc.launchers.preflight.rollout import check_rollout
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.estimate.simulator import simulate
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.plans.plan import Plan
from real_hpc.planning.plans.rollout import Rollout
from real_hpc.planning.plans.tables import Table
from real_hpc.planning.plans.workload import Workload
from real_hpc.planning.search.feasibility import GIB
from real_hpc.planning.search.search import short_search
from real_hpc.planning.search.space import build_space, price_call
from real_hpc.report.tables import Gain, Gains

ROUND_SHARES = (1 / 3, 2 / 3, 1, 2, 4)
"""The round sizes to try, as shares of the mean response."""
SIMILAR_PLANS = 2
LEAST_GAIN = 1.01
"""An override joins the fastest settings only if it gains this much."""

Settings = dict[str, Any]
"""Values by their keys on the command line."""
Changes = frozenset[tuple[str, Any]]

VLLM: Settings = {"generation.engine": "vllm"}
NO_DRAFTS: Settings = {"generation.drafter": None, "plan.accepted_tokens": 1}
NO_ROUNDS: Settings = {"rollout.round_tokens": None, "rollout.keep_cache": False}


class Planned(NamedTuple):
    plan: Plan
    seconds: float


class Lever(NamedTuple):
    label: str
    off: Settings
    on: Settings


def _overrides(settings: Settings) -> str:
    return " ".join(
        f"{key}={'null' if value is None else str(value).lower()}" for key, value in settings.items()
    )


def _switch(key: str, off: Any, on: Any, beside: Settings | None = None) -> Lever:
    return Lever(_overrides({key: on}), (beside or {}) | {key: off}, (beside or {}) | {key: on})


def _rounds(tokens: int, keep_cache: bool) -> Lever:
    on: Settings = {"rollout.round_tokens": tokens, "rollout.keep_cache": keep_cache}
    return Lever(_overrides({key: value for key, value in on.items() if value}), NO_ROUNDS, on)


def _pricing_key(workload: Workload, name: str) -> Hashable:
    """All that the levers change about the prices of a call."""
    levels = tuple(map(tuple, workload.graph.levels))
    key = name, levels, workload.batches_per_iteration(name)
    if workload.graph.calls[name].kind != "generate":
        return key, workload.computed_share(name), workload.runs_in_background(name)
    engine = workload.engine, workload.drafts, workload.fp8_weights, workload.fp8_cache
    return key, engine, name in workload.queued_calls, workload.round_tokens(name), workload.kept_cache_call


def _passes(check: Callable[[], object]) -> bool:
    """Runs one of the launch's checks, without its messages."""
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            check()
    except UserError:
        return False
    return True


class Variants:
    """Plans the job under other settings, each with a short search."""

    def __init__(self, experiment: Experiment, profile: Profile, document: PlanDocument) -> None:
        self.own = experiment
        self.profile = profile
        self._limit_bytes = experiment.memory_limit_bytes(profile) or 0
        self._plan = document.plan
        self._planned: dict[Changes, Planned] = {
            frozenset(): Planned(document.plan, document.estimate.iteration_seconds or math.inf)
        }
        self._graphs: dict[Hashable, DataflowGraph] = {}
        self._options: dict[Hashable, Table] = {}

    def changes(self, settings: Settings) -> Settings:
        """The settings that differ from the job's own."""
        changed = {}
        for key, value in sorted(settings.items()):
            section, name = key.split(".")
            own = getattr(getattr(self.own.config, section), name)
            if value != (self.own.accepted_tokens if key == "plan.accepted_tokens" else own):
                changed[key] = value
        return changed

    def experiment(self, settings: Settings) -> Experiment:
        config = copy.copy(self.own.config)
        for key, value in settings.items():
            section, name = key.split(".")
            setattr(config, section, dataclasses.replace(getattr(config, section), **{name: value}))
        inputs = copy.copy(self.own.inputs)
        if not config.generation.drafter:
            inputs.drafter = None
        variant = Experiment(self.own.folder, config, inputs)
        variant.models = self.own.models
        # Building a graph runs the user's algorithm file, so it is done only where a lever can change it.
        graph_key = config.recomputes_logprobs, config.algorithm.skip_zero_advantages
        if graph_key not in self._graphs:
            self._graphs[graph_key] = variant.graph
        variant.graph = self._graphs[graph_key]
        return variant

    def is_served(self, settings: Settings) -> bool:
        """Whether a launch would accept these settings for vLLM."""
        return _passes(
            lambda: choose_engine(self.experiment(VLLM | NO_DRAFTS | settings), only_planning=True)
        )

    def seconds(self, settings: Settings) -> float:
        """The seconds per iteration, which are infinite if no plan fits."""
        return self.planned(settings).seconds

    def planned(self, settings: Settings) -> Planned:
        changes = frozenset(self.changes(settings).items())
        if changes not in self._planned:
            workload = self.experiment(settings).workload
            options = {name: self._options_of(workload, name) for name in workload.graph.calls}
            space = build_space(workload, self.profile, self._limit_bytes, options)
            nearest = sorted(
                self._planned, key=lambda other: (len(other ^ changes), self._planned[other].seconds)
            )
            similar = [self._planned[other].plan for other in nearest[:SIMILAR_PLANS]]
            self._planned[changes] = Planned(*short_search(space, similar))
        return self._planned[changes]

    def fastest(self, candidates: list[Settings]) -> Settings:
        return min(candidates, key=lambda each: self.seconds(each) * LEAST_GAIN ** len(self.changes(each)))

    def _options_of(self, workload: Workload, name: str) -> Table:
        key = _pricing_key(workload, name)
        if key not in self._options:
            # Generation is priced many times, so pipelines far deeper than the plan's own are left out.
            generates = workload.graph.calls[name].kind == "generate"
            stages = 2 * self._plan[name].layout.pp if generates else math.inf
            self._options[key] = price_call(workload, self.profile, name, self._limit_bytes, stages)
        return self._options[key]


def _exact_levers(variants: Variants) -> Iterator[Lever]:
    """The levers that change no result. They are shown if the planner knows enough to price them."""
    skipping = _switch("algorithm.skip_zero_advantages", False, True)
    scoring = _switch("reward.score_early", False, True)
    workload = variants.experiment(skipping.on | scoring.on).workload
    if min(map(workload.computed_share, workload.graph.calls)) < 1:
        yield skipping
    if any(map(workload.runs_in_background, workload.graph.calls)):
        yield scoring


def _is_bfloat16_on_gpus(experiment: Experiment) -> bool:
    return experiment.config.cluster.device == "cuda" and experiment.config.dtype == "bfloat16"


def _can_price_vllm(variants: Variants) -> bool:
    config = variants.own.config
    if config.generation.engine == "vllm":
        return True
    suits = _is_bfloat16_on_gpus(variants.own) and not config.runtime.deterministic
    # A profile that was measured for the built-in engine has no times of vLLM.
    return suits and variants.profile.basis == "analytic" and variants.is_served({})


def _vllm_levers(variants: Variants) -> Iterator[Lever]:
    generation = variants.own.config.generation
    if generation.engine != "vllm":
        yield Lever(_overrides(VLLM), {}, VLLM | NO_DRAFTS)
    if (accepted := variants.own.accepted_tokens) > 1:
        drafts = {"generation.drafter": generation.drafter, "plan.accepted_tokens": accepted}
        yield Lever(f"generation.drafter, at {accepted:.3g} tokens per step", VLLM | NO_DRAFTS, VLLM | drafts)
    has_fp8 = _is_bfloat16_on_gpus(variants.own) and variants.profile.multiplies_fp8
    for name, own in (("quantization", generation.quantization), ("cache_dtype", generation.cache_dtype)):
        key = f"generation.{name}"
        if own or (has_fp8 and variants.is_served({key: "fp8"})):
            lever = _switch(key, None, own or "fp8", VLLM)
            yield lever if generation.engine == "vllm" else lever._replace(label=f"{lever.label}, with vLLM")


def _best_rounds(variants: Variants, keep_cache: bool, beside: Settings) -> Lever:
    lengths = variants.own.workload.lengths
    # Two significant digits are enough.
    sizes = {max(1, int(float(f"{share * lengths.mean_response:.2g}"))) for share in ROUND_SHARES}
    sizes.add(variants.own.config.rollout.round_tokens or 1 + lengths.max_response)
    levers = [
        _rounds(size, keep_cache) for size in sorted(sizes, reverse=True) if size < lengths.max_response
    ]
    return min(levers, key=lambda lever: variants.seconds(beside | lever.on))


def _staleness(variants: Variants) -> Lever:
    return _switch("rollout.staleness", 0, variants.own.config.rollout.staleness or 1)


def _has_delta_net(experiment: Experiment) -> bool:
    """A launch then refuses drafts and kept caches."""
    generating = (name for name, call in experiment.graph.calls.items() if call.kind == "generate")
    return any(experiment.workload.shape_of(name).is_recurrent for name in generating)


def _cache_choices(variants: Variants) -> list[bool]:
    """The values that `rollout.keep_cache` can have."""
    return [False] if _has_delta_net(variants.own) else [False, True]


def _queue_levers(variants: Variants) -> Iterator[Lever]:
    own = variants.own.config.rollout
    yield _staleness(variants)
    best = [_best_rounds(variants, keep_cache, {}) for keep_cache in _cache_choices(variants)]
    yield from best
    if own.round_tokens and _rounds(own.round_tokens, own.keep_cache) not in best:
        yield _rounds(own.round_tokens, own.keep_cache)
    if Rollout(drops_groups=True).refusal(variants.own.graph) is None:
        dropping = _switch("rollout.drop_equal_rewards", False, True)
        share = variants.own.config.plan.dropped_share
        yield dropping._replace(label=f"{dropping.label}, of {share:.0%} of the groups")


def _fastest_settings(variants: Variants, levers: list[Lever], can_queue: bool) -> Settings:
    """Sets the levers one after another, and then tries the queue's settings together, which interact."""
    chosen: Settings = {}
    for lever in levers:
        chosen = variants.fastest([chosen, chosen | lever.off, chosen | lever.on])
    candidates = [chosen]
    if can_queue:
        staleness = _staleness(variants)
        for stale, keep_cache in itertools.product((staleness.off, staleness.on), _cache_choices(variants)):
            rounds = _best_rounds(variants, keep_cache, chosen | stale)
            candidates += [chosen | stale | rounds.off, chosen | stale | rounds.on]
    return variants.changes(variants.fastest(candidates))


def _notes(variants: Variants, fastest: Settings, prices_vllm: bool) -> Iterator[str]:
    own = variants.own
    best = variants.experiment(fastest)
    drafts = best.workload.drafts
    if best.workload.engine != own.workload.engine:
        yield "A run with these needs vLLM installed; see docs/engines.md."
    elif prices_vllm and math.isinf(variants.seconds(VLLM)):
        yield "With vLLM, no plan was found that fits. Plan with generation.engine=vllm to see what it needs."
    if drafts and not best.config.generation.drafter:
        naming = f"generation.drafter=FOLDER generation.draft_tokens={drafts.tokens}"
        yield f"You must still supply a drafter, with {naming}."
        yield "Without one, a run makes no drafts."
    if best.workload.kept_cache_call:
        host_bytes = simulate(best.workload, None, variants.planned(fastest).plan).host_memory_bytes
        yield f"With the kept caches, a node needs {host_bytes / GIB:,.0f} GiB of host memory."
    if prices_vllm and own.accepted_tokens == 1 and not _has_delta_net(own):
        yield "To price a drafter, set plan.accepted_tokens to the tokens that it gives per decode step."


def setting_gains(experiment: Experiment, profile: Profile, document: PlanDocument) -> Gains | None:
    """Returns None if the algorithm has none of these settings."""
    if not experiment.graph.generates:
        return None
    variants = Variants(experiment, profile, document)
    prices_vllm = _can_price_vllm(variants)
    queued = NO_ROUNDS | _staleness(variants).on
    can_queue = _passes(lambda: check_rollout(variants.experiment(queued)))
    can_queue = can_queue and experiment.workload.lengths.max_response > 1
    levers = [*_exact_levers(variants), *(_vllm_levers(variants) if prices_vllm else [])]
    shown = [*levers, *(_queue_levers(variants) if can_queue else [])]
    if not shown:
        return None
    rows = [
        Gain(
            lever.label,
            not variants.changes(lever.on),
            variants.seconds(lever.off),
            variants.seconds(lever.on),
        )
        for lever in shown
    ]
    fastest = _fastest_settings(variants, levers, can_queue)
    notes = list(_notes(variants, fastest, prices_vllm))
    return Gains(rows, _overrides(fastest), variants.seconds({}), variants.seconds(fastest), notes)
