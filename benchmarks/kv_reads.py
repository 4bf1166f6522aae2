"""An algorithm that only generates, and logs how much of the KV cache its busiest replica has read."""

from typing import Any
from unittest.mock import patch

import torch

from real_hpc import Batch, Config, Context, Model, ModelFunctionCallDef, auto


def generate(model: Model, batch: Batch, context: Context) -> Batch:
    from real_hpc.generation.builtin.runner import Runner

    decode = Runner.decode
    read = torch.zeros(context.config.cluster.world_size)

    def counting_decode(runner: Runner, burst: Any, hidden: Any) -> torch.Tensor:
        read[torch.distributed.get_rank()] += int((burst.positions[: len(burst.work.sequences)] + 1).sum())
        return decode(runner, burst, hidden)

    with patch.object(Runner, "decode", counting_decode):
        response, _ = model.generate(batch["prompt"])
    by_replica = [context.mean(own) for own in read]
    context.log(busiest_replica=max(by_replica) * len(by_replica) / sum(by_replica))
    return {"response": response}


@auto
def kv_reads(config: Config) -> list[ModelFunctionCallDef]:
    responses = config.algorithm.group_size
    return [
        ModelFunctionCallDef("generate", "actor", "generate", generate, ["prompt"], ["response"], responses)
    ]
