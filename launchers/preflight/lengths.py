"""Resolves `lengths.*`, and warns if those settings or a part of the context go unused."""

import itertools
import statistics
from collections import deque

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError, warn
from real_hpc.core.files import read_lines
from real_hpc.core.graph import DataflowGraph
from real_hpc.core.lengths import shape_of_sample
from real_hpc.core.run_folder import RunFolder
from real_hpc.experiment import Experiment
from real_hpc.inputs import Inputs
from real_hpc.planning.plans.measured import accepted_tokens_of, equal_share_of, expert_skew_of
from real_hpc.planning.plans.tool_load import tool_load_of, whole_length

RECENT_ITERATIONS = 10
MOST_SAMPLES = 4096
FEWEST_SAMPLES = 32
UNUSED_SHARE = 0.2


def resolve_expected_lengths(config: Config, graph: DataflowGraph, *, has_rows: bool) -> list[float] | None:
    """Fills in the means from `lengths.from_run`. Returns that run's spread, if it kept enough samples."""
    _check_accepted_tokens(config)
    given = config.lengths
    prompt_limit = config.max_prompt_length or config.context_length // 2
    response_limit = (
        config.generation.max_new_tokens if graph.generates else config.context_length - prompt_limit
    )
    if config.agent.function:
        response_limit = config.episode_tokens
    for name, mean, limit in (
        ("prompt", given.mean_prompt, prompt_limit),
        ("response", given.mean_response, response_limit),
    ):
        if mean is not None and not 1 <= mean <= (limit or 0):
            raise UserError(
                f"lengths.mean_{name}={mean:g} must be from 1 to the {name} limit of {limit} tokens"
            )
    if has_rows and given.mean_prompt and not (config.tools.environment or config.agent.function):
        warn("lengths.mean_prompt is not used, because the data gives the prompts' lengths")
    if has_rows and not graph.generates and (given.mean_response or given.from_run):
        warn("the mean response in lengths.* is not used, because the data gives the responses' lengths")
    if given.from_run is None:
        return None

    folder = RunFolder(given.from_run)
    recent = deque(read_lines(folder.metrics), RECENT_ITERATIONS)
    means = [whole_length(line) for line in recent if line.get("response_length")]
    if not means:
        raise UserError(f"lengths.from_run={folder.path} is not a run folder with a finished iteration")
    earlier = Experiment.load(folder)
    mean_prompt, _ = earlier.inputs.data["train"].mean_lengths(earlier.config.data.weights)
    given.mean_response = given.mean_response or min(statistics.mean(means), response_limit or 1)
    if not has_rows:
        load = tool_load_of(recent)
        mean = load.prompt_tokens if load else mean_prompt
        given.mean_prompt = given.mean_prompt or min(mean, prompt_limit)
    samples = itertools.dropwhile(
        lambda line: line["iteration"] < recent[0]["iteration"], read_lines(folder.samples)
    )
    lengths = deque((len(sample["response_ids"]) for sample in samples), MOST_SAMPLES)
    return shape_of_sample(lengths) if len(lengths) >= FEWEST_SAMPLES else None


def _check_accepted_tokens(config: Config) -> None:
    accepted = config.plan.accepted_tokens or 1
    drafted = config.generation.draft_tokens
    if accepted < 1:
        raise UserError(
            f"plan.accepted_tokens={accepted:g} must be at least 1, which every decode step gives"
        )
    if config.generation.drafter and accepted > drafted + 1:
        raise UserError(
            f"plan.accepted_tokens={accepted:g} is more than the {drafted + 1} that a decode step can give "
            f"with generation.draft_tokens={drafted}; lower the one or raise the other"
        )


def take_earlier_figures(config: Config, inputs: Inputs) -> None:
    """Stores what `lengths.from_run` has measured besides lengths. It replaces this run's own figures."""
    if config.lengths.from_run is None:
        return
    recent = deque(read_lines(RunFolder(config.lengths.from_run).metrics), RECENT_ITERATIONS)
    if tools := tool_load_of(recent):
        inputs.earlier_tools = tools
        inputs.measured_tools = None
    # A run that skipped nothing may have had no right to skip, so its share of 0 says nothing.
    if share := equal_share_of(recent):
        inputs.earlier_equal_share = share
        inputs.measured_equal_share = None
    if accepted := accepted_tokens_of(recent):
        inputs.earlier_accepted_tokens = accepted
        inputs.measured_accepted_tokens = None
    if (skew := expert_skew_of(recent)) is not None:
        inputs.earlier_expert_skew = skew
        inputs.measured_expert_skew = None


def warn_of_unused_context(experiment: Experiment) -> None:
    lengths = experiment.workload.lengths
    context = experiment.config.context_length
    used = lengths.max_prompt + lengths.max_response
    if experiment.graph.generates and used < (1 - UNUSED_SHARE) * context:
        warn(
            f"only {used:,} tokens of context_length={context} are used: prompts have at most "
            f"{lengths.max_prompt:,}, and responses {lengths.max_response:,}. To use the rest, set "
            f"max_prompt_length={lengths.max_prompt} generation.max_new_tokens={context - lengths.max_prompt}"
        )
