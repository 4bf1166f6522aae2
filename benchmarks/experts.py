"""Models with experts, simulated on H100s: two published training steps, and the search against two peers.

python -m benchmarks.experts

No constant is fitted to any of these runs. Their sources are:
- NVIDIA-NeMo/Megatron-Bridge: docs/training/communication-overlap.md at 067f987df. Its recipe forces the
  routers to balance (scripts/performance/configs/qwen/qwen3_llm_pretrain.py at 032f7883e), so it is priced
  with plan.expert_skew=0, and again with our default.
- PrimeIntellect-ai/prime-rl: benchmarks/baselines/ at 559b44772. That run has FlashAttention 3, and we price
  our own, slower kernel.
- NVIDIA-NeMo/RL: docs/about/performance-summary.md at 7ea279abf. Its layouts and the search's both get vLLM,
  and their best micro-batches, caches, recomputation and offload. Only the ratio of the two means anything.
"""

import math
from typing import Any, NamedTuple

from benchmarks.common import known, planned_experiment, print_table
from benchmarks.long_jobs import UPDATE_STEPS
from real_hpc.launchers.plan_only import profile_to_plan_with
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.simulator import simulate
from real_hpc.planning.plans.document import Estimate
from real_hpc.planning.plans.plan import Plan
from real_hpc.planning.search.baselines import best_on_layouts
from real_hpc.planning.search.planner import fixed_plan, make_plan
from real_hpc.planning.search.space import layout_space
from real_hpc.report.tables import GIB, describe_layout

SFT = "algorithm=sft model@actor=qwen3_30b_a3b cluster=dgx_h100 plan=symmetric max_prompt_length=1"
ALL_TO_ALL = f"{SFT} cluster.nodes=2 plan.ep=16 batch_size=1024 context_length=4096 plan.micro_batches=64"
FSDP = f"{SFT} plan.zero3=true plan.recompute=true lora.rank=16 batch_size=16 context_length=65536"
# Each has a name, its settings and its published seconds.
STEPS = [
    ("Megatron-Bridge, ep=16, even routing", f"{ALL_TO_ALL} plan.expert_skew=0", 41.25),
    ("The same step, with the assumed skew", ALL_TO_ALL, None),
    ("prime-rl, LoRA with FSDP", f"{FSDP} plan.micro_batches=2", 44.86),
]


class PeerJob(NamedTuple):
    """A GRPO step of NeMo-RL, with groups of 32, minibatches of 512 responses, and a reference model."""

    model: str
    prompts: int
    mean_response: int
    context: int
    generation: Layout
    training: Layout
    seconds: float


JOBS = [
    PeerJob("qwen3_30b_a3b", 64, 3203, 4096, Layout(dp=16, tp=2, ep=2), Layout(dp=32, ep=8), 192),
    PeerJob(
        "qwen3_235b_a22b",
        16,
        5698,
        8192,
        Layout(dp=8, tp=16, ep=16),
        Layout(dp=4, tp=2, pp=8, cp=2, ep=16),
        395,
    ),
]
PROMPT = 120


def published_step(settings: str) -> Estimate:
    experiment = planned_experiment(*settings.split())
    plan = fixed_plan(experiment.config.plan, experiment.workload)
    return simulate(experiment.workload, profile_to_plan_with(experiment), plan)


def _row(label: str, plan: Plan, estimate: Estimate) -> list[Any]:
    seconds = known(estimate.iteration_seconds)
    updating = sum(step.end - step.start for step in known(estimate.timeline) if step.kind in UPDATE_STEPS)
    cells: list[Any] = [label]
    for name in ("actor_generate", "actor_train"):
        cells += [describe_layout(plan[name].layout), estimate.calls[name].seconds]
    return [*cells, seconds, f"{updating / seconds:.1%}"]


def against_peer(job: PeerJob) -> list[list[Any]]:
    gpus = job.training.size
    settings = f"""
        algorithm=grpo algorithm.group_size=32 algorithm.minibatches={max(1, job.prompts // 16)}
        model@actor={job.model} batch_size={job.prompts} reward.function=gsm8k
        cluster=dgx_h100 cluster.nodes={gpus // 8}
        context_length={job.context} max_prompt_length={PROMPT} lengths.mean_response={job.mean_response}
        generation.max_new_tokens={job.context - PROMPT} generation.engine=vllm plan.seconds=5"""
    experiment = planned_experiment(*settings.split())
    workload = experiment.workload
    profile = profile_to_plan_with(experiment)
    limit_bytes = known(experiment.memory_limit_bytes())
    searched = make_plan(experiment.config.plan, workload, profile, limit_bytes)
    layouts = dict.fromkeys(workload.graph.calls, job.training)
    layouts |= {"actor_generate": job.generation, "reward_infer": Layout(dp=gpus)}
    space = layout_space(workload, profile, limit_bytes, layouts)
    # NeMo-RL streams its updates into vLLM, where we hold a second copy of the weights meanwhile.
    space.options.weight_bytes[space.options.uses_vllm] = 0
    plan, seconds = best_on_layouts(space, layouts)
    assert math.isfinite(seconds), "the peer's layouts do not fit"
    theirs = simulate(workload, profile, plan)
    label = f"NeMo-RL's, which its authors measured at {job.seconds} s"
    gain = known(theirs.iteration_seconds) / known(searched.estimate.iteration_seconds)
    return [
        [*_row(f"{job.model} on {gpus} GPUs: {label}", plan, theirs), ""],
        [*_row("The search's", searched.plan, searched.estimate), f"{gain:.2f}x"],
    ]


def main() -> None:
    rows = []
    for label, settings, published in STEPS:
        estimate = published_step(settings)
        seconds = known(estimate.iteration_seconds)
        error = f"{seconds / published - 1:+.0%}" if published else ""
        rows.append([label, published or "", seconds, error, estimate.peak_memory_bytes / GIB])
    print_table(["training step", "published, s", "simulated, s", "difference", "GiB"], rows)
    header = ["layouts", "generation", "s", "training", "s", "iteration, s", "weight updates", "gain"]
    print_table(header, [row for job in JOBS for row in against_peer(job)])


if __name__ == "__main__":
    main()
