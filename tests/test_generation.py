"""Sampling, decoding, and the CUDA branches as far as they run without a GPU."""

from unittest.mock import patch

import pytest
import torch
import transformers
from scipy import stats

from real_hpc.backend.attention import FlashAttention, PaddedAttention, Segment, packed_attention
from real_hpc.backend.capture import Granularity
from real_hpc.backend.decode_attention import decode_attention, masked_attention
from real_hpc.data.packing import balance, pack
from real_hpc.data.store import padded
from real_hpc.engine.decoder import Decoder
from real_hpc.engine.generation import generate
from real_hpc.engine.groups import GroupFactory
from real_hpc.engine.kv_cache import KVCache
from real_hpc.generation.sampling import Sampling, sample, sequence_keys
from real_hpc.models import vocabulary
from real_hpc.models.stage import Stage
from real_hpc.sharding import Layout
from tests.models import STOP_TOKENS, VOCAB, load_shard
from tests.ranks import on_ranks
from tests.test_transfer import SHAPE

PROMPTS = padded([[1, 5, 2, 6], [9], [4, 8, 15, 16, 23, 42, 7], [30, 31], [44, 3, 3]], 7)


@pytest.mark.parametrize("top_k, top_p", [(0, 1.0), (40, 1.0), (0, 0.8), (40, 0.8)])
def test_samples_follow_the_distribution_that_transformers_defines(top_k, top_p, device):
    logits, draws = torch.randn(1, 700, generator=torch.Generator().manual_seed(0)), 20_000
    warped = transformers.TopKLogitsWarper(top_k or 700)(None, logits / 0.8)
    expected = transformers.TopPLogitsWarper(top_p)(None, warped).double().softmax(1)[0] * draws
    keys = sequence_keys("test", range(draws // 10), 1).expand(-1, 10).flatten().to(device)
    positions = torch.arange(10, device=device).repeat(draws // 10)
    tokens, logprobs = sample(
        logits.to(device).expand(draws, -1), keys, positions, Sampling(1, 0.8, top_k, top_p)
    )
    counts = tokens.cpu().bincount(minlength=700)
    assert len(counts) == 700 and not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3
    torch.testing.assert_close(logprobs.cpu(), (logits[0] / 0.8).log_softmax(0)[tokens.cpu()])


def test_rounding_noise_in_the_logits_changes_no_draw_on_a_real_vocabulary():
    generator = torch.Generator().manual_seed(0)
    logits, keys = (
        2 * torch.randn(1000, 49152, generator=generator),
        sequence_keys("test", range(1000), 1)[:, 0],
    )
    noisy = logits + 1e-5 * torch.randn(logits.shape, generator=generator)
    first, second = (
        sample(each, keys, torch.zeros(1, dtype=torch.long), Sampling(1))[0] for each in (logits, noisy)
    )
    assert first.equal(second)


def _generate_in_many_ways(device, folder):
    keys, settings = sequence_keys("test", range(5), 4), Sampling(30, stop_tokens=tuple(STOP_TOKENS))
    factory, results = GroupFactory(device), []
    # The last is CUDA's: coarse shapes, finished rows noticed late, and masked attention.
    for layout, micro_batches, granularity in [
        (Layout(0, 1, 1, 1), 1, Granularity(1, 1, 1)),
        (Layout(0, 1, 2, 1), 2, Granularity(1, 1, 1)),
        (Layout(0, 1, 1, 3), 5, Granularity(1, 1, 1)),
        (Layout(0, 1, 1, 2), 2, Granularity(4, 16, 3)),
    ]:
        if pipeline := load_shard(folder, layout, device, factory=factory):
            attention = masked_attention if granularity.rows > 1 else decode_attention
            with (
                patch("real_hpc.engine.kv_cache.decode_attention", attention),
                patch("real_hpc.engine.decoder.decode_granularity", return_value=granularity),
                patch("real_hpc.engine.decoder.PREFILL_TOKENS", 8 if micro_batches == 2 else 1000),
                patch.object(KVCache, "decode", autospec=True, side_effect=KVCache.decode) as spy,
            ):
                response, logprobs = generate(
                    pipeline.stage, pipeline.groups, PROMPTS, keys, settings, micro_batches
                )
            rows_decoded = sum(len(each.args[1].starts) for each in spy.call_args_list)
            results.append(
                (response.cpu(), logprobs.cpu(), pipeline.infer(PROMPTS, response, 2).cpu(), rows_decoded)
            )
    return results


def test_generation_is_the_same_however_it_runs_and_finished_rows_stop_costing(assets, device):
    results = on_ranks(3, device, _generate_in_many_ways, assets / "actor")[0]
    expected, _, _, rows_decoded = results[0]
    lengths = (expected >= 0).sum(2)
    assert lengths.min() < 4 and lengths.max() > 15 and expected.max() < VOCAB
    assert device == "cuda" or rows_decoded <= lengths.sum()
    for response, logprobs, inferred, _ in results:
        assert response.equal(expected)
        torch.testing.assert_close(logprobs, inferred, atol=1e-4, rtol=0)


def _logprob_gradients(device, chunk_rows):
    group = GroupFactory(device).groups(Layout(0, 1, 1, 1)).tp
    hidden, weight = (torch.randn(rows, 8, device=device, requires_grad=True) for rows in (10, 21))
    targets, scale = torch.arange(10, device=device) * 2, torch.randn(10, device=device)
    weight.main_grad = torch.zeros_like(weight)
    with (
        patch.object(vocabulary, "logit_rows", return_value=chunk_rows),
        patch.object(vocabulary, "block_rows", return_value=2),
        patch.object(vocabulary, "_logits", side_effect=vocabulary._logits) as spy,
    ):
        ours = vocabulary.LogProbs.apply(hidden, weight, targets, range(21), 0.7, group)
        [hidden_gradient] = torch.autograd.grad(ours @ scale, hidden)
    plain = (hidden @ weight.T / 0.7).log_softmax(1)[range(10), targets]
    torch.testing.assert_close(
        (ours, hidden_gradient, weight.main_grad),
        (plain, *torch.autograd.grad(plain @ scale, (hidden, weight))),
    )
    return max(len(each.args[0]) for each in spy.call_args_list)


@pytest.mark.parametrize("chunk_rows", [3, 10])
def test_logits_exist_a_chunk_at_a_time(chunk_rows, device):
    assert on_ranks(1, device, _logprob_gradients, chunk_rows) == [chunk_rows]


def test_pad_equal_to_eos_keeps_every_loss_token():
    response = padded([[7, 2], [7, 8, 9, 2]], 4)[None]
    packed = pack(torch.tensor([[1, 5, 2, 6]]), response, SHAPE, 4, torch.device("cpu"))
    assert packed.unpack(torch.ones(6)).sum(2).tolist() == [[2, 4]]
    assert packed.tokens.tolist() == [1, 5, 2, 6, 7, 7, 8, 9]  # the shared prompt comes once


def test_micro_batches_are_balanced_by_tokens():
    assert balance([30, 1, 2, 7, 20, 3], 2) == [[0, 1, 2], [3, 4, 5]]
    assert balance([], 4) == [[]]


SEGMENTS = [
    Segment(range(5)),
    Segment(range(5, 8), range(5)),
    Segment(range(8, 14), range(5)),
    Segment(range(14, 16)),
]


def _flash_by_its_definition(
    q, k, v, query_offsets, key_offsets, most_queries, most_keys, *, window_size, enable_gqa
):
    """FlashAttention 2.1 and later align the window at the last query and the last key."""
    outputs = []
    for n in range(len(query_offsets) - 1):
        own_q, own_k, own_v = (
            q[query_offsets[n] : query_offsets[n + 1]],
            *(x[key_offsets[n] : key_offsets[n + 1]] for x in (k, v)),
        )
        assert len(own_q) <= most_queries and len(own_k) <= most_keys and window_size[1] == 0
        back = torch.arange(len(own_q))[:, None] + len(own_k) - len(own_q) - torch.arange(len(own_k))
        mask = (back >= 0) & ((back <= window_size[0]) | (window_size[0] < 0))
        heads_first = (x.transpose(0, 1) for x in (own_q, own_k, own_v))
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                *heads_first, mask, enable_gqa=enable_gqa
            ).transpose(0, 1)
        )
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 4])
def test_the_flash_path_agrees_with_the_padded_one(window, device):
    q, k, v = (torch.randn(16, heads, 64) for heads in (4, 2, 2))
    expected = PaddedAttention(SEGMENTS, q.device, q.dtype)(q, k, v, window)
    if device == "cuda":
        actual = FlashAttention(SEGMENTS, torch.device(device))(
            *(x.cuda().bfloat16() for x in (q, k, v)), window
        )
        torch.testing.assert_close(actual.float().cpu(), expected, atol=0.05, rtol=0)
    else:
        with patch("real_hpc.backend.attention.varlen_attn", _flash_by_its_definition):
            torch.testing.assert_close(FlashAttention(SEGMENTS, q.device)(q, k, v, window), expected)


def _cuda_branches_on_meta(device):
    """A meta tensor has no values, so any wait for the device would raise."""
    meta = torch.device("meta")
    q, k, v = (
        torch.empty(16, heads, 64, device=meta, dtype=torch.bfloat16, requires_grad=True)
        for heads in (4, 2, 2)
    )
    kernel = packed_attention(SEGMENTS, meta, torch.bfloat16)
    kernel(q, k, v, 4).sum().backward()
    stage = Stage(SHAPE, GroupFactory(device).groups(Layout(0, 1, 1, 1)).tp, 1, 0, meta, torch.bfloat16)
    with torch.no_grad():
        decoder = Decoder(
            stage, PROMPTS, sequence_keys("", range(5), 2), Sampling(40, 0.7, 5, 0.9, stop_tokens=(2,))
        )
        shapes = [decoder.advance()[0].shape for _ in range(5)]
    return type(kernel).__name__, k.grad.shape, shapes


def test_flash_attention_and_decode_steps_run_without_reading_the_device():
    assert on_ranks(1, "cpu", _cuda_branches_on_meta) == [("FlashAttention", (16, 2, 64), [(10,)] * 5)]
