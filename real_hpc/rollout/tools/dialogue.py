"""Answers the model's turns with the tools' outputs, on the rank that leads a generating replica."""

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError, warn
from real_hpc.core.trajectory import Trajectory, two_tasks_error
from real_hpc.data.messages import Message
from real_hpc.generation.interface import Request
from real_hpc.rollout.episodes import Episode, Sampled, Sampler
from real_hpc.rollout.requests import append_routes
from real_hpc.rollout.tools.chat_format import ChatFormat, Turn, with_observation
from real_hpc.rollout.tools.toolbox import Output, Toolbox
from real_hpc.rollout.tools.user_tools import LONGEST_OUTPUT, shortened
from real_hpc.user_code.background import Result, Task

SHORT_OUTPUT = 200
"""An output of at most this many characters, such as an error, is never shortened to save room."""
MOST_CHARACTERS_PER_TOKEN = 16


class Dialogue:
    """The player for tools. It works on the toolbox's thread, while the engine waits for the response."""

    def __init__(self, config: Config, toolbox: Toolbox, chat: ChatFormat) -> None:
        self._config = config
        self._toolbox = toolbox
        self._chat = chat
        self._started: dict[int, tuple[Trajectory, Request]] = {}
        """The round's responses, by their numbers."""

    def close(self) -> None:
        self._toolbox.close()

    def reset(self, episodes: list[Episode]) -> None:
        """Makes the environments of the episodes that have no tokens yet, and adds their observations.

        With `data.overlong=drop`, this ends the responses of a group whose prompt is then too long.
        """
        began = time.monotonic()
        episodes = [episode for episode in episodes if not len(episode.trajectory.ids)]
        futures = [self._toolbox.start(self._toolbox.reset(episode)) for episode in episodes]
        observations: dict[int, str | None] = {}
        fits: dict[int, bool] = {}
        endings = []
        for episode, future in zip(episodes, futures):
            observation = future.result()
            position = episode.group.position
            if observation != observations.setdefault(position, observation):
                raise two_tasks_error(episode.place)
            if position not in fits:
                fits[position] = not observation or self._observe(episode, observation)
            if not fits[position]:
                episode.trajectory.drop(self._chat.stop_tokens[0])
                endings.append(self._toolbox.start(self._toolbox.finish(episode, scores=False)))
        for ending in endings:
            ending.result()
        for episode in episodes:  # No response could start before all resets had ended.
            episode.trajectory.seconds += time.monotonic() - began

    def _observe(self, episode: Episode, observation: str) -> bool:
        """Adds the observation to the group's prompt if it fits, and returns whether it does."""
        row = episode.row
        if episode.group.prompt_ids.tolist() != row.prompt_ids:
            raise UserError(
                "an environment adds its observation to the row's prompt, so generate from that one"
            )
        ids = self._chat.prompt_tokens(row.prompt, observation, row.arguments or {})
        limit = self._config.max_prompt_length or 0
        if len(ids) <= limit:
            episode.group.observed_prompt = with_observation(row.prompt, observation)
            episode.group.prompt_ids = np.array(ids, np.int32)
            return True
        problem = (
            f"with the environment's observation, the prompt for {episode.place} has "
            f"{len(ids)} tokens, over max_prompt_length={limit}"
        )
        if self._config.data.overlong != "drop":
            raise UserError(f"{problem}; raise the limit, or set data.overlong=drop")
        warn(f"{problem}; its responses are dropped, and tools/dropped counts them")
        return False

    def begin_round(self, episodes: list[Episode], sampler: Sampler) -> None:
        if self._config.tools.environment:
            self.reset(episodes)
        groups = dict.fromkeys(episode.group for episode in episodes)
        requests = {id(each): request for group in groups for each, request in sampler.terms.requests(group)}
        for episode in episodes:
            if request := requests.get(id(episode.trajectory)):
                number = sampler.start(request, functools.partial(self._receive, sampler, episode))
                self._started[number] = episode.trajectory, request
            else:
                sampler.release(episode)

    def end_round(self, routes: dict[int, np.ndarray]) -> None:
        for number, own in routes.items():
            append_routes(*self._started[number], own)
        self._started = {}

    def _receive(self, sampler: Sampler, episode: Episode, sampled: Sampled) -> None:
        trajectory = episode.trajectory
        trajectory.extend(sampled.ids, sampled.logprobs, sampler.terms.version)
        if sampled.awaits_reply:
            self._run(self._answer(episode), sampler, lambda tokens: sampler.reply(sampled.number, tokens))
        elif len(trajectory.ids) == trajectory.limit and not trajectory.has_ended:
            self._run(self._cut(episode), sampler, lambda _: sampler.release(episode))
        else:
            sampler.release(episode)

    def _run(self, task: Task[Result], sampler: Sampler, then: Callable[[Result], None]) -> None:
        def take(done: Future[Result]) -> None:
            if error := done.exception():
                sampler.fail(error)
            else:
                then(done.result())

        self._toolbox.start(task).add_done_callback(take)

    def _read_turn(self, episode: Episode) -> Turn:
        trajectory = episode.trajectory
        replies = trajectory.replies
        before = trajectory.ids[replies[-1]] if replies else episode.group.prompt_ids
        sampled = trajectory.ids[trajectory.turn_start :]
        turn = self._chat.read(sampled.tolist(), before.tolist(), episode.row.arguments or {})
        trajectory.messages.append(turn.message)
        return turn

    def _cut(self, episode: Episode) -> Task[None]:
        self._read_turn(episode)
        episode.trajectory.is_truncated = True
        yield from self._end(episode)

    def _end(self, episode: Episode) -> Task[None]:
        episode.trajectory.has_ended = True
        if self._config.tools.environment:
            began = time.monotonic()
            yield from self._toolbox.finish(episode, scores=bool(self._config.tools.environment_reward))
            episode.trajectory.seconds += time.monotonic() - began

    def _answer(self, episode: Episode) -> Task[list[int]]:
        """Returns the reply's tokens, or none if the episode has ended."""
        turn = self._read_turn(episode)
        most_turns = self._config.tools.max_turns
        tokens: list[int] = []
        has_turns_left = most_turns is None or len(episode.trajectory.replies) < most_turns
        if (turn.calls or turn.error) and has_turns_left:
            tokens = yield from self._run_tools(episode, turn)
        if not tokens:
            yield from self._end(episode)
        return tokens

    def _run_tools(self, episode: Episode, turn: Turn) -> Task[list[int]]:
        """Returns the reply's tokens, or none if the model would have no room to go on after the reply."""
        trajectory = episode.trajectory
        began = time.monotonic()
        if turn.error:
            headers: list[Message] = [{"name": "unknown"}]
            outputs = [Output.of_error(turn.error, "malformed")]
        else:
            calls = turn.message["tool_calls"]
            headers = [{"name": call["function"]["name"], "tool_call_id": call.get("id")} for call in calls]
            outputs = yield from self._toolbox.use(episode, turn.calls)
        trajectory.seconds += time.monotonic() - began
        trajectory.calls += len(outputs)
        trajectory.problems += [output.problem for output in outputs if output.problem]
        texts, tokens = self._fitting_reply(
            headers, outputs, trajectory.ids.tolist(), episode.row.arguments or {}
        )
        if len(trajectory.ids) + len(tokens) >= trajectory.limit:
            trajectory.is_truncated = True
            return []
        trajectory.messages += [
            {
                "role": "tool",
                "name": header["name"],
                "content": text if output.items is None else output.items,
            }
            for header, output, text in zip(headers, outputs, texts)
        ]
        trajectory.insert(tokens)
        return tokens

    def _fitting_reply(
        self,
        headers: list[Message],
        outputs: list[Output],
        response: Sequence[int],
        arguments: dict[str, Any],
    ) -> tuple[list[str], list[int]]:
        """The outputs as the model gets them, and the reply's tokens.

        Without `tools.max_output`, long outputs share half of the room that the response has left.
        """

        def reply(texts: list[str]) -> list[int]:
            messages = [{"role": "tool", "content": text} | header for header, text in zip(headers, texts)]
            return self._chat.reply(messages, response[-1], arguments)

        def within(most: int) -> list[str]:
            return [
                shortened(each.text, most, each.length or len(each.text))
                if len(each.text) > SHORT_OUTPUT
                else each.text
                for each in outputs
            ]

        texts = [output.text for output in outputs]
        longest = max(map(len, texts))
        if self._config.tools.max_output or longest <= SHORT_OUTPUT:
            return texts, reply(texts)
        least = len(reply(within(0)))
        room = max(0, (self._config.generation.max_new_tokens or 0) - len(response) - least) // 2
        most = min(longest, LONGEST_OUTPUT, room * MOST_CHARACTERS_PER_TOKEN)
        tokens = reply(within(most))
        while len(tokens) > least + room:
            most = int(0.95 * most * room / (len(tokens) - least))
            tokens = reply(within(most))
        return within(most), tokens
