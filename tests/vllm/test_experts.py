"""vLLM serves models with experts, and reports the experts that Transformers chooses too."""

import dataclasses
from unittest.mock import patch

import pytest
import torch

from real_hpc.generation.interface import Capacity, Request, run_requests
from real_hpc.generation.stop_strings import StopStrings
from real_hpc.generation.vllm import weights
from tests.support.drafters import save_eagle
from tests.support.engines import PROMPT, SETTINGS, errors
from tests.support.models import load_reference, save_model
from tests.vllm.serving import KEEPING, ROOMY, drafts_from, serve, swap_weights

pytestmark = pytest.mark.vllm
SHORT = dataclasses.replace(SETTINGS, max_new_tokens=6)
ROUTING = ROOMY._replace(reports_routes=True)
AT_FOURTH_TOKEN = StopStrings(["x" * 4], lambda ids: "x" * len(ids))


@torch.no_grad()
def routes_in(model, tokens, cache=None):
    """Each position's experts, sorted, as [positions, layers with experts, experts per token]."""
    chosen = []
    blocks = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [each.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1])) for each in blocks]
    model(torch.tensor([tokens]), past_key_values=cache, use_cache=cache is not None)
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).sort(2).values


def sorted_routes(output):
    return torch.from_numpy(output.routes.astype(int)).sort(2).values


def assert_follows(model, request, output):
    """The log-probabilities and the routes are the model's."""
    before = request.prompt + request.response
    is_sampled = torch.tensor(output.logprobs) != 0
    assert errors(model, output, before)[is_sampled].max() < 1e-4
    expected = routes_in(model, [*before, *output.tokens][:-1])[request.routes_from :]
    assert torch.equal(sorted_routes(output), expected)


def update_without(engine, stage, missing):
    def pieces(*arguments, all_pieces=weights._pieces):
        return (each for each in all_pieces(*arguments) if missing not in each[0].name)

    with patch.object(weights, "_pieces", pieces), pytest.raises(RuntimeError, match="left out") as raised:
        engine.update_weights(stage)
    return str(raised.value)


def _two_versions(engine, stage, folder, other, missing):
    """The second and third requests find the prompt in the prefix cache, which no update may outlive."""
    for version in (folder, other):
        swap_weights(engine, stage, version)
        requests = [Request(PROMPT, key, routes_from=start) for key, start in enumerate((0, 3, len(PROMPT)))]
        *outputs, unasked = run_requests(engine, [*requests, Request(PROMPT, 3)], SHORT)
        for request, output in zip(requests, outputs):
            assert_follows(load_reference(version), request, output)
        assert unasked.routes is None
    sent = sum(values.nbytes for _, values in weights._pieces(stage, False, 2**20))
    if stage.shape.vocab % 128 == 0:  # vLLM then pads nothing
        assert sent == sum(part.tensor.nbytes for part in stage.slices.values())
    engine.sleep()
    return update_without(engine, stage, missing)


@pytest.mark.parametrize(
    "name, tp, changes, missing, named",
    [
        ("qwen3_moe", 1, {"num_experts": 260}, "2.mlp.experts.259.up_proj", "layers.2.mlp.experts"),
        ("mixtral", 1, {}, "1.block_sparse_moe.gate", "layers.1.block_sparse_moe.gate"),
        ("granitemoe", 1, {}, "0.block_sparse_moe.experts.7.down", "layers.0.block_sparse_moe.experts"),
        # Its one KV head is held by both ranks.
        ("glm4_moe", 2, {"vocab_size": 128}, "1.mlp.gate.e_score", "e_score_correction_bias"),
    ],
)
def test_each_family_follows_transformers_through_updates(
    name, tp, changes, missing, named, python, tmp_path
):
    first, second = (save_model(tmp_path / str(seed), name, seed=seed, **changes) for seed in range(2))
    assert named in serve(_two_versions, python, first, second, missing, tp=tp, capacity=ROUTING)


def with_replies(engine, request, replies):
    """Each turn ends at a stop string, past which vLLM has decoded."""
    replies = iter([*replies, []])
    due = []
    settings = dataclasses.replace(
        SETTINGS, max_new_tokens=40, stop_strings=AT_FOURTH_TOKEN, takes_replies=True
    )
    engine.submit(0, request, settings)
    while engine.is_busy:
        for output in engine.step(lambda wait: [due.pop()] if due else []):
            if output.awaits_reply:
                due.append((0, next(replies)))
    return output


def _crowded(engine, stage, folder):
    model = load_reference(folder)
    # These do not fit the cache together, so vLLM preempts some.
    requests = [Request((3 + key, *(*range(3, 9),) * 4), key, routes_from=0) for key in range(5)]
    outputs = run_requests(engine, requests, dataclasses.replace(SETTINGS, max_new_tokens=10, top_k=2))
    for request, output in zip(requests, outputs):
        assert_follows(model, request, output)
    request = Request(PROMPT, 7, routes_from=0)
    output = with_replies(engine, request, [[5, 6, 7]])
    assert len(output.tokens) == 11
    assert_follows(model, request, output)
    # An update finds a step under way, which vLLM discards.
    engine.submit(0, request, SETTINGS)
    assert not engine.step()
    engine.update_weights(stage)
    while not (ended := engine.step()):
        pass
    assert_follows(model, request, *ended)
    return sum(output.checks for output in outputs)


@pytest.mark.parametrize("kind, tp", [("ngram", 1), ("eagle", 2)])
def test_routes_survive_preemption_tool_turns_and_drafts(kind, tp, python, tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=4)
    speedups = drafts_from(save_eagle(tmp_path / "eagle") if kind == "eagle" else kind)
    capacity = Capacity(cache_tokens=96, rows=5, sequence_tokens=80, reports_routes=True)
    checks = serve(_crowded, python, model, tp=tp, capacity=capacity, speedups=speedups)
    assert kind != "ngram" or checks < 5 * 10


def _kept(engine, stage, folder, other):
    old, new = map(load_reference, (folder, other))
    settings = dataclasses.replace(SETTINGS, max_new_tokens=40)
    first = Request(PROMPT, 0, max_tokens=3, keeps_cache=True, routes_from=0)
    [start] = run_requests(engine, [first], settings)
    assert_follows(old, first, start)
    cached = [*PROMPT, *start.tokens[:-1]]
    cache = old(torch.tensor([cached]), use_cache=True).past_key_values
    engine.sleep()
    swap_weights(engine, stage, other)
    # The cache ends within a page, and the reply takes several chunks and fills that page.
    request = Request(PROMPT, 0, tuple(start.tokens), keeps_cache=True, routes_from=len(cached), turn_start=3)
    end = with_replies(engine, request, [list(range(10, 36))])
    assert torch.equal(sorted_routes(end), routes_in(new, [start.tokens[-1], *end.tokens[:-1]], cache))


def test_routes_go_on_from_a_kept_cache(python, tmp_path):
    first, second = (save_model(tmp_path / str(seed), "qwen3_moe", seed=seed) for seed in range(2))
    serve(_kept, python, first, second, capacity=KEEPING._replace(reports_routes=True), prefill_tokens=8)
