"""A run keeps its generation engine, and a `resume` that changes it is a checked stage."""

import shutil
from pathlib import Path

import pytest

from real_hpc.checkpoints.reading import Checkpoint
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from real_hpc.core.run_folder import RunFolder
from real_hpc.experiment import Experiment
from real_hpc.generation.vllm.support import PYTHON_VARIABLE, VERSION
from real_hpc.launchers.resume import prepare_resume
from real_hpc.planning.profiling.cache import all_units, unit_path
from real_hpc.rollout.queue import saved_queue
from tests.support.models import save_model
from tests.support.runs import ROOT, finish, metrics_of, prepare, run, tiny


@pytest.fixture(autouse=True)
def _no_default_interpreter(monkeypatch):
    monkeypatch.delenv(PYTHON_VARIABLE, raising=False)


def interpreter(name, version=VERSION):
    """It answers the launcher's probe as one with vLLM would."""
    path = Path(name).absolute()
    path.write_text(f"#!/bin/sh\necho {version} cpu True\n")
    path.chmod(0o755)
    return f"generation.python={path}"


def keeps_queue(experiment):
    return saved_queue(experiment, Checkpoint(experiment.folder.saved_checkpoints()[-1]).manifest) is not None


def count_plans(folder):
    return 1 + len(list(folder.inputs.glob("earlier-plan-*")))


@pytest.fixture(scope="module")
def with_queue(assets, tmp_path_factory):
    settings = "iterations=1 algorithm.group_size=2 rollout.staleness=1 rollout.round_tokens=4"
    return run(tmp_path_factory.mktemp("queue") / "run", [*tiny(assets, "grpo"), *settings.split()])


def test_a_stored_run_without_an_engine_has_the_built_in_one(tmp_path):
    folder = RunFolder(shutil.copytree(ROOT / "tests/format_1/run", tmp_path / "run"))
    assert "engine" not in folder.config.read_text()
    assert folder.read_config().generation.engine == "builtin"
    folder.make_parts()
    [experiment] = prepare_resume([folder], ["generation.engine=builtin"])
    assert not experiment.inputs.periods


def test_a_run_keeps_its_engine_and_checks_it_again(assets, tmp_path):
    folder = prepare(
        tmp_path / "run", [*tiny(assets, "grpo"), "generation.engine=vllm", interpreter("first")]
    )
    [experiment] = prepare_resume([folder], ["generation.engine=auto"])
    assert folder.read_config().generation.engine == "vllm"
    assert not experiment.inputs.periods
    before = folder.config.read_text()
    with pytest.raises(UserError, match="vLLM would raise generation.temperature"):
        prepare_resume([folder], ["generation.temperature=0.001"])
    with pytest.raises(UserError, match="has vLLM 0.1, and only"):
        prepare_resume([folder], [interpreter("old", "0.1")])
    interpreter("first", "none")
    with pytest.raises(UserError, match="vLLM is not installed"):
        prepare_resume([folder], [])
    assert folder.config.read_text() == before


@pytest.mark.slow
def test_another_engine_is_a_stage_with_a_new_plan(with_queue, tmp_path):
    folder = RunFolder(shutil.copytree(with_queue.path, tmp_path / "run"))
    with pytest.raises(UserError, match="vLLM is not installed"):
        prepare_resume([folder], ["iterations=2", "generation.engine=vllm", interpreter("bare", "none")])
    [experiment] = prepare_resume([folder], ["iterations=2", "generation.engine=vllm", interpreter("first")])
    assert experiment.period.changes == {"generation.engine": ["builtin", "vllm"]}
    assert count_plans(folder) == 2
    assert not keeps_queue(experiment)
    [experiment] = prepare_resume([folder], ["generation.engine=builtin"])
    assert count_plans(folder) == 3
    assert keeps_queue(experiment)  # nothing was trained in between


@pytest.mark.slow
def test_another_interpreter_keeps_the_plan_the_profile_and_the_queue(with_queue, tmp_path):
    folder = RunFolder(shutil.copytree(with_queue.path, tmp_path / "run"))
    config = folder.read_config()
    config.generation.engine = "vllm"
    folder.write_config(config)
    units = [unit_path("", unit) for unit in all_units(Experiment.load(folder))]
    [experiment] = prepare_resume([folder], ["iterations=2", interpreter("second")])
    assert folder.read_config().generation.python == str(tmp_path / "second")
    assert not experiment.inputs.periods
    assert count_plans(folder) == 1
    assert keeps_queue(experiment)
    assert [unit_path("", unit) for unit in all_units(experiment)] == units


@pytest.mark.slow
def test_tokens_queued_at_another_temperature_do_not_trip_the_sampler_s_check(with_queue, tmp_path):
    folder = RunFolder(shutil.copytree(with_queue.path, tmp_path / "run"))
    assert read_json(folder.saved_checkpoints()[-1] / "manifest.json")["queue"]["ready"]
    prepare_resume([folder], ["iterations=2", "generation.temperature=0.3", "runtime.logprob_gap_limit=1e-4"])
    assert metrics_of(finish(folder), "token_age")[1] == 0
    assert metrics_of(folder, "logprob_gap")[1] < 1e-4


def test_a_resume_sets_checks_again_and_removes_a_drafter(assets, tmp_path):
    folder = prepare(tmp_path / "run", tiny(assets, "grpo"))
    drafter = save_model(tmp_path / "drafter", num_hidden_layers=1)
    with pytest.raises(UserError, match="set generation.engine=vllm"):
        prepare_resume([folder], ["generation.drafter=drafter"])
    [first] = prepare_resume(
        [folder], ["generation.drafter=drafter", "generation.engine=vllm", interpreter("first")]
    )
    assert (first.inputs.drafter.folder, count_plans(folder)) == (str(drafter), 2)

    save_model(drafter, num_hidden_layers=1, seed=1)  # other weights change no token, and no memory
    prepare_resume([folder], [])
    assert count_plans(folder) == 2
    save_model(drafter, num_hidden_layers=2)
    [deeper] = prepare_resume([folder], [])
    assert (deeper.inputs.drafter.layers, count_plans(folder)) == (2, 3)

    shutil.rmtree(drafter)
    with pytest.raises(UserError, match="generation.drafter: .* is not a folder"):
        prepare_resume([folder], [])
    [last] = prepare_resume([folder], ["generation.drafter=null"])
    assert (last.inputs.drafter, count_plans(folder)) == (None, 4)
