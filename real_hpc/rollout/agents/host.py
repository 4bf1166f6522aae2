"""Plays episodes with the user's agent, on the rank that leads a generating replica.

The agents run in the process pool. Their requests come through the endpoint, on an event loop that has a
thread of its own. All state here belongs to that thread, except during `end_round`, when the engine is idle.
"""

import asyncio
import functools
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.processes import allow_most_open_files
from real_hpc.core.trajectory import Trajectory
from real_hpc.generation.interface import Request, Turn
from real_hpc.rollout.agents.conversation import Conversation
from real_hpc.rollout.agents.endings import Endings
from real_hpc.rollout.agents.endpoint import Access, Endpoint
from real_hpc.rollout.agents.exchanges import Exchange, Segment, segments_of, write_routes, write_tokens
from real_hpc.rollout.agents.protocol import Answer, ChatRequest
from real_hpc.rollout.episodes import Episode, Sampled, Sampler
from real_hpc.rollout.tools.chat_format import ChatFormat
from real_hpc.user_code.background import BackgroundPool, Task
from real_hpc.user_code.pool import Call, Outcome, ProcessPool

WATCH_SECONDS = 0.05


@dataclass(eq=False)
class _Wanted:
    """A reply that the agent waits for."""

    exchange: Exchange
    request: ChatRequest
    future: asyncio.Future[Answer]


@dataclass(eq=False)
class _Response:
    """One of the engine's responses. It samples a chain of exchanges, which share its cache."""

    exchange: Exchange
    """The latest of them."""
    key: int
    """The name under which the host keeps its cache."""
    next_routed: int
    number: int = field(init=False)
    routed: list[tuple[Trajectory, int]] = field(default_factory=list)
    """Each reply that it has sampled, and how many of its routes are that reply's."""


@dataclass(eq=False)
class _Playing:
    episode: Episode
    conversation: Conversation
    access: Access = field(init=False)
    call: Future[Outcome] = field(init=False)
    has_returned: bool = False
    working_since: float | None = None
    """When the agent started, or got the last reply that it waited for. It is None while the agent waits."""
    seconds: float = 0.0
    wanted: dict[bytes, _Wanted] = field(default_factory=dict)
    """By the names of their exchanges."""
    kept: dict[bytes, int] = field(default_factory=dict)
    """The key under which each exchange that a round has interrupted has left its cache."""

    # These hold for the present round.
    sampler: Sampler | None = None
    """It is None while the episode waits for a round."""
    sampling: dict[bytes, _Response] = field(default_factory=dict)
    parked: dict[bytes, _Response] = field(default_factory=dict)
    """The responses that have ended a turn with each exchange, and still have their caches."""
    gained: dict[bytes, int] = field(default_factory=dict)
    """For each exchange, the tokens that it and the exchanges before it have sampled in this round."""


@dataclass
class _Round:
    sampler: Sampler
    unreleased: set[_Playing] = field(default_factory=set)
    released: list[tuple[Trajectory, list[Segment]]] = field(default_factory=list)
    responses: list[_Response] = field(default_factory=list)
    turns: int = 0
    """How many turns the engine is sampling for unreleased episodes."""


class Host:
    def __init__(self, config: Config, pool: ProcessPool, chat: ChatFormat) -> None:
        self._config = config
        self._chat = chat
        self._pool = BackgroundPool(pool)
        self._playing: dict[int, _Playing] = {}
        self._last_progress = 0.0
        self._endings = Endings(config, chat.stop_tokens[0])
        allow_most_open_files()
        self._endpoint = Endpoint()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._endpoint.open())

    def close(self) -> None:
        self._pool.close()
        self._run(self._endpoint.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def begin_round(self, episodes: list[Episode], sampler: Sampler) -> None:
        self._round = _Round(sampler)
        self._later(self._play, episodes, self._round)

    def end_round(self, routes: dict[int, np.ndarray]) -> None:
        for response in self._round.responses:
            if (own := routes.get(response.number)) is None:
                continue
            for reply, count in response.routed:
                earlier = [] if reply.routes is None else [reply.routes]
                reply.routes = np.concatenate([*earlier, own[:count]])
                own = own[count:]
        for trajectory, segments in self._round.released:
            write_routes(trajectory, segments)
        self._round = _Round(self._round.sampler)

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _later(self, work: Callable[..., None], *arguments: Any) -> None:
        """Hands work to the loop, from any thread. An error in it ends the run."""

        def guarded() -> None:
            try:
                work(*arguments)
            except Exception as error:
                self._round.sampler.fail(error)

        self._loop.call_soon_threadsafe(guarded)

    def _play(self, episodes: list[Episode], current: _Round) -> None:
        self._last_progress = time.monotonic()
        for episode in episodes:
            playing = self._playing.get(episode.trajectory.key) or self._start(episode)
            playing.episode = episode
            playing.sampler = current.sampler
            current.unreleased.add(playing)
            if playing.has_returned:
                self._finish(playing)
                continue
            for wanted in list(playing.wanted.values()):
                self._advance(playing, wanted)
        self._watch(current)

    def _watch(self, current: _Round) -> None:
        if current.unreleased:
            self._loop.call_later(WATCH_SECONDS, self._later, self._watch, current)
            if not current.turns:
                self._end_stall(current)

    def _end_stall(self, current: _Round) -> None:
        """Agents time out only while none gets on, because they may be waiting for each other's processor."""
        settings = self._config.agent
        quiet = time.monotonic() - self._last_progress
        # An agent that waits for the next round may still be about to make another request beside that one.
        has_settled = current.sampler.terms.round_tokens and quiet >= settings.settle_seconds
        if has_settled and all(each.wanted for each in current.unreleased):
            for playing in list(current.unreleased):
                self._pause(playing)
        elif quiet >= settings.timeout_seconds:
            self._last_progress = time.monotonic()
            self._pool.cancel({each.call for each in current.unreleased if each.working_since})

    # The agent's side

    def _start(self, episode: Episode) -> _Playing:
        playing = _Playing(episode, Conversation(self._config, self._chat, episode))
        playing.seconds = episode.trajectory.seconds
        playing.access = self._endpoint.admit(functools.partial(self._ask, playing))
        arguments = episode.cells | {"base_url": playing.access.base_url, "api_key": playing.access.api_key}
        request = {"seed": episode.seed, "arguments": arguments}

        def call() -> Task[Outcome]:
            [outcome] = yield [
                Call(0, request, on_start=functools.partial(self._later, self._begin, playing))
            ]
            return outcome

        playing.call = self._pool.start(call())
        playing.call.add_done_callback(lambda _: self._later(self._end, playing))
        self._playing[episode.trajectory.key] = playing
        return playing

    def _begin(self, playing: _Playing) -> None:
        """The pool starts an episode again if its process was lost. It then gets the same replies again."""
        self._stop_answering(playing)
        playing.conversation.restart()
        playing.working_since = self._last_progress = time.monotonic()

    def _ask(self, playing: _Playing, request: ChatRequest) -> list[asyncio.Future[Answer]]:
        exchanges = playing.conversation.ask(request)
        self._last_progress = time.monotonic()
        self._stop_clock(playing)
        choices = [_Wanted(each, request, self._loop.create_future()) for each in exchanges]
        for wanted in choices:
            playing.wanted[wanted.exchange.name] = wanted
            wanted.future.add_done_callback(functools.partial(self._withdraw, playing, wanted))
        for wanted in choices:
            self._advance(playing, wanted)
        return [wanted.future for wanted in choices]

    def _withdraw(self, playing: _Playing, wanted: _Wanted, _: object = None) -> None:
        if playing.wanted.get(wanted.exchange.name) is wanted:
            playing.conversation.withdraw(wanted.exchange)
            self._forget(playing, wanted)

    def _forget(self, playing: _Playing, wanted: _Wanted) -> None:
        del playing.wanted[wanted.exchange.name]
        self._last_progress = time.monotonic()
        if not playing.wanted:
            playing.working_since = self._last_progress

    def _stop_answering(self, playing: _Playing) -> None:
        for wanted in list(playing.wanted.values()):
            self._withdraw(playing, wanted)
            wanted.future.cancel()

    def _stop_clock(self, playing: _Playing) -> None:
        if playing.working_since:
            playing.seconds += time.monotonic() - playing.working_since
        playing.working_since = None

    def _end(self, playing: _Playing) -> None:
        playing.has_returned = True
        self._last_progress = time.monotonic()
        self._endpoint.revoke(playing.access)
        self._stop_answering(playing)
        self._stop_clock(playing)
        if playing.sampler:
            self._finish(playing)

    # The engine's side

    def _advance(self, playing: _Playing, wanted: _Wanted) -> None:
        """Answers the request, or samples more of its reply, or leaves it for the next round."""
        exchange = wanted.exchange
        sampler = playing.sampler
        if sampler is None or exchange.name in playing.sampling or wanted.future.done():
            return
        settings = sampler.terms.settings.with_stop_strings(wanted.request.stop_strings)
        ids = exchange.reply.ids
        has_stopped = bool(len(ids)) and settings.stops(ids.data)
        parent = exchange.parent
        gained = playing.gained.setdefault(exchange.name, playing.gained.get(parent.name, 0) if parent else 0)
        if has_stopped or len(ids) == exchange.limit:
            wanted.future.set_result(
                playing.conversation.answer(exchange, wanted.request, has_stopped=has_stopped)
            )
            self._forget(playing, wanted)
            return
        round_tokens = sampler.terms.round_tokens
        most = min(exchange.limit - len(ids), round_tokens - gained if round_tokens else exchange.limit)
        if most > 0:
            key = int.from_bytes(exchange.name[:8], "little", signed=True)
            keeps_cache = sampler.terms.keeps_cache and len(ids) + most < exchange.limit
            self._sample(
                playing, sampler, exchange, Turn(key, most, wanted.request.stop_strings, keeps_cache)
            )

    def _sample(self, playing: _Playing, sampler: Sampler, exchange: Exchange, turn: Turn) -> None:
        begun = tuple(exchange.reply.ids.tolist())
        parent = exchange.parent
        if parent and parent.name in playing.parked and exchange.inserted and not begun:
            response = playing.parked.pop(parent.name)
            response.exchange = exchange
            sampler.reply(response.number, exchange.inserted, turn)
        else:
            response = _Response(exchange, playing.kept.pop(exchange.name, turn.key), exchange.next_routed)
            routes_from = exchange.next_routed if sampler.terms.with_routes else None
            request = Request(
                tuple(exchange.context()), response.key, begun, routes_from=routes_from, turn=turn
            )
            receive = functools.partial(self._later, self._receive, playing, response)
            response.number = sampler.start(request, receive)
            self._round.responses.append(response)
        playing.sampling[exchange.name] = response
        self._round.turns += 1

    def _receive(self, playing: _Playing, response: _Response, sampled: Sampled) -> None:
        exchange = response.exchange
        if playing.sampler is None or playing.sampling.get(exchange.name) is not response:
            return  # The episode has ended meanwhile.
        del playing.sampling[exchange.name]
        if sampled.awaits_reply:
            playing.parked[exchange.name] = response
        else:
            playing.kept[exchange.name] = response.key
        self._round.turns -= 1
        self._last_progress = time.monotonic()
        exchange.reply.extend(sampled.ids, sampled.logprobs, playing.sampler.terms.version)
        playing.gained[exchange.name] += len(sampled.ids)
        response.routed.append((exchange.reply, exchange.length - 1 - response.next_routed))
        response.next_routed = exchange.length - 1
        if wanted := playing.wanted.get(exchange.name):
            self._advance(playing, wanted)

    # The end of an episode's round

    def _pause(self, playing: _Playing) -> None:
        begun = [each for each in playing.conversation.exchanges.values() if len(each.reply.ids)]
        segments = segments_of(begun)
        write_tokens(playing.episode.trajectory, segments)
        self._release(playing, segments)

    def _finish(self, playing: _Playing) -> None:
        try:
            outcome = playing.call.result()
        except UserError as error:
            raise UserError(f"agent.function: {error}") from None
        if outcome.error:
            outcome = outcome._replace(error=outcome.error.replace(playing.access.api_key, "[its key]"))
        segments = self._endings.write(playing.episode, playing.conversation, outcome)
        del self._playing[playing.episode.trajectory.key]
        self._release(playing, segments)

    def _release(self, playing: _Playing, segments: list[Segment]) -> None:
        current = self._round
        for response in (*playing.sampling.values(), *playing.parked.values()):
            current.sampler.end(response.number)
        current.turns -= len(playing.sampling)
        playing.sampler = None
        playing.sampling = {}
        playing.parked = {}
        playing.gained = {}
        playing.episode.trajectory.seconds = playing.seconds
        current.unreleased.remove(playing)
        current.released.append((playing.episode.trajectory, segments))
        current.sampler.release(playing.episode)
