"""The tools' side of a batch's conversations, on the rank that leads a generating replica."""

import queue
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from real_hpc.config import Config
from real_hpc.data.store import Row
from real_hpc.data.summary import Summary
from real_hpc.errors import UserError
from real_hpc.generation.interface import Reply
from real_hpc.tools.chat_format import ChatFormat, Turn
from real_hpc.tools.toolbox import Episode, Output, Toolbox, seed_of
from real_hpc.tools.transcripts import Conversation, Transcript, checksum
from real_hpc.user_processes.background import Task


class Speaker(NamedTuple):
    """A response that is being generated."""

    episode: Episode
    row: Row
    transcript: Transcript


def episode_of(key: int, task: Any, row: Row, summary: Summary, conversation: Conversation) -> Episode:
    """Episodes with equal `task` are reset with the same seed."""
    cells = summary.all_cells(row.cells) | {"prompt": row.prompt}
    return Episode(key, seed_of(task), cells, summary.place(row), conversation)


class Dialogue:
    """An `Interlocutor`. It numbers the speakers as the generator numbers their requests."""

    def __init__(self, config: Config, toolbox: Toolbox, chat: ChatFormat, speakers: list[Speaker]) -> None:
        self._config, self._toolbox, self._chat, self._speakers = config, toolbox, chat, speakers
        self._done = queue.SimpleQueue[Future[Reply]]()

    def reset(self, speakers: list[Speaker]) -> None:
        """Makes their environments, and puts each group's observation into its transcript."""
        began = time.monotonic()
        started = [
            (speaker, self._toolbox.start(self._toolbox.reset(speaker.episode))) for speaker in speakers
        ]
        first: dict[int, str | None] = {}
        for (episode, row, transcript), future in started:
            observation = future.result()
            if observation != first.setdefault(id(transcript), observation):
                raise UserError(
                    f"the environment's reset gave two tasks for {episode.place}, and a group needs one. "
                    "Draw it with `random` or `numpy.random`, or give reset a `seed` parameter"
                )
            if observation and transcript.prompt is None:
                self._observe(observation, row, transcript, episode.place)
        for speaker in speakers:  # none could start earlier
            speaker.episode.conversation.seconds += time.monotonic() - began

    def _observe(self, observation: str, row: Row, transcript: Transcript, place: str) -> None:
        *earlier, last = row.prompt
        transcript.prompt = [*earlier, last | {"content": last.get("content", "") + observation}]
        transcript.prompt_ids = self._chat.prompt_tokens(transcript.prompt, row.arguments or {})
        if len(transcript.prompt_ids) > (limit := self._config.max_prompt_length or 0):
            raise UserError(
                f"with the environment's observation, the prompt for {place} has "
                f"{len(transcript.prompt_ids)} tokens, over max_prompt_length={limit}; raise the limit"
            )

    def hear(self, number: int, response: Sequence[int]) -> None:
        self._toolbox.start(self._answer(number, response)).add_done_callback(self._done.put)

    def replies(self, *, wait: bool) -> list[Reply]:
        return [self._done.get().result() for _ in range(max(wait, self._done.qsize()))]

    def finish(self, responses: list[Sequence[int]]) -> None:
        """Ends those that the length limit has cut, and waits for the environments' rewards."""
        limit, endings = self._config.generation.max_new_tokens, []
        for speaker, response in zip(self._speakers, responses):
            if len(response) == limit and not speaker.episode.conversation.has_ended:
                endings.append(self._toolbox.start(self._cut(speaker, response)))
        for future in endings:
            future.result()

    def _read(self, speaker: Speaker, response: Sequence[int]) -> Turn:
        conversation = speaker.episode.conversation
        before = speaker.transcript.prompt_ids or speaker.row.prompt_ids
        before = list(response[slice(*conversation.inserted[-1][:2])]) if conversation.inserted else before
        turn = self._chat.read(response[conversation.turn_start :], before, speaker.row.arguments or {})
        conversation.messages.append(turn.message)
        return turn

    def _cut(self, speaker: Speaker, response: Sequence[int]) -> Task[None]:
        self._read(speaker, response)
        speaker.episode.conversation.truncated = True
        yield from self._end(speaker.episode, response)

    def _end(self, episode: Episode, response: Sequence[int]) -> Task[None]:
        episode.conversation.checksum = checksum(response)
        if self._config.tools.environment:
            began = time.monotonic()
            yield from self._toolbox.finish(episode, scores=bool(self._config.tools.environment_reward))
            episode.conversation.seconds += time.monotonic() - began

    def _answer(self, number: int, response: Sequence[int]) -> Task[Reply]:
        speaker, most_turns = self._speakers[number], self._config.tools.max_turns
        turn, conversation = self._read(speaker, response), speaker.episode.conversation
        tokens: list[int] = []
        if (turn.calls or turn.error) and (most_turns is None or conversation.turns < most_turns):
            tokens = yield from self._run_tools(speaker, turn, response)
        if not tokens:
            yield from self._end(speaker.episode, response)
        return number, tokens

    def _run_tools(self, speaker: Speaker, turn: Turn, response: Sequence[int]) -> Task[list[int]]:
        """Returns no tokens if the model would have no room to go on after them."""
        conversation, began = speaker.episode.conversation, time.monotonic()
        if turn.error:
            names, outputs = ["unknown"], [Output.of_error(turn.error, "malformed")]
        else:
            names = [call["name"] for call in turn.calls]
            outputs = yield from self._toolbox.use(speaker.episode, turn.calls)
        conversation.seconds += time.monotonic() - began
        conversation.calls += len(outputs)
        conversation.problems += [output.problem for output in outputs if output.problem]
        messages = [
            {"role": "tool", "name": name, "content": each.text} for name, each in zip(names, outputs)
        ]
        tokens = self._chat.reply(messages, response[-1], speaker.row.arguments or {})
        if (stop := len(response) + len(tokens)) >= (self._config.generation.max_new_tokens or 0):
            conversation.truncated = True
            return []
        conversation.messages += messages
        conversation.inserted.append([len(response), stop, checksum([*response, *tokens])])
        return tokens
