"""Supervised fine-tuning on the completion's tokens."""

from torch import Tensor

from real_hpc.algorithms.common import train_call
from real_hpc.config import Config
from real_hpc.graph import ModelFunctionCallDef, auto
from real_hpc.interface import Batch, Context, Model


def negative_log_likelihood(logprobs: Tensor, data: Batch) -> Batch:
    return {"loss": -logprobs.sum()}


def actor_train(model: Model, batch: Batch, context: Context) -> None:
    tokens = (batch["completion"] >= 0).sum((1, 2))
    context.log(**model.train(batch["prompt"], batch["completion"], negative_log_likelihood, {}, tokens))


@auto
def sft(config: Config) -> list[ModelFunctionCallDef]:
    return [train_call("actor", actor_train, config, ["prompt", "completion"], 1)]
