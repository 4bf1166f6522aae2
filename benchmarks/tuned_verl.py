"""A tuned verl, priced in our own model beside our plans. Every figure is simulated on H100s.

python -m benchmarks.tuned_verl

Synchronous verl has vLLM with responses assigned singly, the best colocated layouts, no skipping, and its
extra pass for the old log-probabilities. Asynchronous verl takes the sampler's log-probabilities instead.
It gets the best of the peers' settings: colocated or split devices, partial rollouts of any length, a cache
that outlives an update, and a pool of responses that is as small as suits its cache. That cache stays on the
devices, so it is never copied, and its engine never sleeps.
"""

import dataclasses
import itertools
from typing import Any

import numpy as np

from benchmarks.common import known, print_table
from benchmarks.long_jobs import JOBS, job_experiment, planned_job
from real_hpc.algorithms.common import infer_call
from real_hpc.core.graph import DataflowGraph
from real_hpc.launchers.plan_only import profile_to_plan_with
from real_hpc.launchers.setting_gains import ROUND_SHARES, setting_gains
from real_hpc.models.blocks.block import Numbers
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.decoding import DecodeLoad
from real_hpc.planning.estimate.generation import GenerationCost
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.estimate.simulator import plan_table
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.tables import Table, join_tables, layout_of
from real_hpc.planning.plans.workload import Workload
from real_hpc.planning.search.annealing import Evaluator, evaluate
from real_hpc.planning.search.baselines import best_baseline, best_split
from real_hpc.planning.search.space import Space, best_options, build_space, price_call

Job = tuple[Any, ...]
Priced = tuple[float, Table]
"""A plan's seconds per iteration, and its calls."""

SAMPLER = "actor_generate"
SKIPPING = ["plan.equal_share=0.3"]
DRAFTS = ["plan.accepted_tokens=2.8"]
FP8 = ["generation.quantization=fp8", "generation.cache_dtype=fp8"]
POOL_PARTS = (1, 2, 3, 4, 6, 8)
"""A peer that streams has no more responses under way than it wants. It is priced as if it sampled
each batch in this many rounds, which all keep their cache."""


def _problem(job: Job, *settings: str) -> tuple[Workload, Profile, float]:
    experiment = job_experiment(job, *settings)
    return experiment.workload, profile_to_plan_with(experiment), known(experiment.memory_limit_bytes())


def _fitting(space: Space, plans: list[Table | None]) -> list[Priced]:
    outcomes = [(evaluate(Evaluator.of(space, calls)), calls) for calls in plans if calls is not None]
    return [(seconds, calls) for (seconds, overflow), calls in outcomes if not overflow]


def synchronous_verl(job: Job, *, has_extra_pass: bool = True) -> Priced:
    workload, profile, limit_bytes = _problem(job)
    *calls, train = workload.graph.calls.values()
    extra_pass = infer_call("actor_infer", "actor", "response", "trainer_logprobs", train.responses)
    train = dataclasses.replace(train, inputs=[*train.inputs, *extra_pass.outputs])
    if has_extra_pass:
        workload = dataclasses.replace(workload, graph=DataflowGraph([*calls, extra_pass, train]))
    space = build_space(workload, profile, limit_bytes)
    [best] = _fitting(space, [best_baseline("verl", space)])
    return best


class DeviceCacheCost(GenerationCost):
    """A peer's generation, in which an interrupted response keeps its pages if the device has room."""

    def load(self, prompts: Numbers, cache_tokens: Numbers, round_tokens: int) -> DecodeLoad:
        load = super().load(prompts, cache_tokens, round_tokens)
        # A stream starts its responses one by one, so it is taken to start none that it must evict.
        return load._replace(evicted=0.0, dropped=(1 - load.room) * load.dropped)


def _keep_caches_on_devices(options: Table, workload: Workload, profile: Profile) -> None:
    """Prices the sampler's options again, for an engine that holds its weights and its cache for good."""
    for tp in np.unique(options.tp).tolist():
        own = options[options.tp == tp]
        layout = Layout(dp=own.dp, tp=tp)
        plans = CallPlan(layout, cache_tokens=own.cache_tokens, keep_groups=own.keep_groups)
        options.seconds[options.tp == tp] = DeviceCacheCost.of_call(workload, profile, SAMPLER, plans)
    options.engine_asleep_bytes += options.engine_weight_bytes + options.engine_active_bytes
    for field in ("engine_weight_bytes", "engine_active_bytes", "sleep_seconds"):
        options[field] = 0


def _sampler_options(workload: Workload, profile: Profile, limit_bytes: float, keeps_cache: bool) -> Table:
    tables = [price_call(workload, profile, SAMPLER, limit_bytes)]
    for share, parts in itertools.product(ROUND_SHARES, POOL_PARTS if keeps_cache else [1]):
        rollout = known(workload.rollout)._replace(round_tokens=int(share * workload.lengths.mean_response))
        part = dataclasses.replace(workload, rollout=rollout, batch_size=-(-workload.batch_size // parts))
        tables.append(price_call(part, profile, SAMPLER, limit_bytes))
        if keeps_cache:
            _keep_caches_on_devices(tables[-1], part, profile)
        tables[-1].seconds *= workload.batch_size / part.batch_size
    return best_options(join_tables(tables))


def asynchronous_verl(job: Job, *settings: str) -> Priced:
    queue = ["rollout.staleness=1", "rollout.correct_stale_tokens=false"]
    workload, profile, limit_bytes = _problem(job, *queue, *settings)
    plans = []
    for keeps_cache in (False, True):
        options = _sampler_options(workload, profile, limit_bytes, keeps_cache)
        space = build_space(workload, profile, limit_bytes, {SAMPLER: options})
        plans += _fitting(space, [best_baseline("verl", space), best_split(space)])
    return min(plans, key=lambda priced: priced[0])


def ours(job: Job, *settings: str) -> Priced:
    workload, profile, _ = _problem(job, *settings)
    document = planned_job(job, *settings)
    return known(document.estimate.iteration_seconds), plan_table(workload, profile, document.plan)


def fastest_overrides(job: Job, *settings: str) -> list[str]:
    """The line with which `real-hpc plan` ends."""
    experiment = job_experiment(job, *settings)
    gains = setting_gains(experiment, profile_to_plan_with(experiment), planned_job(job, *settings))
    return known(gains).overrides.split()


def contestants(job: Job) -> dict[str, Priced]:
    mean = job[5]
    rounds = ["rollout.staleness=1", f"rollout.round_tokens={round(2 * mean / 3)}", "rollout.keep_cache=true"]
    fastest = fastest_overrides(job, *SKIPPING, *DRAFTS)
    print(f"{job[0]} on {job[1]} GPUs is fastest with {' '.join(fastest)}", flush=True)
    return {
        "verl, synchronous": synchronous_verl(job),
        "verl, synchronous, without the extra pass": synchronous_verl(job, has_extra_pass=False),
        "verl, asynchronous": asynchronous_verl(job),
        "verl, asynchronous, with drafts and FP8": asynchronous_verl(job, *DRAFTS, *FP8),
        "verl, asynchronous, with skipping too": asynchronous_verl(job, *DRAFTS, *FP8, *SKIPPING),
        "Ours, with no equal groups": ours(job),
        "Ours, with 30% equal groups": ours(job, *SKIPPING),
        "and drafts": ours(job, *SKIPPING, *DRAFTS),
        "and staleness, rounds and a kept cache": ours(job, *SKIPPING, *DRAFTS, *rounds),
        "and FP8": ours(job, *SKIPPING, *DRAFTS, *rounds, *FP8),
        "The fastest settings that `plan` finds": ours(job, *SKIPPING, *DRAFTS, *fastest),
    }


def _gains(priced: dict[str, Priced], name: str) -> str:
    seconds = priced[name][0]
    synchronous = priced["verl, synchronous"][0] / seconds
    asynchronous = priced["verl, asynchronous"][0] / seconds
    return f"{seconds:.3g} ({synchronous:.2f}x, {asynchronous:.2f}x)"


def _terms(calls: Table) -> str:
    """Generation is the first call. The reward's time is negligible, so the rest is the actor's passes."""
    sampler = calls[0]
    cached = sampler.dp * sampler.cache_tokens / 1e6
    generation = f"{sampler.seconds:.3g} on {layout_of(sampler).size} with {cached:.0f}M"
    if sampler.kept_cache_bytes:
        generation += f" and {8 * sampler.kept_cache_bytes / 2**30:,.0f} GiB per host"
    return f"{generation}; {calls.seconds[1:].sum():.3g} on {layout_of(calls[-1]).size}"


def main() -> None:
    jobs = JOBS[:4]
    columns = [contestants(job) for job in jobs]
    header = ["", *(f"{model}, {gpus} GPUs" for model, gpus, *_ in jobs)]
    print("\nSimulated seconds per iteration, and the speed over synchronous and asynchronous verl\n")
    print_table(header, [[name, *(_gains(each, name) for each in columns)] for name in columns[0]])
    print("Generation's seconds, GPUs and cached tokens; and the seconds and GPUs of the actor's passes\n")
    print_table(header, [[name, *(_terms(each[name][1]) for each in columns)] for name in columns[0]])


if __name__ == "__main__":
    main()
