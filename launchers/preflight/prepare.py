"""Everything that can be known before queueing is checked here, and stored in the run folder."""

import importlib.util
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from real_hpc.algorithms import build_graph
from real_hpc.backend.decode_attention import warn_without_paged_flash
from real_hpc.backend.device import DTYPES
from real_hpc.backend.fla_support import fla_obstacle
from real_hpc.core.config import Config
from real_hpc.core.errors import UserError, warn
from real_hpc.core.run_folder import RunFolder
from real_hpc.experiment import Experiment
from real_hpc.inputs import Inputs
from real_hpc.launchers.preflight.agent import check_agent_settings, try_agent
from real_hpc.launchers.preflight.code_copy import fill_copy
from real_hpc.launchers.preflight.drafter import find_drafter
from real_hpc.launchers.preflight.engine import choose_engine, refuse_before_download
from real_hpc.launchers.preflight.fetch import find_models
from real_hpc.launchers.preflight.job_limits import ask_for_host_memory, check_time_limit
from real_hpc.launchers.preflight.lengths import resolve_expected_lengths, take_earlier_figures
from real_hpc.launchers.preflight.lora import add_adapters, find_base_of_adapter
from real_hpc.launchers.preflight.machines import describe_machines
from real_hpc.launchers.preflight.reward_trial import try_reward_functions
from real_hpc.launchers.preflight.rows import prepare_data, stop_at_turn_end, write_preview
from real_hpc.launchers.preflight.secrets import refuse_secrets
from real_hpc.launchers.preflight.settings import resolve_defaults, resolve_lengths
from real_hpc.launchers.preflight.tokenizer_files import store_export_files, store_tokenizers
from real_hpc.launchers.preflight.tools import load_tools, try_tools
from real_hpc.launchers.preflight.unused_settings import check_settings_are_used
from real_hpc.models.spec import ModelShape
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.profiling.cache import cached_profile
from real_hpc.planning.search.feasibility import check_anything_fits, check_given_plan
from real_hpc.planning.search.planner import describe_plan, fixed_plan
from real_hpc.planning.search.remedies import with_remedies
from real_hpc.user_code.copies import CodeCopy
from real_hpc.user_code.loading import using_copy


@dataclass
class SweepMemory:
    """What earlier points of a sweep have found out."""

    node_listings: dict[str, str] = field(default_factory=dict)
    reward_trials: set[str] = field(default_factory=set)
    engine_choices: set[str] = field(default_factory=set)
    tools: dict[str, Any] = field(default_factory=dict)


def prepare_run(
    config: Config,
    folder: RunFolder,
    *,
    contact_slurm: bool = True,
    known: SweepMemory | None = None,
    given_keys: Collection[str] = (),
) -> Experiment:
    known = known or SweepMemory()
    refuse_secrets(config)
    resolve_defaults(config)
    copy = CodeCopy(folder.code(1))
    # The code is copied first, so that the checks see the very code that will run.
    fill_copy(copy, config, Path.cwd())
    with using_copy(copy if copy.exists else None):
        if config.logging.wandb_project and not importlib.util.find_spec("wandb"):
            raise UserError("logging.wandb_project needs `pip install wandb`")
        find_base_of_adapter(config)
        schemas = load_tools(config, known.tools)
        graph = build_graph(config)
        check_agent_settings(config, graph)
        resolve_lengths(config, graph)
        if config.reward.function and ("reward" not in graph.models or "reward" in graph.trainers):
            warn(f"algorithm={config.algorithm.name} does not use reward.function")
        response_shape = resolve_expected_lengths(config, graph, has_rows=not config.data.synthetic)
        refuse_before_download(config, graph)
        inputs = Inputs(find_models(config, graph), work_dir=os.getcwd(), response_shape=response_shape)
        inputs.tools = schemas
        take_earlier_figures(config, inputs)
        add_adapters(config, graph, inputs.models)
        describe_machines(config, inputs, contact_slurm=contact_slurm, listings=known.node_listings)
        tokenizer, inputs.stop_tokens = store_tokenizers(config, graph, inputs.models, folder)
        inputs.drafter = find_drafter(config, graph, inputs.models, tokenizer)
        experiment = Experiment(folder, config, inputs)
        inputs.data = prepare_data(experiment, tokenizer)
        write_preview(experiment, tokenizer)
        stop_at_turn_end(experiment, tokenizer)
        store_export_files(experiment, tokenizer)
        try_agent(experiment)
        try_reward_functions(experiment, tokenizer, known.reward_trials, try_tools(experiment, tokenizer))
        experiment = choose_engine(experiment, said=known.engine_choices)
        _warn_of_slow_decoding(experiment)
        _warn_of_slow_delta_nets(experiment)
        check_settings_are_used(experiment, given_keys)
        if document := plan_before_queueing(experiment):
            document.write(folder.plan)
    experiment.inputs.code_number = 1 if copy.exists else None
    experiment.save()
    return experiment


def _warn_of_slow_decoding(experiment: Experiment) -> None:
    """The ranks warn too, but only in their logs. Under `cluster.python` their torch may differ from ours."""
    config = experiment.config
    workload = experiment.workload
    for name, call in experiment.graph.calls.items():
        is_built_in = call.kind == "generate" and not workload.uses_vllm(name)
        if is_built_in and workload.device.has_flash and not config.cluster.python:
            for attention in workload.shape_of(name).attentions:
                warn_without_paged_flash(attention.head_dim, DTYPES[str(config.dtype)])


def _warn_of_slow_delta_nets(experiment: Experiment) -> None:
    """Says nothing if the ranks have other software than this machine."""
    config = experiment.config
    workload = experiment.workload
    if not workload.device.has_triton or config.cluster.python or config.cluster.wrapper:
        return
    if any(isinstance(model, ModelShape) and model.is_recurrent for model in workload.models.values()):
        obstacle = fla_obstacle(workload.device, workload.dtype_bytes, config.runtime.deterministic)
        if obstacle:
            warn(f"the delta nets run in plain torch, which is slower, because {obstacle}")


def plan_before_queueing(experiment: Experiment) -> PlanDocument | None:
    """Checks and describes a given plan. If a search is to find the plan, checks that some plan fits."""
    workload = experiment.workload
    profile = cached_profile(experiment)
    limit_bytes = experiment.memory_limit_bytes(profile)
    if experiment.config.plan.needs_profile:
        if limit_bytes:
            with with_remedies(workload, limit_bytes, experiment.config):
                check_anything_fits(workload, limit_bytes)
        check_time_limit(experiment, None, profile)
        return None
    document = describe_plan(fixed_plan(experiment.config.plan, workload), workload, profile, limit_bytes)
    ask_for_host_memory(experiment, document.estimate)
    check_given_plan(experiment.workload, document.estimate, experiment.usable_share)
    check_time_limit(experiment, document.plan, profile)
    return document
