"""Knows the secrets that the user has exported, by the names of their variables."""

import os
import re

HIDDEN = "***"
_CLEAR_WORDS = r"SECRET|PASS(WORD|WD|PHRASE)|CREDENTIALS?|(API|ACCESS|PRIVATE|LICENSE)[_-]?KEY"
SECRET_NAME = re.compile(
    rf"({_CLEAR_WORDS}|(API|ACCESS|AUTH|HF)[_-]?TOKEN|AUTHORIZATION)($|[_-])", re.IGNORECASE
)
SECRET_VARIABLE = re.compile(rf"{SECRET_NAME.pattern}|(TOKEN|(^|_)KEY)($|_)", re.IGNORECASE)
"""The wider pattern for variables. In settings, `token` means a model's token and `key` a column."""
_SHORTEST_SECRET = 16


def exported_secrets(names: re.Pattern[str]) -> set[str]:
    return {
        value
        for name, value in os.environ.items()
        if names.search(name) and len(value) >= _SHORTEST_SECRET and not value.startswith("/")
    }


def without_exported_secrets(text: str) -> str:
    """An error of the user's code may quote a URL or a command, with a key in it."""
    for secret in sorted(exported_secrets(SECRET_VARIABLE), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text
