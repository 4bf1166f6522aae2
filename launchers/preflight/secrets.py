"""Keeps secrets out of config.yaml and the scripts, which other users and the site's accounting can read."""

import dataclasses
import re

from real_hpc.core.bounds import leaves_of
from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.secrets import SECRET_NAME, SECRET_VARIABLE, exported_secrets

_SECRET_VALUE = re.compile(r"://[^/@\s:]*:[^/@\s]+@|\b(hf_|ghp_|sk-)[A-Za-z0-9]{30,}")
_VARIABLE_SECTIONS = ("cluster.environment.", "cluster.site.")


def _entries(config: Config) -> list[tuple[str, str]]:
    leaves = leaves_of(dataclasses.asdict(config))
    return [(key, str(value)) for key, value in leaves if not isinstance(value, bool | None)]


def _is_secret(key: str, value: str, exported: set[str]) -> bool:
    pattern = SECRET_VARIABLE if key.startswith(_VARIABLE_SECTIONS) else SECRET_NAME
    # A directive such as --export may assign variables.
    assigned = re.findall(r"(\w+)=[^,\s]", value) if key.startswith("cluster.") else []
    return bool(
        any(map(pattern.search, key.split(".")[2:]))
        or any(map(SECRET_VARIABLE.search, assigned))
        or _SECRET_VALUE.search(value)
        or any(secret in value for secret in exported)
    )


def refuse_secrets(config: Config, stored: Config | None = None) -> None:
    """Values that a run has already stored are accepted, so that the run can be resumed."""
    exported = exported_secrets(SECRET_NAME)
    already_stored = set(_entries(stored)) if stored else set()
    for key, value in _entries(config):
        if (key, value) not in already_stored and _is_secret(key, value, exported):
            raise UserError(
                f"{key} looks like a secret, and would be written to the run folder; "
                "export it in your shell, and the jobs inherit it"
            )
