"""Installed from a wheel or a git URL, the package needs nothing of the checkout."""

import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from real_hpc.core.run_folder import RunFolder
from tests.support.runs import ROOT, metrics_of

pytestmark = pytest.mark.docs


def output_of(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, timeout=300, **options)


def wheel(folder):
    """It is built from the sdist, so that must be whole too."""
    output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    [file] = folder.glob("*.whl")
    return file


def git_url(folder):
    """The repository has the working tree as it is now, without what git ignores."""
    output_of("git", "init", "--bare", folder)
    git = [
        "git",
        f"--git-dir={folder}",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test",
    ]
    output_of(*git, "add", "--all")
    output_of(*git, "commit", "--message", "The working tree")
    return f"git+file://{folder}"


# Profiling and compiling the search take a minute, so only one install does them.
@pytest.mark.parametrize(("source", "plan"), [(wheel, "search"), (git_url, "symmetric")])
def test_the_smoke_run_and_the_game_work_outside_the_checkout(source, plan, tiny_hub, home, tmp_path):
    venv.create("env", symlinks=True)
    [packages] = Path("env").resolve().glob("lib/*/site-packages")
    # This lends the dependencies. Their own .pth files are not read, so our editable install is not lent.
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    python = tmp_path / "env/bin/python"
    install = "-m pip install --no-index --no-deps --no-build-isolation --ignore-installed"
    output_of(python, *install.split(), source(tmp_path / "source"))
    assert output_of(python, "-c", "import real_hpc; print(real_hpc.__file__)").startswith(str(packages))

    output_of("env/bin/real-hpc", "run", "experiment=smoke", f"plan={plan}", "run_dir=smoke")
    assert len(metrics_of(RunFolder("smoke"), "reward")) == 3 and Path("smoke/report.html").exists()
    short_game = [
        "iterations=1",
        "algorithm.group_size=2",
        "evaluation.responses=1",
        "cluster.devices_per_node=1",
    ]
    assert "Held-out reward" in output_of(python, "-m", "real_hpc.examples.guessing_game", *short_game)
    rendered = "render experiment=smoke plan=symmetric cluster=slurm cluster.device=cpu run_dir=rendered"
    output_of("env/bin/real-hpc", *rendered.split())
    assert Path("rendered/sbatch/execute.sbatch").exists()
    # In a checkout, Python finds the checkout's package first, and that must work too.
    assert "name: ppo" in output_of(python, "-m", "real_hpc.launchers", "--cfg", "job", cwd=ROOT)
