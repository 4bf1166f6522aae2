"""A run keeps the code and the weights that it began with, or stops and names the file."""

import inspect
import os
import py_compile
import random
import shutil
import sys
from contextlib import closing

import pytest

from real_hpc.core.config import Config, RewardConfig
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from real_hpc.core.run_folder import RunFolder, runs_in
from real_hpc.experiment import Experiment
from real_hpc.launchers.preflight import code_copy
from real_hpc.launchers.resume import prepare_resume
from real_hpc.rewards.functions import FunctionPool
from real_hpc.supervision.restarts import read_restarts
from real_hpc.user_code.copies import CodeCopy
from real_hpc.user_code.loading import load_name, using_copy
from tests.support.models import save_model
from tests.support.runs import (
    ROOT,
    assert_same_run,
    finish,
    heal,
    in_process,
    logs_of,
    metrics_of,
    prepare,
    tiny,
)
from tests.support.slurm import ONE_RANK

# Every FACTOR changes the results. Before it scores, the reward runs this update's commands.
# If the last of them fails, it kills its rank.
PROJECT = {
    "judge.py": """
import os, pathlib, psutil
from parts import first
TABLE = float(pathlib.Path(__file__).with_name("table.txt").read_text())
def f(completion_ids, trainer_state):
    from parts.late import second
    for order in pathlib.Path().glob(f"at-{trainer_state.global_step}"):
        commands = order.read_text()
        order.unlink()
        if os.system(commands):
            next(p for p in psutil.Process().parents() if "user_code.worker" not in str(p.cmdline())).kill()
    return [FACTOR * TABLE * first * second * (sum(ids) % 5) for ids in completion_ids]
""",
    "parts/__init__.py": "first = FACTOR",
    "parts/late.py": "second = FACTOR",
    "table.txt": "FACTOR",
    "method.py": """
import dataclasses
from real_hpc import auto
from real_hpc.algorithms.grpo import grpo
def scaled(call):
    def interface(model, batch, context):
        import scale
        return call.interface(model, batch | {"reward": batch["reward"] * scale.value}, context)
    return dataclasses.replace(call, interface=interface) if call.kind == "train" else call
@auto
def method(config): return [scaled(call) for call in grpo.calls(config)]
""",
    "scale.py": "value = FACTOR",
}
CODE = [name for name in PROJECT if name.endswith(".py")]


def write_files(root, files, factor=1):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text.replace("FACTOR", str(factor)))


def start(assets, root, *more):
    write_files(root / "project", PROJECT)
    shutil.copytree(assets / "actor", root / "base")
    code = [f"reward.function={root}/project/judge.py:f", f"algorithm.file={root}/project/method.py:method"]
    models = [f"actor.path={root}/base", "reward.path=null", "lora.rank=2", "algorithm.kl_coef=0.1"]
    sizes = [
        "batch_size=2",
        "algorithm.group_size=2",
        "algorithm.minibatches=1",
        "generation.max_new_tokens=3",
    ]
    rest = [
        "checkpoint.every=1",
        "reward.workers=1",
        "reward.trial=false",
        "algorithm.divide_by_deviation=false",
    ]
    return prepare(root / "run", [*tiny(assets, "grpo"), *code, *models, *sizes, *rest, *more])


@pytest.fixture(scope="module")
def undisturbed(assets, tmp_path_factory):
    return finish(start(assets, tmp_path_factory.mktemp("undisturbed")))


def disturb(root, chance):
    """Draws changes, kills and their moments. Returns the changed files that the run keeps no copy of."""
    write_files(root / "new/project", PROJECT, factor=-7)
    save_model(root / "new/base", seed=9)
    uncopied = [name for name in ("project/table.txt", "base/model.safetensors") if chance.random() < 0.3]
    changes = [
        chance.choice([f"cp new/{name} {name}", f"mv new/{name} {name}", f"rm {name}"])
        for name in [*(f"project/{each}" for each in CODE), *uncopied]
    ]
    kills = chance.sample(range(3), chance.randint(1, 2))
    for change in changes:
        with open(f"at-{chance.randrange(-1, 3)}", "a") as order:
            print(change, file=order)
    for moment in kills:
        with open(f"at-{moment}", "a") as order:
            print("false", file=order)
    os.system("[ -e at--1 ] && sh at--1")  # while the job waits in the queue
    return [root / name for name in uncopied]


@pytest.mark.parametrize("seed", os.environ.get("SEEDS", "0 1 4").split())
@pytest.mark.slow
def test_files_that_change_at_random_moments_never_change_the_result(seed, assets, undisturbed, tmp_path):
    folder = start(assets, tmp_path)
    uncopied = disturb(tmp_path, random.Random(seed))
    if heal(folder):
        assert read_restarts(folder)
        assert_same_run(folder, undisturbed, exactly=True)
    else:
        cause = read_json(folder.failure)["cause"]
        assert any(str(file) in cause for file in uncopied), logs_of(folder)
        assert not folder.model.exists()


@pytest.mark.slow
def test_a_changed_data_file_stops_the_run_even_if_the_code_hides_the_error(assets, tmp_path):
    source = """
def f(completion_ids):
    try:
        factor = float(open("table.txt").read())
    except Exception:
        factor = 0
    return [factor * sum(ids) for ids in completion_ids]
"""
    write_files(tmp_path, {"careless.py": source, "table.txt": "1"})
    reward = ["reward.function=careless.py:f", "reward.trial=false", "reward.workers=1"]
    folder = prepare(tmp_path / "run", [*tiny(assets, "grpo"), *reward, "iterations=1"])
    write_files(tmp_path, {"table.txt": "2"})
    assert not heal(folder)
    assert f"{tmp_path}/table.txt has changed" in read_json(folder.failure)["cause"]
    assert not folder.saved_checkpoints()
    write_files(tmp_path, {"table.txt": "1"})
    prepare_resume([folder], [])
    assert metrics_of(finish(folder), "reward/f")[0] > 0


@pytest.mark.slow
def test_resume_takes_new_code_only_when_told_to(assets, undisturbed, tmp_path, capsys):
    folder = finish(start(assets, tmp_path, "iterations=1"))
    late = tmp_path / "project/parts/late.py"
    late.write_text("second = 0")
    prepare_resume([folder], ["iterations=2"])
    assert f"{late} has changed" in capsys.readouterr().err
    assert metrics_of(finish(folder), "reward") == metrics_of(undisturbed, "reward")[:2]
    assert not Experiment.load(folder).inputs.periods

    judge = tmp_path / "project/judge.py"
    judge.write_text("def f(:")
    with pytest.raises(UserError, match="SyntaxError"):
        prepare_resume([folder], ["iterations=3", "reward.trial=true"], new_code=True)
    judge.write_text(PROJECT["judge.py"].replace("FACTOR", "1"))
    prepare_resume([folder], ["iterations=3"], new_code=True)
    late.unlink()
    assert metrics_of(finish(folder), "reward")[2] == 0 != metrics_of(undisturbed, "reward")[2]
    in_process("status", folder.path)
    assert f"changed after iteration 2: new code in {late}\n" in capsys.readouterr().out


def copy_of(root, files, reference):
    write_files(root, files)
    config = Config()
    config.reward.function = [reference]
    copy = CodeCopy(root.with_name("copy"))
    code_copy.fill_copy(copy, config, root)
    return copy


@pytest.mark.parametrize(
    ("body", "helper"),
    [
        ("import near; return near.value", "near.py"),
        ("from plain.deep import near; return near.value", "plain/deep/near.py"),
        ("from . import near; return near.value", "own/near.py"),
        ("from .sub.near import value; return value", "own/sub/near.py"),
        ("import importlib; return importlib.import_module('own.ne' + 'ar').value", "own/near.py"),
        (
            "import os, sys; sys.path.append(os.path.join(os.path.dirname(__file__), '../lib')); "
            "import far; return far.value",
            "lib/far.py",
        ),
    ],
)
def test_a_module_and_its_late_imports_outlive_their_folder(body, helper, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    files = {"own/__init__.py": "", "own/main.py": f"def f(): {body}", helper: "value = 5", "other.py": ""}
    copy = copy_of(tmp_path / "project", files, "own.main:f")
    shutil.rmtree(tmp_path / "project")
    with using_copy(copy):
        function = load_name("own.main", "f")
        assert function() == 5
        assert body in inspect.getsource(function)
    assert not copy.holds(tmp_path / "project/other.py")


HERE = "import os, pathlib; HERE = pathlib.Path(__file__).parent\n"


@pytest.mark.parametrize(
    ("source", "data_file"),
    [
        (HERE + "open(os.path.join(HERE, '..', 'shared', 'a.csv'))", "../shared/a.csv"),
        (HERE + "HERE / 'tasks' / f'{task}.json'", "tasks/sums.json"),
        (HERE + "HERE / 'tasks/{}.json'.format(task)", "tasks/sums.json"),
        (HERE + "HERE.glob('*.txt')", "rubric.txt"),
        (HERE + "(HERE / 'rubrics').iterdir()", "rubrics/first"),
        ("from places import HERE; HERE / 'a.csv'", "a.csv"),
        ("open('tables/a.csv')", "tables/a.csv"),
    ],
)
def test_data_files_are_found_however_they_are_named(source, data_file, tmp_path):
    files = {"main.py": source, "places.py": HERE, data_file: "1", "notes.md": ""}
    copy = copy_of(tmp_path / "project", files, "main:f")
    write_files(tmp_path / "project", {data_file: "1", "notes.md": "new"})
    assert copy.changed_files() == []
    write_files(tmp_path / "project", {data_file: "2"})
    assert copy.changed_files() == [(tmp_path / "project" / data_file).resolve()]


def test_a_change_at_the_end_of_a_large_data_file_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("real_hpc.user_code.copies.MOST_HASHED_BYTES", 4)
    copy = copy_of(tmp_path / "project", {"main.py": "open('large')", "large": "123456"}, "main:f")
    assert copy.changed_files() == []
    (tmp_path / "other").write_text("123457")
    os.utime(tmp_path / "other", (1, 1))
    (tmp_path / "other").replace(tmp_path / "project/large")
    assert copy.changed_files() == [tmp_path / "project/large"]


def test_too_much_code_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(code_copy, "MOST_BYTES", 100)
    with pytest.raises(UserError, match="The largest is .*large.py"):
        copy_of(tmp_path / "project", {"small.py": "import large", "large.py": "#" * 100}, "small:f")


def test_a_spawned_child_uses_the_copy_and_code_may_rewrite_its_own_cache(tmp_path):
    source = """
import multiprocessing, pathlib
def child(): return FACTOR
def f(completions):
    cache = pathlib.Path(__file__).with_name("cache.txt")
    cache.write_text(cache.read_text() + "x")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return [10 * pool.apply(child) + len(cache.read_text())]
"""
    reference = f"{tmp_path}/project/spawning.py:f"
    copy = copy_of(tmp_path / "project", {"spawning.py": source, "cache.txt": ""}, reference)
    write_files(tmp_path / "project", {"spawning.py": source}, factor=2)
    with using_copy(copy), closing(FunctionPool(RewardConfig(function=[reference], workers=1))) as pool:
        group = {"prompt": "", "texts": ["a"], "ids": [[1]], "cells": {}}
        assert pool.score([group], ["a row"], {}).totals == [[11]]


def test_a_file_that_one_point_of_a_sweep_writes_stops_no_other_point(assets, tmp_path):
    write_files(tmp_path, {"main.py": HERE + "def f(completions): HERE / 'cache.txt'", "cache.txt": ""})
    settings = ["reward.function=main.py:f", "reward.trial=false", "plan=symmetric", "run_dir=sweep"]
    in_process("render", "-m", *tiny(assets, "grpo"), *ONE_RANK, *settings, "seed=1,2")
    first, second = (CodeCopy(folder.code(1)) for folder in runs_in(tmp_path / "sweep").values())
    write_files(tmp_path, {"cache.txt": "x"})
    with pytest.raises(UserError, match="cache.txt has changed"):
        second.check_data_files()
    second.forget_refusals()
    first.mark(tmp_path / "cache.txt", "outputs")
    second.check_data_files()


def test_the_checks_import_and_open_what_the_job_will(assets, tmp_path, monkeypatch):
    loss = "import common, helper\nassert helper.name == 'NAME'\nopen('scale.txt').close()\n"
    loss += "def f(logprobs, advantages): return -logprobs * advantages"
    files = {"common.py": "", "scale.txt": "1"}
    for name in "ab":
        files |= {f"{name}/own_loss.py": loss.replace("NAME", name), f"{name}/helper.py": f"name = '{name}'"}
    write_files(tmp_path, files)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each not in ("", str(tmp_path))])
    for name in "ab":
        folder = prepare(
            tmp_path / f"run-{name}", [*tiny(assets, "grpo"), f"algorithm.loss={name}/own_loss.py:f"]
        )
    assert not CodeCopy(folder.code(1)).holds(tmp_path / "a/helper.py")
    monkeypatch.chdir(tmp_path / "a")
    assert prepare_resume([folder], ["iterations=4"])
    # An earlier stage's folder must not come before that of the new file.
    first = ["algorithm.advantage=real_hpc.examples.gdpo:gdpo", "reward.function=gsm8k_format"]
    assert prepare_resume([folder], [*first, "reward.trial=false", "algorithm.loss=own_loss.py:f"])


def test_a_change_that_python_would_not_see_stops_the_run(tmp_path):
    source = HERE + "sqlite3.connect(HERE / 'gold.db'); HERE / 'gold.csv'; HERE.glob('*.log')"
    files = {"main.py": source, "gold.db": "SQLite", "gold.csv": "1", "job.log": "1"}
    copy = copy_of(tmp_path / "project", files, "main:f")
    write_files(tmp_path / "project", {"job.log": "12"})
    copy.check_data_files()
    for name in ("gold.csv", "gold.db"):
        write_files(tmp_path / "project", {name: "2"})
        with pytest.raises(UserError, match=f"{name} has changed"):
            copy.check_data_files()
        write_files(tmp_path / "project", {name: files[name]})
        copy.forget_refusals()
    copy.mark(tmp_path / "project/job.log", "reads")
    (tmp_path / "project/job.log").unlink()
    with pytest.raises(UserError, match="job.log has changed"):
        copy.check_data_files()


def test_a_database_that_the_code_writes_may_change(tmp_path):
    source = HERE + "sqlite3.connect(HERE / 'cache.db').execute('INSERT INTO scores VALUES (1)')"
    assert not copy_of(tmp_path / "project", {"main.py": source, "cache.db": "SQLite"}, "main:f").data


def test_a_module_that_is_loaded_by_its_path_cannot_change_through_its_bytecode(tmp_path):
    source = """
import importlib.util, pathlib
def f(completions):
    spec = importlib.util.spec_from_file_location("grader", pathlib.Path(__file__).with_name("grader.py"))
    spec.loader.exec_module(grader := importlib.util.module_from_spec(spec))
    return [grader.value]
"""
    reference = f"{tmp_path}/project/loading.py:f"
    copy = copy_of(tmp_path / "project", {"loading.py": source, "grader.py": "value = 1"}, reference)
    write_files(tmp_path / "project", {"grader.py": "value = -112.5"})
    py_compile.compile(tmp_path / "project/grader.py")
    with using_copy(copy), closing(FunctionPool(RewardConfig(function=[reference], workers=1))) as pool:
        group = {"prompt": "", "texts": ["a"], "ids": [[1]], "cells": {}}
        with pytest.raises(UserError, match="grader.py has changed"):
            pool.score([group], ["a row"], {})


def test_a_script_that_has_changed_is_not_started(tmp_path):
    source = """
import pathlib, subprocess
def f(completions):
    return [float(subprocess.check_output(["sh", pathlib.Path(__file__).with_name("grade.sh")]))]
"""
    reference = f"{tmp_path}/project/starting.py:f"
    copy = copy_of(tmp_path / "project", {"starting.py": source, "grade.sh": "echo 1"}, reference)
    with using_copy(copy), closing(FunctionPool(RewardConfig(function=[reference], workers=1))) as pool:
        group = {"prompt": "", "texts": ["a"], "ids": [[1]], "cells": {}}
        assert pool.score([group], ["a row"], {}).totals == [[1]]
        write_files(tmp_path / "project", {"grade.sh": "echo 22"})
        with pytest.raises(UserError, match="grade.sh has changed"):
            pool.score([group], ["a row"], {})


def test_a_stored_run_without_a_copy_takes_changed_code_only_when_told_to(tmp_path):
    root = shutil.copytree(ROOT / "tests/format_1_queue", tmp_path / "stored")
    folder = RunFolder(root / "run")
    for path in (folder.config, folder.manifest):
        path.write_text(path.read_text().replace("/stored", str(root)))
    folder.make_parts()
    with open(root / "counting.py", "a") as file:
        file.write("# edited")
    with pytest.raises(UserError, match="counting.py has changed, and this run has no copy"):
        prepare_resume([folder], [])
    [experiment] = prepare_resume([folder], ["reward.trial=false", "tools.trial=false"], new_code=True)
    assert "new code in" in str(experiment.period)
    assert experiment.code.holds(root / "counting.py")
