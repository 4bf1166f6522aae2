"""Checks each of a config's values against its choices or its range."""

import math
import re
from typing import Any

from real_hpc.config import Config
from real_hpc.errors import UserError, suggestion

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
    plan.cache_tokens
    checkpoint.keep evaluation.every runtime.stuck_seconds runtime.silence_seconds runtime.startup_seconds
    cluster.hardware.tflops cluster.hardware.memory_gb_per_s cluster.hardware.link_gb_per_s
    cluster.hardware.network_gb_per_s cluster.hardware.host_gb_per_s cluster.hardware.host_memory_gb"""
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
