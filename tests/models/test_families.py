"""OLMo 3, SmolLM3 and Gemma 3: their published configs, heads, adapters, rounding and exports."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from real_hpc.backend.pointwise import float32_rms_norm
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json, write_json
from real_hpc.data.store import padded
from real_hpc.generation.builtin.engine import BuiltinEngine
from real_hpc.generation.interface import Capacity
from real_hpc.generation.sampling import Sampling, sequence_keys
from real_hpc.inputs import read_inputs
from real_hpc.launchers.preflight.model_config import effective_config
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.families import shape_from_config
from real_hpc.models.hub_format import Export
from real_hpc.models.rotary import _frequencies
from real_hpc.models.weights import StoredWeights
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import ONE_RANK, Layout
from real_hpc.planning.plans.batching import Batching
from real_hpc.planning.profiling.self_check import generate_groups
from real_hpc.rewards.classifier import Classifier
from real_hpc.training.rows import Rows
from tests.support.models import load_reference, load_shard, save_adapter, save_model
from tests.support.plain import Plain
from tests.support.plain_peft import assert_sft_matches_peft
from tests.support.planning import experiment_of
from tests.support.ranks import on_ranks
from tests.support.runs import in_process, prepare, run, tiny, tokens_of

FAMILIES = ("smollm3", "olmo3", "gemma3_text", "gemma3")
IDS = torch.tensor([[5, 9, 33, 60, 4, 17, 8, 8, 21, 40]])
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
LINEAR = {"rope_type": "linear", "factor": 8.0}
# These have the spellings of the published files, and leave out what those leave out.
SMOLLM3 = {"model_type": "smollm3", "hidden_size": 2048, "intermediate_size": 11008, "vocab_size": 128256}
SMOLLM3 |= {"num_hidden_layers": 8, "num_attention_heads": 16, "rope_theta": 5e6, "rope_scaling": None}
OLMO3 = SMOLLM3 | {"model_type": "olmo3", "rope_theta": 500000, "max_position_embeddings": 65536}
OLMO3 |= {"rope_scaling": YARN | {"attention_factor": 1.2079441541679836, "beta_fast": 32, "beta_slow": 1}}
GEMMA3_TEXT = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
GEMMA3_TEXT |= {"num_hidden_layers": 7, "rope_scaling": LINEAR, "sliding_window": 1024}
GEMMA3 = {"model_type": "gemma3", "text_config": GEMMA3_TEXT, "eos_token_id": [1, 106]}


def assert_read_as_in_transformers(settings):
    """Builds Transformers' text model without weights, and compares each layer."""
    shape = shape_from_config(settings, "lm")
    write_json(Path("config.json"), settings)
    config = transformers.AutoConfig.from_pretrained(".").get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert shape.parameters == model.num_parameters()
    assert shape.padding_row == shape_from_config(settings, "score").score_skips_token == config.pad_token_id
    table = type(model.model.rotary_emb)(config)
    for ours, theirs, kind in zip(shape.layers, model.model.layers, config.layer_types, strict=True):
        mixer = ours.mixer
        assert mixer.window == theirs.self_attn.sliding_window
        assert mixer.query_gain * mixer.head_dim**-0.5 == pytest.approx(theirs.self_attn.scaling)
        assert bool(mixer.rotary) == bool(getattr(theirs.self_attn, "use_rope", True))
        if mixer.rotary:
            prefix = "" if hasattr(table, "inv_freq") else f"{kind}_"
            expected = getattr(table, f"{prefix}inv_freq"), getattr(table, f"{prefix}attention_scaling")
            torch.testing.assert_close(
                _frequencies(mixer.rotary, mixer.head_dim), expected, atol=0, rtol=1e-5
            )
    return shape


@pytest.mark.parametrize(
    "stored, overrides, rotaries",
    [
        (SMOLLM3, {}, [(5e6, "default")]),
        (
            SMOLLM3 | {"use_sliding_window": True, "sliding_window": 9},
            {"rope_scaling": YARN},
            [(5e6, "yarn")],
        ),
        (OLMO3, {}, [(5e5, "default"), (5e5, "yarn")]),
        (OLMO3, {"rope_theta": 1e6, "rope_scaling": {"factor": 16}}, [(1e6, "default"), (1e6, "yarn")]),
        (GEMMA3_TEXT, {"rope_scaling": None}, [(1e4, "default"), (1e6, "default")]),
        (GEMMA3, {}, [(1e4, "default"), (1e6, "linear")]),
        (GEMMA3, {"rope_scaling": YARN, "rope_local_base_freq": 7}, [(7, "default"), (1e6, "yarn")]),
        (GEMMA3, {"rope_parameters": {"sliding_attention": LINEAR}}, [(1e4, "linear"), (1e6, "linear")]),
        (
            GEMMA3,
            {"text_config": {"sliding_window_pattern": 1}, "query_pre_attn_scalar": 9},
            [(1e6, "linear")],
        ),
    ],
)
def test_configs_their_overrides_and_their_exports_are_read_as_in_transformers(
    stored, overrides, rotaries, capsys
):
    before = copy.deepcopy(stored)
    settings = effective_config("actor", stored, overrides)
    assert not capsys.readouterr().err
    shape = assert_read_as_in_transformers(settings)
    assert [(rotary.theta, rotary.kind) for rotary in shape.rotaries] == rotaries
    Export(shape, torch.bfloat16).write_description(Path(), settings)
    assert assert_read_as_in_transformers(read_json(Path("config.json"))) == shape
    assert stored == before


@pytest.mark.parametrize("name", FAMILIES)
def test_an_export_has_the_rotary_keys_that_transformers_4_reads(name, tmp_path):
    config = read_json(save_model(tmp_path / name, name) / "config.json")
    shape = shape_from_config(config)
    Export(shape, torch.float32).write_description(tmp_path, config)
    exported = read_json(tmp_path / "config.json")
    del exported.get("text_config", exported)["rope_parameters"]
    if name == "olmo3":  # We would refuse its base, which Transformers 5 reads otherwise.
        assert exported["rope_theta"] == 500 and exported["rope_scaling"]["rope_type"] == "yarn"
    else:
        assert shape_from_config(exported) == shape


@pytest.mark.parametrize(
    "stored, change",
    [
        (GEMMA3_TEXT, {"final_logit_softcapping": 30.0}),
        (GEMMA3_TEXT, {"attn_logit_softcapping": 50.0}),
        (GEMMA3_TEXT, {"use_bidirectional_attention": True}),
        (GEMMA3_TEXT, {"quantization_config": {"quant_method": "awq"}}),
        (GEMMA3_TEXT, {"layer_types": ["chunked_attention"] * 7}),
        (GEMMA3_TEXT, {"sliding_window": None}),
        (GEMMA3_TEXT, {"rope_scaling": {"type": "linear", "factor": 8}}),
        (GEMMA3_TEXT, {"partial_rotary_factor": 0.5}),
        (OLMO3, {"rope_parameters": YARN}),
        (OLMO3, {"rope_theta": 1e4}),
        (OLMO3, {"layer_types": ["full_attention"]}),
        (SMOLLM3, {"no_rope_layers": [1, 0]}),
        (SMOLLM3, {"layer_types": ["sliding_attention"] * 8, "sliding_window": 4}),
    ],
)
def test_a_setting_that_would_be_lost_is_refused_by_name(stored, change):
    wrapped = [GEMMA3 | {"text_config": stored | change}] if stored is GEMMA3_TEXT else []
    for settings in [stored | change, *wrapped]:
        with pytest.raises(UserError, match=next(iter(change))):
            effective_config("actor", settings, {})


def test_a_key_without_effect_is_named_inside_and_outside_a_wrapper(capsys):
    settings = effective_config(
        "actor", GEMMA3, {"eos_token_id": 1, "hidden_act": "relu", "sliding_window": 8}
    )
    assert settings["eos_token_id"] == 1 and shape_from_config(settings).layers[0].mixer.window == 8
    inner, outer = capsys.readouterr().err.splitlines()
    assert "actor.config.hidden_act " in inner and "actor.config.eos_token_id " in outer


@pytest.mark.parametrize(
    "preset, billions",
    [("smollm3_3b", 3.08), ("olmo3_7b", 7.30), ("olmo3_32b", 32.23)]
    + [("gemma3_4b", 3.88), ("gemma3_12b", 11.77), ("gemma3_27b", 27.01)],
)
def test_a_preset_has_its_size_and_is_profiled_with_its_own_blocks(preset, billions):
    shape = experiment_of("cluster=dgx_h100", f"model@actor={preset}").models["actor"]
    assert round(shape.parameters / 1e9, 2) == billions
    for layer in shape.distinct_layers:
        timed = LayerSpec.from_profile_key(layer.profile_key(ONE_RANK))
        assert timed.parameters() == layer.parameters()
        assert timed.work("backward", ONE_RANK, 2) == layer.work("backward", ONE_RANK, 2)


def test_a_gain_of_one_plus_a_weight_is_not_rounded(device):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(64, 256, generator=generator).bfloat16()
    theirs = transformers.models.gemma3.modeling_gemma3.Gemma3RMSNorm(256).bfloat16()
    theirs.weight.data = (torch.randn(256, generator=generator) / 100).bfloat16()
    ours = float32_rms_norm(x.to(device), theirs.weight.data.to(device).float() + 1, theirs.eps)
    assert (ours.cpu() != theirs(x)).float().mean() < 0.001


PROMPTS = [[1, 5, 2, 6], [4, 8, 15, 16, 23, 42, 7, 7, 9, 30, 31]]


@torch.no_grad()
def _sample_and_score(device, folders):
    factory = GroupFactory(device)
    prompt = padded(PROMPTS, 12)
    results = {}
    for name, (actor, critic) in folders.items():
        for dtype in (torch.float32, torch.bfloat16):
            pipeline = load_shard(actor, Layout(tp=2), device, dtype=dtype, factory=factory)
            engine = BuiltinEngine(pipeline.stage, pipeline.groups, Capacity(10_000))
            response, sampled = generate_groups(engine, prompt, sequence_keys("", range(2), 4), Sampling(12))
            rows = Rows.of_groups(prompt, response)
            values = load_shard(critic, Layout(tp=2), device, head="value", dtype=dtype, factory=factory)
            scored = [each.infer(rows, Batching(1)).cpu() for each in (pipeline, values)]
            results[name, dtype] = response.cpu(), sampled.cpu(), *scored
    return results


@torch.no_grad()
def _logprobs_and_values(actor, critic, response):
    logprobs = []
    values = []
    for prompt, group in zip(PROMPTS, response):
        ids = torch.cat([torch.tensor([prompt] * len(group)), group], 1)
        logits = actor(ids).logits[:, len(prompt) - 1 : -1].float()
        logprobs.append(logits.log_softmax(2).gather(2, group[..., None])[..., 0])
        values.append(critic.score(critic.model(ids).last_hidden_state)[:, len(prompt) - 1 : -1, 0].float())
    return torch.stack(logprobs), torch.stack(values)


@pytest.mark.slow
def test_sampling_and_values_match_and_bfloat16_rounds_no_worse_than_transformers(device, tmp_path):
    """On CUDA, bfloat16 runs flash attention, and both dtypes decode from graphs."""
    folders = {
        name: (save_model(tmp_path / name, name), save_model(tmp_path / f"{name}_critic", name, score=True))
        for name in ("smollm3", "olmo3", "gemma3")
    }
    results, _ = on_ranks(2, device, _sample_and_score, folders)
    for name, (actor, critic) in folders.items():
        exact = load_reference(actor), load_reference(critic, score=True)
        response, sampled, scored, values = results[name, torch.float32]
        logprobs, expected_values = _logprobs_and_values(*exact, response)
        expected = [logprobs, logprobs, expected_values]
        torch.testing.assert_close([sampled, scored, values], expected, atol=1e-4, rtol=0)

        response, sampled, scored, _ = results[name, torch.bfloat16]
        logprobs, _ = _logprobs_and_values(*exact, response)
        rounded = transformers.AutoModelForCausalLM.from_pretrained(actor, dtype=torch.bfloat16)
        theirs = (_logprobs_and_values(rounded, exact[1], response)[0] - logprobs).abs().mean()
        for ours in (sampled, scored):
            # The margin is for the noise in a mean of 96 errors, and for tp's rounding of partial sums.
            assert (ours - logprobs).abs().mean() < 1.4 * theirs, name


def tower_of(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: each for name, each in tensors.items() if "vision_tower" in name or "projector" in name}


def respell(folder, prefixes, file_name="model.safetensors"):
    tensors = load_file(folder / file_name)
    for old, new in prefixes.items():
        tensors = {
            new + name[len(old) :] if name.startswith(old) else name: tensors[name] for name in tensors
        }
    save_file(tensors, folder / file_name, {"format": "pt"})


@pytest.mark.parametrize("as_modules", [False, True])
def test_a_tower_keeps_its_names_and_bytes_in_an_export_of_another_dtype(as_modules, tmp_path):
    source = save_model(tmp_path / "source", "gemma3", tie_word_embeddings=False)
    if as_modules:
        prefixes = {"language_model.model.": "model.language_model.", "language_model.lm_head": "lm_head"}
        respell(source, prefixes | {name: f"model.{name}" for name in ("vision_tower", "multi_modal")})
    tensors = load_file(source / "model.safetensors")
    odd = next(name for name in tower_of(source) if name.endswith("fc1.bias"))
    tensors[odd] = tensors[odd].half()  # Its five values would misalign the float32 tensors after it.
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    config = read_json(source / "config.json")
    shape = shape_from_config(config)
    export = Export(shape, torch.bfloat16, source=source)
    export.write_weights(tmp_path, "model.safetensors", StoredWeights(source, shape))
    export.write_description(tmp_path, config)
    expected = {name: each.bfloat16() for name, each in tensors.items()} | tower_of(source)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected, atol=0, rtol=0)
    _, problems = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())


@pytest.mark.slow
def test_ppo_trains_the_text_model_of_a_wrapper_and_exports_all_of_it(assets, tmp_path):
    actor = save_model(tmp_path / "models/actor", "gemma3")
    (actor / "preprocessor_config.json").write_text("{}")
    critic = save_model(tmp_path / "models/critic", "olmo3", score=True, seed=1)
    reward = save_model(tmp_path / "models/reward", "gemma3", score=True, seed=2)
    models = [f"actor.path={actor}", f"critic.path={critic}", f"reward.path={reward}"]
    folder = run(tmp_path / "run", [*tiny(assets), *models, "iterations=2"], ranks=2)
    plain = Plain(tmp_path / "models", folder.read_config()).run()
    assert tokens_of(folder) == plain.tokens
    exported = load_reference(folder.model).state_dict()
    torch.testing.assert_close(exported, plain.actor.state_dict(), atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(tower_of(folder.model), tower_of(actor), atol=0, rtol=0)
    assert (folder.model / "preprocessor_config.json").exists()

    shutil.rmtree(actor)
    with pytest.raises(UserError, match="actor is gone"):
        in_process("export", folder.path, "--to", "exported")


def test_a_classifier_that_our_layers_cannot_compute_runs_in_transformers(assets, tmp_path):
    capped = save_model(tmp_path / "capped", "gemma3", score=True)
    settings = read_json(capped / "config.json")
    settings["text_config"]["attn_logit_softcapping"] = 30.0
    write_json(capped / "config.json", settings)
    folder = prepare(tmp_path / "run", [*tiny(assets, "grpo"), f"reward.path={capped}"])
    assert read_inputs(folder).models["reward"].unsharded.hidden == settings["text_config"]["hidden_size"]
    scores = Classifier(str(capped), None, torch.device("cpu"), torch.float32).score([[5, 6, 7]])
    expected = load_reference(capped, score=True)(torch.tensor([[5, 6, 7]])).logits[0].detach()
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)


def test_a_wrapper_of_a_language_model_is_exported_as_a_classifier(tmp_path):
    source = save_model(tmp_path / "source", "gemma3")
    config = read_json(source / "config.json")
    shape = shape_from_config(config, "score", pad_token=7)
    export = Export(shape, torch.float32, source=source)
    export.write_weights(tmp_path, "model.safetensors", StoredWeights(source, shape))
    export.write_description(tmp_path, config)
    model = load_reference(tmp_path, score=True)
    torch.testing.assert_close(model.model.state_dict(), load_reference(source).model.state_dict())
    assert model.config.text_config.pad_token_id == 7 and model(IDS).logits.tolist() == [[0]]


TEXT_MODULES = r".*language_model.*_proj"


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("name", ["smollm3", "olmo3", "gemma3"])
def test_lora_matches_peft(name, assets, tmp_path):
    base = save_model(tmp_path / "base", name)
    start = save_adapter(tmp_path / "start", base, TEXT_MODULES if name == "gemma3" else "all-linear")
    overrides = [*tiny(assets, "sft"), f"actor.path={start}", "plan.tp=2", "iterations=2"]
    folder = run(tmp_path / "run", overrides, ranks=2)
    assert_sft_matches_peft(folder, assets, base, start)


def test_an_adapter_of_a_tower_is_taken_only_if_it_changes_nothing_there(assets, tmp_path):
    start = save_adapter(tmp_path / "start", save_model(tmp_path / "base", "gemma3"), ["q_proj"])
    overrides = [*tiny(assets, "sft"), f"actor.path={start}"]
    with pytest.raises(UserError, match="vision_tower.*outside the text model"):
        prepare(tmp_path / "refused", overrides)
    tensors = load_file(start / "adapter_model.safetensors")
    for name, tensor in tensors.items():
        if "vision_tower" in name and "lora_B" in name:
            tensor.zero_()
    save_file(tensors, start / "adapter_model.safetensors")
    older = {"base_model.model.model.language_model.": "base_model.model.language_model.model."}
    respell(start, older, "adapter_model.safetensors")
    prepare(tmp_path / "taken", overrides)
