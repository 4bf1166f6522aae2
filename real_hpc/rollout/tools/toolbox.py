"""Runs tool calls in the process pool, and keeps track of which worker holds which environment.

An environment is lost when its worker is replaced, and when the job restarts. The toolbox then rebuilds it:
it resets the environment with the same seed, and repeats the same calls.
"""

import dataclasses
import functools
import zlib
from collections import Counter
from typing import Any, NamedTuple

from real_hpc.core.config import ToolsConfig
from real_hpc.core.errors import UserError, suggestion, warn
from real_hpc.rollout.episodes import Episode, seed_of
from real_hpc.rollout.tools.user_tools import DESCRIBE, FINISH, RESET
from real_hpc.user_code.background import BackgroundPool, Task
from real_hpc.user_code.pool import Call, Outcome, ProcessPool

FIRST_WORKERS = 2
MOST_ASYNC_CALLS = 1024
RESET_ATTEMPTS = 3


class Output(NamedTuple):
    text: str
    problem: str | None = None
    """The problem is `malformed`, `failed` or `timed_out`."""
    length: int | None = None
    """The whole output's length in characters, if `text` is shortened."""
    items: list[Any] | None = None
    """The tool's result, if it is a list. As in TRL, rewards get the list in place of the text."""

    @staticmethod
    def of_error(message: str, problem: str) -> "Output":
        return Output(str({"error": message}), problem)  # This is TRL's form.


def _output_of(outcome: Outcome) -> Output:
    if outcome.error:
        return Output.of_error(outcome.error, "timed_out" if outcome.timed_out else "failed")
    return Output(**outcome.result)


def _checksum(output: Output) -> int:
    return zlib.crc32(output.text.encode())


class Toolbox:
    """`describe`, `reset`, `use` and `finish` return tasks, which `start` runs on the pool's thread."""

    def __init__(self, settings: ToolsConfig) -> None:
        self._settings = settings
        self._most_workers = settings.workers or 1
        self._first_workers = min(FIRST_WORKERS, self._most_workers)
        self._pool = ProcessPool(
            "real_hpc.rollout.tools.user_tools:load_functions",
            dataclasses.asdict(settings),
            workers=self._first_workers,
            most_workers=self._most_workers,
            concurrency=MOST_ASYNC_CALLS,
            timeout_seconds=settings.timeout_seconds,
        )
        background = BackgroundPool(self._pool)
        self.start = background.start
        self.close = background.close
        self._worker_by_key: dict[int, int] = {}
        self._environment_counts: Counter[int] = Counter()

    @functools.cached_property
    def _tools(self) -> dict[str, tuple[int, dict[str, Any]]]:
        described = enumerate(self._pool.descriptions())
        return {each["name"]: (number, each) for number, each in described if "name" in each}

    def describe(self) -> Task[dict[str, Any]]:
        [outcome] = yield [Call(DESCRIBE, {})]
        if outcome.error:
            raise UserError(outcome.error)
        return outcome.result

    def reset(self, episode: Episode) -> Task[str | None]:
        """Makes the response's environment, and returns its observation."""
        request = {"instance": episode.trajectory.key, "seed": episode.seed, "row": episode.cells}
        for attempt in range(RESET_ATTEMPTS):
            [outcome] = yield [Call(RESET, request, self._assigned_worker(episode), attempt > 0)]
            if not outcome.error:
                return outcome.result["observation"]
        raise UserError(f"the environment's reset failed on {episode.place}: {outcome.error}")

    def use(self, episode: Episode, calls: list[dict[str, Any]]) -> Task[list[Output]]:
        """Runs one turn's calls: the functions concurrently, and then the environment's methods in order."""
        outputs = {}
        functions = {}
        methods = {}
        for at, call in enumerate(calls):
            name = call["name"]
            seed = seed_of(episode.trajectory.key, len(episode.trajectory.replies), at)
            request = {"arguments": call["arguments"], "seed": seed}
            if name not in self._tools:
                message = f"Tool {name:.80} not found.{suggestion(name, self._tools)}"
                outputs[at] = Output.of_error(message, "malformed")
            elif self._tools[name][1]["is_method"]:
                methods[at] = name, request
            else:
                functions[at] = Call(self._tools[name][0], request)
        outcomes = yield list(functions.values())
        outputs |= {at: _output_of(outcome) for at, outcome in zip(functions, outcomes)}
        for at, (name, request) in methods.items():
            outcome = yield from self._on_instance(episode, self._tools[name][0], request)
            outputs[at] = _output_of(outcome)
            if not outcome.error:  # A call that hung or killed its worker would do so again.
                episode.trajectory.history.append([name, request, _checksum(outputs[at])])
        return [outputs[at] for at in range(len(calls))]

    def finish(self, episode: Episode, *, scores: bool) -> Task[None]:
        """Stores the environment's attributes, and with `scores` its reward. Then deletes the environment."""
        trajectory = episode.trajectory
        request = {"seed": seed_of(trajectory.key), "scores": scores}
        outcome = yield from self._on_instance(episode, FINISH, request)
        trajectory.reward = outcome.error or outcome.result["reward"]
        if outcome.error and scores:  # The reward functions may still read the attributes.
            had_diverged = trajectory.has_diverged
            trajectory.has_diverged = True  # A rebuild that differs must not cancel the failure's score.
            outcome = yield from self._on_instance(episode, FINISH, request | {"scores": False})
            trajectory.has_diverged = had_diverged
        trajectory.attributes = outcome.result["attributes"] if outcome.result else {}
        trajectory.history = []
        self._environment_counts[self._worker_by_key.pop(episode.trajectory.key)] -= 1

    def _assigned_worker(self, episode: Episode) -> int:
        """Plain methods block their worker, so environments with them are spread over all workers."""
        if episode.trajectory.key not in self._worker_by_key:
            blocks = self._pool.descriptions()[RESET]["blocks"]
            # The first workers are left to the functions.
            first = self._first_workers if self._settings.functions else 0
            workers = range(first, first + (self._most_workers if blocks else self._first_workers))
            worker = min(workers, key=self._environment_counts.__getitem__)
            self._worker_by_key[episode.trajectory.key] = worker
            self._environment_counts[worker] += 1
        return self._worker_by_key[episode.trajectory.key]

    def _on_instance(self, episode: Episode, function: int, request: dict[str, Any]) -> Task[Outcome]:
        call = Call(function, request | {"instance": episode.trajectory.key}, self._assigned_worker(episode))
        [outcome] = yield [call]
        while outcome == Outcome():  # The worker does not have the environment.
            yield from self._rebuild(episode)
            [outcome] = yield [call._replace(runs_alone=True)]
        return outcome

    def _rebuild(self, episode: Episode) -> Task[None]:
        """The environment may be lost again meanwhile, which the caller's next call shows."""
        yield from self.reset(episode)
        history = episode.trajectory.history
        for entry in list(history):
            name, request, checksum = entry
            if name not in self._tools:
                raise UserError(f"the environment no longer has {name}, which a queued response has called")
            request = request | {"instance": episode.trajectory.key}
            [outcome] = yield [Call(self._tools[name][0], request, self._assigned_worker(episode), True)]
            if outcome == Outcome():
                return
            if outcome.error:
                history.remove(entry)
            if _checksum(_output_of(outcome)) != checksum and not episode.trajectory.has_diverged:
                episode.trajectory.has_diverged = True
                warn(
                    f"the environment for {episode.place} was rebuilt, and {name} then gave another output "
                    "than the model has seen, so this response gets no reward; reward_unscored counts it"
                )
