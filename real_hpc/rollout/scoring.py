"""The reward as algorithms see it: the weighted sum of a model's, functions' and an episode's own scores."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.core.errors import UserError, warn
from real_hpc.core.trajectory import Trajectory
from real_hpc.data.columns import BadRow
from real_hpc.data.store import RowStore
from real_hpc.data.tokenizer_loading import load_tokenizer
from real_hpc.experiment import Experiment
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.sharing import Mean, gather_json
from real_hpc.planning.plans.batching import Batching
from real_hpc.rewards.functions import Scores, error_score
from real_hpc.rewards.retokenize import Retokenizer
from real_hpc.rewards.signatures import MODEL_SCORE
from real_hpc.rollout.batch import BatchTrajectories, Matched
from real_hpc.rollout.function_scoring import SECONDS_METRIC, FunctionScorer
from real_hpc.rollout.rounds import Round
from real_hpc.rollout.texts import decode_groups

_OUR_METRICS = {"iteration", "seconds", "estimated_seconds", "peak_memory_bytes", "tokens", "response_length"}
_OUR_METRICS |= {"longest_response", "reward", "reward_errors", "reward_unscored", "loss", "kl", "kl_coef"}
_OUR_METRICS |= {"ratio", "clipped", "grad_norm", "lr", "skipped_updates", "greedy_reward"}
_OUR_METRICS |= {"entropy", "truncated", "equal_rewards", "logprob_gap", "importance_weight"}
_OUR_METRICS |= {"tokens_per_second", "overlong_penalty", "rounds", "token_age", "oldest_token_age"}
_OUR_METRICS |= {"queued_groups", "scored_groups", "dropped_groups", "reward_before_dropping"}
_OUR_METRICS |= {"trained_tokens", "accepted_tokens", "retired_rows", SECONDS_METRIC}


class Responses(NamedTuple):
    """What a reward model is asked to score."""

    response: Tensor
    batching: Batching
    score_tokens: Callable[[], Tensor]
    """Runs a sharded model on the actor's own tokens."""
    retokenized: Callable[[int, bool], list[list[int]]] | None = None
    """Gives a model that reads text its own ids. It takes the token limit, and whether to add end tokens."""


class RewardModel(Protocol):
    groups: dict[Layout, ProcessGroups]

    def score(self, layout: Layout, responses: Responses) -> Tensor: ...


class Rewards(NamedTuple):
    scores: Tensor
    """The scores [prompts, responses], with NaN where nothing scored a response."""
    metrics: dict[str, float]
    extras: dict[tuple[int, int], dict[str, Any]]
    """The `scores` and `extra` of each sample, by row and response. Only a leading rank has these."""


def _where(matched: Matched, holds: Callable[[Trajectory], bool]) -> Tensor:
    flags = torch.zeros(matched.response.shape[:2], dtype=torch.bool)
    for row, members in enumerate(matched.trajectories):
        flags[row, : len(members)] = torch.tensor(list(map(holds, members)), dtype=torch.bool)
    return flags


class Scorer:
    def __init__(
        self, experiment: Experiment, hosted: RewardModel, rows: dict[str, RowStore], device: torch.device
    ) -> None:
        self._experiment = experiment
        self._hosted = hosted
        self._device = device
        self._settings = experiment.config.reward
        # A chat is rendered again, because reward models are trained on the template's closing tokens too.
        inputs = experiment.inputs
        self._model_reads_text = inputs.data["train"].chat or inputs.models["reward"].own_tokenizer
        runs_functions = any(groups.place.leads_replica for groups in hosted.groups.values())
        self.functions = None
        if self._settings.function and runs_functions:
            self.functions = FunctionScorer(experiment, rows, device)
        self._has_warned = False

    def close(self) -> None:
        if self.functions:
            self.functions.close()

    @functools.cached_property
    def _retokenizer(self) -> Retokenizer:
        own = self._experiment.inputs.models["reward"].own_tokenizer
        return Retokenizer(load_tokenizer(self._experiment.folder.tokenizer("reward" if own else "actor")))

    def score(
        self, call: str, layout: Layout, current: Round, trajectories: BatchTrajectories, responses: Responses
    ) -> Rewards:
        groups = self._hosted.groups[layout]
        config = self._experiment.config
        matched = trajectories.matched(responses.response)
        rows, _, matching = matched
        summary = self._experiment.inputs.data[current.split]
        places = [summary.place(row) for row in rows]
        unscorable = _where(matched, lambda each: not each.can_be_scored)
        if self._model_reads_text:
            responses = responses._replace(
                retokenized=functools.partial(self._retokenize, matched, places, unscorable)
            )
        model_scores = self._hosted.score(layout, responses)
        scores = model_scores * self._settings.model_weight
        not_finite = (~scores.isfinite()).any(1).nonzero().flatten().tolist()
        if not_finite:
            raise UserError(f"the reward model's score is not finite for {places[not_finite[0]]}")
        own = Scores()
        if self._settings.function or config.episodes_give_rewards:
            added = torch.zeros_like(scores)
            if groups.place.leads_replica:
                own.totals = [[math.nan] * len(members) for members in matching]
                if self.functions:
                    own = self.functions.score(call, groups, current, matched)
                if config.episodes_give_rewards:
                    self._add_episode_rewards(own, matching, places)
                added = torch.tensor(own.totals, device=self._device).view_as(scores)
                if self._experiment.models["reward"].parameters:
                    added = added.nan_to_num()  # The model scores every response.
                    self._name_model_scores(own, model_scores, unscorable)
            for process_group in (groups.tp, groups.cp, groups.pp):
                if rows:
                    all_reduce(added, process_group)
            scores = scores + added
        elif not self._model_reads_text:
            return Rewards(scores, {}, {})
        scores = scores.masked_fill(unscorable.to(scores.device), math.nan)
        if config.agent.function and self._settings.error_score is not None:
            has_failed = _where(matched, lambda each: isinstance(each.reward, str))
            scores = scores.masked_fill(has_failed.to(scores.device), self._settings.error_score)
            for at, named in own.by_name.items():
                if has_failed[at]:  # Other scores would still count in the user's advantage.
                    named.update(dict.fromkeys(named.keys() - {config.episode_reward_name}))
        unscored = int(scores.isnan().sum()) if groups.place.leads_replica else 0
        extras = {at: {"scores": named} for at, named in own.by_name.items()}
        for at, logged in own.extras.items():
            extras[at]["extra"] = logged
        return Rewards(scores, self._metrics(groups, own, unscored), extras)

    def _name_model_scores(self, scores: Scores, model_scores: Tensor, unscorable: Tensor) -> None:
        if self._settings.model_weight:
            values = model_scores.tolist()
            for (row, member), named in scores.by_name.items():
                named[MODEL_SCORE] = None if unscorable[row, member] else values[row][member]

    def _add_episode_rewards(
        self, scores: Scores, matching: list[list[Trajectory]], places: list[str]
    ) -> None:
        config = self._experiment.config
        name = config.episode_reward_name
        for row, (totals, group, place) in enumerate(zip(scores.totals, matching, places)):
            for member, trajectory in enumerate(group):
                reward = trajectory.reward
                if isinstance(reward, str):
                    scores.failed_calls += 1
                    # An agent's failure was reported when it happened.
                    message = f"{name}.get_reward failed on {place}: {reward}"
                    reward = (
                        config.reward.error_score
                        if config.agent.function
                        else error_score(config.reward, message)
                    )
                elif not trajectory.can_be_scored:
                    reward = None
                elif config.agent.function:
                    self._take_agents_result(scores, trajectory, place)
                scores.by_name.setdefault((row, member), {})[name] = reward
                if reward is not None:
                    totals[member] = reward + (0.0 if math.isnan(totals[member]) else totals[member])
                    scores.parts.setdefault(name, []).append(reward)

    def _take_agents_result(self, scores: Scores, trajectory: Trajectory, place: str) -> None:
        name = self._experiment.config.episode_reward_name
        has_other_rewards = self._settings.function or self._experiment.models["reward"].parameters
        algorithm = self._experiment.config.algorithm
        is_only_logged = algorithm.name in ("distill", "generate") and not (
            algorithm.advantage or algorithm.file
        )
        if trajectory.reward is None and trajectory.has_ended and not (has_other_rewards or is_only_logged):
            raise UserError(
                f"the agent {name} returned no reward for {place}, and there is no reward.function"
            )
        for key, value in trajectory.attributes.items():
            if math.isfinite(value):
                scores.parts.setdefault(f"{name}/{key}", []).append(value)

    def _metrics(self, groups: ProcessGroups, own: Scores, unscored: int) -> dict[str, float]:
        """The metrics of the whole batch."""
        values = {f"reward/{name}": each for name, each in own.parts.items()}
        values |= {
            f"reward/{name}" if name in _OUR_METRICS else name: each for name, each in own.metrics.items()
        }
        sums = {name: (math.fsum(each), len(each)) for name, each in values.items()}
        failed, missing, logged = zip(*gather_json((own.failed_calls, unscored, sums), groups, self._device))
        metrics: dict[str, float] = {}
        for name in sorted(set().union(*logged)):
            totals, counts = zip(*(each[name] for each in logged if name in each))
            count = math.fsum(counts)
            metrics[name] = Mean(math.fsum(totals) / count, count)
        if self._settings.error_score is not None:
            metrics["reward_errors"] = sum(failed)
        if own.seconds_per_response is not None:
            metrics[SECONDS_METRIC] = own.seconds_per_response
        if sum(missing):
            metrics["reward_unscored"] = sum(missing)
        return metrics

    def _retokenize(
        self,
        matched: Matched,
        places: list[str],
        unscorable: Tensor,
        max_tokens: int,
        add_end: bool,
    ) -> list[list[int]]:
        """A response that the chat template rejects gets a placeholder, and is marked in `unscorable`."""
        config = self._experiment.config
        sequences = []
        decoded = decode_groups(self._experiment, matched)
        for number, (group, row) in enumerate(zip(decoded, matched.rows)):
            for member, ids in enumerate(group["ids"]):
                try:
                    tokens = self._retokenizer.tokens(
                        group["prompt"],
                        group["texts"][member],
                        row.arguments or {},
                        turns=group["messages"][member] if "messages" in group else None,
                        is_observed=bool(config.tools.environment or config.agent.function),
                        close=add_end and ids[-1] in self._experiment.inputs.stop_tokens,
                        max_tokens=max_tokens,
                    )
                except BadRow as error:
                    tokens = [0, 0]
                    unscorable[number, member] = True
                    if not self._has_warned:
                        warn(
                            f"the reward model cannot score {places[number]}: {error}; "
                            "reward_unscored counts these"
                        )
                        self._has_warned = True
                sequences.append(tokens)
        return sequences
