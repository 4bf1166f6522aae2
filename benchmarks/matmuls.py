"""The matmuls of a GRPO step and nothing else, at their real shapes, on weights as cold as a model's.

A prompt counts once for its group, logits are taken at response positions only, and attention is left out.
"""

import multiprocessing
import os
import statistics
import time
from typing import Any

import torch
import transformers

from benchmarks.peers import MODEL, NEW_TOKENS, PROMPTS, Setting
from real_hpc.backend.device import claim_device, synchronize
from real_hpc.backend.linear import packed_weights, project


def _share(setting: Setting, prompt_tokens: int, processes: int, together: Any) -> list[float]:
    """Seconds for generation, the reference and training, on one of some processes that split the rows."""
    device, config = claim_device(setting.device, 0), transformers.AutoConfig.from_pretrained(MODEL)
    torch.set_num_threads(len(os.sched_getaffinity(0)) // processes)
    hidden, ffn = config.hidden_size, config.intermediate_size
    qkv = hidden + 2 * hidden * config.num_key_value_heads // config.num_attention_heads
    shapes = [(qkv, hidden), (hidden, hidden), (2 * ffn, hidden), (hidden, ffn)] * config.num_hidden_layers

    def random(*size: int) -> torch.Tensor:
        return torch.randn(size, device=device, dtype=getattr(torch, setting.dtype))

    layers, head = [random(*shape) for shape in shapes], random(config.vocab_size, hidden)
    rows, prompts = PROMPTS * setting.responses // processes, prompt_tokens // processes
    tokens = prompts + rows * (NEW_TOKENS - 1)
    passes = [(weight, tokens) for weight in layers] + [(head, rows * NEW_TOKENS)]
    inputs = {width: random(tokens, width) for width in (hidden, ffn, qkv, 2 * ffn)}
    inputs[len(head)] = random(rows * NEW_TOKENS, len(head))

    def forward(work: list[tuple[torch.Tensor, int]]) -> None:
        for weight, count in work:
            project(inputs[weight.shape[1]][:count], weight)

    def train() -> None:
        forward(passes)
        for weight, count in passes:
            gradient = inputs[len(weight)][:count]
            torch.mm(gradient, weight)
            torch.mm(gradient.T, inputs[weight.shape[1]][:count])

    def seconds(work: Any, *arguments: Any) -> float:
        times = []
        for _ in range(4):
            together.wait()
            began = time.perf_counter()
            work(*arguments)
            synchronize(device)
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])

    decode = [(weight, rows) for weight in (*layers, head)] * (NEW_TOKENS - 1)
    with packed_weights([*layers, head]):
        generation = seconds(forward, [(weight, prompts) for weight in layers] + [(head, rows)] + decode)
    return [generation, seconds(forward, passes), seconds(train)]


def grpo_matmul_seconds(setting: Setting, prompt_tokens: int) -> float:
    """Each call takes the faster of one process on all cores, and two that have half the rows each."""
    context, ways = multiprocessing.get_context("spawn"), []
    for processes in (1, 2) if setting.device == "cpu" else (1,):
        with context.Manager() as manager, context.Pool(processes) as pool:
            arguments = [(setting, prompt_tokens, processes, manager.Barrier(processes))] * processes
            ways.append([statistics.mean(call) for call in zip(*pool.starmap(_share, arguments, 1))])
    return sum(map(min, zip(*ways)))
