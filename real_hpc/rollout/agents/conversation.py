"""Turns one episode's requests into exchanges, and their sampled tokens into replies.

Nothing here depends on the order in which requests arrive. An exchange's tokens, noise and limit follow from
its own request and from the exchanges that it extends.
"""

import itertools
import json
from collections import Counter
from typing import Any

import numpy as np

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.data.columns import BadRow
from real_hpc.data.messages import Message
from real_hpc.rollout.agents.exchanges import Exchange, digest_of, saved_replies
from real_hpc.rollout.agents.protocol import Answer, ChatRequest, Refusal, full_context
from real_hpc.rollout.episodes import Episode
from real_hpc.rollout.tools.chat_format import ChatFormat

MOST_CHARACTERS_PER_TOKEN = 64
"""Longer messages are refused without being tokenized, which would hold up the other episodes."""


def _json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _after(history: bytes, message: Message) -> bytes:
    """The digest of a history with one more message. Clients strip a reply, and rename its calls."""
    if message["role"] != "assistant":
        return digest_of(history, _json(message))
    texts = [message.get(field, "").strip() for field in ("content", "reasoning_content")]
    return digest_of(history, _json([texts, [call["function"] for call in message.get("tool_calls", [])]]))


def _extended(seeds: dict[Exchange, int | None], seed: int | None) -> Exchange:
    """Replies may spell one text with different tokens. A branch that keeps its seed extends its own."""
    return min(seeds, key=lambda each: (seeds[each] != seed, each.digest))


class Conversation:
    def __init__(self, config: Config, chat: ChatFormat, episode: Episode) -> None:
        self._config = config
        self._chat = chat
        self._key = episode.trajectory.key.to_bytes(8, signed=True)
        self._arguments = {
            name: value for name, value in (episode.row.arguments or {}).items() if name != "tools"
        }
        self._saved = saved_replies(episode.trajectory)
        self.exchanges: dict[bytes, Exchange] = {}
        self.restart()

    def restart(self) -> None:
        """Forgets the requests, and keeps the replies for an agent that makes the same requests again."""
        self._saved |= {name: each.reply for name, each in self.exchanges.items()}
        self.exchanges = {}
        self.is_truncated = False
        """Whether one of the run's limits has cut a reply, or refused a request."""
        self._histories: dict[Exchange, bytes] = {}
        self._answered: dict[bytes, dict[Exchange, int | None]] = {}
        """The exchanges that each history ends with, and their requests' seeds."""
        self._children: Counter[Exchange] = Counter()
        self._tokens = 0

    @property
    def is_too_long(self) -> bool:
        return self._tokens > self._config.episode_tokens

    def ask(self, request: ChatRequest) -> list[Exchange]:
        """An exchange for each of the request's choices. One that was asked before has its earlier tokens."""
        chat = request.chat()
        arguments = self._arguments | request.template_arguments
        histories = list(itertools.accumulate(chat, _after, initial=_json(arguments)))
        known = next((at for at in reversed(range(len(chat))) if histories[at] in self._answered), 0)
        parent = _extended(self._answered[histories[known]], request.seed) if known else None
        system = [each for each in chat[:1] if each["role"] == "system"]
        inserted = self._tokens_of(chat[known:], parent, system, arguments)
        context = digest_of(parent.digest if parent else b"", np.array(inserted, np.int32).tobytes())
        limit = min(self._room(parent, len(inserted)), request.token_limit or self._config.context_length)
        asked = digest_of(self._key, context, _json([limit, request.stop_strings, request.seed]))
        names = (digest_of(asked, count.to_bytes(8)) for count in itertools.count())
        exchanges = []
        for name in itertools.islice((each for each in names if each not in self.exchanges), request.n or 1):
            exchange = Exchange(name, parent, chat[known:], inserted, context, limit)
            exchange.reply = self._saved.pop(name, exchange.reply)
            self._histories[exchange] = histories[-1]
            exchanges.append(exchange)
        for exchange in exchanges:
            self.exchanges[exchange.name] = exchange
            self._count_context(exchange, 1)
        return exchanges

    def withdraw(self, exchange: Exchange) -> None:
        """The agent has stopped waiting for this reply. If it asks again, the same reply goes on."""
        del self.exchanges[exchange.name]
        del self._histories[exchange]
        self._saved[exchange.name] = exchange.reply
        self._count_context(exchange, -1)

    def _count_context(self, exchange: Exchange, sign: int) -> None:
        """One child continues its parent's segment, and each of the others repeats that context."""
        tokens = exchange.context_length
        if parent := exchange.parent:
            others = self._children[parent] - (sign < 0)
            self._children[parent] += sign
            tokens = tokens if others else len(exchange.inserted)
        self._tokens += sign * tokens

    def _tokens_of(
        self, added: list[Message], parent: Exchange | None, system: list[Message], arguments: dict[str, Any]
    ) -> list[int]:
        context_length = self._config.context_length
        if self.is_too_long:
            cause = (
                f"This episode's segments have over agent.max_tokens={self._config.episode_tokens} tokens."
            )
            raise full_context(context_length, cause)
        if sum(len(message["content"]) for message in added) > MOST_CHARACTERS_PER_TOKEN * context_length:
            self.is_truncated = True
            raise full_context(context_length, "Your messages are far longer.")
        try:
            if parent:
                return self._chat.reply(added, int(parent.reply.ids[-1]), arguments, system)
            if "tools" in arguments:
                self._chat.check_json(_json(arguments))
            return self._chat.chat_tokens(added, arguments)
        except (BadRow, UserError, UnicodeError) as error:
            raise Refusal(f"These messages cannot be written as a chat: {error}") from None

    def _room(self, parent: Exchange | None, inserted: int) -> int:
        """The most tokens that the run's limits leave for a reply."""
        context_length = self._config.context_length
        most_sampled = self._config.generation.max_new_tokens or 0
        length = (parent.length if parent else 0) + inserted
        sampled = parent.sampled_before + len(parent.reply.ids) if parent else 0
        if length < context_length and sampled < most_sampled:
            return min(context_length - length, most_sampled - sampled)
        self.is_truncated = True
        if length >= context_length:
            raise full_context(context_length, f"However, your messages resulted in {length} tokens.")
        raise full_context(
            context_length, f"This conversation has sampled generation.max_new_tokens={sampled}."
        )

    def answer(self, exchange: Exchange, request: ChatRequest, *, has_stopped: bool) -> Answer:
        """Reads a reply that has ended. Later requests can then extend its exchange."""
        ids = exchange.reply.ids.tolist()
        message, exchange.problem = self._read(ids, exchange.inserted, request)
        exchange.message = message
        self._tokens += len(ids)
        self.is_truncated |= not has_stopped and exchange.limit != request.token_limit
        history = _after(self._histories.pop(exchange), message)
        self._answered.setdefault(history, {})[exchange] = request.seed
        logprobs = None
        if request.logprobs:
            logprobs = list(
                zip((self._chat.text([token]) for token in ids), exchange.reply.logprobs.tolist())
            )
        reason = "length" if not has_stopped else "tool_calls" if "tool_calls" in message else "stop"
        return Answer(exchange.name.hex(), message, reason, exchange.context_length, len(ids), logprobs)

    def _read(self, ids: list[int], before: list[int], request: ChatRequest) -> tuple[Message, str | None]:
        """The message, and its problem if it has one. As in the API, the text ends before a stop string."""
        if request.takes_calls:
            message, error = self._chat.read(ids, before, request.template_arguments)
        else:
            message = self._chat.read_without_calls(ids, before)
            error = None
        for string in request.stop_strings:
            message["content"] = message["content"].partition(string)[0]
        return message, "malformed" if error else None
