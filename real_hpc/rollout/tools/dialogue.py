"""Answers the model's turns with the tools' outputs, on the rank that leads a generating replica."""

import queue
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError, warn
from real_hpc.core.trajectory import Group, two_tasks_error
from real_hpc.data.messages import Message
from real_hpc.data.store import Row
from real_hpc.experiment import Experiment
from real_hpc.generation.interface import Reply
from real_hpc.rollout.tools.chat_format import ChatFormat, Turn, with_observation
from real_hpc.rollout.tools.toolbox import Episode, Output, Toolbox, seed_of
from real_hpc.rollout.tools.user_tools import LONGEST_OUTPUT, shortened
from real_hpc.user_code.background import Task

SHORT_OUTPUT = 200
"""An output of at most this many characters, such as an error, is never shortened to save room."""
MOST_CHARACTERS_PER_TOKEN = 16


def episodes_of(group: Group, row: Row, experiment: Experiment, split: str) -> list[Episode]:
    summary = experiment.inputs.data[split]
    cells = summary.all_cells(row.cells) | {"prompt": row.prompt}
    # The seed does not depend on the call, so that ReMax's greedy response gets the same task.
    seed = seed_of((experiment.config.seed, split, group.position))
    return [Episode(each, group, row, cells, seed, summary.place(row)) for each in group.trajectories]


class Dialogue:
    """A dialogue works on the toolbox's thread. It changes a trajectory only while the engine waits."""

    def __init__(self, config: Config, toolbox: Toolbox, chat: ChatFormat) -> None:
        self._config = config
        self._toolbox = toolbox
        self._chat = chat
        self._done = queue.SimpleQueue[Future[Reply]]()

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

    def answer(self, number: int, episode: Episode) -> None:
        """Starts the reply to a turn that has just ended. `number` identifies the engine's request."""
        self._toolbox.start(self._answer(number, episode)).add_done_callback(self._done.put)

    def replies(self, *, wait: bool) -> list[Reply]:
        """Returns the replies that are new. With `wait`, waits for at least one reply."""
        return [self._done.get().result() for _ in range(max(wait, self._done.qsize()))]

    def end_at_limit(self, episodes: list[Episode]) -> None:
        """Ends the episodes that the length limit has cut, and waits for their environments' rewards."""
        endings = [
            self._toolbox.start(self._cut(episode))
            for episode in episodes
            if len(episode.trajectory.ids) == episode.trajectory.limit and not episode.trajectory.has_ended
        ]
        for ending in endings:
            ending.result()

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

    def _answer(self, number: int, episode: Episode) -> Task[Reply]:
        turn = self._read_turn(episode)
        most_turns = self._config.tools.max_turns
        tokens: list[int] = []
        has_turns_left = most_turns is None or len(episode.trajectory.replies) < most_turns
        if (turn.calls or turn.error) and has_turns_left:
            tokens = yield from self._run_tools(episode, turn)
        if not tokens:
            yield from self._end(episode)
        return number, tokens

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
