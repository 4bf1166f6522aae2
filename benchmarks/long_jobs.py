"""Simulated GRPO iterations on H100s with long, uneven responses, beside figures from elsewhere.

python -m benchmarks.long_jobs

The first four jobs are compared with a separate simulation, which has kernels as good as vLLM's and
responses assigned singly. NeMo-RL's steps were measured (NVIDIA-NeMo/RL at 9dbd9adc9,
docs/about/performance-summary.md). Nothing is tuned toward either.

A measured step includes all that a real system does between kernels. Here the host's costs on a GPU are
assumed, and reward functions are free. A model of this kind gives NeMo-RL's own stack 38 s for the Llama job.
"""

from typing import Any

from benchmarks.common import known, planned_experiment, print_table
from real_hpc.experiment import Experiment
from real_hpc.launchers.plan_only import profile_to_plan_with
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.search.planner import make_plan

# Model, GPUs, prompts, responses, mean prompt, mean response, response limit, the source and its seconds.
JOBS = [
    ("qwen2_5_7b", 32, 512, 16, 200, 3000, 16384, "simulated", 169),
    ("qwen3_8b", 64, 256, 16, 200, 6000, 31744, "simulated", 261),
    ("qwen2_5_32b", 128, 512, 16, 200, 4000, 20480, "simulated", 353),
    ("qwen2_5_7b", 64, 128, 16, 200, 2000, 16384, "simulated", 49),
    ("llama3_8b", 16, 64, 32, 120, 1019, 3976, "NeMo-RL", 92.8),
    ("qwen3_32b", 32, 64, 32, 120, 3251, 3976, "NeMo-RL", 376),
]
UPDATE_STEPS = ("reallocate", "update_engine", "sleep_engine")


def job_experiment(job: tuple[Any, ...], *more: str) -> Experiment:
    model, gpus, prompts, responses, prompt, mean, limit, source, _ = job
    # The simulation has no reference model. NeMo-RL has one, and four minibatches.
    recipe = "algorithm.kl_coef=0" if source == "simulated" else "algorithm.minibatches=4"
    overrides = f"""
        algorithm=grpo {recipe} model@actor={model} reward.function=gsm8k cluster=dgx_h100 plan.seconds=2
        cluster.nodes={gpus // 8} batch_size={prompts} algorithm.group_size={responses}
        context_length={prompt + limit} max_prompt_length={prompt} generation.max_new_tokens={limit}
        lengths.mean_response={mean} generation.engine=vllm"""
    return planned_experiment(*overrides.split(), *more)


def planned_job(job: tuple[Any, ...], *more: str) -> PlanDocument:
    experiment = job_experiment(job, *more)
    profile = profile_to_plan_with(experiment)
    limit_bytes = known(experiment.memory_limit_bytes())
    return make_plan(experiment.config.plan, experiment.workload, profile, limit_bytes)


def main() -> None:
    rows = []
    for entry in JOBS:
        model, gpus, prompts, responses, _, mean, limit, source, seconds = entry
        builtin = known(planned_job(entry, "generation.engine=builtin").estimate.iteration_seconds)
        estimate = planned_job(entry).estimate
        calls = [estimate.calls[name].seconds for name in ("actor_generate", "actor_train")]
        ours = known(estimate.iteration_seconds)
        steps = known(estimate.timeline)
        updating = sum(step.end - step.start for step in steps if step.kind in UPDATE_STEPS)
        job = [f"{model}, {gpus} GPUs, {prompts} x {responses}", f"{mean:,}, {limit:,}"]
        theirs = [f"{seconds} ({source})", f"{ours / seconds - 1:+.0%}"]
        rows.append([*job, *calls, ours, f"{updating / ours:.1%}", *theirs, builtin])
    columns = ["generation, s", "training, s", "with vLLM, s", "weight updates", "theirs, s", "difference"]
    print_table(["job", "mean, limit", *columns, "built-in, s"], rows)


if __name__ == "__main__":
    main()
