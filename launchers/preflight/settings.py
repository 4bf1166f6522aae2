"""Checks a config's values, and fills in the defaults that depend on other values or on this machine."""

import math
import re
from pathlib import Path
from typing import Any

from real_hpc.backend.traits import TRAITS
from real_hpc.core.bounds import check_bounds
from real_hpc.core.config import ClusterConfig, Config
from real_hpc.core.errors import UserError, warn
from real_hpc.core.graph import DataflowGraph
from real_hpc.data.readers.sources import is_file_name, sources_of
from real_hpc.data.tokenizer_loading import BUILT_IN_TEMPLATES
from real_hpc.launchers.preflight.data_choice import check_data_choice
from real_hpc.launchers.preflight.lora import actor_is_adapter
from real_hpc.launchers.slurm.units import minutes_of
from real_hpc.user_code.loading import absolute_reference

JOB_TYPES = ("profile", "search", "execute")
DEFAULT_LR = 1e-6
_SUPERVISED_LRS = {"sft": 2e-5, "reward_model": 1e-5}
_LORA_LR_FACTOR = 10


def check_values(config: Config) -> None:
    check_bounds(config)
    if config.epochs and config.iterations:
        raise UserError(
            f"epochs and iterations={config.iterations} both give the run's length; add iterations=null"
        )
    if (cap := config.algorithm.dual_clip) is not None:
        if cap <= 1:
            raise UserError(f"algorithm.dual_clip must be more than 1, not {cap}")
        if config.algorithm.clip_mode == "weight":
            raise UserError(
                "algorithm.dual_clip clips the objective, which algorithm.clip_mode=weight does not"
            )
    for key, path in (("path", config.data.path), ("eval_path", config.data.eval_path)):
        entries = path if isinstance(path, list) else [path]
        if not entries or any(isinstance(each, dict | list) for each in entries):
            raise UserError(f"data.{key} must be a name or a list of names, not {path}")
    check_data_choice(config.data)
    if config.data.delimiter is not None and len(config.data.delimiter) != 1:
        raise UserError(f"data.delimiter must be one character, not {config.data.delimiter!r}")
    for name in config.cluster.environment:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UserError(f"cluster.environment: {name!r} is not a variable name")


def _resolve_time_limits(cluster: ClusterConfig) -> None:
    sections: dict[str, Any] = {f"cluster.{job_type}": getattr(cluster, job_type) for job_type in JOB_TYPES}
    for key, section in ({"cluster": cluster} | sections).items():
        if section is cluster or section.time_minutes not in (None, 0):
            minutes = minutes_of(section.time_minutes)
            if minutes is None:
                raise UserError(
                    f"{key}.time_minutes={section.time_minutes} is not a time; write 240, 4:00:00 or 1-12"
                )
            section.time_minutes = minutes
        else:
            section.time_minutes = None


def _absolute(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().absolute())


def _absolute_if_local(name: str | None) -> str | None:
    """Makes a local path absolute, because jobs may start in another folder. A Hub name is unchanged."""
    local = name and (
        Path(name).expanduser().exists() or is_file_name(name) or name.startswith((".", "/", "~"))
    )
    return _absolute(name) if local else name


def _absolute_sources(path: Any) -> Any:
    sources = [_absolute_if_local(source) for source in sources_of(path)]
    return sources if len(sources) > 1 else next(iter(sources), None)


def _listed(key: str, value: Any) -> list[str]:
    if value is None:
        return []
    values = value if isinstance(value, list) else [value]
    if any(type(each) not in (str, int) or each == "" for each in values):
        raise UserError(f"{key} must be a text or a list of texts, none of them empty, not {value!r}")
    return [str(each) for each in values]


def resolve_defaults(config: Config, *, needs_devices: bool = True) -> None:
    """Makes the config mean the same from any folder and on any node."""
    _resolve_time_limits(config.cluster)
    check_values(config)
    for model in (config.actor, config.reference, config.critic, config.reward):
        model.path = _absolute_if_local(model.path)
    config.lora.path = _absolute_if_local(config.lora.path)
    if config.generation.drafter != "ngram":
        config.generation.drafter = _absolute_if_local(config.generation.drafter)
    if config.optimizer.lr is None:
        config.optimizer.lr = default_lr(config, starts_from_adapter=actor_is_adapter(config))
    data = config.data
    cluster = config.cluster
    reward = config.reward
    data.path = _absolute_sources(data.path)
    data.eval_path = _absolute_sources(data.eval_path)
    if data.chat_template not in BUILT_IN_TEMPLATES:
        data.chat_template = _absolute(data.chat_template)
    config.plan.file = _absolute(config.plan.file)
    config.lengths.from_run = _absolute(config.lengths.from_run)
    cluster.template_dir = _absolute(cluster.template_dir)
    config.profile.cache_dir = str(_absolute(config.profile.cache_dir))
    if config.plan.adapt and config.plan.file:
        warn("plan.adapt is not used, because a plan from plan.file never changes")
    algorithm = config.algorithm
    algorithm.file = algorithm.file and absolute_reference(algorithm.file)
    algorithm.advantage = algorithm.advantage and absolute_reference(algorithm.advantage)
    algorithm.loss = algorithm.loss and absolute_reference(algorithm.loss)

    tools = config.tools
    functions = _listed("reward.function", reward.function or None)
    reward.function = [absolute_reference(function) for function in functions] or None
    tool_functions = _listed("tools.functions", tools.functions)
    tools.functions = [absolute_reference(function) for function in tool_functions] or None
    tools.environment = tools.environment and absolute_reference(tools.environment)
    config.agent.function = config.agent.function and absolute_reference(config.agent.function)
    # Hydra leaves \n on the command line as two characters.
    stops = [each.replace("\\n", "\n") for each in _listed("generation.stop", config.generation.stop)]
    config.generation.stop = stops or None
    if reward.weights is not None and len(reward.weights) != len(functions):
        raise UserError(
            f"reward.weights has {len(reward.weights)} entries for {len(functions)} in reward.function"
        )
    if not all(map(math.isfinite, [*(reward.weights or []), reward.model_weight, reward.error_score or 0])):
        raise UserError("reward.weights, reward.model_weight and reward.error_score must be finite")
    if config.tokens_per_iteration:
        config.batch_size = max(1, config.tokens_per_iteration // config.context_length)
    _resolve_devices(config, needs_devices)


def default_lr(config: Config, *, starts_from_adapter: bool = False) -> float:
    lr = _SUPERVISED_LRS.get(config.algorithm.name, DEFAULT_LR)
    has_adapters = config.lora.rank or config.lora.path or starts_from_adapter
    return round(lr * _LORA_LR_FACTOR, 12) if has_adapters else lr


def _resolve_devices(config: Config, needs_devices: bool) -> None:
    import torch

    from real_hpc.backend.device import check_device_supports

    cluster = config.cluster
    if cluster.launcher == "slurm":
        if cluster.device == "auto" or cluster.devices_per_node is None:
            raise UserError("on Slurm, set cluster.device to cpu or cuda, and set cluster.devices_per_node")
    elif cluster.hardware is not None and not needs_devices:
        cluster.device = "cuda"
        cluster.devices_per_node = cluster.devices_per_node or 8
    else:
        gpus = torch.cuda.device_count()
        if cluster.device == "auto":
            cluster.device = "cuda" if gpus else "cpu"
        cluster.devices_per_node = cluster.devices_per_node or (
            max(1, gpus // cluster.nodes) if cluster.device == "cuda" else 2
        )
        if cluster.device == "cuda" and cluster.world_size > gpus:
            raise UserError(
                f"cluster.device=cuda needs {cluster.world_size} GPUs, and this machine has {gpus}; "
                "use cluster.device=cpu or fewer devices"
            )
    cluster.usable_memory = cluster.usable_memory or TRAITS[cluster.device].usable_share
    config.dtype = config.dtype or ("bfloat16" if cluster.device == "cuda" else "float32")
    if cluster.launcher == "local" and needs_devices:
        check_device_supports(cluster.device, config.dtype)


def resolve_lengths(config: Config, graph: DataflowGraph) -> None:
    for call in graph.calls.values():
        if call.minibatches > config.batch_size:
            raise UserError(
                f"algorithm.minibatches={call.minibatches} is more than batch_size={config.batch_size}"
            )
    context = config.context_length
    generation = config.generation
    prompt = config.max_prompt_length
    new = generation.max_new_tokens
    if graph.generates:
        # An unset length defaults to half the context, or to what the other length leaves if that is less.
        new = generation.max_new_tokens = new or min(context - context // 2, context - (prompt or 0))
        prompt = config.max_prompt_length = prompt or min(context // 2, context - new)
    else:
        prompt = prompt or context // 2
        new = 1
    if min(prompt, new) < 1 or prompt + new > context:
        # A length that is under 1 here was not given, but is what the other one leaves.
        a_prompt = "a prompt" + f" of max_prompt_length={prompt}" * (prompt > 0)
        a_response = "a response" + f" of generation.max_new_tokens={new}" * (new > 0 and graph.generates)
        raise UserError(
            f"{a_prompt} and {a_response} do not fit in context_length={context}, which counts both; "
            "raise the context, or lower the limit"
        )
    if graph.generates and (config.algorithm.overlong_tokens or 0) > new:
        raise UserError(
            f"algorithm.overlong_tokens={config.algorithm.overlong_tokens} is more than "
            f"generation.max_new_tokens={new}"
        )
