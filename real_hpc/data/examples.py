"""Turns a row of any known shape into a prompt, its given responses and the chat template's arguments."""

import math
import os
import re
from typing import Any, NamedTuple

from real_hpc.core.config import DataConfig
from real_hpc.core.errors import warn
from real_hpc.data.columns import (
    CHAT_KEYS,
    MEDIA_KEYS,
    TEMPLATE_KEYS,
    BadRow,
    Choice,
    Columns,
    NotText,
    column_key,
)
from real_hpc.data.literals import parse_literal
from real_hpc.data.messages import (
    ASSISTANT_TURN,
    Message,
    chat_in_text,
    earlier_turns,
    looks_like_messages,
    messages_of,
    wrapped,
)
from real_hpc.data.tool_schemas import without_null_arguments, without_nulls

Text = Any
"""A string, or a list of {role, content} messages."""

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_PLACEHOLDER = re.compile("<(?:image|video|audio)>")
_OPTIONAL_KEYS = frozenset(TEMPLATE_KEYS + MEDIA_KEYS)


class Example(NamedTuple):
    prompt: Text
    responses: list[Text]
    """No response, one completion, or the chosen and the rejected response. Each continues the prompt."""
    arguments: dict[str, Any]
    """The chat template's arguments, which include the tools."""
    given: Text
    """The prompt before it became a chat."""


class ExampleReader:
    def __init__(self, settings: DataConfig, kind: str) -> None:
        self._settings = settings
        self._kind = kind
        self.columns = Columns(settings, kind)
        self._choices: dict[tuple[Any, ...], Choice] = {}
        self.used: dict[str, None] = {}
        """The keys of the columns that have gone into any row's text."""
        self.notes: list[str] = []
        """Warnings about the latest row."""
        self.media: list[str] = []
        """The latest row's columns of images, videos or sounds."""

    def read(self, row: Any) -> Example:
        cells = self._cells(row)
        self.notes = []
        if self._settings.prompt_is_optional and not cells.keys() & set(self.columns.header_names):
            return Example([{"role": "user", "content": ""}], [], self._settings.template_arguments, "")
        choice = self._choice(cells)
        prompt, responses = self._texts(cells, choice)
        if self._kind == "prompt" and not prompt:
            raise BadRow("the prompt is empty")
        responses = responses[: ("prompt", "completion", "pair").index(self._kind)]
        extras = {key: cells[key] for key in cells.keys() & _OPTIONAL_KEYS if not _is_empty(cells[key])}
        for key in (*choice.prompt, *choice.responses):
            extras.pop(key, None)
        self.media = [key for key in MEDIA_KEYS if key in extras]
        if self.media and (placeholder := _PLACEHOLDER.search(str([prompt, *responses]))):
            raise NotText(
                f"the text refers to {placeholder[0]}, which these models cannot read; remove the row"
            )
        self.notes += [f"the column {key} is not used: only text is read" for key in self.media]
        if self._settings.chat or any(isinstance(text, list) for text in (prompt, *responses)):
            return self._chat(prompt, responses, extras)
        unused = [f"the column {key}" for key in TEMPLATE_KEYS if key in extras]
        if self._settings.template_arguments:
            unused.append("data.template_arguments")
        self.notes += [f"{name} is not used for plain text; set data.chat=true to use it" for name in unused]
        return Example(prompt, responses, {}, prompt)

    def _cells(self, row: Any) -> dict[str, Any]:
        if isinstance(row, str | list):
            row = {self.columns.bare_row_key: row}
        if not isinstance(row, dict):
            raise BadRow(f"a row must be an object or a text, not {row!r}")
        cells = {column_key(name): value for name, value in row.items()}
        if len(cells) < len(row):
            raise BadRow(f"two of the columns {list(row)} differ only in letter case or spacing; rename one")
        return cells

    def _choice(self, cells: dict[str, Any]) -> Choice:
        chat = next((key for key in CHAT_KEYS if key in cells and _holds_chat(cells, key)), None)
        # A table that mixes shapes leaves the other shape's cells empty.
        optional = cells.keys() - self.columns.pair if chat else cells.keys() & {"solution"}
        names = [key for key in cells if not (key in optional and _is_empty(cells[key]))]
        answered = chat is not None and self._kind == "completion" and _is_answered(_text(cells, chat))
        row_form = (chat, answered, *names)
        if row_form not in self._choices:
            choice = self.columns.choose(names, chat, answered)
            self._choices[row_form] = choice
            if choice.responses == ("solution",) and "answer" in names and not self._settings.completion_key:
                warn("completions come from `solution`; set data.completion_key=answer for the bare answer")
            self.used |= dict.fromkeys(filter(None, (*choice.prompt, *choice.responses, choice.whole)))
        return self._choices[row_form]

    def _texts(self, cells: dict[str, Any], choice: Choice) -> tuple[Text, list[Text]]:
        if choice.whole:
            whole = _text(cells, choice.whole)
            if self._settings.chat and isinstance(whole, str) and len(turns := wrapped(whole, "user")) > 1:
                whole = turns
            return (whole[:0], [whole]) if self._kind == "completion" else (_unanswered(whole), [])
        prompt = _text(cells, choice.prompt[0]) if choice.prompt else None
        if len(choice.prompt) > 1 and cells["input"]:
            # Alpaca's input, often empty, is the material for the instruction.
            prompt = f"{prompt}\n\n{_text(cells, 'input')}"
        if len(choice.responses) == 2:
            whole_chat = choice.prompt and choice.prompt[0] in CHAT_KEYS
            return self._pair(cells, choice.responses, _unanswered(prompt) if whole_chat else prompt)
        return prompt, [_text(cells, key, is_response=True) for key in choice.responses]

    def _pair(
        self, cells: dict[str, Any], keys: tuple[str, ...], prompt: Text | None
    ) -> tuple[Text, list[Text]]:
        pair = [_text(cells, key, may_be_empty=prompt is not None, is_response=True) for key in keys]
        if type(pair[0]) is not type(pair[1]):
            raise BadRow("one response of the pair is a text and the other a list of messages")
        if self._settings.label_key:
            label_key = column_key(self._settings.label_key)
            self.used[label_key] = None
            label = cells.get(label_key)
            if str(label).strip() not in ("1", "2", "1.0", "2.0"):
                raise BadRow(f"{self._settings.label_key} must be 1 or 2, not {label!r}")
            if float(str(label)) == 2:
                pair.reverse()
        repeats_prompt = isinstance(pair[0], list) and pair[0][0]["role"] != "assistant"
        if prompt is not None and not repeats_prompt:
            return prompt, pair
        shared = _shared_prompt_length(*pair)
        return pair[0][:shared], [text[shared:] for text in pair]

    def _chat(self, given: Text, responses: list[Text], extras: dict[str, Any]) -> Example:
        prompt = given if isinstance(given, list) else wrapped(given, "user")
        if isinstance(given, str) and given.endswith(ASSISTANT_TURN):  # the space belongs to hh-rlhf's marker
            responses = [text.removeprefix(" ") if isinstance(text, str) else text for text in responses]
        responses = [text if isinstance(text, list) else wrapped(text, "assistant") for text in responses]
        if not extras:
            return Example(prompt, responses, self._settings.template_arguments, given)
        if prompt:
            prompt = self._with_opening(prompt, extras)
        else:
            responses = [self._with_opening(each, extras) for each in responses]
        arguments = self._arguments(extras)
        if "tools" in extras and (tools := arguments.get("tools")):
            prompt, *responses = (without_null_arguments(each, tools) for each in (prompt, *responses))
        return Example(prompt, responses, arguments, given)

    def _with_opening(self, messages: list[Message], extras: dict[str, Any]) -> list[Message]:
        """Adds the system prompt and the earlier turns. A chat's own system message wins."""
        system = messages[:1] if messages[0]["role"] == "system" else []
        rest = messages[len(system) :]
        key = next((key for key in ("system", "system_prompt") if key in extras), None)
        if key and not system:
            system = [{"role": "system", "content": str(extras[key])}]
            self.used[key] = None
        elif key and system[0].get("content") != extras[key]:
            self.notes.append(
                f"the column {key} is not used, because the chat has a system message of its own"
            )
        if earlier := earlier_turns(parse_literal(extras.get("history"))):
            rest = earlier + rest
            self.used["history"] = None
        elif "history" in extras:
            self.notes.append("the column history is not used, because it is not a list of turns")
        return system + rest

    def _arguments(self, extras: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(self._settings.template_arguments)
        if "enable_thinking" in extras:
            flag = _FLAGS.get(str(extras["enable_thinking"]).lower())
            if flag is None:
                raise BadRow(f"enable_thinking must be true or false, not {extras['enable_thinking']!r:.80}")
            arguments["enable_thinking"] = flag
            self.used["enable_thinking"] = None
        if own := parse_literal(extras.get("chat_template_kwargs")):
            if not isinstance(own, dict):
                raise BadRow(f"chat_template_kwargs must be an object, not {own!r:.80}")
            arguments |= {name: value for name, value in own.items() if value is not None}
            self.used["chat_template_kwargs"] = None
        if tools := parse_literal(extras.get("tools")):
            tools = [parse_literal(tool) for tool in (tools if isinstance(tools, list) else [tools])]
            if all(isinstance(tool, dict) for tool in tools):
                arguments["tools"] = without_nulls(tools)
                self.used["tools"] = None
            else:
                self.notes.append("the column tools is not used, because it is not a list of JSON schemas")
        return arguments


def _holds_chat(cells: dict[str, Any], key: str) -> bool:
    """A `conversation` of another form is an ordinary column."""
    value = cells[key]
    return not _is_empty(value) and (key == "messages" or looks_like_messages(parse_literal(value)))


def _is_empty(value: Any) -> bool:
    """Tables write a missing value in all these ways."""
    return value in (None, "", [], {}, "[]", "{}", "null") or (isinstance(value, float) and math.isnan(value))


def _is_answered(whole: Text) -> bool:
    return isinstance(whole, list) and whole[-1]["role"] == "assistant"


def _unanswered(whole: Text) -> Text:
    return whole[:-1] if _is_answered(whole) else whole


def _shared_prompt_length(chosen: Text, rejected: Text) -> int:
    if isinstance(chosen, list):
        last = min(len(chosen), len(rejected)) - 1
        return next((index for index in range(last) if chosen[index] != rejected[index]), last)
    common = os.path.commonprefix([chosen, rejected])
    if ASSISTANT_TURN in common:
        return common.rindex(ASSISTANT_TURN) + len(ASSISTANT_TURN)
    return max(0, common.rfind(" "), common.rfind("\n"))


def _text(cells: dict[str, Any], key: str, *, may_be_empty: bool = False, is_response: bool = False) -> Text:
    value = cells[key]
    if isinstance(value, str):
        value = chat_in_text(value, key, is_response=is_response)
    if isinstance(value, str) and (may_be_empty or value.strip()):
        return value
    if type(value) is int:
        return str(value)
    if value is None or isinstance(value, str) or value == []:
        raise BadRow(f"{key} is empty")
    return messages_of([parse_literal(item) for item in value] if isinstance(value, list) else value, key)
