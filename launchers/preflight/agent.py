"""Checks an agent before queueing. It is imported but not run, because it needs the model."""

import dataclasses
from contextlib import closing

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.graph import DataflowGraph
from real_hpc.experiment import Experiment
from real_hpc.rewards.signatures import with_lowered_names
from real_hpc.rollout.agents.user_agent import agent_pool

_OUR_ARGUMENTS = ("base_url", "api_key", "prompt", "seed")


def check_agent_settings(config: Config, graph: DataflowGraph) -> None:
    if not config.agent.function:
        return
    if not graph.generates:
        raise UserError(f"algorithm={config.algorithm.name} generates nothing, so leave out agent.function")
    if config.tools.are_on:
        raise UserError("an agent runs its own tools, so leave out tools.functions and tools.environment")
    if config.data.synthetic or config.generation.ignore_eos:
        raise UserError(
            "an agent needs turns that end, so leave out data=synthetic and generation.ignore_eos"
        )
    # The default is stored, so that queued episodes still fit if a resume changes the context.
    config.agent.max_tokens = config.episode_tokens
    if config.episode_tokens < config.context_length:
        raise UserError(
            f"agent.max_tokens={config.episode_tokens} is less than context_length={config.context_length}, "
            "so one segment could exceed it; raise the one, or lower the other"
        )


def try_agent(experiment: Experiment) -> None:
    settings = experiment.config.agent
    if not settings.function:
        return
    with closing(agent_pool(dataclasses.replace(settings, workers=1))) as pool:
        try:
            [description] = pool.descriptions()
        except UserError as error:
            raise UserError(f"agent.function: {error}") from None
    for summary in experiment.inputs.data.values():
        offered = with_lowered_names(dict.fromkeys([*_OUR_ARGUMENTS, *summary.columns]))
        if missing := [name for name in description["required"] if name not in offered]:
            raise UserError(
                f"the agent {experiment.config.episode_reward_name} takes {missing[0]!r}, "
                f"which is not one of {', '.join(offered)}"
            )
