"""These tests need a CUDA device: a GPU, or the stand-in driver. `make test-cuda` provides one."""

import os

import pytest
import torch

from tests import standin

if not torch.cuda.is_available():
    if os.environ.get("REQUIRE_CUDA"):
        raise RuntimeError(f"REQUIRE_CUDA is set, but torch {torch.__version__} finds no CUDA device")
    collect_ignore_glob = ["test_*.py"]


def pytest_itemcollected(item):
    item.add_marker("cuda")


def pytest_runtest_setup(item):
    if item.get_closest_marker("standin_only") and not standin.ACTIVE:
        pytest.skip("needs the stand-in driver")
