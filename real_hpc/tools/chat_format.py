"""Reads tool calls from the model's tokens, and writes the tools' outputs as the chat template would."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from real_hpc.data.chats import render
from real_hpc.data.columns import BadRow
from real_hpc.data.messages import Message
from real_hpc.data.tokenizing import encode
from real_hpc.data.tool_schemas import function_of
from real_hpc.errors import UserError

_MARK, _CALL_ID = "zqxmarkxqz", "call00000"  # Mistral's template wants an id of nine letters or digits
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_JSON = json.JSONDecoder(strict=False)  # models write code with real line breaks
_OPENING_TOKENS = 16
_NEEDS_TEMPLATE = "set data.chat_template=hermes, or to a Jinja file that supports tools"


class Turn(NamedTuple):
    message: Message
    error: str | None = None
    """Why its calls cannot be read."""

    @property
    def calls(self) -> list[dict[str, Any]]:
        return [call["function"] for call in self.message.get("tool_calls", [])]


def _checked_call(call: Any) -> dict[str, Any]:
    function = function_of(call)
    arguments = function.get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(function.get("name"), str) and isinstance(arguments, dict)):
        raise ValueError('it needs a "name", and an object of "arguments"')
    # This raises for half a surrogate pair, which no tokenizer takes.
    json.dumps([function["name"], arguments], ensure_ascii=False).encode()
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parse_hermes(text: str, opening: str) -> Message:
    """Qwen's form: JSON between <tool_call> tags. What the model only thinks is not a call."""
    has_thought = text.lstrip().startswith("<think>") or opening.rstrip().endswith("<think>")
    thought, _, rest = text.partition("</think>")
    message: Message = {"reasoning_content": thought.replace("<think>", "").strip()} if has_thought else {}
    text, content, calls = rest.lstrip() if has_thought else text, "", []
    while _OPEN in text:
        before, _, text = text.partition(_OPEN)
        call, end = _JSON.raw_decode(text := text.lstrip())
        if not text[end:].lstrip().startswith(_CLOSE):
            raise ValueError(f"{_CLOSE} must follow the JSON")
        content, text = content + before.removesuffix("\n"), text[end:].lstrip()[len(_CLOSE) :].lstrip()
        calls.append(call)
    return message | {"content": content + text, "tool_calls": calls}


class ChatFormat:
    """`arguments` are a row's arguments for the chat template, with the tools' schemas."""

    def __init__(self, tokenizer: Any, stop_tokens: Sequence[int]) -> None:
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self._closing = re.compile(
            "|".join(re.escape(self._text([token])) for token in stop_tokens) or "(?!)"
        )

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens=False)

    def _tokens(self, text: str) -> list[int]:
        return encode(self._tokenizer, [(text, False)])[0]

    def prompt_tokens(self, messages: list[Message], arguments: dict[str, Any]) -> list[int]:
        return self._tokens(render(self._tokenizer, messages, arguments, to_be_continued=True))

    def read(self, turn: Sequence[int], before: Sequence[int], arguments: dict[str, Any]) -> Turn:
        """`before` are the tokens that opened the turn, which may have begun it for the model."""
        text = self._text(turn[:-1] if turn[-1] in self._stop_tokens else turn)
        try:
            if getattr(self._tokenizer, "response_template", None):
                tools = arguments.get("tools")
                parsed = self._tokenizer.parse_response(list(turn), prefix=list(before), tools=tools)
            else:
                parsed = _parse_hermes(text, self._text(before[-_OPENING_TOKENS:]))
            calls = [_checked_call(call) for call in parsed.pop("tool_calls", None) or []]
        except (ValueError, KeyError, RecursionError) as error:
            reason = str(error).partition("\n")[0]
            return Turn({"role": "assistant", "content": text}, f"The tool call is malformed: {reason:.200}")
        content = str(parsed.get("content") or "").removesuffix(self._tokenizer.eos_token or "")
        message = {"role": "assistant"} | parsed | {"content": content}
        return Turn(message | {"tool_calls": calls} if calls else message)

    def reply(self, outputs: list[Message], last_token: int, arguments: dict[str, Any]) -> list[int]:
        """All that the template puts between a turn that ended with `last_token` and the next one.

        Sampled tokens are never rendered again, because that can change them. So it follows a made-up call.
        """
        text, closing = self._after_a_call(outputs, arguments)[1:]
        tokens = self._tokens(closing + text)
        return tokens[1:] if last_token in self._stop_tokens else tokens

    def _after_a_call(self, outputs: list[Message], arguments: dict[str, Any]) -> tuple[str, str, str]:
        """The text up to the stop token that closes the call, the text after it, and that token."""
        call = {"name": outputs[0]["name"], "arguments": {"text": _MARK}}
        chat: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "tool_calls": [{"type": "function", "id": _CALL_ID, "function": call}]},
            *(output | {"tool_call_id": _CALL_ID} for output in outputs),
        ]
        text = render(self._tokenizer, chat, arguments, to_be_continued=True)
        if _MARK not in text:
            raise BadRow("it leaves out a turn's tool calls")
        if not (closing := self._closing.search(text, text.index(_MARK))):
            raise BadRow("it closes a tool call with no token at which the model stops")
        return text[: closing.start()], text[closing.end() :], closing[0]

    def check(self, arguments: dict[str, Any]) -> None:
        """Whether the template shows the tools and their outputs, and writes calls that can be read back."""
        names = [function_of(tool)["name"] for tool in arguments["tools"]]
        try:
            prompt = render(
                self._tokenizer, [{"role": "user", "content": "?"}], arguments, to_be_continued=True
            )
            if any(name not in prompt for name in names):
                raise BadRow("it leaves out the tools' schemas")
            output = {"role": "tool", "name": names[0], "content": "zqxoutputxqz"}
            called, reply, closing = self._after_a_call([output], arguments)
            if output["content"] not in reply:
                raise BadRow("it leaves out a tool's output")
        except BadRow as error:
            raise UserError(
                f"the chat template cannot be used with tools: {error}; {_NEEDS_TEMPLATE}"
            ) from None
        shared = len(os.path.commonprefix([prompt, called]))
        turn = self.read(self._tokens(called[shared:] + closing), self._tokens(called[:shared]), arguments)
        if [call["name"] for call in turn.calls] != names[:1]:
            raise UserError(
                "the chat template writes tool calls in a form that is not Hermes, and the tokenizer has no "
                "response_template that reads it. Save the tokenizer with one, as TRL's add_response_schema "
                "sets, or set data.chat_template=hermes"
            )
