"""`benchmarks.gpu`'s decode and training speeds: against the card's limits, and beside Transformers."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, cast

import torch
import transformers
import yaml

from benchmarks.common import known
from benchmarks.gpu_numerics import one_gpu, vllm_placement
from real_hpc.backend.device import check_fp8_runs_on, release_cached_memory
from real_hpc.core.config import OptimizerConfig
from real_hpc.core.errors import UserError
from real_hpc.generation.builtin.engine import BuiltinEngine
from real_hpc.generation.interface import Capacity, Engine, Request, run_requests
from real_hpc.generation.sampling import Sampling
from real_hpc.generation.vllm.engine import NO_SPEEDUPS, Speedups, VllmEngine
from real_hpc.models.families import shape_from_config
from real_hpc.models.stage import Stage
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.layout import ONE_RANK
from real_hpc.parallel.placement import count_elements
from real_hpc.planning.plans.batching import Batching
from real_hpc.training.optimizer import ShardedAdam
from real_hpc.training.pipeline import Pipeline
from real_hpc.training.rows import Rows
from real_hpc.training.training import Minibatch, update

# Dense bfloat16 FLOP/s and bytes per second from NVIDIA's data sheets, by a part of the card's name.
DATA_SHEETS = {
    "H100 80GB HBM3": (989e12, 3.35e12),
    "H200": (989e12, 4.8e12),
    "A100-SXM4-80GB": (312e12, 2.039e12),
}
PRESETS = Path(__file__).parent.parent / "conf/model"
SMALL_HEAD_SIZE = 32
"""vLLM's kernels take no smaller heads."""


def model_config(small: bool, parameter_bytes: float, spare_bytes: float) -> dict[str, Any]:
    """Llama 3 8B with as many of its layers as fit beside `spare_bytes`."""
    config = yaml.safe_load((PRESETS / ("tiny.yaml" if small else "llama3_8b.yaml")).read_text())["config"]
    if small:
        config["head_dim"] = SMALL_HEAD_SIZE
    shape = shape_from_config(config, "lm")
    room = 0.9 * torch.cuda.mem_get_info()[1] - spare_bytes
    [layer] = shape.distinct_layers
    layers = (room / parameter_bytes - 2 * shape.vocab * shape.hidden) // count_elements(layer.parameters())
    if layers < 1:
        raise MemoryError("this GPU is too small for one layer of an 8B model and its vocabulary")
    return config | {"num_hidden_layers": int(min(shape.depth, layers))}


def seconds_of(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def card_limits(small: bool) -> tuple[float, float, str]:
    """FLOP/s, bytes per second, and where they come from."""
    for name, limits in DATA_SHEETS.items():
        if name in torch.cuda.get_device_name() and "NVL" not in torch.cuda.get_device_name():
            return *limits, "its data sheet"
    x = torch.randn((256, 256) if small else (16384, 16384), device="cuda", dtype=torch.bfloat16)
    product = min(seconds_of(lambda: x @ x) for _ in range(5))
    copy = min(seconds_of(x.clone) for _ in range(5))
    return 2 * len(x) ** 3 / product, 2 * x.nbytes / copy, "a large matmul and copy, for want of a data sheet"


def _stage(config: dict[str, Any], groups: ProcessGroups, device: torch.device) -> Stage:
    return Stage(shape_from_config(config, "lm"), groups, device, torch.bfloat16)


def _randomise(stage: Stage) -> None:
    """Draws weights on the device, which is fast. With zeros a GPU draws less power and seems faster."""
    for parameter in stage.parameters():
        parameter.data.normal_(mean=float(parameter.dim() == 1), std=0.02)


def _peer(config: dict[str, Any], device: torch.device) -> Any:
    gc.collect()
    torch.cuda.empty_cache()
    with device:
        settings = transformers.AutoConfig.for_model(**config)
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)


def _step_seconds(generate: Callable[[int], object], steps: int) -> float:
    """The difference between a long and a short generation leaves out the prefill and the capture."""
    generate(2)
    return (seconds_of(lambda: generate(8 + steps)) - seconds_of(lambda: generate(8))) / steps


def _uneven_prompts(ids: torch.Tensor, vocab: int) -> list[list[int]]:
    """Prompts with as many tokens in total as `ids`, and with lengths as uneven as a long job's."""
    rows, length = ids.shape
    weights = torch.linspace(1.8, -1.8, rows).mul(0.9).exp()
    return [torch.randint(vocab, (int(n),)).tolist() for n in weights / weights.mean() * length]


def _engine_step_seconds(engine: Engine, prompts: list[list[int]], steps: int) -> float:
    requests = [Request(tuple(prompt), key) for key, prompt in enumerate(prompts)]
    return _step_seconds(lambda count: run_requests(engine, requests, Sampling(count)), steps)


def _vllm_variants(device: torch.device) -> dict[str, Speedups]:
    """FP8 is compared with the same limit as bfloat16, so it may be under it."""
    variants = {"vLLM": NO_SPEEDUPS}
    with suppress(UserError):
        check_fp8_runs_on(device)
        variants["vLLM in FP8"] = Speedups(quantization="fp8", cache_dtype="fp8")
    return variants


def decode(small: bool) -> Iterator[str]:
    groups, device = one_gpu()
    vllm = vllm_placement(device)
    rows = 4 if small else 32
    length = 24 if small else 1792
    steps = 32 if small else 192
    _, bandwidth, source = card_limits(small)
    # The GPU holds the weights and a cache of two thirds their size. vLLM has its own copy of the weights.
    config = model_config(small, 5.3, 12 * 2**30) if vllm else model_config(small, 3.3, 6 * 2**30)
    stage = _stage(config, groups, device)
    _randomise(stage)
    shape = stage.shape
    ids = torch.randint(shape.vocab, (rows, length))
    uneven = _uneven_prompts(ids, shape.vocab)
    capacity = Capacity(rows * (length + 2 * steps + 512), rows, len(uneven[0]) + 8 + steps)
    cached = rows * (length + 8 + steps / 2) * shape.cache_width(ONE_RANK) * 2
    limit = (sum(weight.nbytes for weight in stage.matrices()) + cached) / bandwidth
    yield (
        f"{shape.depth} layers, {rows} rows of {length:,} tokens, and then of {len(uneven[-1]):,} to "
        f"{len(uneven[0]):,}. The bandwidth limit is from {source}, and the target is 1.3x"
    )

    def describe(name: str, even_seconds: float, engine: Engine) -> str:
        spread = _engine_step_seconds(engine, uneven, steps)
        return (
            f"{name}: {even_seconds * 1e3:.2f} ms per step, {even_seconds / limit:.2f}x the bandwidth limit, "
            f"and {spread / limit:.2f}x with uneven rows"
        )

    engine: Engine = BuiltinEngine(stage, groups, Capacity(capacity.cache_tokens))
    ours = _engine_step_seconds(engine, ids.tolist(), steps)
    yield describe("The built-in engine", ours, engine)
    for name, speedups in _vllm_variants(device).items() if vllm else []:
        release_cached_memory(device)
        with closing(
            VllmEngine(shape, groups, device, stage.dtype, capacity, known(vllm), speedups)
        ) as engine:
            engine.sleep()
            began = time.perf_counter()
            engine.update_weights(stage)
            update_seconds = time.perf_counter() - began
            seconds = _engine_step_seconds(engine, ids.tolist(), steps)
            yield f"{describe(name, seconds, engine)}. It took its weights in {update_seconds:.2f} s"
    engine = stage = cast(Any, None)  # to free their memory
    model = _peer(config, device)
    ids = ids.to(device)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": True, "top_k": 0, "pad_token_id": 0}
    peer = _step_seconds(
        lambda count: model.generate(ids, min_new_tokens=count, max_new_tokens=count, **options), steps
    )
    yield f"Transformers' generate: {peer * 1e3:.2f} ms per step, {peer / ours:.2f}x the built-in engine's"


def _our_update(
    config: dict[str, Any], ids: torch.Tensor, groups: ProcessGroups, device: torch.device
) -> float:
    pipeline = Pipeline(_stage(config, groups, device), groups, 1.0)
    optimizer = ShardedAdam(pipeline, OptimizerConfig())
    _randomise(pipeline.stage)
    for piece in optimizer.pieces:
        piece.tensors["weight"].copy_(piece.slice.tensor.flatten())
    batch = Minibatch(
        Rows.of_groups(ids[:, :1], ids[:, None, 1:]), torch.tensor(ids[:, 1:].numel(), device=device)
    )

    def step() -> None:
        metrics = update(
            pipeline, optimizer, batch, lambda x, _: {"loss": -x.sum()}, 1e-6, Batching(len(ids)), False
        )
        assert not metrics["skipped_updates"]

    return min(seconds_of(step) for _ in range(3))


def training(small: bool) -> Iterator[str]:
    groups, device = one_gpu()
    length = 64 if small else 8192
    sequences = 2 if small else 8
    peak, _, source = card_limits(small)
    # A parameter takes 18 bytes of state, and about 4 more for a sequence's activations.
    config = model_config(small, 22, 0)
    shape = shape_from_config(config, "lm")
    ids = torch.randint(config["vocab_size"], (sequences, length + 1))
    [layer] = shape.distinct_layers
    weights = shape.depth * count_elements(layer.parameters()) + shape.vocab * shape.hidden
    flops = sequences * 6 * length * (weights + shape.depth * length * layer.attention.query_width(ONE_RANK))
    ours = _our_update(config, ids, groups, device)
    yield (
        f"{shape.depth} layers, an update from {sequences} x {length:,} tokens: {flops / ours / 1e12:.3g} "
        f"TFLOP/s, {flops / ours / peak:.0%} of the peak (target 40%). The peak is from {source}"
    )
    model = _peer(config, device)
    ids = ids[:, :length].to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step() -> None:
        for sequence in ids.split(1):
            model(sequence, labels=sequence, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    peer = min(seconds_of(step) for _ in range(3))
    yield (
        f"Transformers, with gradients and Adam in bfloat16: {flops / peer / 1e12:.3g} TFLOP/s, "
        f"{peer / ours:.2f}x our time"
    )
