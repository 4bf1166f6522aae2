import importlib
import sys
from types import SimpleNamespace

import pytest

from real_hpc.launchers import local
from tests.benchmarks.quick import ForkedJob, table_rows


@pytest.fixture
def script(request, monkeypatch, capsys):
    """Runs the script that the test is named for, with some globals replaced. Returns its tables' rows.

    All that the script printed is then in `script.printed`.
    """
    module = importlib.import_module(f"benchmarks.{request.node.originalname.removeprefix('test_')}")

    def run(*arguments, **replaced):
        for name, value in replaced.items():
            monkeypatch.setattr(module, name, value)
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
        module.main()
        run.printed = capsys.readouterr().out
        return table_rows(run.printed)

    return run


@pytest.fixture
def forked_jobs(monkeypatch):
    """The local launcher starts its ranks from the fork server, and none of them outlives the test."""
    started = []

    def start(*arguments, **options):
        started.append(ForkedJob(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(local, "subprocess", SimpleNamespace(Popen=start, DEVNULL=None))
    yield
    for job in started:
        job.process.kill()
        job.wait()
