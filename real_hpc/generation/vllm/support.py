"""Which vLLM we support, which models it can serve, and how we describe them to it. This needs no torch."""

import dataclasses
import subprocess
from typing import Any

from real_hpc.models.families import architecture, family_named, text_model
from real_hpc.models.family import InVllm
from real_hpc.models.spec import ModelShape

VERSION = "0.36.0"
"""`internals.py` uses private parts of vLLM, so no other version is supported."""
PYTHON_VARIABLE = "REAL_HPC_VLLM_PYTHON"
"""This variable gives the default of `generation.python`."""
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
LEAST_TEMPERATURE = 0.01
"""vLLM would raise a lower temperature to this."""

# Importing vLLM would take many seconds. The probe tells a CPU build in the same way as vLLM does.
_PROBE = """
import os, sys
from importlib.metadata import distributions
version = next((each.version for each in distributions(name="vllm")), "")
on_cpu = "cpu" in version or os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
print(version or "none", "cpu" if on_cpu else "cuda", sys.version_info >= (3, 11))
"""


def installation_problem(python: str, device: str) -> str | None:
    """Why this interpreter cannot be the engine on this kind of device, or None if it can."""
    try:
        probe = subprocess.run(
            [python, "-E", "-c", _PROBE], cwd="/", capture_output=True, text=True, timeout=120
        )
        version, built_for, is_new_enough = probe.stdout.split()[-3:]
    except (OSError, subprocess.TimeoutExpired, ValueError):
        return f"{python} does not run as a Python interpreter"
    if version == "none":
        return f"vLLM is not installed for {python}"
    if version.partition("+")[0] != VERSION:
        return f"{python} has vLLM {version}, and only {VERSION} is supported"
    if is_new_enough != "True":
        return f"{python} is older than Python 3.11"
    if built_for != device:
        return f"the vLLM of {python} is built for {built_for}, and cluster.device is {device}"
    return None


def model_problem(shape: ModelShape, device: str, dtype: str, sequence_tokens: int) -> str | None:
    """Why vLLM cannot serve this model as we train it, or None if it can."""
    if family_named(shape.family).vllm is None:
        return f"real-hpc does not use vLLM for model_type={shape.family}"
    if problem := in_vllm(shape).problem(shape):
        return problem
    for head_dim in (attention.head_dim for attention in shape.attentions):
        if device == "cuda" and (head_dim % 8 or not 32 <= head_dim <= 256):
            return f"vLLM's attention kernels do not take heads of size {head_dim}"
    if sequence_tokens > (most := most_positions(shape, sequence_tokens)):
        return f"vLLM cannot go past the model's {most} positions, and sequences reach {sequence_tokens}"
    if shape.lora and shape.lora.rank > LORA_RANKS[-1]:
        return f"vLLM takes adapters of rank {LORA_RANKS[-1]} at most"
    if shape.lora and device == "cuda" and dtype == "float32":
        return "vLLM's LoRA kernels do not take float32"
    if shape.is_recurrent and device == "cuda" and dtype == "float32":
        return "vLLM's kernels for a delta net do not take float32"
    return None


def in_vllm(shape: ModelShape) -> InVllm:
    """Only for a model that vLLM serves."""
    described = family_named(shape.family).vllm
    assert described is not None
    return described


def most_positions(shape: ModelShape, wanted: int) -> int:
    """vLLM keeps a table of positions. The table can grow, unless it is learned or YaRN sizes it."""
    if shape.learned_positions:
        return shape.max_positions
    if yarns := [dict(rotary.settings) for rotary in shape.rotaries if rotary.kind == "yarn"]:
        return min(int(yarn["factor"] * yarn["original_max_position_embeddings"]) for yarn in yarns)
    if any(rotary.kind == "linear" for rotary in shape.rotaries):
        return wanted  # vLLM multiplies this table's length by the factor
    return max(shape.max_positions, wanted)


def model_config(shape: ModelShape, sequence_tokens: int) -> dict[str, Any]:
    """A config.json made from the shape, so that vLLM acts on no key that the trainer ignores."""
    shape = text_model(shape)
    lengthened = dataclasses.replace(shape, max_positions=most_positions(shape, sequence_tokens))
    return {
        "model_type": shape.family,
        "architectures": [architecture(shape)],
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied,
        "bos_token_id": None,
        "eos_token_id": None,
        **in_vllm(shape).config(lengthened),
    }
