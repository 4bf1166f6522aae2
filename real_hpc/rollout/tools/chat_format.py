"""Reads tool calls from the model's tokens, and writes the tools' outputs as the chat template would."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from real_hpc.core.errors import UserError
from real_hpc.data.chats import render
from real_hpc.data.columns import BadRow
from real_hpc.data.control_tokens import ControlTokens
from real_hpc.data.messages import Message
from real_hpc.data.tool_schemas import call_id, function_of
from real_hpc.rollout.tools.arguments import cast_arguments
from real_hpc.rollout.tools.call_forms import FORMS, CallForm, read_thought

_MARK = "zqxmarkxqz"
_TRIAL_CALL = {"name": "trial", "arguments": {"text": _MARK}}
_TRIAL_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}}
_TRIAL_TOOL = {"name": "trial", "description": "Tries.", "parameters": _TRIAL_PARAMETERS}
_TRIAL_ARGUMENTS = {"tools": [{"type": "function", "function": _TRIAL_TOOL}]}
_QUESTION = {"role": "user", "content": "?"}
_PARSING_ERRORS = (ValueError, KeyError, TypeError, RecursionError)
_NEEDS_TEMPLATE = "set data.chat_template=hermes, or to a Jinja file that supports tools"


class Turn(NamedTuple):
    message: Message
    error: str | None = None
    """Why the turn's calls cannot be read."""

    @property
    def calls(self) -> list[dict[str, Any]]:
        return [call["function"] for call in self.message.get("tool_calls", [])]


def _checked_call(call: Any, tools: list[Any], *, values_are_text: bool) -> dict[str, Any]:
    function = function_of(call)
    name = function.get("name")
    arguments = function.get("arguments") or function.get("parameters") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError('it needs a "name", and an object of "arguments"')
    schema = next(
        (each.get("parameters") for each in map(function_of, tools) if each.get("name") == name), None
    )
    arguments = cast_arguments(arguments, schema, are_text=values_are_text)
    # This raises for half a surrogate pair, which no tokenizer takes.
    json.dumps([name, arguments], ensure_ascii=False).encode()
    checked = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return checked | {"id": call["id"]} if call.get("id") else checked


def _message_of(parsed: Message, tools: list[Any], *, values_are_text: bool) -> Message:
    message = {"role": "assistant"} | parsed
    found = message.pop("tool_calls", None) or []
    calls = [_checked_call(call, tools, values_are_text=values_are_text) for call in found]
    return message | {"tool_calls": calls} if calls else message


class ChatFormat:
    """`arguments` are a row's arguments for the chat template, with the tools' schemas."""

    def __init__(self, tokenizer: Any, stop_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.stop_tokens = stop_tokens
        self._controls = ControlTokens(tokenizer)
        self._closing = re.compile("|".join(re.escape(self.text([token])) for token in stop_tokens) or "(?!)")
        self.check_json = functools.lru_cache(lambda arguments: self.check(json.loads(arguments)))
        """`check` for arguments in JSON. It takes a millisecond, and most episodes bring the same tools."""

    def text(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self._tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens)

    def _tokens(self, text: str) -> list[int]:
        return self._controls.encode(text).ids

    def prompt_tokens(self, prompt: list[Message], observation: str, arguments: dict[str, Any]) -> list[int]:
        """The prompt with an environment's observation, which stays text whatever it spells."""
        observed = with_observation(prompt, self._controls.as_text(observation))
        earlier = [self._controls.as_text(each) if each["role"] == "tool" else each for each in observed]
        return self._tokens(render(self._tokenizer, earlier, arguments, to_be_continued=True))

    def chat_tokens(self, chat: list[Message], arguments: dict[str, Any]) -> list[int]:
        """An agent's messages, up to where the model's turn begins."""
        return self._tokens(render(self._tokenizer, self._protected(chat), arguments, to_be_continued=True))

    def _protected(self, chat: list[Message]) -> list[Message]:
        """No message can spell a special token. A tool's cannot spell a tag such as <tool_call> either."""
        return [self._controls.as_text(each, only_special=each["role"] != "tool") for each in chat]

    @functools.cached_property
    def _form(self) -> CallForm | None:
        """The known form in which the template writes a call."""
        try:
            turn = self._trial_turn(_TRIAL_ARGUMENTS)[1]
        except BadRow:
            return None
        for form in FORMS:
            with contextlib.suppress(*_PARSING_ERRORS):
                calls = form.read(turn, "")["tool_calls"]
                functions = [_checked_call(call, [], values_are_text=False)["function"] for call in calls]
                if functions == [_TRIAL_CALL]:
                    return form
        return None

    def read(self, turn: Sequence[int], before: Sequence[int], arguments: dict[str, Any]) -> Turn:
        """`before` has the tokens before the turn. A template may have written the turn's start there."""
        tools = arguments.get("tools") or []
        try:
            if self._form:
                parsed = self._form.read(self.text(self._said(turn)), self._since_last_turn(before))
                message = _message_of(parsed, tools, values_are_text=self._form.values_are_text)
                return Turn(self._with_declared_fields(message, turn, before, tools))
            if self._has_response_template:
                return Turn(self._parsed_by_transformers(turn, before, tools))
            error = None
        except _PARSING_ERRORS as failure:
            reason = str(failure).partition("\n")[0]
            error = f"The tool call is malformed: {reason:.200}"
        return Turn(self._plain_message(turn), error)

    def read_without_calls(self, turn: Sequence[int], before: Sequence[int]) -> Message:
        """For a model that was offered no tools. What looks like a call stays text."""
        template = str(self._tokenizer.chat_template)
        parts = read_thought(self.text(self._said(turn)), self._since_last_turn(before), template)
        return {"role": "assistant"} | parts if parts else self._plain_message(turn)

    def _plain_message(self, turn: Sequence[int]) -> Message:
        return {"role": "assistant", "content": self.text(self._said(turn), skip_special_tokens=True)}

    def _said(self, turn: Sequence[int]) -> Sequence[int]:
        return turn[:-1] if turn and turn[-1] in self.stop_tokens else turn

    @property
    def _has_response_template(self) -> bool:
        return bool(getattr(self._tokenizer, "response_template", None))

    def _parsed_by_transformers(
        self, turn: Sequence[int], before: Sequence[int], tools: list[Any]
    ) -> Message:
        parsed = self._tokenizer.parse_response(list(turn), prefix=list(before), tools=tools)
        closing = self.text([token for token in turn[-1:] if token in self.stop_tokens])
        content = str(parsed.get("content") or "").removesuffix(closing)
        return _message_of(parsed | {"content": content}, tools, values_are_text=False)

    def _with_declared_fields(
        self, ours: Message, turn: Sequence[int], before: Sequence[int], tools: list[Any]
    ) -> Message:
        """A `response_template` may name any fields. Its reading wins, unless it misreads the calls."""
        if not self._has_response_template:
            return ours
        try:
            theirs = self._parsed_by_transformers(turn, before, tools)
        except _PARSING_ERRORS:
            return ours
        calls = theirs.pop("tool_calls", None)
        if calls == ours.get("tool_calls"):
            return theirs | {"tool_calls": ours["tool_calls"]} if calls else theirs
        return theirs | ours

    def _since_last_turn(self, tokens: Sequence[int]) -> str:
        stops = (at for at in reversed(range(len(tokens))) if tokens[at] in self.stop_tokens)
        return self.text(tokens[next(stops, -1) + 1 :])

    def reply(
        self,
        messages: list[Message],
        last_token: int,
        arguments: dict[str, Any],
        system: Sequence[Message] = (),
    ) -> list[int]:
        """All that the template puts between a turn that ended with `last_token` and the next turn.

        Rendering sampled tokens again could change them, so the reply is rendered after a made-up turn.
        The chat's `system` message may decide how a turn begins, as with SmolLM3's /no_think.
        """
        after = self._after_a_call if messages[0]["role"] == "tool" else self._after_a_text
        opening = self._protected([*system, _QUESTION])
        text, closing = after(opening, self._protected(messages), arguments)[-2:]
        tokens = self._tokens(closing + text)
        if not closing or last_token not in self.stop_tokens:
            return tokens
        return tokens[1:] if last_token == tokens[0] or self._closes_turns(arguments) else tokens

    def _closes_turns(self, arguments: dict[str, Any]) -> bool:
        """GLM's template does not. Its stop tokens open the next turn, so one cannot stand for another."""
        chat: list[Message] = [_QUESTION, {"role": "assistant", "content": _MARK}]
        text = render(self._tokenizer, chat, arguments, to_be_continued=False)
        return bool(self._closing.search(text.partition(_MARK)[2]))

    def _after_a_text(
        self, opening: list[Message], messages: list[Message], arguments: dict[str, Any]
    ) -> tuple[str, str]:
        """The text after a turn that calls nothing, and the stop token that closes that turn, if one does."""
        chat: list[Message] = [*opening, {"role": "assistant", "content": _MARK}, *messages]
        _, mark, text = render(self._tokenizer, chat, arguments, to_be_continued=True).partition(_MARK)
        if not mark:
            raise BadRow("the chat template leaves out the model's earlier turns")
        closing = self._closing.match(text.lstrip())
        return (text.lstrip()[closing.end() :], closing[0]) if closing else (text, "")

    def _after_a_call(
        self, opening: list[Message], outputs: list[Message], arguments: dict[str, Any]
    ) -> tuple[str, str, str]:
        """The text up to the stop token that closes the call, the text after it, and that token."""
        outputs = [
            each | {"tool_call_id": call_id(each.get("tool_call_id"))} if each["role"] == "tool" else each
            for each in outputs
        ]
        function = _TRIAL_CALL | {"name": outputs[0]["name"]}
        call = {"type": "function", "id": outputs[0]["tool_call_id"], "function": function}
        chat: list[Message] = [*opening, {"role": "assistant", "tool_calls": [call]}, *outputs]
        text = render(self._tokenizer, chat, arguments, to_be_continued=True)
        if _MARK not in text:
            raise BadRow("it leaves out a turn's tool calls")
        closing = self._closing.search(text, text.index(_MARK))
        if not closing:
            raise BadRow("it closes a tool call with no token at which the model stops")
        return text[: closing.start()], text[closing.end() :], closing[0]

    def _trial_turn(self, arguments: dict[str, Any]) -> tuple[str, str, str]:
        """A made-up call as the template writes it: the text before its turn, the turn and its stop token."""
        prompt = render(self._tokenizer, [_QUESTION], arguments, to_be_continued=True)
        output: Message = {"role": "tool", "name": _TRIAL_CALL["name"], "content": "zqxoutputxqz"}
        called, reply, closing = self._after_a_call([_QUESTION], [output], arguments)
        if output["content"] not in reply:
            raise BadRow("it leaves out a tool's output")
        shared = os.path.commonprefix([prompt, called])
        # The prompt may open a thought with a tag that starts like the call's.
        shared = re.sub(r"(?:<[^<>\s]*|\[[^\[\]\s]*|<think>\s*)\Z", "", shared)
        return shared, called[len(shared) :], closing

    def check(self, arguments: dict[str, Any]) -> None:
        """Refuses a template that hides the tools or their outputs, or whose calls cannot be read back."""
        try:
            prompt = render(self._tokenizer, [_QUESTION], arguments, to_be_continued=True)
            if any(function_of(tool)["name"] not in prompt for tool in arguments["tools"]):
                raise BadRow("it leaves out the tools' schemas")
            before, turn, closing = self._trial_turn(arguments)
        except BadRow as error:
            raise UserError(
                f"the chat template cannot be used with tools: {error}; {_NEEDS_TEMPLATE}"
            ) from None
        if self.read(self._tokens(turn + closing), self._tokens(before), arguments).calls != [_TRIAL_CALL]:
            raise UserError(
                "the chat template writes tool calls in none of the forms of Hermes, Qwen's XML, Llama, "
                "Mistral, GLM and OLMo 3, and the tokenizer has no response_template that reads them. Save "
                "the tokenizer with one, as TRL's add_response_schema sets, or set data.chat_template=hermes"
            )


def with_observation(prompt: list[Message], observation: str) -> list[Message]:
    *earlier, last = prompt
    return [*earlier, last | {"content": last.get("content", "") + observation}]
