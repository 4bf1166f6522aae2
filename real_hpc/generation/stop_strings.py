"""Tells whether a token completes one of the user's stop strings."""

import functools
from collections.abc import Callable, Sequence

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_BYTES = 4


class StopStrings:
    def __init__(self, strings: Sequence[str], decode: Callable[[list[int]], str]) -> None:
        self._strings = strings
        self._decode = decode
        self._endings = {_PART_OF_A_CHARACTER, *(string[-1] for string in strings)}
        # A token is at least a byte. We read one more, because a decoder may drop the first token's space.
        self._most_tokens = 1 + max((len(string.encode()) for string in strings), default=0)
        # This check saves decoding a window for most tokens.
        self._may_complete = functools.cache(self._has_an_ending)
        self.with_more = functools.lru_cache(self._with_more)

    def __len__(self) -> int:
        return len(self._strings)

    def _with_more(self, strings: tuple[str, ...]) -> "StopStrings":
        return StopStrings([*self._strings, *strings], self._decode)

    def _has_an_ending(self, token: int) -> bool:
        """Whether the token has a string's last character. It is decoded twice to show its leading space."""
        return not self._endings.isdisjoint(self._decode([token, token]))

    def end(self, tokens: Sequence[int], start: int = 0) -> bool:
        """Whether the last token completes a string that lies within `tokens[start:]`."""
        if len(tokens) <= start or not self._may_complete(tokens[-1]):
            return False
        # With byte fallback, a window that starts inside a character spoils all the bytes after it.
        for earlier in range(_CHARACTER_BYTES):
            text = self._decode(list(tokens[max(start, len(tokens) - self._most_tokens - earlier) :]))
            if not text.startswith(_PART_OF_A_CHARACTER):
                break
        return any(string in text for string in self._strings)
