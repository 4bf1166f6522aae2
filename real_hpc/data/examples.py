"""Turns a row in TRL's, verl's or OpenRLHF's format into a prompt and its given responses."""

import functools
import os
from typing import Any, NamedTuple

from real_hpc.config import DataConfig

PROMPT_KEYS = ("prompt", "input", "question", "instruction", "query", "problem")
COMPLETION_KEYS = ("completion", "response", "output", "answer")
_ASSISTANT_TURN = "\n\nAssistant:"

Text = Any
"""A string, or a list of {role, content} messages."""


class BadRow(Exception):
    """Says what is wrong with a row. The caller knows where the row is."""


class Example(NamedTuple):
    prompt: Text
    responses: list[Text]
    """Empty, one completion, or the chosen and the rejected response. Each continues the prompt."""


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(name.replace("\ufeff", "").replace("\u200b", "").replace("-", " ").casefold().split())


class ExampleReader:
    """`kind` is the data key that the algorithm reads: prompt, completion or pair."""

    def __init__(self, settings: DataConfig, kind: str) -> None:
        self._settings, self._kind = settings, kind
        self._prompt_keys = [column_key(settings.prompt_key)] if settings.prompt_key else list(PROMPT_KEYS)
        self._completion_keys = (
            [column_key(settings.completion_key)] if settings.completion_key else list(COMPLETION_KEYS)
        )
        self._pair_keys = [column_key(settings.chosen_key), column_key(settings.rejected_key)]
        self.header_names = self._prompt_keys + (
            [] if settings.prompt_key else ["messages", "text", self._pair_keys[0]]
        )

    def _cells(self, row: Any) -> dict[str, Any]:
        if isinstance(row, str | list):
            row = {self._prompt_keys[0] if self._kind == "prompt" else "text": row}
        if not isinstance(row, dict):
            raise BadRow(f"a row must be an object or a text, not {row!r}")
        cells = {column_key(name): value for name, value in row.items()}
        if len(cells) < len(row):
            raise BadRow(f"two of the columns {list(row)} differ only in letter case or spacing; rename one")
        return cells

    def read(self, row: Any) -> Example:
        example = self._example(self._cells(row))
        if self._kind == "prompt":
            if not example.prompt:
                raise BadRow("the prompt is empty")
            example = Example(example.prompt, [])
        elif self._kind == "completion":
            example = Example(example.prompt, example.responses[:1])
        chat = self._settings.chat or any(
            isinstance(text, list) for text in (example.prompt, *example.responses)
        )
        if not chat:
            return example
        return Example(
            _as_messages(example.prompt, "user"),
            [_as_messages(text, "assistant") for text in example.responses],
        )

    def as_given(self, row: Any, example: Example) -> Text:
        """The prompt before `data.chat` wrapped it in a message."""
        wrapped = self._settings.chat and self._kind == "prompt"
        return self._example(self._cells(row)).prompt if wrapped else example.prompt

    def _example(self, cells: dict[str, Any]) -> Example:
        prompt = self._prompt(cells)
        if prompt is not None and self._kind == "prompt":
            return Example(prompt, [])
        completion_key = next((key for key in self._completion_keys if key in cells), None)
        if self._kind == "completion" and prompt is not None and completion_key:
            return Example(prompt, [_text(cells, completion_key)])
        if self._kind == "pair" or self._pair_keys[0] in cells:
            return self._pair(cells, prompt)
        whole_key = next((key for key in ("messages", "text") if key in cells), None)
        if whole_key is None or (self._settings.completion_key and self._kind == "completion"):
            keys, setting = (
                (self._prompt_keys, "prompt_key")
                if prompt is None
                else (self._completion_keys, "completion_key")
            )
            raise BadRow(
                f"no column is named {' or '.join(keys)}; set data.{setting} to one of {list(cells)}"
            )
        whole = _text(cells, whole_key)
        if self._kind == "completion":
            return Example(whole[:0], [whole])
        answered = isinstance(whole, list) and whole[-1]["role"] == "assistant"
        return Example(whole[:-1] if answered else whole, [])

    def _prompt(self, cells: dict[str, Any]) -> Text | None:
        key = next((key for key in self._prompt_keys if key in cells), None)
        if self._settings.prompt_key:
            if key is None:
                raise BadRow(
                    f"no column is named {self._settings.prompt_key}; "
                    f"set data.prompt_key to one of {list(cells)}"
                )
        elif key == "input" and "instruction" in cells:
            # Alpaca's rows: the input, often empty, is the material for the instruction.
            instruction = _text(cells, "instruction")
            return f"{instruction}\n\n{_text(cells, key)}" if cells[key] else instruction
        return None if key is None else _text(cells, key)

    def _pair(self, cells: dict[str, Any], prompt: Text | None) -> Example:
        if missing := [key for key in self._pair_keys if key not in cells]:
            raise BadRow(
                f"no column is named {missing[0]}; set data.chosen_key and data.rejected_key to "
                f"two of {list(cells)}"
            )
        pair = [_text(cells, key, may_be_empty=prompt is not None) for key in self._pair_keys]
        if type(pair[0]) is not type(pair[1]):
            raise BadRow("one response of the pair is a text and the other a list of messages")
        if self._settings.label_key:
            label = cells.get(column_key(self._settings.label_key))
            if str(label).strip() not in ("1", "2", "1.0", "2.0"):
                raise BadRow(f"{self._settings.label_key} must be 1 or 2, not {label!r}")
            pair = pair if float(str(label)) == 1 else pair[::-1]
        repeats_prompt = isinstance(pair[0], list) and pair[0][0]["role"] != "assistant"
        if prompt is not None and not repeats_prompt:
            return Example(prompt, pair)
        shared = _shared_prompt_length(*pair)
        return Example(pair[0][:shared], [text[shared:] for text in pair])


def _shared_prompt_length(chosen: Text, rejected: Text) -> int:
    if isinstance(chosen, list):
        last = min(len(chosen), len(rejected)) - 1
        return next((index for index in range(last) if chosen[index] != rejected[index]), last)
    common = os.path.commonprefix([chosen, rejected])
    if _ASSISTANT_TURN in common:
        return common.rindex(_ASSISTANT_TURN) + len(_ASSISTANT_TURN)
    return max(0, common.rfind(" "), common.rfind("\n"))


def _text(cells: dict[str, Any], key: str, *, may_be_empty: bool = False) -> Text:
    value = cells[key]
    if isinstance(value, str) and (may_be_empty or value.strip()):
        return value
    if type(value) is int:
        return str(value)
    if value is None or isinstance(value, str) or value == []:
        raise BadRow(f"{key} is empty")
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        # Parquet fills in every key that any message has.
        messages = [
            {column_key(name): item for name, item in message.items() if item is not None}
            for message in value
        ]
        if all(
            isinstance(m.get("role"), str) and (isinstance(m.get("content"), str) or "tool_calls" in m)
            for m in messages
        ):
            return messages
    raise BadRow(
        f"{key} must be a text or a list of messages with a role and a text content, not {str(value)[:80]}"
    )


def _as_messages(text: Text, role: str) -> Text:
    if isinstance(text, list):
        return text
    return [{"role": role, "content": text}] if text or role == "assistant" else []
