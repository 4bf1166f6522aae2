"""The docs' commands run, their links lead somewhere, and stored formats still open."""

import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from real_hpc.launchers.resume import prepare_resume
from real_hpc.run_folder import RunFolder
from tests.runs import REAL_HPC, ROOT, finish, metrics_of

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    page.name: block
    for page in PAGES
    for block in re.findall(r"<!-- tested -->\n```bash\n(.*?)```", page.read_text(), re.S)
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_commands_run(page, tmp_path):
    environment = os.environ | {
        "CHECKOUT": str(ROOT),
        "HOME": str(tmp_path),
        "PATH": f"{Path(REAL_HPC).parent}:{os.environ['PATH']}",
    }
    result = subprocess.run(
        ["bash", "-ec", EXAMPLES[page]], env=environment, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_configuration_page_is_up_to_date():
    assert (ROOT / "docs/configuration.md").read_text() == runpy.run_path(
        str(ROOT / "docs/configuration.py")
    )["page"]()


def test_a_stored_run_of_format_1_resumes(tmp_path):
    """The folder was saved under tp=2 and stopped after 2 of 4 iterations. Never write it anew."""
    folder = RunFolder(shutil.copytree(ROOT / "tests/format_1/run", tmp_path / "run"))
    folder.logs.mkdir()
    folder.state.mkdir()
    prepare_resume([folder], [])
    expected = RunFolder(ROOT / "tests/format_1/unbroken")
    assert metrics_of(finish(folder), "loss") == pytest.approx(metrics_of(expected, "loss"), abs=1e-5)
