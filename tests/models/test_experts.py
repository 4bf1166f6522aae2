"""Models with experts in whole runs: adapters, heads, what is not trained, and what is refused."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json, read_lines, write_json
from real_hpc.launchers.preflight.model_config import effective_config
from real_hpc.models.families import shape_from_config
from real_hpc.models.hub_format import Export
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.planning.profiling.experts_check import check_experts
from tests.support.models import EXPERT_CONFIGS, save_adapter, save_model
from tests.support.plain_peft import assert_sft_matches_peft
from tests.support.ranks import on_ranks
from tests.support.runs import prepare, run, tiny, weights_of

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 99}
SIZES |= {"num_attention_heads": 8}


@pytest.mark.parametrize(
    "stored, overrides",
    [
        *(({"model_type": name}, {}) for name in EXPERT_CONFIGS),
        ({"model_type": "qwen3_moe", "num_experts": 16}, {"decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ({"model_type": "qwen3_moe", "num_local_experts": 16}, {}),
        ({"model_type": "glm4_moe", "partial_rotary_factor": 0.25, "first_k_dense_replace": 3}, {}),
        ({"model_type": "glm4_moe", "rope_parameters": {"partial_rotary_factor": 1.0}}, {"rope_theta": 99}),
    ],
)
def test_defaults_overrides_and_exports_are_read_as_in_transformers(stored, overrides, tmp_path):
    settings = effective_config("actor", SIZES | stored, overrides)
    shape = shape_from_config(settings)
    Export(shape, torch.float32).write_description(tmp_path, settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path)
        )
    assert shape.parameters == sum(tensor.numel() for tensor in model.state_dict().values())
    [rotary] = shape.rotaries
    assert rotary.theta == model.config.rope_parameters["rope_theta"]
    assert rotary.share * 8 == 2 * len(model.model.rotary_emb.inv_freq)
    assert rotary.share == stored.get("rope_parameters", {}).get("partial_rotary_factor", rotary.share)
    assert shape.final_norm.eps == model.config.rms_norm_eps
    assert {experts.top for experts in shape.expert_layers.values()} == {model.config.num_experts_per_tok}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_lora_on_attention_and_on_dense_and_shared_mlps_matches_peft(assets, tmp_path):
    base = save_model(tmp_path / "base", "glm4_moe")
    targets = [
        f"{block}.{each}_proj" for block in ("mlp", "shared_experts") for each in ("gate", "up", "down")
    ]
    start = save_adapter(tmp_path / "start", base, ["q_proj", "k_proj", "o_proj", *targets])
    overrides = [*tiny(assets, "sft"), f"actor.path={start}", "plan.tp=2", "plan.ep=2", "iterations=2"]
    folder = run(tmp_path / "run", overrides, ranks=2)
    assert_sft_matches_peft(folder, assets, base, start)


@pytest.mark.slow
def test_bfloat16_training_keeps_the_bias_the_extra_layer_and_the_sources_layout(assets, tmp_path, device):
    source = save_model(tmp_path / "source", "glm4_moe", fused=True)
    tensors = load_file(source / "model.safetensors") | {"model.layers.3.eh_proj.weight": torch.rand(4, 8)}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    overrides = [*tiny(assets, "sft"), f"actor.path={source}", "dtype=bfloat16", "plan.ep=2", "iterations=2"]
    exported = weights_of(run(tmp_path / "run", overrides, ranks=2, device=device))
    assert exported.keys() == tensors.keys()
    for name, before in tensors.items():
        if name.endswith(("correction_bias", "eh_proj.weight")):
            torch.testing.assert_close(exported[name], before, atol=0, rtol=0)
        elif before.dim() > 1:
            assert 0 < (exported[name] - before.bfloat16()).abs().max() < 0.02, name


@pytest.mark.slow
def test_a_family_without_a_classifier_in_transformers_is_trained_and_used_as_a_reward(assets, tmp_path):
    base = save_model(tmp_path / "base", "granitemoe")
    overrides = [*tiny(assets, "reward_model"), f"critic.path={base}", "plan.ep=2", "iterations=1"]
    reward = run(tmp_path / "reward", overrides, ranks=2).model
    overrides = [*tiny(assets, "grpo"), f"reward.path={reward}", "algorithm.group_size=2", "iterations=1"]
    samples = list(read_lines(run(tmp_path / "run", overrides).samples))
    body = transformers.AutoModel.from_pretrained(reward)
    head = load_file(reward / "model.safetensors")["score.weight"][0]
    pad = read_json(reward / "config.json")["pad_token_id"]
    assert head.any() and samples
    for sample in samples:
        ids = sample["prompt_ids"] + sample["response_ids"]
        last = max(at for at, token in enumerate(ids) if token != pad)
        expected = body(torch.tensor([ids])).last_hidden_state[0, last] @ head
        assert sample["reward"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(
    "settings, message",
    [
        ("cluster.devices_per_node=3 plan.ep=3", "ep=3 does not divide the model's 8 experts"),
        ("+actor.config.num_experts_per_tok=9", "num_experts_per_tok=9 does not fit 8 experts"),
        ("+actor.config.num_experts=4", "num_experts and num_local_experts differ"),
        ("+actor.config.hidden_act=gelu", "must have hidden_act=silu"),
        ("+actor.config.moe_intermediate_size=12 dtype=bfloat16", "multiples of 8, and they are 32 and 12"),
        ("+actor.config.moe_intermediate_size=8", r"experts.0.gate_proj.weight is F32 \[16, 32\]"),
        ("+actor.config.num_local_experts=16", r"mlp.gate.weight is F32 \[8, 32\]"),
    ],
)
def test_a_mistake_is_refused(settings, message, assets, tmp_path):
    source = save_model(tmp_path / "source", "qwen3_moe")
    config = read_json(source / "config.json")
    config.pop("num_experts", None)
    write_json(source / "config.json", config | {"num_local_experts": 8})
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / "run", [*tiny(assets, "sft"), f"actor.path={source}", *settings.split()])


def _doctor_with_faults(device):
    groups = GroupFactory(device).groups(Layout(tp=2))
    assert 0 < check_experts(groups, device) < 0.01
    grouped_mm = F.grouped_mm

    def leaves_empty_groups_unwritten(*inputs, offs):
        result = grouped_mm(*inputs, offs=offs)
        if result.dim() == 3:
            result[torch.diff(offs, prepend=offs.new_zeros(1)) == 0] = torch.nan
        return result

    with patch.object(F, "grouped_mm", leaves_empty_groups_unwritten):
        check_experts(groups, device)
    with (
        patch.object(F, "grouped_mm", lambda *inputs, offs: 1.1 * grouped_mm(*inputs, offs=offs)),
        pytest.raises(UserError, match="the output in training is off by"),
    ):
        check_experts(groups, device)


@pytest.mark.slow
def test_doctor_finds_a_wrong_kernel_and_an_unwritten_gradient_does_no_harm():
    on_ranks(2, "cpu", _doctor_with_faults)
