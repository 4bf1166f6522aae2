"""Drafts change neither the tokens, nor their log-probabilities, nor their distribution."""

import dataclasses
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from real_hpc.generation.interface import Capacity, Request, run_requests
from real_hpc.generation.sampling import Sampling
from real_hpc.generation.stop_strings import StopStrings
from tests.support.drafters import save_eagle
from tests.support.engines import PROMPT, SETTINGS, alone, errors
from tests.support.models import VOCAB, load_reference, save_model
from tests.vllm.serving import drafts_from, serve, swap_weights

pytestmark = pytest.mark.vllm
SHORT = dataclasses.replace(SETTINGS, max_new_tokens=13)
GREEDY = dataclasses.replace(SHORT, greedy=True)
CHANGES = [{}, {"top_k": 2}, {"top_p": 0.3}, {"greedy": True}]
REPEATING = (*range(3, 9),) * 4


def _samples(engine, stage, folder):
    """The responses do not fit the cache together, so vLLM preempts some."""
    reference = load_reference(folder)
    for number, change in enumerate(CHANGES):
        settings = dataclasses.replace(SETTINGS, max_new_tokens=14, **change)
        engine.submit(number, Request((3 + number, *REPEATING), number), settings)
    outputs = []
    while engine.is_busy:
        outputs += engine.step()
    for output in outputs:  # after the temperature, and before any truncation
        assert errors(reference, output, (3 + output.number, *REPEATING)).max() < 1e-4
    return {output.number: list(output.tokens) for output in outputs}, sum(each.checks for each in outputs)


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("actor"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def without_drafts(python, actor):
    tokens, checks = serve(_samples, python, actor)
    assert checks == 0
    return tokens


@pytest.mark.parametrize("kind, tp", [("ngram", 1), ("model", 1), ("eagle", 2)])
def test_tokens_and_log_probabilities_are_those_without_drafts(
    kind, tp, python, actor, without_drafts, tmp_path
):
    drafter = {"ngram": "ngram", "model": actor, "eagle": save_eagle(tmp_path / "eagle")}[kind]
    crowded = Capacity(cache_tokens=96, rows=4, sequence_tokens=1 + len(REPEATING) + 14)
    tokens, checks = serve(_samples, python, actor, tp=tp, capacity=crowded, speedups=drafts_from(drafter))
    assert tokens == without_drafts
    assert 0 < checks <= 4 * 14 - (kind != "eagle")  # a random head may well guess nothing


def _own_copy_drafts(engine, stage, folder, other):
    """A copy of the actor guesses every greedy token: one token after the prompt, and then four per step."""
    assert alone(engine, 0, GREEDY).checks == 4
    engine.sleep()
    swap_weights(engine, stage, other)
    output = alone(engine, 0, GREEDY)
    assert output.checks > 8
    assert errors(load_reference(other), output).max() < 1e-4
    engine.sleep()
    swap_weights(engine, stage, folder)
    assert alone(engine, 0, GREEDY).checks == 4
    at_sixth_token = StopStrings(["x" * 6], lambda ids: "x" * len(ids))
    output = alone(engine, 0, dataclasses.replace(GREEDY, stop_strings=at_sixth_token))
    assert (len(output.tokens), output.checks) == (6, 3)


def test_a_draft_model_has_its_own_weights_through_sleeps_and_updates(python, tmp_path):
    # Its table of positions is shorter than the sequences.
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 16}
    sizes |= {"use_sliding_window": False, "tie_word_embeddings": False}
    folders = [save_model(tmp_path / str(seed), "qwen2", seed=seed, **sizes) for seed in range(2)]
    serve(_own_copy_drafts, python, *folders, tp=2, speedups=drafts_from(folders[0]))


SHOW_THE_DRAFTER = """
import torch
from vllm import LLM

def finish(llm, *arguments, finish=LLM.finish_weight_update):
    finish(llm, *arguments)
    [drafter] = llm.collective_rpc(lambda worker: worker.get_draft_model())
    torch.save({{name: each.data for name, each in drafter.named_parameters()}}, {path!r})

LLM.finish_weight_update = finish
"""


def _eagle_after_update(engine, stage, folder, other):
    engine.sleep()
    swap_weights(engine, stage, other)
    assert (
        errors(load_reference(other), alone(engine, 0, dataclasses.replace(SHORT, max_new_tokens=4))).max()
        < 1e-4
    )


def test_an_eagle_head_keeps_its_weights_and_follows_what_it_shares(forked_python, tmp_path):
    actor, other = (save_model(tmp_path / str(seed), "qwen3", seed=seed) for seed in range(2))
    eagle = save_eagle(tmp_path / "eagle", draft_vocab=VOCAB, as_speculators=True, without=["lm_head.weight"])
    python = forked_python(SHOW_THE_DRAFTER.format(path=str(tmp_path / "shown.pt")))
    serve(_eagle_after_update, python, actor, other, speedups=drafts_from(eagle))
    shown = torch.load(tmp_path / "shown.pt")
    own = load_file(eagle / "model.safetensors")
    for name in ("fc.weight", "layers.0.mlp.down_proj.weight", "layers.0.hidden_norm.weight"):
        assert shown[f"model.{name}"].equal(own[name])
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert shown[name][:VOCAB].equal(load_file(other / "model.safetensors")[name])


# A draft becomes likelier where it is checked, as it would under a rule that accepts too much.
FAVOUR_THE_DRAFTS = """
import os, torch
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

def verify(sampler, logits, batch, draft_logits, inputs, *more, verify=RejectionSampler._verify_in_chunks):
    if os.path.exists({switch!r}):
        rows = ((batch.expanded_local_pos > 0) & (inputs >= 0)).nonzero()[:, 0]
        logits[rows - 1, inputs[rows].long()] += 1
    return verify(sampler, logits, batch, draft_logits, inputs, *more)

RejectionSampler._verify_in_chunks = verify
"""
DRAWS = 200
CRITICAL = 24.3
"""A right sampler's chi-square over eight outcomes exceeds this once in 1,000 tries."""


@torch.no_grad()
def _chi_square(outputs, reference, prompt):
    """Compares the counts of whole responses of three tokens, each one of the likeliest two."""
    expected = {(): float(len(outputs))}
    for _ in range(3):
        longer = {}
        for tokens, count in expected.items():
            best = reference(torch.tensor([prompt + tokens])).logits[0, -1].topk(2)
            for token, share in zip(best.indices.tolist(), best.values.softmax(0).tolist()):
                longer[(*tokens, token)] = count * share
        expected = longer
    counts = Counter(tuple(output.tokens) for output in outputs)
    assert min(expected.values()) > 5
    outside = sum(count for tokens, count in counts.items() if tokens not in expected)
    return outside * CRITICAL + sum(
        (counts[tokens] - count) ** 2 / count for tokens, count in expected.items()
    )


def _distribution(engine, stage, folder, switch):
    requests = [Request(PROMPT[:3], key) for key in range(DRAWS)]
    found = []
    for _ in range(2):
        outputs = run_requests(engine, requests, Sampling(3, top_k=2))
        assert 2 * DRAWS < sum(output.checks for output in outputs) < 2.8 * DRAWS  # both fates of a draft
        found.append(_chi_square(outputs, load_reference(folder), PROMPT[:3]))
        Path(switch).touch()
    return found


def test_the_distribution_is_that_of_transformers_and_a_planted_bias_shows(forked_python, tmp_path):
    actor = save_model(tmp_path / "actor", num_hidden_layers=1)
    python = forked_python(FAVOUR_THE_DRAFTS.format(switch=str(tmp_path / "biased")))
    capacity = Capacity(cache_tokens=32 * 50, rows=50, sequence_tokens=32)
    speedups = drafts_from(actor, tokens=2)
    right, biased = serve(
        _distribution, python, actor, tmp_path / "biased", capacity=capacity, speedups=speedups
    )
    assert right < CRITICAL < biased
