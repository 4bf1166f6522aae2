"""Makes a function known to values.cpp, which calls it in place of an operator's CPU kernel."""

from collections.abc import Callable
from types import SimpleNamespace

import torch

_LIBRARY = torch.library.Library("standin_reference", "DEF")


def reference(*names: str) -> Callable:
    """Decorates a function of `call`, which holds the aten operator's arguments by name, on the CPU.

    It writes to the arguments that the operator changes, and returns a list of the operator's new tensors.
    These may have any dtype and any shape of the right size. Trailing ones may be left out.
    """

    def register(function: Callable) -> Callable:
        for name in names:
            packet, _, overload = name.partition(".")
            if hasattr(torch.ops.aten, packet):  # some are newer than the oldest torch that we support
                _define(
                    name, getattr(getattr(torch.ops.aten, packet), overload or "default")._schema, function
                )
        return function

    return register


def _define(name: str, schema: torch.FunctionSchema, function: Callable) -> None:
    defaults = {argument.name: argument.default_value for argument in schema.arguments}

    def kernel(*arguments, **keywords):
        return function(SimpleNamespace(**defaults | dict(zip(defaults, arguments)) | keywords))

    signature = str(schema).removeprefix("aten::").rpartition(" -> ")[0]
    _LIBRARY.define(f"{signature} -> Tensor?[]")
    _LIBRARY.impl(name, kernel, "CPU")
