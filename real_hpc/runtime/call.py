"""One call on one rank: the `Model` and the `Context` that its interface function is given."""

import functools
import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from real_hpc.backend.device import upload
from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.graph import HEADS, ModelFunctionCallDef
from real_hpc.core.interface import Batch, Loss
from real_hpc.experiment import Experiment
from real_hpc.metrics.batch import Extras
from real_hpc.metrics.totals import SUMMED
from real_hpc.parallel.groups import ProcessGroups
from real_hpc.parallel.row_transfer import DTYPES, MAX_DIMENSIONS
from real_hpc.parallel.sharing import Mean, mean_over_replicas
from real_hpc.planning.plans.batching import Batching, Budget, batching_of
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.rollout.batch import BatchTrajectories, padded_responses
from real_hpc.rollout.driver import Driver
from real_hpc.rollout.queue import CannotSampleAhead
from real_hpc.rollout.rounds import Round
from real_hpc.rollout.routes import routes_to_replay
from real_hpc.rollout.sampler_check import check_a_skipped_group, check_gap, with_gap
from real_hpc.rollout.scoring import Responses, Scorer
from real_hpc.runtime.hosted import HostedModel, ShardedModel
from real_hpc.training.balancing import Balancer
from real_hpc.training.optimizer import lr_ratio
from real_hpc.training.pipeline import Pipeline
from real_hpc.training.routes import routed_layers
from real_hpc.training.rows import Rows
from real_hpc.training.training import Minibatch, measure_loss, update

_SAMPLED = "the sampled tokens"


MOST_STATE_BYTES = 2**23
"""The limit on a call's `context.state` as JSON, which the master receives in every iteration."""


def oversized_state(states: dict[str, str]) -> str | None:
    """The error that ends the run if a state is too large. `states` are JSON texts, keyed by call."""
    for call, state in states.items():
        if len(state) > MOST_STATE_BYTES:
            return (
                f"{call}'s context.state has {len(state) / 2**20:.1f} MiB as JSON, over the limit of "
                f"{MOST_STATE_BYTES // 2**20} MiB. The run is saved. Keep less there, and resume --new-code"
            )
    return None


def check_state_survives_a_restart(value: Any, place: str) -> None:
    """JSON would silently turn the key 3 into "3", and the call would then miss what it had kept."""
    if isinstance(value, dict):
        for name, item in value.items():
            if not isinstance(name, str):
                raise UserError(f"{place} has the key {name!r}, and a checkpoint keeps only texts as keys")
            check_state_survives_a_restart(item, f"{place}[{name!r}]")
    elif isinstance(value, list | tuple):
        for item in value:
            check_state_survives_a_restart(item, place)
    elif not isinstance(value, str | int | float | None):
        raise UserError(f"{place} holds a {type(value).__name__}, and a checkpoint keeps only JSON values")


@dataclass
class CallContext:
    config: Config
    iteration: int
    state: dict[str, Any]
    groups: ProcessGroups
    first_row: int = 0
    minibatch: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    """How many values each logged `Mean` covers, so that an evaluation can combine its rounds."""

    def mean(self, values: Tensor) -> float:
        return mean_over_replicas(values, self.groups)

    def log(self, /, **metrics: float) -> None:
        self.metrics |= {name: float(value) for name, value in metrics.items()}
        self.counts |= {name: value.count for name, value in metrics.items() if isinstance(value, Mean)}


def _loss_of_sampled(loss: Loss, with_entropy: bool, output: Tensor, data: Batch) -> Batch:
    data = dict(data)
    sampled = data.pop(_SAMPLED)
    if with_entropy:
        data["entropy"] = data["entropy"].where(sampled, 0)
    return loss(output.where(sampled, 0), data)


@dataclass(eq=False, repr=False)
class RunningCall:
    experiment: Experiment
    call: ModelFunctionCallDef
    plan: CallPlan
    hosted: HostedModel
    scorer: Scorer | None
    """Only the reward's calls have a scorer."""
    driver: Driver | None
    """Only generate calls have a driver."""
    current: Round
    trajectories: BatchTrajectories
    context: CallContext

    def __post_init__(self) -> None:
        # Only a sharded model generates, trains, or infers without a scorer.
        self._sharded = cast(ShardedModel, self.hosted)
        self._own_rows = self.current.own_rows(self.context.groups)
        self._batching = batching_of(self.experiment.workload, self.plan)
        self._was_sampled_ahead = self.driver is not None and self.driver.has_sampled_ahead(self.current)
        self._generations = 0
        self._has_samplers_weights = self.call.name == self.experiment.graph.checked_call
        self.sample_extras: Extras = {}
        self.applied_updates = 0
        self.skipped_updates = 0

    @property
    def _pipeline(self) -> Pipeline:
        return self._sharded.pipelines[self.plan.layout]

    def run(self, batch: Batch) -> Batch:
        call = self.call
        if self.current.scores is not None and "reward" in call.outputs:
            scores = [[math.nan if each is None else each for each in group] for group in self.current.scores]
            return {"reward": torch.tensor(scores)[self._own_rows.start : self._own_rows.stop]}
        is_base = call.name in self.experiment.graph.base_calls
        with self._pipeline.stage.without_adapters() if is_base else nullcontext():
            outputs = call.interface(self, batch, self.context) or {}
        if self._was_sampled_ahead and not self._generations:
            raise CannotSampleAhead(call.name, "does not generate")
        if not isinstance(outputs, dict) or set(outputs) != set(call.outputs):
            found = list(outputs) if isinstance(outputs, dict) else type(outputs).__name__
            raise UserError(f"{call.name} must return a dict with the keys {list(call.outputs)}, not {found}")
        for key, value in outputs.items():
            fits = isinstance(value, Tensor) and 0 < value.dim() <= MAX_DIMENSIONS and value.dtype in DTYPES
            if not fits or len(value) != len(self._own_rows):
                raise UserError(
                    f"{call.name}'s output {key!r} must be a tensor with a row for each prompt it was given"
                )
        return {key: value.detach() for key, value in outputs.items()}

    def _require(self, kind: str, prompt: Tensor) -> None:
        if self._was_sampled_ahead and kind != "generate":
            raise CannotSampleAhead(self.call.name, f"calls model.{kind}")
        if kind not in ("infer", self.call.kind):
            raise UserError(f"{self.call.name} calls model.{kind}, so its kind must be {kind!r}")
        if len(prompt) != len(self._own_rows):
            raise UserError(
                f"{self.call.name} must pass model.{kind} all its prompts; "
                "give a row a count of 0 to leave it out"
            )

    def generate(self, prompt: Tensor, *, greedy: bool = False) -> tuple[Tensor, Tensor]:
        self._require("generate", prompt)
        assert self.driver is not None
        groups = self.driver.generate(self.current, prompt, earlier_uses=self._generations, greedy=greedy)
        self._generations += 1
        self.trajectories.add(groups)
        if self._was_sampled_ahead:
            self.context.log(**self.driver.store.age_metrics(groups, self.current.version))
        elif self.call.name == self.experiment.graph.sampling_call:
            self.context.log(**self.driver.draft_metrics())
        responses = len(self.driver.members(self.current))
        response, logprobs = padded_responses(groups, responses, self.experiment.response_width)
        return response.to(prompt.device), logprobs.to(prompt.device)

    def infer(
        self, prompt: Tensor, response: Tensor, *, mark_unscored: bool = False, skip: Tensor | None = None
    ) -> Tensor:
        self._require("infer", prompt)
        self._check_skip(response, skip)
        prompt = self.trajectories.observed(prompt, response)
        if self.scorer is None:
            output = self._infer_tokens(prompt, response, skip)
            return output.where(self.trajectories.loss_mask(response), 0) if self._masks_output else output
        if skip is not None:
            raise UserError(f"{self.call.name}: the reward scores every response, so it takes no `skip`")
        responses = Responses(response, self._batching, lambda: self._infer_tokens(prompt, response))
        scores, metrics, self.sample_extras = self.scorer.score(
            self.call.name, self.plan.layout, self.current, self.trajectories, responses
        )
        if self.experiment.overlong_tokens and self.current.split == "train":
            penalty = self._overlong_penalty(response)
            scores = scores - penalty
            metrics = metrics | {"overlong_penalty": self.context.mean(penalty)}
        # ReMax also scores its baseline, whose metrics must not replace the responses' metrics.
        if self.experiment.graph.producers.get("reward", self.call.name) != self.call.name:
            metrics = {name: value for name, value in metrics.items() if name in SUMMED}
        self.context.log(**metrics)
        if mark_unscored:
            return scores
        return scores.where(~scores.isnan(), scores.nanmean(1, keepdim=True).nan_to_num())

    @property
    def _masks_output(self) -> bool:
        """The runtime masks the output, so that no algorithm can train on a tool's output by accident."""
        return self.trajectories.has_episodes and HEADS[self.call.model] != "score"

    def _overlong_penalty(self, response: Tensor) -> Tensor:
        """DAPO's soft overlong punishment (Yu et al., 2025)."""
        tokens = self.experiment.overlong_tokens
        # What an agent writes does not count toward generation.max_new_tokens.
        counted = (
            self.trajectories.loss_mask(response) if self.experiment.config.agent.function else response >= 0
        )
        excess = counted.sum(2) - (self.experiment.new_tokens - tokens)
        return self.experiment.config.algorithm.overlong_penalty * excess.clamp(0, tokens) / tokens

    def _check_skip(self, response: Tensor, skip: Tensor | None) -> None:
        if skip is not None and (skip.dtype != torch.bool or skip.shape != response.shape[:2]):
            raise UserError(f"{self.call.name}: `skip` must be booleans of the shape [prompts, responses]")

    def _rows(self, prompt: Tensor, response: Tensor, data: Batch, skip: Tensor | None) -> Rows:
        """A generate call can replay only the routes that it has recorded itself."""
        graph = self.experiment.graph
        name = self.call.name
        samplers = [name] if graph.route_readers(name) else graph.route_sources[name]
        stage = self._pipeline.stage
        routes = None
        if samplers and routed_layers(stage):
            routes = [
                routes_to_replay(row, stage) for row in self.trajectories.sources(samplers, prompt, response)
            ]
        marked = self.trajectories.with_segment_starts(response)
        return Rows.of_groups(prompt, marked, data, self._own_rows.start, skip, routes)

    def _infer_tokens(self, prompt: Tensor, response: Tensor, skip: Tensor | None = None) -> Tensor:
        rows = self._rows(prompt, response, {}, skip)
        batching = self._batching
        if self.call.kind == "generate":
            # A generate call's plan budgets for a KV cache, and for passes no larger than a prefill.
            tokens = self.experiment.workload.paging.prefill_tokens
            batching = Batching(1, Budget(tokens, math.inf))
        rows = rows.split_groups() if batching.budget else rows
        needed = rows.select(rows.needed)
        if batching.budget is None or self.call.kind == "generate":
            output = self._pipeline.infer(needed, batching)
        else:
            balancer = self._balancer(needed, response.shape[1])
            output = balancer.returned(self._pipeline.infer(balancer.assigned_rows(), batching))
        output = rows.with_zeros_for_skipped(output)
        return output.view(*response.shape[:2], *output.shape[2:])

    def _balancer(self, rows: Rows, rows_per_prompt: int, minibatches: int = 1) -> Balancer:
        most_prompts = -(-len(self.current.positions) // (self.plan.layout.dp * minibatches))
        return Balancer(rows, most_prompts * rows_per_prompt, self.context.groups, self._pipeline.stage)

    def _minibatch(self, rows: Rows, count: Tensor, number: int) -> Minibatch:
        """Row i of the batch is in minibatch i % minibatches, whichever replica holds or computes the row."""
        chosen = [at for at, row in enumerate(self._own_rows) if row % self.call.minibatches == number]
        rows = rows.select(chosen)
        count = count[upload(torch.tensor(chosen, dtype=torch.long), count.device)]
        if self._batching.budget is None:
            return Minibatch(rows.select(rows.needed), count)
        rows_per_prompt = rows.response.shape[1] if self.call.splits_groups else 1
        rows = rows.split_groups() if self.call.splits_groups else rows
        balancer = self._balancer(rows.select(rows.needed), rows_per_prompt, self.call.minibatches)
        return Minibatch(balancer.assigned_rows(), count)

    def _log_trained_tokens(self, rows: Rows) -> None:
        """As in `tokens`, a prompt counts once for each of its responses."""
        lengths = (rows.response >= 0).sum(2)
        per_row = (lengths + (rows.prompt >= 0).sum(1, keepdim=True) * (lengths > 0)).sum(1)
        mean = self.context.mean(upload(per_row, self._pipeline.stage.device))
        self.context.log(trained_tokens=round(mean * len(self.current.positions)))

    def train(
        self,
        prompt: Tensor,
        response: Tensor,
        loss: Loss,
        data: Batch,
        count: Tensor,
        *,
        entropy: bool = False,
        skip: Tensor | None = None,
    ) -> dict[str, float]:
        self._require("train", prompt)
        self._check_skip(response, skip)
        if entropy and (HEADS[self.call.model] != "lm" or "entropy" in data):
            raise UserError(f"{self.call.name}: entropy=True needs a language model, and no data['entropy']")
        if self._masks_output:
            data = data | {_SAMPLED: self.trajectories.loss_mask(response)}
            loss = functools.partial(_loss_of_sampled, loss, entropy)
        prompt = self.trajectories.observed(prompt, response)
        is_training = self.current.split == "train"
        is_checked = is_training and self._has_samplers_weights
        self._has_samplers_weights = False
        if is_checked:
            sampler = str(self.experiment.graph.sampling_call)
            expected = self.trajectories.fresh_logprobs(sampler, self.current.version, prompt, response)
            if skip is not None:
                rows_in_batch = torch.arange(len(skip), device=skip.device) + self._own_rows.start
                is_first = rows_in_batch[:, None] % self.call.minibatches == 0
                infer = functools.partial(self._infer_tokens, prompt, response)
                check_a_skipped_group(self.context, expected, is_first & ~skip, infer)
                expected.masked_fill_(skip[..., None], math.nan)
            loss, data = with_gap(loss, data, expected)
        rows = self._rows(prompt, response, data, skip)
        minibatches = self.call.minibatches
        batching = self._batching
        pipeline = self._pipeline
        if not is_training:
            rows = rows.split_groups() if batching.budget and self.call.splits_groups else rows
            batching = batching._replace(micro_batches=self.plan.micro_batches * minibatches)
            terms = self.context.mean(count) * len(self.current.positions)
            means = measure_loss(pipeline, Minibatch(rows, count, entropy), loss, batching)
            return {name: Mean(value, terms) for name, value in means.items()}
        if self.call.model == self.experiment.graph.exported_model:
            self._log_trained_tokens(rows)
        adam = self._sharded.adam
        settings = self.experiment.config.optimizer
        peak = settings.peak_lr(self.call.model)
        done = self.experiment.updates_before(self.current.iteration, minibatches)
        total = self.experiment.updates_before(self.experiment.iterations + 1, minibatches)
        results = []
        for number in range(minibatches):
            self.context.minibatch = number
            lr = peak * lr_ratio(settings, done + number, total)
            minibatch = self._minibatch(rows, count, number)._replace(with_entropy=entropy)
            check = functools.partial(check_gap, self.experiment.config, number == 0) if is_checked else None
            results.append(update(pipeline, adam, minibatch, loss, lr, batching, self.plan.recompute, check))
        adam.gather_weights()
        applied = [result for result in results if math.isfinite(result["grad_norm"])] or results
        means = {name: sum(result[name] for result in applied) / len(applied) for name in results[0]}
        # The master reads the norm to find a zero gradient, and a custom call need not log the norm.
        logged = {"grad_norm": means["grad_norm"]}
        if pipeline.expert_load:
            logged |= pipeline.expert_load.take_metrics(pipeline.groups)
        prefix = "critic_" if self.call.model == "critic" else ""
        self.context.log(**{prefix + name: value for name, value in logged.items()})
        skipped = sum(result["skipped_updates"] for result in results)
        self.skipped_updates += int(skipped)
        self.applied_updates += minibatches - int(skipped)
        return means | {"skipped_updates": skipped}
