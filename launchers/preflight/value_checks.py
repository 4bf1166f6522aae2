"""Checks a config's values: the bounds that its fields state, and the few rules that need code."""

import re

from real_hpc.bounds import check_bounds
from real_hpc.config import Config
from real_hpc.errors import UserError

STAGES = ("profile", "search", "execute")
_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|KEY)($|_)", re.IGNORECASE)


def check_values(config: Config) -> None:
    check_bounds(config)
    if config.epochs and config.iterations:
        raise UserError(
            f"epochs and iterations={config.iterations} both give the run's length; add iterations=null"
        )
    for key, path in (("path", config.data.path), ("eval_path", config.data.eval_path)):
        if path == [] or any(
            isinstance(each, dict | list) for each in (path if isinstance(path, list) else [path])
        ):
            raise UserError(f"data.{key} must be a name or a list of names, not {path}")
    if config.data.delimiter is not None and len(config.data.delimiter) != 1:
        raise UserError(f"data.delimiter must be one character, not {config.data.delimiter!r}")
    for section, values in (("environment", config.cluster.environment), ("site", config.cluster.site)):
        for name in values:
            if _SECRET.search(name):
                raise UserError(
                    f"cluster.{section}.{name} looks like a secret, and would be written to the run folder; "
                    "export it in your shell, and the jobs inherit it"
                )
            if section == "environment" and not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise UserError(f"cluster.environment: {name!r} is not a variable name")
