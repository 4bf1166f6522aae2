"""The memory estimate is never under what the engine really holds."""

import pytest

from benchmarks.memory import compare
from real_hpc.backend.device import claim_device
from tests.support.ranks import CONTEXT

SIZES = "hidden_size=256 intermediate_size=768 num_hidden_layers=4 vocab_size=4000 num_attention_heads=8"
SMALL = " ".join(["model@actor=tiny", *(f"actor.config.{size}" for size in SIZES.split())])
OLMO = f"{SMALL} actor.config.model_type=olmo3 actor.config.sliding_window=32"
GEMMA = f"{SMALL} actor.config.model_type=gemma3_text actor.config.sliding_window=32 actor.config.head_dim=32"
DELTA_SIZES = "head_dim=64 linear_num_key_heads=2 linear_num_value_heads=4 linear_key_head_dim=64"
QWEN3_5 = f"{SMALL} algorithm=dpo actor.config.model_type=qwen3_5_text actor.config.linear_value_head_dim=64"
QWEN3_5 += "".join(f" actor.config.{size}" for size in DELTA_SIZES.split())
LONG_PROMPTS = f"{SMALL} max_prompt_length=640 generation.max_new_tokens=16"
CASES = [
    (OLMO, "float32", 128, 4, 1, "actor_train", (1, 2, 1), 1, 0),
    (GEMMA, "float32", 128, 4, 1, "actor_train", (1, 1, 1), 1, 0),
    (SMALL, "float32", 128, 4, 1, "actor_train", (1, 1, 1), 1, 0),
    (SMALL, "float32", 128, 4, 4, "actor_train", (2, 2, 1), 2, 1),
    (SMALL, "bfloat16", 64, 6, 1, "critic_train", (1, 1, 2), 3, 0),
    (SMALL, "float32", 256, 8, 2, "reference_infer", (1, 1, 1), 2, 0),
    (SMALL, "float32", 128, 2, 8, "actor_train", (1, 1, 2), 1, 0, 320),
    (LONG_PROMPTS, "float32", 656, 1, 8, "actor_train", (1, 1, 1), 1, 0),
    (SMALL, "float32", 256, 2, 2, "actor_train", (1, 1, 1, 4), 1, 0),
    (QWEN3_5, "float32", 256, 2, 2, "actor_train", (1, 2, 1), 1, 0),
    (SMALL, "float32", 64, 4, 8, "actor_generate", (1, 1, 1), 1, 0),
    (SMALL, "float32", 128, 8, 1, "actor_train", (4, 1, 1, 1, 1, True), 2, 1),
    (SMALL, "float32", 128, 8, 1, "reference_infer", (4, 1, 1, 1, 1, True), 1, 0),
]


def _compare(case):
    return compare(case, claim_device("cpu", 0))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[5]} {case[6]}")
@pytest.mark.slow
def test_a_call_on_cpu_stays_within_its_estimate(case):
    with CONTEXT.Pool(1) as pool:
        traced, estimate = pool.apply_async(_compare, [case]).get(timeout=200)
    assert traced <= estimate <= 1.15 * traced
