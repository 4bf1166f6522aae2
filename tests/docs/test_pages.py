"""The manual's pages open with an example, and what they name exists."""

import configparser
import re
import runpy

import pytest

from real_hpc.core.bounds import settings_of
from real_hpc.core.config import Config
from real_hpc.launchers.cli import CONFIG_COMMANDS, FOLDER_COMMANDS
from tests.support.pages import BLOCK, PAGES, script_of
from tests.support.runs import ROOT

MANUAL = "\n".join(page.read_text() for page in PAGES.values())


@pytest.mark.parametrize("name", PAGES)
def test_a_page_opens_with_an_example(name):
    opening = PAGES[name].read_text().partition("\n```")[0]
    assert len(opening.split()) < 100 and "\n## " not in opening and "\n|" not in opening


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES.values(), ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text()
    assert [name for name in PAGES if f"(docs/{name})" not in readme] == ["README.md"]


def test_every_command_is_in_an_example_and_so_is_run():
    shown = re.findall(r"^real-hpc (\w+)", "".join(map(script_of, PAGES)), re.MULTILINE)
    assert set(shown) == {*CONFIG_COMMANDS, *FOLDER_COMMANDS} >= set(re.findall(r"`real-hpc (\w+)", MANUAL))


def test_the_benchmarks_targets_and_extras_that_the_docs_name_exist():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = ",".join(re.findall(r"'\.\[([\w,]+)\]'", MANUAL)).split(",")
    assert set(extras) <= set(setup["options.extras_require"])
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"[`\n]make ([\w-]+)", MANUAL)) <= set(targets)
    scripts = {file.stem for file in ROOT.glob("benchmarks/*.py")}
    assert set(re.findall(r"[` ]benchmarks\.(\w+)", MANUAL)) - {"md"} <= scripts


def test_the_configuration_page_is_up_to_date():
    assert (ROOT / "docs/configuration.md").read_text() == runpy.run_path(
        str(ROOT / "docs/configuration.py")
    )["page"]()


def test_the_configuration_page_has_every_setting():
    page = (ROOT / "docs/configuration.md").read_text()
    assert [key for key, _, field in settings_of(Config()) if f"| `{field.name}` |" not in page] == []


def test_the_source_files_that_the_docs_name_exist():
    files = [
        str(path)
        for folder in ("real_hpc", "launchers", "jobs", "tests")
        for path in (ROOT / folder).rglob("*.py")
    ]
    for page in ("architecture.md", "model-families.md"):
        for name in re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / page).read_text()):
            assert any(file.endswith(f"/{name}") for file in files), f"{page}: {name}"
