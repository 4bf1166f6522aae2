"""Turns each known way to write a chat into the messages that chat templates take."""

import re
from typing import Any

from real_hpc.data.columns import BadRow, column_key
from real_hpc.data.literals import parse_literal

Message = dict[str, Any]
ASSISTANT_TURN, _HUMAN_TURN = "\n\nAssistant:", "\n\nHuman:"
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
    "system": "system",
}
_CHAT_ROLE = re.compile(r"""(?:role|from)['"]\s*:\s*['"](?:system|user|assistant|human|gpt)['"]""")
_CHAT_START = re.compile(r"""\[\s*\{\s*['"](?:role|content|from)['"]\s*:""")


def looks_like_messages(value: Any) -> bool:
    """Whether it is one message, or a list that starts with one."""
    first = parse_literal(value[0]) if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def chat_in_text(text: str, column: str) -> Any:
    """The messages that a text spells, or else the text. JSON about other roles than a chat's stays text."""
    if not (text.startswith("[") and text.endswith("]") and _CHAT_ROLE.search(text)):
        return text
    if looks_like_messages(parsed := parse_literal(text)):
        return parsed
    if parsed is text and _CHAT_START.match(text):
        raise BadRow(f"{column} starts like a list of messages, but cannot be read as one: {text[:80]}")
    return text


def messages_of(value: Any, column: str) -> list[Message]:
    items = value if isinstance(value, list) else [value]
    messages = [_message(item, column) for item in items if isinstance(item, dict)]
    if len(messages) < len(items) or not all(
        isinstance(m.get("role"), str) and (isinstance(m.get("content"), str) or "tool_calls" in m)
        for m in messages
    ):
        raise BadRow(
            f"{column} must be a text or a list of messages with a role and a text content, "
            f"not {str(value)[:80]}"
        )
    return messages


def _message(item: dict[str, Any], column: str) -> Message:
    # Tables fill in every key that any message has.
    message = {column_key(str(name)): value for name, value in item.items() if value is not None}
    if "role" not in message and "from" in message:
        _convert_sharegpt(message, column)
    if "tool_calls" in message:
        calls = parse_literal(message["tool_calls"] or [])
        if not isinstance(calls, list):
            raise BadRow(f"tool_calls in {column} must be a list, not {str(calls)[:80]}")
        message["tool_calls"] = [parse_literal(call) for call in calls]
    if isinstance(parts := message.get("content"), list):
        message["content"] = "".join(_text_of_part(part, column) for part in parts)
    return message


def _convert_sharegpt(message: Message, column: str) -> None:
    speaker, text = str(message.pop("from")).lower(), message.pop("value", None)
    if speaker not in _SHAREGPT_ROLES:
        raise BadRow(
            f"{column} has a turn from {speaker!r}, which is not one of {', '.join(_SHAREGPT_ROLES)}"
        )
    message |= {"role": _SHAREGPT_ROLES[speaker], "content": text}
    if speaker == "function_call":
        calls = parse_literal(text)
        calls = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) and "name" in call for call in calls):
            raise BadRow(f"a function_call in {column} must be JSON with a name, not {str(text)[:80]}")
        message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}


def _text_of_part(part: Any, column: str) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise BadRow(
            f"{column} has content that is not text, which these models cannot read: {str(part)[:80]}"
        )
    return text


def wrapped(text: str, role: str) -> list[Message]:
    """A text as one message, or hh-rlhf's transcript as its turns."""
    if not (text.startswith(_HUMAN_TURN) and ASSISTANT_TURN in text):
        return [{"role": role, "content": text}] if text or role == "assistant" else []
    _, *parts = re.split(r"\n\n(Human|Assistant): ?", text.removesuffix(ASSISTANT_TURN))
    roles = ["user" if speaker == "Human" else "assistant" for speaker in parts[::2]]
    return [{"role": role, "content": content} for role, content in zip(roles, parts[1::2])]


def earlier_turns(history: Any) -> list[Message]:
    """LLaMA-Factory's `history`: pairs of a question and its answer."""
    if looks_like_messages(history):
        return messages_of(history, "history")
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise BadRow(
            f"history must be a list of [question, answer] pairs, not {str(history)[:80]}; or rename it"
        )
    roles = "user", "assistant"
    return [{"role": role, "content": str(text)} for pair in history for role, text in zip(roles, pair)]


def is_masked(message: Message) -> bool:
    """OpenAI's format marks a turn that is not trained with `weight`, and ms-swift's with `loss`."""
    return message.get("weight") == 0 or message.get("loss") is False
