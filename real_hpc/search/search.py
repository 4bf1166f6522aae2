"""The search: rounds of parallel annealing chains, started from the baselines and from the best so far."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil

from real_hpc.search.annealing import anneal
from real_hpc.search.space import ACTIVE, STATE, WEIGHTS, Space

# Fixed, so that a seed gives the same plan on any number of cores.
CHAINS = 8
TEMPERATURES = (0.03, 0.1, 0.01, 0.05)
LEAST_MOVES, MOST_IDLE_ROUNDS = 6_400_000, 32


@dataclass(frozen=True)
class SearchResult:
    choice: np.ndarray
    plans_tried: int
    seconds: float


def _smallest_choice(space: Space) -> np.ndarray:
    need = space.costs[:, [WEIGHTS, STATE, ACTIVE]].sum(1)
    return np.array([(start + need[start:stop].argmin(), 0) for start, stop in space.starts[:, [0, -1]]])


def search(
    space: Space,
    starts: list[np.ndarray],
    budget_seconds: float,
    seed: int = 0,
    early_stop: bool = True,
) -> SearchResult:
    """The result is never worse than a start."""
    starts = [*starts, _smallest_choice(space)]
    free = np.zeros(0, dtype=np.int64)
    # Pricing the starts also compiles the loop, which the budget should not pay for.
    best, best_rank, tried = min(
        (anneal(space, start, 1, 0.1, 0, free, free) for start in starts), key=lambda r: r[1]
    )
    # On a small cluster, many short chains find the rare best basin sooner than a few long ones.
    moves = int(np.clip(66 * len(space.calls) * np.log2(2 * space.world_size) ** 3, 10_000, 200_000))
    least_rounds = min(MOST_IDLE_ROUNDS, LEAST_MOVES // (CHAINS * moves))
    began, rounds, last_gain = time.monotonic(), 0, 0

    def chain(number: int) -> tuple[np.ndarray, float, int]:
        start = best if number % 2 else starts[number // 2 % len(starts)]
        temperature = TEMPERATURES[number // 2 % len(TEMPERATURES)]
        return anneal(space, start, moves, temperature, (seed << 32) + number, free, free)

    with ThreadPoolExecutor(len(psutil.Process().cpu_affinity())) as pool:
        while True:
            results = list(pool.map(chain, range(rounds * CHAINS, (rounds + 1) * CHAINS)))
            rounds += 1
            for choice, rank, count in results:
                tried += count
                if rank < best_rank - 1e-4:
                    last_gain = rounds
                if rank < best_rank:
                    best, best_rank = choice, rank
            elapsed = time.monotonic() - began
            stalled = rounds >= 2 * last_gain + least_rounds
            if elapsed * (rounds + 1) / rounds > budget_seconds or (early_stop and stalled):
                return SearchResult(best, tried, elapsed)
