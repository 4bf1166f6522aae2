"""Scores groups of responses with the weighted sum of the reward functions."""

import functools
import itertools
import math
import re
import time
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from real_hpc.core.config import RewardConfig
from real_hpc.core.errors import UserError, warn
from real_hpc.core.retries import LASTING_ERRORS, growing_pauses
from real_hpc.rewards.signatures import DecodedGroup, distinct_names, request_for
from real_hpc.user_code.background import BackgroundPool, Result, Task
from real_hpc.user_code.pool import Call, Outcome, ProcessPool

# The clients of httpx, aiohttp and the model providers have exceptions of their own.
_PASSING_ERROR = re.compile(
    "OSError|Connect|Timeout|TransportError|RateLimit|Unavailable|Overloaded|ServerError"
)
_PASSING_STATUS = re.compile(r"\b(408|429|50[0234])\b")


def _may_pass(outcome: Outcome) -> bool:
    types = " ".join(outcome.error_types)
    if {kind.__name__ for kind in LASTING_ERRORS} & set(outcome.error_types):
        return False
    if re.search("HTTPError|StatusError|ResponseError", types) and _PASSING_STATUS.search(str(outcome.error)):
        return True
    return bool(_PASSING_ERROR.search(types))


def trainer_state(updates_done: int, all_updates: int, epoch: float, epochs: float) -> dict[str, Any]:
    """The fields of Transformers' `TrainerState` that have a meaning here."""
    return {
        "global_step": updates_done,
        "max_steps": all_updates,
        "epoch": epoch,
        "num_train_epochs": math.ceil(epochs),
        "log_history": [],
        "is_world_process_zero": True,
        "is_local_process_zero": True,
    }


class FunctionCall(NamedTuple):
    function: int
    members: range
    """The group's responses that the call scores."""
    request: Any
    outcome: Future[Outcome]


class CallResult(NamedTuple):
    """What a call gave. It may travel to another replica as JSON."""

    function: int
    first_member: int
    scored: dict[str, Any]
    """A `signatures.Scored`. If the call failed, it has only `scores`."""
    has_failed: bool


@dataclass
class Scores:
    totals: list[list[float]] = field(default_factory=list)
    """The sums [rows, responses], with NaN where every function returned None."""
    failed_calls: int = 0
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """The values that functions gave to `log_metric`."""
    parts: dict[str, list[float]] = field(default_factory=dict)
    """Each function's unweighted scores under NAME, and its dicts' other values under NAME/KEY."""
    extras: dict[tuple[int, int], dict[str, Any]] = field(default_factory=dict)
    """What functions gave to `log_extra`, by row and response."""
    by_name: dict[tuple[int, int], dict[str, float | None]] = field(default_factory=dict)
    """Each function's unweighted score, by row and response. It is None if the function does not apply."""
    seconds_per_response: float | None = None
    """The time that the functions took in one process, if they ran while groups still decoded."""


class FunctionPool:
    def __init__(self, settings: RewardConfig, label_key: str | None = None) -> None:
        self._settings = settings
        self._has_unscored = False
        self._weights = settings.weights or [1.0] * len(settings.function)
        self._pool = ProcessPool(
            "real_hpc.rewards.signatures:load_functions",
            [settings.function, settings.reward_kwargs, label_key],
            workers=settings.workers,
            concurrency=settings.concurrency,
            timeout_seconds=settings.timeout_seconds,
        )
        self._background = BackgroundPool(self._pool)
        self._scored_responses = 0.0
        self._taken_totals = 0.0, 0.0

    def close(self) -> None:
        self._background.close()

    @functools.cached_property
    def _descriptions(self) -> list[dict[str, Any]]:
        def describe() -> Task[list[dict[str, Any]]]:
            yield []
            return self._pool.descriptions()

        return _result_of(self._background.start(describe()))

    def descriptions(self) -> list[dict[str, Any]]:
        """Each function's `RewardFunction.description`."""
        return self._descriptions

    @property
    def takes_queries(self) -> bool:
        return any(description["takes_queries"] for description in self.descriptions())

    def take_busy_seconds(self) -> tuple[float, float]:
        """The workers' busy seconds since this was last asked, and the responses that they scored."""
        totals = self._pool.busy_seconds, self._scored_responses
        seconds, responses = (now - earlier for now, earlier in zip(totals, self._taken_totals))
        self._taken_totals = totals
        return seconds, responses

    def begin(
        self, group: DecodedGroup, state: dict[str, Any], *, only_first: bool = False
    ) -> list[FunctionCall]:
        """Starts every function on every response, or once on the group. Any thread may call this.

        `state` comes from `trainer_state`.
        """
        calls = []
        for function, description in enumerate(self.descriptions()):
            size = 1 if description["per_response"] else len(group["texts"])
            for start in range(0, 1 if only_first else len(group["texts"]), size):
                request = [request_for(group, slice(start, start + size)), state]
                calls.append(self._start(function, range(start, start + size), request))
        return calls

    def _start(self, function: int, members: range, request: Any) -> FunctionCall:
        def task() -> Task[Outcome]:
            [outcome] = yield [Call(function, request)]
            self._scored_responses += len(members) / len(self._weights)
            if outcome.timed_out and self._settings.function[function] == "math":
                # A tower of powers can stall math-verify, and TRL then gives 0 too.
                return Outcome({"scores": [0.0]})
            return outcome

        return FunctionCall(function, members, request, self._background.start(task()))

    def outcomes(self, groups: Sequence[list[FunctionCall]]) -> Iterator[tuple[int, FunctionCall, Outcome]]:
        """Yields each call with its group's index as soon as it ends. Passing errors are tried again."""
        waiting = [(index, call) for index, calls in enumerate(groups) for call in calls]
        pauses = growing_pauses(1, 60, factor=2)
        for retries_left in reversed(range(self._settings.retries + 1)):
            failed = []
            by_future = {call.outcome: (index, call) for index, call in waiting}
            ended = [future for future in by_future if future.done()]  # `as_completed` would shuffle these
            for future in itertools.chain(ended, as_completed(by_future.keys() - ended)):
                outcome = _result_of(future)
                if retries_left and _may_pass(outcome):
                    failed.append(by_future[future])
                else:
                    yield *by_future[future], outcome
            if not failed:
                return
            pause = next(pauses)
            error = failed[0][1].outcome.result().error
            warn(f"{len(failed)} reward calls will be tried again in {pause:g} s: {error}")
            time.sleep(pause)
            waiting = [(at, self._start(call.function, call.members, call.request)) for at, call in failed]

    def results(self, groups: Sequence[list[FunctionCall]], places: Sequence[str]) -> list[list[CallResult]]:
        """Waits for each group's calls, and reports those that fail. `places` name the groups' rows."""
        results: list[list[CallResult]] = [[] for _ in groups]
        for index, call, outcome in self.outcomes(groups):
            if cause := failure_of(outcome):
                reference = self._settings.function[call.function]
                message = failure_message(reference, places[index], cause)
                if "MissingArgument" in outcome.error_types and self._settings.error_score is None:
                    raise UserError(message)  # Advice to set an error_score would be refused next.
                error_score(self._settings, message)
            scored = outcome.result or {"scores": [outcome.error] * len(call.members)}
            results[index].append(CallResult(call.function, call.members.start, scored, bool(cause)))
        return results

    def score(self, groups: list[DecodedGroup], places: list[str], state: dict[str, Any]) -> Scores:
        results = self.results([self.begin(group, state) for group in groups], places)
        return self.total(dict(enumerate(results)), places, [len(group["texts"]) for group in groups])

    def total(
        self,
        results: dict[int, list[CallResult]],
        places: list[str],
        sizes: list[int],
        unscorable: Container[tuple[int, int]] = (),
    ) -> Scores:
        """`places` and `sizes` describe all rows. A row that is not in `results` gets no score.

        Nor do the `unscorable` rows and members, which the functions see as parts of their groups.
        """
        scores = Scores()
        terms: dict[tuple[int, int], list[float]] = defaultdict(list)
        names = distinct_names([description["name"] for description in self.descriptions()])
        # The order is fixed, so that timing cannot change the rounding.
        ordered = [(row, result) for row, own in results.items() for result in own]
        ordered.sort(key=lambda pair: (pair[1].function, pair[0], pair[1].first_member))
        for row, (function, first_member, scored, has_failed) in ordered:
            scores.failed_calls += has_failed
            members = range(first_member, first_member + len(scored["scores"]))
            for member, value in zip(members, scored["scores"]):
                if (row, member) in unscorable:
                    value = None
                elif isinstance(value, str):
                    value = self._settings.error_score
                scores.by_name.setdefault((row, member), {})[names[function]] = value
                if value is not None:
                    terms[row, member].append(self._weights[function] * value)
                    scores.parts.setdefault(names[function], []).append(value)
            if all((row, member) in unscorable for member in members):
                continue
            for name, value in scored.get("details", []):
                if math.isfinite(value):
                    scores.parts.setdefault(f"{names[function]}/{name}", []).append(value)
            for name, value in scored.get("metrics", []):
                if not math.isnan(value):
                    scores.metrics.setdefault(name, []).append(value)
            for name, values in scored.get("extras", {}).items():
                for member, value in zip(members, values):
                    scores.extras.setdefault((row, member), {})[name] = value
        scores.totals = [
            [sum(terms[row, member] or [math.nan]) for member in range(size)]
            for row, size in enumerate(sizes)
        ]
        unscored = [
            places[row]
            for row in sorted(results)
            for member, total in enumerate(scores.totals[row])
            if math.isnan(total) and (row, member) not in unscorable
        ]
        if unscored and not self._has_unscored:
            warn(f"every reward function returned None for {unscored[0]}; reward_unscored counts these")
            self._has_unscored = True
        return scores


def _result_of(future: Future[Result]) -> Result:
    try:
        return future.result()
    except UserError as error:
        raise UserError(f"reward.function: {error}") from None


def error_score(settings: RewardConfig, failure: str) -> float:
    """Reports a failure, which ends the run unless `reward.error_score` is set."""
    if settings.error_score is None:
        raise UserError(f"{failure}. Fix it, or set reward.error_score to continue with that score")
    warn(failure)
    return settings.error_score


def failure_of(outcome: Outcome) -> str | None:
    """Why a call failed, or the first of its values that is invalid."""
    return outcome.error or next((each for each in outcome.result["scores"] if isinstance(each, str)), None)


def failure_message(reference: str, place: str, cause: str) -> str:
    hint = " (reward.timeout_seconds)" if cause.startswith("it timed out") else ""
    return f"the reward {reference} failed on {place}: {cause}{hint}"
