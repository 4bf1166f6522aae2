"""Fetches files from the Hugging Face Hub on the login node. Compute nodes have no internet."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from real_hpc.core.errors import UserError

TOKENIZER_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
HUB_FILES = [*TOKENIZER_FILES, "*.safetensors"]
_OTHER_FORMATS = ["*/*", "consolidated*"]
_commits: dict[str, str] = {}
"""The commit that each Hub name first resolved to. A launch fetches a name often, and must get one model."""


class DownloadFailed(UserError):
    def __init__(self, key: str, name: str, cause: Exception) -> None:
        super().__init__(
            f"{key}={name} is not a local folder, and the hub download failed ({type(cause).__name__}). "
            "Check the name and the connection; for a gated model, log in with `hf auth login`"
        )
        self.key = key
        self.name = name


def _has_weights(fetch: Callable[..., str]) -> bool:
    try:
        return any(Path(fetch(local_files_only=True)).glob("*.safetensors"))
    except Exception:  # The Hub's client raises many unrelated types.
        return False


def repository_and_commit(name: str) -> tuple[str, str | None]:
    """Returns where a fetched name came from. A local folder has no commit."""
    return (name, None) if Path(name).is_absolute() else (name.partition("@")[0], _commits.get(name))


def local_folder(key: str, name: str, patterns: list[str]) -> Path:
    """A Hub name may end in @REVISION. The cached folder holds one commit, which the run then keeps."""
    if Path(name).is_absolute():
        if not Path(name).is_dir():
            raise UserError(f"{key}: {name} is not a folder")
        return Path(name)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    repository, _, revision = name.partition("@")
    fetch: Any = functools.partial(
        snapshot_download,
        repository,
        revision=_commits.get(name) or revision or None,
        allow_patterns=patterns,
        ignore_patterns=_OTHER_FORMATS,
    )
    # The hub draws three bars even when it has nothing to download.
    disable_progress_bars()
    if "*.safetensors" in patterns and sys.stderr.isatty() and not _has_weights(fetch):
        enable_progress_bars()
    try:
        folder = Path(fetch())
    except Exception as error:  # The Hub's client raises many unrelated types.
        raise DownloadFailed(key, name, error) from None
    _commits[name] = folder.name
    return folder
