"""Notices when a model is not learning, because it gets no signal or no finite gradient, and says why."""

import copy
import math
from typing import Any

from real_hpc.algorithms import PRESETS
from real_hpc.core.errors import Diverged, warn
from real_hpc.core.files import PRIVATE, write_json
from real_hpc.core.manifest import LearningState, Manifest
from real_hpc.core.retries import retried
from real_hpc.core.run_folder import FORMAT
from real_hpc.experiment import Experiment
from real_hpc.metrics.totals import FinishedStep

_GROUP_BASELINES = ("grpo", "rloo")
"""These algorithms learn only from the differences within a group."""


class SignalWatch:
    def __init__(self, experiment: Experiment, manifest: Manifest) -> None:
        self._experiment = experiment
        self._limit = experiment.config.runtime.flat_iterations if experiment.graph.trainers else 0
        self._iteration = manifest.iteration
        # New settings or new code may have cured the cause.
        begins_period = experiment.period.changes and experiment.period.iteration == self._iteration
        self._state = LearningState() if begins_period else copy.deepcopy(manifest.learning)
        self._warned: set[str] = set()
        retried(self._publish)

    def saved_state(self) -> LearningState:
        return copy.deepcopy(self._state)

    def may_end_within(self, iterations: int) -> bool:
        return 0 < self._limit <= self._state.flat_iterations + iterations

    def reason_to_end(self) -> str | None:
        if not self.may_end_within(0):
            return None
        return (
            f"{self._describe_streak()}. The run is saved, and `real-hpc export` gives its model. "
            "Resume with other settings, with --new-code, or with a higher runtime.flat_iterations"
        )

    def observe(self, metrics: dict[str, Any], finished: list[FinishedStep]) -> None:
        state = self._state
        self._iteration = metrics["iteration"]
        results = [step.result for step in finished]
        tool_errors = [item for result in results for item in result.tool_errors.items()]
        for tool, error in tool_errors:
            if error is None:
                state.failing_tools.pop(tool, None)
            else:
                state.failing_tools.setdefault(tool, error)
                self._warn_once(f"tool {tool}", _describe_tool(tool, error))
        rewards = next((each.reward_range for each in results if each.reward_range is not None), None)
        has_advantage = any(each.has_advantage for each in results)
        found = self._find_cause(metrics, rewards, has_advantage) if self._experiment.graph.trainers else None
        state.last_reward = rewards[0] if rewards else None
        if found is None:
            state.flat_iterations = 0
            state.first_cause = None
        else:
            kind, cause = found
            cause = "; ".join([*self._deeper_causes(metrics), cause])
            state.flat_iterations += 1
            state.first_cause = state.first_cause or cause
            self._warn_once(kind, f"iteration {self._iteration} had no learning signal: {cause}")
        retried(self._publish)

    def _find_cause(
        self, metrics: dict[str, Any], rewards: list[float] | None, has_advantage: bool
    ) -> tuple[str, str] | None:
        """Why there was no signal, as a kind and a description. A KL penalty's gradient is no signal."""
        config = self._experiment.config
        graph = self._experiment.graph
        algorithm = PRESETS.get(config.algorithm.name, config.algorithm.name)
        norms = [value for name, value in metrics.items() if name.endswith("grad_norm")]
        has_no_gradient = bool(norms) and not any(norms)
        reads_rewards = any("reward" in call.inputs for call in graph.calls.values())
        # A teacher, and the user's own advantage or loss, may give a signal where the rewards show none.
        has_own_signal = has_advantage or (self._gradient_is_signal(algorithm) and not has_no_gradient)
        if rewards is not None and reads_rewards and not has_own_signal:
            if not rewards:
                return "unscored", "no response was scored, because every reward function returned None"
            if self._is_constant(rewards, metrics.get("greedy_reward")):
                return "constant", f"the reward is constant, and every response scored {rewards[0]:.6g}"
            compares_in_groups = algorithm in _GROUP_BASELINES and config.algorithm.file is None
            if metrics.get("equal_rewards") == 1 and (compares_in_groups or has_no_gradient):
                return "equal", "the rewards within every group are equal, so all advantages are 0"
            if config.algorithm.advantage and algorithm not in ("ppo", "distill"):
                return "advantage", "algorithm.advantage gave 0 for every response"
        if has_no_gradient:
            return "gradient", "the gradient is zero"
        if not (config.optimizer.lr or ("critic" in graph.trainers and config.optimizer.critic_lr)):
            return "rate", "optimizer.lr is 0"
        return None

    def _gradient_is_signal(self, algorithm: str) -> bool:
        """PPO's critic, a KL penalty and an entropy bonus have a gradient without any signal."""
        settings = self._experiment.config.algorithm
        if algorithm == "distill":
            return True
        return bool(settings.loss) and not (algorithm == "ppo" or settings.kl_coef or settings.entropy_coef)

    def _is_constant(self, rewards: list[float], greedy_reward: float | None) -> bool:
        graph = self._experiment.graph
        compared = list(rewards)
        if greedy_reward is not None:  # This is ReMax's baseline.
            compared.append(greedy_reward)
        elif self._experiment.config.batch_size * graph.calls[graph.producers["reward"]].responses == 1:
            if self._state.last_reward is None:
                return False
            compared.append(self._state.last_reward)
        return math.isclose(min(compared), max(compared), rel_tol=1e-6)

    def _deeper_causes(self, metrics: dict[str, Any]) -> list[str]:
        causes = [_describe_tool(*each) for each in self._state.failing_tools.items()]
        if errors := metrics.get("reward_errors"):
            causes.append(f"{errors:g} calls of the reward failed, and got reward.error_score")
        if metrics.get("truncated") == 1 and not self._experiment.config.generation.ignore_eos:
            causes.append("every response was cut at generation.max_new_tokens")
        if metrics.get("tools/calls") == 0 and self._experiment.inputs.tools:
            causes.append("no response called a tool")
        return causes

    def _describe_streak(self) -> str:
        count = self._state.flat_iterations
        span = f"iterations {self._iteration - count + 1} to" if count > 1 else "iteration"
        return f"{span} {self._iteration} had no learning signal: {self._state.first_cause}"

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)

    def _publish(self) -> None:
        """Writes the warnings that `status` and the report show."""
        path = self._experiment.folder.learning
        warnings = [_describe_tool(*each) for each in self._state.failing_tools.items()]
        if self._state.flat_iterations:
            warnings.append(self._describe_streak())
        if warnings:
            write_json(path, {"format": FORMAT, "warnings": warnings}, mode=PRIVATE)
        else:
            path.unlink(missing_ok=True)


def _describe_tool(name: str, error: str) -> str:
    return f"every call of the tool {name} failed, with {error}"


def count_skipped_iterations(
    streaks: dict[str, int], finished: list[FinishedStep], limit: int
) -> dict[str, int]:
    """For each train call, the iterations in a row in which it skipped all its updates."""
    streaks = dict(streaks)
    for step, current, result in finished:
        if result.applied_updates:
            streaks[step.call] = 0
        elif result.skipped_updates:
            streaks[step.call] = streaks.get(step.call, 0) + 1
        if skipped := result.skipped_updates:
            warn(
                f"{step.call} skipped {skipped} of {skipped + result.applied_updates} updates "
                f"in iteration {current.iteration}, because a gradient was not finite"
            )
    if streaks and max(streaks.values()) >= limit:
        raise Diverged(
            f"{max(streaks, key=streaks.__getitem__)} has skipped every update for {limit} iterations "
            "(runtime.skipped_iterations), because its gradients are not finite. Lower optimizer.lr, or "
            "check the rewards and the loss. The checkpoints from before are kept: delete the later ones to "
            "go back"
        )
    return streaks
