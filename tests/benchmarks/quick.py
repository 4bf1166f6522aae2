"""Shortcuts that make a benchmark's script quick, and the reading of its tables."""

import dataclasses
import multiprocessing
import os
import runpy
import sys
import time
from types import SimpleNamespace
from unittest.mock import patch

from benchmarks import common, generation_peers, matmuls, peers, turns
from real_hpc.core.config import HardwareConfig
from real_hpc.core.files import append_lines, read_lines
from real_hpc.planning.estimate.calls import analytic_profile
from real_hpc.planning.search.planner import make_plan
from tests.support import runs
from tests.support.ranks import CONTEXT


def table_rows(printed):
    """The cells of all Markdown tables, without their headers."""
    cells = [line[2:-2].split(" | ") for line in printed.splitlines() if line.startswith("| ")]
    assert not {"nan", "inf", "None"} & {cell for row in cells for cell in row}
    is_rule = [row[0] == "---" for row in cells] + [False]
    return [row for at, row in enumerate(cells) if not (is_rule[at] or is_rule[at + 1])]


def number(cell):
    return float(cell.replace(",", ""))


def quick_plan(settings, *problem):
    return make_plan(dataclasses.replace(settings, seconds=0.05), *problem)


def quick_run(path, *overrides):
    """A real run, on ranks that have already imported torch."""
    path.parent.mkdir(exist_ok=True)
    return runs.run(path, list(overrides))


def data_sheet_profile(experiment):
    return analytic_profile(experiment.workload, HardwareConfig("tiny", 0.01, 1, 1, 1), 2**33)


def quickly_planned_run(path, overrides):
    """Plans from a data sheet. A tiny run takes several steps in one turn, so it gets more iterations."""
    experiment = common.prepared_run(path, [*overrides, "iterations=100000"])
    if not experiment.folder.plan.exists():
        profile = data_sheet_profile(experiment)
        limit_bytes = experiment.memory_limit_bytes(profile)
        document = quick_plan(experiment.config.plan, experiment.workload, profile, limit_bytes)
        document.write(experiment.folder.plan)
    return experiment


def _job_main(module, arguments, environment, log, prepare):
    os.setsid()
    prepare()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv = [module, *arguments]
    sys.modules.pop(module, None)  # runpy warns of a module that is already imported
    # Drawing the report takes longer than a tiny run.
    # Profiling would wait for a quiet moment, and the other tests leave none. One pass has to do.
    with (
        patch("real_hpc.report.html.write_reports_after_job"),
        patch("real_hpc.planning.profiling.task.have_own_cores", return_value=False),
        patch("real_hpc.planning.profiling.task.CROWDED_PASSES", 1),
        patch("real_hpc.planning.profiling.timing.Timer.steady", True),
    ):
        runpy.run_module(module, run_name="__main__")


class ForkedJob:
    """Stands in for the `Popen` of `python -m MODULE ...`, and has already imported torch."""

    def __init__(self, command, *, env, stdout, preexec_fn, **_):
        module, *arguments = map(str, command[2:])
        self.process = CONTEXT.Process(
            target=_job_main, args=(module, arguments, env, stdout.name, preexec_fn)
        )
        self.process.start()
        self.pid = self.process.pid
        self.terminate = self.process.terminate

    def poll(self):
        return self.process.exitcode

    def wait(self, timeout=120):
        self.process.join(timeout)
        assert self.poll() is not None, f"a rank still ran after {timeout} s"
        return self.poll()


def _peer_main(sizes, log, function, *arguments):
    for module in (peers, generation_peers, matmuls):
        vars(module).update({name: value for name, value in sizes.items() if hasattr(module, name)})
    # A spawned process would have the default sizes.
    matmuls.multiprocessing = SimpleNamespace(get_context=lambda _: multiprocessing.get_context("fork"))
    function(*arguments)
    # A tiny peer may take all its steps in one turn. Its later turns must still end.
    *_, last = read_lines(log)
    while True:
        time.sleep(0.05)
        append_lines(log, [last])


def small_peers(monkeypatch, **sizes):
    """Returns a `program` that starts peers from the fork server, with these constants replaced."""
    for name, value in sizes.items():
        monkeypatch.setattr(peers, name, value)
    monkeypatch.setattr(turns, "multiprocessing", SimpleNamespace(get_context=lambda _: CONTEXT))
    return lambda log, *call: turns.program(log, _peer_main, sizes, log, *call)
