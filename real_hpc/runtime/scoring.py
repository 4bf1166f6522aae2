"""The reward as algorithms see it: the weighted sum of a model's score, of functions and an environment's."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from real_hpc.backend.collectives import all_reduce
from real_hpc.data.store import Row
from real_hpc.data.tokenizer_loading import load_tokenizer
from real_hpc.engine.groups import Groups
from real_hpc.errors import UserError
from real_hpc.experiment import Experiment
from real_hpc.plans.layout import Layout
from real_hpc.rewards.functions import FunctionPool, Scores, error_score, trainer_state
from real_hpc.rewards.retokenize import retokenize
from real_hpc.rewards.signatures import Group
from real_hpc.runtime.batch_transcripts import BatchTranscripts
from real_hpc.runtime.decoding import decode_groups
from real_hpc.runtime.hosted import HostedModel, Responses
from real_hpc.runtime.metrics import Mean
from real_hpc.runtime.rounds import Round, sample_limit
from real_hpc.tools.transcripts import Conversation
from real_hpc.transfer.json_values import gather_json
from real_hpc.user_code import split_reference

_OUR_METRICS = {"iteration", "seconds", "estimated_seconds", "peak_memory_bytes", "tokens", "response_length"}
_OUR_METRICS |= {"longest_response", "reward", "reward_errors", "reward_unscored", "loss", "kl", "kl_coef"}
_OUR_METRICS |= {"ratio", "clipped", "grad_norm", "lr", "skipped_updates", "greedy_reward"}
_OUR_METRICS |= {"entropy", "truncated", "equal_rewards", "logprob_gap", "importance_weight"}
_OUR_METRICS |= {"tokens_per_second", "overlong_penalty", "rounds", "token_age", "oldest_token_age"}
_OUR_METRICS |= {"queued_groups", "scored_groups", "dropped_groups", "reward_before_dropping"}


class Rewards(NamedTuple):
    scores: Tensor
    """[prompts, responses]. NaN where nothing scored a response."""
    metrics: dict[str, float]
    extras: dict[int, dict[str, Any]]
    """What functions gave to `log_extra`, by the response's number in the whole batch."""


class Scorer:
    def __init__(self, experiment: Experiment, hosted: HostedModel, device: torch.device) -> None:
        self._experiment, self._hosted, self._device = experiment, hosted, device
        self._settings = experiment.config.reward
        # A chat is rendered again, because reward models are trained on the template's closing tokens too.
        inputs = experiment.inputs
        self._model_reads_text = inputs.data["train"].chat or inputs.models["reward"].own_tokenizer
        runs_functions = any(groups.place.leads_replica for groups in hosted.groups.values())
        self._pool = FunctionPool(self._settings) if self._settings.function and runs_functions else None

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    @functools.cached_property
    def _tokenizer(self) -> Any:
        own = self._experiment.inputs.models["reward"].own_tokenizer
        return load_tokenizer(self._experiment.folder.tokenizer("reward" if own else "actor"))

    def score(
        self, layout: Layout, current: Round, transcripts: BatchTranscripts, responses: Responses
    ) -> Rewards:
        groups, rows = self._hosted.groups[layout], transcripts.rows
        environment_scores = self._experiment.config.tools.environment_reward
        reads_text = self._settings.function or self._model_reads_text
        decoded = decode_groups(self._experiment, transcripts, responses.response) if reads_text else []
        retokenized = functools.partial(self._retokenize, decoded, rows) if self._model_reads_text else None
        scores = (
            self._hosted.score(layout, responses._replace(retokenized=retokenized))
            * self._settings.model_weight
        )
        summary = self._experiment.inputs.data[current.split]
        places = [summary.place(row) for row in rows]
        if not_finite := (~scores.isfinite()).any(1).nonzero()[:1].flatten().tolist():
            raise UserError(f"the reward model's score is not finite for {places[not_finite[0]]}")
        if not (self._settings.function or environment_scores):
            return Rewards(scores, {}, {})
        added, own = torch.zeros_like(scores), Scores()
        if groups.place.leads_replica and rows:
            for group in decoded:
                group["cells"] = summary.all_cells(group["cells"])
            own.totals = [[math.nan] * scores.shape[1] for _ in rows]
            if self._pool:
                own = self._pool.score(decoded, places, self._trainer_state(current))
            if environment_scores:
                self._add_environment_rewards(own, transcripts.conversations(responses.response), places)
            added = torch.tensor(own.totals, device=self._device)
            if self._experiment.models["reward"].parameters:
                added = added.nan_to_num()  # the model scores every response
        for process_group in (groups.tp, groups.pp):
            if rows:
                all_reduce(added, process_group)
        unscored = int(added.isnan().sum()) if groups.place.leads_replica else 0
        return Rewards(scores + added, *self._logged(groups, current, own, unscored, scores.shape[1]))

    def _add_environment_rewards(
        self, scores: Scores, conversations: list[list[Conversation]], places: list[str]
    ) -> None:
        name = split_reference(str(self._experiment.config.tools.environment))[1]
        for totals, group, place in zip(scores.totals, conversations, places):
            for member, reward in enumerate(each.reward for each in group):
                if isinstance(reward, str):
                    message = f"{name}.get_reward failed on {place}: {reward}"
                    scores.failed_calls += 1
                    reward = error_score(self._settings, message)
                if reward is not None:
                    totals[member] = reward + (0.0 if math.isnan(totals[member]) else totals[member])
                    scores.parts.setdefault(name, []).append(reward)

    def _trainer_state(self, current: Round) -> dict[str, Any]:
        experiment, done = self._experiment, current.iteration - (current.split == "train")
        minibatches, rows = experiment.config.algorithm.minibatches, experiment.inputs.data["train"].rows
        following = done + 1, experiment.iterations + 1
        updates, all_updates = (experiment.updates_before(each, minibatches) for each in following)
        epoch, epochs = (experiment.batch_positions(each).start / rows for each in following)
        return trainer_state(updates, all_updates, epoch, epochs)

    def _logged(
        self, groups: Groups, current: Round, own: Scores, unscored: int, responses: int
    ) -> tuple[dict[str, float], dict[int, dict[str, Any]]]:
        """The metrics and the samples' extra values, from all replicas."""
        first = groups.layout.rows(groups.place.dp, len(current.positions)).start
        limit = sample_limit(self._experiment.config, current, responses)
        numbered = (((first + row) * responses + member, each) for (row, member), each in own.extras.items())
        extras = [(number, values) for number, values in numbered if number < limit]
        values = {f"reward/{name}": each for name, each in own.parts.items()}
        values |= {
            f"reward/{name}" if name in _OUR_METRICS else name: each for name, each in own.metrics.items()
        }
        sums = {name: (math.fsum(each), len(each)) for name, each in values.items()}
        failed, missing, logged, kept = zip(
            *gather_json([own.failed_calls, unscored, sums, extras], groups, self._device)
        )
        metrics: dict[str, float] = {}
        for name in sorted(set().union(*logged)):
            total, count = map(math.fsum, zip(*(each[name] for each in logged if name in each)))
            metrics[name] = Mean(total / count, count)
        if self._settings.error_score is not None:
            metrics["reward_errors"] = sum(failed)
        if sum(missing):
            metrics["reward_unscored"] = sum(missing)
        return metrics, {number: values for each in kept for number, values in each}

    def _retokenize(
        self, decoded: list[Group], rows: list[Row], max_tokens: int, add_end: bool
    ) -> list[list[int]]:
        stops = self._experiment.inputs.stop_tokens
        return [
            retokenize(
                self._tokenizer,
                group["prompt"],
                group["texts"][member],
                row.arguments or {},
                turns=group["messages"][member] if "messages" in group else None,
                close=add_end and ids[-1] in stops,
                max_tokens=max_tokens,
            )
            for group, row in zip(decoded, rows)
            for member, ids in enumerate(group["ids"])
        ]
