"""The real scheduler against an ideal continuous batcher with the same memory, on log-normal lengths.

python -m benchmarks.batching

No model runs: each response is told to stop at its drawn length, and the scheduler's work is counted.

The ideal batcher needs no pages and pauses for free, and a row is the worst of three seeds. On a GPU each
response holds half a page that is empty, and its own copy of a prompt that is shorter than a page. So the
shorter the responses, the more of a tight cache they waste.
"""

from typing import NamedTuple

import numpy as np

from benchmarks.common import print_table
from real_hpc.backend.traits import CPU, CUDA
from real_hpc.core.limits import Paging
from real_hpc.generation.builtin.scheduler import Scheduler
from real_hpc.generation.builtin.work import Copy, Decode, Prefill
from real_hpc.generation.interface import Request
from real_hpc.generation.sampling import Sampling

STOP = 0
SEEDS = 3
# Device, prompts, responses per prompt, prompt tokens, mean response, limit, cache tokens.
CASES = [
    ("cuda", 16, 16, 200, 3000, 16384, 400_000),
    ("cuda", 64, 16, 200, 3000, 16384, 400_000),
    ("cuda", 64, 16, 200, 3000, 16384, 100_000),
    ("cuda", 32, 16, 1000, 6000, 31744, 300_000),
    ("cuda", 64, 8, 200, 1600, 8192, 100_000),
    ("cuda", 64, 32, 120, 1000, 4096, 200_000),
    ("cpu", 16, 8, 100, 200, 1024, 5000),
    ("cpu", 16, 8, 20, 50, 256, 1000),
]


class Counts(NamedTuple):
    steps: int
    tokens_read: int
    """The cached tokens that attention reads. The KV bytes read are proportional to this count."""
    prefilled: int


def log_normal_lengths(prompts: int, responses: int, mean: int, limit: int, seed: int) -> np.ndarray:
    """Sigma is 0.9, and a group shares two thirds of the variance."""
    chance = np.random.default_rng(seed)
    normal = chance.normal(0, (2 / 3) ** 0.5, (prompts, 1)) + chance.normal(0, 3**-0.5, (prompts, responses))
    return np.clip(mean * np.exp(0.9 * normal - 0.9**2 / 2), 1, limit).astype(int)


def scheduled(lengths: np.ndarray, prompt: int, limit: int, cache_tokens: int, paging: Paging) -> Counts:
    """Counts all that the device would do: padding rows, steps past a stop, copies and repeated prefills."""
    prompts = [(number + 1,) * prompt for number in range(len(lengths))]
    requests = [Request(prompts[key // lengths.shape[1]], key) for key in range(lengths.size)]
    scheduler = Scheduler(Sampling(limit, stop_tokens=(STOP,)), paging, cache_tokens // paging.page_tokens)
    for number, request in enumerate(requests):
        scheduler.add(number, request)
    ends = lengths.flatten().tolist()
    steps = 0
    read = 0
    prefilled = 0
    while not scheduler.finished:
        for work in scheduler.schedule(0):
            match work:
                case Copy():
                    read += work.tokens
                case Prefill():
                    read += sum(span.positions.stop for span in work.spans)
                    prefilled += work.tokens
                case Decode(sequences, count):
                    steps += count
                    read += count * sum(len(each.tokens) - 1 for each in sequences)
                    read += paging.bucket(len(sequences)) * count * (count + 1) // 2
                    left = [ends[each.key] - len(each.logprobs) for each in sequences]
                    tokens = [[int(step + 1 < own) for step in range(count)] for own in left]
                    scheduler.record(0, tokens, [[0.0] * count] * len(tokens))
    assert [len(each.tokens) for each in sorted(scheduler.take_outputs())] == ends
    return Counts(steps, read, prefilled)


def ideal(lengths: np.ndarray, prompt: int, cache_tokens: int) -> Counts:
    """Each step runs as many of the oldest unfinished responses as fit, counted to the token.

    A group holds its prompt once, and pausing and resuming cost nothing. No length is known ahead.
    """
    ends = lengths.flatten()
    groups = np.arange(lengths.size) // lengths.shape[1]
    written = np.zeros_like(ends)
    steps = 0
    read = 0
    while len(ends):
        held = written + prompt * (np.diff(groups, prepend=-1) > 0)
        rows = int(np.searchsorted(held.cumsum(), cache_tokens, side="right"))
        steps += 1
        read += int(written[:rows].sum()) + rows * prompt
        written[:rows] += 1
        live = written < ends
        ends = ends[live]
        groups = groups[live]
        written = written[live]
    return Counts(steps, read, len(lengths) * prompt)


def main() -> None:
    table = []
    for device, prompts, responses, prompt, mean, limit, cache_tokens in CASES:
        paging = CPU.paging if device == "cpu" else CUDA.paging
        ratios = []
        for seed in range(SEEDS):
            lengths = log_normal_lengths(prompts, responses, mean, limit, seed)
            ours = scheduled(lengths, prompt, limit, cache_tokens, paging)
            best = ideal(lengths, prompt, cache_tokens)
            again = (ours.prefilled - best.prefilled) / lengths.sum()
            ratios.append([ours.steps / best.steps, ours.tokens_read / best.tokens_read, again])
        setting = [
            device,
            f"{prompts} x {responses}",
            f"{prompt:,}, {mean:,}, {limit:,}",
            f"{cache_tokens:,}",
        ]
        table.append([*setting, *np.max(ratios, axis=0).tolist()])
    header = [
        "pages of",
        "responses",
        "prompt, mean, limit",
        "cache tokens",
        "steps / ideal",
        "KV bytes / ideal",
    ]
    print(f"The worst of {SEEDS} seeds.\n")
    print_table([*header, "prefilled again / sampled"], table)


if __name__ == "__main__":
    main()
