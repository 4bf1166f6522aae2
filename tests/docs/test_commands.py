"""Each page's commands run in order in an empty folder, as a reader would type them, but at a small size."""

import json
import os
import shlex
import subprocess
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from real_hpc.core.files import append_lines
from real_hpc.core.run_folder import RunFolder
from real_hpc.examples.gsm8k_data import verl_row
from real_hpc.launchers.status import run_status
from tests.support.pages import PAGES, SMOLLM2, script_of
from tests.support.runs import REAL_HPC, ROOT, logs_of, prepare
from tests.support.slurm import wait_for_queue

pytestmark = pytest.mark.docs

NOT_RUN = {
    "make test": "CI runs it.",
    "pip install '.[vllm]'": "It takes 9 GB. `make test-vllm` installs the same version.",
    "pip install '.[vllm,fla]'": "It takes 9 GB.",
}
ONE_RANK = "cluster.devices_per_node=1"
ON_CPU_NODES = f"cluster.device=cpu {ONE_RANK}"
ONE_STEP = f"iterations=1 generation.max_new_tokens=4 {ONE_RANK}"


@dataclass
class Reduction:
    run: str = ONE_RANK
    """These overrides are added to every `real-hpc run` and to every example."""
    replace: dict[str, str] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """These fixtures give what the page assumes."""
    states: dict[str, int] = field(default_factory=dict)
    """How many runs the page leaves in each state."""


REDUCTIONS = {
    "README.md": Reduction(f"{ONE_STEP} plan=symmetric", needs=("clone",), states={"done": 2}),
    "admins.md": Reduction(needs=("slurm",), states={"not started": 1}),
    "agents.md": Reduction(
        f"iterations=1 algorithm.group_size=2 {ONE_RANK}", needs=("judge",), states={"done": 4}
    ),
    "algorithms.md": Reduction(states={"done": 2}),
    "benchmarks.md": Reduction(needs=("clone",)),
    "engines.md": Reduction(
        f"{ONE_STEP} batch_size=2 algorithm.group_size=2 plan=symmetric", states={"done": 1}
    ),
    "experts.md": Reduction(ONE_STEP, states={"done": 1}),
    "formats.md": Reduction(states={"done": 1}),
    "from-verl.md": Reduction(
        f"{ONE_STEP} {ON_CPU_NODES} batch_size=4 epochs=null plan=symmetric",
        needs=("slurm", "verl_files"),
        states={"done": 1},
    ),
    "gpus.md": Reduction(replace={"generation.engine=vllm": f"generation.engine=vllm {ONE_RANK}"}),
    "gsm8k.md": Reduction(
        f"{ONE_STEP} batch_size=4 epochs=null plan=symmetric", needs=("gsm8k_file",), states={"done": 2}
    ),
    "own-data.md": Reduction(states={"done": 2}),
    "results.md": Reduction(
        ONE_STEP,
        replace={'"plan=symmetric"': f'"plan=symmetric", "{ONE_RANK}"', "=2,4": "=2,4 plan.seconds=0.1"},
        states={"done": 2},
    ),
    "rollouts.md": Reduction(states={"done": 1}),
    "slurm.md": Reduction(
        replace={"cluster.devices_per_node=8": ON_CPU_NODES},
        needs=("slurm",),
        states={"cancelled": 1, "done": 1},
    ),
    "sweeps.md": Reduction(
        f"""{ON_CPU_NODES} cluster.device_memory_gb=8 cluster.nodes=1
        tokens_per_iteration=256 iterations=2 plan=symmetric""",
        replace={
            "=2048,4096,8192": "=32,64",
            "llama3_8b actor.path=null model@reward=llama3_8b": "tiny actor.path=null model@reward=tiny",
        },
        needs=("slurm",),
        states={"done": 2},
    ),
    "tools.md": Reduction(f"{ONE_STEP} algorithm.group_size=2", states={"done": 3}),
}
SHORTENED_COMMANDS = """
touch full-size-runs
real-hpc() {
    case $1 in
        run) echo "${*@Q}" >> full-size-runs; command real-hpc "$@" $SMALL_RUN ;;
        plan) command real-hpc "$@" plan.seconds=0.1 ;;
        *) command real-hpc "$@" ;;
    esac
}
python() {
    case $2 in
        *gsm8k_data) command python "$@" ;;
        real_hpc.examples.*) command python "$@" $SMALL_RUN ;;
        *) command python "$@" ;;
    esac
}
"""


@pytest.fixture
def clone(monkeypatch):
    """`make run` keeps the demo's real models."""
    for name in ("Makefile", "setup.cfg", ".venv", "benchmarks", "conf"):
        Path(name).symlink_to(ROOT / name)
    monkeypatch.setenv("MAKEFLAGS", "")  # An outer make would pass on its own ARGS.
    monkeypatch.setenv("ARGS", f"{ONE_STEP} batch_size=2 plan=symmetric")


@pytest.fixture
def gsm8k_file():
    append_lines(
        Path("gsm8k.jsonl"), [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(36)]
    )


@pytest.fixture
def verl_files(home):
    rows = pa.Table.from_pylist([verl_row(f"{n} + 1?", f"#### {n + 1}") for n in range(2)])
    for source in ("gsm8k", "math"):
        (home / "data" / source).mkdir(parents=True)
        for split in ("train", "test"):
            pq.write_table(rows, home / "data" / source / f"{split}.parquet")
    unanswered = pa.Table.from_pylist([*rows.to_pylist(), verl_row("2 + 1?", "")])
    pq.write_table(unanswered, home / "data/math/train.parquet")


@pytest.fixture
def judge(monkeypatch):
    questions = []

    class SaysYes(BaseHTTPRequestHandler):
        def do_POST(self):
            questions.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "Yes."}}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), SaysYes) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("JUDGE_KEY", "key-of-the-mock-judge")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()
    assert any(b"No, try again." in question for question in questions)


def reduced_script(page, reduction):
    lines = script_of(page).splitlines(keepends=True)
    script = "".join(line for line in lines if line.partition("#")[0].strip() not in NOT_RUN)
    for old, new in reduction.replace.items():
        assert old in script
        script = script.replace(old, new)
    return SHORTENED_COMMANDS + script


def check_that_the_real_model_fits():
    """A reader runs the commands with SmolLM2 as they are, perhaps with 8 GB for each of two ranks."""
    Path(SMOLLM2).parent.unlink()
    for number, line in enumerate(Path("full-size-runs").read_text().splitlines()):
        _, *overrides = (word for word in shlex.split(line) if not word.startswith("run_dir="))
        if f"actor.path={SMOLLM2}" in overrides:
            laptop = ["cluster.device_memory_gb=8", "reward.trial=false"]
            prepare(Path(f"full-size-{number}").absolute(), [*overrides, *laptop], ranks=2)


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)))
def test_the_commands_run(page, request, tiny_hub, home):
    reduction = REDUCTIONS.get(page, Reduction())
    for name in reduction.needs:
        request.getfixturevalue(name)
    environment = os.environ | {
        "CHECKOUT": str(ROOT),
        "PATH": f"{Path(REAL_HPC).parent}:{os.environ['PATH']}",
        "SMALL_RUN": reduction.run,
    }
    # Unlike subprocess's own time-out, this one also ends the commands that the shell has started.
    subprocess.run(
        ["timeout", "350", "bash", "-ec", reduced_script(page, reduction)], env=environment, check=True
    )
    if "slurm" in reduction.needs:
        wait_for_queue(200)
    folders = [RunFolder(config.parent) for config in Path("runs").rglob("config.yaml")]
    states = Counter(run_status(folder)["state"] for folder in folders)
    del states["planned"]
    assert states == reduction.states, "\n".join(map(logs_of, folders))
    check_that_the_real_model_fits()
