"""Context parallelism gives Transformers' outputs and gradients, and divides the activations."""

import itertools
import json
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.memory import Tracer
from real_hpc.core.config import OptimizerConfig
from real_hpc.core.files import read_json
from real_hpc.data.store import padded
from real_hpc.models.families import shape_from_config
from real_hpc.models.stage import Stage
from real_hpc.models.weights import StoredWeights
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.batching import Batching
from real_hpc.training.optimizer import ShardedAdam
from real_hpc.training.pipeline import Pipeline
from real_hpc.training.rows import Rows
from real_hpc.training.training import Minibatch, measure_loss
from tests.support.models import SIZES, load_reference, load_shard, save_model
from tests.support.ranks import on_ranks
from tests.support.runs import PPO_CALLS, assert_same_run, call, metrics_of, run, tiny

HEADS = ("lm", "value", "score")
PROMPTS = [[1, 5, 3, 6], [9], [4, 8, 15, 16, 23, 42, 7, 7, 9, 30, 31]]
RESPONSES = [[[7, 3], [7, 8, 9, 3]], [[5], [20]], [[3] * 7, [60, 66]]]
# The model has 12 query heads over 2 KV heads, and a window in its later layers.
# A case is a layout, its micro-batches, whether it recomputes, and whether it copies shared prompts.
CASES = [
    (Layout(cp=4), 3, False, True),  # one micro-batch has a single token, so three ranks have only padding
    (Layout(first_rank=1, cp=3), 1, True, False),
    (Layout(tp=2, cp=2), 2, False, False),
    (Layout(pp=2, cp=2), 2, True, True),
    (Layout(dp=2, cp=2), 1, False, True),
]


def loss_of_whole_rows(output, data):
    """No sum over the ranks' own tokens would give this loss."""
    per_row = output.flatten(1).sum(1)
    if "entropy" in data:
        per_row = per_row + data["entropy"].flatten(1).sum(1) / 2
    return {"loss": (per_row / 4).sin().sum(), "total": output.sum()}


def _infer_and_train(pipeline, folder, micro_batches, recompute):
    stage = pipeline.stage
    groups = pipeline.groups
    groups.open(stage.device, "train", tied=stage.shape.tied)
    optimizer = ShardedAdam(pipeline, OptimizerConfig())
    stage.load(StoredWeights(folder, stage.shape))
    own = list(groups.layout.rows(groups.place.dp, len(PROMPTS)))
    response = padded([ids for group in RESPONSES for ids in group], 8).view(3, 2, 8)
    rows = Rows.of_groups(padded(PROMPTS, 12), response).select(own)
    output = pipeline.infer(rows, Batching(micro_batches))
    batch = Minibatch(rows, torch.ones(len(own), device=stage.device), stage.shape.head == "lm")
    metrics = measure_loss(pipeline, batch, loss_of_whole_rows, Batching(micro_batches), optimizer, recompute)
    pieces = [
        (each.slice.parameter, each.slice.span, each.elements, each.gradient.cpu().clone())
        for each in optimizer.pieces
    ]
    return own, output.cpu(), metrics, pieces


def _activation_bytes(groups, device, recompute):
    """The peak of a training pass over what the rank held before it."""
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape = shape_from_config(SIZES | sizes | {"head_dim": 16, "vocab_size": 500})
    pipeline = Pipeline(Stage(shape, groups, device, torch.bfloat16), groups, 1.0)
    optimizer = ShardedAdam(pipeline, OptimizerConfig())
    rows = Rows.of_groups(torch.ones(2, 192, dtype=torch.long), torch.ones(2, 1, 192, dtype=torch.long))
    with Tracer() as tracer:
        for held in (*pipeline.parameters(), *optimizer.gradient_buffers()):
            held.detach()
        before = tracer.now
        options = {"with_gradients": optimizer.module, "recompute": recompute}
        pipeline.run(rows, Batching(), lambda _, output, entropy: output.sum(), **options)
    return tracer.peak - before


def _all_cases(device, folders):
    factory = GroupFactory(device)
    results = {}
    for head, (layout, micro_batches, recompute, copies) in itertools.product(HEADS, CASES):
        if pipeline := load_shard(folders[head], layout, device, head=head, factory=factory):
            never_copies = patch("real_hpc.backend.attention.most_copied_keys", return_value=0)
            with nullcontext() if copies else never_copies:
                results[head, layout] = _infer_and_train(pipeline, folders[head], micro_batches, recompute)
    by_cp = [factory.groups(layout) for layout in (Layout(), Layout(first_rank=2, cp=2))]
    own = next(filter(None, by_cp), None)
    return results, own and [_activation_bytes(own, device, recompute) for recompute in (False, True)]


def _with_transformers(folder, head):
    model = load_reference(folder, score=head != "lm")
    output = torch.zeros((3, 2) if head == "score" else (3, 2, 8))
    data = {"entropy": torch.zeros(3, 2, 8)} if head == "lm" else {}
    for row, member in itertools.product(range(3), range(2)):
        ids = RESPONSES[row][member]
        hidden = model.model(torch.tensor([PROMPTS[row] + ids])).last_hidden_state[0]
        before_each = hidden[len(PROMPTS[row]) - 1 : -1]
        if head == "lm":
            choices = torch.distributions.Categorical(logits=model.lm_head(before_each))
            output[row, member, : len(ids)] = choices.log_prob(torch.tensor(ids))
            data["entropy"][row, member, : len(ids)] = choices.entropy()
        elif head == "value":
            output[row, member, : len(ids)] = model.score(before_each)[:, 0]
        else:
            output[row, member] = model.score(hidden[-1])[0]
    means = {name: value / len(PROMPTS) for name, value in loss_of_whole_rows(output, data).items()}
    means["loss"].backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    means["grad_norm"] = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
    Path(head).mkdir()
    save_file(gradients, Path(head, "model.safetensors"))
    read_gradient = StoredWeights(Path(head), shape_from_config(read_json(folder / "config.json"), head))
    return output.detach(), {name: value.item() for name, value in means.items()}, read_gradient


@pytest.mark.slow
def test_every_head_matches_transformers_and_two_parts_cut_the_activations(tmp_path, device):
    sizes = {"num_hidden_layers": 3, "hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 2}
    folders = {
        head: save_model(tmp_path / f"{head} model", "qwen2", score=head != "lm", **sizes) for head in HEADS
    }
    results, peaks = zip(*on_ranks(4, device, _all_cases, folders))
    for head in HEADS:
        expected, expected_metrics, read_gradient = _with_transformers(folders[head], head)
        for layout, *_ in CASES:
            for rank in layout.ranks:
                rows, output, metrics, pieces = results[rank][head, layout]
                torch.testing.assert_close(output, expected[rows], atol=2e-5, rtol=1e-4)
                assert metrics == pytest.approx(expected_metrics, rel=1e-4, abs=1e-6)
                for parameter, span, own, gradient in pieces:
                    exact = read_gradient(parameter, span).flatten()[own.start : own.stop]
                    torch.testing.assert_close(gradient, exact, atol=2e-5, rtol=1e-4)
    for alone, *parts in zip(peaks[0], peaks[2], peaks[3]):
        assert max(parts) <= 0.6 * alone


@pytest.mark.slow
def test_a_run_with_long_prompts_adapters_and_a_reward_function_is_that_of_one_rank(assets, tmp_path):
    """The 44 copies of a prompt are too many, except where a small budget divides the group."""
    prompts = [" ".join(f"w{3 + number * (row + 2) % 60}" for number in range(100 + row)) for row in range(2)]
    Path("long.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    Path("size.py").write_text("def size(completions): return [len(each) / 10 for each in completions]")
    settings = "context_length=128 batch_size=2 algorithm.group_size=44 iterations=2 lora.rank=2"
    settings += " max_prompt_length=110 generation.max_new_tokens=4"
    settings += " data.path=long.jsonl reward.function=size.py:size"
    overrides = [*tiny(assets), *settings.split()]
    copying = dict.fromkeys(PPO_CALLS, call(micro_batch_tokens=160)) | {"actor_generate": call()}
    layouts = [
        call(dp=2),
        call(1, cp=2),
        call(cp=4),
        call(pp=2, cp=2, micro_batch_tokens=160),
        call(tp=2, cp=2, recompute=True),
        call(dp=2, cp=2, micro_batch_tokens=256),
    ]
    folder = run(tmp_path / "cp", overrides, calls=dict(zip(PPO_CALLS, layouts)), ranks=4)
    assert_same_run(folder, run(tmp_path / "one", overrides, calls=copying))
    assert all(metrics_of(folder, "reward/size"))


def test_tp_and_cp_must_divide_the_heads_together():
    shape = shape_from_config(SIZES | {"num_key_value_heads": 2})
    assert shape.split_error(Layout(tp=2, cp=6)) is None
    error = shape.split_error(Layout(tp=2, cp=4))
    assert error == "tp=2 times cp=4 does not divide the model's 12 attention heads"
