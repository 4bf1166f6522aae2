"""Our transformer against Transformers', under tensor and pipeline parallelism."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from real_hpc.backend.attention import Segment
from real_hpc.core.config import OptimizerConfig
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from real_hpc.data.store import padded
from real_hpc.generation.builtin.engine import BuiltinEngine
from real_hpc.generation.interface import Capacity
from real_hpc.generation.sampling import Sampling, sequence_keys
from real_hpc.models.families import shape_from_config
from real_hpc.models.hub_format import Export
from real_hpc.models.weights import StoredWeights
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.batching import Batching
from real_hpc.planning.profiling.self_check import generate_groups
from real_hpc.training.optimizer import ShardedAdam
from real_hpc.training.rows import Rows
from real_hpc.training.training import Minibatch, measure_loss
from tests.support.models import (
    CONFIGS,
    EXPERT_CONFIGS,
    NEW_CONFIGS,
    STOP_TOKENS,
    add_new_families,
    load_reference,
    load_shard,
    save_model,
)
from tests.support.planning import experiment_of, planned
from tests.support.ranks import on_ranks

LAYOUTS = [Layout(3, 1, 1, 1), Layout(0, 1, 4, 1), Layout(1, 1, 1, 3), Layout(0, 1, 2, 2)]
# The 2 in the first prompt is the pad and the EOS token, and must be attended like any other.
PROMPTS = [[1, 5, 2, 6], [9], [4, 8, 15, 16, 23, 42, 7, 7, 9, 30, 31]]
RESPONSES = [[[7, 2], [7, 8, 9, 2]], [[5], list(range(20, 50))], [[3] * 7, [60, 66]]]


def all_logits(pipeline, ids):
    stage, groups = pipeline.stage, pipeline.groups
    positions = torch.arange(len(ids), device=stage.device)
    x = torch.empty(len(ids), stage.shape.hidden, device=stage.device)
    if stage.first:
        x = stage.embed(torch.tensor(ids, device=stage.device), positions)
    else:
        dist.recv(x, groups.stage_rank(groups.place.pp - 1))
    x = stage(x, positions, stage.attend_packed([Segment(range(len(ids)))]))
    if stage.last:
        return stage.logits(x).cpu()
    return dist.send(x, groups.stage_rank(groups.place.pp + 1))


def as_tensors(responses):
    return padded(PROMPTS, 12), padded([ids for group in responses for ids in group], 32).view(
        len(responses), -1, 32
    )


@torch.no_grad()
def _forward_passes(device, folders, layouts, stop_tokens):
    results, factory = {}, GroupFactory(device)
    prompt, response = as_tensors(RESPONSES)
    for folder in folders:
        for layout in layouts:
            if pipeline := load_shard(folder, layout, device, factory=factory):
                logits = all_logits(pipeline, PROMPTS[2] + RESPONSES[1][1])
                logprobs = pipeline.infer(Rows.of_groups(prompt, response), Batching(2)).cpu()
                settings = Sampling(12, greedy=True, stop_tokens=stop_tokens)
                engine = BuiltinEngine(pipeline.stage, pipeline.groups, Capacity(10_000))
                tokens, _ = generate_groups(engine, prompt, sequence_keys("", range(3), 2), settings)
                results[folder.name, layout] = logits, logprobs, tokens.cpu()
    return results


@torch.no_grad()
def check_against_transformers(folder, layouts, results, stop_tokens, tolerance, dtype=torch.float32):
    model = load_reference(folder).to(dtype)
    logits = model(torch.tensor([PROMPTS[2] + RESPONSES[1][1]])).logits[0].float()
    logprobs, greedy = torch.zeros(3, 2, 32), []
    for row, (prompt, group) in enumerate(zip(PROMPTS, RESPONSES)):
        for member, ids in enumerate(group):
            output = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
            logprobs[row, member, : len(ids)] = output.log_softmax(1)[range(len(ids)), ids]
        options = {
            "attention_mask": torch.ones(1, len(prompt)),
            "eos_token_id": list(stop_tokens),
            "pad_token_id": 0,
        }
        greedy += [
            model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12, **options)[
                0, len(prompt) :
            ].tolist()
        ] * 2
    for layout in layouts:
        torch.testing.assert_close(results[layout.ranks[-1]][folder.name, layout][0], logits, **tolerance)
        for rank in layout.ranks:
            torch.testing.assert_close(results[rank][folder.name, layout][1], logprobs, **tolerance)
            assert (
                results[rank][folder.name, layout][2].tolist() == padded(greedy, 12).view(3, 2, 12).tolist()
            )


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return [
        save_model(root / name, name, shard_size="40KB" if index % 2 else "1GB")
        for index, name in enumerate(CONFIGS)
    ]


@pytest.mark.slow
def test_every_family_matches_transformers(families, device):
    results = on_ranks(4, device, _forward_passes, families, LAYOUTS, tuple(STOP_TOKENS))
    for folder in families:
        check_against_transformers(folder, LAYOUTS, results, STOP_TOKENS, {"atol": 1e-4, "rtol": 0})


@pytest.fixture(scope="module")
def with_experts(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    return [save_model(root / name, name, shard_size="40KB") for name in EXPERT_CONFIGS]


@pytest.mark.slow
def test_every_family_with_experts_matches_transformers(with_experts, device):
    # The expert group is none, the tp group, a part of it, and ranks of two replicas.
    layouts = [Layout(3), Layout(tp=2, pp=2, ep=2), Layout(tp=4, ep=2), Layout(dp=2, tp=2, ep=4)]
    results = on_ranks(4, device, _forward_passes, with_experts, layouts, tuple(STOP_TOKENS))
    for folder in with_experts:
        check_against_transformers(folder, layouts, results, STOP_TOKENS, {"atol": 1e-4, "rtol": 0})


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
@pytest.mark.network
def test_real_checkpoints_match_transformers(name, device):
    folder = Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))
    layouts, stops = (
        [Layout(0, 1, 3, 1), Layout(1, 1, 1, 2)],
        (read_json(folder / "config.json")["eos_token_id"],),
    )
    results = on_ranks(3, device, _forward_passes, [folder], layouts, stops)
    # The yardstick for rounding is how far Transformers' own float32 logits are from its float64 ones.
    with torch.no_grad():
        model, ids = load_reference(folder), torch.tensor([PROMPTS[2] + RESPONSES[1][1]])
        # The first positions are the most sensitive, and a short input gets other kernels.
        singles, exact = [model(ids[:, :length]).logits for length in (3, None)], model.double()(ids).logits
        rounding = max((each - exact[:, : each.shape[1]]).abs().max().item() for each in singles)
    assert rounding < 2e-3
    check_against_transformers(
        folder, layouts, results, stops, {"atol": 3 * rounding, "rtol": 0}, torch.float64
    )


@pytest.mark.large
def test_the_real_granite_with_experts_matches_transformers():
    folder = Path(snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct"))
    layouts = [Layout(tp=2, ep=2)]
    results = on_ranks(2, "cpu", _forward_passes, [folder], layouts, (0,), timeout=400)
    check_against_transformers(folder, layouts, results, (0,), {"atol": 2e-4, "rtol": 0})


def _gradients(device, folders, cases):
    results, factory = {}, GroupFactory(device)
    prompt, response = as_tensors(RESPONSES)
    count = (response >= 0).sum((1, 2)).to(device)
    for folder in folders:
        for layout, micro_batches in cases:
            if pipeline := load_shard(folder, layout, device, temperature=0.7, factory=factory):
                shape = pipeline.stage.shape
                pipeline.groups.open(device, "train", tied=shape.tied, has_experts=shape.has_experts)
                optimizer = ShardedAdam(pipeline, OptimizerConfig())
                pipeline.stage.load(StoredWeights(folder, pipeline.stage.shape))
                rows = list(layout.rows(pipeline.groups.place.dp, 3))
                batch = Minibatch(Rows.of_groups(prompt, response).select(rows), count[rows])
                metrics = measure_loss(
                    pipeline,
                    batch,
                    lambda logprobs, _: {"loss": -logprobs.sum()},
                    Batching(micro_batches),
                    optimizer,
                    micro_batches == 2,
                )
                pieces = [
                    (each.slice.parameter, each.slice.span, each.elements, each.gradient.cpu().clone())
                    for each in optimizer.pieces
                ]
                results[folder.name, layout] = pieces, metrics["grad_norm"]
    return results


@pytest.mark.slow
def test_gradients_match_transformers_however_the_batch_is_split(families, device):
    cases = [
        (Layout(0, 1, 1, 1), 4),
        (Layout(0, 4, 1, 1), 1),
        (Layout(0, 2, 2, 1), 2),
        (Layout(0, 1, 2, 2), 3),
        (Layout(0, 2, 1, 2), 2),
        (Layout(tp=2, cp=2), 2),
        (Layout(dp=2, tp=2, zero3=True), 1),
    ]
    check_gradients(families, cases, device)


@pytest.mark.slow
def test_gradients_with_experts_match_transformers(with_experts, device):
    """At dp=4, one replica has no rows."""
    cases = [
        (Layout(3), 4),
        (Layout(dp=4, ep=2), 2),
        (Layout(dp=2, tp=2, ep=4), 2),
        (Layout(tp=4), 1),
        (Layout(dp=2, pp=2, ep=2), 3),
    ]
    check_gradients(with_experts, cases, device)


def check_gradients(families, cases, device):
    results = on_ranks(4, device, _gradients, families, cases)
    for folder in families:
        model, terms = load_reference(folder), []
        for prompt, group in zip(PROMPTS, RESPONSES):
            for ids in group:
                logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
                terms.append(
                    torch.nn.functional.cross_entropy(logits / 0.7, torch.tensor(ids), reduction="none")
                )
        torch.cat(terms).mean().backward()
        # A vision tower has no gradients.
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        save_file(gradients, "model.safetensors")
        expected = StoredWeights(Path(), shape_from_config(read_json(folder / "config.json")))
        norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
        for layout, _ in cases:
            for rank in layout.ranks:
                pieces, own_norm = results[rank][folder.name, layout]
                assert own_norm == pytest.approx(norm, rel=1e-4)
                for parameter, span, own, gradient in pieces:
                    torch.testing.assert_close(
                        gradient,
                        expected(parameter, span).flatten()[own.start : own.stop],
                        atol=2e-5,
                        rtol=1e-4,
                    )


def all_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("file_bytes", [10**9, 30_000])
def test_export_then_import_is_bit_for_bit(families, file_bytes, tmp_path):
    check_exports(families, file_bytes, tmp_path)


def test_experts_are_exported_as_their_source_stores_them(with_experts, tmp_path):
    fused = [save_model(tmp_path / "sources" / f"fused_{name}", name, fused=True) for name in EXPERT_CONFIGS]
    for published, folder in zip(with_experts, fused):
        assert all_tensors(published).keys() != all_tensors(folder).keys()
    check_exports(with_experts + fused, 30_000, tmp_path)


def check_exports(folders, file_bytes, tmp_path):
    for folder in folders:
        config, target = read_json(folder / "config.json"), tmp_path / folder.name
        shape = shape_from_config(config)
        as_published = StoredWeights(folder, shape).is_as_published
        export = Export(shape, torch.float32, file_bytes, source=folder, as_published=as_published)
        target.mkdir()
        for name in export.files:
            export.write_weights(target, name, StoredWeights(folder, shape))
        export.write_description(target, config)
        StoredWeights(target, shape).check()
        torch.testing.assert_close(all_tensors(target), all_tensors(folder), atol=0, rtol=0)
        torch.testing.assert_close(
            load_reference(target).state_dict(), load_reference(folder).state_dict(), atol=0, rtol=0
        )


def _forward_passes_of_new_families(*arguments):
    with add_new_families():
        return _forward_passes(*arguments)


@pytest.mark.slow
def test_a_family_that_is_one_new_file_is_planned_loaded_and_exported(tmp_path):
    folders = [save_model(tmp_path / "sources" / name, name) for name in NEW_CONFIGS]
    for folder in folders:
        with pytest.raises(UserError, match=f"model_type={folder.name} is not supported"):
            shape_from_config(read_json(folder / "config.json"))
    results = on_ranks(4, "cpu", _forward_passes_of_new_families, folders, LAYOUTS, tuple(STOP_TOKENS))
    with add_new_families():
        check_exports(folders, 10**9, tmp_path)
        for folder in folders:
            check_against_transformers(folder, LAYOUTS, results, STOP_TOKENS, {"atol": 1e-4, "rtol": 0})
            job = "cluster=dgx_h100", f"actor.path={folder}", "context_length=64", "plan.seconds=0.1"
            assert experiment_of(*job).models["actor"].parameters == load_reference(folder).num_parameters()
            assert planned(*job).estimate.iteration_seconds > 0
            with pytest.raises(UserError, match=f"does not use vLLM for model_type={folder.name}"):
                experiment_of(*job, "generation.engine=vllm")


@pytest.mark.parametrize(
    "setting",
    [
        {"rope_scaling": {"type": "dynamic", "factor": 2}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 2, "mscale_all_dim": 1}},
        {"quantization_config": {"bits": 4}},
        {"auto_map": {"AutoModel": "code.Model"}},
        {"hidden_act": "mish"},
        {"partial_rotary_factor": 0.5},
        {"model_type": "jamba"},
    ],
)
def test_unsupported_settings_are_refused_by_name(setting, families):
    with pytest.raises(UserError, match=next(iter(setting))):
        shape_from_config(read_json(families[0] / "config.json") | setting)


def test_both_spellings_of_rotary_settings_agree(families):
    new = read_json(families[2] / "config.json")
    old = json.loads(json.dumps(new))
    old["rope_scaling"] = old.pop("rope_parameters")
    old["rope_theta"] = old["rope_scaling"].pop("rope_theta")
    assert shape_from_config(old) == shape_from_config(new)


@pytest.mark.parametrize(
    "fault, message", [("missing", "has no tensor"), ("extra", "lacks"), ("shape", "implies")]
)
def test_a_checkpoint_that_disagrees_with_its_config_is_refused(fault, message, families, tmp_path):
    tensors, name = all_tensors(families[0]), "model.layers.1.mlp.up_proj.weight"
    weight = tensors.pop(name)
    tensors |= {
        "missing": {},
        "extra": {name: weight, name.replace("weight", "bias"): weight[0].clone()},
        "shape": {name: weight[1:]},
    }[fault]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        StoredWeights(tmp_path, shape_from_config(read_json(families[0] / "config.json"))).check()
