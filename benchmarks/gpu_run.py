"""`benchmarks.gpu`'s real run: profile, search and GRPO iterations, against the plan's estimates."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import planned_run
from benchmarks.gpu_speed import model_config
from benchmarks.turns import our_run
from real_hpc.core.files import read_json, read_lines

REWARD = (
    "def odd(completion_ids): return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]"
)
TIMED_ITERATIONS = 2


def _against(name: str, estimated: float, measured: float, unit: str) -> str:
    error = estimated / measured - 1
    return f"{name}: {measured:.3g} {unit}, estimated {estimated:.3g} ({error:+.0%}; target 10%)"


def grpo(small: bool) -> Iterator[str]:
    return _grpo(small, "builtin")


def grpo_vllm(small: bool) -> Iterator[str]:
    return _grpo(small, "vllm")


def _grpo(small: bool, engine: str) -> Iterator[str]:
    """The run is stopped before it saves, since a checkpoint of this size would take minutes."""
    # A parameter has 18 bytes of state, beside activations and the KV cache. There is no reference model,
    # because drawing its random weights would take another half a minute.
    # Both engines get the depth that leaves room for vLLM.
    model = model_config(small, 20, 20 * 2**30)
    layers = model["num_hidden_layers"]
    with tempfile.TemporaryDirectory() as path:
        Path(path, "reward.py").write_text(REWARD)
        overrides = f"""
            plan.adapt=false generation.engine={engine}
            algorithm=grpo algorithm.kl_coef=0 model@actor={"tiny" if small else "llama3_8b"} actor.path=null
            actor.config.num_hidden_layers={layers} reward.function={path}/reward.py:odd data=synthetic
            algorithm.skip_zero_advantages=false
            batch_size=4 algorithm.group_size=8 algorithm.minibatches=1 context_length={32 if small else 4096}
            iterations=100 checkpoint.every=0 logging.samples=0 logging.tensorboard=false plan.seconds=2
            cluster.device=cuda cluster.devices_per_node=1 dtype=bfloat16 profile.cache_dir={path}/profiles"""
        if small:
            overrides += f" +actor.config.head_dim={model['head_dim']}"
        experiment = planned_run(Path(path, "run"), overrides.split())
        folder = experiment.folder
        config = experiment.config
        yield f"{layers} layers, {config.batch_size} prompts x 8 responses, context {config.context_length:,}"
        with our_run(folder) as run:
            seconds = statistics.mean(run.step() for _ in range(TIMED_ITERATIONS))
        estimate = read_json(folder.plan)["estimate"]
        timeline = list(read_lines(folder.timeline))[1:]
    calls = [step for line in timeline for step in line["steps"] if step["kind"] == "call"]
    yield _against("an iteration", estimate["iteration_seconds"], seconds, "s")
    for name in ("actor_generate", "actor_train"):
        measured = statistics.mean(step["end"] - step["start"] for step in calls if step["call"] == name)
        yield _against(name, estimate["calls"][name]["seconds"], measured, "s")
    if engine == "builtin":  # the measured peak leaves out what vLLM takes only while it is awake
        peak = run.lines[-1]["peak_memory_bytes"]
        yield _against("peak memory", estimate["peak_memory_bytes"] / 2**30, peak / 2**30, "GiB")
    yield f"logprob_gap: {max(line['logprob_gap'] for line in run.lines):.2g} at most"
    assert not any(line["skipped_updates"] for line in run.lines), "an update was not finite"
