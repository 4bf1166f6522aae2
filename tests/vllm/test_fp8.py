"""vLLM's own quantising updates and FP8 cache, against Transformers with rounded weights, keys and values.

`on_cpu.py` stands in for the FP8 kernels, so these tests say nothing about those.
"""

import dataclasses
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import transformers

from real_hpc.generation.vllm import weights
from real_hpc.generation.vllm.engine import Speedups
from tests.support.engines import PROMPT, SETTINGS, alone, errors
from tests.support.models import load_reference, save_model
from tests.support.runs import metrics_of, run, tiny
from tests.vllm.serving import KEEPING, drafts_from, serve, swap_weights

pytestmark = pytest.mark.vllm
SHORT = dataclasses.replace(SETTINGS, max_new_tokens=8)
SIZES = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
FUSED = [("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",)]
FUSED += [("in_proj_qkv", "in_proj_z"), ("out_proj",)]
WITH_EXPERTS = {
    "glm4_moe": {},
    "qwen3_5_moe_text": {
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 128),
        "linear_value_head_dim": 16,
        "full_attention_interval": 2,
    },
}


# The rounding of bfloat16 would hide a small error.
ALLOW_FLOAT32 = """
import torch
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

OnlineQuantizationConfig.get_supported_act_dtypes = classmethod(lambda _: [torch.float32])
"""


def rounded(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def fp8_attention(module, query, key, value, *_, **__):
    output = F.scaled_dot_product_attention(
        query, rounded(key), rounded(value), is_causal=True, enable_gqa=True
    )
    return output.transpose(1, 2), None


def fused_matrices(model):
    """The matrices that vLLM quantises, grouped as it fuses them. Routers are not among them."""
    for module in model.modules():
        for names in FUSED:
            if isinstance(getattr(module, names[0], None), torch.nn.Linear):
                yield [getattr(module, name).weight for name in names]
        if hasattr(module, "gate_up_proj"):
            yield from ([expert] for expert in (*module.gate_up_proj, *module.down_proj))


@torch.no_grad()
def in_fp8(folder, speedups):
    """vLLM gives one scale to each fused matrix, or to each of its blocks."""
    model = load_reference(folder)
    if speedups.cache_dtype:
        transformers.AttentionInterface.register("fp8", fp8_attention)
        model.set_attn_implementation("fp8")
    for fused in fused_matrices(model) if speedups.quantization else []:
        whole = torch.cat(fused)
        blocks = [whole]
        if speedups.quantization == "fp8_per_block":
            blocks = [block for rows in whole.split(128) for block in rows.split(128, 1)]
        for block in blocks:
            scale = block.abs().max() / 448
            block.copy_(rounded(block / scale) * scale)
        for matrix, values in zip(fused, whole.split([len(each) for each in fused])):
            matrix.copy_(values)
    return model


def _updates(engine, stage, folder, other, speedups, missing):
    for version, sleeps in ((folder, False), (other, True), (folder, False)):
        if sleeps:
            engine.sleep()
        swap_weights(engine, stage, version)
        output = alone(engine, 0, SHORT)
        in_fp8_error = errors(in_fp8(version, speedups), output).mean()
        # A key that lies between two FP8 values may round either way.
        assert in_fp8_error < (1e-2 if speedups.cache_dtype else 1e-4)
        assert errors(load_reference(version), output).mean() > max(10 * in_fp8_error, 1e-2)

    def pieces(*arguments, all_pieces=weights._pieces):
        return (each for each in all_pieces(*arguments) if missing not in each[0].name)

    with patch.object(weights, "_pieces", pieces), pytest.raises(RuntimeError, match="left out") as raised:
        engine.update_weights(stage)
    return str(raised.value)


@pytest.mark.parametrize(
    "family, tp, settings, missing, named",
    [
        ("qwen2", 2, {"quantization": "fp8"}, "1.self_attn.k_proj.weight", "1.self_attn.qkv"),
        ("qwen3", 1, {"quantization": "fp8_per_block", "cache_dtype": "fp8"}, "embed_tokens", "embed_tokens"),
        ("glm4_moe", 2, {"quantization": "fp8"}, "1.mlp.gate.e_score", "e_score_correction_bias"),
        ("qwen3_5_moe_text", 1, {"quantization": "fp8_per_block"}, "experts.5.up_proj", "mlp.experts"),
    ],
)
def test_every_update_is_quantised_and_an_incomplete_one_is_refused(
    family, tp, settings, missing, named, forked_python, tmp_path
):
    python = forked_python(ALLOW_FLOAT32)
    sizes = SIZES | WITH_EXPERTS.get(family, {"use_sliding_window": False})
    first, second = (save_model(tmp_path / str(seed), family, seed=seed, **sizes) for seed in range(2))
    speedups = Speedups(**settings)
    assert named in serve(_updates, python, first, second, speedups, missing, tp=tp, speedups=speedups)


SHOW_THE_CACHE = """
from vllm import LLM

def start(llm, *arguments, start=LLM.__init__, **options):
    start(llm, *arguments, **options)
    config = llm.llm_engine.vllm_config.cache_config
    open({path!r}, "w").write(str(config.num_gpu_blocks * config.block_size))

LLM.__init__ = start
"""


def _cache_alone(engine, stage, folder, speedups):
    model = in_fp8(folder, speedups)
    start = alone(engine, 0, SHORT, max_tokens=4, keeps_cache=True)
    assert errors(model, start).mean() < 1e-2
    engine.sleep()
    engine.update_weights(stage)
    end = alone(engine, 0, SHORT, response=tuple(start.tokens))
    assert errors(model, end, (*PROMPT, *start.tokens)).mean() < 1e-2


def test_an_fp8_cache_with_a_drafter_holds_the_planned_tokens(forked_python, tmp_path):
    actor = save_model(tmp_path / "actor", num_hidden_layers=2)
    drafter = save_model(tmp_path / "drafter", num_hidden_layers=1, num_key_value_heads=2)
    python = forked_python(SHOW_THE_CACHE.format(path=str(tmp_path / "tokens")))
    speedups = dataclasses.replace(drafts_from(drafter, tokens=4), cache_dtype="fp8")
    serve(_cache_alone, python, actor, speedups, capacity=KEEPING, speedups=speedups)
    spare_tokens = 3 * 32
    assert int((tmp_path / "tokens").read_text()) == KEEPING.cache_tokens + spare_tokens


def test_a_run_with_adapters_in_fp8_is_corrected_and_not_stopped(assets, with_vllm, tmp_path):
    overrides = [*tiny(assets, "grpo"), "algorithm.group_size=2", "iterations=2", "lora.rank=2", *with_vllm]
    overrides += ["batch_size=2", "generation.max_new_tokens=3"]  # its LoRA kernels are slow on a CPU
    overrides += ["dtype=bfloat16", "generation.quantization=fp8", "generation.cache_dtype=fp8"]
    folder = run(tmp_path / "run", overrides)
    assert folder.read_config().importance_cap == 2
    assert all(0.005 < gap < 0.25 for gap in metrics_of(folder, "logprob_gap"))
