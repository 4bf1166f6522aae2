"""Batch generation. Responses are scored if a reward is named, and nothing is trained."""

from real_hpc.algorithms.common import generate_call, rollout_calls
from real_hpc.config import Config
from real_hpc.graph import ModelFunctionCallDef, auto


@auto
def generate(config: Config) -> list[ModelFunctionCallDef]:
    responses, reward = config.algorithm.group_size, config.reward
    if reward.function or reward.path or reward.config:
        return rollout_calls(config, responses, reference=False)
    return [generate_call(responses)]
