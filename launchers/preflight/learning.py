"""Refuses a run whose settings alone show that it cannot learn."""

from real_hpc.algorithms import find_algorithm
from real_hpc.core.errors import UserError, warn
from real_hpc.experiment import Experiment

_COMPARE_RESPONSES = ("grpo", "rloo", "remax")
_LEARN_FROM_REWARDS = (*_COMPARE_RESPONSES, "ppo")


def check_can_learn(experiment: Experiment) -> None:
    """A learning rate of 0 only warns, because the user may want no learning, as in a speed test."""
    if not experiment.graph.trainers:
        return
    if experiment.config.optimizer.lr == 0:
        warn(f"optimizer.lr is 0, so the {experiment.graph.exported_model} stays as it is")
    elif cause := _why_it_cannot_learn(experiment):
        folder = experiment.folder
        # A stored run may go on with the settings that it has.
        if not (folder.config.exists() and _why_it_cannot_learn(Experiment.load(folder)) == cause):
            raise UserError(f"algorithm={experiment.config.algorithm.name} cannot learn: {cause}")


def _why_it_cannot_learn(experiment: Experiment) -> str | None:
    config = experiment.config
    module = find_algorithm(config.algorithm).calls.__module__.removeprefix("real_hpc.algorithms.")
    generation = config.generation
    cuts_all = generation.ignore_eos and not (generation.stop or config.data.synthetic)
    if module in (*_LEARN_FROM_REWARDS, "distill") and config.algorithm.mask_truncated and cuts_all:
        return "generation.ignore_eos cuts every response, and algorithm.mask_truncated leaves those out"
    if config.algorithm.advantage:
        return None  # The user's own advantage may come from anything.
    # An environment or an agent may give each response of a group another observation.
    may_differ = config.tools.environment or config.agent.function
    if module in _COMPARE_RESPONSES and not may_differ and (key := _greedy_key(experiment)):
        return (
            f"with {key}, all responses to a prompt are the same, so none is better than another. "
            "Leave it out; evaluation.temperature=0 makes only the validation greedy"
        )
    if module in _LEARN_FROM_REWARDS and _rewards_weigh_nothing(experiment):
        return "every reward has a weight of 0; change reward.weights or reward.model_weight"
    if module == "distill" and config.reference == config.actor and not config.lora.path:
        return "the teacher is the actor itself; give another model in reference.path"
    if experiment.graph.row_kind == "pair" and config.data.chosen_key == config.data.rejected_key:
        return f"data.chosen_key and data.rejected_key are both {config.data.chosen_key}"
    return None


def _greedy_key(experiment: Experiment) -> str | None:
    settings = experiment.config.generation
    if settings.temperature == 0:
        return "generation.temperature=0"
    if settings.top_k == 1:
        return "generation.top_k=1"
    if settings.top_p * experiment.inputs.models["actor"].vocab <= 1:
        return f"generation.top_p={settings.top_p}"
    return None


def _rewards_weigh_nothing(experiment: Experiment) -> bool:
    config = experiment.config
    reward = config.reward
    has_model = experiment.inputs.models["reward"].config and reward.model_weight
    has_function = reward.function and (reward.weights is None or any(reward.weights))
    has_penalty = experiment.overlong_tokens and config.algorithm.overlong_penalty
    return not (has_model or has_function or has_penalty or config.episodes_give_rewards)
