"""RLHF on Slurm. The names in `__all__` are the whole public Python API."""

from importlib.util import find_spec
from pathlib import Path

from real_hpc.config import Config
from real_hpc.graph import ModelFunctionCallDef, auto
from real_hpc.interface import Batch, Context, Model

__all__ = ["Batch", "Config", "Context", "Model", "ModelFunctionCallDef", "auto"]
__version__ = "0.1.0"

# Python started in a checkout imports this folder instead of an installed copy. In a checkout, conf,
# jobs, launchers and sbatch_templates are next to this folder, not inside it.
_checkout = Path(__file__).resolve().parent.parent
if (_checkout / "sbatch_templates").is_dir() and find_spec(f"{__name__}.conf") is None:
    __path__.append(str(_checkout))
