"""Loads the tools' schemas before queueing, and checks that the chat template and the environment work."""

import dataclasses
from contextlib import closing
from typing import Any

import numpy as np

from real_hpc.core.config import Config, DataConfig
from real_hpc.core.errors import UserError, warn
from real_hpc.core.graph import LOSS_MASK_KEY
from real_hpc.core.trajectory import Group, Trajectory
from real_hpc.data.readers.sources import embedded_path
from real_hpc.data.store import RowStore
from real_hpc.data.tool_schemas import function_of
from real_hpc.experiment import Experiment
from real_hpc.rollout.episodes import episodes_of
from real_hpc.rollout.tools.chat_format import ChatFormat
from real_hpc.rollout.tools.dialogue import Dialogue
from real_hpc.rollout.tools.toolbox import Toolbox
from real_hpc.user_code.pool import IMPORT_SECONDS

WORKERS_BYTES = 2**31
FEWEST_WORKERS = 2
MOST_WORKERS = 64


def load_tools(config: Config, known: dict[str, Any] | None = None) -> list[Any] | None:
    """Returns the schemas, and fills in the defaults that depend on the user's code.

    `known` holds what other points of a sweep have loaded.
    """
    settings = config.tools
    known = {} if known is None else known
    if settings.environment_reward and not settings.environment:
        raise UserError("tools.environment_reward needs a tools.environment")
    if not settings.are_on:
        if settings.max_turns is not None:
            warn("tools.max_turns is not used, because there is no tools.functions or tools.environment")
        return None
    if config.data.synthetic or config.generation.ignore_eos:
        raise UserError("tools need turns that end, so leave out data=synthetic and generation.ignore_eos")
    sources = repr((settings.functions, settings.environment))
    if sources not in known:
        trial_settings = dataclasses.replace(settings, workers=1, timeout_seconds=IMPORT_SECONDS)
        with closing(Toolbox(trial_settings)) as toolbox:
            known[sources] = toolbox.start(toolbox.describe()).result()
    found = known[sources]
    if settings.environment_reward and not found["has_reward"]:
        raise UserError(f"tools.environment_reward is on, and {settings.environment} has no get_reward")
    if settings.environment and settings.environment_reward is None:
        settings.environment_reward = found["has_reward"]
    fitting = WORKERS_BYTES // found["resident_bytes"]
    settings.workers = settings.workers or min(max(fitting, FEWEST_WORKERS), MOST_WORKERS)
    return found["schemas"]


class _AgentData(DataConfig):
    @property
    def prompt_is_optional(self) -> bool:
        """An agent writes its own messages from a row's columns."""
        return not self.prompt_key


def data_settings(config: Config, schemas: list[Any] | None) -> DataConfig:
    """With tools, every prompt is a chat that lists the tools. An environment or agent needs no rows."""
    settings = config.data
    if schemas is None and not config.agent.function:
        return settings
    author = "environment" if config.tools.environment else "agent" if config.agent.function else None
    if author and not settings.path and not config.iterations:
        raise UserError(f"without data.path the {author} gives the tasks, so set iterations")
    path = settings.path or (embedded_path("empty_chat") if author else None)
    arguments = ({"tools": schemas} if schemas else {}) | settings.template_arguments
    if config.agent.function:
        settings = _AgentData(**vars(settings))
    return dataclasses.replace(settings, path=path, chat=True, template_arguments=arguments)


def compare_schemas(shown: list[Any], current: list[Any]) -> None:
    """A run's prompts keep the original schemas, so calls that follow those schemas must still work."""
    by_name = {tool["name"]: tool for tool in map(function_of, current)}
    for tool in map(function_of, shown):
        if tool["name"] not in by_name or not _takes_the_same_calls(by_name[tool["name"]], tool):
            raise UserError(
                f"the tool {tool['name']} is gone or takes other arguments than the run's prompts show; "
                "restore it, or start a new run from this one's model"
            )
    if current != shown:
        warn("the tools' schemas have changed since the run began; its prompts keep showing the earlier ones")


def _takes_the_same_calls(new: dict[str, Any], old: dict[str, Any]) -> bool:
    def types(tool: dict[str, Any]) -> set[tuple[str, str]]:
        return {(name, str(each.get("type"))) for name, each in tool["parameters"]["properties"].items()}

    def required(tool: dict[str, Any]) -> set[str]:
        return set(tool["parameters"].get("required", ()))

    return types(old) <= types(new) and required(new) <= required(old)


def try_tools(experiment: Experiment, tokenizer: Any) -> dict[str, Any] | None:
    """Returns the attributes of an environment that was just reset, for the rewards' trial."""
    config = experiment.config
    graph = experiment.graph
    schemas = experiment.inputs.tools
    if schemas is None or not graph.generates:
        return None
    chat = ChatFormat(tokenizer, experiment.inputs.stop_tokens)
    if schemas:
        chat.check(config.data.template_arguments | {"tools": schemas})
    if graph.trainers and not any(LOSS_MASK_KEY in call.inputs for call in graph.calls.values()):
        warn(
            f"no call of the algorithm reads {LOSS_MASK_KEY!r}. The tools' outputs get no gradient, "
            "but its own counts of tokens include them"
        )
    if config.tools.environment_reward and "reward" not in graph.models:
        warn(f"algorithm={config.algorithm.name} does not use the environment's get_reward")
    return _try_environment(experiment, chat) if config.tools.environment and config.tools.trial else None


def _try_environment(experiment: Experiment, chat: ChatFormat) -> dict[str, Any]:
    """Resets a group of two episodes in two processes, and warns if they start differently."""
    config = experiment.config
    rows = RowStore(experiment.rows_file("train"), None)
    [row] = rows.take([0])
    group = Group("trial", 0, np.array(row.prompt_ids), [Trajectory(key) for key in range(2)])
    episodes = episodes_of([(group, each) for each in group.trajectories], rows, experiment, "train")
    with closing(Toolbox(dataclasses.replace(config.tools, workers=2))) as toolbox:
        Dialogue(config, toolbox, chat).reset(episodes)
        for episode in episodes:
            toolbox.start(toolbox.finish(episode, scores=False)).result()
    first, second = (each.attributes for each in group.trajectories)
    if differing := [name for name in first if first[name] != second.get(name)]:
        warn(
            f"two environments with one seed differ in {', '.join(differing)} after reset. If that is "
            "part of the task, draw it with `random` or `numpy.random`, or give reset a `seed` parameter"
        )
    return first
