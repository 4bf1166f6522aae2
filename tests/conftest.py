import json
import os
import random
import signal
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings
from transformers.utils import logging

from tests.support import finish_importing
from tests.support.models import VOCAB, save_model
from tests.support.ranks import start_fork_server

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Two tests run at once, and a thread that spins for a partner wastes the other's core.
torch.set_num_threads(1)
logging.disable_progress_bar()
logging.set_verbosity_error()
# A shell's background job ignores Ctrl-C, and so would the commands that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

SANDBOX = Path(__file__).with_name("slurm-sandbox")
SITE_RULES = Path(__file__).parent / "launchers/site_rules"
# The search comes first, so that Numba has compiled it before any command needs it.
LONGEST_FILES = [
    "test_search.py",
    "test_installs.py",
    "test_queue.py",
    "test_algorithms.py",
    "test_slurm.py",
    "test_cli.py",
    "test_training.py",
    "test_models.py",
    "test_adaptation.py",
    "test_lost_work.py",
    "test_lora.py",
    "test_losses.py",
    "test_equivalence.py",
    "test_every_axis.py",
    "test_handover.py",
    "test_faults.py",
    "test_formats.py",
    "test_against_trl.py",
    "test_generation.py",
    "test_sources_and_exports.py",
    "test_report.py",
    "test_example.py",
]


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would leave the files with a few long tests to the end


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker ends long after the others."""
    places = {name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


def pytest_collection_finish():
    finish_importing()


@pytest.fixture(params=["cpu", *[pytest.param("cuda", marks=pytest.mark.cuda)] * torch.cuda.is_available()])
def device(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    with patch.dict(os.environ, SLURM_CONF=os.devnull):
        start_fork_server()


@pytest.fixture(autouse=True)
def _keep_to_a_scratch_folder(tmp_path, monkeypatch):
    # With an empty config, a Slurm client outside the sandbox stops at once and looks for no controller.
    monkeypatch.setenv("SLURM_CONF", os.devnull)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    """Tiny checkpoints and data files that share one tokenizer."""
    root, chance = tmp_path_factory.mktemp("assets"), random.Random(0)
    save_model(root / "actor")
    save_model(root / "critic", "llama3", score=True, seed=1)
    save_model(root / "reward", "gpt2", score=True, seed=2)

    def words(most):
        return "".join(f" w{chance.randrange(3, VOCAB)}" for _ in range(chance.randint(1, most)))

    rows = {
        "prompts": [{"prompt": words(7), "number": number} for number in range(8)],
        "pairs": [
            {"prompt": words(7), "chosen": " w4" + words(9), "rejected": " w5" + words(9)} for _ in range(8)
        ],
    }
    for name, lines in rows.items():
        (root / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return root


@pytest.fixture(scope="session")
def profile_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("profiles")


@pytest.fixture(scope="session")
def sandboxes(tmp_path_factory):
    """Starts a real Slurm of each kind when first asked, and gives its environment."""
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the Slurm sandbox needs root")
    started = {}

    def environment_of(kind):
        if kind not in started:
            folder = started[kind] = tmp_path_factory.mktemp("slurm")
            environment = {"SLURM_SANDBOX_ACCOUNTING": str(int(kind in (True, "limits")))} | dict(os.environ)
            if kind == "limits":
                environment["SLURM_SANDBOX_EXTRA_CONF"] = "AccountingStorageEnforce=limits"
            elif isinstance(kind, str):
                environment["SLURM_SANDBOX_JOB_SUBMIT"] = str(SITE_RULES / f"{kind}.lua")
            subprocess.run(["bash", SANDBOX, "up", folder], env=environment, check=True, timeout=280)
        folder = started[kind]
        return {
            "SLURM_CONF": str(folder / "etc/slurm.conf"),
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
            "SLURM_SANDBOX_DIR": str(folder),
        }

    yield environment_of
    for folder in started.values():
        subprocess.run(["bash", SANDBOX, "down", folder], timeout=120)


@pytest.fixture
def slurm(request, sandboxes, monkeypatch):
    """Accounting is on, unless the test is parametrised with False or with the name of a site's rules."""
    for name, value in sandboxes(getattr(request, "param", True)).items():
        monkeypatch.setenv(name, value)
    yield
    subprocess.run(["scancel", "--me"], timeout=60)
