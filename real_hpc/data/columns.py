"""The names of the columns that other frameworks use, and the choice among a row's columns."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from real_hpc.core.config import DataConfig

PROMPT_KEYS = ("prompt", "input", "question", "instruction", "query", "problem", "context_messages")
COMPLETION_KEYS = ("completion", "response", "output", "solution", "answer")
CHAT_KEYS = ("messages", "conversations", "conversation")
TEMPLATE_KEYS = ("system", "system_prompt", "history", "tools", "chat_template_kwargs", "enable_thinking")
"""Columns that shape a chat's prompt in TRL, verl or LLaMA-Factory."""
MEDIA_KEYS = ("image", "images", "videos", "audios")


class BadRow(Exception):
    """Says what is wrong with a row. The caller knows where the row is."""


class NotText(BadRow):
    """The row has an image, a video or a sound."""


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(name.replace("\ufeff", "").replace("\u200b", "").replace("-", " ").casefold().split())


class Choice(NamedTuple):
    """The columns that give a row's text."""

    prompt: tuple[str, ...] = ()
    """One column, or two for Alpaca's instruction and input."""
    responses: tuple[str, ...] = ()
    whole: str | None = None
    """The column with a whole chat or text."""


class Columns:
    """`kind` is the data key that the algorithm reads: prompt, completion or pair."""

    def __init__(self, settings: DataConfig, kind: str) -> None:
        self._settings = settings
        self._kind = kind
        self._prompts = (column_key(settings.prompt_key),) if settings.prompt_key else PROMPT_KEYS
        self._completions: tuple[str, ...] = COMPLETION_KEYS
        if settings.completion_key:
            self._completions = (column_key(settings.completion_key),)
        self.pair = column_key(settings.chosen_key), column_key(settings.rejected_key)
        self.bare_row_key = self._prompts[0] if kind == "prompt" else "text"
        """The column name that we give to a row that is only a text or a list."""
        other_names = [] if settings.prompt_key else [*CHAT_KEYS, "text", self.pair[0]]
        self.header_names = [*self._prompts, *other_names]
        """A file's header has one of these names."""
        self.all_names = {*self._prompts, *CHAT_KEYS, *TEMPLATE_KEYS}
        """The columns that may go into the text."""
        if kind != "prompt":
            self.all_names |= {*self._completions, *self.pair}

    def choose(self, cells: Collection[str], chat: str | None, answered: bool) -> Choice:
        """`chat` is the row's column with a whole chat, and `answered` says if a reply ends that chat."""
        prompt = self._prompt(cells)
        settings = self._settings
        completion = next((key for key in self._completions if key in cells), None)
        if self._kind == "prompt" and prompt:
            return Choice(whole=prompt[0]) if prompt[0] in CHAT_KEYS else Choice(prompt)
        if self._kind == "completion":
            # As in TRL, only `prompt` with `completion` beats a chat. Other columns may hold a bare answer.
            named = (
                settings.prompt_key
                or settings.completion_key
                or (prompt, completion) == (("prompt",), "completion")
            )
            if chat and not named:
                return Choice((chat,), (completion,)) if completion and not answered else Choice(whole=chat)
            if prompt and completion:
                return Choice(prompt, (completion,))
        if self._kind == "pair" or (self.pair[0] in cells and not (chat and self._kind == "prompt")):
            if missing := [key for key in self.pair if key not in cells]:
                raise BadRow(
                    f"no column is named {missing[0]}; set data.chosen_key and data.rejected_key to "
                    f"two of {list(cells)}"
                )
            return Choice(prompt or ((chat,) if chat else ()), self.pair)
        whole = chat or ("text" if "text" in cells else None)
        if whole is None or (settings.completion_key and self._kind == "completion"):
            keys = self._completions if prompt else self._prompts
            setting = "completion_key" if prompt else "prompt_key"
            raise BadRow(
                f"no column is named {' or '.join(keys)}; set data.{setting} to one of {list(cells)}"
            )
        return Choice(whole=whole)

    def _prompt(self, cells: Collection[str]) -> tuple[str, ...]:
        key = next((key for key in self._prompts if key in cells), None)
        if self._settings.prompt_key and key is None:
            raise BadRow(
                f"no column is named {self._settings.prompt_key}; set data.prompt_key to one of {list(cells)}"
            )
        if key == "input" and "instruction" in cells and not self._settings.prompt_key:
            return "instruction", "input"
        return (key,) if key else ()
