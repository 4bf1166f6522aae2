"""Chooses the generation engine, and checks that it can serve the run."""

import contextlib
import io
import os
import shutil
import sys
from pathlib import Path

import torch

from real_hpc.backend.device import check_fp8_runs_on
from real_hpc.core.config import Config
from real_hpc.core.errors import UserError, warn
from real_hpc.core.graph import DataflowGraph
from real_hpc.experiment import Experiment
from real_hpc.generation.vllm.drafters import Drafter
from real_hpc.generation.vllm.support import (
    LEAST_TEMPERATURE,
    PYTHON_VARIABLE,
    VERSION,
    installation_problem,
    model_problem,
)
from real_hpc.launchers.preflight.drafter import check_drafter_serves, find_drafter, generating_models
from real_hpc.launchers.preflight.fetch import find_models
from real_hpc.models.spec import ModelShape
from real_hpc.parallel.layout import ONE_RANK, Layout
from real_hpc.planning.plans.plan import read_plan
from real_hpc.planning.plans.vllm_splits import split_problem

INSTALL_ADVICE = (
    f"Install it with `pip install vllm=={VERSION}`, or name an interpreter that has it in generation.python"
)


def resolve_python(config: Config) -> None:
    """Makes `generation.python` absolute. It follows no link, because a venv's Python is a link."""
    generation = config.generation
    if python := generation.python or os.environ.get(PYTHON_VARIABLE):
        generation.python = str(Path(python).expanduser().absolute()) if "/" in python else python


def setup_problem(config: Config) -> str | None:
    """Returns why the installed vLLM cannot run, as far as this machine can tell."""
    cluster = config.cluster
    return installation_problem(config.generation.python or cluster.python or sys.executable, cluster.device)


def is_hidden(config: Config) -> bool:
    """Whether the ranks' software is in a container, or on a disk that this machine does not have."""
    cluster = config.cluster
    python = config.generation.python or cluster.python
    is_elsewhere = cluster.wrapper or (
        python and not shutil.which(python) and (cluster.python or cluster.site)
    )
    return cluster.launcher == "slurm" and bool(is_elsewhere)


def vllm_only_keys(config: Config) -> list[str]:
    """The user's settings that the built-in engine lacks."""
    names = ("drafter", "quantization", "cache_dtype")
    return [f"generation.{name}" for name in names if getattr(config.generation, name)]


def require_vllm(config: Config, *, only_planning: bool = False) -> None:
    """With a setting that only vLLM has, `auto` means vLLM. Refuses what is known without any model."""
    if not (keys := " and ".join(vllm_only_keys(config))):
        return
    generation = config.generation
    cluster = config.cluster
    if generation.engine == "builtin":
        raise UserError(
            f"only vLLM has {keys}, and the engine is the built-in one; set generation.engine=vllm"
        )
    generation.engine = "vllm"
    if config.dtype != "bfloat16" and (
        generation.quantization or (generation.cache_dtype and cluster.device == "cuda")
    ):
        raise UserError("vLLM's FP8 kernels need dtype=bfloat16")
    if only_planning:
        return
    resolve_python(config)
    if not is_hidden(config) and (problem := setup_problem(config)):
        raise UserError(f"only vLLM has {keys}, and {problem}. {INSTALL_ADVICE}")
    if generation.uses_fp8 and cluster.launcher == "local":
        check_fp8_runs_on(torch.device(cluster.device))


def _require_vllm_for_delta_net(
    config: Config, shape: ModelShape, sequence_tokens: int = 1, *, only_planning: bool = False
) -> None:
    """With a delta net, `auto` means vLLM, and no error may advise the built-in engine."""
    reason = f"only vLLM generates with the delta net of model_type={shape.family}"
    if config.generation.engine == "builtin":
        raise UserError(f"{reason}; set generation.engine=vllm")
    config.generation.engine = "vllm"
    if config.rollout.keep_cache:
        raise UserError("rollout.keep_cache cannot keep a delta net's states; set it to false")
    if (config.plan.accepted_tokens or 1) > 1:
        raise UserError("plan.accepted_tokens prices drafts, which are not supported with a delta net")
    if problem := _serving_problem(config, shape, sequence_tokens):
        raise UserError(f"{reason}, and {problem}")
    resolve_python(config)
    if not (only_planning or is_hidden(config)) and (problem := setup_problem(config)):
        raise UserError(f"{reason}, and {problem}. {INSTALL_ADVICE}")


def refuse_before_download(config: Config, graph: DataflowGraph) -> None:
    """Checks what needs vLLM against the models' configs, so that no weights are fetched in vain."""
    if not graph.generates:
        return
    require_vllm(config)
    models = {}
    # The warnings come when the weights are found, and so does any error in a model's config.
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(UserError):
        models = find_models(config, graph, for_planning=True, weights=False, only=generating_models(graph))
    for name, source in models.items():
        if (shape := source.shape(name)).is_recurrent:
            _require_vllm_for_delta_net(config, shape)
    if not (models and vllm_only_keys(config)):
        return
    drafter = find_drafter(config, graph, models)
    tp = config.plan.tp if config.plan.name == "symmetric" and not config.plan.file else 1
    for name, source in models.items():
        _check_split(config, drafter, source.shape(name), tp)


def _check_split(config: Config, drafter: Drafter | None, shape: ModelShape, tp: int) -> None:
    if problem := split_problem(
        shape, tp, drafter.shape if drafter else None, config.generation.quantization
    ):
        raise UserError(problem)


def _check_speedups(experiment: Experiment) -> None:
    config = experiment.config
    drafter = experiment.inputs.drafter
    for shape in _generating_shapes(experiment):
        _check_split(config, drafter, shape, 1)  # A plan's own tp is checked with the plan.
        if drafter:
            check_drafter_serves(config, drafter, shape, _longest(experiment))


def choose_engine(
    experiment: Experiment, *, only_planning: bool = False, said: set[str] | None = None
) -> Experiment:
    """Replaces `generation.engine=auto` in the config, and returns the experiment with the chosen engine.

    The choice is printed, unless `said` shows that an earlier point of a sweep has printed the same line.
    """
    config = experiment.config
    generation = experiment.config.generation
    if not experiment.graph.generates:
        if generation.engine == "auto":
            generation.engine = "builtin"
        return experiment
    resolve_python(config)
    require_vllm(config, only_planning=only_planning)
    for shape in _generating_shapes(experiment):
        if shape.is_recurrent:
            _require_vllm_for_delta_net(config, shape, _longest(experiment), only_planning=only_planning)
    reason = None
    if generation.engine == "auto":
        reason = _reason_against_vllm(experiment)
        generation.engine = "builtin" if reason else "vllm"
    elif generation.engine == "vllm":
        if problem := _any_serving_problem(experiment):
            without = "".join(f" {key}=null" for key in vllm_only_keys(config))
            raise UserError(f"generation.engine=vllm: {problem}; use generation.engine=builtin{without}")
        _check_speedups(experiment)
        if not (only_planning or is_hidden(config)) and (problem := setup_problem(config)):
            raise UserError(f"generation.engine=vllm: {problem}. {INSTALL_ADVICE}")
        if config.runtime.deterministic and config.cluster.device == "cuda":
            warn("runtime.deterministic does not reach vLLM's kernels, so this run may not repeat")
    name = f"vLLM {VERSION}" if generation.engine == "vllm" else "the built-in engine"
    line = f"Generation: {name}" + (f", because {reason}." if reason else ".")
    if only_planning and config.cluster.hardware and reason and reason == setup_problem(config):
        line += " If your cluster will have vLLM, add generation.engine=vllm: times and memory differ."
    said = set() if said is None else said
    if line not in said:
        print(line)
        said.add(line)
    return experiment.with_inputs(experiment.inputs)


def _reason_against_vllm(experiment: Experiment) -> str | None:
    config = experiment.config
    if config.cluster.device != "cuda" or config.dtype != "bfloat16":
        return "vLLM is the default only for bfloat16 on GPUs"
    if config.runtime.deterministic:
        return "runtime.deterministic does not reach vLLM's kernels"
    if is_hidden(config):
        return "the ranks' software cannot be seen from here; set generation.engine=vllm if it has vLLM"
    return setup_problem(config) or _any_serving_problem(experiment) or _plan_problem(experiment)


def _serving_problem(config: Config, shape: ModelShape, sequence_tokens: int) -> str | None:
    temperatures = {"generation": config.generation.temperature, "evaluation": config.evaluation.temperature}
    for section, temperature in temperatures.items():
        if temperature and temperature < LEAST_TEMPERATURE:
            return f"vLLM would raise {section}.temperature={temperature} to {LEAST_TEMPERATURE}"
    return model_problem(shape, config.cluster.device, str(config.dtype), sequence_tokens)


def _any_serving_problem(experiment: Experiment) -> str | None:
    for shape in _generating_shapes(experiment):
        if problem := _serving_problem(experiment.config, shape, _longest(experiment)):
            return problem
    return None


def _plan_problem(experiment: Experiment) -> str | None:
    settings = experiment.config.plan
    given = Layout(tp=settings.tp, pp=settings.pp) if settings.name == "symmetric" else ONE_RANK
    plan = read_plan(Path(settings.file), experiment.workload) if settings.file else None
    for name in _generate_calls(experiment):
        layout = plan[name].layout if plan else given
        shape = experiment.workload.shape_of(name)
        if layout.pp > 1:
            return f"the given plan generates with pp={layout.pp}, and vLLM needs pp=1"
        if shape.has_experts and (layout.ep not in (1, layout.tp) or shape.experts.count % layout.tp):
            return f"vLLM cannot divide the experts with the given plan's tp={layout.tp} and ep={layout.ep}"
        if problem := split_problem(shape, layout.tp, None, None):
            return problem
    return None


def _longest(experiment: Experiment) -> int:
    lengths = experiment.workload.lengths
    return lengths.max_prompt + lengths.max_response


def _generating_shapes(experiment: Experiment) -> list[ModelShape]:
    return [experiment.workload.shape_of(name) for name in _generate_calls(experiment)]


def _generate_calls(experiment: Experiment) -> list[str]:
    return [name for name, call in experiment.graph.calls.items() if call.kind == "generate"]
