"""Renders chats with the tokenizer's template, and finds what the template leaves out."""

import contextlib
import functools
import json
import re
from datetime import datetime
from typing import Any

import jinja2

from real_hpc.data.columns import BadRow
from real_hpc.data.messages import Message, is_masked
from real_hpc.data.tool_schemas import function_of, holds_null

OWN_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "tokenize", "conversation", "messages"}
"""Arguments of `apply_chat_template` that follow from the row, and that a user cannot set."""
_END_CHARACTERS = 20
_TEMPLATE_ERRORS = (jinja2.TemplateError, ValueError, TypeError)
_DATE_SETTING = "chat_template_date"
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def fix_date(tokenizer: Any) -> None:
    """Some templates print the date. The tokenizer is saved with today's, so later days give equal tokens."""
    if "strftime_now" in str(tokenizer.chat_template):
        tokenizer.init_kwargs[_DATE_SETTING] = datetime.now().isoformat()


@functools.lru_cache
def _with_date(template: str, date: str) -> str:
    """Transformers passes a template no functions, so the calls are replaced by their results."""
    return _DATE_CALL.sub(lambda call: json.dumps(datetime.fromisoformat(date).strftime(call[2])), template)


def render(
    tokenizer: Any, messages: list[Message], arguments: dict[str, Any], *, to_be_continued: bool
) -> str:
    if not messages:
        return ""
    if tokenizer.chat_template is None:
        raise BadRow(
            "the row is a chat, and the tokenizer has no chat template; "
            "set data.chat_template to a Jinja file"
        )
    if reserved := OWN_ARGUMENTS.intersection(arguments):
        raise BadRow(f"the template argument {min(reserved)} follows from the row, and cannot be set")
    begun = messages[-1]["role"] == "assistant"
    options = arguments | {
        "tokenize": False,
        "add_generation_prompt": to_be_continued and not begun,
        "continue_final_message": to_be_continued and begun,
    }
    if date := tokenizer.init_kwargs.get(_DATE_SETTING):
        template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        options["chat_template"] = _with_date(template, date)
    try:
        return tokenizer.apply_chat_template(messages, **options)
    except _TEMPLATE_ERRORS as error:
        rejection = error
    # Some templates need a content even in a turn that only calls tools.
    if any("content" not in message for message in messages):
        with contextlib.suppress(*_TEMPLATE_ERRORS):
            return tokenizer.apply_chat_template([{"content": ""} | each for each in messages], **options)
    raise BadRow(f"the chat template rejects the row: {rejection}")


class Omission(str):
    """A note that says that the template leaves something out altogether."""


def _presence(piece: str, text: str) -> str:
    """Whether the piece is `whole`, `changed` or `absent` in the text. A template may print it as JSON."""
    spellings = piece.strip(), json.dumps(piece.strip(), ensure_ascii=False)[1:-1]
    if any(each in text for each in spellings):
        return "whole"
    ends = (end for each in spellings for end in (each[:_END_CHARACTERS], each[-_END_CHARACTERS:]))
    return "changed" if any(end in text for end in ends) else "absent"


def ignored_inputs(
    tokenizer: Any, messages: list[Message], arguments: dict[str, Any], text: str
) -> list[str]:
    """Notes about the arguments, tools and turns that the template ignored or changed."""
    notes = [
        f"the chat template does not read the argument {name}"
        for name in arguments
        if name not in ("tools", "chat_template") and name not in str(tokenizer.chat_template)
    ]
    if any(str(function_of(tool).get("name", "")) not in text for tool in arguments.get("tools") or []):
        notes.append(Omission("the chat template leaves out the row's tools"))
    for message in messages:
        presence = "whole" if message["role"] == "assistant" else _presence(message.get("content", ""), text)
        if presence == "absent":
            notes.append(Omission(f"the chat template leaves out a turn with the role {message['role']!r}"))
        elif presence == "changed":
            notes.append(f"the chat template changes a turn with the role {message['role']!r}")
    return notes


def lost_text(messages: list[Message], text: str) -> list[str]:
    """Notes about parts of the assistant's turns that are not in their rendered `text`."""
    notes = []
    for message in messages:
        if message["role"] != "assistant" or is_masked(message):
            continue
        *thoughts, reply = re.split(r"</?think>", message.get("content", ""))
        thoughts += [str(message.get(key, "")) for key in ("reasoning_content", "reasoning", "thinking")]
        functions = [function_of(call) for call in message.get("tool_calls") or []]
        names = [str(function.get("name", "")) for function in functions]
        if any(holds_null(function.get("arguments", {})) for function in functions):
            notes.append("a tool call is trained with a null argument, which saving a table may have added")
        for what, pieces in (("reasoning", thoughts), ("text", [reply]), ("tool calls", names)):
            presences = {_presence(piece, text) for piece in pieces}
            # Templates drop earlier reasoning by design, and the model will not see it in use either.
            if "absent" in presences and (what != "reasoning" or message is messages[-1]):
                notes.append(Omission(f"the chat template leaves out an assistant turn's {what}"))
            elif presences - {"whole"}:
                notes.append(
                    f"the chat template drops or changes an assistant turn's {what}, which is then not "
                    "trained; set data.chat_template to one that keeps it"
                )
    return notes
