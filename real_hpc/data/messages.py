"""Turns each known way to write a chat into the messages that chat templates take."""

import contextlib
import re
from typing import Any

from real_hpc.data.columns import BadRow, NotText, column_key
from real_hpc.data.literals import parse_literal

Message = dict[str, Any]
ASSISTANT_TURN = "\n\nAssistant:"
_HUMAN_TURN = "\n\nHuman:"
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
    "system": "system",
}
_CHAT_ROLE = re.compile(r"""(?:role|from)['"]\s*:\s*['"](?:system|user|assistant|human|gpt)['"]""")
_CHAT_START = re.compile(r"""\[\s*\{\s*['"](?:role|content|from)['"]\s*:""")


def looks_like_messages(value: Any) -> bool:
    """Whether the value is one message, or a list that starts with one."""
    first = parse_literal(value[0]) if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def chat_in_text(text: str, column: str, *, is_response: bool) -> Any:
    """The messages that a text spells, or else the text. Other JSON with roles in it stays text."""
    if not (text.startswith("[") and text.endswith("]") and _CHAT_ROLE.search(text)):
        return text
    if looks_like_messages(parsed := parse_literal(text)):
        with contextlib.suppress(BadRow):
            messages = messages_of([parse_literal(item) for item in parsed], column)
            if not is_response or any(message["role"] == "assistant" for message in messages):
                return messages
    if parsed is text and _CHAT_START.match(text):
        raise BadRow(f"{column} starts like a list of messages, but cannot be read as one: {text[:80]}")
    return text


def messages_of(value: Any, column: str) -> list[Message]:
    items = value if isinstance(value, list) else [value]
    messages = [_message(item, column) for item in items if isinstance(item, dict)]
    if len(messages) < len(items) or not all(map(_is_complete, messages)):
        raise BadRow(
            f"{column} must be a text or a list of messages with a role and a text content, "
            f"not {str(value)[:80]}"
        )
    return messages


def _is_complete(message: Message) -> bool:
    has_content = isinstance(message.get("content"), str) or "tool_calls" in message
    return has_content and isinstance(message.get("role"), str)


def _message(item: dict[str, Any], column: str) -> Message:
    # Tables fill in every key that any message has.
    message = {column_key(str(name)): value for name, value in item.items() if value is not None}
    if "role" not in message and "from" in message:
        given_role = str(message.pop("from")).strip().lower()
        if given_role not in _ROLES:
            raise BadRow(f"{column} has a turn from {given_role!r}, which is not one of {', '.join(_ROLES)}")
        message |= {"role": given_role, "content": message.pop("value", None)}
    # Templates drop or misprint a role that they do not know.
    given_role = str(message.get("role")).strip().lower()
    if given_role in _ROLES:
        message["role"] = _ROLES[given_role]
    if given_role == "function_call":
        message |= {"content": "", "tool_calls": _calls_of(message.get("content"), column)}
    elif "function_call" in message:  # OpenAI's older form
        message["tool_calls"] = _calls_of(message.pop("function_call"), column)
    if "tool_calls" in message:
        calls = parse_literal(message["tool_calls"] or [])
        if not isinstance(calls, list):
            raise BadRow(f"tool_calls in {column} must be a list, not {str(calls)[:80]}")
        message["tool_calls"] = [parse_literal(call) for call in calls]
    if isinstance(parts := message.get("content"), list):
        message["content"] = "".join(_text_of_part(part, column) for part in parts)
    return message


def _calls_of(value: Any, column: str) -> list[dict[str, Any]]:
    calls = parse_literal(value)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise BadRow(f"a function_call in {column} must be JSON with a name, not {str(value)[:80]}")
    return [{"type": "function", "function": call} for call in calls]


def _text_of_part(part: Any, column: str) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise NotText(
            f"{column} has content that is not text, which these models cannot read: {str(part)[:80]}"
        )
    return text


def wrapped(text: str, role: str) -> list[Message]:
    """A text as one message, or hh-rlhf's transcript as its turns."""
    if not (text.startswith(_HUMAN_TURN) and ASSISTANT_TURN in text):
        return [{"role": role, "content": text}] if text or role == "assistant" else []
    _, *parts = re.split(r"\n\n(Human|Assistant): ?", text.removesuffix(ASSISTANT_TURN))
    roles = ["user" if given_role == "Human" else "assistant" for given_role in parts[::2]]
    return [{"role": role, "content": content} for role, content in zip(roles, parts[1::2])]


def earlier_turns(history: Any) -> list[Message] | None:
    """LLaMA-Factory's `history`: pairs of a question and its answer. Another form gives None."""
    if looks_like_messages(history):
        return messages_of(history, "history")
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        return None
    roles = "user", "assistant"
    return [{"role": role, "content": str(text)} for pair in history for role, text in zip(roles, pair)]


def is_masked(message: Message) -> bool:
    """OpenAI's format marks a turn that is not trained with `weight`, and ms-swift's with `loss`."""
    return message.get("weight") == 0 or message.get("loss") is False
