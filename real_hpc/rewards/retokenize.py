"""Tokenizes a prompt and its response for a reward model. Truncation keeps the response."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from real_hpc.data.chats import render
from real_hpc.data.columns import BadRow
from real_hpc.data.control_tokens import ControlTokens
from real_hpc.data.messages import Message
from real_hpc.data.tool_schemas import call_id


def _for_any_template(message: Message) -> Message:
    if message["role"] == "tool":
        return message | {"content": str(message["content"]), "tool_call_id": call_id(None)}
    calls = [call | {"id": call_id(None)} for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message


def _one_call_per_turn(turns: list[Message]) -> Iterator[Message]:
    waiting: list[Message] = []
    for message in turns:
        if message["role"] == "tool":
            yield from (message, *waiting[:1])
            del waiting[:1]
        elif calls := message.get("tool_calls"):
            yield message | {"tool_calls": calls[:1]}
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
        else:
            yield message
    yield from waiting


class Retokenizer:
    """What a response or a tool spells never becomes one of the reward model's special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._controls = ControlTokens(tokenizer)

    def tokens(
        self,
        prompt: Any,
        text: str,
        arguments: dict[str, Any],
        *,
        close: bool,
        max_tokens: int,
        turns: list[Message] | None = None,
        is_observed: bool = False,
    ) -> list[int]:
        """`close` ends a plain text with the end token. A long text is truncated from the left.

        `is_observed` says that an environment wrote into the prompt's last message. If the chat template
        takes the response in no form, this raises `BadRow`.
        """
        if isinstance(prompt, list):
            prompt = [
                self._controls.as_text(message, only_special=message["role"] != "tool")
                if message["role"] == "tool" or (is_observed and message is prompt[-1])
                else message
                for message in prompt
            ]
        text = self._controls.as_text(text, only_special=True)
        if isinstance(prompt, list) and self._tokenizer.chat_template:
            return self._controls.encode(self._chat(prompt, text, turns, arguments)).ids[-max_tokens:]
        if isinstance(prompt, list):
            prompt = "".join(f"{message.get('content', '')}\n" for message in prompt)
        ids = self._plain_tokens(prompt + text, max_tokens)
        end = self._tokenizer.eos_token_id
        if end is not None and (close or not ids) and ids[-1:] != [end]:
            ids = [*ids, end][-max_tokens:]
        return ids

    def _chat(self, prompt: list[Message], text: str, turns: list[Message] | None, arguments: Any) -> str:
        """Renders the response's turns if the template takes them, and otherwise its text as one reply."""
        has_user_turns = any(turn["role"] == "user" for turn in turns or [])
        if turns and (has_user_turns or "tool_calls" in str(self._tokenizer.chat_template)):
            turns = [
                self._controls.as_text(_for_any_template(each), only_special=each["role"] != "tool")
                for each in turns
            ]
            for form in (turns, list(_one_call_per_turn(turns))):
                with contextlib.suppress(BadRow):
                    return render(self._tokenizer, prompt + form, arguments, to_be_continued=False)
        reply = {"role": "assistant", "content": text}
        return render(self._tokenizer, [*prompt, reply], arguments, to_be_continued=False)

    def _plain_tokens(self, text: str, max_tokens: int) -> list[int]:
        """The tokens that the tokenizer puts before a text, such as [CLS], survive the truncation."""
        ids, offsets = self._controls.encode(text, add_special_tokens=True)
        opening = sum(1 for _ in itertools.takewhile(lambda span: span == (0, 0), offsets))
        return ids[:opening] + ids[opening + max(0, len(ids) - max_tokens) :]
