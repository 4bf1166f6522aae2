"""RLHF on Slurm. The names in `__all__` are the whole public Python API."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.graph import ModelFunctionCallDef, auto
from real_hpc.core.interface import Batch, Context, Model

if TYPE_CHECKING:
    from real_hpc.api import Result, plan, run

__all__ = [
    "Batch",
    "Config",
    "Context",
    "Model",
    "ModelFunctionCallDef",
    "Result",
    "UserError",
    "auto",
    "plan",
    "run",
]
__version__ = "0.2.0"

# Python started in a checkout imports this folder instead of an installed copy. In a checkout, conf,
# jobs, launchers and sbatch_templates are next to this folder, not inside it.
_checkout = Path(__file__).resolve().parent.parent
if (_checkout / "sbatch_templates").is_dir() and find_spec(f"{__name__}.conf") is None:
    __path__.append(str(_checkout))


def __getattr__(name: str) -> Any:
    """The commands are imported on first use, because every rank and reward process imports this file."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.api"), name)
