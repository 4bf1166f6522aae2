"""Converts dataclasses to and from the JSON that users keep.

Each field names its own key, so renaming a field cannot break a stored file. A key must never change.
"""

import dataclasses
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from real_hpc.errors import UserError

Record = TypeVar("Record")


def key(name: str, default: Any = dataclasses.MISSING, *, omit_none: bool = False) -> Any:
    """A stored field. A file may omit a key that has a default. `list` and `dict` give empty defaults."""
    metadata = {"key": name, "omit_none": omit_none}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def optional_key(name: str) -> Any:
    """A stored field that is left out of the file while it is None."""
    return key(name, None, omit_none=True)


def to_json(value: Any) -> Any:
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {name: to_json(item) for name, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    return {
        field.metadata["key"]: to_json(item)
        for field in dataclasses.fields(value)
        if (item := getattr(value, field.name)) is not None or not field.metadata["omit_none"]
    }


def from_json(kind: type[Record], value: Any, path: Path) -> Record:
    """Keys that `kind` does not know are ignored. `path` names the file in an error."""
    try:
        return _convert(kind, value)
    except (TypeError, AttributeError) as error:
        raise UserError(f"{path} is not in the form that real-hpc wrote: {error}") from None


def _convert(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return _convert(arguments[0], value)
    if origin is list:
        return [_convert(arguments[0], item) for item in value]
    if origin is dict:
        return {name: _convert(arguments[1], item) for name, item in value.items()}
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    given = [(field, item) for field in fields if (item := value.get(field.metadata["key"])) is not None]
    return kind(**{field.name: _convert(field.type, item) for field, item in given}) if fields else value
