"""The built-in engine goes on from a cache that waited on the host, as a loop over Transformers does."""

from unittest.mock import patch

import pytest
import torch
import transformers

from real_hpc.core.limits import KEPT_CHUNK_TOKENS, Paging
from real_hpc.generation.builtin.engine import BuiltinEngine
from real_hpc.generation.builtin.runner import Runner
from real_hpc.generation.host_caches import HostCaches
from real_hpc.generation.interface import Capacity, Request, run_requests
from real_hpc.models.weights import StoredWeights
from real_hpc.parallel.layout import Layout
from tests.support.engines import PROMPT, SETTINGS, errors
from tests.support.models import load_reference, load_shard, save_model
from tests.support.ranks import on_ranks

PAGING = Paging(page_tokens=4, prefill_tokens=64, burst_steps=3, pads_rows=True)
ROUND = 7


def test_pages_come_back_unchanged_across_chunks_and_buckets_and_only_while_there_is_room(device):
    generator = torch.Generator().manual_seed(0)
    layered = torch.randn(3, 2, 90, 16, 5, generator=generator).to(device).movedim(2, 0)
    narrow = torch.randn(90, 16, 4, generator=generator).bfloat16().to(device)
    caches = HostCaches(4 * KEPT_CHUNK_TOKENS, page_tokens=16)
    caches.memories = [layered, narrow]
    pages = torch.randperm(90, generator=generator).tolist()
    expected = [memory.cpu()[pages[:38]] for memory in caches.memories]
    with patch("real_hpc.generation.host_caches.BUCKET_BYTES", 70_000):  # two chunks
        caches.keep(1, 600, pages)
        caches.keep(2, 257, pages)
        caches.keep(3, 256, pages)
        assert [caches.tokens_of(key) for key in (1, 2, 3)] == [600, 0, 256]
        layered.zero_()
        narrow.zero_()
        caches.restore(caches.take(1), pages[40:])
    for memory, values in zip(caches.memories, expected):
        assert torch.equal(memory.cpu()[pages[40:78]], values)
        assert not memory.cpu()[pages[:40] + pages[78:]].any()
    caches.keep(2, 600, pages)
    assert caches.tokens_of(2) == 600


@torch.no_grad()
def with_own_cache(models, tokens):
    """Each token's log-probability, if one cache lasts while the model changes with every round."""
    cache = transformers.DynamicCache()
    logprobs = []
    for at, token in enumerate(tokens):
        unseen = torch.tensor([[*PROMPT, *tokens[:at]][cache.get_seq_length() :]])
        logits = models[at // ROUND](unseen, past_key_values=cache, use_cache=True).logits[0, -1]
        logprobs.append((logits / SETTINGS.temperature).log_softmax(0)[token].item())
    return logprobs


def _two_rounds(device, folders, layout):
    """The device holds one response at a time, and the host three of four."""
    pipeline = load_shard(folders[0], layout, device)
    pipeline.groups.open(device, "generate")
    capacity = Capacity(60, rows=4, kept_tokens=3 * KEPT_CHUNK_TOKENS)
    engine = BuiltinEngine(pipeline.stage, pipeline.groups, capacity, PAGING)
    requests = [Request(PROMPT, key, max_tokens=ROUND, keeps_cache=True) for key in range(4)]
    first = run_requests(engine, requests, SETTINGS)
    engine.sleep()
    pipeline.stage.load(StoredWeights(folders[1], pipeline.stage.shape))
    engine.update_weights(pipeline.stage)
    requests = [Request(PROMPT, key, tuple(first[key].tokens), 2 * ROUND) for key in range(4)]
    with patch.object(Runner, "prefill", autospec=True, side_effect=Runner.prefill) as prefill:
        *second, new = run_requests(engine, [*requests, Request(PROMPT, 9, max_tokens=ROUND)], SETTINGS)
    prefilled = {span.sequence.key for each in prefill.call_args_list for span in each.args[1].spans}
    models = list(map(load_reference, folders))
    assert errors(models[1], new).max() < 1e-4  # it has the same prompt, and read no kept cache
    [rebuilt] = prefilled - {9}
    for key, (early, late) in enumerate(zip(first, second)):
        if key == rebuilt:
            assert errors(models[1], late, (*PROMPT, *early.tokens)).max() < 1e-4
        else:
            expected = with_own_cache(models, [*early.tokens, *late.tokens])
            assert [*early.logprobs, *late.logprobs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("layout", [Layout(), Layout(tp=2, pp=2)], ids=["one rank", "tp and pp"])
@pytest.mark.slow
def test_only_a_cache_without_room_is_prefilled_again(layout, assets, tmp_path):
    folders = [assets / "actor", save_model(tmp_path / "new", seed=5)]
    on_ranks(layout.size, "cpu", _two_rounds, folders, layout)
