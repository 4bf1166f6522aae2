"""Runs a small random model through generation and training, to test a device's kernels and engines."""

import dataclasses
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from real_hpc.backend.device import measure_memory
from real_hpc.core.config import OptimizerConfig
from real_hpc.core.errors import EngineDied, UserError
from real_hpc.generation.builtin.engine import BuiltinEngine
from real_hpc.generation.interface import Capacity, Engine, Request, run_requests
from real_hpc.generation.sampling import Sampling, sequence_keys
from real_hpc.generation.vllm.drafters import NGRAM, Drafter, drafter_from_config, eagle_tensors
from real_hpc.generation.vllm.engine import Placement, Speedups, VllmEngine
from real_hpc.generation.vllm.support import VERSION
from real_hpc.models.families import shape_from_config
from real_hpc.models.families.llama import read_decoder
from real_hpc.models.spec import ModelShape
from real_hpc.models.stage import Stage
from real_hpc.models.tensor_names import stored_as
from real_hpc.models.weights import RandomWeights, Reader
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.planning.plans.batching import Batching
from real_hpc.training.optimizer import ShardedAdam
from real_hpc.training.pipeline import Pipeline
from real_hpc.training.rows import Rows
from real_hpc.training.training import Minibatch, measure_loss

_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 512,
    "max_position_embeddings": 1024,
}
SHAPE = read_decoder(_CONFIG, kv_heads=None, max_positions=0, windows=(None, 100))
ENGINE_SHAPE = shape_from_config(_CONFIG)
"""This shape has no sliding window, because vLLM cannot give a window to only one layer."""
# The prompts end before, at and after a GPU page's end.
PROMPT_LENGTHS = (5, 250, 256, 300)
RESPONSES = 3
REPEATS = 4
"""With each response this often, attention copies one micro-batch's prompts, and merges the other's."""
SAMPLING = Sampling(40, stop_tokens=tuple(range(0, SHAPE.vocab, 16)))
CACHE_TOKENS = 2560
"""On a GPU this cache is too small for all responses, so that some of them wait."""
CAPACITY = Capacity(
    CACHE_TOKENS,
    len(PROMPT_LENGTHS) * RESPONSES,
    max(PROMPT_LENGTHS) + SAMPLING.max_new_tokens,
    kept_tokens=CACHE_TOKENS,
)
GAP_LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.25}
"""The largest error allowed in a log-probability. Wrong weights or a stale cache give more than 1."""
FP8_GAP_LIMIT = 0.3
"""The largest mean error allowed with FP8. Emulation gives about 0.1 here, and doubled scales 0.7."""
SHORT_TOKENS = 12


def generate_groups(
    engine: Engine, prompt: Tensor, keys: Tensor, settings: Sampling
) -> tuple[Tensor, Tensor]:
    """Padded ids and log-probabilities for `prompt` [prompts, tokens] and `keys` [prompts, responses]."""
    prompts = [tuple(row[row >= 0].tolist()) for row in prompt.cpu()]
    requests = [Request(ids, key) for ids, group in zip(prompts, keys.tolist()) for key in group]
    response = torch.full((len(requests), settings.max_new_tokens), -1)
    logprobs = torch.zeros(response.shape)
    for row, output in enumerate(run_requests(engine, requests, settings)):
        response[row, : len(output.tokens)] = torch.tensor(output.tokens)
        logprobs[row, : len(output.tokens)] = torch.tensor(output.logprobs)
    size = (*keys.shape, settings.max_new_tokens)
    return response.view(size).to(prompt.device), logprobs.view(size).to(prompt.device)


def _random_weights(seed: int) -> Reader:
    """At the usual scale attention would be nearly uniform, and would hide a wrong key."""
    read = RandomWeights(seed)
    return lambda parameter, span: read(parameter, span) * (4 if parameter.shape[1:] else 1)


class Scored(NamedTuple):
    logprobs: Tensor
    gradient: Tensor
    """The gradient of the mean log-probability, for this rank's parameters."""


class SmallModel:
    def __init__(
        self, groups: ProcessGroups, device: torch.device, dtype: torch.dtype, shape: ModelShape = SHAPE
    ) -> None:
        self.stage = Stage(shape, groups, device, dtype)
        self._pipeline = Pipeline(self.stage, groups, 1.0)
        self._optimizer = ShardedAdam(self._pipeline, OptimizerConfig())
        self.draw_weights(seed=0)
        ids = torch.randint(
            SHAPE.vocab, (len(PROMPT_LENGTHS), 300), generator=torch.Generator().manual_seed(0)
        )
        self._prompt = ids.masked_fill(torch.arange(300) >= torch.tensor(PROMPT_LENGTHS)[:, None], -1)

    def draw_weights(self, seed: int) -> None:
        self.stage.load(_random_weights(seed))

    @property
    def prompts(self) -> list[tuple[int, ...]]:
        return [tuple(row[row >= 0].tolist()) for row in self._prompt]

    def generate(self, engine: Engine | None = None) -> tuple[Tensor, Tensor]:
        engine = engine or BuiltinEngine(self.stage, self._pipeline.groups, Capacity(CACHE_TOKENS))
        keys = sequence_keys("check", range(len(self._prompt)), RESPONSES)
        return generate_groups(engine, self._prompt, keys, SAMPLING)

    def logprobs(self, response: Tensor) -> Tensor:
        return self._pipeline.infer(Rows.of_groups(self._prompt, response), Batching(2)).cpu()

    def score(self, response: Tensor) -> Scored:
        count = (response >= 0).sum((1, 2)).to(self.stage.device)
        rows = Rows.of_groups(self._prompt, response)
        optimizer = self._optimizer
        optimizer.zero_gradients()
        measure_loss(
            self._pipeline,
            Minibatch(rows, count),
            lambda logprobs, _: {"loss": logprobs.sum()},
            Batching(2),
            optimizer,
        )
        gradient = torch.cat([buffer.cpu() for buffer in optimizer.gradient_buffers()])
        return Scored(self.logprobs(response), gradient)


def gaps(sampled_logprobs: Tensor, ours: Scored, exact: Scored) -> tuple[float, float]:
    """The largest error of a log-probability, sampled or scored, and the gradient's relative error."""
    logprob_gap = (torch.stack([sampled_logprobs, ours.logprobs]) - exact.logprobs).abs().max()
    return float(logprob_gap), float((ours.gradient - exact.gradient).norm() / exact.gradient.norm())


def check_bfloat16(groups: ProcessGroups, device: torch.device) -> str:
    """On a GPU this tests paged, packed and merged flash attention, the fused kernels and decode graphs."""
    model = SmallModel(groups, device, torch.bfloat16)
    response, logprobs = (each.repeat(1, REPEATS, 1) for each in model.generate())
    exact = SmallModel(groups, device, torch.float32).score(response)
    logprob_gap, gradient_gap = gaps(logprobs, model.score(response), exact)
    found = (
        f"log-probabilities within {logprob_gap:.2g} of float32's, and gradients within {gradient_gap:.1%}"
    )
    if not math.isfinite(logprob_gap + gradient_gap) or logprob_gap > 0.25 or gradient_gap > 0.1:
        raise UserError(f"bfloat16 is off by more than rounding, with {found}")
    return found


def try_engines(
    groups: ProcessGroups, device: torch.device, dtype: torch.dtype, vllm: Placement | None
) -> Iterator[str]:
    """Takes each engine through a run's life, and compares it with the trainer.

    Yields a line for each engine that works, and raises an error for an engine that does not.
    """
    model = SmallModel(groups, device, dtype, ENGINE_SHAPE)
    with closing(BuiltinEngine(model.stage, groups, CAPACITY)) as engine:
        name = "the built-in engine"
        yield f"{name}: {_try_engine(name, engine, model)}"
    if vllm:
        try:
            yield _try_vllm(model, groups, vllm)
        except (RuntimeError, EngineDied) as error:
            raise UserError(
                f"vLLM does not work here ({error}). On GPUs it needs a C compiler on every node, as gcc "
                "or in $CC. With generation.engine=builtin, runs do without vLLM"
            ) from None


def _try_vllm(model: SmallModel, groups: ProcessGroups, placement: Placement) -> str:
    name = f"vLLM {VERSION}"
    device = model.stage.device
    before = measure_memory(device)
    began = time.perf_counter()
    with closing(VllmEngine(ENGINE_SHAPE, groups, device, model.stage.dtype, CAPACITY, placement)) as engine:
        start_seconds = time.perf_counter() - began
        found = _try_engine(name, engine, model)
        engine.sleep()
        asleep = measure_memory(device)
    line = f"{name}: {found}. It starts in {start_seconds:.0f} s, takes weights from memory, sleeps and wakes"
    if before and asleep:
        kept_bytes = asleep.outside_torch_bytes - before.outside_torch_bytes
        line += f"; asleep it keeps {kept_bytes / 2**30:.1f} GiB"
    return line


def try_speedups(
    groups: ProcessGroups,
    device: torch.device,
    dtype: torch.dtype,
    placement: Placement,
    *,
    drafter: str | None = None,
    draft_tokens: int = 3,
    quantization: str | None = None,
    cache_dtype: str | None = None,
) -> str:
    """Tries vLLM as `try_engines` does, with FP8, or with a drafter of this method that fits our model."""
    named = {"drafter": drafter, "quantization": quantization, "cache_dtype": cache_dtype}
    name = "vLLM with " + " ".join(f"{key}={value}" for key, value in named.items() if value)
    model = SmallModel(groups, device, dtype, ENGINE_SHAPE)
    with tempfile.TemporaryDirectory() as folder:
        made = _make_drafter(drafter, Path(folder)) if drafter else None
        speedups = Speedups(made, draft_tokens, quantization, cache_dtype)
        try:
            with closing(
                VllmEngine(ENGINE_SHAPE, groups, device, dtype, CAPACITY, placement, speedups)
            ) as engine:
                line = f"{name}: {_try_engine(name, engine, model, speedups.uses_fp8)}"
                if drafter == "draft_model" and not speedups.uses_fp8:
                    line += f"; {_try_own_copy(name, engine, model)}"
        except (RuntimeError, EngineDied) as error:
            raise UserError(f"{name} fails here: {error}") from None
    return line


def _make_drafter(method: str, folder: Path) -> Drafter:
    """A draft model is a copy of the last weights that `_try_engine` draws. An EAGLE-3 head is random."""
    if method == NGRAM:
        return Drafter(NGRAM)
    if method == "eagle3":
        config = _CONFIG | {"num_hidden_layers": 1, "draft_vocab_size": ENGINE_SHAPE.vocab}
        config["eagle_aux_hidden_state_layer_ids"] = [1, 2]
        generator = torch.Generator().manual_seed(0)
        sizes = eagle_tensors(config)
        tensors = {name: 0.1 * torch.randn(size, generator=generator) for name, size in sizes.items()}
    else:
        config = _CONFIG
        read = _random_weights(seed=1)
        tensors = {
            stored_as(ENGINE_SHAPE, each).name: read(each, range(each.shape[each.dim]))
            for each in ENGINE_SHAPE.stage_parameters()
        }
    save_file(tensors, folder / "model.safetensors")
    return drafter_from_config(str(folder), config)


def _try_own_copy(name: str, engine: Engine, model: SmallModel) -> str:
    """A drafter that has lost its weights gives right tokens, only slowly. A copy of the model shows it."""
    requests = [Request(prompt, key) for key, prompt in enumerate(model.prompts)]
    outputs = run_requests(engine, requests, Sampling(SHORT_TOKENS, greedy=True))
    accepted = len(outputs) * SHORT_TOKENS / sum(output.checks for output in outputs)
    found = f"a copy of the model drafts {accepted:.1f} greedy tokens per step"
    if accepted < 1.4:
        raise UserError(f"{name} has lost its drafter's weights or cache: {found}")
    return found


def _generate_across_sleep(engine: Engine, model: SmallModel) -> tuple[Tensor, Tensor]:
    """The update brings the same weights, so the kept caches must be as good as new ones.

    The responses go on in the reverse order, and so in other pages. Memory that happens to outlast the sleep
    then cannot make up for a part that was not copied.
    """
    settings = Sampling(SHORT_TOKENS)
    requests = [
        Request(prompt, key, max_tokens=SHORT_TOKENS // 2, keeps_cache=True)
        for key, prompt in enumerate(model.prompts)
    ]
    starts = run_requests(engine, requests, settings)
    engine.sleep()
    engine.update_weights(model.stage)
    requests = [
        dataclasses.replace(request, response=tuple(start.tokens), max_tokens=None, keeps_cache=False)
        for request, start in zip(requests, starts)
    ]
    ends = run_requests(engine, requests[::-1], settings)[::-1]
    halves = list(zip(starts, ends))
    response = torch.tensor([[[*start.tokens, *end.tokens]] for start, end in halves])
    return response, torch.tensor([[[*start.logprobs, *end.logprobs]] for start, end in halves])


def _try_engine(name: str, engine: Engine, model: SmallModel, is_fp8: bool = False) -> str:
    """The second weights get the same prompts, which exposes anything kept from the first weights."""
    limit = FP8_GAP_LIMIT if is_fp8 else GAP_LIMITS[model.stage.dtype]

    def checked_gap(moment: str, response: Tensor, logprobs: Tensor) -> float:
        errors = (logprobs - model.logprobs(response))[response >= 0].abs()
        gap = float(errors.mean() if is_fp8 else errors.max())
        if not gap <= limit:
            raise UserError(
                f"{moment}, {name} gives log-probabilities that are {'on average' if is_fp8 else 'up to'} "
                f"{gap:.2g} from the trainer's, and rounding explains {limit:g} at most"
            )
        return gap

    gaps = []
    for seed, moment in enumerate(("with its first weights", "after a sleep and an update")):
        engine.sleep()
        model.draw_weights(seed)
        engine.update_weights(model.stage)
        began = time.perf_counter()
        response, logprobs = model.generate(engine)
        tokens_per_second = int((response >= 0).sum()) / (time.perf_counter() - began)
        gaps.append(checked_gap(moment, response, logprobs))
    gaps.append(checked_gap("with a cache kept across a sleep", *_generate_across_sleep(engine, model)))
    within = "on average within" if is_fp8 else "within"
    return f"{within} {max(gaps):.2g} of the trainer's log-probabilities, {tokens_per_second:,.0f} tokens/s"
