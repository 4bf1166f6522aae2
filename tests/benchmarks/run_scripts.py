"""Checks that a test runs every benchmark's script.

A script's test is named for it, and is in one of `FILES`. Only `make test-benchmarks` collects the files of
this folder, and `make test-cuda` collects the third.
"""

import re

from tests.support.runs import ROOT

FILES = ("tests/benchmarks/run_simulated.py", "tests/benchmarks/run_real.py", "tests/cuda/test_benchmarks.py")
RUN_BY_ANOTHER_TEST = {
    "gpu": ("tests/cuda/test_commands.py", "test_the_gpu_benchmark_runs_scaled_down"),
    "kernels": ("tests/cuda/test_engine.py", "test_the_analytic_profile_has_the_counted_kernels_and_bytes"),
}


def names_of_tests(file):
    return re.findall(r"^def (test_\w+)\(", (ROOT / file).read_text(), re.MULTILINE)


def test_every_script_is_run():
    files = (ROOT / "benchmarks").glob("*.py")
    scripts = {file.stem for file in files if '__name__ == "__main__"' in file.read_text()}
    tested = {name.removeprefix("test_") for file in FILES for name in names_of_tests(file)}
    assert scripts - tested == set(RUN_BY_ANOTHER_TEST)
    for file, name in RUN_BY_ANOTHER_TEST.values():
        assert name in names_of_tests(file)
