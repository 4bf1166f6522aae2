"""`real-hpc plan` runs only the search. It uses a measured profile if one exists, or else a data sheet."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from real_hpc.algorithms import build_graph
from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.graph import HEADS
from real_hpc.core.run_folder import RunFolder
from real_hpc.core.stored import write_record
from real_hpc.experiment import Experiment
from real_hpc.inputs import Inputs
from real_hpc.jobs.context_sweep import compare_lengths
from real_hpc.launchers.chain import errors_naming_point
from real_hpc.launchers.compose import Point
from real_hpc.launchers.folders import new_folders
from real_hpc.launchers.foreground import run_in_foreground
from real_hpc.launchers.job_list import jobs_for
from real_hpc.launchers.preflight.drafter import find_drafter
from real_hpc.launchers.preflight.engine import choose_engine
from real_hpc.launchers.preflight.fetch import find_models
from real_hpc.launchers.preflight.hub import DownloadFailed
from real_hpc.launchers.preflight.lengths import (
    resolve_expected_lengths,
    take_earlier_figures,
    warn_of_unused_context,
)
from real_hpc.launchers.preflight.lora import add_adapters, find_base_of_adapter
from real_hpc.launchers.preflight.machines import describe_machines, node_memory_bytes
from real_hpc.launchers.preflight.rows import measure_data
from real_hpc.launchers.preflight.secrets import refuse_secrets
from real_hpc.launchers.preflight.settings import resolve_defaults, resolve_lengths
from real_hpc.launchers.preflight.tools import data_settings, load_tools
from real_hpc.launchers.preflight.unused_settings import warn_of_unplanned_settings
from real_hpc.launchers.presets import preset_with_path
from real_hpc.launchers.setting_gains import setting_gains
from real_hpc.planning.estimate.calls import analytic_profile
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.plans.workload import Workload
from real_hpc.planning.profiling.cache import cached_profile, load_profile
from real_hpc.planning.search.feasibility import NoFit, check_anything_fits
from real_hpc.planning.search.planner import describe_plan, fixed_plan, make_plan
from real_hpc.planning.search.remedies import with_remedies
from real_hpc.report.html import write_reports
from real_hpc.report.terminal import print_gains, print_plan, print_sweep
from real_hpc.supervision.state import Failure


@contextmanager
def _offering_presets() -> Iterator[None]:
    try:
        yield
    except DownloadFailed as error:
        role = error.key.removesuffix(".path")
        if role in HEADS and (preset := preset_with_path(error.name)):
            raise UserError(f"{error}. To plan without a download, give model@{role}={preset}") from None
        raise


def experiment_to_plan(config: Config, folder: RunFolder, said: set[str] | None = None) -> Experiment:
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
    take_earlier_figures(config, inputs)
    add_adapters(config, graph, inputs.models)
    inputs.drafter = find_drafter(config, graph, inputs.models)
    if config.data.path:
        inputs.planned_data, inputs.planned_eval_rows = measure_data(
            config, graph, data_settings(config, schemas)
        )
    if config.generation.engine == "auto" and graph.generates and (config.plan.accepted_tokens or 1) > 1:
        config.generation.engine = "vllm"  # `auto` would need it to be installed
    return choose_engine(Experiment(folder, config, inputs), only_planning=True, said=said)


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
            "or give its data sheet in cluster.hardware (see docs/cost-model.md)"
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


def _guesses(experiment: Experiment) -> Iterator[str]:
    """Names the settings that replace the costliest things that were assumed."""
    config = experiment.config
    workload = experiment.workload
    lengths = workload.lengths
    has_reward_model = "reward" in workload.models and workload.models["reward"].parameters
    if has_reward_model and not (config.reward.is_named or "reward" in experiment.graph.trainers):
        yield "No reward is named, so a reward model is assumed. For a function, add reward.function=gsm8k."
    if config.data.synthetic or not experiment.graph.generates:
        return
    if lengths.mean_prompt == config.max_prompt_length and not config.data.path:
        yield "Every prompt is taken at max_prompt_length. If most are shorter, set lengths.mean_prompt."
    if lengths.mean_response == config.generation.max_new_tokens:
        yield "Every response is taken at its limit. If most are shorter, set lengths.mean_response."


def plan_points(points: list[Point]) -> int:
    with new_folders(points) as (root, folders):
        experiments = []
        said = set[str]()
        for point, folder in zip(points, folders):
            with errors_naming_point(point), _offering_presets():
                experiments.append(experiment_to_plan(point.config, folder, said))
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
    guesses = dict.fromkeys(guess for experiment in experiments for guess in _guesses(experiment))
    if len(points) > 1:
        compare_lengths(root, profile_to_plan_with)
        print_sweep(root)
        print(*guesses, f"Written: {write_reports(root)}", sep="\n")
        return 0
    [experiment] = experiments
    print(_what_was_planned(experiment.workload, experiment.config))
    document = PlanDocument.read(experiment.folder.plan)
    print_plan(document)
    print(*guesses, f"Written: {write_reports(root)} and {experiment.folder.plan}", sep="\n")
    print(
        "To train, give the same settings and your data to `real-hpc run`, which profiles and searches anew."
    )
    if document.search:
        with Console(stderr=True).status("pricing other settings"):
            gains = setting_gains(experiment, profile, document)
        if gains:
            print_gains(gains)
    return 0
