"""`real-hpc plan` runs only the search. It uses a measured profile if one exists, or else a data sheet."""

import itertools
import os
from dataclasses import replace

from rich.console import Console

from real_hpc.algorithms import build_graph
from real_hpc.core.config import Config, RolloutConfig
from real_hpc.core.errors import UserError
from real_hpc.core.run_folder import RunFolder
from real_hpc.core.stored import write_record
from real_hpc.experiment import Experiment
from real_hpc.inputs import Inputs
from real_hpc.launchers.chain import errors_naming_point
from real_hpc.launchers.compose import Point
from real_hpc.launchers.folders import new_folders
from real_hpc.launchers.foreground import run_in_foreground
from real_hpc.launchers.job_list import jobs_for
from real_hpc.launchers.preflight.drafter import find_drafter
from real_hpc.launchers.preflight.engine import choose_engine
from real_hpc.launchers.preflight.fetch import find_models
from real_hpc.launchers.preflight.lengths import (
    resolve_expected_lengths,
    tool_load_from_run,
    warn_of_unused_context,
)
from real_hpc.launchers.preflight.lora import add_adapters, find_base_of_adapter
from real_hpc.launchers.preflight.machines import describe_machines, node_memory_bytes
from real_hpc.launchers.preflight.rows import measure_data
from real_hpc.launchers.preflight.secrets import refuse_secrets
from real_hpc.launchers.preflight.settings import resolve_defaults, resolve_lengths
from real_hpc.launchers.preflight.tools import data_settings, load_tools
from real_hpc.launchers.preflight.unused_settings import warn_of_unplanned_settings
from real_hpc.planning.estimate.calls import analytic_profile
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.plans.rollout import Rollout
from real_hpc.planning.plans.workload import Workload
from real_hpc.planning.profiling.cache import cached_profile, load_profile
from real_hpc.planning.search.baselines import best_baseline, best_split
from real_hpc.planning.search.feasibility import NoFit, check_anything_fits
from real_hpc.planning.search.planner import describe_plan, fixed_plan, make_plan
from real_hpc.planning.search.remedies import with_remedies
from real_hpc.planning.search.search import short_search
from real_hpc.planning.search.space import build_space
from real_hpc.report.html import write_reports
from real_hpc.report.tables import Table, rollout_table
from real_hpc.report.terminal import print_plan, print_rollout_gains, print_sweep
from real_hpc.supervision.state import Failure

ROUNDS_PER_LIMIT = 4


def experiment_to_plan(config: Config, folder: RunFolder) -> Experiment:
    """Lengths come from `lengths.*` and `data.path`. A length that neither gives is taken at its limit."""
    refuse_secrets(config)
    resolve_defaults(config, needs_devices=False)
    find_base_of_adapter(config)
    schemas = load_tools(config)
    graph = build_graph(config)
    cluster = config.cluster
    resolve_lengths(config, graph)
    response_shape = resolve_expected_lengths(config, graph, has_rows=bool(config.data.path))
    if cluster.hardware is not None and cluster.device_memory_gb is None:
        raise UserError("a data sheet in cluster.hardware also needs cluster.device_memory_gb")
    measures_here = cluster.launcher == "local" and cluster.hardware is None
    models = find_models(config, graph, for_planning=True, weights=False)
    if measures_here and any(source.unsharded and source.folder for source in models.values()):
        models = find_models(config, graph, for_planning=True)  # Timing a classifier needs its weights.
    inputs = Inputs(models, work_dir=os.getcwd(), response_shape=response_shape)
    if measures_here or cluster.launcher == "slurm":
        describe_machines(config, inputs, contact_slurm=False)
    inputs.node_memory_bytes = node_memory_bytes(config)
    inputs.earlier_tools = tool_load_from_run(config)
    add_adapters(config, graph, inputs.models)
    inputs.drafter = find_drafter(config, graph, inputs.models)
    if config.data.path:
        inputs.planned_data, inputs.planned_eval_rows = measure_data(
            config, graph, data_settings(config, schemas)
        )
    return choose_engine(Experiment(folder, config, inputs), only_planning=True)


def profile_to_plan_with(experiment: Experiment) -> Profile:
    cluster = experiment.config.cluster
    if profile := cached_profile(experiment):
        return profile
    if cluster.hardware is not None:
        return analytic_profile(
            experiment.workload, cluster.hardware, int((cluster.device_memory_gb or 0) * 2**30)
        )
    if cluster.launcher != "local":
        raise UserError(
            "this cluster has no measured profile of these models yet. "
            "Use cluster=dgx_h100 or cluster=dgx_a100, "
            "or give its data sheet in cluster.hardware (see docs/planning.md)"
        )
    try:
        check_anything_fits(experiment.workload, experiment.memory_limit_bytes() or 0)
    except NoFit as error:
        raise NoFit(
            f"on this machine, {error}. To plan for GPUs, add cluster=dgx_h100", error.shortfall_bytes
        ) from None
    if run_in_foreground(jobs_for([experiment], execute=False)):
        raise UserError("profiling this machine failed")
    return load_profile(experiment)


def _plan(experiment: Experiment, label: str) -> Profile:
    settings = experiment.config.plan
    workload = experiment.workload
    profile = profile_to_plan_with(experiment)
    limit_bytes = experiment.memory_limit_bytes(profile)
    assert limit_bytes is not None
    if settings.needs_profile:
        with (
            Console(stderr=True).status(f"searching {label}".replace("[", "(")),
            with_remedies(workload, limit_bytes, experiment.config),
        ):
            document = make_plan(settings, workload, profile, limit_bytes)
    else:
        document = describe_plan(fixed_plan(settings, workload), workload, profile, limit_bytes)
    document.write(experiment.folder.plan)
    return profile


def _what_was_planned(workload: Workload, config: Config) -> str:
    """This is printed because defaults, such as a critic as large as the actor, decide much of a plan."""
    sizes = {name: model.parameters for name, model in workload.models.items()}
    models = ", ".join(f"{name} {size / 1e9:.3g}B" for name, size in sizes.items() if size)
    return (
        f"{config.algorithm.name} with {models}; "
        f"batch_size={config.batch_size}, context_length={config.context_length}"
    )


def plan_points(points: list[Point]) -> int:
    with new_folders(points) as (root, folders):
        experiments = []
        for point, folder in zip(points, folders):
            with errors_naming_point(point):
                experiments.append(experiment_to_plan(point.config, folder))
                warn_of_unplanned_settings(experiments[-1], point.given_keys)
                experiments[-1].save()
                warn_of_unused_context(experiments[-1])
        for point, experiment in zip(points, experiments):
            with errors_naming_point(point):
                try:
                    profile = _plan(experiment, point.label)
                except NoFit as error:
                    if len(points) == 1:
                        raise
                    failure = Failure(
                        "search", str(error), does_not_fit=True, shortfall_bytes=error.shortfall_bytes
                    )
                    write_record(experiment.folder.failure, failure)
    if len(points) > 1:
        print_sweep(root)
        print(f"Written: {write_reports(root)}")
        return 0
    [experiment] = experiments
    print(_what_was_planned(experiment.workload, experiment.config))
    document = PlanDocument.read(experiment.folder.plan)
    print_plan(document)
    if document.search and (gains := rollout_gains(experiment, profile, document.estimate.iteration_seconds)):
        print_rollout_gains(gains, experiment.config.plan.dropped_share)
    print(f"Written: {write_reports(root)} and {experiment.folder.plan}")
    return 0


def _rollout_choices(experiment: Experiment) -> list[RolloutConfig]:
    """The settings to compare, with the synchronous choice first. A value that the user gave is kept."""
    own = experiment.config.rollout
    staleness = own.staleness or 1
    tokens = own.round_tokens or -(-experiment.new_tokens // ROUNDS_PER_LIMIT)
    choices = [
        replace(own, staleness=each_staleness, round_tokens=round_tokens)
        for round_tokens, each_staleness in itertools.product((None, tokens), (0, staleness))
    ]
    if Rollout(drops_groups=True).refusal(experiment.graph) is None:
        choices.append(replace(choices[0], drop_equal_rewards=not own.drop_equal_rewards))
    return choices


def _rollout_label(settings: RolloutConfig) -> str:
    parts = [f"staleness={settings.staleness}"] if settings.staleness else []
    parts += [f"round_tokens={settings.round_tokens}"] if settings.round_tokens else []
    parts += ["drop_equal_rewards=true"] if settings.drop_equal_rewards else []
    return " ".join(parts) or "none"


def rollout_gains(experiment: Experiment, profile: Profile, own_seconds: float | None) -> Table | None:
    """Runs a short search for each rollout setting to find its gain. Returns None if no queue can be used."""
    if Rollout().refusal(experiment.graph) or not own_seconds:
        return None
    config = experiment.config
    limit_bytes = experiment.memory_limit_bytes(profile) or 0
    space = None
    seconds = dict[str, float | None]()
    for settings in _rollout_choices(experiment):
        if settings == config.rollout:
            seconds[_rollout_label(settings)] = own_seconds
            continue
        variant = Experiment(experiment.folder, replace(config, rollout=settings), experiment.inputs)
        space = build_space(variant.workload, profile, limit_bytes, like=space)
        baselines = [best_baseline("verl", space), best_split(space)]
        starts = [start for start in baselines if start is not None]
        seconds[_rollout_label(settings)] = short_search(space, starts)
    return rollout_table(seconds, own_seconds)
