"""Times vLLM itself, on one rank's share of a model with random weights, at two depths."""

import dataclasses
import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import torch

from real_hpc.backend.device import DTYPES, device_memory_bytes, release_cached_memory
from real_hpc.backend.traits import TRAITS
from real_hpc.core.limits import MOST_ROWS
from real_hpc.generation.interface import Capacity, Request, run_requests
from real_hpc.generation.sampling import Sampling
from real_hpc.generation.vllm.engine import Placement, VllmEngine
from real_hpc.models.spec import ModelShape
from real_hpc.models.stage import Stage
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.layout import ONE_RANK
from real_hpc.parallel.placement import count_elements
from real_hpc.planning.estimate.profile import Curve, Curves
from real_hpc.planning.plans.vllm_pages import vllm_pages
from real_hpc.planning.profiling.cache import Unit, shape_to_time
from real_hpc.planning.profiling.points import physical_curve

MEMORY_SHARE = 0.25
"""Our weights, vLLM's weights and vLLM's cache may each take this share of a device."""
REPEATS = 3
SLOW_SECONDS = 0.25
"""A curve ends at the first size that takes longer."""
LONG_ROWS = 32
PREFILL_PROMPT = 32


class _Times(NamedTuple):
    decode: dict[int, float]
    """A decode step's seconds for each number of rows."""
    prefill: dict[int, float]
    """A prefill's seconds for each number of tokens."""
    cached_token: float
    """What each cached token adds to a decode step."""
    update: float
    sleep: float


def _fastest(work: Callable[[], object]) -> float:
    timings = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        timings.append(time.perf_counter() - start)
    return min(timings)


def _by_size(seconds: Callable[[int], float], smallest: int, largest: int) -> dict[int, float]:
    times: dict[int, float] = {}
    size = smallest
    while size <= largest and (len(times) < 2 or max(times.values()) < SLOW_SECONDS):
        times[size] = seconds(size)
        size *= 4
    return times


class _EngineTimer:
    """Starts vLLM with a model of one depth, and times it."""

    def __init__(
        self, shape: ModelShape, unit: Unit, groups: ProcessGroups, device: torch.device, room: float
    ) -> None:
        self._shape = shape
        self._groups = groups
        self._device = device
        self._dtype = DTYPES[unit["context"]["dtype"]]
        self._paging = TRAITS[device.type].vllm_paging
        self._settings = Sampling(max_new_tokens=(REPEATS + 4) * self._paging.burst_steps)
        token_bytes = shape.cache_width(ONE_RANK) * self._dtype.itemsize
        pages = vllm_pages(shape, ONE_RANK, self._paging, self._dtype.itemsize, self._dtype.itemsize)
        wanted_tokens = 16 * self._paging.prefill_tokens + MOST_ROWS * pages.state_tokens
        self._cache_tokens = int(min(room / token_bytes, wanted_tokens))
        # Rows that the cache cannot hold would wait, and a step would seem to serve them for free.
        row_pages = -(-(1 + self._settings.max_new_tokens) // pages.page_tokens)
        row_tokens = row_pages * pages.page_tokens + pages.state_tokens
        self._most_rows = min(MOST_ROWS, self._cache_tokens // row_tokens)
        self._long_rows = min(LONG_ROWS, self._most_rows // 2)
        self._long_prompt = min(self._paging.prefill_tokens // 8, self._cache_tokens // self._long_rows // 2)
        longest = max(self._long_prompt, PREFILL_PROMPT) + self._settings.max_new_tokens
        placement = Placement(unit["python"] or sys.executable)
        capacity = Capacity(self._cache_tokens, MOST_ROWS, longest)
        self._engine = VllmEngine(shape, groups, device, self._dtype, capacity, placement)
        self._generator = torch.Generator().manual_seed(0)

    def close(self) -> None:
        self._engine.close()

    def measure(self) -> _Times:
        update, sleep = self._update_seconds()
        decode = _by_size(self._step_seconds, 1, self._most_rows)
        short = self._step_seconds(self._long_rows)
        long = self._step_seconds(self._long_rows, self._long_prompt)
        prefill = _by_size(self._prefill_seconds, PREFILL_PROMPT, self._paging.prefill_tokens)
        cached_token = max(long - short, short / 100) / (self._long_rows * self._long_prompt)
        return _Times(decode, prefill, cached_token, update, sleep)

    def _update_seconds(self) -> tuple[float, float]:
        stage = Stage(self._shape, self._groups, self._device, self._dtype)
        for parameter in stage.parameters():
            parameter.data.normal_(mean=float(parameter.dim() == 1), std=0.02)
        self._engine.update_weights(stage)
        update = _fastest(lambda: self._engine.update_weights(stage))
        start = time.perf_counter()
        self._engine.sleep()
        sleep = time.perf_counter() - start
        self._engine.update_weights(stage)
        return update, sleep

    def _requests(self, count: int, length: int) -> list[Request]:
        """Random prompts, which the prefix cache cannot serve."""
        prompts = torch.randint(self._shape.vocab, (count, length), generator=self._generator).tolist()
        return [Request(tuple(prompt), key) for key, prompt in enumerate(prompts)]

    def _step_seconds(self, rows: int, length: int = 1) -> float:
        requests = self._requests(rows, length)
        run_requests(self._engine, requests, Sampling(1))  # so that the timed requests find them cached
        for number, request in enumerate(requests):
            self._engine.submit(number, request, self._settings)
        self._engine.step()
        self._engine.step()
        seconds = _fastest(self._engine.step) / self._paging.burst_steps
        for number in range(rows):
            self._engine.abort(number)
        return seconds

    def _prefill_seconds(self, tokens: int) -> float:
        count = tokens // PREFILL_PROMPT
        return _fastest(
            lambda: run_requests(self._engine, self._requests(count, PREFILL_PROMPT), Sampling(1))
        )


def measure_vllm(
    unit: Unit, groups: ProcessGroups, device: torch.device, node_size: int, watch: Callable[[str], None]
) -> Curves:
    """The deeper model is the real one where that fits, because the host's work hides behind the device's.

    Both models have whole periods of the layers' pattern, and a layer's time is the mean over a period.
    """
    shape = shape_to_time(unit)
    pattern = shape.layers[: 1 + max(map(shape.layers.index, shape.distinct_layers))]
    size = DTYPES[unit["context"]["dtype"]].itemsize
    room = MEMORY_SHARE * device_memory_bytes(device.type, node_size)
    pattern_bytes = size * sum(count_elements(layer.parameters()) for layer in pattern)
    periods = max(2, min(shape.depth // len(pattern), int(room / pattern_bytes)))
    shapes = [dataclasses.replace(shape, layers=pattern * count) for count in (periods // 2, periods)]
    depth = shapes[1].depth
    attending = sum(layer.mixer in shape.attentions for layer in shapes[1].layers)
    times = []
    for each in shapes:
        watch(f"the profiling of vLLM with {each.depth} layers")  # each start may take minutes
        release_cached_memory(device)
        with closing(_EngineTimer(each, unit, groups, device, room)) as timer:
            times.append(timer.measure())
    shallow, deep = times

    def per_layer(less: dict[int, float], more: dict[int, float]) -> dict[int, float]:
        """One layer's seconds. They are clamped, or noise could give the layers none or all of a step."""
        gains = {at: (more[at] - less[at]) / (depth - shapes[0].depth) for at in more if at in less}
        return {
            at: min(max(gain, 0.05 * more[at] / depth), 0.99 * more[at] / depth) for at, gain in gains.items()
        }

    def curve(seconds: dict[int, float]) -> Curve:
        return physical_curve(list(seconds), list(seconds.values()), 1)

    layer = per_layer(shallow.decode, deep.decode)
    sent_bytes = shapes[1].stages(ONE_RANK).trained_elements[0] * size
    return {
        "vllm_layer_decode": curve(layer),
        "vllm_head_decode": curve({rows: deep.decode[rows] - depth * layer[rows] for rows in layer}),
        "vllm_attention_decode": Curve([0, 1], [0, deep.cached_token / attending]),
        "vllm_layer_prefill": curve(per_layer(shallow.prefill, deep.prefill)),
        "vllm_update": Curve([0, sent_bytes], [0, deep.update]),
        "vllm_sleep": Curve([1], [deep.sleep]),
    }
