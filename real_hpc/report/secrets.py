"""Hides what may be a secret from texts that other people read: a report, a status, a sweep's labels."""

import re
from typing import Any

from real_hpc.core.bounds import leaves_of, settings_of
from real_hpc.core.config import Config
from real_hpc.core.periods import read_outline
from real_hpc.core.run_folder import RunFolder
from real_hpc.core.secrets import HIDDEN, SECRET_VARIABLE, exported_secrets

_SECRET_NAME = re.compile(r"key|token|secret|pass|pwd|auth|credential|header|cookie", re.IGNORECASE)
_COLUMN_OR_TOKEN = re.compile(r".*(?:answer|label|prompt|solution|column)_key=[a-z_]+|.*token\w*=<.*>")
_RANDOM_WORD = re.compile(r"(?<![\w/.-])(?=[\w-]*\d)[\w-]{16,}")
_URL = re.compile(r"\w://\S+")
_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)|(?<=[?&])([\w.-]+=)([^&\s'\"<>]+)")
_SHORTEST = 6
"""Hiding a shorter text everywhere would garble other words."""


def secrets_of(config: Config, *earlier_values: Any, suspect_all: bool = False) -> list[str]:
    """The texts that may be secrets, longest first. Of the settings, only free-form keys are searched."""
    values = [*(value for _, value, _ in settings_of(config)), *earlier_values]
    found = set()
    for name, text in leaves_of([value for value in values if isinstance(value, dict)]):
        if not isinstance(text, str):
            continue
        found |= set(_RANDOM_WORD.findall(text))
        found |= {match[2] or match[0] for match in _IN_URL.finditer(text)}
        if suspect_all or (_SECRET_NAME.search(name) and not _COLUMN_OR_TOKEN.fullmatch(f"{name}={text}")):
            found.add(text)
    found |= exported_secrets(SECRET_VARIABLE)
    return sorted((text for text in found if len(text) >= _SHORTEST), key=len, reverse=True)


def secrets_of_run(folder: RunFolder, *, suspect_all: bool = False) -> list[str]:
    earlier = [
        value for period in read_outline(folder).periods for pair in period.changes.values() for value in pair
    ]
    return secrets_of(folder.read_config(), *earlier, suspect_all=suspect_all)


def hide(value: Any, secrets: list[str]) -> Any:
    """Hides the secrets in a text, or in all texts within a JSON value."""
    if isinstance(value, dict):
        return {name: hide(item, secrets) for name, item in value.items()}
    if isinstance(value, list):
        return [hide(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, HIDDEN)
    return _URL.sub(lambda url: _IN_URL.sub(lambda match: (match[1] or "") + HIDDEN, url[0]), value)
