"""The master's side of the rollout queue: which groups sample in which round, and which form a batch.

A group is known by its prompt's position in the data. Its tokens are in the workers' `GroupStore`.
Every decision here follows from the config and the tokens. docs/rollouts.md gives the rules.
A synchronous run has no part that samples ahead, so its groups are ready as soon as they are started.
"""

import copy
import math
import statistics
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from real_hpc.core.errors import NoBatch, UserError
from real_hpc.core.manifest import DrawState, Manifest, QueueState
from real_hpc.data.store import draw_of
from real_hpc.experiment import Experiment
from real_hpc.planning.plans.compiler import Part
from real_hpc.planning.plans.plan import Plan
from real_hpc.planning.plans.steps import Step, iteration_parts
from real_hpc.rollout.prompts import PromptChooser
from real_hpc.rollout.rounds import Round, ScoringOrder

MODEL_SCORE_TOLERANCE = 1e-4
"""A model's scores of equal responses differ by rounding, and the rounding depends on the plan."""
_ALL_RETIRED = (
    "no prompt is left, because data.retire_above has retired them all. The run is saved, and "
    "`real-hpc export` gives its model. Resume with another data.path, or with data.retire_above=null"
)


def saved_queue(experiment: Experiment, manifest: Manifest) -> QueueState | None:
    later = [period for period in experiment.inputs.periods if period.iteration >= manifest.iteration]
    return None if any(period.empties_queue for period in later) else copy.deepcopy(manifest.queue)


class CannotSampleAhead(UserError):
    def __init__(self, call: str, action: str) -> None:
        super().__init__(
            f"{call} {action}. With rollout.* settings its responses are sampled ahead, so it must call "
            'model.generate(batch["prompt"]) exactly once, and use the model for nothing else'
        )


def check_request_ahead(call: str, *, earlier_uses: int, greedy: bool, has_own_prompts: bool) -> None:
    """Refuses a use of `model.generate` that asks for something other than what the queue has sampled."""
    if greedy:
        raise CannotSampleAhead(call, "decodes greedily")
    if earlier_uses:
        raise CannotSampleAhead(call, "generates twice")
    if has_own_prompts:
        raise CannotSampleAhead(call, "changes the prompts")


class QueueResult(NamedTuple):
    metrics: dict[str, float]
    rows_taken: int | None = None
    state: QueueState | None = None
    draws: DrawState | None = None
    """`rows_taken`, `state` and `draws` go into the manifest of this iteration's checkpoint."""


class RoundResult(Protocol):
    finished: list[int]
    rewards: list[list[float]]
    named_scores: list[list[dict[str, float | None]]]


class RolloutQueue:
    def __init__(
        self,
        experiment: Experiment,
        plan: Plan,
        manifest: Manifest,
        send: Callable[[Round, list[Step]], list[int]],
        wait_for: Callable[[int], RoundResult],
    ) -> None:
        """`send` returns the numbers of the steps that it sent, and `wait_for` returns a step's result."""
        self._experiment = experiment
        self._send = send
        self._wait_for = wait_for
        settings = experiment.config.rollout
        self._settings = settings
        self._size = experiment.config.batch_size
        self._parts = iteration_parts(experiment.workload, plan)
        self._samples_ahead = Part.SAMPLING in self._parts
        self._iteration = manifest.iteration
        self._state = saved_queue(experiment, manifest) or QueueState(self._iteration + 1)
        self._next_row = self._state.next_row or experiment.batch_positions(self._state.next_round).start
        self._prompts = PromptChooser(experiment, manifest, self._next_row)
        self._end_row = experiment.batch_positions(experiment.iterations).stop
        # A run of whole epochs starts no row past its last row, because that could overtake a slower row.
        may_overtake = settings.round_tokens and not settings.drop_equal_rewards
        if self._samples_ahead and not (may_overtake and experiment.config.iterations is None):
            self._end_row = sys.maxsize
        # A source with short responses would otherwise overtake the others, and exceed its share of a batch.
        if not (may_overtake and experiment.config.data.weights):
            self._state.due_sources = None
        elif self._state.due_sources is None:
            queued = self._state.ready + self._state.unfinished
            self._state.due_sources = list(map(self._prompts.source_of, queued))
        self._failure = ""
        self._scored_batches: list[list[list[float]]] = []
        has_model = (
            settings.drop_equal_rewards
            and experiment.workload.model_of(experiment.graph.producers["reward"]).parameters
        )
        self._tolerance = MODEL_SCORE_TOLERANCE if has_model else 0.0

    def send_iteration(self, iteration: int) -> QueueResult:
        """Returns once all the iteration's steps are sent. To send them, it waits for the rounds' results."""
        if self._failure:
            raise NoBatch(self._failure)
        self._iteration = iteration
        self._scored_batches = []
        first_round = self._state.next_round
        self._send_part(Part.OPENING)
        order = list(self._parts)
        if self._samples_ahead and order.index(Part.TRAINING) < order.index(Part.SAMPLING):
            self._fill(iteration, 1)  # This samples only for a run's first batch.
            positions, numbers = self._train()
            self._fill(iteration + 1, self._settings.staleness)
            self._send_part(Part.CLOSING)
        else:
            self._fill(iteration, 1 + self._settings.staleness)
            self._send_part(Part.CLOSING)
            positions, numbers = self._train()
        # The batch's rewards count only now, because the plan decides whether it trains before it samples.
        if self._prompts.retires and not self._settings.drop_equal_rewards:
            self._prompts.observe(positions, self._wait_for_rewards(numbers))
        state = copy.deepcopy(self._state)
        state.next_row = self._next_row
        rows_taken = min(map(draw_of, state.positions), default=self._next_row)
        draws = self._prompts.state(self._next_row)
        metrics = self._prompts.metrics()
        if not self._samples_ahead:
            return QueueResult(metrics, rows_taken, None, draws)
        metrics |= {"rounds": state.next_round - first_round, "queued_groups": len(state.positions)}
        return QueueResult(self._scoring_metrics() | metrics, rows_taken, state, draws)

    def _send_part(self, part: Part, positions: Sequence[int] = (), **details: Any) -> list[int]:
        if part not in self._parts:
            return []
        current = Round(
            self._iteration, "train", list(positions), None, part, self._state.positions, **details
        )
        return self._send(current, self._parts[part])

    def _run_part(self, part: Part, positions: list[int], **details: Any) -> RoundResult:
        """Sends a part, and waits for the result of its one call."""
        numbered = zip(self._send_part(part, positions, **details), self._parts[part])
        [number] = (number for number, step in numbered if step.kind == "call")
        return self._wait_for(number)

    def _wait_for_rewards(self, numbers: list[int]) -> list[list[float]]:
        """Takes the numbers of the training part's steps. Training goes on while this waits."""
        scorer = self._experiment.graph.producers["reward"]
        numbered = zip(numbers, self._parts[Part.TRAINING])
        [number] = (number for number, step in numbered if step.kind == "call" and step.call == scorer)
        return self._wait_for(number).rewards

    def _train(self) -> tuple[list[int], list[int]]:
        """Returns the batch's positions, and the numbers of the steps that were sent."""
        state = self._state
        size = len(self._experiment.batch_positions(self._iteration))
        positions = self._ready_in_turn()[:size]
        if len(positions) < size:
            raise NoBatch(self._failure or _ALL_RETIRED)
        scores = state.scores[:size] or None
        named_scores = []
        if state.named_scores:
            named_scores = [state.named_scores.pop(str(position), []) for position in positions]
        numbers = self._send_part(Part.TRAINING, positions, scores=scores, named_scores=named_scores)
        trained = set(positions)
        state.ready = [position for position in state.ready if position not in trained]
        del state.scores[:size]
        if state.due_sources:
            del state.due_sources[:size]
        return positions, numbers

    def _ready_in_turn(self) -> list[int]:
        """The rows of the next batches, up to the first whose source has no group ready."""
        state = self._state
        if state.due_sources is None:
            return state.ready
        ready = self._by_source(state.ready)
        positions = []
        for source in state.due_sources:
            if not ready[source]:
                break
            positions.append(ready[source].popleft())
        return positions

    def _by_source(self, positions: list[int]) -> defaultdict[int, deque[int]]:
        """All groups count as one source, unless every batch must hold the sources' shares."""
        by_source = defaultdict[int, deque[int]](deque)
        for position in positions:
            source = 0 if self._state.due_sources is None else self._prompts.source_of(position)
            by_source[source].append(position)
        return by_source

    def _fill(self, first_iteration: int, batches: int) -> None:
        """Runs rounds until this many iterations from `first_iteration` on have a batch, or gives up."""
        state = self._state
        for batch in range(batches):
            earlier = len(self._scored_batches)
            while len(self._ready_in_turn()) < (batch + 1) * self._size and not self._failure:
                if len(self._scored_batches) - earlier == self._settings.max_rounds:
                    # The batch of an iteration past the run's end matters only if the run is extended.
                    if first_iteration + batch <= self._experiment.iterations:
                        self._failure = self._no_batch_message(first_iteration + batch)
                    return
                if len(state.unscored) >= self._size:
                    self._score()
                elif state.unfinished or self._has_next_row():
                    self._sample(first_iteration)
                else:
                    return

    def _has_next_row(self) -> bool:
        return self._next_row < self._end_row and self._prompts.has_row(self._next_row)

    def _sample(self, next_batch: int) -> None:
        """`next_batch` is the iteration that will train on the first ready groups."""
        state = self._state
        started = self._prompts.take(range(self._next_row, min(self._next_row + self._size, self._end_row)))
        state.unfinished += started
        self._next_row += len(started)
        if state.due_sources is not None:
            state.due_sources += map(self._prompts.source_of, started)
        finished = set(state.unfinished)
        if self._samples_ahead:
            details = {"number": state.next_round, "scoring_orders": self._scoring_orders(next_batch)}
            finished = set(self._run_part(Part.SAMPLING, state.unfinished, **details).finished)
        following = state.unscored if self._settings.drop_equal_rewards else state.ready
        following += sorted(finished)
        state.unfinished = [position for position in state.unfinished if position not in finished]
        state.next_round += 1

    def _scoring_orders(self, next_batch: int) -> list[ScoringOrder]:
        state = self._state
        if self._settings.drop_equal_rewards:  # The rewards decide whether this iteration scores more.
            room = self._size - len(state.unscored)
            return [ScoringOrder(list(state.unfinished), [self._iteration] * room)]
        iterations = defaultdict(list)
        for place, source in enumerate(state.due_sources or [0] * len(state.positions)):
            iterations[source].append(next_batch + place // self._size)
        last = self._experiment.iterations
        orders = []
        for source, positions in self._by_source(state.unfinished).items():
            free = iterations[source][-len(positions) :]  # The source's ready groups have its first places.
            orders.append(ScoringOrder(list(positions), [each for each in free if each <= last]))
        return orders

    def _score(self) -> None:
        """Groups are scored a whole batch at a time, so that every transfer has the planned shape."""
        state = self._state
        positions = state.unscored[: self._size]
        result = self._run_part(Part.SCORING, positions)
        self._scored_batches.append(result.rewards)
        self._prompts.observe(positions, result.rewards)
        del state.unscored[: self._size]
        for position, scores, named in zip(positions, result.rewards, result.named_scores, strict=True):
            if self._rewards_differ(scores):
                state.ready.append(position)
                state.scores.append([None if math.isnan(score) else score for score in scores])
                if any(named):
                    state.named_scores = state.named_scores or {}
                    state.named_scores[str(position)] = named

    def _scoring_metrics(self) -> dict[str, float]:
        groups = [scores for batch in self._scored_batches for scores in batch]
        if not groups:
            return {}
        scored = [score for scores in groups for score in scores if not math.isnan(score)]
        return {
            "scored_groups": len(groups),
            "dropped_groups": sum(not self._rewards_differ(scores) for scores in groups),
            "reward_before_dropping": statistics.fmean(scored or [math.nan]),
        }

    def _no_batch_message(self, iteration: int) -> str:
        found = len(self._state.ready) % self._size
        rounds = self._settings.max_rounds
        return (
            f"after {rounds} rounds of {self._size} scored groups, iteration {iteration}'s batch has only "
            f"{found} whose rewards differ. The prompts are too easy or too hard, or the reward is constant. "
            "Resume with another reward, a higher rollout.max_rounds, or rollout.drop_equal_rewards=false"
        )

    def _rewards_differ(self, scores: list[float]) -> bool:
        known = [score for score in scores if not math.isnan(score)] or [0.0]
        return not math.isclose(min(known), max(known), rel_tol=self._tolerance, abs_tol=self._tolerance)
