"""Checks a config's values, and fills in the defaults that depend on other values or on this machine."""

import math
import re
from pathlib import Path
from typing import Any

from real_hpc.config import Config
from real_hpc.data.sources import is_file_name
from real_hpc.errors import UserError, suggestion
from real_hpc.graph import DataflowGraph
from real_hpc.user_code import absolute_reference

STAGES = ("profile", "search", "execute")
_GPU_REQUESTS = ("gres", "gpus-per-node", "gpus", "none")
_CHOICES = {
    "dtype": ("float32", "bfloat16"),
    "algorithm.loss_mean": ("token", "sequence"),
    "data.overlong": ("refuse", "drop"),
    "optimizer.decay": ("constant", "linear", "cosine"),
    "cluster.launcher": ("local", "slurm"),
    "cluster.device": ("auto", "cpu", "cuda"),
    "cluster.allocation": ("auto", "new", "current"),
    "cluster.gpu_request": _GPU_REQUESTS,
    **{f"cluster.{stage}.gpu_request": _GPU_REQUESTS for stage in STAGES},
    "plan.name": ("search", "heuristic", "symmetric", "deepspeed_chat", "openrlhf", "nemo_aligner", "verl"),
    "logging.wandb_mode": ("offline", "online"),
}
_POSITIVE = """
    iterations batch_size tokens_per_iteration context_length max_prompt_length
    generation.max_new_tokens generation.top_p algorithm.minibatches algorithm.group_size
    algorithm.kl_target algorithm.kl_horizon algorithm.reward_clip algorithm.beta algorithm.value_clip
    algorithm.clip algorithm.clip_high reward.timeout_seconds reward.workers optimizer.eps
    cluster.nodes cluster.devices_per_node cluster.device_memory_gb cluster.usable_memory
    cluster.time_minutes cluster.signal_seconds plan.seconds plan.tp plan.pp plan.micro_batches
    checkpoint.keep evaluation.every runtime.stuck_seconds runtime.silence_seconds runtime.startup_seconds
    cluster.hardware.tflops cluster.hardware.memory_gb_per_s cluster.hardware.link_gb_per_s
    cluster.hardware.network_gb_per_s cluster.hardware.host_gb_per_s"""
_NOT_NEGATIVE = """
    seed plan.seed generation.temperature generation.top_k algorithm.kl_coef algorithm.gamma
    algorithm.gae_lambda optimizer.lr optimizer.critic_lr optimizer.weight_decay optimizer.max_grad_norm
    optimizer.warmup_updates optimizer.final_lr_ratio optimizer.beta1 optimizer.beta2 checkpoint.every"""
_AT_MOST = {
    **dict.fromkeys(
        ("generation.top_p", "algorithm.gamma", "algorithm.gae_lambda", "optimizer.final_lr_ratio"), 1
    ),
    **dict.fromkeys(("optimizer.beta1", "optimizer.beta2"), 0.999999),
    **dict.fromkeys(("seed", "plan.seed"), 2**31 - 1),
}
_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|KEY)($|_)", re.IGNORECASE)


def value_of(config: Config, key: str) -> Any:
    node: Any = config
    for name in key.split("."):
        node = getattr(node, name, None)
    return node


def check_values(config: Config) -> None:
    for key, choices in _CHOICES.items():
        if (value := value_of(config, key)) not in (None, *choices):
            raise UserError(f"{key}={value} is not one of {', '.join(choices)}.{suggestion(value, choices)}")
    for keys, wanted in ((_POSITIVE, "more than 0"), (_NOT_NEGATIVE, "at least 0")):
        for key in keys.split():
            value = value_of(config, key)
            if value is not None and (
                not math.isfinite(value) or value < 0 or (value == 0 and keys is _POSITIVE)
            ):
                raise UserError(f"{key} must be {wanted}, not {value}")
    for key, most in _AT_MOST.items():
        if value_of(config, key) > most:
            raise UserError(f"{key} must be at most {most}, not {value_of(config, key)}")
    if config.data.delimiter is not None and len(config.data.delimiter) != 1:
        raise UserError(f"data.delimiter must be one character, not {config.data.delimiter!r}")
    for section, values in (("environment", config.cluster.environment), ("site", config.cluster.site)):
        for name in values:
            if _SECRET.search(name):
                raise UserError(
                    f"cluster.{section}.{name} looks like a secret, and would be written to the run folder; "
                    "export it in your shell, and the jobs inherit it"
                )
            if section == "environment" and not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise UserError(f"cluster.environment: {name!r} is not a variable name")


def _absolute(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().absolute())


def _if_local(name: str | None) -> str | None:
    """A file or folder becomes absolute, because jobs may start elsewhere. A hub name stays."""
    local = name and (
        Path(name).expanduser().exists() or is_file_name(name) or name.startswith((".", "/", "~"))
    )
    return _absolute(name) if local else name


def settle(config: Config, *, needs_devices: bool = True) -> None:
    """Make the config mean the same from any folder and on any node."""
    check_values(config)
    for model in (config.actor, config.reference, config.critic, config.reward):
        model.path = _if_local(model.path)
    data, cluster, reward = config.data, config.cluster, config.reward
    data.path, data.eval_path, data.chat_template = (
        _if_local(data.path),
        _if_local(data.eval_path),
        _absolute(data.chat_template),
    )
    config.plan.file, cluster.template_dir = _absolute(config.plan.file), _absolute(cluster.template_dir)
    config.profile.cache_dir = str(_absolute(config.profile.cache_dir))
    config.algorithm.file = config.algorithm.file and absolute_reference(config.algorithm.file)

    functions = (
        reward.function if isinstance(reward.function, list) else [reward.function] if reward.function else []
    )
    reward.function = [absolute_reference(str(function)) for function in functions] or None
    if reward.weights is not None and len(reward.weights) != len(functions):
        raise UserError(
            f"reward.weights has {len(reward.weights)} entries for {len(functions)} in reward.function"
        )
    if not all(map(math.isfinite, [*(reward.weights or []), reward.model_weight, reward.error_score or 0])):
        raise UserError("reward.weights, reward.model_weight and reward.error_score must be finite")
    if config.tokens_per_iteration:
        config.batch_size = max(1, config.tokens_per_iteration // config.context_length)
    _settle_devices(config, needs_devices)


def _settle_devices(config: Config, needs_devices: bool) -> None:
    import torch

    cluster = config.cluster
    if cluster.launcher == "slurm":
        if cluster.device == "auto" or cluster.devices_per_node is None:
            raise UserError("on Slurm, set cluster.device to cpu or cuda, and set cluster.devices_per_node")
    elif cluster.hardware is not None and not needs_devices:
        cluster.device, cluster.devices_per_node = "cuda", cluster.devices_per_node or 8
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
    config.dtype = config.dtype or ("bfloat16" if cluster.device == "cuda" else "float32")


def settle_lengths(config: Config, graph: DataflowGraph) -> None:
    for call in graph.calls.values():
        if call.minibatches > config.batch_size:
            raise UserError(
                f"algorithm.minibatches={call.minibatches} is more than batch_size={config.batch_size}"
            )
    context, generation = config.context_length, config.generation
    prompt, new = config.max_prompt_length, generation.max_new_tokens
    if graph.generates:
        # Each takes half the context, or what the other leaves of it.
        new = generation.max_new_tokens = new or min(context - context // 2, context - (prompt or 0))
        prompt = config.max_prompt_length = prompt or min(context // 2, context - new)
    else:
        prompt, new = prompt or context // 2, 1
    if min(prompt, new) < 1 or prompt + new > context:
        raise UserError(
            f"a prompt of max_prompt_length={max(prompt, 1)} and a response of "
            f"generation.max_new_tokens={max(new, 1)} "
            f"do not fit in context_length={context}; raise the context, or lower one of them"
        )
