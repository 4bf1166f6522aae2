"""Times our own modules on one device, at one rank's share of a model. No full model is built."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.attention import Segment, packed_attention
from real_hpc.backend.decode_attention import reads_padded_rows
from real_hpc.backend.delta_rule import DeltaRule
from real_hpc.backend.device import step_runner
from real_hpc.backend.linear import packed_weights
from real_hpc.backend.megatron import megatron_scope
from real_hpc.backend.traits import TRAITS
from real_hpc.core.limits import DELTA_CHUNK_TOKENS
from real_hpc.generation.builtin.kv_cache import KVCache
from real_hpc.generation.builtin.runner import Runner
from real_hpc.generation.builtin.scheduler import Scheduler
from real_hpc.generation.builtin.work import Decode
from real_hpc.generation.interface import Request
from real_hpc.generation.sampling import Sampling
from real_hpc.models.blocks.delta_net import DeltaNet
from real_hpc.models.blocks.experts import Experts
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.experts import ExpertsModule
from real_hpc.models.layers import Attend
from real_hpc.models.spec import ModelShape
from real_hpc.models.stage import Stage
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.layout import ONE_RANK
from real_hpc.parallel.placement import count_elements
from real_hpc.planning.estimate.profile import Curves
from real_hpc.planning.profiling.cache import Unit, shape_to_time
from real_hpc.planning.profiling.points import difference
from real_hpc.planning.profiling.timing import Operation, Timer
from real_hpc.rewards.classifier import Classifier

MOST_TOKENS = 2**13
MOST_TIMED_ROWS = 2**9
MOST_BURSTS = 512
"""More than the number of times that a timer runs any operation."""
# One layer's weights would stay in a CPU's cache between repeats, and a real model's weights do not.
UNCACHED_BYTES = 2**26


def _without_attention(_: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A stand-in for a mixer's core takes little time, and gives each input a gradient."""
    return q + (k + v)[:, :1]


def _without_delta_rule(
    _: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, filters: object
) -> Tensor:
    return v + (q + k)[:, :1, :1] + (log_decay.to(v.dtype) + beta)[:, :, None]


def _randomise(module: torch.nn.Module) -> None:
    """Draws the weights, and gives the trained ones the float32 totals that the optimizer would."""
    parameter: Any
    for parameter in module.parameters():
        parameter.data.normal_(std=0.02)
        if parameter.requires_grad:
            parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)


class ComputeProfiler:
    def __init__(
        self, timer: Timer, group: dist.ProcessGroup, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._group = group
        self._device = device
        self._dtype = dtype
        self._timer = timer
        self._paging = TRAITS[device.type].paging

    def measure(self, unit: Unit) -> Curves:
        if unit["kind"] == "classifier":
            return self._classifier(unit)
        if unit["kind"] == "experts":
            return self._experts(Experts.from_profile_key(unit["shape"]), unit["shape"]["trained"])
        shape = dataclasses.replace(shape_to_time(unit), max_positions=MOST_TOKENS)
        with megatron_scope(self._device):
            methods = {"layers": self._layers, "ends": self._ends}
            methods |= {"attention": self._attention, "delta_rule": self._delta_rule}
            return methods[unit["kind"]](shape)

    def _stage(self, shape: ModelShape, layers: Sequence[LayerSpec]) -> Stage:
        shape = dataclasses.replace(shape, layers=tuple(layers))
        stage = Stage(shape, ProcessGroups.of_one_rank(self._group), self._device, self._dtype)
        _randomise(stage)
        return stage

    def _random(self, *size: int) -> Tensor:
        return torch.randn(size, device=self._device, dtype=self._dtype, requires_grad=True)

    def _ids(self, count: int, below: int) -> Tensor:
        return torch.arange(count, device=self._device) % below

    def _passes(
        self, name: str, setup: Callable[[int], Callable[[], Tensor]], smallest: int = 8, **options: Any
    ) -> Curves:
        def with_backward(size: int) -> Operation:
            forward = setup(size)

            def run() -> None:
                output = forward()
                output.backward(output.detach())

            return run

        with torch.no_grad():
            forward = self._timer.curve(setup, smallest, MOST_TOKENS, **options)
        total = self._timer.curve(with_backward, smallest, MOST_TOKENS, **options)
        return {f"{name}_forward": forward, f"{name}_backward": difference(total, forward)}

    def _decode_step(
        self, stage: Stage, rows: int, length: int, step: Callable[[Attend], Tensor]
    ) -> Operation:
        """Run `step` as the built-in engine would, over rows that have each cached `length` tokens."""
        pages = self._paging.pages_for(length)
        cache = KVCache(stage, rows * pages, self._paging.page_tokens)
        table = torch.arange(rows * pages, dtype=torch.int32, device=self._device).view(rows, pages)
        run = step_runner(self._device, self._group, rows)
        positions = self._ids(rows, 1) + length - 1
        attend = cache.decode(table, positions)
        return lambda: run(lambda _: step(attend), positions)

    def _layers(self, shape: ModelShape) -> Curves:
        [layer] = shape.layers
        depth = min(4, -(-UNCACHED_BYTES // (count_elements(layer.parameters()) * self._dtype.itemsize)))
        stage = self._stage(shape, [layer] * depth)

        def packed(tokens: int) -> Callable[[], Tensor]:
            x = self._random(tokens, shape.hidden)
            positions = self._ids(tokens, MOST_TOKENS)
            return lambda: stage(
                x, positions, _without_delta_rule if shape.is_recurrent else _without_attention
            )

        def decode(rows: int) -> Operation:
            x = self._random(rows, shape.hidden)
            positions = self._ids(rows, 1)
            return self._decode_step(stage, rows, 1, lambda attend: stage(x, positions, attend))

        curves = self._passes("layer", packed, share=lambda _: 1 / depth)
        if shape.is_recurrent:
            return curves
        with torch.no_grad(), packed_weights(stage.matrices()):
            curves["layer_decode"] = self._timer.curve(decode, 1, MOST_TIMED_ROWS, share=lambda _: 1 / depth)
        return curves

    def _experts(self, experts: Experts, are_trained: bool) -> Curves:
        """Random weights route evenly, so the estimate adds the skew."""
        groups = ProcessGroups.of_one_rank(self._group)
        with torch.device("meta"):
            module = ExpertsModule(experts, 0, groups, norm=torch.nn.Identity(), shared=None)
        module.to(self._dtype).to_empty(device=self._device).requires_grad_(are_trained)
        if module.router.bias is not None:
            module.router.bias.requires_grad_(False)
        _randomise(module)

        def packed(tokens: int) -> Callable[[], Tensor]:
            return functools.partial(module, self._random(tokens, experts.hidden), None)

        def decode(rows: int) -> Operation:
            run = step_runner(self._device, self._group, rows)
            return functools.partial(run, lambda x: module(x, None), self._random(rows, experts.hidden))

        curves = self._passes("experts", packed)
        with torch.no_grad():
            return curves | {"experts_decode": self._timer.curve(decode, 1, MOST_TIMED_ROWS)}

    def _attention(self, shape: ModelShape) -> Curves:
        [layer] = shape.layers
        mixer = layer.attention

        def sequences(length: int) -> int:
            return max(1, 512 // length)

        def qkv(tokens: int) -> list[Tensor]:
            return [
                self._random(tokens, heads, mixer.head_dim)
                for heads in (mixer.heads, mixer.kv_heads, mixer.kv_heads)
            ]

        def packed(length: int) -> Callable[[], Tensor]:
            segments = [Segment(range(n * length, (n + 1) * length)) for n in range(sequences(length))]
            q, k, v = qkv(len(segments) * length)
            attend = packed_attention(segments, mixer.head_dim, self._device, self._dtype)
            return functools.partial(attend, q, k, v, None)

        # Only the cache of these layers is used, so their weights are kept small.
        narrow = LayerSpec.from_profile_key(layer.profile_key(ONE_RANK) | {"hidden": mixer.heads, "ffn": 1})
        depth = 4
        stage = self._stage(shape, [narrow] * depth)

        def decode(cached: int) -> Operation:
            # On a GPU, a short row would be all padding.
            length = min(cached, max(self._paging.page_tokens, min(cached // 16, 1024)))
            inputs = qkv(cached // length)
            return self._decode_step(
                stage, cached // length, length, lambda attend: [attend(n, *inputs) for n in range(depth)][-1]
            )

        curves = self._passes("attention", packed, 16, share=lambda length: 1 / sequences(length), power=2)
        most = 8 * UNCACHED_BYTES // (depth * mixer.cache_width(ONE_RANK) * self._dtype.itemsize)
        with torch.no_grad():
            cached = self._timer.curve(decode, 16, min(most, 2**17), share=lambda _: 1 / depth)
        # A layer's own decode time already includes the attention's fixed cost.
        seconds = [value - 0.9 * cached.seconds[0] for value in cached.seconds]
        padded = reads_padded_rows(self._device, mixer.head_dim, self._dtype)
        name = "attention_decode_padded" if padded else "attention_decode"
        return curves | {name: dataclasses.replace(cached, seconds=seconds)}

    def _delta_rule(self, shape: ModelShape) -> Curves:
        """A micro-batch pays the kernels' fixed cost once, so short sequences are timed many at once."""
        [layer] = shape.layers
        mixer = layer.mixer
        assert isinstance(mixer, DeltaNet)
        sizes = [(mixer.key_heads, mixer.key_dim)] * 2 + [(mixer.value_heads, mixer.value_dim)]
        filters = tuple(self._random(*size, mixer.taps) for size in sizes)

        def sequences(length: int) -> int:
            return max(1, self._paging.prefill_tokens // length)

        def packed(length: int) -> Callable[[], Tensor]:
            segments = [Segment(range(n * length, (n + 1) * length)) for n in range(sequences(length))]
            tokens = len(segments) * length
            q, k, v = (self._random(tokens, *size) for size in sizes)
            beta = self._random(tokens, mixer.value_heads).detach().sigmoid()
            gates = (-beta.float()).requires_grad_(), beta.requires_grad_()
            rule = DeltaRule(segments, self._device, self._dtype)
            return functools.partial(rule, q, k, v, *gates, filters=filters)

        return self._passes(
            "attention", packed, DELTA_CHUNK_TOKENS, share=lambda length: 1 / sequences(length)
        )

    def _ends(self, shape: ModelShape) -> Curves:
        stage = self._stage(dataclasses.replace(shape, tied=shape.head == "lm"), [])

        def embed(tokens: int) -> Callable[[], Tensor]:
            return functools.partial(
                stage.embed, self._ids(tokens, shape.vocab), self._ids(tokens, MOST_TOKENS)
            )

        def head(rows: int) -> Callable[[], Tensor]:
            x = self._random(rows, shape.hidden)
            targets = self._ids(rows, shape.vocab)
            reads = self._ids(rows, rows)
            return lambda: stage.read_out(x, reads, targets, 1.0)[0]

        def decode(rows: int) -> Operation:
            """Run a whole burst of steps, so that the time includes the scheduling between bursts."""
            paging = self._paging
            settings = Sampling(max_new_tokens=MOST_BURSTS * paging.burst_steps)
            row_pages = paging.pages_for(settings.max_new_tokens)
            scheduler = Scheduler(settings, paging, rows * row_pages)
            for number in range(rows):
                scheduler.add(number, Request((0,), number))
            runner = Runner(stage, settings, paging, rows * row_pages, row_pages, rows)

            def run_burst() -> None:
                [work] = scheduler.schedule(0)
                assert isinstance(work, Decode)
                burst = runner.start(work)
                while not burst.complete:
                    burst.advance(runner.decode(burst, None))
                scheduler.record(0, *burst.result())

            return run_burst

        curves = self._passes("embed", embed, 64) | self._passes("head", head)
        if shape.head == "lm":
            with torch.no_grad(), packed_weights(stage.matrices()):
                steps = self._paging.burst_steps
                curves["head_decode"] = self._timer.curve(
                    decode, 1, MOST_TIMED_ROWS, share=lambda _: 1 / steps
                )
        return curves

    def _classifier(self, unit: Unit) -> Curves:
        classifier = Classifier(unit["folder"], None, self._device, self._dtype)
        # Models that read their score at an end token need one in every sequence.
        end = getattr(classifier.model.config, "eos_token_id", None)
        sequence = [5] * (min(32, unit["max_tokens"]) - 1) + [end if isinstance(end, int) else 5]
        curve = self._timer.curve(
            lambda tokens: lambda: classifier.score([sequence] * (tokens // len(sequence))), 32, MOST_TOKENS
        )
        return {"classify": curve}
