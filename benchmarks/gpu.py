"""The whole GPU check, on one GPU. It needs no network, model files or installation.

python -m benchmarks.gpu [--only NAME ...] [--small]

It takes eight minutes at most. If this interpreter has vLLM, or the one in $REAL_HPC_VLLM_PYTHON does, it
tries both engines, drafts and FP8, and takes 37 minutes at most.

Each check runs in a process of its own, so one that fails or hangs does not stop the rest. The exit
status is 1 if a check failed. Speeds are reported beside their targets, and never fail.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from real_hpc.backend.environment import export_defaults
from real_hpc.core.processes import kill_group

ROOT = Path(__file__).parent.parent


class Check(NamedTuple):
    module: str
    seconds: int
    """The time limit. Unused time goes to the next check. A check with a limit of 0 runs only with vLLM."""
    vllm_seconds: int = 0
    """What is added to the limit when vLLM is tried."""


CHECKS = {
    "float32": Check("gpu_numerics", 80),
    "bfloat16": Check("gpu_numerics", 20),
    "graphs": Check("gpu_numerics", 20),
    "engines": Check("gpu_numerics", 20, 180),
    "drafts": Check("gpu_numerics", 0, 360),
    "fp8": Check("gpu_numerics", 0, 240),
    "decode": Check("gpu_speed", 70, 360),
    "training": Check("gpu_speed", 50),
    "grpo": Check("gpu_run", 215),
    "grpo_vllm": Check("gpu_run", 0, 600),
}
SMALL_SECONDS = 600
"""The limit with --small, which is for the slow stand-in."""


def _run_here(name: str, small: bool) -> None:
    """A check yields its lines as it goes, so that a late failure loses none."""
    for line in getattr(import_module(f"benchmarks.{CHECKS[name].module}"), name)(small):
        print(json.dumps({"line": line}), flush=True)
    os._exit(0)


def _run_apart(name: str, small: bool, deadline: float) -> bool:
    command = [sys.executable, "-m", "benchmarks.gpu", "--here", name]
    if small:
        command.append("--small")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    began = time.monotonic()
    limit = SMALL_SECONDS if small else deadline - began
    process = subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=limit)
    except subprocess.TimeoutExpired:
        kill_group(process.pid)
        output = process.communicate()[0] + f"\nstopped after {limit:.0f} s"
    finally:
        kill_group(process.pid)
    lines = output.splitlines()
    results = [json.loads(line)["line"] for line in lines if line.startswith('{"line"')]
    others = [line for line in lines if not line.startswith('{"line"')]
    shown = others[-15:] if process.returncode else [line for line in others if line.startswith("warning:")]
    print(f"{'FAILED' if process.returncode else 'ok':7} {name} ({time.monotonic() - began:.0f} s)")
    print(*(f"        {line}" for line in results + shown), sep="\n", flush=True)
    return not process.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CHECKS), default=list(CHECKS))
    parser.add_argument("--small", action="store_true", help="tiny shapes, to try this program itself")
    parser.add_argument("--here", choices=list(CHECKS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    export_defaults()
    if options.here:
        _run_here(options.here, options.small)
    began = time.monotonic()
    import torch

    from benchmarks.gpu_numerics import vllm_python
    from real_hpc.generation.vllm.support import installation_problem

    if not torch.cuda.device_count():
        parser.error(f"torch {torch.__version__} finds no GPU")
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}", flush=True)
    if "STANDIN_BUILD" in os.environ:
        print("This is the stand-in driver. Its times say nothing about a GPU.", flush=True)
    problem = installation_problem(vllm_python(), "cuda")
    if problem:
        print(f"vLLM is not tried, because {problem}.", flush=True)
    seconds = {name: check.seconds + (0 if problem else check.vllm_seconds) for name, check in CHECKS.items()}
    deadline = began + sum(seconds[name] for name in CHECKS if name not in options.only)
    passed = []
    for name in filter(seconds.get, options.only):
        deadline += seconds[name]
        passed.append(_run_apart(name, options.small, deadline))
    return int(not (passed and all(passed)))


if __name__ == "__main__":
    sys.exit(main())
