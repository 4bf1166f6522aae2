"""Searched plans for very long contexts: one rank's share of each call, at full size, against its estimate.

STANDIN_VALUE_LIMIT=4194304 tests/standin/run .venv-cuda/bin/python -m benchmarks.long_contexts

One rank runs GRPO's own functions on a made-up batch, against torch's fake process group. Its peak is what
torch's allocator reserved. Generation is left out, because vLLM does not run on the stand-in.
"""

import argparse
import dataclasses
import functools
import gc
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.common import known, planned_experiment, print_table
from benchmarks.shortcuts import first_of_each, long_bursts, skewed_routing
from real_hpc.backend.device import claim_device, release_cached_memory
from real_hpc.core.graph import LOSS_MASK_KEY
from real_hpc.core.interface import Batch
from real_hpc.experiment import Experiment
from real_hpc.launchers.plan_only import profile_to_plan_with
from real_hpc.parallel.groups import GroupFactory
from real_hpc.planning.estimate.calls import needed_bytes, priced_rows
from real_hpc.planning.plans.batching import Batching
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.search.planner import make_plan
from real_hpc.rollout.batch import BatchTrajectories
from real_hpc.rollout.rounds import Round
from real_hpc.runtime.call import CallContext, RunningCall
from real_hpc.runtime.hosted import ShardedModel
from real_hpc.training import pipeline
from real_hpc.training.assignment import RowSize, into_micro_batches, packed_tokens
from real_hpc.training.rows import Rows
from tests import standin

SHARED = (
    "algorithm=grpo algorithm.kl_coef=0.01 algorithm.minibatches=1 batch_size=16 reward.function=gsm8k "
    "cluster=dgx_h100 generation.engine=vllm iterations=1"
)
JOBS = [("qwen3_30b_a3b", 32, 131072), ("qwen3_8b", 16, 262144)]
"""A model, its number of GPUs, and the context's length."""
PROMPT_TOKENS = 2048
TRAINED_POSITIONS = 32768


def _responses(prompts: int, group_size: int, limit: int, budget: int) -> Tensor:
    """The first responses are as long as they can be until they fill the budget. The others are uneven."""
    lengths = torch.randint(1, limit, (prompts * group_size,), generator=torch.Generator().manual_seed(0))
    for row in range(len(lengths)):
        budget -= PROMPT_TOKENS * (row % group_size == 0)
        if budget <= 0:
            break
        lengths[row] = min(limit, budget)
        budget -= limit
    return torch.where(torch.arange(limit) < lengths.view(prompts, group_size, 1), 1, -1)


def _few_micro_batches(stages: int, rows: list[RowSize], batching: Batching) -> list[list[int]]:
    """Two ordinary micro-batches leave gaps in the allocator's memory, and full ones fill the pipeline."""
    budget = known(batching.budget).tokens
    full = [row for row in range(len(rows)) if packed_tokens(rows[: row + 1]) <= budget]
    return into_micro_batches(rows, batching)[-2:] + [full] * stages


def _batch(inputs: list[str], response: Tensor, device: torch.device) -> Batch:
    batch = {
        "prompt": torch.ones(len(response), PROMPT_TOKENS, dtype=torch.long),
        "response": response,
        "reward": torch.rand(response.shape[:2]),
        LOSS_MASK_KEY: response >= 0,
    }
    return {key: batch.get(key, torch.zeros(response.shape)).to(device) for key in inputs}


def _run_call(experiment: Experiment, name: str, plan: CallPlan, device: torch.device) -> None:
    call = experiment.graph.calls[name]
    layout = plan.layout
    plans = dict.fromkeys(experiment.graph.calls, plan)
    model = ShardedModel(call.model, experiment, plans, GroupFactory(device), device)
    model.load(layout, None)
    release_cached_memory(device)
    torch.cuda.reset_peak_memory_stats()
    groups = model.groups[layout]
    current = Round(1, positions=list(range(experiment.workload.batch_size)))
    positions = current.own_positions(groups)
    limit = experiment.workload.lengths.max_response
    response = _responses(len(positions), call.responses, limit, known(plan.micro_batch_tokens))
    trajectories = BatchTrajectories(experiment.config, positions, [])
    context = CallContext(experiment.config, 1, {}, groups)
    running = RunningCall(experiment, call, plan, model, None, None, current, trajectories, context)
    rows_of_groups = Rows.of_groups

    def with_host_responses(prompt: Tensor, _: Tensor, *others: Any) -> Rows:
        """The stand-in does not copy a tensor as large as the responses back to the host."""
        return rows_of_groups(prompt, response, *others)

    with (
        patch.object(Rows, "of_groups", with_host_responses),
        patch.object(pipeline, "into_micro_batches", functools.partial(_few_micro_batches, layout.pp)),
    ):
        running.run(_batch(list(call.inputs), response, device))


def traced_bytes(experiment: Experiment, name: str, plan: CallPlan, device: torch.device) -> int:
    """The peak of the fullest stage."""
    layout = plan.layout._replace(first_rank=0)
    peaks = []
    for stage in {0, min(1, layout.pp - 1), layout.pp - 1}:
        rank = stage * layout.stage_size
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.size)
        skew = experiment.workload.expert_skew
        with long_bursts(), first_of_each(1, layout.pp), skewed_routing(layout.ep, skew):
            _run_call(experiment, name, dataclasses.replace(plan, layout=layout), device)
        peaks.append(torch.cuda.max_memory_reserved())
        dist.destroy_process_group()
        gc.collect()
    return max(peaks)


def rows_of(model: str, gpus: int, context: int, extra: list[str], device: torch.device) -> list[list]:
    yarn = f"rope_type: yarn, factor: {context // TRAINED_POSITIONS}"
    yarn += f", original_max_position_embeddings: {TRAINED_POSITIONS}"
    experiment = planned_experiment(
        *SHARED.split(),
        f"model@actor={model}",
        f"actor.config.rope_scaling={{{yarn}}}",
        f"cluster.nodes={gpus // 8}",
        f"context_length={context}",
        f"max_prompt_length={PROMPT_TOKENS}",
        f"generation.max_new_tokens={context - PROMPT_TOKENS}",
        f"lengths.mean_response={context // 5}",
        *extra,
    )
    workload = experiment.workload
    limit_bytes = known(experiment.memory_limit_bytes())
    planned = make_plan(experiment.config.plan, workload, profile_to_plan_with(experiment), limit_bytes)
    rows = []
    for name in ("reference_infer", "actor_train"):
        plan = planned.plan[name]
        layout = plan.layout
        traced = traced_bytes(experiment, name, plan, device)
        estimate = float(needed_bytes(priced_rows(workload, None, name, plan))[0])
        setting = f"{layout.dp}/{layout.tp}/{layout.pp}/{layout.cp}/{layout.ep}"
        setting += ", ZeRO-3" * layout.zero3 + ", recompute" * plan.recompute
        setting += f", {plan.micro_batch_tokens:,} tokens"
        figures = traced / 2**30, estimate / 2**30, 100 * (estimate / traced - 1)
        rows.append([f"{model}, {gpus}, {context:,}", name, setting, *figures])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="further settings for both jobs")
    options = parser.parse_args()
    if not standin.ACTIVE:
        parser.error("start this with the command at the top of --help")
    device = claim_device("cuda", 0)
    rows = [row for job in JOBS for row in rows_of(*job, options.overrides, device)]
    print_table(
        ["model, GPUs, context", "call", "dp/tp/pp/cp/ep", "traced GiB", "estimate GiB", "over, %"], rows
    )


if __name__ == "__main__":
    main()
