"""Rejection sampling (RAFT, Dong et al., 2023): sample several responses, and learn from the best.

real-hpc run algorithm=custom algorithm.file=best_of_n.py algorithm.group_size=8 \\
    actor.path=MODEL reward.function=file.py:name data.path=FILE
"""

import torch

from real_hpc import Batch, Config, Context, Model, ModelFunctionCallDef, auto


def generate(model: Model, batch: Batch, context: Context) -> Batch:
    response, _logprobs = model.generate(batch["prompt"])
    return {"response": response}


def score(model: Model, batch: Batch, context: Context) -> Batch:
    return {"reward": model.infer(batch["prompt"], batch["response"])}


def negative_log_likelihood(logprobs: torch.Tensor, data: Batch) -> Batch:
    return {"loss": -logprobs.sum()}  # a sum: the runtime divides by the minibatch's token count


def learn_from_best(model: Model, batch: Batch, context: Context) -> None:
    best_reward, best = batch["reward"].max(1)
    prompts = torch.arange(len(best), device=best.device)
    response = batch["response"][prompts, best].unsqueeze(1)  # [prompts, 1, tokens]
    tokens = batch["loss_mask"][prompts, best].sum(1)
    context.log(best_reward=context.mean(best_reward))
    context.log(**model.train(batch["prompt"], response, negative_log_likelihood, {}, tokens))


@auto
def best_of_n(config: Config) -> list[ModelFunctionCallDef]:
    n = config.algorithm.group_size
    return [
        ModelFunctionCallDef("sample", "actor", "generate", generate, ["prompt"], ["response"], responses=n),
        ModelFunctionCallDef(
            "score", "reward", "infer", score, ["prompt", "response"], ["reward"], responses=n
        ),
        ModelFunctionCallDef(
            "learn", "actor", "train", learn_from_best, ["prompt", "response", "loss_mask", "reward"]
        ),
    ]
