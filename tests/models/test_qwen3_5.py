"""Qwen3.5 against Transformers and PEFT, bare and in its wrapper."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from real_hpc.core.config import OptimizerConfig
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json, read_lines, write_json
from real_hpc.data.store import padded
from real_hpc.inputs import read_inputs
from real_hpc.launchers.preflight import tokenizer_files
from real_hpc.launchers.preflight.model_config import effective_config
from real_hpc.models.adapters import merged_reader, starting_reader
from real_hpc.models.families import shape_from_config
from real_hpc.models.hub_format import Export
from real_hpc.models.rotary import RotaryTable
from real_hpc.models.weights import StoredWeights
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.batching import Batching
from real_hpc.training.optimizer import ShardedAdam
from real_hpc.training.rows import Rows
from real_hpc.training.training import Minibatch, measure_loss
from tests.support.models import (
    RECURRENT_CONFIGS,
    load_reference,
    load_shard,
    save_adapter,
    save_model,
    word_tokenizer,
)
from tests.support.plain_peft import assert_sft_matches_peft
from tests.support.ranks import on_ranks
from tests.support.runs import metrics_of, prepare, run, tiny

# One prompt is shorter than the convolution, and one response is longer than a chunk.
PROMPTS = [[1, 5, 2, 6], [9], [4, 8, 15, 16, 23, 42, 7, 7, 9, 30, 31]]
RESPONSES = [[[7, 2], [7, 8, 9, 2]], [[5, 6, 7], [*range(3, 60), *range(20, 33)]], [[3] * 7, [60]]]
IDS = torch.tensor([[5, 9, 33, 60, 4, 17, 8, 8, 21, 40]])
# A checkpoint, its head, a layout, and whether it recomputes. The models have two KV heads.
CASES = [
    ("qwen3_5_text", "lm", Layout(tp=4), False),
    ("qwen3_5_text", "lm", Layout(dp=2, pp=2, zero3=True), True),
    ("qwen3_5", "lm", Layout(tp=2, pp=2), True),
    ("qwen3_5", "value", Layout(tp=2, cp=2), False),
    ("qwen3_5_moe_text", "lm", Layout(dp=2, tp=2, ep=4), False),
    ("qwen3_5_moe", "lm", Layout(pp=2, cp=2, ep=2), True),
]


def shape_of(folder, head="lm"):
    return shape_from_config(read_json(folder / "config.json"), head)


def _outputs_and_gradients(device, folders):
    factory = GroupFactory(device)
    prompt = padded(PROMPTS, 12)
    response = padded([ids for group in RESPONSES for ids in group], 70).view(3, 2, 70)
    count = (response >= 0).sum((1, 2)).to(device)
    results = []
    for folder, (_, head, layout, recompute) in zip(folders, CASES):
        pipeline = load_shard(folder, layout, device, head=head, factory=factory)
        pipeline.groups.open(device, "train", tied=pipeline.stage.shape.tied)
        outputs = pipeline.infer(Rows.of_groups(prompt, response), Batching(1)).cpu()
        optimizer = ShardedAdam(pipeline, OptimizerConfig())
        pipeline.stage.load(StoredWeights(folder, pipeline.stage.shape))
        rows = list(layout.rows(pipeline.groups.place.dp, 3))
        batch = Minibatch(Rows.of_groups(prompt, response).select(rows), count[rows])
        measure_loss(pipeline, batch, lambda out, _: {"loss": out.sum()}, Batching(2), optimizer, recompute)
        pieces = [
            (p.slice.parameter, p.slice.span, p.elements, p.gradient.cpu().clone()) for p in optimizer.pieces
        ]
        results.append((outputs[response >= 0], pieces))
    return results


def expected_outputs(model, head):
    outputs = []
    for prompt, group in zip(PROMPTS, RESPONSES):
        for ids in group:
            hidden = model.model(torch.tensor([prompt + ids])).last_hidden_state[0, len(prompt) - 1 : -1]
            if head == "lm":
                outputs.append(model.lm_head(hidden).log_softmax(1)[range(len(ids)), ids])
            else:
                outputs.append(model.score(hidden)[:, 0])
    return torch.cat(outputs)


@pytest.mark.slow
def test_outputs_and_gradients_match_transformers_with_a_shared_prompt(device, tmp_path):
    folders = [
        save_model(tmp_path / str(number), name, score=head != "lm", fused=name == "qwen3_5_moe")
        for number, (name, head, _, _) in enumerate(CASES)
    ]
    results = on_ranks(4, device, _outputs_and_gradients, folders)
    for folder, (_, head, _, _), ranks in zip(folders, CASES, zip(*results)):
        model = load_reference(folder, score=head != "lm")
        outputs = expected_outputs(model, head)
        outputs.mean().backward()
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        save_file(gradients, "model.safetensors")
        expected = StoredWeights(Path(), shape_of(folder, head))
        for own_outputs, pieces in ranks:
            torch.testing.assert_close(own_outputs, outputs.detach(), atol=1e-4, rtol=0)
            for parameter, span, own, gradient in pieces:
                wanted = expected(parameter, span).flatten()[own.start : own.stop]
                torch.testing.assert_close(gradient, wanted, atol=2e-5, rtol=1e-4)


def export(source, target):
    shape = shape_of(source)
    stored = StoredWeights(source, shape)
    stored.check()
    exporter = Export(shape, torch.float32, source=source, as_published=stored.is_as_published)
    target.mkdir()
    exporter.write_weights(target, "model.safetensors", stored)
    exporter.write_description(target, read_json(source / "config.json"))
    return target


@pytest.mark.parametrize("name", [*RECURRENT_CONFIGS, "text model of a wrapper"])
def test_an_export_has_the_names_and_the_untrained_tensors_of_its_source(name, tmp_path):
    source = tmp_path / "source"
    if name in RECURRENT_CONFIGS:
        save_model(source, name)
    else:
        wrapper = save_model(tmp_path / "wrapper", "qwen3_5")
        transformers.AutoModelForCausalLM.from_pretrained(wrapper).save_pretrained(source)
    tensors = load_file(source / "model.safetensors") | {"mtp.fc.weight": torch.randn(3, 5).bfloat16()}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    exported = export(source, tmp_path / "export")
    torch.testing.assert_close(load_file(exported / "model.safetensors"), tensors, atol=0, rtol=0)
    assert read_json(exported / "config.json")["architectures"] == [type(load_reference(source)).__name__]
    torch.testing.assert_close(load_reference(exported)(IDS).logits, load_reference(source)(IDS).logits)


ROTARY = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}
IMAGE_POSITIONS = {"mrope_interleaved": True, "mrope_section": [22, 22, 20]}
TEXT = {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "rope_parameters": ROTARY | IMAGE_POSITIONS}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    "text, overrides",
    [
        ({}, {}),
        (TEXT, {}),
        (TEXT, {"rope_theta": 5e4}),
        (TEXT, {"rope_scaling": YARN}),
        (
            TEXT | {"layer_types": ["linear_attention"] * 3 + ["full_attention"]},
            {"full_attention_interval": 2},
        ),
    ],
)
def test_configs_their_overrides_and_their_exports_are_read_as_in_transformers(text, overrides, capsys):
    settings = effective_config("actor", {"model_type": "qwen3_5", "text_config": text}, overrides)
    assert not capsys.readouterr().err
    shape = shape_from_config(settings)
    Export(shape, torch.float32).write_description(Path(), settings)
    assert shape_from_config(read_json(Path("config.json"))) == shape
    config = transformers.AutoConfig.from_pretrained(".").text_config
    if text:
        assert config.rope_parameters.items() >= (IMAGE_POSITIONS | {"partial_rotary_factor": 0.5}).items()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert shape.parameters == model.num_parameters()
    [attention] = shape.attentions
    positions = torch.arange(0, 50, 7)
    cos, _ = RotaryTable(attention.rotary, attention.head_dim, "cpu", torch.float32).angles(positions)
    expected, _ = type(model.model.rotary_emb)(config)(cos, positions[None])
    torch.testing.assert_close(cos[:, 0], expected[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"hidden_act": "gelu"},
        {"linear_num_value_heads": 24},
        {"layer_types": ["sliding_attention"] * 4},
    ],
)
def test_a_setting_that_would_be_lost_is_refused_by_name(change):
    with pytest.raises(UserError, match=next(iter(change))):
        shape_from_config({"model_type": "qwen3_5", "text_config": TEXT | change})


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("name, ep", [("qwen3_5", 1), ("qwen3_5_moe", 2)])
def test_lora_matches_peft(name, ep, assets, tmp_path):
    base = save_model(tmp_path / "base", name)
    start = save_adapter(tmp_path / "start", base, r".*language_model.*(_proj|_proj_\w+)")
    word_tokenizer().save_pretrained(start)  # Beside the wrapper's config, it would be read as Qwen's.
    overrides = [*tiny(assets, "sft"), f"actor.path={start}", "plan.tp=2", f"plan.ep={ep}", "iterations=2"]
    folder = run(tmp_path / "run", overrides, ranks=2)
    assert_sft_matches_peft(folder, assets, base, start)
    # This class has only the text model, whose names are not those of the adapter's tensors.
    with pytest.raises(ValueError, match="All modules were excluded"):
        peft.AutoPeftModelForCausalLM.from_pretrained(folder.adapter)


@pytest.fixture
def any_tokenizer(monkeypatch):
    """Beside a wrapper's config, Transformers would read the tests' tokenizer as Qwen's."""
    monkeypatch.setattr(tokenizer_files, "load_tokenizer", lambda folder: word_tokenizer())


@pytest.mark.slow
@pytest.mark.usefixtures("any_tokenizer")
def test_a_wrapper_with_experts_becomes_a_reward_and_then_a_critic(assets, tmp_path):
    base = save_model(tmp_path / "base", "qwen3_5_moe", fused=True)
    overrides = [*tiny(assets, "reward_model"), f"critic.path={base}", "lora.rank=2", "iterations=1"]
    reward = run(tmp_path / "reward", overrides).model
    overrides = [*tiny(assets), f"reward.path={reward}", f"critic.path={reward}", "iterations=1", "plan.ep=2"]
    folder = run(tmp_path / "run", overrides, ranks=2)
    samples = list(read_lines(folder.samples))
    body = transformers.AutoModel.from_pretrained(reward)
    head = load_file(reward / "model.safetensors")["score.weight"][0]
    pad = read_json(reward / "config.json")["pad_token_id"]
    assert head.any() and samples
    for sample in samples:
        ids = sample["prompt_ids"] + sample["response_ids"]
        last = max(at for at, token in enumerate(ids) if token != pad)
        expected = body(torch.tensor([ids])).last_hidden_state[0, last] @ head
        assert sample["reward"] == pytest.approx(expected.item(), abs=1e-5)
    assert min(metrics_of(folder, "critic_grad_norm")) > 0


@pytest.mark.usefixtures("any_tokenizer")
def test_a_wrapper_stops_at_the_end_token_of_its_text_model(assets, tmp_path):
    """Qwen3.5's dense checkpoints have no generation_config.json, and their tokenizer names another token."""
    base = save_model(tmp_path / "base", "qwen3_5")
    (base / "generation_config.json").unlink()
    config = read_json(base / "config.json")
    config["text_config"]["eos_token_id"] = 17
    write_json(base / "config.json", config)
    folder = prepare(tmp_path / "run", [*tiny(assets, "sft"), f"actor.path={base}"])
    expected = {17, word_tokenizer().eos_token_id}
    assert set(read_inputs(folder).stop_tokens) == expected
    assert set(read_json(folder.export_files / "generation_config.json")["eos_token_id"]) == expected


def test_an_adapter_of_the_text_model_alone_goes_on_its_wrapper(assets, tmp_path):
    base = save_model(tmp_path / "base", "qwen3_5")
    settings = peft.LoraConfig(r=2, target_modules=["in_proj_qkv", "q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings)
    adapted.save_pretrained(tmp_path / "start")
    word_tokenizer().save_pretrained(tmp_path / "start")
    folder = prepare(tmp_path / "run", [*tiny(assets, "sft"), f"actor.path={tmp_path}/start"])
    source = read_inputs(folder).models["actor"]
    shape = source.shape("actor")
    read = merged_reader(shape, starting_reader(shape, source.adapter, StoredWeights(base, shape), seed=0))
    Export(shape, torch.float32, source=base).write_weights(tmp_path, "model.safetensors", read)
    Export(shape, torch.float32).write_description(tmp_path, source.config)
    torch.testing.assert_close(load_reference(tmp_path)(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_an_adapter_s_tokenizer_splits_words_as_the_run_s_did(assets, tmp_path):
    """The published files name Qwen2's class, whose words end at a combining mark."""
    text = RECURRENT_CONFIGS["qwen3_5"][1]["text_config"] | {"vocab_size": 264}
    base = save_model(tmp_path / "base", "qwen3_5", text_config=text)
    alphabet = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: number for number, token in enumerate(alphabet)}
    transformers.Qwen2Tokenizer(vocabulary, []).save_pretrained(base)
    overrides = [*tiny(assets, "sft"), f"actor.path={base}", "lora.rank=2", "context_length=256"]
    folder = run(tmp_path / "run", [*overrides, "iterations=1"])
    for path in (base, folder.model, folder.adapter):
        splitter = transformers.AutoTokenizer.from_pretrained(path).backend_tokenizer.pre_tokenizer
        assert len(splitter.pre_tokenize_str("\u0939\u093f\u0902\u0926\u0940")) == 1
