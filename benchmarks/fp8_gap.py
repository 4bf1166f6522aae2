"""How far FP8 moves a sampler's log-probabilities, emulated in plain torch on SmolLM2-135M.

python -m benchmarks.fp8_gap [--tokens N]

Weights, activations, keys and values are rounded to FP8 with the scales that vLLM uses, and all else is
float32. Each variant samples its own responses. It shows no GPU kernel's own rounding.
"""

import argparse
import copy
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ("Tom has 12 apples and", "def quicksort(items):", "The river rises in", "To prove this, we first")
RESPONSES = 4
LARGEST = torch.finfo(torch.float8_e4m3fn).max
BLOCK = 128


def rounded(values: Tensor) -> Tensor:
    return values.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).float()


def scaled(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Rounds a matrix to FP8, with one scale for each block of this size."""
    height, width = matrix.shape
    padded = F.pad(matrix, (0, -width % columns, 0, -height % rows))
    blocks = padded.view(-1, rows, padded.shape[1] // columns, columns)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-10) / LARGEST
    return (rounded(blocks / scales) * scales).view(padded.shape)[:height, :width]


def with_fp8_weights(model: Any, per_block: bool) -> Any:
    def round_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        tokens = inputs[0].flatten(0, -2)
        return scaled(tokens, 1, BLOCK if per_block else tokens.shape[1]).reshape(inputs[0].shape)

    model = copy.deepcopy(model)
    for layer in model.model.layers:
        attention = layer.self_attn
        qkv = (attention.q_proj, attention.k_proj, attention.v_proj)
        gate_up = (layer.mlp.gate_proj, layer.mlp.up_proj)
        for fused in (qkv, (attention.o_proj,), gate_up, (layer.mlp.down_proj,)):
            weight = torch.cat([linear.weight for linear in fused])
            weight = scaled(weight, *((BLOCK, BLOCK) if per_block else weight.shape))
            for linear, part in zip(fused, weight.split([linear.out_features for linear in fused])):
                linear.weight.copy_(part)
                linear.register_forward_pre_hook(round_input)
    return model


def fp8_attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    """The cache's scales are 1. FlashAttention 3 rounds the queries too."""
    query, key, value = map(rounded, (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, is_causal=query.shape[2] > 1, enable_gqa=True)
    return output.transpose(1, 2), None


def gaps(sampler: Any, trainer: Any, prompts: Tensor, tokens: int) -> Tensor:
    torch.manual_seed(0)
    ids = prompts
    new = prompts
    cache = None
    sampled = []
    for _ in range(tokens):
        output = sampler(new, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logprobs = output.logits[:, -1].log_softmax(1)
        new = logprobs.exp().multinomial(1)
        sampled.append(logprobs.gather(1, new))
        ids = torch.cat([ids, new], 1)
    logits = trainer(ids[:, :-1], logits_to_keep=tokens).logits
    exact = logits.log_softmax(2).gather(2, ids[:, -tokens:, None])
    return (torch.stack(sampled, 1) - exact).abs()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=48, help="the length of each response")
    tokens = parser.parse_args().tokens
    transformers.AttentionInterface.register("fp8", fp8_attention)
    trainer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rows = transformers.AutoTokenizer.from_pretrained(MODEL)(list(PROMPTS)).input_ids
    prompts = torch.tensor([row[: min(map(len, rows))] for row in rows]).repeat(RESPONSES, 1)
    for quantization, cache_dtype in (("fp8", None), ("fp8_per_block", None), (None, "fp8"), ("fp8", "fp8")):
        sampler = with_fp8_weights(trainer, quantization != "fp8") if quantization else copy.deepcopy(trainer)
        if cache_dtype:
            sampler.set_attn_implementation("fp8")
        found = gaps(sampler, trainer, prompts, tokens)
        print(
            f"quantization={quantization} cache_dtype={cache_dtype}: a mean gap of {found.mean():.3f} over "
            f"{found.numel()} tokens, and {found.mean((1, 2)).max():.3f} in the worst response",
            flush=True,
        )


if __name__ == "__main__":
    main()
